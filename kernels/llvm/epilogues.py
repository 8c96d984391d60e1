"""All that follows a layer's sums, as one loop."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opswitch.dispatch.keys import value_key
from opswitch.dispatch.operator import definition_of
from opswitch.operators.formulas import Formula, Symbol, formula
from opswitch.operators.loop import Loop
from opswitch.operators.loop_functions import cast
from opswitch.operators.loop_layers import Layer
from opswitch.operators.nonlinearities import NONLINEARITIES
from opswitch.storage import Array, Spec

_SINGLE = np.dtype(np.float32)


class Operand(NamedTuple):
    """An input of the epilogue: the call's input at `source`, with `spec`, or else that number."""

    source: int | Array
    spec: Spec


def epilogue_of(
    layer: Layer, specs: Sequence[Any], axis: int, ndim: int, tail: Loop
) -> tuple[Loop, list[Operand]]:
    """The loop, which ends in `tail`, and its inputs after the first."""
    names, given = definition_of(layer.op).schema.inputs, layer.attrs
    present = {name: at for at, name in enumerate(names) if at > 1 and specs[at]}

    def operand(name: str, at: int) -> Operand:
        spec, after = specs[at], ndim - 1 - (1 if name == "slopes" else axis)
        if name != "addend":
            spec = Spec((spec.size, *[1] * after), _SINGLE, strides=(spec.strides[0], *[0] * after))
        return Operand(at, spec)

    ends, dtype = (given.get("alpha"), given.get("beta")), given.get("dtype", "float32")
    program, numbers = _joined((*present,), given.get("act"), ends, dtype, tail, value_key(ends))
    return program, [
        *map(operand, present, present.values()),
        *(Operand(each, Spec((), _SINGLE)) for each in numbers),
        *(Operand(at, specs[at]) for at in range(len(names), len(specs))),
    ]


@lru_cache(maxsize=256)
def _joined(
    names: tuple[str, ...], act: str | None, ends: Any, dtype: str, tail: Loop, _: object
) -> Formula:
    """`names` are the layer's inputs after its weights. Only an int8 layer has a scale."""

    def body(total: Any, *inputs: Any) -> Any:
        given = dict(zip(names, inputs, strict=True))
        total = total.call(cast) * given["scale"] if "scale" in given else total
        total = sum((given[name] for name in ("bias", "addend") if name in given), total)
        if act == "clip":
            total = _clipped(total, *ends)
        elif act == "relu":
            total = _clipped(total, 0)
        elif act:
            total = NONLINEARITIES[act].function(total, given.get("slopes", ends[0]))
        total = total * given["factor"] if "factor" in given else total
        if dtype == "float32":
            return total
        return np.rint(_clipped(total, np.iinfo(dtype).min, np.iinfo(dtype).max))

    program, numbers = formula(body, 1 + len(names), _SINGLE)
    if dtype != "float32":
        program = program.then(Loop(1, [(cast, [0], dtype)], [1]))
    return Formula(program.then(tail), numbers)


def _clipped(x: Any, *ends: float) -> Any:
    """Each end is one instruction, where `np.clip` takes four in case that end is NaN."""
    for number, is_past in zip(ends, (np.less, np.greater), strict=False):
        end: Any = Symbol(_SINGLE, np.positive, [number])
        x = np.where(is_past(x, end), end, x)
    return x
