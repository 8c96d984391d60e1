"""Scans, reductions and statistics that run as one step, in functions that have gradients."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opswitch.graph.tracing.lowering.arrays import along
from opswitch.graph.tracing.lowering.table import as_array
from opswitch.operators.primitives.derivatives import lead
from opswitch.storage import Tensor


def _scanned(ufunc: np.ufunc, array: Tensor, axis: int = 0, dtype: Any = None) -> Tensor:
    if ufunc.identity is None and ufunc not in (np.maximum, np.minimum, np.fmax, np.fmin):
        raise TypeError
    if ufunc not in (np.logaddexp, np.logaddexp2):
        return _doubled(lambda a, b: [ufunc(*a, *b)], [array], axis)[0]

    # Apart from the largest term, what the others add is not lost in its rounding.
    def joined(a: list[Tensor], b: list[Tensor]) -> list[Tensor]:
        largest = np.maximum(a[0], b[0])
        return [largest, ufunc(*(lead(top, largest) + rest for top, rest in (a, b)))]

    return np.add(*_doubled(joined, [array, np.zeros_like(array)], axis))


def _doubled(join: Callable[..., list[Tensor]], parts: list[Tensor], axis: int) -> list[Tensor]:
    """A scan in doubling steps, as holds for an associative function."""
    step = 1
    while step < parts[0].shape[axis]:
        first, earlier, later = (
            [along(each, axis, span) for each in parts]
            for span in (slice(step), slice(-step), slice(step, None))
        )
        pairs = zip(first, join(earlier, later), strict=True)
        parts, step = [np.concatenate(pair, axis) for pair in pairs], 2 * step
    return parts


def _cumulative(ufunc: np.ufunc, a: Tensor, axis: int | None = None, dtype: Any = None) -> Tensor:
    return _scanned(ufunc, a.ravel() if axis is None or not a.ndim else a, axis or 0)


def _cumulative_prod(
    x: Tensor, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    x, axis = np.atleast_1d(x), axis or 0
    if include_initial:
        x = np.concatenate([np.ones_like(along(x, axis, slice(1))), x], axis)
    return _scanned(np.multiply, x, axis)


def _in_rows(a: Tensor, axis: Any) -> tuple[Tensor, Callable[[Tensor, bool], Tensor]]:
    """With the axes to reduce as one last axis, and a function that gives a result its shape."""
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    kept = [length for at, length in enumerate(a.shape) if at not in axes]
    count = math.prod(a.shape[at] for at in axes)
    rows = np.moveaxis(a, axes, range(len(kept), a.ndim)).reshape(*kept, count)
    return rows, lambda result, keepdims: np.expand_dims(result, axes) if keepdims else result


def _reduced(
    ufunc: np.ufunc,
    a: Tensor,
    axis: Any = 0,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    a, initial = as_array(a), ufunc.identity if initial is None else initial
    if where is not True:
        a = np.where(where, a, initial if ufunc.identity is None else ufunc.identity)
    rows, shaped = _in_rows(a, axis)
    if initial is not None:
        first = np.broadcast_to(as_array(initial).astype(a.dtype), (*rows.shape[:-1], 1))
        rows = np.concatenate([first, rows], -1)
    return shaped(_scanned(ufunc, rows, -1)[..., -1], keepdims)


def _as_reduction(ufunc: np.ufunc) -> Callable[..., Tensor]:
    return lambda a, axis=None, *args, **kwargs: _reduced(ufunc, a, axis, *args, **kwargs)


def _mean(
    a: Tensor,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tensor:
    a = _at_least_float32(a)
    where = np.broadcast_to(where, a.shape)
    count = where.sum(axis, keepdims=keepdims).astype(a.dtype)
    return np.where(where, a, 0).sum(axis, keepdims=keepdims) / count


def _var(
    a: Tensor,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = 0,
) -> Tensor:
    a = _at_least_float32(a)
    where = np.broadcast_to(where, a.shape)
    mean = _mean(a, axis, keepdims=True, where=where) if mean is None else mean
    count = np.maximum(where.sum(axis, keepdims=keepdims) - ddof - correction, 0).astype(a.dtype)
    return np.square(np.where(where, a - mean, 0)).sum(axis, keepdims=keepdims) / count


def _std(*args: Any, **kwargs: Any) -> Tensor:
    return np.sqrt(_var(*args, **kwargs))


def _skipping_nan(statistic: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, *args, where=True, **kwargs: statistic(
        a, *args, where=(a == a) & where, **kwargs
    )


def _at_least_float32(a: Any) -> Tensor:
    return (a := as_array(a)).astype(np.promote_types(a.dtype, np.float32), copy=False)


def _sort(
    a: Tensor, axis: int | None = -1, kind: Any = None, order: None = None, *, stable: Any = None
) -> Tensor:
    a, axis = (a.ravel(), 0) if axis is None else (a, axis)
    return np.take_along_axis(a, np.argsort(a, axis, stable=True), axis)


def _median(
    a: Tensor,
    axis: Any = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Tensor:
    rows, shaped = _in_rows(as_array(a), axis)
    ranked, count = _sort(rows), rows.shape[-1]
    return shaped((ranked[..., (count - 1) // 2] + ranked[..., count // 2]) / 2, keepdims)


def _average(
    a: Tensor,
    axis: Any = None,
    weights: Any = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    a = as_array(a)
    weights = np.ones(a.shape, a.dtype) if weights is None else as_array(weights)
    if weights.shape != a.shape:
        padded = weights[(..., *[None] * (a.ndim - weights.ndim))]
        weights = np.moveaxis(padded, range(weights.ndim), axis)
    total = weights.sum(axis, keepdims=keepdims)
    average = (a * weights).sum(axis, keepdims=keepdims) / total
    return (average, np.broadcast_to(total, average.shape)) if returned else average


REDUCTIONS: dict[Any, Callable[..., Any]] = {
    "ufunc.accumulate": _scanned,
    "ufunc.reduce": _reduced,
    np.cumprod: partial(_cumulative, np.multiply),
    np.sort: _sort,
    np.median: _median,
    np.average: _average,
    np.ptp: lambda a, *args, **kwargs: a.max(*args, **kwargs) - a.min(*args, **kwargs),
    np.nanmax: lambda a, *args, **kwargs: np.where(a == a, a, -np.inf).max(*args, **kwargs),
    np.nanmin: lambda a, *args, **kwargs: np.where(a == a, a, np.inf).min(*args, **kwargs),
    **{np.sum: _as_reduction(np.add), np.prod: _as_reduction(np.multiply)},
    **dict.fromkeys((np.max, np.amax), _as_reduction(np.maximum)),
    **dict.fromkeys((np.min, np.amin), _as_reduction(np.minimum)),
    **{np.mean: _mean, np.var: _var, np.std: _std},
    **{np.nanmean: _skipping_nan(_mean), np.nansum: _skipping_nan(_as_reduction(np.add))},
    **{np.nanvar: _skipping_nan(_var), np.nanstd: _skipping_nan(_std)},
    getattr(np, "cumulative_prod", None): _cumulative_prod,
}
