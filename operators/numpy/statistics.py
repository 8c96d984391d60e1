"""Means, spreads and ranks, in sums and gathers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opswitch.operators.define.axes import reduced_count
from opswitch.operators.define.checks import floating
from opswitch.operators.define.decompositions import decomposes
from opswitch.operators.numpy.operands import as_array, flat_or_along, in_rows
from opswitch.operators.primitives.ordering import top_positions
from opswitch.storage.lengths import is_free, larger


def _in_floats(statistic: Callable[..., Any]) -> Callable[..., Any]:
    """With NumPy's rules for the dtype. `statistic` gets float32 or wider."""

    def of_any(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
        a = as_array(a)
        dtype = floating(a.dtype) if dtype is None else np.dtype(dtype)
        if dtype.kind != "f" or a.dtype.kind == "c":
            raise TypeError("takes real numbers, and gives floats")
        wide = a.astype(np.promote_types(dtype, np.float32), copy=False)
        return statistic(wide, axis, **options).astype(dtype, copy=False)

    return of_any


def _sum_where(a: Any, where: Any, axis: Any, **options: Any) -> Any:
    return np.where(where, a, a.dtype.type(0)).sum(axis, **options)


def _count_where(a: Any, where: Any, axis: Any, keepdims: bool) -> Any:
    return np.broadcast_to(where, a.shape).sum(axis, keepdims=keepdims).astype(a.dtype)


def _mean(a: Any, axis: Any, *, keepdims: bool = False, where: Any = True) -> Any:
    if where is True:
        return a.mean(axis, keepdims=keepdims)
    return _sum_where(a, where, axis, keepdims=keepdims) / _count_where(a, where, axis, keepdims)


def _var(
    a: Any, axis: Any, *, ddof: Any = 0, keepdims: bool = False, where: Any = True,
    mean: Any = None, correction: Any = 0,
) -> Any:  # fmt: skip
    centred = a - (_mean(a, axis, keepdims=True, where=where) if mean is None else mean)
    if where is not True:
        count = np.maximum(_count_where(a, where, axis, keepdims) - ddof - correction, 0)
        return np.square(np.where(where, centred, 0)).sum(axis, keepdims=keepdims) / count
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    count = reduced_count(a.shape, axes) - ddof - correction
    squares = np.square(centred).sum(axes, keepdims=keepdims)
    return squares / (1.0 * larger(count, 0) if is_free(count) else float(max(count, 0)))


def _std(a: Any, axis: Any, **options: Any) -> Any:
    return np.sqrt(_var(a, axis, **options))


def _laid_out(a: Any) -> Any:
    """NumPy skips NaN in a copy, whose layout decides that of the sum of a broadcast array."""
    return a.copy("K") if a.ndim > 2 else a


def _not_nan(a: Any, where: Any) -> Any:
    return a == a if where is True else (a == a) & where


def _without_nan(statistic: Any, a: Any, axis: Any, *, where: Any = True, **options: Any) -> Any:
    a = _laid_out(a)
    return statistic(a, axis, where=_not_nan(a, where), **options)


decomposes(np.mean)(_in_floats(_mean))
decomposes(np.var)(_in_floats(_var))
decomposes(np.std)(_in_floats(_std))
decomposes(np.nanmean)(_in_floats(partial(_without_nan, _mean)))
# NumPy gives NaN where too few values are left, and these two give infinity.
decomposes(np.nanvar, finite_floats=True)(_in_floats(partial(_without_nan, _var)))
decomposes(np.nanstd, finite_floats=True)(_in_floats(partial(_without_nan, _std)))


@decomposes(np.nansum)
def _nansum(
    a: Any, axis: Any = None, dtype: Any = None, *, where: Any = True, **options: Any
) -> Any:
    a = _laid_out(as_array(a))
    return _sum_where(a, _not_nan(a, where), axis, dtype=dtype, **options)


def _extreme_of_numbers(ufunc: np.ufunc, a: Any, axis: Any = None, **options: Any) -> Any:
    if a.dtype.kind != "f":
        return ufunc.reduce(a, axis, **options)
    filled = np.where(np.isnan(a), -np.inf if ufunc is np.maximum else np.inf, a)
    found = ufunc.reduce(filled, axis, **options)
    if "initial" in options:
        return found
    return np.where(np.isnan(a).all(axis, **options), np.nan, found)


decomposes(np.nanmax)(partial(_extreme_of_numbers, np.maximum))
decomposes(np.nanmin)(partial(_extreme_of_numbers, np.minimum))


@decomposes(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@decomposes(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return (a != 0).sum(axis, keepdims=keepdims)


def _norm_in_floats(norm: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    """Of integers and float16, by the norm of wider floats, which a trace has a rule for."""
    if x.dtype.char in "fd":
        raise TypeError("one of its options has no simpler form")
    if x.dtype.kind != "f":
        return norm(x.astype(np.float64), *args, **kwargs)
    dtype = norm(np.ones((1,) * x.ndim, x.dtype), *args, **kwargs).dtype
    return norm(x.astype(np.float32), *args, **kwargs).astype(dtype)


for _norm in (np.linalg.norm, np.linalg.vector_norm):
    decomposes(_norm)(partial(_norm_in_floats, _norm))


@decomposes(np.argsort)
def _argsort(
    a: Any, axis: Any = -1, kind: Any = None, order: None = None, *, stable: Any = None
) -> Any:
    a, axis = flat_or_along(a, axis)
    return top_positions(a, k=a.shape[axis], axis=axis, largest=False)


@decomposes(np.sort)
def _sort(
    a: Any, axis: Any = -1, kind: Any = None, order: None = None, *, stable: Any = None
) -> Any:
    a, axis = flat_or_along(a, axis)
    return np.take_along_axis(a, _argsort(a, axis), axis)


@decomposes(np.median)
def _median(
    a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False
) -> Any:
    rows = in_rows(a := as_array(a), axis, keepdims)
    count = rows.shape[-1]
    middle = _sort(rows)[..., larger(count - 1, 0) // 2 : count // 2 + 1].mean(-1)
    return np.where(np.isnan(rows).any(-1), np.nan, middle) if a.dtype.kind == "f" else middle


@decomposes(np.average)
def _average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    a = as_array(a)
    if weights is None and not returned:
        return a.mean(axis, keepdims=keepdims)
    weights = np.ones_like(a) if weights is None else as_array(weights)
    dtype = np.result_type(a.dtype, weights.dtype, *[np.float64] * (a.dtype.kind != "f"))
    if weights.ndim != a.ndim or weights.shape != a.shape:
        axes = normalize_axis_tuple(axis, a.ndim)
        padded = weights[(..., *[None] * (a.ndim - len(axes)))]
        weights = np.moveaxis(padded, range(len(axes)), axes)
    a, weights = a.astype(dtype), weights.astype(dtype)
    total = weights.sum(axis, keepdims=keepdims)
    average = (a * weights).sum(axis, keepdims=keepdims) / total
    return (average, np.broadcast_to(total, average.shape)) if returned else average
