"""Element-wise functions of one input and numbers that are attributes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opswitch.dispatch.operator import Operator
from opswitch.operators.arrays import rows
from opswitch.operators.arrays.unary import negative
from opswitch.operators.define import checks, signatures
from opswitch.operators.define.registration import built_in
from opswitch.operators.primitives.elementwise import densified
from opswitch.registry.facts import Reads, reading
from opswitch.registry.modes import FCOMPUTE_EX, StorageAnswer, StorageQuery
from opswitch.registry.records import Call
from opswitch.registry.rules import dense_rule, keeps_zero_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.runtime.errors import InvalidOption
from opswitch.storage import Spec, Tensor

_SPARSE_INPUTS = [Uniform((5, 6), stype=kind) for kind in ("csr", "row_sparse")]


@signatures.scalar
def _scalar(
    name: str, formula: str, function: np.ufunc, *on_sparse: float
) -> Operator[..., Tensor]:
    """`on_sparse` are the scalars of its samples with a sparse input."""
    is_first = formula.startswith("scalar")

    def body(data: Tensor, *, scalar: int | float) -> Tensor:
        return function(scalar, data) if is_first else function(data, scalar)

    body.__name__, body.__doc__ = name, f"`{formula}` for every element."
    op = built_in(
        Sample(Uniform((3, 4), 0.5, 2), scalar=1.25),
        *(Sample(data, scalar=each) for data in _SPARSE_INPUTS for each in on_sparse),
        name=f"_{name}",
        as_primitive=lambda data, scalar: rows.elementwise(function, ((1 - is_first, scalar),)),
    )(body)

    # It refuses complex data, and a scalar that the dtype cannot hold, as NumPy's would not.
    @op.infer_shape
    def shape_rule(data: Spec, *, scalar: float) -> Spec:
        return Spec(data.shape, checks.result_dtype(partial(body, scalar=scalar), data=data))

    return op


plus_scalar = _scalar("plus_scalar", "data + scalar", np.add, 0, 1.5)
minus_scalar = _scalar("minus_scalar", "data - scalar", np.subtract, 0, 1.5)
rminus_scalar = _scalar("rminus_scalar", "scalar - data", np.subtract, 0, 1.5)
mul_scalar = _scalar("mul_scalar", "data * scalar", np.multiply, 1.5)
div_scalar = _scalar("div_scalar", "data / scalar", np.divide, 1.5)
rdiv_scalar = _scalar("rdiv_scalar", "scalar / data", np.divide)
maximum_scalar = _scalar("maximum_scalar", "max(data, scalar)", np.maximum, -0.5)
minimum_scalar = _scalar("minimum_scalar", "min(data, scalar)", np.minimum, 0.5)


def _clip_primitive(data: Spec, *, a_min: float, a_max: float) -> Call:
    return rows.elementwise(np.clip, ((1, a_min), (2, a_max)))


@built_in(
    Sample((3, 4, 5), a_min=-0.5, a_max=1.0),
    Sample((7,), a_min=0.5, a_max=1.5),
    *(Sample(data, a_min=-0.5, a_max=1.0) for data in _SPARSE_INPUTS),
    as_primitive=_clip_primitive,
)
def clip(data: Tensor, *, a_min: int | float, a_max: int | float) -> Tensor:
    """Limit every element to the range from `a_min` to `a_max`. NaN stays NaN."""
    return np.clip(data, a_min, a_max)


@clip.infer_shape
def _clip_shape(data: Spec, *, a_min: float, a_max: float) -> Spec:
    if not a_min <= a_max:
        raise InvalidOption(f"attribute 'a_min' must be at most 'a_max', {a_max}, got {a_min}")
    return Spec(data.shape, checks.result_dtype(lambda x: np.clip(x, a_min, a_max), data=data))


def _shift_rule(query: StorageQuery) -> StorageAnswer:
    """A sparse kernel also serves the scalars that make the result dense."""
    return keeps_zero_rule(query) if query.all_dense or not query.attrs["scalar"] else FCOMPUTE_EX


def _sparse_if_zero_stays(op: Operator[..., Any], query: StorageQuery) -> StorageAnswer:
    moves_zero = not query.all_dense and rows.zero_becomes(op, np.dtype(float), **query.attrs)
    return dense_rule(query) if moves_zero else keeps_zero_rule(query)


SHIFTS = plus_scalar, minus_scalar, rminus_scalar
#: With some attributes, these keep zero at zero.
MAY_KEEP_ZERO = mul_scalar, div_scalar, maximum_scalar, minimum_scalar, clip

_op: Operator[..., Any]
for _op in SHIFTS:
    _op.infer_storage(_shift_rule)
for _op in MAY_KEEP_ZERO:
    _op.infer_storage(partial(_sparse_if_zero_stays, _op))


def _linear(pull_back: Callable[..., Tensor]) -> Callable[..., tuple[Tensor]]:
    @reading(Reads(inputs=False, result=False))
    @checks.quiet
    def gradient(dy: Tensor, y: Tensor, data: Tensor, *, scalar: float) -> tuple[Tensor]:
        return (pull_back(dy, scalar=scalar),)

    return gradient


@clip.gradient
@checks.quiet
def _inside(dy: Tensor, y: Tensor, data: Tensor, a_min: float, a_max: float) -> tuple[Tensor]:
    """At a tie MXNet gives the data the whole gradient, where NumPy code gets a half."""
    data = densified(data)
    return (np.where((a_min <= data) & (data <= a_max), densified(dy), 0),)


plus_scalar.gradient(_linear(lambda dy, scalar: dy))
minus_scalar.gradient(_linear(lambda dy, scalar: dy))
rminus_scalar.gradient(_linear(lambda dy, scalar: negative(dy)))
mul_scalar.gradient(_linear(mul_scalar))
div_scalar.gradient(_linear(div_scalar))
rows.with_primitives_gradient(rdiv_scalar)
maximum_scalar.gradient(lambda dy, y, data, scalar: _inside(dy, y, data, scalar, math.inf))
minimum_scalar.gradient(lambda dy, y, data, scalar: _inside(dy, y, data, -math.inf, scalar))
