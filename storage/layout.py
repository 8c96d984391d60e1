"""Memory layouts of dense arrays.

An *order* lists the axes from outermost to innermost in memory, so that `x.transpose(order)` is
C-contiguous. Channels-last for a 4-D array is `(0, 2, 3, 1)`.
"""

import math
from collections.abc import Callable
from ctypes import c_ssize_t
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opswitch.runtime.pool import aligned_bytes

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Order: TypeAlias = tuple[int, ...]

# Below this size, finding an aligned address costs more than loads that straddle cache lines.
_ALIGN_FROM_BYTES = 1 << 15


def row_major(ndim: int) -> Order:
    return tuple(range(ndim))


def channels_last(ndim: int) -> Order:
    return (0, *range(2, ndim), 1) if ndim > 2 else row_major(ndim)


def strides_of(shape: Shape, order: Order, itemsize: int = 1) -> tuple[int, ...]:
    strides = [0] * len(shape)
    step = itemsize
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def has_order(shape: Shape, strides: tuple[int, ...], itemsize: int, order: Order) -> bool:
    """Whether these strides fill one block in this order. Axes of length 1 fit anywhere."""
    wanted = strides_of(shape, order, itemsize)
    return (
        strides == wanted
        or 0 in shape
        or all(
            length == 1 or got == want
            for length, got, want in zip(shape, strides, wanted, strict=True)
        )
    )


def nearest_order(shape: Shape, strides: tuple[int, ...], itemsize: int) -> Order:
    """The order that these strides have, or come closest to."""
    for usual in (row_major(len(shape)), channels_last(len(shape))):
        if has_order(shape, strides, itemsize, usual):
            return usual
    return tuple(sorted(range(len(shape)), key=lambda axis: -abs(strides[axis])))


def allocator(
    shape: Shape, dtype: np.dtype[Any], order: Order, source: Callable[[int], Array] = aligned_bytes
) -> Callable[[], Array]:
    """A function that makes uninitialised arrays of one shape, dtype and order."""
    nbytes = math.prod(shape) * dtype.itemsize
    strides = strides_of(shape, order, dtype.itemsize)
    if nbytes >= _ALIGN_FROM_BYTES:
        return lambda: np.ndarray(shape, dtype, source(nbytes), 0, strides)
    if nbytes == 0 or order == row_major(len(shape)):
        return partial(np.empty, shape, dtype)
    return lambda: np.ndarray(shape, dtype, None, 0, strides)


def copy_in_order(array: Array, order: Order) -> Array:
    copy = allocator(array.shape, array.dtype, order)()
    copy[...] = array
    return copy


def flat_view(array: Array) -> Array | None:
    """The elements in memory order without a copy, or None if they do not fill one block."""
    if not array.flags.c_contiguous:
        strides = array.strides
        array = array.transpose(sorted(range(array.ndim), key=strides.__getitem__, reverse=True))
    return array.ravel() if array.flags.c_contiguous else None


def address_of(array: Array) -> int:
    """`array.ctypes.data` takes a microsecond. NumPy's C interface puts it first in the object."""
    return c_ssize_t.from_address(id(array) + object.__basicsize__).value
