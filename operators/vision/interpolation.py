"""Resizing along any axes, with the attributes of ONNX's Resize."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from opswitch.operators.define import checks
from opswitch.operators.define.registration import built_in
from opswitch.registry.hints import Must
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidOption, InvalidValue
from opswitch.storage import Array, Shape, Spec, Tensor

Mode = Literal["nearest", "linear", "cubic"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
]  # fmt: skip
Scale = Annotated[float, Must("from 1e-6 to 1e9", lambda scale: 1e-6 <= scale <= 1e9)]


@built_in(
    Sample((1, 2, 3, 4), sizes=(1, 2, 6, 5)),
    Sample((2, 5), sizes=(3, 3), mode="linear", coordinate_transformation_mode="align_corners"),
    Sample((1, 7), sizes=(1, 3), scales=(1, 0.5), mode="cubic", antialias=True),
    derive=True,
)
@checks.quiet
def _resize(
    data: Tensor,
    *,
    sizes: Sequence[int],
    scales: Sequence[Scale] = (),
    roi: Sequence[checks.Finite] = (),
    mode: Mode = "nearest",
    coordinate_transformation_mode: Coordinates = "half_pixel",
    nearest_mode: Rounding = "round_prefer_floor",
    cubic_coeff_a: checks.Finite = -0.75,
    antialias: bool = False,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
) -> Tensor:
    """Interpolate `data` to `sizes`. `scales` place the samples, and default to the ratios."""
    if 0 in sizes:
        return np.zeros_like(data, shape=sizes)
    result, outside = data if mode == "nearest" else checks.as_float(data), np.array(False)
    for axis, taps, weights, is_outside in sampled_axes(
        data.shape, sizes, scales, roi, mode, coordinate_transformation_mode, nearest_mode,
        cubic_coeff_a, antialias, exclude_outside, data.dtype,
    ):  # fmt: skip
        before, trailing = (slice(None),) * axis, (..., *[None] * (data.ndim - 1 - axis))
        outside, terms = outside | is_outside[trailing], [result[(*before, tap)] for tap in taps]
        for at, weight in enumerate(weights.astype(result.dtype)):
            terms[at] *= weight[trailing]
        result = terms[0]
        for term in terms[1:]:
            result += term
    if outside.any():
        result = np.where(outside, np.asarray(extrapolation_value).astype(result.dtype), result)
    if result.dtype.kind == "f" and data.dtype.kind != "f":
        result = np.rint(result).clip(np.iinfo(data.dtype).min, np.iinfo(data.dtype).max)
    return result.astype(data.dtype, copy=result is data)


class SampledAxis(NamedTuple):
    """`taps` and `weights` have a row for each tap. The nearest sample needs no weight."""

    axis: int
    taps: Array
    weights: Array
    outside: Array


def sampled_axes(
    shape: Shape, sizes: Sequence[int], scales: Sequence[float], roi: Sequence[float], mode: str,
    coordinate_transformation_mode: str, nearest_mode: str, cubic_coeff_a: float, antialias: bool,
    exclude_outside: bool, dtype: checks.DType,
) -> Iterator[SampledAxis]:  # fmt: skip
    """Those that change. Axes that shrink go first, so that later ones have less to do."""
    # Other engines place the samples in float32, which decides the ties of "nearest".
    real = np.float64 if dtype == np.float64 and mode != "nearest" else np.float32
    for axis in sorted(range(len(shape)), key=lambda at: sizes[at] / shape[at]):
        old = shape[axis]
        scale, span = scales[axis] if scales else sizes[axis] / old, roi[axis :: len(shape)]
        places = _places(
            old,
            np.arange(sizes[axis], dtype=real),
            scale,
            coordinate_transformation_mode,
            *span or (0, 1),
        )
        # This mode would shift even the batch and the channels by half a step.
        is_spared = coordinate_transformation_mode == "tf_half_pixel_for_nn" and scale == 1
        if (is_spared and sizes[axis] == old) or np.array_equal(places, np.arange(old)):
            continue
        is_cropped = coordinate_transformation_mode == "tf_crop_and_resize"
        outside = ((places < 0) | (places > old - 1)) & is_cropped
        if mode == "nearest":
            taps, weights = _nearest(places, nearest_mode)[None], np.empty((0, len(places)))
        else:
            taps, weights = _taps(places, mode, min(scale, 1) if antialias else 1, cubic_coeff_a)
            weights *= ((taps >= 0) & (taps < old)) | (not exclude_outside)
            weights /= weights.sum(0)
        yield SampledAxis(axis, taps.clip(0, old - 1), weights, outside)


def _places(old: int, at: Array, scale: float, mode: str, start: float, end: float) -> Array:
    """Where each sample lies in the input. `at` counts the samples."""
    new, factor = len(at), float(at.dtype.type(scale))
    if mode in ("align_corners", "tf_crop_and_resize"):
        start, end = (0, 1) if mode == "align_corners" else (start, end)
        if new == 1:
            return at + (start + end) / 2 * (old - 1) * (mode != "align_corners")
        return start * (old - 1) + at * (end - start) * (old - 1) / (new - 1)
    if mode == "asymmetric" or (mode == "pytorch_half_pixel" and new == 1):
        return at / factor
    shift = {"tf_half_pixel_for_nn": 0.5, "half_pixel_symmetric": (old - new / scale) / 2}
    return (at + 0.5) / factor + (shift.get(mode, 0) - 0.5)


def _nearest(places: Array, rounding: str) -> Array:
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    rounded = np.ceil if rounding in ("ceil", "round_prefer_floor") else np.floor
    positions: Array = rounded(places + shift).astype(np.int64)
    return positions


def _taps(places: Array, mode: str, scale: float, a: float) -> tuple[Array, Array]:
    """The positions that the samples read, a row for each tap, and their weights."""
    reach = math.ceil((2 if mode == "cubic" else 1) / scale)
    taps = np.floor(places).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    distances = np.abs(taps - places.astype(float)) * scale
    return taps, cubic(distances, a) if mode == "cubic" else np.maximum(1 - distances, 0)


def cubic(distance: Tensor, a: float) -> Tensor:
    """The weight of a sample in cubic convolution (Keys, 1981)."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


resize = _resize


@resize.infer_shape
def _resize_shape(data: Spec, *, sizes: Shape, scales: Any, roi: Any, mode: str, **_: Any) -> Spec:
    checks.real(data=data)
    checks.numbers(data=None if mode == "nearest" else data)
    if len(sizes) != data.ndim or len(scales) not in (0, data.ndim):
        raise InvalidOption(
            f"attributes 'sizes' and 'scales' must have an entry for each of {data.ndim} axes, "
            f"got {sizes} and {scales}"
        )
    if len(roi) not in (0, 2 * data.ndim):
        raise InvalidOption(f"attribute 'roi' must have {2 * data.ndim} entries, got {roi}")
    result = Spec(sizes, data.dtype)
    if result.size and not data.size:
        raise InvalidValue(f"'data' must have elements to interpolate, got shape {data.shape}")
    return result
