"""`prepare`: from a `Loop` and its inputs' Specs to a kernel that any operator can attach."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from opswitch.kernels.llvm import steps
from opswitch.kernels.llvm.library import llvm
from opswitch.kernels.llvm.nest import loop_strides, memory_order
from opswitch.operators.loop import Loop, can_generate, extent_of, loop, output_specs
from opswitch.operators.loop_functions import cast
from opswitch.registry.records import BUILT_IN_PRIORITY, Prepared
from opswitch.runtime.errors import DispatchError, Unsupported
from opswitch.runtime.locks import lazy
from opswitch.storage import Array, Order, Spec
from opswitch.storage.spec import spec_in_order
from opswitch.storage.tensors import spec_of

Step = Callable[[Sequence[Array]], None]

# Elements times instructions. Below this NumPy takes some microseconds, and compiling never pays.
WORTH_COMPILING = 1 << 16
_MOST_LAYOUTS = 16
# How hard NumPy may try to prove that two views have no element in common.
_OVERLAP_EFFORT = 1000

_describe = attrgetter("__class__", "shape", "strides", "dtype")


def prepare(program: Loop, specs: Sequence[Spec], constants: Sequence[Array] = ()) -> Prepared:
    """Its `run(*inputs, out)` takes the outputs as a tuple or, if there is one, as an array.

    They may be views with any strides. `constants` are the program's last inputs, which `run` does
    not take. It compiles on its first run. What cannot be generated raises `Unsupported` now.
    """
    specs = [*specs, *map(spec_of, constants)]
    if reason := why_not(*specs, program=program):
        raise Unsupported(reason)
    kernel = _Kernel(program, specs, tuple(constants))
    return Prepared(
        kernel.run,
        implementation=llvm().code_path,
        orders=kernel.orders,
        slower=too_small(*specs, program=program),
        overwrites=kernel.overwritable(),
        bind=kernel.bind,
        code=kernel,
    )


def why_not(*specs: Spec, program: Loop) -> str | None:
    dtypes = program.dtypes(specs)
    for dtype in dtypes:
        if not can_generate(cast, [dtype], dtype):
            return f"takes float32, float64, integers and bools, not {dtype}"
    for each in program.instructions:
        operands = [dtypes[at] for at in each.operands]
        if not can_generate(each.function, operands, each.dtype):
            return f"cannot generate {each} of {', '.join(map(str, operands))}"
    if not (program.outputs or program.writes) or not all(spec.size for spec in specs):
        return "there is nothing to compute"
    return None


def too_small(*specs: Spec, program: Loop) -> str | None:
    size = math.prod(extent_of(program, specs).shape)
    if size * max(len(program.instructions), 1) < WORTH_COMPILING:
        return "the loop is too small to repay compiling it"
    return None


class _Kernel:
    """Generated code trusts its strides, so each call looks up the steps for those it is given."""

    def __init__(self, program: Loop, specs: Sequence[Spec], constants: tuple[Array, ...]) -> None:
        self._constants = constants
        self.program, self.extent = program, extent_of(program, specs)
        shape, tables = self.extent.shape, program.tables()
        strides = [loop_strides(spec, shape, tables.get(at, 0)) for at, spec in enumerate(specs)]
        self.orders = [self._output_order(memory_order(strides, len(shape)))] * len(program.outputs)
        outputs = map(spec_in_order, output_specs(*specs, program=program), self.orders)
        self.specs = [*specs, *outputs]
        self.sinks = [(value, at) for at, value in enumerate(program.outputs, program.inputs)]
        self.sinks += [(value, target) for target, value in program.writes]
        read = program.needed([value for value, _ in self.sinks])
        self._pairs = [
            (target, at)
            for target, _ in program.writes
            for at in read
            if at != target and at < program.inputs
        ]
        # NumPy writes nothing if an index is out of range.
        self._may_fail_midway = bool(program.writes and tables)
        self._by_layout: dict[tuple[Any, ...], Step] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Kernel, (self.program, self.specs[: self.program.inputs], self._constants)

    def _output_order(self, order: Order) -> Order:
        if self.program.keepdims:
            return order
        kept = [axis for axis in range(len(order)) if axis not in self.program.axes]
        return tuple(kept.index(axis) for axis in order if axis in kept)

    def overwritable(self) -> int | None:
        """An element is read for the last time before its place in the output is written."""
        program = self.program
        if len(program.outputs) != 1 or program.writes or program.tables() or not program.keepdims:
            return None
        *inputs, output = [(spec.shape, spec.dtype, spec.strides) for spec in self.specs]
        given = inputs[: len(inputs) - len(self._constants)]
        return given.index(output) if output in given else None

    def run(self, *given: Any) -> None:
        step, arrays = self._step_for(self._arrays(given))
        step(arrays)

    def bind(self, *given: Any) -> Callable[[], None]:
        return partial(*self._step_for(self._arrays(given)))

    def _arrays(self, given: tuple[Any, ...]) -> tuple[Any, ...]:
        out = given[-1]
        return given[:-1] + self._constants + (out if type(out) is tuple else (out,))

    def _step_for(self, arrays: Sequence[Any]) -> tuple[Step, Sequence[Array]]:
        is_staged = self._may_fail_midway
        for target, at in self._pairs:
            is_staged = is_staged or _clash(arrays[target], arrays[at])
        key = is_staged, *map(_describe, arrays)
        if step := self._by_layout.get(key):
            return step, arrays
        if any(type(array) is not np.ndarray for array in arrays):
            return self._step_for(list(map(np.asarray, arrays)))
        step = self._steps(list(map(spec_of, arrays)), is_staged)
        if [(a.shape, a.dtype) for a in arrays] != [(s.shape, s.dtype) for s in self.specs]:
            raise DispatchError(f"the kernel was prepared for {', '.join(map(str, self.specs))}")
        if len(self._by_layout) >= _MOST_LAYOUTS:
            self._by_layout = {}
        self._by_layout[key] = step
        return step, arrays

    def _steps(self, specs: Sequence[Spec], is_staged: bool) -> Step:
        make = steps.staged if is_staged else steps.direct
        return make(self.program, self.extent, self._with_every_axis(specs), self.sinks)

    def _with_every_axis(self, specs: Sequence[Spec]) -> list[Spec]:
        """With the axes that the outputs lose without `keepdims`."""
        program, restored = self.program, list(specs)
        for at in () if program.keepdims else range(program.inputs, len(specs)):
            strides = list(specs[at].strides)
            for axis in sorted(program.axes):
                strides.insert(axis, 0)
            restored[at] = Spec(self.extent.reduced, specs[at].dtype, strides=strides)
        return restored

    @lazy
    def _variant(self) -> Any:
        specs = self._with_every_axis(self.specs)
        return steps.direct(self.program, self.extent, specs, self.sinks).nest.variant

    def ir(self) -> str:
        return str(self._variant.ir())

    def assembly(self) -> str:
        return str(self._variant.assembly())


def _clash(target: Array, other: Array) -> bool:
    """Whether writing an element of `target` could change another element of `other`."""
    if not np.may_share_memory(target, other):
        return False
    if _describe(target) == _describe(other) and target.ctypes.data == other.ctypes.data:
        return False
    try:
        return np.shares_memory(target, other, max_work=_OVERLAP_EFFORT)
    except np.exceptions.TooHardError:
        return True


loop.fcompute(
    lambda *specs, program: prepare(program, specs),
    name="llvm_loop",
    backend="llvm",
    priority=BUILT_IN_PRIORITY,
    prepared=True,
    unless=why_not,
    slower=too_small,
)
