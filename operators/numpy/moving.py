"""Functions that only move elements, in views, gathers and concatenations."""

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from opswitch.operators.define.checks import with_axis
from opswitch.operators.define.decompositions import decomposes
from opswitch.operators.numpy.operands import (
    arange,
    as_array,
    flat_or_along,
    grid_of,
    with_axes,
)
from opswitch.operators.primitives.indexing import ARRAY, WHOLE, numpy_gather
from opswitch.storage.lengths import as_length


def _triangle(keeps: Any, m: Any, k: int = 0) -> Any:
    rows, columns = grid_of((m.shape[0], *m.shape)[-2:])
    return np.where(keeps(columns - rows, k), m, m.dtype.type(0))


decomposes(np.tril)(partial(_triangle, operator.le))
decomposes(np.triu)(partial(_triangle, operator.ge))
decomposes(np.fliplr)(lambda m: m[:, ::-1])
decomposes(np.flipud)(lambda m: m[::-1])


@decomposes(np.take)
def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    a, axis = flat_or_along(as_array(a), axis)
    places = as_array(indices).astype(np.int64)
    return numpy_gather(a, places, key=(*[WHOLE] * axis, ARRAY, ...))


@decomposes(np.tile)
def _tile(a: Any, reps: Any) -> Any:
    reps = [*map(as_length, reps if np.iterable(reps) else [reps])]
    a = with_axes(len(reps), a)
    pairs = list(zip([1] * (a.ndim - len(reps)) + reps, a.shape, strict=True))
    spread = np.broadcast_to(a[(*[None, slice(None)] * a.ndim, ...)], sum(pairs, ()))
    return spread.reshape([*map(math.prod, pairs)])


@decomposes(np.repeat)
def repeat(a: Any, repeats: int, axis: int | None = None) -> Any:
    if not isinstance(repeats, int | np.integer):
        raise TypeError("every element must be repeated the same number of times")
    a, axis = flat_or_along(a, axis)
    spread = with_axis(a.shape, axis, a.shape[axis], repeats)
    merged = with_axis(a.shape, axis, a.shape[axis] * repeats)
    return np.broadcast_to(a[(*[slice(None)] * (axis + 1), None)], spread).reshape(merged)


@decomposes(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric") or type(pad_width) is dict:
        raise TypeError
    array = as_array(array)
    values = np.broadcast_to(as_array(constant_values).astype(array.dtype), (array.ndim, 2))
    for axis, (before, after) in enumerate(np.broadcast_to(pad_width, (array.ndim, 2)).tolist()):
        if mode == "constant":
            first, last = (
                np.broadcast_to(values[axis, side], with_axis(array.shape, axis, width))
                for side, width in enumerate((before, after))
            )
            array = np.concatenate([first, array, last], axis)
            continue
        length = array.shape[axis]
        places = arange(before + length + after) - before
        if mode == "edge":
            places = np.minimum(np.maximum(places, 0), length - 1)
        elif mode == "wrap":
            places = places % length
        else:
            period = 2 * length if mode == "symmetric" else 2 * length - 2
            places = np.minimum(places % period, (-places - (mode == "symmetric")) % period)
        array = _take(array, places, axis) if before or after else array
    return array


@decomposes(np.block)
def _block(arrays: Any) -> Any:
    def rank(part: Any, depth: int = 0) -> int:
        if type(part) is list:
            return max(rank(each, depth + 1) for each in part)
        return max(depth, np.ndim(part))

    def joined(part: Any) -> tuple[Any, int]:
        if type(part) is not list:
            return with_axes(rank(arrays), as_array(part)), -1
        blocks, axes = zip(*map(joined, part), strict=True)
        return np.concatenate(blocks, axes[0]), axes[0] - 1

    return joined(arrays)[0].copy()
