"""Validation of CSR arrays. They are mutable, so SciPy's cached format flags are never trusted."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from opswitch.runtime import sparse
from opswitch.runtime.errors import InvalidType, InvalidValue
from opswitch.storage.layout import Array, Shape
from opswitch.storage.spec import numeric_dtype, plain_array

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Csr: TypeAlias = "csr_array[Any, Any]"

#: This many float32 additions in a row stay within 1e-5.
IN_A_ROW = 256

#: With their indices these are 2^19 elements, which repay loading llvmlite and compiling.
MANY_VALUES = 1 << 18

#: Each may vouch that an array which `has_plain_parts` is canonical. The kernels fill this in.
#: What none vouches for is checked in NumPy, which also finds the cause.
quick_checks: list[Callable[[Csr], bool]] = []

_UNSIGNED: dict[np.dtype[Any], type] = {
    np.dtype(np.int32): np.uint32,
    np.dtype(np.int64): np.uint64,
}


def trusted_csr(data: Array, indices: Array, indptr: Array, shape: Shape) -> Csr:
    """A CSR array from parts that are known to be valid. They are not copied."""
    if data.dtype == np.float16:
        raise InvalidType("SciPy has no float16 CSR arrays; use float32 or float64")
    shape, index = (shape[0], shape[1]), indices.dtype
    if index != indptr.dtype or index not in _UNSIGNED or max(shape) >= 2**31:
        return cast("Csr", sparse.csr_array((data, indices, indptr), shape=shape))
    # With no indices to convert, SciPy's constructor would only check, for 20 microseconds.
    matrix: Csr = object.__new__(sparse.csr_array)
    vars(matrix).update(_other_fields(shape), data=data, indices=indices, indptr=indptr)
    return matrix


@lru_cache(maxsize=64)
def _other_fields(shape: tuple[int, int]) -> dict[str, Any]:
    """What a CSR array of this shape holds besides its three arrays."""
    fields = vars(sparse.csr_array(shape))
    return {name: value for name, value in fields.items() if not isinstance(value, np.ndarray)}


def has_many_values(tensor: Any) -> bool:
    return sparse.is_csr_array(tensor) and getattr(tensor.data, "size", 0) >= MANY_VALUES


def has_plain_parts(matrix: Any) -> bool:
    """Whether it is a canonical CSR array, as far as shows without a pass over its indices."""
    if type(matrix) is not sparse.csr_array:
        return False
    data, indices, indptr, shape = matrix.data, matrix.indices, matrix.indptr, matrix.shape
    return (
        type(data) is type(indices) is type(indptr) is np.ndarray
        and len(shape) == 2
        and indptr.shape == (shape[0] + 1,)
        and indices.dtype == indptr.dtype in _UNSIGNED
        and indptr.item(0) == 0
        and data.shape == indices.shape == (indptr.item(-1),)
        and data.dtype.isnative
        and data.dtype.kind in "biufc"
        and data.flags.c_contiguous
        and indices.flags.c_contiguous
        and indptr.flags.c_contiguous
    )


def canonical_csr(matrix: Any) -> Csr:
    """Validate any SciPy sparse matrix. Return it as CSR with sorted, distinct columns per row.

    The result's three arrays are contiguous and hold nothing past the stored entries, and both
    index arrays are int32 or both int64. The input is never changed.
    """
    if has_plain_parts(matrix) and _is_canonical(matrix):
        return matrix  # type: ignore[no-any-return]
    if matrix.ndim != 2:
        raise InvalidValue(f"a csr array must have 2 axes, got shape {matrix.shape}")
    given = matrix
    if matrix.format != "csr":
        matrix = _converted(matrix)
    data, indices, indptr = _checked_parts(matrix)
    if not _rows_are_increasing(indices, indptr):
        matrix = trusted_csr(data.copy(), indices.copy(), indptr.copy(), matrix.shape)
        matrix.sum_duplicates()
        data, indices, indptr = matrix.data, matrix.indices, matrix.indptr
    if matrix is not given and data.dtype == np.float32 and given.nnz - len(data) > IN_A_ROW:
        # SciPy has added the repeated entries one by one, which drifts in float32.
        precise = given.copy()
        precise.data = precise.data.astype(np.float64)
        data = canonical_csr(precise).data.astype(np.float32)
    unchanged = data is matrix.data and indices is matrix.indices and indptr is matrix.indptr
    if unchanged and type(matrix) is sparse.csr_array:
        return cast("Csr", matrix)
    return trusted_csr(data, indices, indptr, matrix.shape)


def _is_canonical(matrix: Csr) -> bool:
    for check in quick_checks:
        if check(matrix):
            return True
    indices, indptr = matrix.indices, matrix.indptr
    return (
        not _falls(indptr)
        and _are_in_range(indices, matrix.shape[1])
        and _rows_are_increasing(indices, indptr)
    )


def _converted(matrix: Any) -> Any:
    # SciPy's converters are native code that trusts the indices. Copying reruns its own checks.
    try:
        if matrix.format == "csc":
            _checked_parts(matrix, transposed=True)
            return matrix.tocsr()
        if matrix.format == "lil" and list(map(len, matrix.rows)) != list(map(len, matrix.data)):
            raise ValueError("each row must have as many values as columns")
        copy = matrix.copy()
        if matrix.format == "bsr":
            copy.check_format(full_check=True)
        return copy.tocsr()
    except (ValueError, IndexError) as error:
        raise InvalidValue(f"the {matrix.format} array is broken: {error}") from None


def _checked_parts(matrix: Any, transposed: bool = False) -> tuple[Array, Array, Array]:
    rows, columns = matrix.shape[::-1] if transposed else matrix.shape
    data, indices, indptr = map(plain_array, (matrix.data, matrix.indices, matrix.indptr))
    if data.ndim != 1 or indices.shape != data.shape:
        raise InvalidValue(
            "sparse data and indices must be 1-D and of one length, "
            f"got shapes {data.shape} and {indices.shape}"
        )
    if indptr.shape != (rows + 1,):
        raise InvalidValue(f"sparse indptr must have shape ({rows + 1},), got {indptr.shape}")
    if indices.dtype != indptr.dtype or indices.dtype not in _UNSIGNED:
        if indices.dtype.kind not in "iu" or indptr.dtype.kind not in "iu":
            raise InvalidType(
                f"sparse indices and indptr must be integers, got {indices.dtype}, {indptr.dtype}"
            )
        indices, indptr = indices.astype(np.int64), indptr.astype(np.int64)
    stored = int(indptr[-1])
    if indptr[0] != 0 or stored > len(data) or _falls(indptr):
        raise InvalidValue(
            f"sparse indptr must start at 0, never fall, and end within the {len(data)} values"
        )
    if stored < len(data):
        data, indices = data[:stored], indices[:stored]
    if not _are_in_range(indices, columns):
        raise InvalidValue(
            f"sparse indices must lie in [0, {columns}), got {indices.min()} to {indices.max()}"
        )
    data = np.ascontiguousarray(data, numeric_dtype(data.dtype))
    return data, np.ascontiguousarray(indices), np.ascontiguousarray(indptr)


def _falls(indptr: Array) -> bool:
    return bool(np.count_nonzero(indptr[1:] < indptr[:-1]))


def _are_in_range(indices: Array, columns: int) -> bool:
    # Seen as unsigned, a negative index is larger than any valid one: one pass checks both ends.
    limit = min(columns, 1 << (8 * indices.itemsize - 1))
    unsigned: Array = indices.view(_UNSIGNED[indices.dtype])
    return not len(indices) or bool(unsigned.item(unsigned.argmax()) < limit)


def _rows_are_increasing(indices: Array, indptr: Array) -> bool:
    out_of_order = np.empty(len(indices) + 1, bool)
    np.less_equal(indices[1:], indices[:-1], out=out_of_order[1:-1])
    out_of_order[indptr.astype(np.intp, copy=False)] = False
    # On booleans argmax stops at the first True, and starts sooner than `any`.
    return not out_of_order[out_of_order.argmax()]


def stored_rows(matrix: Csr) -> Array:
    """The row of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def flat_positions(matrix: Csr) -> Array:
    """Where each stored entry lies in a C-contiguous dense array of the matrix's shape."""
    row_starts = np.arange(matrix.shape[0]) * matrix.shape[1]
    positions: Array = row_starts.repeat(np.diff(matrix.indptr))
    positions += matrix.indices
    return positions


def without_empty_rows(matrix: Csr) -> tuple[Array, Csr]:
    """The rows that store anything, and a matrix of those alone that shares their memory."""
    rows = np.flatnonzero(matrix.indptr[1:] != matrix.indptr[:-1])
    indptr = np.append(matrix.indptr[rows], matrix.indptr[-1])
    return rows, trusted_csr(matrix.data, matrix.indices, indptr, (len(rows), matrix.shape[1]))


def index_dtype(shape: Shape, stored: int) -> type[np.signedinteger[Any]]:
    return np.int32 if max(*shape, stored) < 2**31 else np.int64
