"""`RowSparse`: an array of which only some rows are stored."""

from collections.abc import Iterable
from typing import Any, NoReturn, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from opswitch.runtime.errors import InvalidType, InvalidValue
from opswitch.storage.csr import IN_A_ROW, trusted_csr
from opswitch.storage.layout import Array, Shape
from opswitch.storage.spec import checked_shape, numeric_dtype, plain_array

# A table with an entry for every index beats sorting or searching, until it is this many times as
# long as the list of indices to look up.
TABLE_RATIO = 16
# From this many values on, a sparse product sums repeated rows faster than `reduceat` does.
_WORTH_A_PRODUCT = 1 << 13


class RowSparse:
    """An array of `shape` whose row `indices[i]` is `values[i]`, and whose other rows are zero.

    Indices may come in any order, and repeated ones are summed. The arrays are not copied.
    """

    __slots__ = ("__weakref__", "indices", "shape", "values")

    values: Array
    indices: Array
    shape: Shape

    def __init__(self, values: ArrayLike, indices: ArrayLike, shape: Iterable[SupportsIndex]):
        self.values, self.indices = plain_array(values), plain_array(indices)
        self.shape = checked_shape(shape)
        if self.indices.size == 0:
            self.indices = self.indices.astype(np.int64)
        _check_structure(self)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise InvalidType("a RowSparse is never densified silently; call opswitch.to_dense on it")

    def __repr__(self) -> str:
        return f"<RowSparse {self.dtype} of shape {self.shape}, {len(self.indices)} stored rows>"


def trusted_row_sparse(values: Array, indices: Array, shape: Shape) -> RowSparse:
    """A `RowSparse` from parts that are known to be valid."""
    array = object.__new__(RowSparse)
    array.values, array.indices, array.shape = values, indices, shape
    return array


def _check_structure(array: RowSparse) -> None:
    values, indices, shape = plain_array(array.values), plain_array(array.indices), array.shape
    numeric_dtype(values.dtype)
    if not shape:
        raise InvalidValue("a row_sparse array must have at least 1 axis, got shape ()")
    if indices.dtype.kind not in "iu":
        raise InvalidType(f"row_sparse indices must be integers, got {indices.dtype}")
    if indices.ndim != 1:
        raise InvalidValue(f"row_sparse indices must have 1 axis, got shape {indices.shape}")
    if values.shape != (wanted := (len(indices), *shape[1:])):
        raise InvalidValue(
            f"row_sparse values must have shape {wanted}, one row per index, got {values.shape}"
        )
    if len(indices) and (indices.min() < 0 or indices.max() >= shape[0]):
        raise InvalidValue(
            f"row_sparse indices must lie in [0, {shape[0]}), "
            f"got {indices.min()} to {indices.max()}"
        )


def canonical_row_sparse(array: RowSparse) -> RowSparse:
    """Validate `array`. Return it, or a copy if its rows are not sorted, distinct and int64."""
    _check_structure(array)
    values = np.asarray(array.values)
    values = values.astype(numeric_dtype(values.dtype), copy=False)
    indices = np.asarray(array.indices, np.int64)
    if not (indices[1:] > indices[:-1]).all():
        values, indices = sum_repeated_rows(values, indices)
    if values is array.values and indices is array.indices:
        return array
    return trusted_row_sparse(values, indices, tuple(array.shape))


def sum_repeated_rows(values: Array, indices: Array) -> tuple[Array, Array]:
    """The sum of the values for each distinct index, and those indices in order."""
    by_row, count = _stable_order(indices), len(indices)
    indices, is_start = indices[by_row], np.ones(count + 1, bool)
    np.not_equal(indices[1:], indices[:-1], out=is_start[1:-1])
    bounds = np.flatnonzero(is_start)
    if len(bounds) > count:
        return take_rows(values, by_row), indices
    if values.dtype.char not in "fd" or values.ndim != 2 or values.size < _WORTH_A_PRODUCT:
        sums = np.add.reduceat(values[by_row], bounds[:-1], dtype=values.dtype)
        return sums, indices[bounds[:-1]]
    # A product adds one row after another and would drift, so long runs are summed in pieces.
    if is_long := np.diff(bounds).max() > IN_A_ROW:
        is_start[::IN_A_ROW] = True
        bounds = np.flatnonzero(is_start)
    summing = trusted_csr(np.ones(count, values.dtype), by_row, bounds, (len(bounds) - 1, count))
    pieces = summing @ values, indices[bounds[:-1]]
    return sum_repeated_rows(*pieces) if is_long else pieces


def _stable_order(indices: Array) -> Array:
    """NumPy sorts numbers ten times as fast as it finds their order, so each carries its place."""
    bits = len(indices).bit_length()
    if int(indices.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(indices, kind="stable")
    keys = indices.astype(np.int64) << bits | np.arange(len(indices))
    keys.sort()
    order: Array = keys & (1 << bits) - 1
    return order


def distinct_rows(rows: Array) -> Array:
    """`numpy.unique`, but fast for rows that come in sorted runs."""
    rows = np.sort(rows, kind="stable")
    is_new = np.ones(len(rows), bool)
    np.not_equal(rows[1:], rows[:-1], out=is_new[1:])
    return rows[is_new]


def find_rows(array: RowSparse, rows: Array) -> tuple[Array, Array]:
    """Where a canonical array keeps each of `rows`, and whether it stores that row at all."""
    if len(array.indices) in (0, array.shape[0]):
        return rows, np.full(len(rows), bool(len(array.indices)))
    if array.shape[0] <= TABLE_RATIO * len(rows):
        table = np.full(array.shape[0], -1)
        table[array.indices] = np.arange(len(array.indices))
        positions = table.take(rows)
        return positions, positions >= 0
    positions = np.searchsorted(array.indices, rows)
    return positions, array.indices.take(positions, mode="clip") == rows


def take_rows(array: Array, rows: Array) -> Array:
    """`array[rows]`. `take` is several times faster, but copies a strided array whole."""
    flags = array.flags
    return array.take(rows, axis=0) if flags.c_contiguous and flags.aligned else array[rows]
