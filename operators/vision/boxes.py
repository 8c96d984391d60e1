"""Operators on the boxes of object detectors. A box is two corners, as four numbers."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np

from opswitch.operators.define import checks
from opswitch.operators.define.checks import Finite, Positive
from opswitch.operators.define.registration import built_in
from opswitch.registry.hints import Must
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Array, Shape, Spec, Tensor
from opswitch.storage.lengths import smaller

Count = Annotated[int, Must("0 or more", lambda n: n >= 0)]
# A box far larger than its image would otherwise ask for any number of samples.
_MOST_SAMPLES = 1024
# The overlaps of this many boxes with as many others stay in the cache.
_BLOCK = 128
_BOXES = np.array([[0, 0, 2, 2], [0.5, 0, 2, 2.5], [2, 1, 4.5, 3]], np.float32)


def overlaps(box: Array, others: Array) -> Array:
    """The intersection over the union. The first corner of each box is its lower one."""
    width, height = (
        np.minimum(box[..., at + 2], others[..., at + 2])
        - np.maximum(box[..., at], others[..., at])
        for at in (0, 1)
    )
    shared: Array = np.maximum(width, 0) * np.maximum(height, 0)
    areas = [(x[..., 2] - x[..., 0]) * (x[..., 3] - x[..., 1]) for x in (box, others)]
    return shared / np.where(shared > 0, areas[0] + areas[1] - shared, 1)


@built_in(
    Sample(_BOXES[None], (1, 2, 3), limit=2, iou_threshold=0.5, score_threshold=-1.0),
    Sample(_BOXES[None], (1, 1, 3), np.array([[7, -1, 7]]), limit=4),
)
@checks.quiet
def _suppress(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None = None,
    *,
    limit: Count,
    iou_threshold: float = 0.0,
    score_threshold: float = -math.inf,
) -> Tensor:
    """Non-maximum suppression of `boxes` (batch, count, 4) by `scores` (batch, classes, count).

    For each class it gives the positions of the boxes that stay, best first, and then -1. With
    `groups` (batch, count), a box suppresses only those of its own group.
    """
    kept = np.full((*scores.shape[:2], min(limit, scores.shape[2])), -1, np.int64)
    groups = np.zeros(boxes.shape[:2], np.int8) if groups is None else groups
    for image, kind in np.argwhere((scores > score_threshold).any(2)):
        ranked = np.flatnonzero(scores[image, kind] > score_threshold)
        ranked = ranked[np.argsort(-scores[image, kind, ranked], stable=True)]
        stays = _survivors(boxes[image, ranked], groups[image, ranked], iou_threshold, limit)
        kept[image, kind, : len(stays)] = ranked[stays]
    return kept


def _survivors(boxes: Array, groups: Array, threshold: float, limit: int) -> Array:
    """The first `limit` positions that stay, of boxes that come best first.

    They are taken group by group, a block at a time, so that only the last step is sequential.
    """
    order = np.argsort(groups, stable=True)
    boxes, groups = np.asfortranarray(boxes[order]), groups[order]
    is_one_group = groups[0] == groups[-1]

    def clashes(first: Array, second: Array) -> Array:
        found = overlaps(boxes.T[:, first].T[:, None], boxes.T[:, second].T) > threshold
        return found if is_one_group else found & (groups[first, None] == groups[second])

    kept = np.empty(0, np.intp)
    for start in range(0, len(boxes), _BLOCK):
        if is_one_group and len(kept) >= limit:
            break
        block = np.arange(start, min(start + _BLOCK, len(boxes)))
        rivals = kept[groups[kept] == groups[start]]
        for at in range(0, len(rivals), _BLOCK):
            block = block[~clashes(rivals[at : at + _BLOCK], block).any(0)]
        spares, stays = ~np.triu(clashes(block, block), 1), np.ones(len(block), bool)
        for at in np.flatnonzero(~spares.all(1)).tolist():
            if stays[at]:
                stays &= spares[at]
        kept = np.concatenate([kept, block[stays]])
    return np.sort(order[kept])[:limit]


suppress = _suppress


@suppress.infer_shape
def _suppress_shape(
    boxes: Spec, scores: Spec, groups: Spec | None, *, limit: int, **_: float
) -> Spec:
    checks.floats(boxes=boxes, scores=scores)
    checks.numbers(groups=groups)
    checks.rank("scores", scores, 3, 3, "batch, classes, boxes")
    checks.shape("boxes", boxes, (scores.shape[0], scores.shape[2], 4), "one for each score")
    checks.shape("groups", groups, boxes.shape[:2], "one for each box")
    return Spec((*scores.shape[:2], smaller(limit, scores.shape[2])), np.int64)


def mutual_favourites(scores: Array) -> tuple[Array, Array]:
    """Pair each row with its best column, if it is that column's best row. -inf pairs nothing.

    It gives each row's column or -1, and the scores of the rows and columns that are left.
    """
    column, row = np.argmax(scores, -1), np.argmax(scores, -2)
    are_paired = [
        (np.take_along_axis(theirs, own, -1) == np.arange(own.shape[-1]))
        & (scores.max(axis) > -np.inf)
        for own, theirs, axis in ((column, row, -1), (row, column, -2))
    ]
    is_taken = are_paired[0][..., None] | are_paired[1][..., None, :]
    return np.where(are_paired[0], column, -1), np.where(is_taken, -np.inf, scores)


@built_in(Sample((2, 4, 3), threshold=-0.5), Sample((2, 3)))
@checks.quiet
def _match(scores: Tensor, *, threshold: float = -math.inf) -> Tensor:
    """Pair rows with columns greedily, from the best score down to `threshold`.

    It gives each row's column, or -1. Of equal scores, the first wins.
    """
    columns = np.full(scores.shape[:-1], -1, np.int64)
    scores = np.where(scores > threshold, scores, -np.inf)
    while (scores > -np.inf).any():
        found, scores = mutual_favourites(scores)
        columns = np.maximum(columns, found)
    return columns


match = _match


@match.infer_shape
def _match_shape(scores: Spec, **_: float) -> Spec:
    checks.floats(scores=scores)
    checks.rank("scores", scores, 2)
    return Spec(scores.shape[:-1], np.int64)


@built_in(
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
    pixels, images = _pixels_and_images(data, images)
    result = np.zeros((len(boxes), data.shape[1], *size), data.dtype)
    corners = np.nan_to_num(checks.widened(boxes) * scale - 0.5 * aligned)
    # In a product, a NaN would reach the cells that do not sample it.
    is_product = mode == "avg" and np.isfinite(pixels).all()
    for found, box, image in zip(result, corners, images, strict=True):
        (rows, down), (columns, across) = (
            _bilinear_taps(box[1 - axis], box[3 - axis], length, size[axis], samples, aligned)
            for axis, length in enumerate(data.shape[2:])
        )
        if not (rows.size and columns.size):
            continue
        if is_product:
            rows, down = _as_matrix(rows, down, pixels.dtype)
            columns, across = _as_matrix(columns, across, pixels.dtype)
            lines = down @ pixels[image][rows[:, None], columns].reshape(len(rows), -1)
            cells = across @ lines.reshape(size[0], len(columns), data.shape[1])
        else:
            weights = (down[..., None, None] * across).astype(corners.dtype)
            taps = pixels[image][rows[..., None, None], columns] * weights[..., None]
            taps[_is_outside(down)[..., None, None] | _is_outside(across)] = 0
            cells = taps.max((1, 3)) if mode == "max" else 4 * taps.mean((1, 3))
        found[...] = cells.transpose(2, 0, 1)
    return result


def _is_outside(weights: Array) -> Array:
    """For each tap, whether its sample misses the image, so that neither tap has any weight."""
    return np.tile(sum(np.hsplit(weights, 2)) == 0, 2)


def _pixels_and_images(data: Array, images: Array) -> tuple[Array, list[int]]:
    """The data with its channels last, where a region is a few long runs of memory."""
    if not ((images >= 0) & (images < len(data))).all():
        raise InvalidValue(f"'images' must be from 0 to {len(data) - 1}, got {images}")
    pixels = np.ascontiguousarray(checks.widened(data).transpose(0, 2, 3, 1))
    return pixels, images.astype(int).tolist()


def _as_matrix(taps: Array, weights: Array, dtype: checks.DType) -> tuple[Array, Array]:
    """The pixels that the cells read, and the share of each in each cell's average."""
    used = np.flatnonzero(np.bincount(taps.ravel()))
    shares = np.zeros((len(taps), len(used)))
    np.add.at(shares, (np.arange(len(taps))[:, None], used.searchsorted(taps)), weights)
    return used, (shares * (2 / taps.shape[1])).astype(dtype)


