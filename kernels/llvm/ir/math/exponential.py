"""Exponentials and hyperbolic functions.

All write x as n ln 2 + r with |r| <= ln 2 / 2, so that exp(x) is 2**n times a polynomial in r.
"""

import math

from opswitch.kernels.llvm.ir.math import coefficients
from opswitch.kernels.llvm.ir.math.vector import Floats, Integers

LN2 = math.log(2)


def exp(x: Floats, tail: Floats | None = None) -> Floats:
    """exp(x + tail), where `tail` holds digits that did not fit in `x`."""
    r, exponent = _reduce(_clamp(x, LN2), 2 * x.bias, tail)
    return _scale(r.polynomial((1, 1, *coefficients.EXP[x.width])), exponent)


def exp_nonpositive(x: Floats, tail: Floats | None = None) -> Floats:
    """`exp` for x <= 0, in fewer instructions."""
    # With a constant factor moved to the polynomial, 2**n is normal, or zero at the limit.
    limit = saturation(x)
    r, exponent = _reduce(x.at_least(-limit * LN2), limit, tail)
    terms = [term * 2.0 ** (x.bias - limit) for term in (1, 1, *coefficients.EXP[x.width])]
    return r.polynomial(terms) * _power_of_two(exponent)


def exp2(x: Floats) -> Floats:
    x = _clamp(x, 1)
    n, exponent = x.round_product(1, 2 * x.bias)
    return _scale((x - n).polynomial((1, *coefficients.EXP2[x.width])), exponent)


def expm1(x: Floats) -> Floats:
    # 2**n can overflow where the result does not, so compute half of the result.
    clamped = x.at_most((x.info.maxexp + 0.25) * LN2).at_least(-64)
    r, exponent = _reduce(clamped, x.bias - 1)
    half_scale = _power_of_two(exponent)
    half = _expm1_reduced(r).muladd(half_scale, half_scale - 0.5)
    return (half + half).where(abs(x) < float(x.info.eps) / 4, x)


def expm1_moderate(x: Floats) -> Floats:
    """`expm1` for |x| < 80, in fewer instructions. A zero may lose its sign."""
    n, exponent = x.round_product(1 / LN2, x.bias)
    scale = _power_of_two(exponent)
    # One part of ln 2 is enough for tanh and erf, which flatten out as n grows.
    return _expm1_reduced(n.muladd(-LN2, x)).muladd(scale, scale - 1)


def tanh(x: Floats) -> Floats:
    magnitude = abs(x).at_most(20)
    growth = expm1_moderate(magnitude + magnitude)
    return (growth / (growth + 2)).copysign(x)


def sinh(x: Floats) -> Floats:
    magnitude = abs(x)
    half = _half_exp(magnitude)
    near_zero = x.odd_polynomial(x.squared(), coefficients.SINH[x.width])
    return (half - 0.25 / half).where(magnitude < 1, near_zero).copysign(x)


def cosh(x: Floats) -> Floats:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def saturation(x: Floats) -> int:
    """An n for which 2**n is infinite, and 2**-n rounds to zero even when nearly doubled."""
    return x.bias + x.info.nmant + 1


def _clamp(x: Floats, unit: float) -> Floats:
    """Keep x / unit within the range of `_scale`."""
    limit = saturation(x) * unit
    # At the very end of that range the factors are zero, which is faster than underflowing.
    return x.at_most(limit).where(x < -limit, -2 * x.bias * unit)


def _reduce(x: Floats, offset: int, tail: Floats | None = None) -> tuple[Floats, Integers]:
    """r, and n + offset in the low bits of integers."""
    n, exponent = x.round_product(1 / LN2, offset)
    high, low = coefficients.LN2_PARTS[x.width]
    r = n.muladd(-high, x)
    return (n.muladd(-low, r) if tail is None else r + n.muladd(-low, tail)), exponent


def _power_of_two(biased_exponent: Integers) -> Floats:
    mantissa_bits = 23 if biased_exponent.element.width == 32 else 52
    return (biased_exponent << mantissa_bits).as_floats()


def _scale(x: Floats, exponent: Integers) -> Floats:
    """x * 2**n, given n plus twice the bias.

    Two factors reach both the subnormal numbers and infinity, which one cannot.
    """
    half = exponent >> 1
    return x * _power_of_two(half) * _power_of_two(exponent - half)


def _expm1_reduced(r: Floats) -> Floats:
    return r.muladd(r * r.polynomial(coefficients.EXP[r.width]), r)


def _half_exp(x: Floats) -> Floats:
    """exp(x) / 2 for x >= 0, which stays finite a little longer than exp(x)."""
    r, exponent = _reduce(x.at_most(saturation(x) * LN2), 2 * x.bias - 1)
    return _scale(r.polynomial((1, 1, *coefficients.EXP[x.width])), exponent)
