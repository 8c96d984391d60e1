"""Operators that permute axes or select along one. Their results are views."""

from collections.abc import Sequence

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators import checks
from opswitch.registry.samples import Sample
from opswitch.storage.errors import InvalidOption
from opswitch.storage.layout import Order
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor

__all__ = ["slice_axis", "transpose"]


@operator(returns_view=True)
def transpose(data: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    """A view with the axes in the order `axes`, or reversed if that is left out or empty."""
    return data.transpose(axes or None)


def _permutation(ndim: int, axes: Sequence[int] | None) -> Order:
    order = tuple(checks.axis("axes", axis, ndim) for axis in axes or reversed(range(ndim)))
    if sorted(order) != list(range(ndim)):
        raise InvalidOption(
            f"attribute 'axes' must name each of the {ndim} axes of 'data' once, got {axes}"
        )
    return order


@transpose.infer_shape
def _transpose_shape(data: Spec, *, axes: Sequence[int] | None) -> Spec:
    return Spec([data.shape[axis] for axis in _permutation(data.ndim, axes)], data.dtype)


@transpose.gradient
def _transpose_gradient(
    dy: Tensor, y: Tensor, data: Tensor, *, axes: Sequence[int] | None
) -> tuple[Tensor]:
    order = _permutation(data.ndim, axes)
    return (transpose(dy, axes=tuple(map(order.index, range(data.ndim)))),)


transpose.add_samples(Sample((3, 4)), Sample((2, 3, 4), axes=(1, -1, 0)))


@operator(returns_view=True)
def slice_axis(data: Tensor, *, axis: int, begin: int, end: int | None = None) -> Tensor:
    """A view of the positions from `begin` up to `end` along `axis`.

    Negative positions count from the end. Unlike in a Python slice, they must lie within the axis.
    """
    return data[(slice(None),) * (axis % data.ndim) + (slice(begin, end),)]


def _span(length: int, begin: int, end: int | None) -> tuple[int, int]:
    start, stop = (at + length * (at < 0) for at in (begin, length if end is None else end))
    if not 0 <= start <= stop <= length:
        raise InvalidOption(
            f"attributes 'begin' and 'end' must lie in order within the axis, of length {length}, "
            f"got {begin} and {end}"
        )
    return start, stop


def _resized(data: Spec, axis: int, length: int) -> Spec:
    return Spec((*data.shape[:axis], length, *data.shape[axis + 1 :]), data.dtype)


@slice_axis.infer_shape
def _slice_shape(data: Spec, *, axis: int, begin: int, end: int | None) -> Spec:
    axis = checks.axis("axis", axis, data.ndim)
    start, stop = _span(data.shape[axis], begin, end)
    return _resized(data, axis, stop - start)


@slice_axis.gradient
def _slice_gradient(
    dy: Tensor, y: Tensor, data: Tensor, *, axis: int, begin: int, end: int | None
) -> tuple[Tensor]:
    length = data.shape[axis]
    return (backward_slice_axis(dy, axis=axis, begin=_span(length, begin, end)[0], length=length),)


slice_axis.add_samples(
    Sample((5, 3), axis=0, begin=1, end=3), Sample((2, 3, 6), axis=-1, begin=-4, end=None)
)


@operator(name="_backward_slice_axis")
def backward_slice_axis(out_grad: Tensor, *, axis: int, begin: int, length: int) -> Tensor:
    """`out_grad` placed at `begin` among zeros, along an `axis` of `length`."""
    padding = [(0, 0)] * out_grad.ndim
    padding[axis] = (begin, length - begin - out_grad.shape[axis])
    return np.pad(out_grad, padding)


@backward_slice_axis.infer_shape
def _backward_shape(out_grad: Spec, *, axis: int, begin: int, length: int) -> Spec:
    axis = checks.axis("axis", axis, out_grad.ndim)
    last = length - out_grad.shape[axis]
    if not 0 <= begin <= last:
        raise InvalidOption(f"attribute 'begin' must be from 0 to {last}, got {begin}")
    return _resized(out_grad, axis, length)


backward_slice_axis.add_samples(Sample((2, 3), axis=1, begin=1, length=5))
