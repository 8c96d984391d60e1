"""NumPy functions that run as one step, written again in functions that have gradients."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from opswitch.graph.gradients.reductions import REDUCTIONS
from opswitch.graph.tracing.lowering.arrays import along
from opswitch.graph.tracing.lowering.table import as_array, leaves_of
from opswitch.operators.checks import with_axis
from opswitch.operators.primitives.indexing import ARRAY, numpy_gather
from opswitch.operators.primitives.special_slopes import half_turns
from opswitch.runtime import special
from opswitch.storage import Tensor


def _trapezoid(y: Tensor, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    y = as_array(y)
    if x is not None and (x := as_array(x)).ndim == 1:
        dx = np.moveaxis(np.diff(x)[(..., *[None] * (y.ndim - 1))], 0, axis)
    elif x is not None:
        dx = np.diff(x, axis=axis)
    return (dx * (along(y, axis, slice(1, None)) + along(y, axis, slice(-1))) / 2).sum(axis)


def _cross(
    a: Tensor, b: Tensor, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = np.moveaxis(as_array(a), axisa, -1), np.moveaxis(as_array(b), axisb, -1)
    if a.shape[-1] == b.shape[-1] == 2:
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    a, b = (
        x if x.shape[-1] == 3 else np.concatenate([x, np.zeros_like(x[..., :1])], -1)
        for x in (a, b)
    )
    after, before = [1, 2, 0], [2, 0, 1]
    return np.moveaxis(a[..., after] * b[..., before] - a[..., before] * b[..., after], -1, axisc)


def _vecdot(a: Tensor, b: Tensor, *, axis: int = -1, keepdims: bool = False) -> Tensor:
    total = (np.moveaxis(as_array(a), axis, -1) * np.moveaxis(as_array(b), axis, -1)).sum(-1)
    return np.expand_dims(total, axis) if keepdims else total


def _inner(a: Tensor, b: Tensor) -> Tensor:
    return np.tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else np.multiply(a, b)


def _kron(a: Tensor, b: Tensor) -> Tensor:
    ndim = max(np.ndim(a), np.ndim(b))
    a, b = (x.reshape((1,) * (ndim - x.ndim) + x.shape) for x in map(as_array, (a, b)))
    spread = np.expand_dims(a, tuple(range(1, 2 * ndim, 2))) * np.expand_dims(
        b, tuple(range(0, 2 * ndim, 2))
    )
    return spread.reshape(np.multiply(a.shape, b.shape))


def _convolve(a: Tensor, v: Tensor, mode: Any = "full") -> Tensor:
    a, v = sorted((np.atleast_1d(as_array(x)) for x in (a, v)), key=len, reverse=True)
    width = len(v)
    full = np.lib.stride_tricks.sliding_window_view(np.pad(a, width - 1), width) @ v[::-1]
    mode = mode[0].lower() if isinstance(mode, str) else "vsf"[mode]
    first = {"f": 0, "s": (width - 1) // 2, "v": width - 1}[mode]
    return full[first : first + len(a) if mode == "s" else len(full) - first]


def _correlate(a: Tensor, v: Tensor, mode: Any = "valid") -> Tensor:
    """NumPy slides the shorter array, which decides where the middle of "same" lies."""
    a, v = as_array(a), as_array(v)
    return _convolve(a, v[::-1], mode) if len(a) >= len(v) else _convolve(v, a[::-1], mode)[::-1]


def _interp(
    x: Tensor, xp: Tensor, fp: Tensor, left: Any = None, right: Any = None, period: Any = None
) -> Tensor:
    x, xp, fp = map(as_array, (x, xp, fp))
    if period is not None:
        x, xp, left, right = x % abs(period), xp % abs(period), None, None
        order = np.argsort(xp)
        xp, fp = (numpy_gather(each, order, key=(ARRAY,)) for each in (xp, fp))
        xp = np.concatenate([xp[-1:] - abs(period), xp, xp[:1] + abs(period)])
        fp = np.concatenate([fp[-1:], fp, fp[:1]])
    after = np.minimum(np.maximum(np.searchsorted(xp, x, "right"), 1), len(xp) - 1)
    x0, x1, f0, f1 = (
        numpy_gather(each, at, key=(ARRAY,)) for each in (xp, fp) for at in (after - 1, after)
    )
    inside = np.where(x0 == x1, f1, f0 + (x - x0) / np.where(x0 == x1, 1, x1 - x0) * (f1 - f0))
    left, right = fp[0] if left is None else left, fp[-1] if right is None else right
    return np.where(x < xp[0], left, np.where(x > xp[-1], right, inside))


def _sinc(x: Tensor) -> Tensor:
    """By its series near zero, where the two terms of the quotient's slope cancel."""
    is_near = np.abs(x) < 1 / np.pi
    # Each branch gets only arguments at which all its derivatives are finite.
    square = np.square(np.pi * np.where(is_near, x, 0))
    series: Any = 1
    for n in range(16, 0, -2):
        series = 1 - square / (n * (n + 1)) * series
    return np.where(is_near, series, half_turns(x)[0] / (np.pi * np.where(is_near, 1, x)))


