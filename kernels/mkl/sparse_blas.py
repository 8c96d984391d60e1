"""CSR times dense on MKL's sparse BLAS."""

import math
from typing import Any, NamedTuple

import numpy as np
from cffi import FFI

from opswitch.kernels import loading
from opswitch.kernels.mkl import sparse_declarations
from opswitch.kernels.mkl.library import mkl
from opswitch.kernels.mkl.sparse_declarations import C
from opswitch.kernels.sparse.long_sums import has_long_rows, in_pieces
from opswitch.kernels.sparse.structure import reading_little
from opswitch.operators.arrays.dot import dot
from opswitch.registry.records import BUILT_IN_PRIORITY, Prepared
from opswitch.runtime import locks
from opswitch.runtime.errors import NativeError
from opswitch.storage import CSR, DENSE, Array, Spec
from opswitch.storage.csr import Csr

ffi: Any = FFI()

_PRECISIONS = {"f": ("s", "float[]"), "d": ("d", "double[]")}

# Below this SciPy is done before MKL has made its handle and woken its threads.
_LEAST_OUTPUTS = 1 << 11


class _Blas(NamedTuple):
    lib: Any
    general: Any
    takes_int32: bool


def _load() -> _Blas:
    ffi.cdef(sparse_declarations.TYPES + sparse_declarations.FUNCTIONS, override=True)
    types = "sparse_matrix_t *", "float[]", "double[]", "int[]", "long long[]"
    lib = loading.open_library(ffi, mkl().path, types)
    general = C.SPARSE_MATRIX_TYPE_GENERAL, C.SPARSE_FILL_MODE_FULL, C.SPARSE_DIAG_NON_UNIT
    # MKL has started by now, so this changes nothing and reports the layer that it chose.
    layer = lib.MKL_Set_Interface_Layer(C.MKL_INTERFACE_LP64)
    return _Blas(lib, ffi.new("struct matrix_descr *", general), not layer & C.MKL_INTERFACE_ILP64)


_blas = locks.Once(_load)


def _columns(rhs: Spec, transpose_b: bool) -> int:
    return math.prod(rhs.shape[:-1] if transpose_b else rhs.shape[1:])


def _cannot(
    lhs: Spec, rhs: Spec, *, transpose_a: bool, transpose_b: bool, forward_stype: str | None
) -> str | None:
    dtype = np.promote_types(lhs.dtype, rhs.dtype)
    if dtype.char not in _PRECISIONS:
        return f"takes float32 or float64, not {dtype}"
    if transpose_a or forward_stype not in (None, DENSE):
        return "takes an untransposed 'lhs' and gives a dense result"
    return None if lhs.size and rhs.size else "an array is empty"


def _loses(lhs: Spec, rhs: Spec, *, transpose_b: bool, **_: Any) -> str | None:
    columns = _columns(rhs, transpose_b)
    if columns == 1 and mkl().tuned:
        return "SciPy is faster on one column than MKL's code for this CPU"
    if lhs.shape[0] * columns < _LEAST_OUTPUTS:
        return f"SciPy is faster for results below {_LEAST_OUTPUTS} elements"
    return None


def _check(status: int, name: str) -> None:
    if status:
        raise NativeError(f"MKL's {name} failed with status {status}")


def _block(array: Array, dtype: Any) -> Array:
    """The array as MKL reads it: contiguous, aligned and of this dtype."""
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.aligned else array.copy()


def _routine(dtype: np.dtype[Any], columns: int) -> str:
    return f"mkl_sparse_{_PRECISIONS[dtype.char][0]}_{'mv' if columns == 1 else 'mm'}"


def _multiply(matrix: Csr, dense: Array, out: Array) -> None:
    lib, general, takes_int32 = _blas()
    narrow = takes_int32 and matrix.indices.itemsize == 4 and max(dense.size, out.size) < 2**31
    suffix, index, index_type = ("", "int[]", np.int32) if narrow else ("_64", "long long[]", int)
    letter, real = _PRECISIONS[out.dtype.char]
    indptr = ffi.from_buffer(index, _block(matrix.indptr, index_type))
    indices = ffi.from_buffer(index, _block(matrix.indices, index_type))
    data = ffi.from_buffer(real, _block(matrix.data, out.dtype))
    source, target = ffi.from_buffer(real, _block(dense, out.dtype)), ffi.from_buffer(real, out)

    # A handle only points at the arrays, so making one for each call costs next to nothing.
    handle, name = ffi.new("sparse_matrix_t *"), f"mkl_sparse_{letter}_create_csr{suffix}"
    parts = indptr, indptr + 1, indices, data
    _check(getattr(lib, name)(handle, C.SPARSE_INDEX_BASE_ZERO, *matrix.shape, *parts), name)
    try:
        columns = dense.shape[1]
        name = _routine(out.dtype, columns) + suffix
        left = C.SPARSE_OPERATION_NON_TRANSPOSE, 1.0, handle[0], general[0]
        vector = source, 0.0, target
        rows = C.SPARSE_LAYOUT_ROW_MAJOR, source, columns, columns, 0.0, target, columns
        _check(getattr(lib, name)(*left, *(vector if columns == 1 else rows)), name)
    finally:
        getattr(lib, f"mkl_sparse_destroy{suffix}")(handle[0])


@dot.fcompute_ex(
    name="mkl_sparse_dot",
    backend="mkl",
    stypes=[CSR, DENSE],
    priority=BUILT_IN_PRIORITY,
    prepared=True,
    unless=_cannot,
    slower=_loses,
)
def _prepare(lhs: Spec, rhs: Spec, *, transpose_b: bool, **_: Any) -> Prepared:
    columns, dtype = _columns(rhs, transpose_b), np.promote_types(lhs.dtype, rhs.dtype)
    call = mkl().call
    _blas()

    def run(matrix: Csr, dense: Array, out: Array) -> None:
        if not len(matrix.data):
            out[...] = 0
            return
        dense = dense.reshape(columns, -1).T if transpose_b else dense.reshape(-1, columns)
        matrix, dense = reading_little(matrix, dense, dtype)

        def product(rows: Csr, result: Array | None = None) -> Array:
            result = np.empty((rows.shape[0], columns), dtype) if result is None else result
            call(_multiply, rows, dense, result)
            return result

        if has_long_rows(matrix, dtype):
            out[...] = in_pieces(matrix, product).reshape(out.shape)
        else:
            product(matrix, out)

    return Prepared(run, implementation=_routine(dtype, columns))
