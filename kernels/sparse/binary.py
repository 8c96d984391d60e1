"""Sums, differences, products and quotients of which an operand is sparse."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from opswitch.kernels.sparse.kernel import SPARSE, sparse_kernel
from opswitch.kernels.sparse.structure import broadcast, with_dtype
from opswitch.operators.arrays import binary
from opswitch.operators.define.summation import accumulator
from opswitch.storage import CSR, DENSE, ROW_SPARSE, Array, Shape, Spec, Tensor
from opswitch.storage.casts import add_into, cast
from opswitch.storage.csr import Csr, stored_rows, trusted_csr
from opswitch.storage.row_sparse import (
    RowSparse,
    distinct_rows,
    find_rows,
    take_rows,
    trusted_row_sparse,
)
from opswitch.storage.spec import require_memory
from opswitch.storage.stored import map_stored, with_values
from opswitch.storage.tensors import stype

Function = Callable[[Array, Array], Array]


def _common_shape(lhs: Tensor, rhs: Tensor) -> Shape:
    shape: Shape = lhs.shape
    return shape if shape == rhs.shape else binary.broadcast_shape(lhs, rhs)


def _dense_sum(function: np.ufunc, lhs: Tensor, rhs: Tensor) -> Array:
    shape, dtype = _common_shape(lhs, rhs), _promoted((lhs, rhs))
    dense, sparse = (lhs, rhs) if stype(lhs) is DENSE else (rhs, lhs)
    result = np.empty(shape, dtype)
    if function is np.subtract and dense is rhs:
        np.subtract(dtype.type(0), dense, out=result)
        function = np.add
    else:
        result[...] = dense
    if sparse.shape != shape[-sparse.ndim :]:
        # Broadcast in sparse form, it could take several times the memory of the result.
        sparse = cast(sparse, DENSE)
    add_into(result, sparse, function)
    return result


def _scaled(function: Function, sparse: Tensor, dense: Array) -> Tensor:
    return map_stored(function, broadcast(sparse, _common_shape(sparse, dense)), dense)


def _scaled_swapped(dense: Array, sparse: Tensor) -> Tensor:
    return _scaled(np.multiply, sparse, dense)


def _both_sparse(function: Callable[[Any, Any], Tensor], lhs: Tensor, rhs: Tensor) -> Tensor:
    shape = _common_shape(lhs, rhs)
    return function(broadcast(lhs, shape), broadcast(rhs, shape))


def _product(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Of two arrays of one kind. Neither is broadcast, since that may store far more than it."""
    shape = _common_shape(lhs, rhs)
    if lhs.shape[0] != shape[0]:
        lhs, rhs = rhs, lhs
    if isinstance(lhs, RowSparse):
        return _row_product(lhs, rhs, shape)
    if lhs.shape == rhs.shape:
        return _csr_product(lhs, rhs)
    if 0 in shape:
        return _csr_product(broadcast(lhs, shape), broadcast(rhs, shape))
    whole, part = (rhs, lhs) if rhs.shape == shape else (lhs, rhs)
    if whole.shape != shape:
        return _outer_product(lhs, rhs)
    # `part` is a row, a column or one element, so its entries lie along one line.
    along_rows, along_columns = (length > 1 for length in part.shape)
    places = stored_rows(part) if along_rows else part.indices
    line = trusted_row_sparse(part.data, places, (max(part.shape),))
    wanted = stored_rows(whole) if along_rows else whole.indices * along_columns
    positions, stored = find_rows(line, wanted)
    kept = np.flatnonzero(stored)
    data = whole.data[kept] * part.data[positions[kept]]
    return trusted_csr(data, whole.indices[kept], kept.searchsorted(whole.indptr), shape)


def _outer_product(column: Csr, row: Csr) -> Csr:
    require_memory(Spec((len(column.data), len(row.data)), np.int64))
    data, indices = np.outer(column.data, row.data).ravel(), np.tile(row.indices, len(column.data))
    indptr = column.indptr.astype(np.int64) * len(row.data)
    return trusted_csr(data, indices, indptr, (column.shape[0], row.shape[1]))


def _csr_product(lhs: Csr, rhs: Csr) -> Tensor:
    product = lhs.multiply(rhs)
    if product.dtype.kind != "f" or not np.isnan(product.data).any():
        return product
    # SciPy multiplies a NaN or an infinity by the other side's implicit zero.
    left, right = _shared_entries(lhs, rhs), _shared_entries(rhs, lhs)
    data = lhs.data[left.data - 1] * rhs.data[right.data - 1]
    return trusted_csr(data, left.indices, left.indptr, lhs.shape)


