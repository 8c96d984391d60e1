"""dot and FullyConnected with a sparse operand, on SciPy and NumPy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opswitch.dispatch.operator import definition_of
from opswitch.kernels.sparse.kernel import SPARSE, sparse_kernel
from opswitch.kernels.sparse.long_sums import has_long_columns, has_long_rows, in_pieces
from opswitch.kernels.sparse.structure import reading_little, used_columns
from opswitch.operators.arrays.dot import as_matrix, dot, product_shape, product_stype
from opswitch.operators.define import checks
from opswitch.operators.define.summation import matrix_product
from opswitch.operators.nn.fully_connected import fully_connected, split_features
from opswitch.storage import CSR, DENSE, ROW_SPARSE, Array, Spec, Tensor
from opswitch.storage.casts import cast
from opswitch.storage.csr import Csr, index_dtype, trusted_csr, without_empty_rows
from opswitch.storage.row_sparse import TABLE_RATIO, RowSparse, find_rows, trusted_row_sparse
from opswitch.storage.tensors import stype

_dense_dot = definition_of(dot).body


# Gives `matrix @ dense` or, if told so, `matrix.T @ dense`. It adds the terms one by one.
Multiply = Callable[[Csr, Array, bool], Array]


def _on_scipy(matrix: Csr, dense: Array, transposed: bool) -> Any:
    return (matrix.T if transposed else matrix) @ dense


def _times(multiply: Multiply, matrix: Csr, dense: Array, transposed: bool) -> Array:
    dtype = np.promote_types(matrix.dtype, dense.dtype)
    if transposed:
        wide = dense.astype(np.float64) if has_long_columns(matrix, dtype) else dense
        product = multiply(matrix, checks.widened(wide), True)
    else:
        matrix, dense = reading_little(matrix, dense, dtype)
        wide = checks.widened(dense)
        if has_long_rows(matrix, dtype):
            product = in_pieces(matrix, lambda pieces: multiply(pieces, wide, False))
        else:
            product = multiply(matrix, wide, False)
    with np.errstate(over="ignore", under="ignore"):
        return np.asarray(product, dtype)


def _filled_rows(
    multiply: Multiply, matrix: Csr, dense: Array, transposed: bool
) -> tuple[Array, Array]:
    """The rows of the product that any stored entry adds to: their indices and their values."""
    if transposed:
        rows, positions = used_columns(matrix)
        kept = trusted_csr(matrix.data, positions, matrix.indptr, (matrix.shape[0], len(rows)))
    else:
        rows, kept = without_empty_rows(matrix)
    return rows, _times(multiply, kept, dense, transposed)


def _meeting(matrix: Csr, other: RowSparse, transposed: bool) -> Csr:
    """The part of `matrix` that meets stored rows, numbered as the rows of `other.values` are."""
    count = len(other.indices)
    if count == other.shape[0]:
        return matrix
    if transposed:
        return matrix[other.indices]
    if matrix.shape[1] <= TABLE_RATIO * len(matrix.data):
        return matrix[:, other.indices]  # SciPy makes a table with an entry for each column.
    positions, stored = find_rows(other, matrix.indices)
    kept = np.flatnonzero(stored)
    indptr = kept.searchsorted(matrix.indptr)
    return trusted_csr(matrix.data[kept], positions[kept], indptr, (matrix.shape[0], count))


def csr_times(
    multiply: Multiply,
    lhs: Csr,
    rhs: Tensor,
    *,
    transpose_a: bool,
    transpose_b: bool,
    forward_stype: str | None,
) -> Tensor:
    shape = product_shape(lhs.shape, rhs.shape, transpose_a, transpose_b)
    wanted = product_stype((CSR, stype(rhs)), transpose_a, transpose_b, forward_stype)
    if isinstance(rhs, RowSparse):
        lhs, rhs = _meeting(lhs, rhs, transpose_a), rhs.values
    dense = as_matrix(rhs, True).T if transpose_b else as_matrix(rhs, False)
    if wanted is DENSE:
        return _times(multiply, lhs, dense, transpose_a).reshape(shape)
    rows, values = _filled_rows(multiply, lhs, dense, transpose_a)
    return cast(trusted_row_sparse(values.reshape(len(rows), *shape[1:]), rows, shape), wanted)


def dense_times(
    multiply: Multiply,
    lhs: Array,
    rhs: Tensor,
    *,
    transpose_a: bool,
    transpose_b: bool,
    forward_stype: str | None,
) -> Tensor:
    shape = product_shape(lhs.shape, rhs.shape, transpose_a, transpose_b)
    wanted = product_stype((DENSE, stype(rhs)), transpose_a, transpose_b, forward_stype)
    dense = as_matrix(lhs, False).T if transpose_a else as_matrix(lhs, True)
    if isinstance(rhs, RowSparse):
        return cast(_times_rows(dense, rhs, transpose_b).reshape(shape), wanted)
    if wanted is not CSR:
        return cast(_times(multiply, rhs, dense.T, not transpose_b).T.reshape(shape), wanted)
    columns, values = _filled_rows(multiply, rhs, dense.T, not transpose_b)
    dtype = index_dtype(shape, values.size)
    indptr = np.arange(shape[0] + 1, dtype=dtype) * len(columns)
    return trusted_csr(values.T.ravel(), np.tile(columns.astype(dtype), shape[0]), indptr, shape)


sparse_kernel(dot, CSR, (DENSE, ROW_SPARSE))(partial(csr_times, _on_scipy))
sparse_kernel(dot, DENSE, SPARSE, variant="rhs")(partial(dense_times, _on_scipy))


def _times_rows(dense: Array, sparse: RowSparse, transposed: bool) -> Array:
    if not transposed or sparse.ndim == 1:
        product: Array = _dense_dot(dense[:, sparse.indices], sparse.values)
        return product
    stored = _dense_dot(dense, sparse.values, transpose_b=True)
    product = np.zeros((len(dense), *sparse.shape[:-1]), stored.dtype)
    product[:, sparse.indices] = stored
    return product


def _nothing_sparse(*specs: Spec | None, **_: Any) -> str | None:
    return None if any(spec and spec.stype is not DENSE for spec in specs) else "no input is sparse"


@sparse_kernel(fully_connected, DENSE, (DENSE, ROW_SPARSE), unless=_nothing_sparse)
@checks.quiet
def _fully_connected(
    data: Array, weight: Tensor, bias: Tensor | None, *, flatten: bool, **_: Any
) -> Array:
    leading = split_features(data.shape, flatten)[0]
    rows = as_matrix(checks.widened(data), sums_last=not flatten)
    if isinstance(weight, RowSparse):
        result = _times_rows(rows, weight, transposed=True)
    else:
        result = matrix_product(rows, weight.T)
    if isinstance(bias, RowSparse):
        result[:, bias.indices] += bias.values.reshape(-1)
    elif bias is not None:
        result += bias.reshape(-1)
    return result.reshape(*leading, weight.shape[0]).astype(data.dtype, copy=False)
