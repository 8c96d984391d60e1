"""Element-wise functions, in simpler ones.

A ufunc's operands have the dtype in which NumPy computes it, and at least 32 bits.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from opswitch.operators.define.decompositions import DECOMPOSITIONS, decomposes
from opswitch.operators.numpy.operands import (
    as_array,
)
from opswitch.operators.primitives.chain import chain
from opswitch.runtime import special
from opswitch.storage import Tensor

_LN2 = math.log(2)
# Parts that add up to pi / 2. The first is short, so that its multiples are exact.
_HEAD = round(math.pi * 2**30) / 2**31
_RIGHT_ANGLE = _HEAD, math.pi / 2 - _HEAD, math.cos(math.pi / 2)
# Past this erfc is 0 in every dtype, and so is the tail of the normal distribution.
_END_OF_TAILS = 40
# The series for erfcx is in (x - c) / (x + c), and this c makes it short.
_ERFCX_CENTRE = 3.0


def polynomial(coefficients: Sequence[Any], x: Any) -> Any:
    return reduce(lambda total, coefficient: total * x + coefficient, coefficients)


def _signbit(x: Any) -> Any:
    return (x < 0) | (1 / x < 0)


def _copysign(a: Any, b: Any) -> Any:
    return np.abs(a) * (1 - 2 * _signbit(b).astype(a.dtype))


def _log1p(x: Any) -> Any:
    """The ratio undoes the rounding of `1 + x`."""
    u = 1 + x
    return np.where(u == 1, x, np.log(u) * np.where(np.isinf(u), 1, x / (u - 1)))


def _expm1(x: Any) -> Any:
    half = np.tanh(x / 2)
    near_zero = np.where(np.abs(x) < 1e-17, x, 2 * half / (1 - half))
    return np.where(np.abs(x) < 0.5, near_zero, np.exp(x) - 1)


def _logarithm(base: int, x: Any) -> Any:
    """The nearest power is taken out first, so that a power gives a whole number."""
    limits = np.finfo(x.dtype)
    low, high = (math.log(x, base) for x in (limits.smallest_subnormal, limits.max))
    whole = np.clip(np.rint(np.log(x) / math.log(base)), math.ceil(low), math.ceil(high - 1.001))
    power = base**whole
    # A subnormal power of ten has too few digits to divide by.
    whole = np.where((power < limits.tiny) & (power != x), 0, whole)
    return whole + np.log(x / base**whole) / math.log(base)


def _cbrt(x: Any) -> Any:
    """A step of Newton's method makes up for the rounding of a third."""
    root = np.sign(x) * np.abs(x) ** (1 / 3)
    return np.where((x == 0) | np.isinf(x), x, root + (x / (root * root) - root) / 3)


def _hypot(a: Any, b: Any) -> Any:
    """A power of two keeps the squares in range, and rounds nothing."""
    large, sixteenth = np.maximum(np.abs(a), np.abs(b)), np.finfo(a.dtype).maxexp // 16
    edge, factor = (a.dtype.type(2.0 ** (count * sixteenth)) for count in (5, 11))
    scale = np.where(large > edge, 1 / factor, np.where(large < 1 / edge, factor, a.dtype.type(1)))
    found = np.sqrt(np.square(a * scale) + np.square(b * scale)) / scale
    return np.where(np.isinf(a) | np.isinf(b), np.inf, found)


def _arctan2(y: Any, x: Any) -> Any:
    slope = np.where(np.abs(y) == np.abs(x), np.abs(np.sign(y)), np.abs(y / x))
    angle = np.arctan(slope)
    return np.copysign(np.where(_signbit(x), math.pi - angle, angle), y)


def _less_right_angles(x: Any, count: Any) -> Any:
    """Right to rounding in float64, however little is left, for a count of up to a million."""
    return reduce(lambda left, part: left - count * part, _RIGHT_ANGLE, x)


def _tan(x: Any) -> Any:
    """Right angles are taken off first, since near a pole a cosine may be all rounding error."""
    count = np.where(np.abs(x) < 1e6, np.rint(x / (math.pi / 2)), 0)
    rest = _less_right_angles(x, count)
    ratio = np.sin(rest) / np.cos(rest)
    return np.where(x == 0, x, np.where(np.fmod(count, 2) == 0, ratio, -1 / ratio))


def _arctan(x: Any) -> Any:
    """The angle in float32, and then the small angle that is left, which equals its tangent."""
    if x.dtype != np.float64:
        raise TypeError("takes float64")
    size = np.minimum(np.abs(x), 1e18)
    rough = np.arctan(size.astype(np.float32)).astype(x.dtype)
    sine, cosine = np.sin(rough), np.cos(rough)
    return np.copysign(rough + (size * cosine - sine) / (cosine + size * sine), x)


def _sinh(x: Any) -> Any:
    grown = np.expm1(np.abs(x))
    return np.copysign(np.where(np.abs(x) > 20, _cosh(x), (grown + grown / (grown + 1)) / 2), x)


