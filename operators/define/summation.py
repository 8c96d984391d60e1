"""Sums and norms that stay within 1e-5 over any axes, at any length and in any layout.

NumPy adds in pairs only along a run of neighbours in memory. Elsewhere it adds one value after
another, and float32 is 1e-5 off after a thousand. So long sums go in blocks, which float64 adds up.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from opswitch.operators.define.axes import Axes
from opswitch.storage import Array, Shape
from opswitch.storage.csr import IN_A_ROW

# NumPy's buffer size. Before 2.3, and for unaligned arrays, its pairs span no more than this.
_IN_PAIRS = 8192
# A BLAS dot product keeps at least 16 running sums.
_IN_A_DOT = 16 * IN_A_ROW

# Called with (array, axes, dtype, out, keepdims), as keywords cost a small sum a tenth of its time.
_add: Callable[..., Any] = np.add.reduce


def _run_length(shape: Shape, strides: tuple[int, ...], axes: Axes) -> int:
    """How many of the values to be summed lie innermost in memory, evenly spaced."""
    inward = sorted((at for at, n in enumerate(shape) if n > 1), key=lambda at: abs(strides[at]))
    length = 1
    for axis in inward:
        if axis not in axes or not strides[axis] or strides[axis] != length * strides[inward[0]]:
            break
        length *= shape[axis]
    return length


@lru_cache(maxsize=256)
def _blocks(shape: Shape, strides: tuple[int, ...], axes: Axes) -> tuple[Axes, int, int] | None:
    """The axes that a block covers whole, the axis that it cuts, and its length along that one."""
    room = min(_run_length(shape, strides, axes), _IN_PAIRS) * IN_A_ROW
    inward = sorted(axes, key=lambda axis: abs(strides[axis]))
    for position, axis in enumerate(inward):
        if shape[axis] > room:
            return tuple(inward[:position]), axis, room
        room //= max(shape[axis], 1)
    return None


def total(data: Array, axes: Axes, keepdims: bool = False, add: Callable[..., Any] = _add) -> Any:
    """The sum of a float array over `axes`, in its own dtype. `add` sums within a block."""
    if data.dtype.char == "e":
        return _add(data, axes, np.float64, None, keepdims).astype(np.float16)
    may_drift = data.size > IN_A_ROW and data.dtype.char == "f"
    blocks = _blocks(data.shape, data.strides, axes) if may_drift else None
    if blocks is None:
        return add(data, axes, None, None, keepdims)
    whole, cut, length = blocks
    count, spare = divmod(data.shape[cut], length)
    before = (slice(None),) * cut
    split = data[(*before, slice(count * length))].reshape(
        *data.shape[:cut], count, length, *data.shape[cut + 1 :]
    )
    within = (cut + 1, *(axis + (axis > cut) for axis in whole))
    partial = add(split, within, None, None, True).squeeze(cut + 1)
    result = _add(partial, axes, np.float64, None, keepdims)
    if spare:
        result += total(data[(*before, slice(-spare, None))], axes, keepdims, add)
    return result.astype(np.float32)


def _add_squares(data: Array, axes: Axes, dtype: None, out: None, keepdims: bool) -> Any:
    if _run_length(data.shape, data.strides, axes) > 1:
        return _add(np.square(data), axes, dtype, out, keepdims)
    # Where NumPy would not add in pairs anyway, einsum saves the array of squares.
    every = list(range(data.ndim))
    sums = np.einsum(data, every, data, every, [axis for axis in every if axis not in axes])
    return np.expand_dims(sums, axes) if keepdims else sums


def _sum_of_squares(data: Array, axes: Axes) -> Any:
    kept = [length for axis, length in enumerate(data.shape) if axis not in axes]
    if data.flags.c_contiguous and axes and axes[0] == len(kept) and data.size:
        rows = data.reshape(*kept, -1)
        if rows.shape[-1] <= _IN_A_DOT:
            return np.vecdot(rows, rows)
        spare = rows.shape[-1] % _IN_A_DOT
        blocks, rest = rows[..., spare:].reshape(*kept, -1, _IN_A_DOT), rows[..., :spare]
        result = _add(np.vecdot(blocks, blocks), -1, np.float64) + np.vecdot(rest, rest)
        return result.astype(data.dtype, copy=False)
    return total(data, axes, add=_add_squares)


def matrix_product(lhs: Array, rhs: Array) -> Array:
    """`lhs @ rhs` of matrices or stacks. BLAS adds in blocks, unless one of them is a vector."""
    length = lhs.shape[-1]
    with_vector = length > _IN_A_DOT and 1 in (lhs.shape[-2], rhs.shape[-1])
    if not with_vector or np.promote_types(lhs.dtype, rhs.dtype) != np.float32:
        return lhs @ rhs
    blocks = (slice(start, start + _IN_A_DOT) for start in range(0, length, _IN_A_DOT))
    products = (lhs[..., block] @ rhs[..., block, :] for block in blocks)
    result: Array = sum(products, np.zeros((), np.float64)).astype(np.float32)
    return result


def accumulator(dtype: np.dtype[Any], terms: int) -> np.dtype[Any]:
    """The dtype in which to add this many values one after another."""
    return np.dtype(np.float64) if dtype.char in "ef" and terms > IN_A_ROW else dtype


def euclidean_norm(data: Array, axes: Axes) -> Any:
    """The norm over `axes` of a float32 or wider array, right even where its squares overflow."""
    limits = np.finfo(data.dtype)
    with np.errstate(over="ignore", under="ignore"):
        squares = np.asarray(_sum_of_squares(data, axes))
        doubtful = (squares < limits.smallest_normal / limits.eps) | (squares == math.inf)
        result = np.sqrt(squares, out=squares)
        if np.count_nonzero(doubtful):
            groups = np.moveaxis(data, axes, range(-len(axes), 0))[doubtful]
            result[doubtful] = _rescaled_norms(groups) if groups.any() else 0
    return result


def _rescaled_norms(groups: Array) -> Any:
    rows = np.abs(groups.reshape(len(groups), -1))
    exponents = np.frexp(rows.max(1))[1]
    scaled = np.ldexp(rows, -exponents[:, None])
    return np.ldexp(np.sqrt(_sum_of_squares(scaled, (1,))), exponents)
