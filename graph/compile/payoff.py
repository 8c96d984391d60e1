"""Whether a program is worth running, and worth building, where Python could do the work.

All times are estimates from shapes, in microseconds.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opswitch.graph.execution.program import Program
from opswitch.graph.ir import Node
from opswitch.graph.regions import Block, region_of
from opswitch.graph.tracing.hazards import fails_midway
from opswitch.graph.tracing.recording import Recording
from opswitch.graph.tracing.stand_ins import COMPARISONS
from opswitch.graph.tracing.work import counts, elements, is_dense, is_matrix_product, products
from opswitch.operators.primitives.elementwise import numpy_elementwise
from opswitch.operators.primitives.indexing import numpy_write, selected_shape
from opswitch.operators.primitives.scans import numpy_accumulate, numpy_reduceat
from opswitch.registry.costs import PER_ELEMENT, Work, on_numpy
from opswitch.storage import DENSE
from opswitch.storage.lengths import example

# Of a call of NumPy, of a layer called by itself, and of a step that goes through its plan.
_NUMPY_CALL, _LAYER_CALL, _PLANNED_STEP = 0.6, 10, 10
# Of starting a generated loop, and of each array that it takes.
_LOOP_START, _PER_OPERAND = 8, 1.5
# Of a step on single numbers in Python, and of starting a driver. Then the shares of the plain time
# that a region takes in a driver, and without one.
_SCALAR_STEP, _DRIVER_START, _DRIVER_SHARE, _INTERPRETED = 0.04, 25, 0.3, 5
#: NumPy's BLAS threads spin on after a product, and the native threads then wait for a core.
BESIDE_BLAS, _THREADED_PRODUCTS = 400, 1 << 17
# Of each row that NumPy broadcasts or reduces, and the passes that a function like `exp` is worth.
_PER_ROW, _COSTLY = 8e-3, 3
_CACHED_BYTES = 1 << 18
# Of each element of a scan or of `ufunc.at` on a vector, and of `ufunc.at` on any other array.
_IN_ORDER, _SCATTERED = 1.2e-3, 5e-3
_CHEAP = {
    *(np.add, np.subtract, np.multiply, np.square, np.negative, np.absolute),
    *(np.maximum, np.minimum, *COMPARISONS.values()),
    *(np.invert, np.bitwise_and, np.bitwise_or, np.logical_and, np.logical_or),
}
# Of finding and starting a program, of one line of its guards, and of checking a byte.
_START, _PER_GUARD, _PER_CHECKED_BYTE = 12, 0.03, 1e-4
# The share of NumPy's time that a native kernel takes for a single call.
_NATIVE_SHARE = 0.6
# A gain of less than this share is within the error of the estimates.
_DOUBT = 0.12
# The passes over its dense arrays that a call with a sparse one is taken to make.
_SPARSE_PASSES = 10
# A function may build this many programs freely. Each further one has to be earned, by this share
# of the time of its calls: a larger one if they were compiled, as that saves time.
_FREE_BUILDS, _EARNED_IF_COMPILED, _EARNED_IF_PLAIN = 16, 0.3, 0.03
# Of building a program, and of each of its calls if they have a trace already, or need one.
_PER_BUILD, _PER_CALL_SHARED, _PER_CALL_TRACED = 500, 40, 300


class Payoff(NamedTuple):
    """plain: the time of the function as written.
    gain: what the program saves of it, which may be negative.
    blas: whether the function as written, and the program, leave a large product to NumPy.
    can_rerun: an error in the program leaves nothing changed.
    has_arrays: it computes with more than single numbers.
    """

    plain: float
    gain: float
    blas: tuple[bool, bool]
    can_rerun: bool
    has_arrays: bool


def _dense_products(node: Node) -> int:
    return products(node) if is_dense(node) else 0


def _on_numpy(node: Node) -> float:
    if body := region_of(node):
        return body.trips * _of_block(body.root)
    if node.op.returns_view:
        return _NUMPY_CALL / 2
    if any(x.spec.stype is not DENSE for x in node.reads()):
        # How many values it stores is not known, so only the dense arrays count.
        return _PLANNED_STEP + _SPARSE_PASSES * PER_ELEMENT * elements(node)
    is_layer = (multiplications := _dense_products(node)) and not is_matrix_product(node)
    call = _LAYER_CALL if is_layer else _NUMPY_CALL
    if multiplications:
        return call + on_numpy(Work(elements(node), 1, multiplications)).run
    function, specs = (
        node.attrs.get("function"),
        [example(x.spec) for x in (*node.reads(), *node.outputs)],
    )
    if node.op.operator is numpy_write and function and len(specs) > 2:
        selected = math.prod(selected_shape(specs[0].shape, example(node.attrs["key"]), specs[2:]))
        return call + selected * (_IN_ORDER if specs[0].ndim == 1 else _SCATTERED)
    if node.op.operator in (numpy_accumulate, numpy_reduceat) or counts(node):
        return call + elements(node) * _IN_ORDER
    is_costly = node.op.operator is numpy_elementwise and function not in _CHEAP
    is_cached = all(x.nbytes <= _CACHED_BYTES for x in specs)
    passes = 0.7 if is_cached else max(x.dtype.itemsize for x in specs) / 4
    passes *= _COSTLY if is_costly else 1
    # NumPy starts its inner loop anew for each row, unless all the arrays are of one shape.
    shapes = {x.shape for x in specs if x.size > 1}
    width = max(shapes, key=math.prod)[-1] if len(shapes) > 1 else math.inf
    return call + elements(node) * (PER_ELEMENT * passes + _PER_ROW / width)


def _of_block(block: Block) -> float:
    """A pass takes the longer arm of each fork. The steps on single numbers add up too."""
    own = sum(
        _on_numpy(x) if region_of(x) or elements(x) > 1 else _SCALAR_STEP for x in block.nodes
    )
    return own + max(map(_of_block, block.arms), default=0)


def payoff(recording: Recording, program: Program) -> Payoff:
    nodes, form = recording.graph.nodes, recording.form
    # Python's own arithmetic with single numbers takes next to nothing.
    on_arrays = [each for each in nodes if region_of(each) or elements(each) > 1]
    plain, left = sum(map(_on_numpy, on_arrays)), list[Node]()
    ours = _START + _PER_GUARD * form.length + _PER_CHECKED_BYTE * form.checked_bytes
    for step in program.schedule.steps:
        node = step.node
        if region_of(node):
            is_native = step.plan.decision.code is not None
            ours += _DRIVER_START + _on_numpy(node) * (_DRIVER_SHARE if is_native else _INTERPRETED)
        elif step.plan.decision.backend in ("numpy", "sparse"):
            ours += _on_numpy(node) + _PLANNED_STEP * node.op.returns_tuple
            left.append(node)
        elif step.is_generated:
            ours += _LOOP_START + _PER_OPERAND * len(node.inputs)
            ours += PER_ELEMENT * elements(node) * max(1, len(node.members) / 3)
        else:
            ours += _NATIVE_SHARE * _on_numpy(node)
    written = [*filter(is_matrix_product, nodes)]
    blas = [any(_dense_products(x) >= _THREADED_PRODUCTS for x in each) for each in (written, left)]
    has_arrays = any(map(region_of, nodes)) or any(
        x.spec.ndim for node in nodes if not node.op.returns_view for x in node.reads()
    )
    can_rerun = fails_midway(recording.graph) is None
    return Payoff(plain, (1 - _DOUBT) * plain - ours, (blas[0], blas[1]), can_rerun, has_arrays)


def elements_in(leaves: Sequence[Any]) -> int:
    return 1 + sum(each.size for each in leaves if type(each) is np.ndarray)


class Allowance:
    """Keeps a function whose calls never repeat from spending its time on building programs."""

    def __init__(self) -> None:
        self._builds, self._cost, self._time_per_element = float(_FREE_BUILDS), 1.0, 0.0

    def built(self, time: float, calls: int, was_traced: bool, size: int) -> None:
        self._cost = _PER_BUILD + calls * (_PER_CALL_TRACED if was_traced else _PER_CALL_SHARED)
        self._builds, self._time_per_element = self._builds - 1, time / size

    def ran(self, time: float, was_compiled: bool) -> None:
        if self._builds < _FREE_BUILDS:
            share = _EARNED_IF_COMPILED if was_compiled else _EARNED_IF_PLAIN
            self._builds += min(share * time / self._cost, 1)

    def allows(self, size: int) -> bool:
        """If it does not, the call is about to run as written."""
        if self._builds < 1:
            self.ran(max(self._time_per_element * size, _START), was_compiled=False)
        return self._builds >= 1