def _cosh(x: Any) -> Any:
    """exp(x) itself overflows before its half does."""
    root = np.exp(np.abs(x) / 2)
    return np.where(np.abs(x) > 20, root / 2 * root, (np.exp(x) + np.exp(-x)) / 2)


def _arcsinh(x: Any) -> Any:
    size = np.abs(x)
    moderate = np.log1p(size + x * x / (1 + np.sqrt(1 + x * x)))
    return np.copysign(np.where(size > 1e9, np.log(size) + _LN2, moderate), x)


def _arccosh(x: Any) -> Any:
    return np.where(x > 1e9, np.log(x) + _LN2, np.log1p(x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1)))


def _gap(a: Any, b: Any) -> Any:
    """Equal infinities are no distance apart."""
    return np.where(a == b, 0, np.abs(a - b))


def _logit(x: Any) -> Any:
    return np.where(np.abs(x - 0.5) < 0.25, np.log1p((2 * x - 1) / (1 - x)), np.log(x / (1 - x)))


@cache
def _erfcx_series(degree: int) -> list[float]:
    def flattened(t: Any) -> Any:
        x = _ERFCX_CENTRE * (1 + t) / (1 - t)
        return special.erfcx(x) * (1 + 2 * x)

    points = np.polynomial.chebyshev.chebpts1(8 * degree)
    series = np.polynomial.chebyshev.chebfit(points, flattened(points), degree)
    return [*map(float, np.polynomial.chebyshev.cheb2poly(series)[::-1])]


def _erfc(x: Any, rate: float = 1.0) -> Any:
    """Of `x * sqrt(rate)`. The square is taken in two parts, as exp would magnify its rounding."""
    size = np.minimum(np.abs(x), _END_OF_TAILS)
    head, z = np.rint(size * 64) / 64, size * math.sqrt(rate)
    series = _erfcx_series(23 if x.dtype.itemsize > 4 else 10)
    scaled = polynomial(series, (z - _ERFCX_CENTRE) / (z + _ERFCX_CENTRE)) / (1 + 2 * z)
    tail = scaled * np.exp((head - size) * (head + size) * rate) * np.exp(head * head * -rate)
    return np.where(x < 0, 2 - tail, np.where(x == 0, 1, tail))


def _erf(x: Any) -> Any:
    series = [2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(12, -1, -1)]
    far = np.sign(x) * (1 - _erfc(np.abs(x)))
    return np.where(np.abs(x) < 0.5, x * polynomial(series, -x * x), far)


def _remainder(a: Any, b: Any) -> Any:
    rest = np.fmod(a, b)
    return np.copysign(np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest), b)


def _floor_divide(a: Any, b: Any) -> Any:
    rest = np.fmod(a, b)
    near = (a - rest) / b - ((rest != 0) & ((rest < 0) != (b < 0))).astype(a.dtype)
    whole = np.floor(near) + (near - np.floor(near) > 0.5).astype(a.dtype)
    return np.where(b == 0, a / b, np.copysign(whole, a / b))


def _integer_fmod(a: Any, b: Any) -> Any:
    rest = a % b
    return np.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _integer_power(base: Any, exponent: Any) -> Any:
    """By squaring, which wraps as NumPy does. NumPy has no answer for a negative exponent."""
    if base.dtype.kind == "f":
        raise TypeError("takes integers")
    is_fixed = isinstance(exponent, np.integer)
    result = base * 0 + 1
    for bit in range(int(exponent).bit_length() if is_fixed else 8 * exponent.dtype.itemsize):
        is_set = exponent & np.uint64(1 << bit).astype(exponent.dtype) != 0
        if not is_fixed or is_set:
            result = result * (base if is_fixed else np.where(is_set, base, 1))
        base = base * base
    return result


def _shift(step: Callable[[Any, Any], Any], a: Any, count: Any) -> Any:
    """In steps that the dtype can hold. A count outside its width shifts every bit out."""
    if not isinstance(count, np.integer):
        raise TypeError("integers can be shifted only by a fixed number of bits")
    width = 8 * a.dtype.itemsize
    left = int(count) if 0 <= count < width else width
    return reduce(step, [2 ** min(left - at, width - 2) for at in range(0, left, width - 2)], +a)


