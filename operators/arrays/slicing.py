"""Operators that select along axes, exchange them, or pad them."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators.arrays import rows
from opswitch.operators.arrays.indexing import put_back
from opswitch.operators.define import checks
from opswitch.operators.define.checks import with_axis
from opswitch.operators.define.registration import built_in, call_of, composite
from opswitch.operators.define.windows import Margin, Margins, per_axis
from opswitch.operators.primitives.elementwise import densified
from opswitch.operators.primitives.indexing import WHOLE, Placed, numpy_view
from opswitch.operators.primitives.transposing import transpose
from opswitch.registry.facts import largest_input
from opswitch.registry.records import Call
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidOption, InvalidValue
from opswitch.storage import Shape, Spec, Tensor


def _slice_primitive(data: Spec, *, axis: int, begin: int, end: int | None) -> Call:
    return call_of(numpy_view, key=(*[WHOLE] * (axis % data.ndim), (begin, end, None), ...))


@built_in(returns_view=True, as_primitive=_slice_primitive)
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


@slice_axis.infer_shape
def _slice_shape(data: Spec, *, axis: int, begin: int, end: int | None) -> Spec:
    axis = checks.axis("axis", axis, data.ndim)
    start, stop = _span(data.shape[axis], begin, end)
    return Spec(with_axis(data.shape, axis, stop - start), data.dtype)


rows.with_primitives_gradient(slice_axis)
slice_axis.infer_bound(largest_input)
slice_axis.add_samples(
    Sample((5, 3), axis=0, begin=1, end=3), Sample((2, 3, 6), axis=-1, begin=-4, end=None)
)


@operator(name="Crop", returns_view=True)
def crop(
    data: Tensor,
    crop_like: Tensor | None = None,
    *,
    offset: Margins = (0, 0),
    h_w: Margins = (0, 0),
    center_crop: bool = False,
    num_args: int | None = None,
) -> Tensor:
    """A view of a rectangle of each image, as large as `crop_like` or else `h_w`.

    It starts at `offset` (row, column), or lies in the middle with `center_crop`.
    """
    return data[:, :, *_rectangle(data, crop_like, offset, h_w, center_crop)]


def _rectangle(
    data: Tensor, like: Tensor | None, offset: Margins, h_w: Margins, center_crop: bool
) -> list[slice]:
    image = data.shape[2:]
    size = per_axis("h_w", h_w, 2, 0) if like is None else like.shape[2:]
    if like is None and 0 in size:
        raise InvalidOption(f"attribute 'h_w' must be 1 or more without 'crop_like', got {h_w}")
    room = np.subtract(image, size)
    corner = room // 2 if center_crop else np.array(per_axis("offset", offset, 2, 0))
    if min(corner) < 0 or any(corner > room):
        raise InvalidValue(
            f"a rectangle of {size} at {tuple(corner.tolist())} must lie within the images of "
            f"'data', which are {image}"
        )
    return [slice(at, at + length) for at, length in zip(corner.tolist(), size, strict=True)]


@crop.infer_shape
def _crop_shape(data: Spec, crop_like: Spec | None, *, num_args: int | None, **attrs: Any) -> Spec:
    for name, spec in (("data", data), ("crop_like", crop_like or data)):
        checks.rank(name, spec, 4, 4, "batch, channels, height, width")
    checks.implied("num_args", num_args, 2 if crop_like else 1)
    size = [part.stop - part.start for part in _rectangle(data, crop_like, **attrs)]
    return Spec((*data.shape[:2], *size), data.dtype)


@crop.gradient
def _crop_gradient(
    dy: Tensor, y: Tensor, data: Tensor, crop_like: Tensor, *, num_args: int | None, **attrs: Any
) -> tuple[Tensor, None]:
    at = ..., *_rectangle(data, crop_like, **attrs)
    return Placed(at, densified(dy), may_repeat=False), None


crop.add_samples(
    Sample((2, 2, 5, 6), h_w=(2, 3), offset=(1, 3)),
    Sample((1, 2, 5, 6), (1, 1, 2, 3), center_crop=True),
)


@operator(name="Pad")
def pad(
    data: Tensor,
    *,
    mode: Literal["constant", "edge", "reflect"],
    pad_width: Sequence[Margin],
    constant_value: float = 0.0,
) -> Tensor:
    """Widen each axis. `pad_width` has two entries for each: how much before, and how much after.

    "edge" repeats the outermost elements, and "reflect" mirrors the array about them.
    """
    if not data.ndim:
        return data.copy()
    if mode == "constant":
        result = np.full_like(data, constant_value, shape=_padded(data.shape, pad_width))
        inner = zip(pad_width[::2], data.shape, strict=True)
        result[tuple(slice(before, before + length) for before, length in inner)] = data
        return result
    return np.pad(data, np.reshape(pad_width, (-1, 2)), mode)


def _padded(shape: Shape, pad_width: Sequence[int]) -> Shape:
    return tuple(map(sum, zip(pad_width[::2], shape, pad_width[1::2], strict=True)))


@pad.infer_shape
def _pad_shape(data: Spec, *, mode: str, pad_width: Shape, constant_value: float) -> Spec:
    if len(pad_width) != 2 * data.ndim:
        raise InvalidOption(
            f"attribute 'pad_width' must have {2 * data.ndim} entries, two for each axis of "
            f"'data', got {pad_width}"
        )
    shape = _padded(data.shape, pad_width)
    grows_from_nothing = any(new and not old for old, new in zip(data.shape, shape, strict=True))
    if mode != "constant" and grows_from_nothing:
        raise InvalidValue(f"'data' must have elements to repeat for {mode=}, got {data.shape}")
    return Spec(shape, data.dtype)


@pad.gradient
def _pad_gradient(
    dy: Tensor, y: Tensor, data: Tensor, *, mode: Any, pad_width: Shape, constant_value: float
) -> tuple[Tensor]:
    for axis, length in enumerate(data.shape):
        before, after = pad_width[2 * axis : 2 * axis + 2]
        if mode == "constant":
            dy = slice_axis(dy, axis=axis, begin=before, end=before + length)
        elif before or after:
            sources = np.pad(np.arange(length), (before, after), mode)
            dy = put_back(densified(dy), sources, with_axis(dy.shape, axis, length), axis)
    return (dy,)


pad.add_samples(
    *(
        Sample((1, 2, 3, 4), mode=mode, pad_width=(0, 0, 0, 0, 1, 2, 2, 0), constant_value=1.5)
        for mode in ("constant", "edge", "reflect")
    )
)


@composite(
    Sample((2, 3, 4), dim1=0, dim2=-1), name="SwapAxis", aliases=["swapaxes"], returns_view=True
)
def swap_axes(data: Tensor, *, dim1: int = 0, dim2: int = 0) -> Tensor:
    """A view with two axes exchanged."""
    first, second = checks.axis("dim1", dim1, data.ndim), checks.axis("dim2", dim2, data.ndim)
    swapped = {first: second, second: first}
    return transpose(data, axes=[swapped.get(axis, axis) for axis in range(data.ndim)])


@composite(Sample((4, 5), (2, 3), axes=(1,)), returns_view=True)
def slice_like(data: Tensor, shape_like: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    """A view of `data` that is as long as `shape_like` along `axes`, or along all axes."""
    for axis in axes or range(data.ndim):
        at = checks.axis("axes", axis, data.ndim)
        length = shape_like.shape[checks.axis("axes", at, shape_like.ndim)]
        data = slice_axis(data, axis=at, begin=0, end=length)
    return data


@composite(
    Sample((4, 5), begin=(1, None), end=(3, 0), step=(1, -2)), name="slice", returns_view=True
)
def strided_slice(
    data: Tensor,
    *,
    begin: Sequence[int | None],
    end: Sequence[int | None],
    step: Sequence[int | None] = (),
) -> Tensor:
    """`data[begin[0]:end[0]:step[0], ...]`, as a view."""
    if not len(step) <= len(begin) == len(end) <= data.ndim or 0 in step:
        raise InvalidOption(
            f"attributes 'begin' and 'end' must have one length, of at most {data.ndim}, and "
            f"'step' no 0, got {begin}, {end} and {step}"
        )
    return numpy_view(data, key=[*itertools.zip_longest(begin, end, step), ...])
