"""Powers."""

import numpy as np

from opswitch.operators.arrays import rows, unary
from opswitch.operators.arrays.binary import broadcast_shape
from opswitch.operators.define import checks
from opswitch.operators.define.registration import built_in, composite
from opswitch.operators.primitives.chain import chain
from opswitch.operators.primitives.elementwise import apply, densified
from opswitch.registry.records import Call
from opswitch.registry.samples import Sample, Uniform
from opswitch.storage import Spec, Tensor


def _power_dtype(lhs: Tensor, rhs: Tensor) -> checks.DType:
    return checks.floating(np.promote_types(lhs.dtype, rhs.dtype))


def _power_primitive(lhs: Spec, rhs: Spec) -> Call:
    has_floats = np.promote_types(lhs.dtype, rhs.dtype).kind == "f"
    return rows.elementwise(np.power if has_floats else np.float_power)


@built_in(Sample(Uniform((2, 3, 4), 0.5, 2), (3, 1)), as_primitive=_power_primitive)
def broadcast_power(lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs ** rhs`, broadcast against each other. Integers give float64."""
    return np.power(lhs, rhs, dtype=_power_dtype(lhs, rhs))


@broadcast_power.infer_shape
def _power_shape(lhs: Spec, rhs: Spec) -> Spec:
    checks.numbers(lhs=lhs, rhs=rhs)
    return Spec(broadcast_shape(lhs, rhs), _power_dtype(lhs, rhs))


@broadcast_power.gradient
@checks.quiet
def _power_gradient(
    dy: Tensor, y: Tensor, lhs: Tensor, rhs: Tensor, *, wanted: tuple[bool, ...] = (True, True)
) -> tuple[Tensor, Tensor]:
    """It is zero wherever the power is flat."""
    base, exponent = (densified(each).astype(y.dtype, copy=False) for each in (lhs, rhs))
    dy, to_base, to_exponent = densified(dy), None, None
    if wanted[0]:
        to_base = dy * apply(chain, exponent, base ** (exponent - 1))
    if wanted[1]:
        is_flat = ((base == 0) & (exponent >= 0)) | ((base == np.inf) & (exponent < 0))
        to_exponent = dy * np.where(is_flat, 0, y * np.log(base))
    return to_base, to_exponent


@composite(Sample(Uniform((3, 4), 0.5, 2), scalar=1.5), name="_power_scalar")
def power_scalar(data: Tensor, *, scalar: float) -> Tensor:
    """`data ** scalar` for every element."""
    if scalar == 2:
        return unary.square(data)
    return broadcast_power(data, np.array(scalar, checks.floating(data.dtype)))


@composite(Sample((3, 4), scalar=1.5), name="_rpower_scalar")
def rpower_scalar(data: Tensor, *, scalar: float) -> Tensor:
    """`scalar ** data` for every element."""
    return broadcast_power(np.array(scalar, checks.floating(data.dtype)), data)
