"""The operators on plain boxes, from which Gluon's detectors are built."""

import math
from typing import Literal

import numpy as np

from opswitch.formats.mxnet.nodes.arrays import as_dtype
from opswitch.formats.mxnet.nodes.detection.geometry import (
    as_corners,
    best_first,
    centred,
    decoded,
    encoded,
    floats,
    ranks,
    rows_at,
)
from opswitch.formats.mxnet.nodes.table import replaceable
from opswitch.operators.numpy.operands import arange
from opswitch.operators.vision.boxes import match, overlaps, suppress
from opswitch.runtime.errors import InvalidOption
from opswitch.storage import Tensor

Format = Literal["corner", "center"]


@replaceable("_contrib_box_nms", "_contrib_box_non_maximum_suppression")
def box_nms(
    data: Tensor,
    *,
    overlap_thresh: float = 0.5,
    valid_thresh: float = 0.0,
    topk: int = -1,
    coord_start: int = 2,
    score_index: int = 1,
    id_index: int = -1,
    background_id: int = -1,
    force_suppress: bool = False,
    in_format: Format = "corner",
    out_format: Format = "corner",
) -> Tensor:
    """The rows that stay, best first, and then rows of -1."""
    data = floats("data", data, "boxes", "columns", leading=True)
    place = slice(coord_start, coord_start + 4)
    _check_columns(data.shape[-1], coord_start, score_index, id_index)
    if topk == 0:
        return data
    rows = data.reshape(math.prod(data.shape[:-2]), *data.shape[-2:])
    is_valid = rows[..., score_index] > valid_thresh
    if id_index >= 0:
        is_valid = is_valid & (rows[..., id_index] != background_id)
    scores = np.where(is_valid, rows[..., score_index], -np.inf)
    best = best_first(scores, topk)
    rows, scores = rows_at(rows, best), rows_at(scores, best)
    groups = None if force_suppress or id_index < 0 else np.trunc(rows[..., id_index])
    corners = as_corners(rows[..., place], in_format)
    kept = suppress(
        corners, scores[:, None], groups, limit=rows.shape[1], iou_threshold=overlap_thresh
    )[:, 0]
    if in_format != out_format:
        other = corners if out_format == "corner" else np.concatenate(centred(corners), -1)
        # MXNet takes a box whose first coordinate is negative for an empty row, and leaves it.
        other = np.where(rows[..., place][..., :1] < 0, rows[..., place], other)
        rows = np.concatenate([rows[..., : place.start], other, rows[..., place.stop :]], -1)
    rows = np.where(kept[..., None] < 0, -1, rows_at(rows, kept))
    rest = (0, data.shape[-2] - rows.shape[1])
    return np.pad(rows, ((0, 0), rest, (0, 0)), constant_values=-1).reshape(data.shape)


def _check_columns(width: int, coord_start: int, score_index: int, id_index: int) -> None:
    used = [*range(coord_start, coord_start + 4), score_index, *[id_index] * (id_index >= 0)]
    if len(set(used)) < len(used) or min(used) < 0 or max(used) >= width:
        raise InvalidOption(
            f"the four coordinates from coord_start={coord_start}, score_index={score_index} and "
            f"id_index={id_index} must be different columns of 'data', which has {width}"
        )


@replaceable("_contrib_box_iou")
def box_iou(lhs: Tensor, rhs: Tensor, *, format: Format = "corner") -> Tensor:
    lhs = as_corners(floats("lhs", lhs, "boxes", 4, leading=True), format)
    rhs = as_corners(floats("rhs", rhs, "boxes", 4, leading=True), format)
    return overlaps(lhs[(..., *[None] * (rhs.ndim - 1), slice(None))], rhs)


@replaceable("_contrib_box_decode")
def box_decode(
    data: Tensor,
    anchors: Tensor,
    *,
    std0: float = 1.0,
    std1: float = 1.0,
    std2: float = 1.0,
    std3: float = 1.0,
    clip: float = -1.0,
    format: Format = "center",
) -> Tensor:
    """Every image has the first image's anchors."""
    data = floats("data", data, "batch", "boxes", 4)
    anchors = floats("anchors", anchors, "1", data.shape[1], 4)[:1]
    offsets = data * np.array([std0, std1, std2, std3], data.dtype)
    return decoded(offsets, centred(anchors, format), clip if clip > 0 else None)


@replaceable("_contrib_box_encode", outputs=lambda _: 2)
def box_encode(
    samples: Tensor, matches: Tensor, anchors: Tensor, refs: Tensor, means: Tensor, stds: Tensor
) -> Tensor:
    """The offsets to the matched `refs`, and a mask of the positive samples."""
    samples = floats("samples", samples, "batch", "anchors")
    matches = as_dtype(floats("matches", matches, *samples.shape), "int64")
    refs, is_matched = floats("refs", refs, samples.shape[0], "boxes", 4), samples[..., None] > 0.5
    boxes = rows_at(refs, np.clip(matches, 0, refs.shape[1] - 1))
    offsets = encoded(boxes, floats("anchors", anchors, *samples.shape, 4), is_matched)
    offsets = (offsets - floats("means", means, 4)) / floats("stds", stds, 4)
    mask = as_dtype(np.broadcast_to(is_matched, offsets.shape), offsets.dtype)
    return np.where(is_matched, offsets, 0), mask


@replaceable("_contrib_bipartite_matching", outputs=lambda _: 2)
def bipartite_matching(
    data: Tensor, *, threshold: float, is_ascend: bool = False, topk: int = -1
) -> Tensor:
    """Each row's column and each column's row, or -1."""
    data = floats("data", data, "rows", "columns", leading=True)
    scores = -data if is_ascend else data
    columns = match(scores, threshold=-threshold if is_ascend else threshold)
    is_pair = columns[..., None] == arange(data.shape[-1])
    if topk > 0:
        # MXNet stops one pair late.
        is_pair = is_pair & (ranks(np.where(is_pair, scores, -np.inf).max(-1)) <= topk)[..., None]
    partners = (np.where(is_pair.any(axis), np.argmax(is_pair, axis), -1) for axis in (-1, -2))
    return tuple(as_dtype(each, data.dtype) for each in partners)
