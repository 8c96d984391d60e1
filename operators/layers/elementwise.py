"""Dropout, Cast, and the broadcast maximum, minimum and power."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators import checks, unary
from opswitch.operators.binary import (
    binary_operator,
    broadcast_mul,
    broadcast_shape,
    elemwise_mul,
    elemwise_sub,
    summed_for,
)
from opswitch.operators.casting import cast_storage
from opswitch.operators.normalization import Fraction
from opswitch.operators.scalar import minus_scalar
from opswitch.registry.modes import FALLBACK, StorageAnswer, StorageQuery
from opswitch.registry.rules import keeps_zero_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.storage.kinds import CSR, DENSE
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor, stype


@operator(name="Dropout")
def dropout(
    data: Tensor,
    *,
    p: Fraction = 0.5,
    mode: Literal["training"] = "training",
    axes: Sequence[int] = (),
) -> Tensor:
    """Dropout at inference: a copy of `data`. MXNet's random mode, "always", is not offered."""
    return data.copy("K")


dropout.infer_shape(lambda data, **_: data)
dropout.gradient(lambda dy, y, data, **_: (dy,))
dropout.add_samples(Sample((3, 4), p=0.3))


@operator(name="Cast")
def cast(data: Tensor, *, dtype: np.dtype[Any]) -> Tensor:
    """A copy of `data` in another dtype. A float becomes an integer by dropping its fraction."""
    return data.astype(dtype)


@cast.infer_shape
def _cast_shape(data: Spec, *, dtype: checks.DType) -> Spec:
    checks.real(data=data)
    return Spec(data.shape, dtype)


@cast.infer_storage
def _cast_rule(query: StorageQuery) -> StorageAnswer:
    # SciPy has no float16 arrays.
    if query.stypes == (CSR,) and query.attrs["dtype"] == np.float16:
        return FALLBACK
    return keeps_zero_rule(query)


@cast.gradient
def _cast_gradient(dy: Tensor, y: Tensor, data: Tensor, *, dtype: checks.DType) -> tuple[Tensor]:
    return (cast(dy, dtype=data.dtype) if data.dtype.kind == dtype.kind == "f" else None,)


cast.add_samples(
    *(Sample(Uniform((5, 3), stype=s), dtype="float64") for s in ("default", "csr", "row_sparse"))
)

broadcast_maximum = binary_operator("broadcast_maximum", np.maximum, {}, broadcasts=True)
broadcast_minimum = binary_operator("broadcast_minimum", np.minimum, {}, broadcasts=True)


@operator(name="_backward_extremum")
def backward_extremum(out_grad: Tensor, lhs: Tensor, output: Tensor) -> Tensor:
    """`out_grad` where a maximum or minimum took `lhs`, as it does in a tie, and else zero."""
    return np.where(lhs == output, out_grad, out_grad.dtype.type(0))


@backward_extremum.infer_shape
def _backward_extremum_shape(out_grad: Spec, lhs: Spec, output: Spec) -> Spec:
    checks.shape("out_grad", out_grad, output.shape, "like 'output'")
    checks.shape("output", output, broadcast_shape(lhs, output), "to which 'lhs' broadcasts")
    return out_grad


backward_extremum.add_samples(
    Sample((2, 3), np.arange(3, dtype=np.float32), np.ones((2, 3), np.float32))
)


def _extremum_gradient(dy: Tensor, y: Tensor, lhs: Tensor, rhs: Tensor) -> tuple[Tensor, Tensor]:
    to_lhs = backward_extremum(dy, lhs, y)
    return summed_for(lhs, to_lhs), summed_for(rhs, elemwise_sub(dy, to_lhs))


broadcast_maximum.gradient(_extremum_gradient)
broadcast_minimum.gradient(_extremum_gradient)


@operator
def broadcast_power(lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs ** rhs`, broadcast against each other. Integers give float64."""
    return np.power(lhs, rhs, dtype=_power_dtype(lhs, rhs))


def _power_dtype(lhs: Tensor, rhs: Tensor) -> checks.DType:
    return checks.floating(np.promote_types(lhs.dtype, rhs.dtype))


@broadcast_power.infer_shape
def _power_shape(lhs: Spec, rhs: Spec) -> Spec:
    checks.numbers(lhs=lhs, rhs=rhs)
    return Spec(broadcast_shape(lhs, rhs), _power_dtype(lhs, rhs))


@broadcast_power.gradient
def _power_gradient(
    dy: Tensor, y: Tensor, lhs: Tensor, rhs: Tensor, *, wanted: tuple[bool, ...] = (True, True)
) -> tuple[Tensor, Tensor]:
    to_lhs = to_rhs = None
    if wanted[0]:
        # A product with a csr exponent would be csr, which has only two axes.
        exponent = rhs if stype(rhs) is DENSE else cast_storage(rhs, stype=DENSE)
        slope = broadcast_mul(broadcast_power(lhs, minus_scalar(exponent, scalar=1.0)), exponent)
        to_lhs = summed_for(lhs, elemwise_mul(dy, slope))
    if wanted[1]:
        to_rhs = summed_for(rhs, elemwise_mul(dy, broadcast_mul(y, unary.log(lhs))))
    return to_lhs, to_rhs


broadcast_power.add_samples(Sample(Uniform((2, 3, 4), 0.5, 2), (3, 1)))
