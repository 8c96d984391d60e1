"""A layer's epilogue, and the loop after it, in functions that can be generated."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opswitch.dispatch.operator import definition_of
from opswitch.kernels.llvm.matmul.tiling import Product
from opswitch.operators.fused.epilogues import Activate, Epilogue, Store, epilogue_of, lined_up
from opswitch.operators.fused.loop import Loop
from opswitch.operators.fused.loop_layers import Layer
from opswitch.operators.fused.terms import Formula, formula
from opswitch.storage import Array, Spec
from opswitch.storage.constants import derived

_SINGLE = np.dtype(np.float32)


class Operand(NamedTuple):
    """An input of the epilogue: the call's input at `source`, a number, or made of the weights."""

    source: int | Array | Callable[[Array], Array]
    spec: Spec

    def among(self, given: Sequence[Array]) -> Array:
        if callable(self.source):
            return derived(given[1], self.source, self.source)
        return given[self.source] if isinstance(self.source, int) else self.source


def whole_epilogue(
    layer: Layer, specs: Sequence[Any], product: Product, tail: Loop
) -> tuple[Loop, list[Operand]]:
    """The loop, which ends in `tail`, and its inputs after the first."""
    names = definition_of(layer.op).schema.inputs
    inputs = dict(zip(names, specs, strict=False))
    epilogue = epilogue_of(inputs, layer.attrs)

    def lined(name: str, spec: Spec) -> Spec:
        shape = lined_up(name, spec.shape, product.axis, len(product.shape))
        return Spec(shape, spec.dtype, strides=(spec.strides[0], *[0] * len(shape[1:])))

    own, is_shifted = [], False
    if product.dtype != _SINGLE:
        zero = names.index("zero") if inputs.get("zero") else np.zeros((), product.dtype)
        own.append(Operand(zero, Spec((), product.dtype)))
        is_shifted = product.tile.takes_bytes and bool(inputs.get("zero") or product.dtype == "i1")
    if is_shifted:
        own.append(Operand(_filter_totals, lined("", Spec(specs[1].shape[:1], np.int32))))
    for name in epilogue.names:
        spec = inputs[name] if name == "addend" else lined(name, inputs[name])
        own.append(Operand(names.index(name), spec))
    sums = _SINGLE if product.dtype == _SINGLE else np.dtype(np.int32)
    program, numbers = _expanded(epilogue, tail, is_shifted, sums, *(x.spec.dtype for x in own))
    return program, [
        *own,
        *(Operand(each, Spec((), each.dtype)) for each in numbers),
        *(Operand(at, specs[at]) for at in range(len(names), len(specs))),
    ]


def _filter_totals(weight: Array) -> Array:
    totals: Array = weight.sum(tuple(range(1, weight.ndim)), np.int32)
    return totals


@lru_cache(maxsize=256)
def _expanded(epilogue: Epilogue, tail: Loop, is_shifted: bool, *dtypes: np.dtype[Any]) -> Formula:
    """If `is_shifted`, the sums are of the data as uint8, with their zero point still in them."""

    def body(total: Any, *inputs: Any) -> Any:
        if is_shifted:
            zero, totals, *_ = inputs
            total = total - (zero.astype(np.int32) - np.iinfo(zero.dtype).min) * totals
        given = dict(zip(reversed(epilogue.names), reversed(inputs), strict=False))
        for function, name in epilogue.steps():
            total = _instruction(function, total.astype(_SINGLE), *([given[name]] if name else []))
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
