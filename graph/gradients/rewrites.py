"""NumPy functions that run as one step, written again in functions that have gradients."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opswitch.graph.tracing.lowering.arrays import along
from opswitch.graph.tracing.lowering.table import as_array
from opswitch.operators.primitives.indexing import ARRAY, numpy_gather
from opswitch.storage import Tensor


def _scanned(ufunc: np.ufunc, array: Tensor, axis: int = 0, dtype: Any = None) -> Tensor:
    """In doubling steps, as holds for an associative function."""
    if ufunc.identity is None and ufunc not in (np.maximum, np.minimum, np.fmax, np.fmin):
        raise TypeError
    step = 1
    while step < array.shape[axis]:
        joined = ufunc(along(array, axis, slice(-step)), along(array, axis, slice(step, None)))
        array, step = np.concatenate([along(array, axis, slice(step)), joined], axis), 2 * step
    return array


def _cumulative(ufunc: np.ufunc, a: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    return _scanned(ufunc, a.ravel() if axis is None or not a.ndim else a, axis or 0)


def _in_rows(a: Tensor, axis: Any) -> tuple[Tensor, Callable[[Tensor, bool], Tensor]]:
    """With the axes to reduce as one last axis, and a function that gives a result its shape."""
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    kept = [length for at, length in enumerate(a.shape) if at not in axes]
    rows = np.moveaxis(a, axes, range(len(kept), a.ndim)).reshape(*kept, -1)
    return rows, lambda result, keepdims: np.expand_dims(result, axes) if keepdims else result


def _reduced(ufunc: np.ufunc, a: Tensor, axis: Any = 0, *, keepdims: bool = False) -> Tensor:
    rows, shaped = _in_rows(a, axis)
    return shaped(_scanned(ufunc, rows, -1)[..., -1], keepdims)


def _sort(a: Tensor, axis: int | None = -1, kind: Any = None, stable: Any = None) -> Tensor:
    a, axis = (a.ravel(), 0) if axis is None else (a, axis)
    return np.take_along_axis(a, np.argsort(a, axis, stable=True), axis)


def _median(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    rows, shaped = _in_rows(a, axis)
    ranked, count = _sort(rows), rows.shape[-1]
    return shaped((ranked[..., (count - 1) // 2] + ranked[..., count // 2]) / 2, keepdims)


def _average(a: Tensor, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    a = as_array(a)
    weights = np.ones(a.shape, a.dtype) if weights is None else as_array(weights)
    if weights.shape != a.shape:
        weights = np.moveaxis(weights[(..., *[None] * (a.ndim - 1))], 0, axis)
    return (a * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims)


def _trapezoid(y: Tensor, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    y = np.moveaxis(y, axis, -1)
    if x is not None:
        dx = np.diff(x if np.ndim(x) == 1 else np.moveaxis(x, axis, -1))
    return (dx * (y[..., 1:] + y[..., :-1]) / 2).sum(-1)


def _cross(a: Tensor, b: Tensor, *, axis: int = -1) -> Tensor:
    a, b = np.moveaxis(as_array(a), axis, -1), np.moveaxis(as_array(b), axis, -1)
    after, before = [1, 2, 0], [2, 0, 1]
    return np.moveaxis(a[..., after] * b[..., before] - a[..., before] * b[..., after], -1, axis)


def _kron(a: Tensor, b: Tensor) -> Tensor:
    ndim = max(np.ndim(a), np.ndim(b))
    a, b = (x.reshape((1,) * (ndim - x.ndim) + x.shape) for x in map(as_array, (a, b)))
    spread = np.expand_dims(a, tuple(range(1, 2 * ndim, 2))) * np.expand_dims(
        b, tuple(range(0, 2 * ndim, 2))
    )
    return spread.reshape(np.multiply(a.shape, b.shape))


def _convolve(a: Tensor, v: Tensor, mode: str = "full") -> Tensor:
    a, v = sorted(map(as_array, (a, v)), key=len, reverse=True)
    width = len(v)
    full = np.lib.stride_tricks.sliding_window_view(np.pad(a, width - 1), width) @ v[::-1]
    first = {"full": 0, "same": (width - 1) // 2, "valid": width - 1}[mode]
    return full[first : first + len(a) if mode == "same" else len(full) - first]


def _interp(x: Tensor, xp: Tensor, fp: Tensor) -> Tensor:
    x, xp, fp = map(as_array, (x, xp, fp))
    right = np.clip(np.searchsorted(xp, x, "right"), 1, len(xp) - 1)
    x0, x1, f0, f1 = (
        numpy_gather(each, at, key=(ARRAY,)) for each in (xp, fp) for at in (right - 1, right)
    )
    return f0 + np.clip((x - x0) / (x1 - x0), 0, 1) * (f1 - f0)


def _sinc(x: Tensor) -> Tensor:
    angle = np.pi * x
    return np.where(np.abs(x) < 1e-4, 1 - angle * angle / 6, np.sin(angle) / angle)


def _polyval(p: Any, x: Tensor) -> Tensor:
    result = np.zeros_like(x)
    for coefficient in p:
        result = result * x + coefficient
    return result


def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Tensor:
    return start + np.multiply.outer(np.linspace(0, 1, num, endpoint), stop - start)


def _flat(a: Tensor, decimals: int = 0) -> Tensor:
    return np.zeros_like(a)


def _trace(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return np.diagonal(a, offset, axis1, axis2).sum(-1)


def _matrix_power(a: Tensor, n: int) -> Tensor:
    base, result = a if n >= 0 else np.linalg.inv(a), np.zeros_like(a) + np.eye(a.shape[-1])
    for _ in range(abs(n)):
        result = result @ base
    return result


def _bincount(x: Tensor, weights: Tensor, minlength: int = 0) -> Tensor:
    total = np.zeros_like(weights, np.float64, shape=len(np.bincount(x, minlength=minlength)))
    np.add.at(total, x, weights)
    return total


def _block(arrays: Any) -> Tensor:
    if not isinstance(arrays[0], list):
        return np.concatenate([np.atleast_1d(each) for each in arrays], -1)
    if isinstance(arrays[0][0], list):
        raise TypeError
    return np.concatenate([_block([*map(np.atleast_2d, row)]) for row in arrays], -2)


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """For float16, which NumPy's statistics treat in ways of their own."""

    def widened(a: Tensor, *args: Any, **kwargs: Any) -> Any:
        if a.dtype != np.float16:
            raise TypeError
        return function(a.astype(np.float32), *args, **kwargs)

    return widened


