"""What the detection operators share. A box is four corners' coordinates, or a `Centred`."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np

from opswitch.formats.mxnet.nodes.arrays import as_dtype
from opswitch.operators.define import checks
from opswitch.operators.numpy.operands import arange
from opswitch.operators.primitives.indexing import ARRAY, numpy_gather
from opswitch.operators.primitives.ordering import top_positions
from opswitch.registry.hints import Must
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Spec, Tensor
from opswitch.storage.lengths import smaller
from opswitch.storage.spec import require_memory

Factors = Annotated[
    Sequence[checks.Finite],
    Must("one positive number or more", lambda given: min(given, default=0) > 0),
]


class Centred(NamedTuple):
    """Boxes as (x, y) and (width, height), which broadcast against each other."""

    middle: Tensor
    sides: Tensor

    def corners(self) -> Tensor:
        return np.concatenate([self.middle - self.sides / 2, self.middle + self.sides / 2], -1)


def centred(boxes: Tensor, format: str = "corner") -> Centred:
    first, second = boxes[..., :2], boxes[..., 2:]
    if format == "center":
        return Centred(first, second)
    return Centred((first + second) / 2, second - first)


def as_corners(boxes: Tensor, format: str) -> Tensor:
    return boxes if format == "corner" else centred(boxes, format).corners()


def on_a_grid(xs: Tensor, ys: Tensor, sides: Tensor) -> Centred:
    """Anchors of each of the `sides` at each place, as (rows, columns, anchors, 2)."""
    require_memory(Spec((ys.shape[0], xs.shape[0], sides.shape[0], 4), np.float64))
    return Centred(np.stack(np.broadcast_arrays(xs, ys[:, None]), -1)[:, :, None], sides)


def decoded(offsets: Tensor, anchors: Centred, most_growth: float | None = None) -> Tensor:
    """The corners of anchors that move by shares of their sides, and grow by logarithms."""
    moves, growth = offsets[..., :2], offsets[..., 2:]
    growth = growth if most_growth is None else np.minimum(growth, most_growth)
    return Centred(moves * anchors.sides + anchors.middle, np.exp(growth) * anchors.sides).corners()


def encoded(boxes: Tensor, anchors: Tensor, is_matched: Tensor) -> Tensor:
    """The offsets that lead from the anchors to the boxes, or 0 where there is no match."""
    square = np.array([0, 0, 1, 1], boxes.dtype)
    box, anchor = (centred(np.where(is_matched, each, square)) for each in (boxes, anchors))
    moves = (box.middle - anchor.middle) / anchor.sides
    return np.concatenate([moves, np.log(box.sides / anchor.sides)], -1)


def rows_at(rows: Tensor, positions: Tensor) -> Tensor:
    """For each image of the batch, its rows at its own positions."""
    images = arange(positions.shape[0])[:, None]
    return numpy_gather(rows, images, positions, key=(ARRAY, ARRAY, ...))


def best_first(scores: Tensor, most: int) -> Tensor:
    """The positions of up to `most` scores along the last axis, or of all for 0 or less."""
    return top_positions(
        scores, k=smaller(most, scores.shape[-1]) if most > 0 else scores.shape[-1]
    )


def ranks(scores: Tensor) -> Tensor:
    """How many scores come before each, in `best_first`."""
    return top_positions(best_first(scores, 0), k=scores.shape[-1], largest=False)


def floats(name: str, array: Tensor, *lengths: int | str, leading: bool = False) -> Tensor:
    """The input as float32 or wider, if it has these lengths. A name stands for any length.

    With `leading`, more axes may come before them.
    """
    checks.real(**{name: array})
    own: Sequence[int] = array.shape[-len(lengths) :] if leading else array.shape
    if len(own) != len(lengths) or any(
        type(wanted) is not str and wanted != length
        for wanted, length in zip(lengths, own, strict=True)
    ):
        shown = ", ".join(["..."] * leading + [*map(str, lengths)])
        raise InvalidValue(f"{name!r} must have shape ({shown}), got {array.shape}")
    return array if array.dtype == np.float64 else as_dtype(array, "float32")