def _bilinear_taps(
    start: Array, end: Array, length: int, cells: int, samples: int, aligned: bool
) -> tuple[Array, Array]:
    """For each cell along one axis, the two pixels beside each sample, and their weights."""
    step = np.nan_to_num(end - start if aligned else np.maximum(end - start, 1)) / cells
    count = samples or min(max(math.ceil(step), 0), _MOST_SAMPLES)
    # Rounding decides whether a sample on the border counts, so this rounds as other engines do.
    firsts, within = (np.arange(each, dtype=step.dtype) for each in (cells, count))
    places = (start + firsts[:, None] * step + (within + 0.5) * step / count).astype(np.float64)
    inside = (places >= -1) & (places <= length)
    places = np.where(inside, places, 0).clip(0, length - 1)
    lower = places.astype(np.int64)
    weights = np.hstack([(1 - places + lower) * inside, (places - lower) * inside])
    return np.hstack([lower, np.minimum(lower + 1, length - 1)]), weights


@built_in(Sample((2, 2, 4, 5), _BOXES, np.array([0, 1, 0]), size=(2, 3), scale=1.25))
@checks.quiet
def _roi_pool(
    data: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    size: tuple[Positive, Positive],
    scale: Finite = 1.0,
) -> Tensor:
    """Round each box (x, y, x, y) to pixels, and take the maximum in each cell of a grid of `size`.

    As in ONNX's MaxRoiPool, a cell outside its image is 0, and NaN is passed over.
    """
    pixels, images = _pixels_and_images(data, images)
    result = np.zeros((len(boxes), data.shape[1], *size), data.dtype)
    corners = rounded(np.nan_to_num(checks.widened(boxes) * scale).clip(-(2**30), 2**30))
    rows, columns = (
        _whole_cells(corners[:, 1 - axis], corners[:, 3 - axis], length, size[axis])
        for axis, length in enumerate(data.shape[2:])
    )
    largest = partial(np.fmax.reduce, initial=np.finfo(data.dtype).min)
    for found, image, down, across in zip(result, images, rows, columns, strict=True):
        first, last = across[0][0], across[-1][1]
        lines = np.zeros((size[0], last - first, data.shape[1]), pixels.dtype)
        cells = np.zeros((*size, data.shape[1]), pixels.dtype)
        for at, (start, end) in enumerate(down):
            if start < end:
                largest(pixels[image, start:end, first:last], 0, out=lines[at])
        for at, (start, end) in enumerate(across):
            if start < end:
                largest(lines[:, start - first : end - first], 1, out=cells[:, at])
        found[...] = cells.transpose(2, 0, 1)
    return result