#: The same function, written again. A call that does not fit the parameters has no gradient.
REWRITES: dict[Any, Callable[..., Any]] = {
    "ufunc.accumulate": _scanned,
    "ufunc.reduce": _reduced,
    np.cumprod: partial(_cumulative, np.multiply),
    np.sort: _sort,
    np.median: _median,
    np.average: _average,
    np.trapezoid: _trapezoid,
    np.kron: _kron,
    np.bincount: _bincount,
    np.block: _block,
    np.linalg.multi_dot: lambda arrays: reduce(np.matmul, arrays),
    np.convolve: _convolve,
    np.correlate: lambda a, v, mode="valid": _convolve(a, as_array(v)[::-1], mode),
    np.interp: _interp,
    np.sinc: _sinc,
    np.polyval: _polyval,
    np.linspace: _linspace,
    np.trace: _trace,
    np.linalg.trace: lambda x, offset=0: _trace(x, offset, -2, -1),
    np.linalg.matrix_power: _matrix_power,
    np.modf: lambda x: (x - np.trunc(x), np.trunc(x)),
    np.nan_to_num: lambda x, **_: np.where(np.isfinite(x), x, 0),
    np.nanmax: lambda a, *args, **kwargs: np.where(a == a, a, -np.inf).max(*args, **kwargs),
    np.nanmin: lambda a, *args, **kwargs: np.where(a == a, a, np.inf).min(*args, **kwargs),
    **dict.fromkeys((np.round, np.around, np.fix, np.imag), _flat),
    **dict.fromkeys((np.cross, np.linalg.cross), _cross),
    **dict.fromkeys(
        (np.vecdot, np.linalg.vecdot),
        lambda a, b, *, axis=-1: (np.moveaxis(a, axis, -1) * np.moveaxis(b, axis, -1)).sum(-1),
    ),
    **{function: _in_float32(function) for function in (np.mean, np.var, np.std, np.linalg.norm)},
    # These are newer than NumPy 2.0.
    getattr(np, "matvec", None): lambda a, v: (a * v[..., None, :]).sum(-1),
    getattr(np, "vecmat", None): lambda v, a: (v[..., None] * a).sum(-2),
    getattr(np, "cumulative_prod", None): lambda x, *, axis=None: _cumulative(np.multiply, x, axis),
}
