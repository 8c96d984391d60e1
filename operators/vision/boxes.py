"""Suppressing and matching the boxes of detectors. A box is two corners, as four numbers."""

import math
from typing import Annotated

import numpy as np

from opswitch.operators.define import checks
from opswitch.operators.define.registration import built_in
from opswitch.registry.hints import Must
from opswitch.registry.samples import Sample
from opswitch.storage import Array, Spec, Tensor
from opswitch.storage.lengths import smaller

Count = Annotated[int, Must("0 or more", lambda n: n >= 0)]
# The overlaps of this many boxes with as many others stay in the cache.
_BLOCK = 128
SAMPLE_BOXES = np.array([[0, 0, 2, 2], [0.5, 0, 2, 2.5], [2, 1, 4.5, 3]], np.float32)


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
    Sample(SAMPLE_BOXES[None], (1, 2, 3), limit=2, iou_threshold=0.5, score_threshold=-1.0),
    Sample(SAMPLE_BOXES[None], (1, 1, 3), np.array([[7, -1, 7]]), limit=4),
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
