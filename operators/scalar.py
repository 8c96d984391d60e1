"""Element-wise functions of one input and numbers that are attributes."""

import math
from functools import partial
from typing import Any

import numpy as np

from opswitch.dispatch.operator import Operator, definition_of, operator
from opswitch.operators import checks, signatures
from opswitch.registry.modes import FCOMPUTE_EX, StorageAnswer, StorageQuery
from opswitch.registry.rules import dense_rule, keeps_zero_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.runtime.errors import InvalidOption
from opswitch.storage import Spec, Tensor

_SPARSE_INPUTS = [Uniform((5, 6), stype=kind) for kind in ("csr", "row_sparse")]


@operator(name="_backward_clip", derive=True)
def backward_clip(
    out_grad: Tensor, data: Tensor, *, a_min: int | float, a_max: int | float
) -> Tensor:
    """`out_grad` where `data` lies from `a_min` to `a_max`, ends included, and zero elsewhere."""
    return np.where((a_min <= data) & (data <= a_max), out_grad, 0)


@backward_clip.infer_shape
def _backward_clip_shape(out_grad: Spec, data: Spec, *, a_min: float, a_max: float) -> Spec:
    checks.numbers(out_grad=out_grad, data=data)
    checks.result_dtype(lambda x: (a_min <= x) & (x <= a_max), data=data)
    checks.shape("out_grad", out_grad, data.shape, "like 'data'")
    return Spec(data.shape, out_grad.dtype)


backward_clip.add_samples(Sample((3, 4), (3, 4), a_min=-0.5, a_max=1.0))


@signatures.scalar
def _scalar(name: str, formula: str, function: np.ufunc) -> Operator[..., Tensor]:
    def call(data: Tensor, *, scalar: float) -> tuple[np.ufunc, tuple[Any, Any]]:
        return function, (scalar, data) if formula.startswith("scalar") else (data, scalar)

    def body(data: Tensor, *, scalar: int | float) -> Tensor:
        return function(*call(data, scalar=scalar)[1])

    body.__name__, body.__doc__ = name, f"`{formula}` for every element."
    op = operator(body, name=f"_{name}", derive=True)
    definition_of(op).elementwise = call

    # It refuses complex data, and a scalar that the dtype cannot hold, as NumPy's would not.
    @op.infer_shape
    def shape_rule(data: Spec, *, scalar: float) -> Spec:
        return Spec(data.shape, checks.result_dtype(partial(body, scalar=scalar), data=data))

    op.add_samples(Sample(Uniform((3, 4), 0.5, 2), scalar=1.25))
    return op


plus_scalar = _scalar("plus_scalar", "data + scalar", np.add)
minus_scalar = _scalar("minus_scalar", "data - scalar", np.subtract)
rminus_scalar = _scalar("rminus_scalar", "scalar - data", np.subtract)
mul_scalar = _scalar("mul_scalar", "data * scalar", np.multiply)
div_scalar = _scalar("div_scalar", "data / scalar", np.divide)
rdiv_scalar = _scalar("rdiv_scalar", "scalar / data", np.divide)
maximum_scalar = _scalar("maximum_scalar", "max(data, scalar)", np.maximum)
minimum_scalar = _scalar("minimum_scalar", "min(data, scalar)", np.minimum)


def _shift_rule(query: StorageQuery) -> StorageAnswer:
    """A sparse kernel also serves the scalars that make the result dense."""
    return keeps_zero_rule(query) if query.all_dense or not query.attrs["scalar"] else FCOMPUTE_EX


for _op in (plus_scalar, minus_scalar, rminus_scalar):
    _op.infer_storage(_shift_rule)

rdiv_scalar.infer_storage(dense_rule)

# At a tie MXNet gives the data the whole gradient, where NumPy code gets a half.
maximum_scalar.gradient(
    lambda dy, y, x, scalar: (backward_clip(dy, x, a_min=scalar, a_max=math.inf),)
)
minimum_scalar.gradient(
    lambda dy, y, x, scalar: (backward_clip(dy, x, a_min=-math.inf, a_max=scalar),)
)

for _op, _scalars in (
    (plus_scalar, (0, 1.5)),
    (minus_scalar, (0, 1.5)),
    (rminus_scalar, (0, 1.5)),
    (mul_scalar, (1.5,)),
    (div_scalar, (1.5,)),
    (maximum_scalar, (-0.5,)),
    (minimum_scalar, (0.5,)),
):
    _op.add_samples(*(Sample(data, scalar=each) for data in _SPARSE_INPUTS for each in _scalars))


@operator(derive=True)
def clip(data: Tensor, *, a_min: int | float, a_max: int | float) -> Tensor:
    """Limit every element to the range from `a_min` to `a_max`. NaN stays NaN."""
    return np.clip(data, a_min, a_max)


definition_of(clip).elementwise = lambda data, a_min, a_max: (np.clip, (data, a_min, a_max))


@clip.infer_shape
def _clip_shape(data: Spec, *, a_min: float, a_max: float) -> Spec:
    if not a_min <= a_max:
        raise InvalidOption(f"attribute 'a_min' must be at most 'a_max', {a_max}, got {a_min}")
    return Spec(data.shape, checks.result_dtype(lambda x: np.clip(x, a_min, a_max), data=data))


clip.add_samples(Sample((3, 4, 5), a_min=-0.5, a_max=1.0), Sample((7,), a_min=0.5, a_max=1.5))
clip.add_samples(*(Sample(data, a_min=-0.5, a_max=1.0) for data in _SPARSE_INPUTS))
clip.gradient(lambda dy, y, data, **bounds: (backward_clip(dy, data, **bounds),))
