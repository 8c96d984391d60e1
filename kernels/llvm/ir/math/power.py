"""Powers, and the length of a pair."""

import math

from opswitch.kernels.llvm.ir.math import coefficients
from opswitch.kernels.llvm.ir.math.exponential import exp, saturation
from opswitch.kernels.llvm.ir.math.logarithm import decompose
from opswitch.kernels.llvm.ir.math.vector import Floats


def power(x: Floats, y: Floats) -> Floats:
    magnitude = abs(x)
    exponent, tail = _scaled_log(magnitude, y)
    # The tail may be NaN or huge where the exponent settles the result alone.
    tail = x.like(0).where(abs(exponent) < saturation(x), tail)
    result = exp(exponent, tail).where(magnitude.equals(1) | y.equals(0), 1)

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


def _scaled_log(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """y log(x) as a float and a tail, since exp multiplies its argument's error by up to 745.

    A fused multiply-add gives the exact rounding error of a product, and the tail collects those.
    """
    n, f = decompose(x)
    # With t = 2s, log(1 + f) is t + t**3 / 12 + t**5 / 80 + ...
    t = f / f.muladd(0.5, 1)
    # What the rounding of t costs the logarithm: the remainder of the division, times a derivative.
    division_error = t.fma(f * -0.5, f - t) / t.muladd(0.5, 1)
    square = t * t
    cube = square * t
    cube_error = t.fma(t, -square).muladd(t, square.fma(t, -cube))

    twelfth, twelfth_tail = coefficients.TWELFTH_PARTS[x.width]
    leading = cube.fma(twelfth, t)
    errors = cube_error.muladd(twelfth, cube.fma(twelfth, t - leading)) + division_error
    series = square.polynomial((twelfth_tail, *coefficients.PRECISE_LOG[x.width]))

    ln2, ln2_tail = coefficients.LN2_PARTS[x.width]
    large, small = n.muladd(ln2, leading), n.muladd(ln2_tail, cube * series)
    errors += n.muladd(ln2, -large) + leading
    product = y * (large + small)
    return product, y.muladd(small + errors, y.fma(large, -product))