def rounded(values: Array) -> Array:
    """To the nearest whole number, with halves away from zero as in C."""
    whole = np.trunc(values)
    result: Array = whole + np.trunc(2 * (values - whole))
    return result


def _whole_cells(firsts: Array, lasts: Array, length: int, cells: int) -> list[list[list[int]]]:
    """For each box and each cell along one axis, the pixels at which it starts and ends."""
    step = np.maximum(lasts - firsts + 1, 1) / cells
    edges = step[:, None] * np.arange(cells + 1, dtype=step.dtype)
    ends = np.stack([np.floor(edges[:, :-1]), np.ceil(edges[:, 1:])], -1) + firsts[:, None, None]
    return ends.clip(0, length).astype(int).tolist()  # type: ignore[no-any-return]


roi_align, roi_pool = _roi_align, _roi_pool


@roi_align.infer_shape
def _roi_shape(data: Spec, boxes: Spec, images: Spec, *, size: Sequence[int], **_: Any) -> Spec:
    checks.floats(data=data, boxes=boxes)
    checks.numbers(images=images)
    checks.rank("data", data, 4, 4, "batch, channels, height, width")
    checks.rank("images", images, 1, 1)
    checks.shape("boxes", boxes, (*images.shape, 4), "one for each of 'images'")
    if 0 in data.shape[2:]:
        raise InvalidValue(f"'data' must have pixels, got shape {data.shape}")
    shape: Shape = (*images.shape, data.shape[1], *size)
    return Spec(shape, data.dtype)


roi_pool.infer_shape(_roi_shape)