def _shared_entries(matrix: Csr, other: Csr) -> Any:
    """The position of each entry, counted from 1, that `other` stores too."""
    positions = with_values(matrix, np.arange(1, len(matrix.data) + 1))
    return positions.multiply(with_values(other, np.ones(len(other.data), bool)))


def _row_product(lhs: RowSparse, rhs: RowSparse, shape: Shape) -> RowSparse:
    """`lhs` has all the rows of `shape`, and `rhs` those or one."""
    positions, shared = find_rows(rhs, lhs.indices * (rhs.shape[0] == shape[0]))
    values = lhs.values[shared] * take_rows(rhs.values, positions[shared])
    return trusted_row_sparse(values, lhs.indices[shared], shape)


def _row_sum(function: np.ufunc, *terms: RowSparse) -> RowSparse:
    """The first term with each of the others added or subtracted, over the rows of any."""
    first = terms[0]
    rows = distinct_rows(np.concatenate([term.indices for term in terms]))
    values = np.zeros((len(rows), *first.shape[1:]), _promoted(terms))
    values[rows.searchsorted(first.indices)] = first.values
    for term in terms[1:]:
        if len(term.indices) == len(rows):
            function(values, term.values, out=values)
        else:
            positions = rows.searchsorted(term.indices)
            values[positions] = function(take_rows(values, positions), term.values)
    return trusted_row_sparse(values, rows, first.shape)


def _promoted(terms: Sequence[Tensor]) -> np.dtype[Any]:
    return np.result_type(*{term.dtype for term in terms})


def _gains_axes(lhs: Spec, rhs: Spec) -> str | None:
    fewer = min(lhs, rhs, key=lambda spec: spec.ndim)
    if lhs.ndim != rhs.ndim and fewer.stype is not DENSE:
        return "broadcasting would put new axes before the stored rows"
    return None


def _for_like_pairs(op: binary.Binary, on_csr: Any, on_rows: Any) -> None:
    for kind, function in ((CSR, on_csr), (ROW_SPARSE, on_rows)):
        sparse_kernel(op, kind, variant=kind, unless=_gains_axes)(function)


for _ops, _function, _on_csr in (
    ((binary.elemwise_add, binary.broadcast_add), np.add, lambda lhs, rhs: lhs + rhs),
    ((binary.elemwise_sub, binary.broadcast_sub), np.subtract, lambda lhs, rhs: lhs - rhs),
):
    for _op in _ops:
        _sums = _on_csr, partial(_row_sum, _function)
        _for_like_pairs(_op, *(partial(_both_sparse, each) for each in _sums))
        sparse_kernel(_op, SPARSE, DENSE, variant="lhs")(partial(_dense_sum, _function))
        sparse_kernel(_op, DENSE, SPARSE, variant="rhs")(partial(_dense_sum, _function))

for _op in (binary.elemwise_mul, binary.broadcast_mul):
    _for_like_pairs(_op, _product, _product)
    sparse_kernel(_op, SPARSE, DENSE, variant="lhs", unless=_gains_axes)(
        partial(_scaled, np.multiply)
    )
    sparse_kernel(_op, DENSE, SPARSE, variant="rhs", unless=_gains_axes)(_scaled_swapped)

for _op in (binary.elemwise_div, binary.broadcast_div):
    sparse_kernel(_op, SPARSE, DENSE, unless=_gains_axes)(partial(_scaled, np.divide))


@sparse_kernel(binary.add_n, (DENSE, *SPARSE))
def _add_n(*terms: Tensor, **_: Any) -> Tensor:
    first, kinds, dtype = terms[0], set(map(stype, terms)), _promoted(terms)
    if (wide := accumulator(dtype, len(terms))) != dtype:
        total = _add_n(with_dtype(first, wide), *terms[1:])
        return with_dtype(total, dtype)
    if kinds == {ROW_SPARSE}:
        return _row_sum(np.add, *terms)
    if kinds == {CSR}:
        start = first.astype(dtype, copy=len(terms) == 1)
        return reduce(lambda total, term: total + term, terms[1:], start)
    if stype(first) is DENSE:
        total, terms = first.astype(dtype), terms[1:]
    else:
        total = np.zeros(first.shape, dtype)
    for term in terms:
        add_into(total, term)
    return total
