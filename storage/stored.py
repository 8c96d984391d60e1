"""Applying an element-wise function to the values that canonical sparse arrays store."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from opswitch.storage.csr import flat_positions, index_dtype, stored_rows, trusted_csr
from opswitch.storage.layout import Array
from opswitch.storage.row_sparse import RowSparse, take_rows, trusted_row_sparse
from opswitch.storage.tensors import Tensor, buffers


def map_stored(function: Callable[..., Any], *inputs: Tensor) -> Any:
    """`function` of the inputs, at the places where any sparse one stores a value.

    The sparse inputs have one shape and storage type, against which the dense ones broadcast.
    """
    places, stored = aligned([each for each in inputs if type(each) is not np.ndarray])
    rest = iter(stored)
    values = [_at_stored(x, places) if type(x) is np.ndarray else next(rest) for x in inputs]
    return with_values(places, unshared(function(*values), values))


def aligned(arrays: Sequence[Tensor]) -> tuple[Tensor, list[Array]]:
    """An array that stores something wherever any of these does, and their values there."""
    first, *others = arrays
    if all(_stores_as(each, first) for each in others):
        return first, [*map(values_of, arrays)]
    places = _union(arrays)
    return places, [_spread(each, places) for each in arrays]


def _stores_as(first: Tensor, second: Tensor) -> bool:
    return all(map(np.array_equal, buffers(first)[1:], buffers(second)[1:]))


def unshared(result: Array, inputs: Sequence[Array]) -> Array:
    for each in inputs:
        if each is result or (result.base is not None and np.may_share_memory(result, each)):
            return result.copy()
    return result


def values_of(sparse: Tensor) -> Array:
    values: Array = sparse.values if isinstance(sparse, RowSparse) else sparse.data
    return values


def with_values(sparse: Tensor, values: Array) -> Tensor:
    """An array that stores `values` in the same places, with indices of its own."""
    if isinstance(sparse, RowSparse):
        return trusted_row_sparse(values, sparse.indices.copy(), sparse.shape)
    return trusted_csr(values, sparse.indices.copy(), sparse.indptr.copy(), sparse.shape)


def _at_stored(dense: Array, sparse: Tensor) -> Tensor:
    """The elements that meet the stored values, in a shape that broadcasts against those."""
    dense = dense.reshape((1,) * (sparse.ndim - dense.ndim) + dense.shape)
    if isinstance(sparse, RowSparse):
        return dense if len(dense) == 1 else take_rows(dense, sparse.indices)
    if dense.shape[1] == 1:
        return dense[0] if len(dense) == 1 else dense[:, 0].repeat(np.diff(sparse.indptr))
    if len(dense) == 1:
        return take_rows(dense[0], sparse.indices)
    if dense.flags.c_contiguous and dense.flags.aligned:
        return dense.take(flat_positions(sparse))
    return dense[stored_rows(sparse), sparse.indices]


def _positions(sparse: Tensor) -> Array:
    return sparse.indices if isinstance(sparse, RowSparse) else flat_positions(sparse)


def _union(arrays: Sequence[Tensor]) -> Tensor:
    """An array with any values, at each place where one of these has one."""
    positions, shape = reduce(np.union1d, map(_positions, arrays)), arrays[0].shape
    if isinstance(arrays[0], RowSparse):
        return trusted_row_sparse(np.empty((len(positions), *shape[1:]), bool), positions, shape)
    rows, columns = np.divmod(positions, shape[1])
    index_type = index_dtype(shape, len(positions))
    starts = np.searchsorted(rows, np.arange(shape[0] + 1)).astype(index_type)
    return trusted_csr(np.empty(len(positions), bool), columns.astype(index_type), starts, shape)


def _spread(sparse: Tensor, places: Tensor) -> Array:
    values = np.zeros(values_of(places).shape, sparse.dtype)
    values[np.searchsorted(_positions(places), _positions(sparse))] = values_of(sparse)
    return values
