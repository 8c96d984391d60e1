"""Generated kernels for the optimizers: one pass over the weight, or over the gradient's rows."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch.operator import definition_of
from opswitch.kernels.llvm.jit.launch import Launch
from opswitch.kernels.llvm.jit.library import llvm
from opswitch.kernels.llvm.jit.registration import Listing, llvm_kernel, too_few
from opswitch.kernels.llvm.jit.variant import Access, Nest, Variant
from opswitch.kernels.llvm.loops.cycles import Cycles, Traffic
from opswitch.kernels.llvm.loops.kernel import prepare
from opswitch.kernels.llvm.loops.nest import argument_table, row_of, tasks_for
from opswitch.operators.fused.terms import Formula, formula
from opswitch.operators.optimizers import RULES, require_apart
from opswitch.registry.records import BUILT_IN_PRIORITY, Function, Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import DENSE, ROW_SPARSE, Array, Spec
from opswitch.storage.row_sparse import RowSparse

# An update is made many times, so compiling pays from a smaller size than for other operators.
_LARGE = 1 << 15
# A row is the vector axis, and NumPy is as fast for rows that fill no register.
_SHORTEST_ROW = 8
# Of fetching a row that is in no cache.
_MISS_CYCLES = 200


def _formula(rule: Function, specs: Sequence[Spec], attributes: dict[str, Any]) -> Formula:
    """Its inputs are the operator's and the learning rate. It writes the weight and the states."""
    count = len(specs)
    program, numbers = formula(
        lambda *inputs: rule(*inputs[:count], lr=inputs[count], **attributes),
        *[Spec((), specs[0].dtype)] * (count + 1),
    )
    writes = zip((0, *range(2, count)), program.outputs, strict=True)
    return Formula(attrs.evolve(program, outputs=(), writes=writes), numbers)


def _rate(lr: float, like: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.array(lr, like.dtype)


def _dense(rule: Function, names: Sequence[str], *specs: Spec, **attributes: Any) -> Prepared:
    program, numbers = _formula(rule, specs, attributes)
    loop = prepare(program, [*specs, Spec((), specs[0].dtype)], numbers)

    def run(weight: Array, grad: Array, *rest: Any, lr: float) -> None:
        *states, _ = rest
        require_apart(names, [weight, *states])
        loop.run(weight, grad, *states, _rate(lr, weight), ())

    return Prepared(run, implementation=loop.implementation, code=loop.code)


def _by_rows(rule: Function, names: Sequence[str], *specs: Spec, **attributes: Any) -> Prepared:
    """The count of rows changes with each call, so only the table of arguments depends on it."""
    program, numbers = _formula(rule, specs, attributes)
    count, dtype, width = len(specs), specs[0].dtype, math.prod(specs[0].shape[1:])
    sources = [
        Access(at, dtype, int(at < count), False, at >= count) for at in range(program.inputs)
    ]
    sinks = [Access(value, dtype, 1, False, False) for _, value in program.writes]
    costs = Cycles(program.instructions, [Traffic(dtype, 1)] * (len(sources) + len(sinks)))
    steps = [(each.step or 0) * dtype.itemsize for each in (*sources, *sinks)]
    variant = Variant(program, (*sources,), (*sinks,), costs.lanes(width, steps), indexed=True)
    cycles = width * costs.per_element(width, steps, False) + _MISS_CYCLES * len(sinks)
    # An item moves the gradient and its row's number on. That number moves the other arrays.
    in_turn = [0, width * dtype.itemsize, *[0] * len(steps[2:]), np.dtype(np.int64).itemsize]
    by_number = [0 if at == 1 else width * step for at, step in enumerate(steps)]

    def run(weight: Array, grad: RowSparse, *rest: Any, lr: float) -> None:
        targets, rows = [weight, *rest[:-1]], np.ascontiguousarray(grad.indices)
        if not all(each.flags.c_contiguous and each.shape == grad.shape for each in targets):
            raise Unsupported("takes a weight and states in C order")
        require_apart(names, targets)
        if len(rows):
            per_task, is_threaded = tasks_for(len(rows), len(rows) * cycles)
            walks = [row_of(variant, len(rows), in_turn)], [row_of(variant, 0, by_number)]
            table = argument_table([len(rows), per_task, width, width, 1, 1], steps, walks)
            inputs = weight, np.ascontiguousarray(grad.values), *targets[1:], _rate(lr, weight)
            Launch(Nest(variant, table, is_threaded))([*inputs, *numbers, *targets, rows])

    return Prepared(run, implementation=llvm().code_path, code=Listing(variant))


def _not_floats(*specs: Spec, **_: Any) -> str | None:
    if specs[0].dtype.char not in "fd" or any(each.dtype != specs[0].dtype for each in specs):
        return "takes inputs that are all float32 or all float64"
    return None


def _not_rows(weight: Spec, *others: Spec, **attributes: Any) -> str | None:
    if not attributes.get("lazy_update", True):
        return "takes lazy updates"
    if not 0 < math.prod(weight.shape[1:]) < 1 << 31:
        return "takes rows of 1 to 2**31 - 1 elements"
    return _not_floats(weight, *others)


def _small(weight: Spec, *_: Spec, **__: Any) -> str | None:
    return too_few(weight.size, _LARGE)


def _small_or_narrow(weight: Spec, *_: Spec, **__: Any) -> str | None:
    is_narrow = math.prod(weight.shape[1:]) < _SHORTEST_ROW
    return (
        f"NumPy is as fast for rows below {_SHORTEST_ROW} elements" if is_narrow else _small(weight)
    )


for _op, _rule in RULES.items():
    _names = definition_of(_op).mutates
    assert not callable(_names)
    llvm_kernel(_op, unless=_not_floats, slower=_small, cost=None)(partial(_dense, _rule, _names))
    _op.fcompute_ex(
        partial(_by_rows, _rule, _names),
        name=f"llvm_{_op.name}_rows",
        backend="llvm",
        stypes=[DENSE, ROW_SPARSE, DENSE][: len(_names) + 1],
        priority=BUILT_IN_PRIORITY + 1,
        prepared=True,
        unless=_not_rows,
        slower=_small_or_narrow,
    )
