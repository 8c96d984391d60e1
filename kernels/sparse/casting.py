"""Kernels that move stored values and compute nothing: casts, row selection and Concat."""

from typing import Any

import numpy as np

from opswitch.kernels.sparse.kernel import SPARSE, sparse_kernel
from opswitch.kernels.sparse.structure import with_dtype
from opswitch.operators.arrays import casting
from opswitch.operators.arrays.binary import backward_add
from opswitch.operators.arrays.casting import cast_storage, retained_rows, sparse_retain
from opswitch.operators.arrays.concat import concat
from opswitch.operators.define.checks import DType
from opswitch.storage import CSR, DENSE, ROW_SPARSE, Array, StorageType, Tensor
from opswitch.storage.casts import cast, map_buffers
from opswitch.storage.csr import Csr, index_dtype, trusted_csr
from opswitch.storage.row_sparse import (
    RowSparse,
    distinct_rows,
    find_rows,
    take_rows,
    trusted_row_sparse,
)


@sparse_kernel(cast_storage, (DENSE, *SPARSE))
def _cast(data: Tensor, *, stype: str) -> Tensor:
    result = cast(data, StorageType(stype))
    return map_buffers(data, np.copy) if result is data else result


@sparse_kernel(sparse_retain, (DENSE, ROW_SPARSE), DENSE)
def _retain(data: Tensor, indices: Array) -> RowSparse:
    rows = distinct_rows(retained_rows(indices, data.shape[0]))
    if not isinstance(data, RowSparse):
        return trusted_row_sparse(take_rows(data, rows), rows, data.shape)
    positions, stored = find_rows(data, rows)
    return trusted_row_sparse(take_rows(data.values, positions[stored]), rows[stored], data.shape)


@sparse_kernel(concat, CSR)
def _stack_rows(*parts: Csr, **_: Any) -> Csr:
    shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
    data = np.concatenate([part.data for part in parts])
    dtype = index_dtype(shape, len(data))
    indptr = np.zeros(shape[0] + 1, dtype)
    row = 0
    for part in parts:
        np.add(part.indptr[1:], indptr[row], out=indptr[row + 1 : row + len(part.indptr)])
        row += part.shape[0]
    indices = np.concatenate([part.indices for part in parts], dtype=dtype)
    return trusted_csr(data, indices, indptr, shape)


@sparse_kernel(casting.cast, SPARSE)
def cast_stored_values(data: Tensor, *, dtype: DType) -> Tensor:
    return with_dtype(data, dtype)


@sparse_kernel(backward_add, SPARSE)
def _backward_add(out_grad: Tensor) -> tuple[Tensor, Tensor]:
    return out_grad, out_grad
