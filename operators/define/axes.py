"""The axes that a reduction takes, and the shapes that follow from them."""

import math
from collections.abc import Sequence
from functools import lru_cache

from opswitch.operators.define import checks
from opswitch.runtime.errors import InvalidOption
from opswitch.storage import Shape, Tensor

Axes = tuple[int, ...]
Axis = int | Sequence[int] | None


@lru_cache(maxsize=256)
def reduced_axes(ndim: int, axis: Axis, exclude: bool) -> Axes:
    """The axes that a call reduces, counted from the front and in rising order."""
    if axis is None:
        return tuple(range(ndim))
    named = [checks.axis("axis", at, ndim) for at in checks.listed(axis)]
    if len(set(named)) < len(named):
        raise InvalidOption(f"attribute 'axis' must name each axis at most once, got {axis}")
    return tuple(at for at in range(ndim) if (at in named) != exclude)


def reduced_shape(shape: Shape, axes: Axes, keepdims: bool) -> Shape:
    if keepdims:
        return tuple(1 if axis in axes else length for axis, length in enumerate(shape))
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)


def reduced_count(shape: Shape, axes: Axes) -> int:
    """How many elements go into each result."""
    return math.prod([shape[axis] for axis in axes])


def with_reduced_axes(result: Tensor, shape: Shape, axes: Axes) -> Tensor:
    """The result of reducing an array of `shape`, or its gradient, as if with `keepdims`."""
    return result if result.ndim == len(shape) else result.reshape(reduced_shape(shape, axes, True))
