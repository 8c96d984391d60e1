"""A layer's epilogue, and the loop after it, in functions that can be generated."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opswitch.dispatch.operator import definition_of
from opswitch.operators.fused.epilogues import Activate, Epilogue, Store, epilogue_of, lined_up
from opswitch.operators.fused.loop import Loop
from opswitch.operators.fused.loop_layers import Layer
from opswitch.operators.fused.terms import Formula, formula
from opswitch.storage import Array, Spec

_SINGLE = np.dtype(np.float32)


class Operand(NamedTuple):
    """An input of the epilogue: the call's input at `source`, with `spec`, or else that number."""

    source: int | Array
    spec: Spec


def whole_epilogue(
    layer: Layer, specs: Sequence[Any], axis: int, ndim: int, tail: Loop
) -> tuple[Loop, list[Operand]]:
    """The loop, which ends in `tail`, and its inputs after the first."""
    names = definition_of(layer.op).schema.inputs
    epilogue = epilogue_of(dict(zip(names, specs, strict=False)), layer.attrs)

    def operand(name: str) -> Operand:
        spec = specs[at := names.index(name)]
        if name != "addend":
            shape = lined_up(name, spec.shape, axis, ndim)
            spec = Spec(shape, _SINGLE, strides=(spec.strides[0], *[0] * len(shape[1:])))
        return Operand(at, spec)

    own = [*map(operand, epilogue.names)]
    sums = _SINGLE if specs[1].dtype == _SINGLE else np.dtype(np.int32)
    program, numbers = _expanded(epilogue, tail, sums, *(each.spec.dtype for each in own))
    return program, [
        *own,
        *(Operand(each, Spec((), _SINGLE)) for each in numbers),
        *(Operand(at, specs[at]) for at in range(len(names), len(specs))),
    ]


@lru_cache(maxsize=256)
def _expanded(epilogue: Epilogue, tail: Loop, *dtypes: np.dtype[Any]) -> Formula:
    def body(sums: Any, *inputs: Any) -> Any:
        given, total = dict(zip(epilogue.names, inputs, strict=True)), sums.astype(_SINGLE)
        for function, name in epilogue.steps():
            total = _instruction(function, total, *([given[name]] if name else []))
        return total

    program, numbers = formula(body, *(Spec((), each) for each in dtypes))
    return Formula(program.then(tail), numbers)


def _instruction(function: Any, x: Any, *operand: Any) -> Any:
    """The kernel's inputs are scanned for what `Store` would refuse."""
    match function:
        case Activate("relu"):
            return _clipped(x, 0)
        case Activate("clip", low, high):
            return _clipped(x, low, high)
        case Store(dtype):
            x = x * operand[0] if operand else x
            if dtype == "float32":
                return x
            return np.rint(_clipped(x, np.iinfo(dtype).min, np.iinfo(dtype).max)).astype(dtype)
    return function(x, *operand)


def _clipped(x: Any, *ends: float) -> Any:
    """Each end is one instruction, where `np.clip` takes four in case that end is NaN."""
    for end, is_past in zip(ends, (np.less, np.greater), strict=False):
        x = np.where(is_past(x, end), end, x)
    return x
