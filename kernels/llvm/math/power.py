"""Powers, and the length of a pair."""

from __future__ import annotations

import math

import attrs

from opswitch.kernels.llvm.math import coefficients
from opswitch.kernels.llvm.math.exponential import exp, saturation
from opswitch.kernels.llvm.math.logarithm import decompose
from opswitch.kernels.llvm.math.vector import Floats


@attrs.frozen
class DoubleWord:
    """The unevaluated sum of two floats, which has nearly twice the digits of one."""

    high: Floats
    low: Floats

    def __mul__(self, other: DoubleWord | Floats) -> DoubleWord:
        factor = other.high if isinstance(other, DoubleWord) else other
        high = self.high * factor
        low = self.low.muladd(factor, self.high.fma(factor, -high))
        if isinstance(other, DoubleWord):
            low = self.high.muladd(other.low, low)
        return DoubleWord(high, low)

    def __add__(self, smaller: DoubleWord | Floats) -> DoubleWord:
        """Add a number that is smaller in magnitude, unless this one is zero."""
        addend = smaller.high if isinstance(smaller, DoubleWord) else smaller
        high = self.high + addend
        low = self.high - high + addend + self.low
        return DoubleWord(high, low + smaller.low if isinstance(smaller, DoubleWord) else low)


def power(x: Floats, y: Floats) -> Floats:
    magnitude = abs(x)
    exponent = _precise_log(magnitude) * y
    # The low word is NaN or huge wherever the high word settles the result alone.
    tail = x.like(0).where(abs(exponent.high) < saturation(x), exponent.low)
    result = exp(exponent.high, tail).where(magnitude.equals(1) | y.equals(0), 1)

    whole, half = y.trunc().equals(y), y * 0.5
    odd = whole & ~half.trunc().equals(half)
    undefined = ~whole & (x < 0) & (x > -math.inf)
    return result.where(odd, result.copysign(x)).where(undefined, math.nan)


def hypot(x: Floats, y: Floats) -> Floats:
    x, y = abs(x), abs(y)
    larger = x.at_least(y)
    # A power of two brings operands whose squares would overflow or vanish into range.
    limit, step = 2.0 ** (x.info.maxexp * 3 // 8), 2.0 ** (x.info.maxexp * 3 // 4)
    huge, tiny = larger > limit, larger < 1 / limit
    scale = x.like(1).where(huge, 1 / step).where(tiny, step)
    inverse = x.like(1).where(huge, step).where(tiny, 1 / step)
    a, b = x * scale, y * scale
    length = a.muladd(a, b * b).sqrt() * inverse
    return length.where(x.equals(math.inf) | y.equals(math.inf), math.inf)


def _precise_log(x: Floats) -> DoubleWord:
    """`log` with extra digits, since exp multiplies its argument's error by up to 745."""
    n, f = decompose(x)
    # With t = 2s, log(1 + f) is t + t**3 / 12 + t**5 / 80 + ...
    reciprocal = 1 / f.muladd(0.5, 1)
    quotient = f * reciprocal
    t = DoubleWord(quotient, quotient.fma(f * -0.5, f - quotient) * reciprocal)
    square = t * t
    twelfth = DoubleWord(*map(x.like, coefficients.TWELFTH_PARTS[x.width]))
    series = twelfth + square.high * square.high.polynomial(coefficients.PRECISE_LOG[x.width])
    high, low = coefficients.LN2_PARTS[x.width]
    # The second part of ln 2 is too large for a low word, so it is added as a term.
    return DoubleWord(n * high, x.like(0)) + (t + t * square * series) + n * low
