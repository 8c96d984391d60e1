"""The three operators of MXNet's own SSD. Its coordinates run from 0 to 1."""

import numpy as np

from opswitch.formats.mxnet.nodes.arrays import as_dtype
from opswitch.formats.mxnet.nodes.detection.geometry import (
    Factors,
    best_first,
    centred,
    decoded,
    encoded,
    floats,
    on_a_grid,
    ranks,
    rows_at,
)
from opswitch.formats.mxnet.nodes.table import replaceable
from opswitch.operators.define.checks import Finite, Fraction
from opswitch.operators.nn.softmax import softmax
from opswitch.operators.numpy.operands import arange
from opswitch.operators.vision.boxes import match, overlaps, suppress
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Tensor

Variances = tuple[float, float, float, float]
_VARIANCES = 0.1, 0.1, 0.2, 0.2
# An object that overlaps no anchor by more than this gets none.
_LEAST_OVERLAP = 1e-6


@replaceable("_contrib_MultiBoxPrior", "MultiBoxPrior", "_npx_multibox_prior")
def prior(
    data: Tensor,
    *,
    sizes: Factors = (1.0,),
    ratios: Factors = (1.0,),
    clip: bool = False,
    steps: tuple[Finite, Finite] = (-1.0, -1.0),
    offsets: tuple[Fraction, Fraction] = (0.5, 0.5),
) -> Tensor:
    """At each pixel, every size with the first ratio, and the first size with the other ratios."""
    data = floats("data", data, "batch", "channels", "height", "width")
    height, width = data.shape[2:]
    if height < 1 or width < 1:
        raise InvalidValue(f"'data' must have pixels, got shape {data.shape}")
    shapes = [(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]]
    size, ratio = np.array(shapes, data.dtype).T
    sides = np.stack([size * height / width * np.sqrt(ratio), size / np.sqrt(ratio)], -1)
    ys, xs = (
        (as_dtype(arange(length), data.dtype) + offset) * (step if min(steps) > 0 else 1 / length)
        for length, offset, step in zip((height, width), offsets, steps, strict=True)
    )
    anchors = on_a_grid(xs, ys, sides).corners().reshape(1, -1, 4)
    return np.clip(anchors, 0, 1) if clip else anchors


@replaceable("_contrib_MultiBoxDetection", "MultiBoxDetection", "_npx_multibox_detection")
def detection(
    cls_prob: Tensor,
    loc_pred: Tensor,
    anchor: Tensor,
    *,
    clip: bool = True,
    threshold: float = 0.01,
    background_id: int = 0,
    nms_threshold: float = 0.5,
    force_suppress: bool = False,
    variances: Variances = _VARIANCES,
    nms_topk: int = -1,
) -> Tensor:
    """Rows of a class, a score and a box. As in MXNet, class 0 is always the background.

    A row that is suppressed or past `nms_topk` loses only its class, which becomes -1.
    """
    cls_prob = floats("cls_prob", cls_prob, "batch", "classes", "anchors")
    batch, classes, count = cls_prob.shape
    if classes < 2:
        raise InvalidValue(f"'cls_prob' must have a class besides the background, got {classes}")
    offsets = floats("loc_pred", loc_pred, batch, 4 * count).reshape(batch, count, 4)
    anchors = centred(floats("anchor", anchor, 1, count, 4))
    boxes = decoded(offsets * np.array(variances, offsets.dtype), anchors)
    scores, ids = cls_prob[:, 1:].max(1), as_dtype(np.argmax(cls_prob[:, 1:], 1), boxes.dtype)
    rows = np.concatenate(
        [np.stack([ids, scores], -1), np.clip(boxes, 0, 1) if clip else boxes], -1
    )
    is_valid = scores >= threshold
    in_turn = rows_at(rows, best_first(is_valid, 0))
    if 0 < nms_threshold <= 1:
        best = rows_at(rows, best_first(np.where(is_valid, scores, -np.inf), nms_topk))
        # Here an overlap that equals the threshold suppresses.
        below = np.nextafter(rows.dtype.type(nms_threshold), 0).item()
        kept = suppress(
            best[..., 2:], np.where(best[..., 1] >= threshold, best[..., 1], -np.inf)[:, None],
            None if force_suppress else best[..., 0], limit=best.shape[1], iou_threshold=below,
        )[:, 0]  # fmt: skip
        # The spare last column takes the writes to -1.
        stays = np.zeros_like(kept, shape=(batch, count + 1))
        stays[arange(batch)[:, None], kept] = 1
        rows = np.concatenate([best, in_turn[:, best.shape[1] :]], 1)
        ids = np.where(stays[:, :-1, None] > 0, rows[..., :1], -1)
        in_turn = np.concatenate([ids, rows[..., 1:]], -1)
    return np.where(arange(count)[:, None] < is_valid.sum(1)[:, None, None], in_turn, -1)


@replaceable(
    "_contrib_MultiBoxTarget", "MultiBoxTarget", "_npx_multibox_target", outputs=lambda _: 3
)
def target(
    anchor: Tensor,
    label: Tensor,
    cls_pred: Tensor,
    *,
    overlap_threshold: float = 0.5,
    ignore_label: float = -1.0,
    negative_mining_ratio: float = -1.0,
    negative_mining_thresh: float = 0.5,
    minimum_negative_samples: int = 0,
    variances: Variances = _VARIANCES,
) -> Tensor:
    """For each anchor: the offsets to its object, a mask of those, and its class.

    A row of `label` is a class and a box, and the first row of class -1 ends an image's objects.
    MXNet ignores `minimum_negative_samples`.
    """
    cls_pred = floats("cls_pred", cls_pred, "batch", "classes", "anchors")
    batch, _, count = cls_pred.shape
    anchor = floats("anchor", anchor, 1, count, 4)
    label = floats("label", label, batch, "objects", "columns")
    if label.shape[1] < 1 or label.shape[2] < 5:
        raise InvalidValue(
            f"'label' must have rows of a class and four coordinates, got shape {label.shape}"
        )
    is_object = np.cumsum(label[..., 0] == -1, 1) == 0
    shared = np.where(is_object[:, None], overlaps(anchor[:, :, None], label[:, None, :, 1:5]), -1)
    paired, largest = match(shared, threshold=_LEAST_OVERLAP), shared.max(-1)
    is_positive = (paired >= 0) | (
        largest > (overlap_threshold if overlap_threshold > 0 else np.inf)
    )
    is_negative = ~is_positive & is_object[:, :1]
    if negative_mining_ratio > 0:
        is_negative = is_negative & (largest < negative_mining_thresh)
        hardness = np.where(is_negative, -softmax(cls_pred, axis=1)[:, 0], -np.inf)
        wanted = as_dtype(is_positive.sum(1, keepdims=True), "float32") * negative_mining_ratio
        is_negative = is_negative & (ranks(hardness) < np.floor(wanted))
    objects = rows_at(label, np.where(paired >= 0, paired, np.argmax(shared, -1)))
    offsets = encoded(objects[..., 1:5], anchor, is_positive[..., None])
    mask = as_dtype(np.broadcast_to(is_positive[..., None], offsets.shape), offsets.dtype)
    classes = np.where(is_positive, objects[..., 0] + 1, ignore_label)
    return (
        (offsets / np.array(variances, offsets.dtype)).reshape(batch, 4 * count),
        mask.reshape(batch, 4 * count),
        np.where(is_negative, 0, classes),
    )
