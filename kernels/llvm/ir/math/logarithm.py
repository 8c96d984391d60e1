"""Logarithms.

All write x as 2**n * (1 + f) with 1 + f between sqrt(1/2) and sqrt(2). Then log(1 + f) is
2 artanh(s) for s = f / (2 + f), whose series is short because |s| < 0.18.
"""

import math

from opswitch.kernels.llvm.ir.math import coefficients
from opswitch.kernels.llvm.ir.math.exponential import LN2, exp_nonpositive
from opswitch.kernels.llvm.ir.math.vector import Floats


def log(x: Floats) -> Floats:
    n, f = decompose(x)
    return n.muladd(LN2, _log1p_reduced(f))


def log2(x: Floats) -> Floats:
    n, f = decompose(x)
    return _log1p_reduced(f).muladd(1 / LN2, n)


def log10(x: Floats) -> Floats:
    n, f = decompose(x)
    # The second part of the constant makes the powers of ten come out exact.
    high, low = coefficients.LOG10_2_PARTS[x.width]
    return n.muladd(high, n.muladd(low, _log1p_reduced(f) * math.log10(math.e)))


def log1p(x: Floats) -> Floats:
    n, f = decompose(x + 1, subnormals=False)
    # Where n is 0, x itself is f, with the digits that adding 1 rounded away.
    unscaled = n.equals(0)
    result = _log1p_reduced(f.where(unscaled, x))
    return n.muladd(LN2, result).where(unscaled, result)


def logaddexp(x: Floats, y: Floats) -> Floats:
    # Equal infinities have no difference.
    gap = abs(x - y).where(x.equals(y), 0)
    return x.at_least(y) + log1p(exp_nonpositive(-gap))


def decompose(x: Floats, subnormals: bool = True) -> tuple[Floats, Floats]:
    """n and f. Where the logarithm is infinite or NaN, so is n, and f is finite."""
    mantissa_bits = x.info.nmant
    # The exponent field becomes a float when it replaces the low bits of this number.
    carrier = x.like(2.0**mantissa_bits)
    zero_point = 2.0**mantissa_bits + x.bias
    offset, normal = x.like(-zero_point), x
    if subnormals:
        tiny = x < float(x.info.smallest_normal)
        offset = offset.where(tiny, -zero_point - mantissa_bits)
        normal = x.where(tiny, x * carrier)
    offset = offset.where(~(x < math.inf), x).where(x.equals(0), -math.inf).where(x < 0, math.nan)

    # This addition carries into the exponent field when the mantissa is above sqrt(2).
    lowest = x.like(math.sqrt(0.5)).bits
    shifted = normal.bits + (x.like(1).bits - lowest)
    n = (shifted >> mantissa_bits | carrier.bits).as_floats() + offset
    return n, ((shifted & (1 << mantissa_bits) - 1) + lowest).as_floats() - 1


def _log1p_reduced(f: Floats) -> Floats:
    s = f / (f + 2)
    square = s.squared()
    # 2s equals f - sf, and in that form the rounding error of s touches only the smaller term.
    correction = (-square).muladd(square.polynomial(coefficients.LOG[f.width]), f)
    return (-s).muladd(correction, f)
