"""The operators of object detectors as ONNX nodes."""

from functools import partial
from typing import Any

import numpy as np

from opswitch.formats.onnx.writer.builder import Builder, NoForm, Rewritten, Wire, writes
from opswitch.operators.primitives.ordering import top_positions
from opswitch.operators.vision import boxes, regions
from opswitch.storage import Spec

# Matching is written out round by round, and each takes some thirty nodes.
_MOST_ROUNDS = 512


@writes(boxes.suppress)
def _suppress(
    w: Builder, result: Spec, corners: Wire, scores: Wire, groups: Wire | None, *, limit: int,
    iou_threshold: float, score_threshold: float,
) -> Rewritten:  # fmt: skip
    """NonMaxSuppression lists any number of boxes, so they are marked and then ranked again."""
    if not iou_threshold >= 0:
        raise NoForm("ONNX takes no negative threshold for overlaps")
    batch, classes, count = scores.shape
    lower, upper = w.nodes_for("Split", 2, [w.cast(corners, np.float32)], axis=-1, num_outputs=2)
    # ONNX would turn a box over whose corners are swapped, and here it is empty.
    ordered = w("Concat", lower, w("Max", lower, upper), axis=-1)
    by_group: Any = w.cast(scores, np.float32)
    if groups is not None:
        # Each group becomes a class, in which the other groups' boxes have no score.
        labels = w.cast(groups, np.float32 if groups.dtype.char in "ef" else np.float64)
        kinds = w.reshape(w("Unique", labels), [-1, 1])
        is_member = w("Equal", w.reshape(labels, [batch, 1, 1, count]), kinds)
        own = w.reshape(by_group, [batch, classes, 1, count])
        by_group = w.reshape(w("Where", is_member, own, np.float32(-np.inf)), [batch, -1, count])
    thresholds = [w.cast([x], np.float32) for x in (min(iou_threshold, 1), score_threshold)]
    chosen = w("NonMaxSuppression", ordered, by_group, w.lengths([limit]), *thresholds)
    blank = w("Expand", np.float32(0), w("Shape", by_group))
    marks = w("ScatterND", blank, chosen, w("Expand", np.float32(1), w("Shape", chosen, end=1)))
    marks = w(
        "ReduceMax", w.reshape(marks, [batch, classes, -1, count]), w.lengths([2]), keepdims=0
    )
    operands = scores, Wire(marks, Spec(scores.shape, np.float32))
    return Rewritten(partial(_ranked, result.shape[2]), operands)


def _ranked(limit: int, scores: Any, marks: Any) -> Any:
    best = top_positions(np.where(marks > 0, scores, -np.inf), k=limit)
    return np.where(np.take_along_axis(marks, best, -1) > 0, best, -1)


@writes(boxes.match)
def _match(w: Builder, result: Spec, scores: Wire, *, threshold: float) -> Rewritten:
    if (rounds := int(min(scores.shape[-2:]))) > _MOST_ROUNDS:
        raise NoForm(f"it would take {rounds} rounds of nodes")

    def unrolled(left: Any) -> Any:
        columns = np.full_like(left, -1, np.int64, shape=result.shape)
        left = np.where(left > threshold, left, -np.inf)
        for _ in range(rounds):
            found, left = boxes.mutual_favourites(left)
            columns = np.maximum(columns, found)
        return columns

    return Rewritten(unrolled, [scores])


@writes(regions.roi_pool)
def _roi_pool(
    w: Builder, result: Spec, data: Wire, corners: Wire, images: Wire, *, size: Any, scale: float
) -> Wire:
    numbers = w("Unsqueeze", w.cast(images, np.float32), w.lengths([1]))
    rois = w("Concat", numbers, w.cast(corners, np.float32), axis=1)
    name = w("MaxRoiPool", w.cast(data, np.float32), rois, pooled_shape=size, spatial_scale=scale)
    return Wire(name, Spec(result.shape, np.float32))


@writes(regions.roi_align)
def _roi_align(w: Builder, result: Spec, data: Wire, rois: Wire, images: Wire, **attrs: Any) -> str:
    return w(
        "RoiAlign", data, w.cast(rois, data.dtype), w.cast(images, np.int64), mode=attrs["mode"],
        output_height=attrs["size"][0], output_width=attrs["size"][1],
        sampling_ratio=attrs["samples"], spatial_scale=attrs["scale"],
        coordinate_transformation_mode="half_pixel" if attrs["aligned"] else "output_half_pixel",
    )  # fmt: skip
