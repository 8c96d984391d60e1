"""NumPy's and SciPy's functions, written again in simpler ones.

Each entry is plain NumPy code that also runs on traced arrays with free lengths. It gives the
function's own value, to rounding, for every dtype and for NaN, infinities, signed zeros, integer
limits and tails. A call that it cannot answer raises `TypeError`. The one exception is that no
arithmetic shows the sign of a NaN, so every NaN counts as positive.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opswitch.graph.tracing.lowering.arrays import along
from opswitch.graph.tracing.lowering.subscripts import arange, grid_of
from opswitch.graph.tracing.lowering.table import as_array
from opswitch.operators.checks import with_axis
from opswitch.operators.ordering import top_positions
from opswitch.operators.primitives.chain import chain
from opswitch.operators.primitives.indexing import ARRAY, WHOLE, numpy_gather
from opswitch.runtime import special
from opswitch.storage.lengths import as_length, larger

_LN2 = math.log(2)
# Parts that add up to pi / 2. The first is short, so that its multiples are exact.
_HEAD = round(math.pi * 2**30) / 2**31
_RIGHT_ANGLE = _HEAD, math.pi / 2 - _HEAD, math.cos(math.pi / 2)
# Past this erfc is 0 in every dtype, and so is the tail of the normal distribution.
_END_OF_TAILS = 40
# The series for erfcx is in (x - c) / (x + c), and this c makes it short.
_ERFCX_CENTRE = 3.0
# A longer scan is regrouped, so that it takes few steps.
_LONGEST_PLAIN_SCAN = 32
_ASSOCIATIVE = (
    *(np.add, np.multiply, np.maximum, np.minimum, np.fmax, np.fmin, np.hypot),
    *(np.logaddexp, np.logaddexp2, np.logical_and, np.logical_or, np.logical_xor),
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor),
)


def _polynomial(coefficients: Sequence[Any], x: Any) -> Any:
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
    scaled = _polynomial(series, (z - _ERFCX_CENTRE) / (z + _ERFCX_CENTRE)) / (1 + 2 * z)
    tail = scaled * np.exp((head - size) * (head + size) * rate) * np.exp(head * head * -rate)
    return np.where(x < 0, 2 - tail, np.where(x == 0, 1, tail))


def _erf(x: Any) -> Any:
    series = [2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(12, -1, -1)]
    far = np.sign(x) * (1 - _erfc(np.abs(x)))
    return np.where(np.abs(x) < 0.5, x * _polynomial(series, -x * x), far)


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


#: The operands have the dtype in which NumPy computes the function, and at least 32 bits.
ELEMENTWISE: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((np.log1p, special.log1p), _log1p),
    **dict.fromkeys((np.expm1, special.expm1), _expm1),
    **dict.fromkeys((np.exp2, special.exp2), lambda x: 2**x),
    **dict.fromkeys((np.cbrt, special.cbrt), _cbrt),
    **dict.fromkeys((np.deg2rad, np.radians), lambda x: x * (math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda x: x * (180 / math.pi)),
    **{np.log2: partial(_logarithm, 2), np.log10: partial(_logarithm, 10), np.hypot: _hypot},
    **{np.signbit: _signbit, np.copysign: _copysign, np.arctan2: _arctan2},
    **{np.remainder: _remainder, np.floor_divide: _floor_divide},
    **{special.erfc: _erfc, special.logit: _logit},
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
    special.exp10: lambda x: 10**x,
    special.expit: lambda x: 1 / (1 + np.exp(-x)),
    special.ndtr: lambda x: _erfc(-x, 0.5) / 2,
    special.log_expit: lambda x: -np.logaddexp(0, -x),
    special.xlogy: lambda a, b: np.where((a == 0) & (b == b), 0, a * np.log(b)),
    special.xlog1py: lambda a, b: np.where((a == 0) & (b == b), 0, a * np.log1p(b)),
    special.entr: lambda x: np.where(x < 0, -np.inf, np.where(x == 0, 0, -x * np.log(x))),
    chain: lambda dy, slope: np.where(dy == 0, 0, dy * slope),
}
#: These take precedence where the operands are integers.
OF_INTEGERS: dict[Any, Callable[..., Any]] = {
    **{np.power: _integer_power, np.fmod: _integer_fmod, np.negative: lambda x: 0 - x},
    **{np.fmax: np.maximum, np.fmin: np.minimum},
    np.left_shift: partial(_shift, operator.mul),
    np.right_shift: partial(_shift, operator.floordiv),
}
#: These hold for float64, and use the function itself in float32 at most.
OF_FLOAT64: dict[Any, Callable[..., Any]] = {
    **{np.sinh: _sinh, np.cosh: _cosh, np.arcsinh: _arcsinh, np.arccosh: _arccosh},
    **{np.tan: _tan, np.arctan: _arctan, special.erf: _erf},
    np.arcsin: lambda x: np.arctan(x / np.sqrt((1 - x) * (1 + x))),
    np.arccos: lambda x: 2 * np.arctan(np.sqrt((1 - x) / (1 + x))),
    np.arctanh: lambda x: np.copysign(np.log1p(2 * np.abs(x) / (1 - np.abs(x))) / 2, x),
}


def compared_across_signs(function: np.ufunc, a: Any, b: Any) -> Any:
    """A comparison of signed integers with unsigned ones, which no one dtype holds."""
    is_settled, outcome = (
        (a < 0, function(0, 1)) if a.dtype.kind == "i" else (b < 0, function(1, 0))
    )
    unsigned = function(a.astype(np.uint64), b.astype(np.uint64))
    return unsigned | is_settled if outcome else unsigned & ~is_settled


def _flat_or_along(a: Any, axis: Any) -> tuple[Any, int]:
    return (a.reshape(a.size), 0) if axis is None or not a.ndim else (a, axis % a.ndim)


def _in_rows(a: Any, axis: Any, keepdims: bool) -> Any:
    """With the axes to reduce as one last axis. The others have the shape of the result."""
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    kept = [1 if at in axes else n for at, n in enumerate(a.shape) if keepdims or at not in axes]
    moved = np.moveaxis(a, axes, range(a.ndim - len(axes), a.ndim))
    return moved.reshape((*kept, math.prod(a.shape[at] for at in axes)))


def _accumulate(ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None) -> Any:
    dtype = ufunc.accumulate(np.ones(1, array.dtype), dtype=dtype).dtype
    array, length = array.astype(dtype), array.shape[axis]
    if ufunc is np.add:
        return np.cumsum(array, axis, dtype)
    if int(length) <= _LONGEST_PLAIN_SCAN:
        found = [along(array, axis, slice(1))]
        for at in range(1, length):
            found.append(ufunc(found[-1], along(array, axis, slice(at, at + 1))))
        return np.concatenate(found, axis)
    if ufunc not in _ASSOCIATIVE:
        raise TypeError(f"{ufunc.__name__} would take a step for each element")
    # The product of a stretch may overflow where no product from the start does.
    array = array.astype(np.float64) if ufunc is np.multiply and dtype.kind == "f" else array
    for step in (2**power for power in range(int(length - 1).bit_length())):
        joined = ufunc(along(array, axis, slice(-step)), along(array, axis, slice(step, None)))
        array = np.concatenate([along(array, axis, slice(step)), joined], axis)
    return array.astype(dtype)


def _reduce(
    ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, *, keepdims: bool = False
) -> Any:
    dtype = ufunc.reduce(np.ones(1, array.dtype), dtype=dtype).dtype
    rows = _in_rows(array.astype(dtype), axis if array.ndim else None, keepdims)
    if ufunc.identity is not None:
        start = ufunc.reduce(np.empty(0, dtype), dtype=dtype)
        rows = np.concatenate([np.full_like(rows, start, shape=(*rows.shape[:-1], 1)), rows], -1)
    return _accumulate(ufunc, rows, -1, dtype)[..., -1]


def _cumprod(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return _accumulate(np.multiply, *_flat_or_along(a, axis), dtype)


def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    a, axis = _flat_or_along(a, axis)
    return top_positions(a, k=a.shape[axis], axis=axis, largest=False)


def _sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    a, axis = _flat_or_along(a, axis)
    return np.take_along_axis(a, _argsort(a, axis), axis)


def _median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    rows = _in_rows(a, axis, keepdims)
    count = rows.shape[-1]
    middle = _sort(rows)[..., larger(count - 1, 0) // 2 : count // 2 + 1].mean(-1)
    return np.where(np.isnan(rows).any(-1), np.nan, middle) if a.dtype.kind == "f" else middle


def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    a = as_array(a)
    if weights is None:
        return a.mean(axis, keepdims=keepdims)
    weights = as_array(weights)
    dtype = np.result_type(a.dtype, weights.dtype, *[np.float64] * (a.dtype.kind != "f"))
    if weights.ndim != a.ndim or weights.shape != a.shape:
        axes = normalize_axis_tuple(axis, a.ndim)
        weights = np.moveaxis(
            weights[(..., *[None] * (a.ndim - len(axes)))], range(len(axes)), axes
        )
    a, weights = a.astype(dtype), weights.astype(dtype)
    return (a * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims)


def _skipping_nan(
    ufunc: np.ufunc, a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None
) -> Any:
    start = {} if initial is None else {"initial": initial}
    if a.dtype.kind != "f":
        return ufunc.reduce(a, axis, keepdims=keepdims, **start)
    filled = np.where(np.isnan(a), -np.inf if ufunc is np.maximum else np.inf, a)
    found = ufunc.reduce(filled, axis, keepdims=keepdims, **start)
    return found if start else np.where(np.isnan(a).all(axis, keepdims=keepdims), np.nan, found)


def _statistic(function: Callable[..., Any], a: Any, *args: Any, **kwargs: Any) -> Any:
    """Of integers and float16, by the statistic of wider floats."""
    if a.dtype.char in "fd":
        raise TypeError("one of its options has no simpler form")
    if a.dtype.kind != "f":
        return function(a.astype(np.float64), *args, **kwargs)
    dtype = function(np.ones((1,) * a.ndim, a.dtype), *args, **kwargs).dtype
    return function(a.astype(np.float32), *args, **kwargs).astype(dtype)


def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = as_array(y)
    if x is not None and (x := as_array(x)).ndim == 1:
        dx = np.diff(x)[(..., *[None] * (y.ndim - 1 - axis % y.ndim))]
    elif x is not None:
        dx = np.diff(x, axis=axis)
    return (dx * (along(y, axis, slice(1, None)) + along(y, axis, slice(-1))) / 2.0).sum(axis)


def _cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    a, b = np.moveaxis(as_array(a), axis, -1), np.moveaxis(as_array(b), axis, -1)
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise TypeError("the vectors must have three elements")
    after, before = [1, 2, 0], [2, 0, 1]
    return np.moveaxis(a[..., after] * b[..., before] - a[..., before] * b[..., after], -1, axis)


def _vecdot(a: Any, b: Any, *, axis: int = -1) -> Any:
    a, b = np.moveaxis(as_array(a), axis, -1), np.moveaxis(as_array(b), axis, -1)
    dtype = np.result_type(a.dtype, b.dtype)
    products = a.astype(np.float32 if dtype == np.float16 else dtype) * b
    return products.sum(-1).astype(dtype)


def _with_axes(ndim: int, a: Any) -> Any:
    return a[(*[None] * (ndim - a.ndim), ...)]


def _kron(a: Any, b: Any) -> Any:
    a, b = (_with_axes(max(np.ndim(a), np.ndim(b)), as_array(x)) for x in (a, b))
    spread = a[(*[slice(None), None] * a.ndim, ...)] * b[(*[None, slice(None)] * b.ndim, ...)]
    return spread.reshape([*map(operator.mul, a.shape, b.shape)])


def _block(arrays: Any) -> Any:
    def rank(part: Any, depth: int = 0) -> int:
        if type(part) is list:
            return max(rank(each, depth + 1) for each in part)
        return max(depth, np.ndim(part))

    def joined(part: Any) -> tuple[Any, int]:
        if type(part) is not list:
            return _with_axes(rank(arrays), as_array(part)), -1
        blocks, axes = zip(*map(joined, part), strict=True)
        return np.concatenate(blocks, axes[0]), axes[0] - 1

    return joined(arrays)[0].copy()


def _polyval(p: Any, x: Any) -> Any:
    x = as_array(x)
    return _polynomial([np.zeros_like(x), *as_array(p)], x)


def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1, dtype)


def _modf(x: Any) -> Any:
    x = x.astype(np.result_type(x.dtype, np.float16))
    return np.copysign(np.where(np.isinf(x), 0, x - np.trunc(x)), x), np.trunc(x)


def _sinc(x: Any) -> Any:
    angle = np.pi * x
    if angle.dtype != np.float64:
        return np.where(angle == 0, 1, np.sin(angle) / angle)
    count = np.where(np.abs(angle) < 1e6, 2 * np.rint(angle / np.pi), 0)
    sine = np.sin(_less_right_angles(angle, count)) * (1 - np.abs(np.fmod(count, 4)))
    return np.where(angle == 0, 1, sine / angle)


def _round(a: Any, decimals: int = 0) -> Any:
    if a.dtype.kind in "iu" and decimals >= 0:
        return a.copy()
    if not decimals:
        return np.rint(a)
    unit = 10.0 ** abs(decimals)
    return (np.rint(a * unit) / unit if decimals > 0 else np.rint(a / unit) * unit).astype(a.dtype)


def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if x.dtype.kind != "f":
        return x.copy()
    top = np.finfo(x.dtype).max
    found = np.where(x == np.inf, top if posinf is None else posinf, x)
    found = np.where(x == -np.inf, -top if neginf is None else neginf, found)
    return np.where(np.isnan(x), nan, found).astype(x.dtype)


def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = (x if type(x) in (int, float) else as_array(x) for x in (a, b))
    b = float(b) if type(b) in (int, float) else b.astype(np.result_type(b.dtype, 1.0))
    found = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return found | np.isnan(a) & np.isnan(b) if equal_nan else found


def _triangle(keeps: Any, m: Any, k: int = 0) -> Any:
    rows, columns = grid_of((m.shape[0], *m.shape)[-2:])
    return np.where(keeps(columns - rows, k), m, m.dtype.type(0))


def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    a, axis = _flat_or_along(as_array(a), axis)
    places = as_array(indices).astype(np.int64)
    return numpy_gather(a, places, key=(*[WHOLE] * axis, ARRAY, ...))


def _tile(a: Any, reps: Any) -> Any:
    reps = [*map(as_length, reps if np.iterable(reps) else [reps])]
    a = _with_axes(len(reps), a)
    pairs = list(zip([1] * (a.ndim - len(reps)) + reps, a.shape, strict=True))
    spread = np.broadcast_to(a[(*[None, slice(None)] * a.ndim, ...)], sum(pairs, ()))
    return spread.reshape([*map(math.prod, pairs)])


def repeat(a: Any, repeats: int, axis: int | None = None) -> Any:
    if not isinstance(repeats, int | np.integer):
        raise TypeError("every element must be repeated the same number of times")
    a, axis = _flat_or_along(a, axis)
    spread = with_axis(a.shape, axis, a.shape[axis], repeats)
    merged = with_axis(a.shape, axis, a.shape[axis] * repeats)
    return np.broadcast_to(a[(*[slice(None)] * (axis + 1), None)], spread).reshape(merged)


def _pad(array: Any, pad_width: Any, mode: str) -> Any:
    if mode not in ("edge", "wrap", "reflect", "symmetric") or type(pad_width) is dict:
        raise TypeError
    for axis, (before, after) in enumerate(np.broadcast_to(pad_width, (array.ndim, 2)).tolist()):
        length = array.shape[axis]
        places = arange(before + length + after) - before
        if mode == "edge":
            places = np.minimum(np.maximum(places, 0), length - 1)
        elif mode == "wrap":
            places = places % length
        else:
            period = 2 * length if mode == "symmetric" else 2 * length - 2
            places = np.minimum(places % period, (-places - (mode == "symmetric")) % period)
        array = _take(array, places, axis) if before or after else array
    return array


#: The other functions, with the parameters that each entry takes.
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{"ufunc.accumulate": _accumulate, "ufunc.reduce": _reduce, np.cumprod: _cumprod},
    **{np.argsort: _argsort, np.sort: _sort, np.median: _median, np.average: _average},
    **{f: partial(_statistic, f) for f in (np.mean, np.nanmean, np.var, np.std, np.linalg.norm)},
    np.nanmax: partial(_skipping_nan, np.maximum),
    np.nanmin: partial(_skipping_nan, np.minimum),
    np.nansum: lambda a, *args, **kwargs: np.where(a == a, a, a.dtype.type(0)).sum(*args, **kwargs),
    np.ptp: lambda a, axis=None, **kwargs: a.max(axis, **kwargs) - a.min(axis, **kwargs),
    np.count_nonzero: lambda a, axis=None, *, keepdims=False: (a != 0).sum(axis, keepdims=keepdims),
    **{np.trapezoid: _trapezoid, np.cross: _cross, np.kron: _kron, np.trace: _trace},
    **{np.vecdot: _vecdot, np.linalg.vecdot: _vecdot, np.polyval: _polyval},
    np.linalg.multi_dot: lambda arrays: reduce(np.dot, arrays),
    **{np.modf: _modf, np.sinc: _sinc, np.round: _round, np.around: _round, np.fix: np.trunc},
    **{np.nan_to_num: _nan_to_num, np.isclose: _isclose},
    np.allclose: lambda *args, **kwargs: _isclose(*args, **kwargs).all(),
    **{np.tril: partial(_triangle, operator.le), np.triu: partial(_triangle, operator.ge)},
    **{np.take: _take, np.tile: _tile, np.repeat: repeat, np.pad: _pad, np.block: _block},
    **{np.fliplr: lambda m: m[:, ::-1], np.flipud: lambda m: m[::-1]},
}
