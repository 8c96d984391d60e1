"""Faster R-CNN's region proposals. Its boxes are in pixels, and include their last one."""

from collections.abc import Sequence

import numpy as np

from opswitch.formats.mxnet.nodes.arrays import as_dtype
from opswitch.formats.mxnet.nodes.detection.geometry import (
    Factors,
    best_first,
    decoded,
    floats,
    on_a_grid,
    rows_at,
)
from opswitch.formats.mxnet.nodes.table import replaceable
from opswitch.operators.define.checks import Positive
from opswitch.operators.numpy.operands import arange
from opswitch.operators.vision.boxes import suppress
from opswitch.storage import Array, Spec, Tensor
from opswitch.storage.spec import require_memory

_NAMES = "_contrib_Proposal", "Proposal", "_contrib_MultiProposal", "MultiProposal"


@replaceable(*_NAMES, outputs=lambda attrs: 1 + attrs["output_score"])
def proposal(
    cls_prob: Tensor,
    bbox_pred: Tensor,
    im_info: Tensor,
    *,
    rpn_pre_nms_top_n: int = 6000,
    rpn_post_nms_top_n: Positive = 300,
    threshold: float = 0.7,
    rpn_min_size: int = 16,
    scales: Factors = (4.0, 8.0, 16.0, 32.0),
    ratios: Factors = (0.5, 1.0, 2.0),
    feature_stride: Positive = 16,
    output_score: bool = False,
    iou_loss: bool = False,
) -> Tensor:
    """Rows of an image's number and a box. If too few boxes stay, they are repeated.

    A row of `im_info` is the height and width of an image without its padding, and its scale.
    """
    kinds = len(scales) * len(ratios)
    cls_prob = floats("cls_prob", cls_prob, "batch", 2 * kinds, "height", "width")
    (batch, _, height, width), dtype = cls_prob.shape, cls_prob.dtype
    offsets = floats("bbox_pred", bbox_pred, batch, 4 * kinds, height, width)
    offsets = offsets.transpose(0, 2, 3, 1).reshape(batch, height, width, kinds, 4)
    info = as_dtype(floats("im_info", im_info, batch, 3), dtype)[:, None, None, None]
    require_memory(Spec((batch, rpn_post_nms_top_n, 5), dtype))

    ys, xs = (as_dtype(arange(length), dtype) * feature_stride for length in (height, width))
    sides = _anchor_sides(feature_stride, scales, ratios).astype(dtype)
    anchors = on_a_grid(xs + feature_stride / 2, ys + feature_stride / 2, sides)
    last_pixel = np.array([0, 0, 1, 1], dtype)
    boxes = anchors.corners() + offsets if iou_loss else decoded(offsets, anchors)
    boxes = np.maximum(np.minimum(boxes - last_pixel, info[..., [1, 0, 1, 0]] - 1), 0)

    least = rpn_min_size * info[..., 2:]
    is_small = (boxes[..., 2:] - boxes[..., :2] + 1 < least).any(-1)
    boxes = np.where(is_small[..., None], boxes + least * (last_pixel - 0.5), boxes)
    is_padding = (ys[:, None, None] + feature_stride > info[..., 0]) | (
        xs[:, None] + feature_stride > info[..., 1]
    )
    scores = np.where(is_small | is_padding, -1, cls_prob[:, kinds:].transpose(0, 2, 3, 1))

    scores = scores.reshape(batch, height * width * kinds)
    best = best_first(scores, rpn_pre_nms_top_n)
    boxes, scores = rows_at(boxes.reshape(*scores.shape, 4), best), rows_at(scores, best)
    kept = suppress(
        boxes + last_pixel, scores[:, None], limit=rpn_post_nms_top_n, iou_threshold=threshold
    )[:, 0]
    found = np.maximum((kept >= 0).sum(1, keepdims=True), 1)
    kept = rows_at(kept, np.arange(rpn_post_nms_top_n) % found)
    images = np.broadcast_to(as_dtype(arange(batch), dtype)[:, None, None], (*kept.shape, 1))
    rois = np.concatenate([images, rows_at(boxes, kept)], -1).reshape(-1, 5)
    return (rois, rows_at(scores, kept).reshape(-1, 1)) if output_score else rois


def _anchor_sides(stride: int, scales: Sequence[float], ratios: Sequence[float]) -> Array:
    """For each ratio, whole sides with about the area of a cell, at each scale."""
    ratio = np.array(ratios, np.float32)
    width = np.floor(np.sqrt(np.floor(stride * stride / ratio)) + 0.5)
    sides: Array = np.stack([width, np.floor(width * ratio + 0.5)], -1)
    return (sides[:, None] * np.array(scales, np.float32)[:, None]).reshape(-1, 2)
