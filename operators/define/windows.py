"""The geometry of a window that slides over an image, shared by convolution and pooling."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, TypeAlias

import attrs

from opswitch.operators.define.checks import DType, Positive
from opswitch.operators.define.summation import accumulator
from opswitch.registry.hints import Must
from opswitch.runtime.errors import InvalidOption, InvalidValue
from opswitch.storage import Array, Shape

Margin = Annotated[int, Must("from 0 to 2**20", lambda n: 0 <= n <= 2**20)]

# One number for every spatial axis, or one for each. An empty tuple means the default.
Steps: TypeAlias = Positive | Sequence[Positive]
Margins: TypeAlias = Margin | Sequence[Margin]

Region: TypeAlias = tuple[slice, ...]


def per_axis(name: str, given: int | Sequence[int], count: int, default: int) -> Shape:
    if isinstance(given, int):
        return (given,) * count
    if given and len(given) != count:
        raise InvalidOption(
            f"attribute {name!r} must have {count} entries, one per spatial axis, got {given}"
        )
    return tuple(given) or (default,) * count


def extent(kernel: int, dilate: int) -> int:
    return (kernel - 1) * dilate + 1


@attrs.frozen
class Window:
    """A kernel placed at `positions` over an `image`. Each field has one entry per spatial axis."""

    image: Shape
    positions: Shape
    kernel: Shape
    stride: Shape
    dilate: Shape
    pad: Shape

    @property
    def pad_after(self) -> Shape:
        """How far the last position reaches past the image; negative if it stops short."""
        return tuple(
            (positions - 1) * stride + extent(kernel, dilate) - pad - image
            for image, positions, kernel, stride, dilate, pad in self.axes()
        )

    def taps(self) -> Iterator[tuple[Shape, Region, Region]]:
        """Each kernel element, the part of the image that it reads, and the positions that read it.

        Padding is left out. The regions index arrays of shape (batch, channels, *spatial).
        """
        whole = slice(None), slice(None)
        for parts in itertools.product(*(list(_axis_taps(*axis)) for axis in self.axes())):
            tap, in_image, at_positions = zip(*parts, strict=True)
            yield tap, whole + in_image, whole + at_positions

    def accumulator(self, values: Array) -> DType:
        """The dtype in which to add up one of these values for each tap."""
        return accumulator(values.dtype, math.prod(self.kernel))

    def axes(self) -> Iterator[Shape]:
        return zip(*attrs.astuple(self, recurse=False), strict=True)


def _axis_taps(
    image: int, positions: int, kernel: int, stride: int, dilate: int, pad: int
) -> Iterator[tuple[int, slice, slice]]:
    for tap in range(kernel):
        offset = tap * dilate - pad
        first = max(0, -(offset // stride))
        last = min(positions - 1, (image - 1 - offset) // stride)
        if first <= last:
            reads = slice(first * stride + offset, last * stride + offset + 1, stride)
            yield tap, reads, slice(first, last + 1)


def slide(
    image: Shape, kernel: Shape, stride: Shape, dilate: Shape, pad: Shape, round_up: bool = False
) -> Window:
    """The window at every position that fits. `round_up` adds one that hangs over the end."""
    spans = tuple(map(extent, kernel, dilate))
    room = [
        length + 2 * margin - span for length, margin, span in zip(image, pad, spans, strict=True)
    ]
    if any(free < 0 for free in room):
        raise InvalidValue(
            f"'data' must be, with its padding {pad}, at least as large as the kernel, "
            f"which spans {spans}, got the spatial shape {image}"
        )
    positions = tuple(
        (free + (step - 1) * round_up) // step + 1 for free, step in zip(room, stride, strict=True)
    )
    return Window(image, positions, kernel, stride, dilate, pad)
