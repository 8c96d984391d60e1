"""Products, polynomials and interpolation, in element-wise functions, sums and matrix products."""

import operator
from functools import reduce
from typing import Any

import numpy as np

from opswitch.operators.define.decompositions import decomposes
from opswitch.operators.numpy.operands import along, as_array, with_axes
from opswitch.operators.numpy.ufuncs import polynomial
from opswitch.operators.primitives.indexing import ARRAY, numpy_gather
from opswitch.storage import Tensor


@decomposes(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = as_array(y)
    if x is not None and (x := as_array(x)).ndim == 1:
        dx = np.diff(x)[(..., *[None] * (y.ndim - 1 - axis % y.ndim))]
    elif x is not None:
        dx = np.diff(x, axis=axis)
    return (dx * (along(y, axis, slice(1, None)) + along(y, axis, slice(-1))) / 2.0).sum(axis)


@decomposes(np.cross, np.linalg.cross)
def _cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = np.moveaxis(as_array(a), axisa, -1), np.moveaxis(as_array(b), axisb, -1)

    def minor(i: int, j: int) -> Any:
        """A vector of two elements lacks the terms with a third."""
        has_first, has_second = (p < a.shape[-1] and q < b.shape[-1] for p, q in ((i, j), (j, i)))
        first = a[..., i] * b[..., j] if has_first else 0
        return first - a[..., j] * b[..., i] if has_second else first

    if a.shape[-1] == b.shape[-1] == 2:
        return minor(0, 1)
    return np.stack([minor(1, 2), minor(2, 0), minor(0, 1)], axisc)


@decomposes(np.vecdot, np.linalg.vecdot)
def _vecdot(a: Any, b: Any, *, axis: int = -1, keepdims: bool = False) -> Any:
    a, b = np.moveaxis(as_array(a), axis, -1), np.moveaxis(as_array(b), axis, -1)
    dtype = np.result_type(a.dtype, b.dtype)
    products = a.astype(np.float32 if dtype == np.float16 else dtype) * b
    total = products.sum(-1).astype(dtype)
    return np.expand_dims(total, axis) if keepdims else total


# These two are newer than NumPy 2.0.
decomposes(getattr(np, "matvec", None))(lambda a, v: _vecdot(a, v[..., None, :]))
decomposes(getattr(np, "vecmat", None))(lambda v, a: _vecdot(v[..., None], a, axis=-2))
decomposes(np.linalg.multi_dot)(lambda arrays: reduce(np.dot, arrays))


@decomposes(np.inner, finite_floats=True)
def _inner(a: Tensor, b: Tensor) -> Tensor:
    return np.tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else np.multiply(a, b)


@decomposes(np.kron)
def _kron(a: Any, b: Any) -> Any:
    a, b = (with_axes(max(np.ndim(a), np.ndim(b)), as_array(x)) for x in (a, b))
    spread = a[(*[slice(None), None] * a.ndim, ...)] * b[(*[None, slice(None)] * b.ndim, ...)]
    return spread.reshape([*map(operator.mul, a.shape, b.shape)])


@decomposes(np.trace)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1, dtype)


decomposes(np.linalg.trace)(lambda x, *, offset=0, dtype=None: _trace(x, offset, -2, -1, dtype))


@decomposes(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    x = as_array(x)
    return polynomial([np.zeros_like(x), *as_array(p)], x)


@decomposes(np.linalg.matrix_power, finite_floats=True)
def _matrix_power(a: Tensor, n: int) -> Tensor:
    if n < 0:
        return _matrix_power(np.linalg.inv(a), -n)
    if n < 2:
        return a if n else np.zeros_like(a) + np.eye(a.shape[-1], dtype=a.dtype)
    half = _matrix_power(a, n // 2)
    return half @ half @ a if n % 2 else half @ half


@decomposes(np.convolve, finite_floats=True)
def _convolve(a: Tensor, v: Tensor, mode: Any = "full") -> Tensor:
    a, v = sorted((np.atleast_1d(as_array(x)) for x in (a, v)), key=len, reverse=True)
    width = len(v)
    full = np.lib.stride_tricks.sliding_window_view(np.pad(a, width - 1), width) @ v[::-1]
    mode = mode[0].lower() if isinstance(mode, str) else "vsf"[mode]
    first = {"f": 0, "s": (width - 1) // 2, "v": width - 1}[mode]
    return full[first : first + len(a) if mode == "s" else len(full) - first]


@decomposes(np.correlate, finite_floats=True)
def _correlate(a: Tensor, v: Tensor, mode: Any = "valid") -> Tensor:
    """NumPy slides the shorter array, which decides where the middle of "same" lies."""
    a, v = as_array(a), as_array(v)
    return _convolve(a, v[::-1], mode) if len(a) >= len(v) else _convolve(v, a[::-1], mode)[::-1]


@decomposes(np.interp, finite_floats=True)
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


@decomposes(np.linspace, finite_floats=True)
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
