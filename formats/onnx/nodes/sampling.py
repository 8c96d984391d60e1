"""Nodes that sample images between their pixels, and those of object detectors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opswitch.formats.onnx.nodes.table import Int, Ints, Known, in_dtype, reads
from opswitch.formats.onnx.nodes.values import known
from opswitch.formats.onnx.nodes.windows import window
from opswitch.formats.sampling import deformable_convolution, sampled
from opswitch.operators.define import checks
from opswitch.operators.define.windows import Window
from opswitch.operators.vision.boxes import suppress
from opswitch.operators.vision.interpolation import resize
from opswitch.operators.vision.regions import roi_align, roi_pool
from opswitch.storage import Tensor


@reads("Resize", since=11)
def _resize(
    x: Tensor, roi: Known = None, scales: Known = None, sizes: Ints = None, *, axes: Any = None,
    keep_aspect_ratio_policy: str = "stretch", antialias: int = 0, exclude_outside: int = 0,
    **given: Any,
) -> Tensor:  # fmt: skip
    axes = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim)
    old, factors = [x.shape[axis] for axis in axes], []
    if not sizes:
        factors = np.asarray(scales, np.float32).tolist()
        sizes = [_scaled(*pair) for pair in zip(old, factors, strict=True)]
    elif keep_aspect_ratio_policy != "stretch":
        choose = {"not_larger": min, "not_smaller": max}[keep_aspect_ratio_policy]
        factors = [choose(int(a) / int(b) for a, b in zip(sizes, old, strict=True))] * len(axes)
        sizes = [int(factors[0] * int(length) + 0.5) for length in old]

    def for_all_axes(values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        chosen = dict(zip(axes, values, strict=True))
        return [chosen.get(axis, other) for axis, other in enumerate(others)]

    if given.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        starts, ends = roi.reshape(2, -1).tolist()
        given["roi"] = for_all_axes(starts, [0] * x.ndim) + for_all_axes(ends, [1] * x.ndim)
    given |= {"antialias": bool(antialias), "exclude_outside": bool(exclude_outside)}
    given["scales"] = factors and for_all_axes(factors, [1] * x.ndim)
    return resize(x, sizes=for_all_axes(sizes, x.shape), **given)


def _scaled(length: int, factor: float) -> int:
    numerator, denominator = factor.as_integer_ratio()
    if denominator <= 64:
        return length * numerator // denominator
    return int(np.float32(int(length)) * np.float32(factor))


@reads("Upsample", "Resize")
def _upsample(x: Tensor, scales: Known, *, mode: str = "nearest") -> Tensor:
    """The nearest pixel is the next one along an axis that shrinks, and else the one before."""
    older: Any = {"coordinate_transformation_mode": "asymmetric", "mode": mode.removeprefix("bi")}
    if mode == "nearest" and min(scales) < 1:
        x = _resize(x, None, np.minimum(scales, 1), nearest_mode="ceil", **older)
        scales = np.maximum(scales, 1)
    return _resize(x, None, scales, nearest_mode="floor", **older)


@reads("GridSample")
def _grid_sample(
    x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:  # fmt: skip
    mode, margin = mode.removeprefix("bi"), 0 if align_corners else 0.5

    def reflected(place: Tensor, length: int) -> Tensor:
        span = length - 1 + 2 * margin
        return span - np.abs((place + margin) % (2 * span or 1) - span) - margin

    def clamped(place: Tensor, length: int) -> Tensor:
        return np.clip(place, 0, length - 1)

    checks.rank("X", x, 3, 5)
    inside = {"zeros": None, "border": clamped, "reflection": reflected}[padding_mode]
    places = []
    for axis, length in enumerate(x.shape[2:]):
        place = (grid[..., -1 - axis] + 1) / 2 * (length - 1 + 2 * margin) - margin
        places.append(place if inside is None or mode == "cubic" else inside(place, length))
    return in_dtype(np.moveaxis(sampled(x, places, mode, inside), -1, 1), x.dtype)


@reads("DeformConv")
def _deformable_convolution(
    x: Tensor, w: Tensor, offset: Tensor, b: Tensor = None, mask: Tensor = None, *, group: int = 1,
    offset_group: int = 1, kernel_shape: Any = (), **given: Any,
) -> Tensor:  # fmt: skip
    checks.rank("X", x, 3, 5)
    image, kernel, stride, dilation, before, _, positions = zip(
        *window(x.shape[2:], w.shape[2:], **given), strict=True
    )
    usual = Window(image, positions, kernel, stride, dilation, before)
    return deformable_convolution(x, w, offset, b, mask, usual, group, offset_group)


def _roi_align(since: int, default_mode: str) -> None:
    @reads("RoiAlign", since=since)
    def rule(
        x: Tensor, rois: Tensor, images: Tensor, *, mode: Any = "avg", output_height: int = 1,
        output_width: int = 1, sampling_ratio: int = 0, spatial_scale: float = 1.0,
        coordinate_transformation_mode: str = default_mode,
    ) -> Tensor:  # fmt: skip
        aligned = {"half_pixel": True, "output_half_pixel": False}[coordinate_transformation_mode]
        return roi_align(
            x, rois, images, size=(output_height, output_width), samples=max(sampling_ratio, 0),
            scale=spatial_scale, aligned=aligned, mode=mode,
        )  # fmt: skip


_roi_align(10, "output_half_pixel")
_roi_align(16, "half_pixel")


@reads("MaxRoiPool")
def _max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Any, spatial_scale: float = 1.0
) -> Tensor:
    return roi_pool(x, rois[:, 1:], rois[:, 0], size=pooled_shape, scale=spatial_scale)


@reads("NonMaxSuppression")
def _non_max_suppression(
    boxes: Tensor, scores: Known, limit: Int = None, iou_threshold: Known = None,
    score_threshold: Known = None, *, center_point_box: int = 0,
) -> Tensor:  # fmt: skip
    first, second = np.split(known(boxes), 2, -1)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = np.concatenate([np.minimum(first, second), np.maximum(first, second)], -1)
    given = {"iou_threshold": iou_threshold, "score_threshold": score_threshold}
    thresholds = {name: each.item() for name, each in given.items() if each is not None}
    kept = suppress(corners, scores, limit=max(limit or 0, 0), **thresholds)
    return np.column_stack([*np.nonzero(kept >= 0)[:2], kept[kept >= 0]]).astype(np.int64)
