"""sum, mean and norm of sparse arrays, from their stored values alone."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from opswitch.dispatch.operator import definition_of
from opswitch.kernels.sparse.long_sums import has_long_columns
from opswitch.operators.arrays import reductions
from opswitch.operators.arrays.reductions import Initial
from opswitch.operators.define import checks
from opswitch.operators.define.axes import Axes, Axis, reduced_axes, reduced_count, reduced_shape
from opswitch.registry.records import BUILT_IN_PRIORITY
from opswitch.storage import Array, Tensor
from opswitch.storage.csr import IN_A_ROW, Csr, stored_rows, trusted_csr
from opswitch.storage.row_sparse import RowSparse

# Reduces a dense array over the `axis` that it is given.
DenseReduction = Callable[..., Array]

_DEFAULTS = {"keepdims": False, "exclude": False}
_dense_sum: DenseReduction = partial(definition_of(reductions.sum).body, **_DEFAULTS)
_dense_norm: DenseReduction = partial(definition_of(reductions.norm).body, **_DEFAULTS)


def _of_stored_rows(data: RowSparse, axes: Axes, reduce: DenseReduction) -> Array:
    stored = reduce(data.values, axis=axes)
    if 0 in axes:
        return stored
    result = np.zeros((data.shape[0], *stored.shape[1:]), stored.dtype)
    result[data.indices] = stored
    return result


def _has_short_rows(matrix: Csr) -> bool:
    """Whether `reduceat` would spend its time starting rows, and a running sum cannot drift."""
    rows = matrix.shape[0]
    many_and_short = rows > 2000 and len(matrix.data) < 64 * rows
    return bool(many_and_short and np.diff(matrix.indptr).max() <= IN_A_ROW)


def _per_line(function: np.ufunc, matrix: Csr, values: Array, axes: Axes) -> Array:
    """`function` over each row or column of `matrix`, with `values` in place of its own."""
    if axes == (0,) and function is np.add:
        wide = values.astype(np.float64) if has_long_columns(matrix, values.dtype) else values
        changed = trusted_csr(wide, matrix.indices, matrix.indptr, matrix.shape)
        with np.errstate(over="ignore", under="ignore"):
            return np.asarray(changed.T @ np.ones(matrix.shape[0], wide.dtype), values.dtype)
    if axes == (1,) and function is np.add and _has_short_rows(matrix):
        # With every value in one column, a product sums each row and needs no vector as wide.
        column = np.zeros(len(values), matrix.indices.dtype)
        stacked = trusted_csr(values, column, matrix.indptr, (matrix.shape[0], 1))
        return np.asarray(stacked @ np.ones(1, values.dtype))
    result = np.zeros(reduced_shape(matrix.shape, axes, False), values.dtype)
    if axes == (0,):
        function.at(result, matrix.indices, values)
    elif axes == (1,):
        starts = matrix.indptr[:-1]
        filled = np.flatnonzero(matrix.indptr[1:] != starts)
        result[filled] = function.reduceat(values, starts[filled], dtype=values.dtype)
    else:
        result[stored_rows(matrix), matrix.indices] = values
    return result


def _sum(data: Tensor, axes: Axes, dtype: checks.DType | None) -> Array:
    if isinstance(data, RowSparse):
        return _of_stored_rows(data, axes, partial(_dense_sum, dtype=dtype))
    if len(axes) == 2:
        return _dense_sum(data.data, dtype=dtype)
    wanted = np.add.reduce(data.data[:0], dtype=dtype).dtype
    values = data.data.astype(checks.widened(np.empty(0, wanted)).dtype, copy=False)
    return _per_line(np.add, data, values, axes).astype(wanted, copy=False)


def _csr_norm(matrix: Csr, axes: Axes, ord: int) -> Array:
    if len(axes) == 2:
        return _dense_norm(matrix.data, ord=ord)
    values = checks.as_float(matrix.data)
    if ord == 1:
        return _per_line(np.add, matrix, np.abs(values), axes)
    with suppress(FloatingPointError), np.errstate(over="raise", under="raise"):
        squares = _per_line(np.add, matrix, np.square(values), axes)
        if not np.isinf(squares).any():
            return np.sqrt(squares, out=squares)
    # Squares that leave the dtype's range need hypot, which is slow and lets inf hide a NaN.
    wide = np.abs(values, dtype=np.result_type(values, np.float64))
    norms = _per_line(np.hypot, matrix, wide, axes).astype(values.dtype)
    norms[_per_line(np.logical_or, matrix, np.isnan(values), axes)] = np.nan
    return norms


def sparse_sum(data: Tensor, axes: Axes, *, dtype: checks.DType | None, initial: Initial) -> Array:
    result = _sum(data, axes, dtype)
    return result if initial is None else result + np.array(initial).astype(result.dtype)


def sparse_mean(data: Tensor, axes: Axes, *, dtype: checks.DType | None) -> Array:
    wanted = checks.floating(data.dtype) if dtype is None else dtype
    sums = _sum(data, axes, np.dtype(np.float32) if wanted == np.float16 else wanted)
    return np.asarray(sums / float(reduced_count(data.shape, axes)), wanted)


def sparse_norm(data: Tensor, axes: Axes, *, ord: int) -> Array:
    if isinstance(data, RowSparse):
        return _of_stored_rows(data, axes, partial(_dense_norm, ord=ord))
    return _csr_norm(data, axes, ord)


def _kernel(
    reduce: Callable[..., Array],
    data: Tensor,
    *,
    axis: Axis,
    keepdims: bool,
    exclude: bool,
    **attrs: Any,
) -> Array:
    axes = reduced_axes(len(data.shape), axis, exclude)
    result = np.asarray(reduce(data, axes, **attrs))
    return result.reshape(reduced_shape(data.shape, axes, True)) if keepdims else result


for _op, _reduce in (
    (reductions.sum, sparse_sum),
    (reductions.mean, sparse_mean),
    (reductions.norm, sparse_norm),
):
    _op.fcompute_ex(
        partial(_kernel, _reduce),
        name=_reduce.__name__,
        backend="sparse",
        stypes=[("csr", "row_sparse")],
        priority=BUILT_IN_PRIORITY,
    )
