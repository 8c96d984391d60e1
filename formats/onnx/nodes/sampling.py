"""Nodes that sample images between their pixels, and those of object detectors."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opswitch.formats.onnx.nodes.table import Int, Ints, Known, gathered, in_dtype, reads
from opswitch.formats.onnx.nodes.windows import window
from opswitch.formats.onnx.values import known
from opswitch.graph.tracing.lowering.subscripts import grid_of
from opswitch.operators import checks
from opswitch.operators.boxes import roi_align, suppress
from opswitch.operators.interpolation import cubic, resize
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
    rounding = "floor" if min(scales) >= 1 else "ceil"
    older = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
    return _resize(x, None, scales, mode=mode.removeprefix("bi"), **older)  # type: ignore[arg-type]


def _sampled(images: Tensor, places: Sequence[Tensor], mode: str, inside: Any = None) -> Tensor:
    """`images` (batch, channels, *spatial) at `places`, which give each axis as (batch, ...).

    `inside` takes a position and the axis's length to one in the image. Without it, the image has
    zeros around it. The result has the channels last.
    """
    offsets = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode]
    per_axis = []
    for place, length in zip(places, images.shape[2:], strict=True):
        first, found = np.rint(place) if mode == "nearest" else np.floor(place), []
        for position in (first + offset for offset in offsets):
            distance = np.abs(place - position) * (mode != "nearest")
            weight = cubic(distance, -0.75) if mode == "cubic" else 1 - distance
            if inside is None:
                weight = np.where((position >= 0) & (position < length), weight, 0)
            position = position if inside is None else inside(position, length)
            found.append((np.clip(position.astype(np.int64), 0, length - 1), weight))
        per_axis.append(found)
    batch, pixels = grid_of(places[0].shape)[0], np.moveaxis(images, 1, -1)
    corners = (zip(*each, strict=True) for each in itertools.product(*per_axis))
    terms = [
        gathered(pixels, batch, *positions) * reduce(np.multiply, weights)[..., None]
        for positions, weights in corners
    ]
    return reduce(np.add, terms)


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
    return in_dtype(np.moveaxis(_sampled(x, places, mode, inside), -1, 1), x.dtype)


@reads("DeformConv")
def _deformable_convolution(
    x: Tensor, w: Tensor, offset: Tensor, b: Tensor = None, mask: Tensor = None, *, group: int = 1,
    offset_group: int = 1, kernel_shape: Any = (), **given: Any,
) -> Tensor:  # fmt: skip
    checks.rank("X", x, 3, 5)
    axes, (batch, channels) = window(x.shape[2:], w.shape[2:], **given), x.shape[:2]
    counts, size = [axis.positions for axis in axes], math.prod(w.shape[2:])
    shifts = offset.reshape(batch * offset_group, size, len(axes), math.prod(counts))
    elements, positions = np.indices(w.shape[2:]), np.indices(counts)
    places = []
    for at, axis in enumerate(axes):
        starts = positions[at].ravel() * axis.stride - axis.before
        usual = elements[at].reshape(-1, 1) * axis.dilation + starts
        places.append(shifts[:, :, at] + usual.astype(shifts.dtype))
    samples = _sampled(x.reshape(batch * offset_group, -1, *x.shape[2:]), places, "linear")
    samples = samples if mask is None else samples * mask.reshape(*places[0].shape, 1)
    columns = np.moveaxis(samples, -1, 1).reshape(batch, group, channels // group * size, -1)
    result = (w.reshape(group, w.shape[0] // group, -1) @ columns).reshape(batch, -1, *counts)
    return result if b is None else result + b.reshape(-1, *[1] * len(axes))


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