_ENTRIES: dict[Any, Any] = {
    **dict.fromkeys((np.log1p, "special.log1p"), _log1p),
    **dict.fromkeys((np.expm1, "special.expm1"), _expm1),
    **dict.fromkeys((np.exp2, "special.exp2"), lambda x: 2**x),
    **dict.fromkeys((np.cbrt, "special.cbrt"), _cbrt),
    **dict.fromkeys((np.deg2rad, np.radians), lambda x: x * (math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda x: x * (180 / math.pi)),
    **{np.log2: partial(_logarithm, 2), np.log10: partial(_logarithm, 10), np.hypot: _hypot},
    **{np.signbit: _signbit, np.copysign: _copysign, np.arctan2: _arctan2},
    **{np.remainder: _remainder, np.floor_divide: _floor_divide},
    **{"special.erfc": _erfc, "special.logit": _logit},
    np.square: lambda x: x * x,
    np.not_equal: lambda a, b: ~(a == b),
    np.isfinite: lambda x: ~(np.isnan(x) | np.isinf(x)),
    np.trunc: lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    np.logaddexp: lambda a, b: np.maximum(a, b) + np.log1p(np.exp(-_gap(a, b))),
    np.logaddexp2: lambda a, b: np.maximum(a, b) + np.log1p(np.exp2(-_gap(a, b))) / _LN2,
    np.fmax: lambda a, b: np.where((a >= b) | np.isnan(b), a, b),
    np.fmin: lambda a, b: np.where((a <= b) | np.isnan(b), a, b),
    np.heaviside: lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    np.clip: lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "special.exp10": lambda x: 10**x,
    "special.expit": lambda x: 1 / (1 + np.exp(-x)),
    "special.ndtr": lambda x: _erfc(-x, 0.5) / 2,
    "special.log_expit": lambda x: -np.logaddexp(0, -x),
    "special.xlogy": lambda a, b: np.where((a == 0) & (b == b), 0, a * np.log(b)),
    "special.xlog1py": lambda a, b: np.where((a == 0) & (b == b), 0, a * np.log1p(b)),
    "special.entr": lambda x: np.where(x < 0, -np.inf, np.where(x == 0, 0, -x * np.log(x))),
    chain: lambda dy, slope: np.where(dy == 0, 0, dy * slope),
    **{np.sinh: _sinh, np.cosh: _cosh, np.arcsinh: _arcsinh, np.arccosh: _arccosh},
    **{np.tan: _tan, np.arctan: _arctan, "special.erf": _erf},
    np.arcsin: lambda x: np.arctan(x / np.sqrt((1 - x) * (1 + x))),
    np.arccos: lambda x: 2 * np.arctan(np.sqrt((1 - x) / (1 + x))),
    np.arctanh: lambda x: np.copysign(np.log1p(2 * np.abs(x) / (1 - np.abs(x))) / 2, x),
    **{np.power: _integer_power, np.fmod: _integer_fmod},
    np.left_shift: partial(_shift, operator.mul),
    np.right_shift: partial(_shift, operator.floordiv),
}
DECOMPOSITIONS.update(_ENTRIES)


@decomposes(np.modf)
def _modf(x: Any) -> Any:
    x = x.astype(np.result_type(x.dtype, np.float16))
    return np.copysign(np.where(np.isinf(x), 0, x - np.trunc(x)), x), np.trunc(x)


@decomposes(np.sinc)
def _sinc(x: Any) -> Any:
    angle = np.pi * x
    if angle.dtype != np.float64:
        return np.where(angle == 0, 1, np.sin(angle) / angle)
    count = np.where(np.abs(angle) < 1e6, 2 * np.rint(angle / np.pi), 0)
    sine = np.sin(_less_right_angles(angle, count)) * (1 - np.abs(np.fmod(count, 4)))
    return np.where(angle == 0, 1, sine / angle)


@decomposes(np.sinc, finite_floats=True)
def _sinc_for_slopes(x: Tensor) -> Tensor:
    """By its series near zero, where the two terms of the quotient's slope cancel."""
    is_near = np.abs(x) < 1 / np.pi
    # Each branch gets only arguments at which all its derivatives are finite.
    square = np.square(np.pi * np.where(is_near, x, 0))
    series: Any = 1
    for n in range(16, 0, -2):
        series = 1 - square / (n * (n + 1)) * series
    return np.where(is_near, series, half_turns(x)[0] / (np.pi * np.where(is_near, 1, x)))


def half_turns(x: Any) -> tuple[Any, Any]:
    """sin(πx) and cos(πx), exact at the integers."""
    whole = np.rint(x)
    sign, angle = 1 - 2 * (whole % 2), math.pi * (x - whole)
    return sign * np.sin(angle), sign * np.cos(angle)


@decomposes(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    if a.dtype.kind in "iu" and decimals >= 0:
        return a.copy()
    if not decimals:
        return np.rint(a)
    unit = 10.0 ** abs(decimals)
    return (np.rint(a * unit) / unit if decimals > 0 else np.rint(a / unit) * unit).astype(a.dtype)


@decomposes(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if x.dtype.kind != "f":
        return x.copy()
    top = np.finfo(x.dtype).max
    found = np.where(x == np.inf, top if posinf is None else posinf, x)
    found = np.where(x == -np.inf, -top if neginf is None else neginf, found)
    return np.where(np.isnan(x), nan, found).astype(x.dtype)


@decomposes(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = (x if type(x) in (int, float) else as_array(x) for x in (a, b))
    b = float(b) if type(b) in (int, float) else b.astype(np.result_type(b.dtype, 1.0))
    found = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return found | np.isnan(a) & np.isnan(b) if equal_nan else found


decomposes(np.allclose)(lambda *args, **kwargs: _isclose(*args, **kwargs).all())
decomposes(np.fix)(np.trunc)
decomposes(np.i0, finite_floats=True)(lambda x: special.i0(x))
decomposes(np.imag, finite_floats=True)(np.zeros_like)
decomposes("astype", finite_floats=True)(lambda a, *_, **__: a)
