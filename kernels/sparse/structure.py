"""Working with where a canonical sparse array stores its values."""

import math
from typing import Any

import numpy as np

from opswitch.storage import Array, Shape, Spec, Tensor
from opswitch.storage.csr import Csr, trusted_csr
from opswitch.storage.row_sparse import TABLE_RATIO, RowSparse, trusted_row_sparse
from opswitch.storage.spec import MAX_LENGTH, require_memory
from opswitch.storage.stored import map_stored, values_of

_PIECE = 1 << 15


def with_dtype(tensor: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """A copy of a dense or sparse array in another dtype."""
    if isinstance(tensor, np.ndarray):
        return tensor.astype(dtype)
    return map_stored(lambda values: values.astype(dtype), tensor)


def broadcast(sparse: Tensor, shape: Shape) -> Tensor:
    """The array with its axes of length 1 stretched to `shape`. It may share memory."""
    if sparse.shape == shape:
        return sparse
    copies = math.prod(new for old, new in zip(sparse.shape, shape, strict=True) if old != new)
    require_memory(Spec((min(values_of(sparse).size * copies, MAX_LENGTH),), sparse.dtype))
    if isinstance(sparse, RowSparse):
        rows = sparse.indices
        if sparse.shape[0] != shape[0] and len(rows):
            rows = np.arange(shape[0])
        values = sparse.values if len(rows) else sparse.values[:0]
        return trusted_row_sparse(np.broadcast_to(values, (len(rows), *shape[1:])), rows, shape)
    (height, width), data, indices, indptr = shape, sparse.data, sparse.indices, sparse.indptr
    if sparse.shape[1] != width:
        indices = np.tile(np.arange(width if len(data) else 0), len(data))
        data, indptr = data.repeat(width), indptr.astype(np.int64) * width
    if sparse.shape[0] != height:
        indptr = np.arange(height + 1) * len(data)
        data, indices = np.tile(data, height), np.tile(indices, height)
    return trusted_csr(data, indices, indptr, shape)


def used_columns(matrix: Csr) -> tuple[Array, Array]:
    """The columns that store anything, and each stored entry's position among those."""
    indices: Array = matrix.indices
    width = matrix.shape[1]
    if width > TABLE_RATIO * len(indices):
        columns, positions = np.unique(indices, return_inverse=True)
        return columns.astype(np.int64), positions.astype(indices.dtype)
    used = np.zeros(width, bool)
    # In pieces, since a well-filled matrix has shown all its columns long before its end.
    step = max(2 * width, _PIECE)
    for start in range(0, len(indices), step):
        used[indices[start : start + step].astype(np.intp, copy=False)] = True
        if used.all():
            return np.arange(width), indices
    columns = np.flatnonzero(used)
    table = np.empty(width, indices.dtype)
    table[columns] = np.arange(len(columns))
    return columns, table.take(indices)


def reading_little(matrix: Csr, dense: Array, dtype: np.dtype[Any]) -> tuple[Csr, Array]:
    """Operands with the same product, such that copying `dense` as `dtype` costs the least.

    Native code wants it contiguous, and it may have far more rows than the product reads.
    """
    stored, flags = len(matrix.data), dense.flags
    if stored >= len(dense) or (dense.dtype == dtype and flags.c_contiguous and flags.aligned):
        return matrix, dense
    renumbered = np.arange(stored, dtype=matrix.indptr.dtype)
    shape = matrix.shape[0], stored
    return trusted_csr(matrix.data, renumbered, matrix.indptr, shape), dense[matrix.indices]
