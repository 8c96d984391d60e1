"""Small steps that the decompositions share, on arrays and traced ones alike."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from opswitch.dispatch.hooks import Traced
from opswitch.operators.primitives.elementwise import numpy_arange
from opswitch.storage import Shape, Tensor
from opswitch.storage.lengths import is_free


def as_array(value: Any) -> Tensor:
    """What `numpy.asarray` makes of it, if that could take traced arrays."""
    if isinstance(value, tuple | list) and value:
        parts = [*map(as_array, value)]
        if any(isinstance(each, Traced) for each in parts):
            return np.stack(parts)
    return value if isinstance(value, Traced) else np.asarray(value)


def along(array: Tensor, axis: int, part: slice) -> Tensor:
    return array[(slice(None),) * normalize_axis_index(axis, array.ndim) + (part,)]


def arange(length: int) -> Tensor:
    return numpy_arange(length=length) if is_free(length) else np.arange(length)


def grid_of(shape: Shape) -> list[Tensor]:
    """The positions along each axis, shaped to broadcast against one another."""
    return [
        arange(length)[(..., *[None] * (len(shape) - 1 - axis))]
        for axis, length in enumerate(shape)
    ]


def flat_or_along(a: Any, axis: Any) -> tuple[Any, int]:
    return (a.reshape(a.size), 0) if axis is None or not a.ndim else (a, axis % a.ndim)


def in_rows(a: Any, axis: Any, keepdims: bool) -> Any:
    """With the axes to reduce as one last axis. The others have the shape of the result."""
    axes = normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    kept = [1 if at in axes else n for at, n in enumerate(a.shape) if keepdims or at not in axes]
    moved = np.moveaxis(a, axes, range(a.ndim - len(axes), a.ndim))
    return moved.reshape((*kept, math.prod(a.shape[at] for at in axes)))


def with_axes(ndim: int, a: Any) -> Any:
    return a[(*[None] * (ndim - a.ndim), ...)]
