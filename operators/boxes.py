"""Operators on the boxes of object detectors. A box is two corners, as four numbers."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np

from opswitch.operators import checks
from opswitch.operators.checks import Finite, Positive
from opswitch.operators.composite import newer
from opswitch.registry.hints import Must
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidType, InvalidValue
from opswitch.storage import Array, Shape, Spec, Tensor

Count = Annotated[int, Must("0 or more", lambda n: n >= 0)]
# A box far larger than its image would otherwise ask for any number of samples.
_MOST_SAMPLES = 1024
_BOXES = np.array([[0, 0, 2, 2], [0.5, 0, 2, 2.5], [2, 1, 4.5, 3]], np.float32)


def overlaps(box: Array, others: Array) -> Array:
    """The intersection over the union. The first corner of each box is its lower one."""
    sides = np.minimum(box[..., 2:], others[..., 2:]) - np.maximum(box[..., :2], others[..., :2])
    shared = np.maximum(sides, 0).prod(-1)
    areas = [(each[..., 2:] - each[..., :2]).prod(-1) for each in (box, others)]
    return np.where(shared > 0, shared / (areas[0] + areas[1] - shared), 0)


@newer(Sample(_BOXES[None], (1, 2, 3), limit=2, iou_threshold=0.5, score_threshold=-1.0))
@checks.quiet
def _suppress(
    boxes: Tensor,
    scores: Tensor,
    *,
    limit: Count,
    iou_threshold: float = 0.0,
    score_threshold: float = -math.inf,
) -> Tensor:
    """Non-maximum suppression of `boxes` (batch, count, 4) by `scores` (batch, classes, count).

    For each class it gives the positions of the boxes that stay, best first, and then -1.
    """
    kept = np.full((*scores.shape[:2], min(limit, scores.shape[2])), -1, np.int64)
    for image, kind in np.argwhere((scores > score_threshold).any(2)):
        left = np.flatnonzero(scores[image, kind] > score_threshold)
        left = left[np.argsort(-scores[image, kind, left], stable=True)]
        for rank in range(kept.shape[2]):
            kept[image, kind, rank], left = left[0], left[1:]
            best = boxes[image, kept[image, kind, rank]]
            if not len(left := left[~(overlaps(best, boxes[image, left]) > iou_threshold)]):
                break
    return kept


suppress = _suppress


def _check_floats(**inputs: Spec) -> None:
    for name, spec in inputs.items():
        if spec.dtype.kind != "f":
            raise InvalidType(f"{name!r} must have a float dtype, got {spec.dtype}")


@suppress.infer_shape
def _suppress_shape(boxes: Spec, scores: Spec, *, limit: int, **_: float) -> Spec:
    _check_floats(boxes=boxes, scores=scores)
    checks.rank("scores", scores, 3, 3, "batch, classes, boxes")
    checks.shape("boxes", boxes, (scores.shape[0], scores.shape[2], 4), "one for each score")
    return Spec((*scores.shape[:2], min(limit, scores.shape[2])), np.int64)


@newer(
    Sample((2, 2, 4, 5), _BOXES, np.array([0, 1, 0]), size=(2, 3)),
    Sample((1, 1, 4, 5), _BOXES[:1], np.array([0]), size=(1, 2), samples=2, mode="max"),
)
@checks.quiet
def _roi_align(
    data: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    size: tuple[Positive, Positive],
    samples: Annotated[Count, Must("at most 1024", lambda n: n <= _MOST_SAMPLES)] = 0,
    scale: Finite = 1.0,
    aligned: bool = True,
    mode: Literal["avg", "max"] = "avg",
) -> Tensor:
    """Sample each box (x, y, x, y) of its image on a grid of `size`, as ONNX's RoiAlign does.

    A cell takes `samples` along each axis or, for 0, one for each pixel that it covers.
    """
    if not ((images >= 0) & (images < len(data))).all():
        raise InvalidValue(f"'images' must be from 0 to {len(data) - 1}, got {images}")
    result = np.zeros((len(boxes), data.shape[1], *size), data.dtype)
    corners = np.nan_to_num(checks.widened(boxes) * scale - 0.5 * aligned)
    for found, box, image in zip(result, corners, images.astype(int), strict=True):
        (rows, down), (columns, across) = (
            _bilinear_taps(box[1 - axis], box[3 - axis], length, size[axis], samples, aligned)
            for axis, length in enumerate(data.shape[2:])
        )
        if rows.size and columns.size:
            weights = (down[..., None, None] * across).astype(corners.dtype)
            taps = data[image][:, rows[..., None, None], columns] * weights
            found[...] = taps.max((2, 4)) if mode == "max" else 4 * taps.mean((2, 4))
    return result


def _bilinear_taps(
    start: float, end: float, length: int, cells: int, samples: int, aligned: bool
) -> tuple[Array, Array]:
    """For each cell along one axis, the two pixels beside each sample, and their weights."""
    step = np.nan_to_num(end - start if aligned else max(end - start, 1)) / cells
    count = samples or min(max(math.ceil(step), 0), _MOST_SAMPLES)
    places = start + step * (np.arange(cells)[:, None] + (np.arange(count) + 0.5) / count)
    inside, places = (places >= -1) & (places <= length), places.clip(0, length - 1)
    lower = places.astype(np.int64)
    weights = np.hstack([(1 - places + lower) * inside, (places - lower) * inside])
    return np.hstack([lower, np.minimum(lower + 1, length - 1)]), weights


roi_align = _roi_align


@roi_align.infer_shape
def _roi_shape(data: Spec, boxes: Spec, images: Spec, *, size: Sequence[int], **_: Any) -> Spec:
    _check_floats(data=data, boxes=boxes)
    checks.numbers(images=images)
    checks.rank("data", data, 4, 4, "batch, channels, height, width")
    checks.rank("images", images, 1, 1)
    checks.shape("boxes", boxes, (*images.shape, 4), "one for each of 'images'")
    if 0 in data.shape[2:]:
        raise InvalidValue(f"'data' must have pixels, got shape {data.shape}")
    shape: Shape = (*images.shape, data.shape[1], *size)
    return Spec(shape, data.dtype)
