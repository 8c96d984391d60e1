"""Pooling each of an image's boxes to a grid of one size."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np

from opswitch.operators.define import checks
from opswitch.operators.define.checks import Finite, Positive
from opswitch.operators.define.registration import built_in
from opswitch.operators.vision.boxes import SAMPLE_BOXES, Count
from opswitch.registry.hints import Must
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Array, Shape, Spec, Tensor

# A box far larger than its image would otherwise ask for any number of samples.
_MOST_SAMPLES = 1024


@built_in(
    Sample((2, 2, 4, 5), SAMPLE_BOXES, np.array([0, 1, 0]), size=(2, 3)),
    Sample((1, 1, 4, 5), SAMPLE_BOXES[:1], np.array([0]), size=(1, 2), samples=2, mode="max"),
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


@built_in(Sample((2, 2, 4, 5), SAMPLE_BOXES, np.array([0, 1, 0]), size=(2, 3), scale=1.25))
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
