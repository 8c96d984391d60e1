"""The generated routines on CSR arrays, as functions that make their own results.

They take float32 or float64, and no result depends on the number of threads. Those that check the
indices raise `Unsupported` for an array that is not canonical.
"""

import struct
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from opswitch.dispatch.settings import current_flags
from opswitch.kernels.llvm.jit.library import llvm
from opswitch.kernels.llvm.jit.machine import compiled
from opswitch.kernels.llvm.jit.variant import PANEL, Routine
from opswitch.operators.fused.loop import Loop
from opswitch.runtime.errors import NativeError, Unsupported
from opswitch.runtime.pool import aligned_bytes
from opswitch.storage import Array, Shape, csr
from opswitch.storage.csr import MANY_VALUES, Csr, index_dtype, trusted_csr

# A task has about this many elements to read or write, and a call has at most so many tasks.
TASK, _MOST_TASKS = 1 << 14, 64

_dtype_of = attrgetter("dtype")
# The dtypes whose check is compiled, and so costs less than NumPy's at any size.
_checked: set[tuple[np.dtype[Any], ...]] = set()


def launch(
    routine: Routine, arrays: Sequence[Array], items: int, tasks: int, numbers: Sequence[int]
) -> None:
    """Share the items between at most so many tasks. `numbers` start with `LENGTH` and `TERMS`."""
    library, machine, (length, terms, *others) = llvm(), compiled(routine), numbers
    per_task = -(-items // min(tasks or 1, _MOST_TASKS))
    fields = *library.runtime, items, per_task, length, 0, terms, 0, 0, 0, 0, 0, *others
    table = struct.pack(f"{len(fields)}q", *fields)
    objects = struct.pack(f"{len(arrays)}P", *map(id, arrays))
    if machine.function(table, objects, library.threads() if per_task < items else 1):
        raise Unsupported("the indices are not sorted, distinct and in range")


def _run(
    name: str,
    option: object,
    matrix: Csr,
    tasks: int,
    arrays: Sequence[Array],
    numbers: Sequence[int] = (),
    items: int | None = None,
) -> None:
    """By default the items are the rows."""
    rows, columns = matrix.shape
    if not (items := rows if items is None else items):
        return
    arrays = *_parts(matrix), *arrays
    routine = Routine(name, option, tuple(map(_dtype_of, arrays)))
    launch(routine, arrays, items, tasks, (columns, len(arrays[1]), *numbers))


def _parts(matrix: Csr) -> Iterator[Array]:
    return map(np.ascontiguousarray, (matrix.indptr, matrix.indices, matrix.data))


def _is_canonical(matrix: Csr) -> bool:
    flags, stored, dtypes = (
        current_flags(),
        len(matrix.data),
        (matrix.indices.dtype, matrix.data.dtype),
    )
    is_worth = stored >= MANY_VALUES or dtypes in _checked or flags.prefer == "llvm"
    if not is_worth or "llvm" in flags.switched_off:
        return False
    try:
        _run("check", None, matrix, stored // TASK, ())
    except (Unsupported, NativeError):
        return False
    _checked.add(dtypes)
    return True


csr.quick_checks.append(_is_canonical)


def _dense(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Rows that start on a cache line are written sooner."""
    return np.ndarray(shape, dtype, aligned_bytes(shape[0] * shape[1] * dtype.itemsize))


def stored_rows(indptr: Array, out: Array) -> None:
    arrays = np.ascontiguousarray(indptr), out, out, out
    routine = Routine("stored_rows", None, tuple(map(_dtype_of, arrays)))
    launch(routine, arrays, len(indptr) - 1, len(out) // TASK, (0, len(out)))


def stacked(parts: Sequence[Csr], program: Loop, numbers: Array, index: Any = None) -> Csr:
    """The rows of each part in turn, with `program` of each value and the `numbers`."""
    shape = sum([part.shape[0] for part in parts]), parts[0].shape[1]
    data = np.empty(sum([len(part.data) for part in parts]), numbers.dtype)
    index = index or index_dtype(shape, len(data))
    indices, indptr = np.empty(len(data), index), np.empty(shape[0] + 1, index)
    indptr[0] = row = offset = 0
    for part in parts:
        arrays = numbers, indptr[row + 1 :], indices, data
        _run("copy", program, part, len(part.data) // TASK, arrays, [offset])
        row, offset = row + part.shape[0], offset + len(part.data)
    return trusted_csr(data, indices, indptr, shape)


def sums(matrix: Csr, axes: tuple[int, ...], program: Loop) -> Any:
    """Of `program` of each value, in float64."""
    (rows, columns), stored = matrix.shape, len(matrix.data)
    if axes == (1,):
        _run("row_sums", program, matrix, stored // TASK, [out := np.empty(rows)])
        return out
    if axes == (0,):
        # Each task has its own row of sums, so those rows must be small beside the matrix.
        tasks = min(stored // max(TASK, 8 * columns) & ~1, _MOST_TASKS) or 1
        _run("column_sums", program, matrix, tasks, [out := np.zeros((tasks, columns))])
        return np.add.reduce(out) if tasks > 1 else out[0]
    _run("total", program, matrix, stored // TASK, [out := np.zeros(_MOST_TASKS)])
    return np.add.reduce(out)


def multiply(matrix: Csr, dense: Array, transposed: bool) -> Array:
    """`dense` has the matrix's dtype, or is float64."""
    (rows, columns), width = matrix.shape, dense.shape[1]
    if matrix.dtype != dense.dtype:
        matrix = trusted_csr(
            matrix.data.astype(dense.dtype), matrix.indices, matrix.indptr, matrix.shape
        )
    out = _dense((columns if transposed else rows, width), dense.dtype)
    arrays = np.ascontiguousarray(dense), out
    tasks, panels = len(matrix.data) * width // TASK, min(width, PANEL + width % PANEL)
    if transposed:
        # Each task reads all the indices, which only wide rows repay.
        tasks = min(tasks, llvm().threads(), width // 8)
        _run("transposed_product", panels, matrix, tasks, arrays, [width, rows], columns)
    else:
        _run("product", panels, matrix, tasks, arrays, [width])
    return out


def spread(matrix: Csr, dense: Array | None = None) -> Array:
    """The matrix in dense form, plus a contiguous array of its shape and dtype."""
    out = _dense(matrix.shape, matrix.dtype)
    _run(
        "spread",
        dense is not None,
        matrix,
        out.size // TASK,
        [out if dense is None else dense, out],
    )
    return out


def merged(function: np.ufunc, lhs: Csr, rhs: Csr) -> Csr:
    """The sum, difference or product of two matrices of one shape and dtype."""
    counts = len(lhs.data), len(rhs.data)
    most = min(counts) if function is np.multiply else sum(counts)
    index = np.result_type(lhs.indices, rhs.indices, index_dtype(lhs.shape, most))
    indices, data = np.empty(most + 1, index), np.empty(most + 1, lhs.dtype)
    indptr = np.zeros(lhs.shape[0] + 1, index)
    _run("merge", function, lhs, 1, [*_parts(rhs), indptr[1:], indices, data])
    for array in (indices, data):
        array.resize(indptr[-1], refcheck=False)
    return trusted_csr(data, indices, indptr, lhs.shape)