def _nan_to_num(
    x: Tensor, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tensor:
    """The stand-ins may be differentiated too. Those that NumPy chooses are constants."""
    above, below = (0 if each is None else each for each in (posinf, neginf))
    return np.where(np.isfinite(x), x, np.where(x > 0, above, np.where(x < 0, below, nan)))


def _pad(array: Tensor, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Tensor:
    if mode != "constant":
        raise TypeError
    array = as_array(array)
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    values = np.broadcast_to(as_array(constant_values), (array.ndim, 2))
    for axis in range(array.ndim):
        before, after = (
            np.broadcast_to(values[axis, side], with_axis(array.shape, axis, widths[axis, side]))
            for side in range(2)
        )
        array = np.concatenate([before, array, after], axis)
    return array


def _polyval(p: Any, x: Tensor) -> Tensor:
    result = np.zeros_like(x := as_array(x))
    for coefficient in p:
        result = result * x + coefficient
    return result


def _linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    span = as_array(stop) - as_array(start)
    points = np.moveaxis(start + np.multiply.outer(np.linspace(0, 1, num, endpoint), span), 0, axis)
    return (points, span / (num - endpoint)) if retstep else points


def _flat(a: Tensor, decimals: int = 0) -> Tensor:
    return np.zeros_like(a)


def _trace(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    return np.diagonal(a, offset, axis1, axis2).sum(-1)


def _matrix_power(a: Tensor, n: int) -> Tensor:
    if n < 0:
        return _matrix_power(np.linalg.inv(a), -n)
    if n < 2:
        return a if n else np.zeros_like(a) + np.eye(a.shape[-1], dtype=a.dtype)
    half = _matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


def _bincount(x: Tensor, weights: Tensor, minlength: int = 0) -> Tensor:
    total = np.zeros_like(weights, np.float64, shape=len(np.bincount(x, minlength=minlength)))
    np.add.at(total, x, weights)
    return total


def _block(arrays: Any) -> Tensor:
    depth, first = 0, arrays
    while type(first) is list:
        depth, first = depth + 1, first[0]
    ndim = max(depth, *map(np.ndim, leaves_of(arrays)))

    def joined(part: Any, axis: int) -> Tensor:
        if axis:
            return np.concatenate([joined(each, axis + 1) for each in part], axis)
        return as_array(part)[(*[None] * (ndim - np.ndim(part)), ...)]

    return joined(arrays, -depth)


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """For float16, which NumPy's norms treat in ways of their own."""

    def widened(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.dtype != np.float16:
            raise TypeError
        return function(x.astype(np.float32), *args, **kwargs)

    return widened


#: The same function, written again. A call that does not fit the parameters has no gradient.
REWRITES: dict[Any, Callable[..., Any]] = {
    **REDUCTIONS,
    np.trapezoid: _trapezoid,
    np.kron: _kron,
    np.inner: _inner,
    np.bincount: _bincount,
    np.block: _block,
    np.linalg.multi_dot: lambda arrays: reduce(np.matmul, arrays),
    np.convolve: _convolve,
    np.correlate: _correlate,
    np.interp: _interp,
    np.sinc: _sinc,
    np.polyval: _polyval,
    np.linspace: _linspace,
    np.trace: _trace,
    np.linalg.trace: lambda x, offset=0, dtype=None: _trace(x, offset, -2, -1),
    np.linalg.matrix_power: _matrix_power,
    np.modf: lambda x: (x - np.trunc(x), np.trunc(x)),
    np.nan_to_num: _nan_to_num,
    np.pad: _pad,
    np.i0: lambda x: special.i0(x),
    "astype": lambda a, *_, **__: a,
    **dict.fromkeys((np.round, np.around, np.fix, np.imag), _flat),
    **dict.fromkeys((np.cross, np.linalg.cross), _cross),
    **dict.fromkeys((np.vecdot, np.linalg.vecdot), _vecdot),
    **{function: _in_float32(function) for function in (np.linalg.norm, np.linalg.vector_norm)},
    # These are newer than NumPy 2.0.
    getattr(np, "matvec", None): lambda a, v: (a * v[..., None, :]).sum(-1),
    getattr(np, "vecmat", None): lambda v, a: (v[..., None] * a).sum(-2),
}
