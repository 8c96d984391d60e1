"""Sampling images between their pixels, for the nodes of either format that do so."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from opswitch.operators.define.windows import Window
from opswitch.operators.numpy.operands import grid_of
from opswitch.operators.primitives.indexing import ARRAY, numpy_broadcast, numpy_gather
from opswitch.operators.vision.interpolation import cubic
from opswitch.storage import Tensor


def sampled(images: Tensor, places: Sequence[Tensor], mode: str, inside: Any = None) -> Tensor:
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
            is_read = (position >= 0) & (position < length) if inside is None else None
            position = position if inside is None else inside(position, length)
            found.append((np.clip(position.astype(np.int64), 0, length - 1), weight, is_read))
        per_axis.append(found)
    batch, pixels = grid_of(places[0].shape)[0], np.moveaxis(images, 1, -1)
    key, terms = (*[ARRAY] * (1 + len(places)), ...), []
    for corner in itertools.product(*per_axis):
        positions, weights, are_read = zip(*corner, strict=True)
        values = numpy_gather(pixels, batch, *positions, key=key)
        weight = reduce(np.multiply, weights)[..., None]
        if inside is None:
            # A weight of zero would not hide a NaN on the image's edge.
            is_read = reduce(np.logical_and, are_read)[..., None]
            values, weight = np.where(is_read, values, 0), np.where(is_read, weight, 0)
        terms.append(values * weight)
    return reduce(np.add, terms)


def deformable_convolution(
    data: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor, mask: Tensor, window: Window,
    groups: int, offset_groups: int, sample: Callable[..., Tensor] = sampled,
) -> Tensor:  # fmt: skip
    """Each tap of `window` moves by its `offsets`, and `sample` reads the data there."""
    (batch, channels), taps = data.shape[:2], math.prod(window.kernel)
    shifts = offsets.reshape(
        batch * offset_groups, taps, len(window.kernel), math.prod(window.positions)
    )
    elements, positions = np.indices(window.kernel), np.indices(window.positions)
    places = []
    for at, (_, _, _, stride, dilate, pad) in enumerate(window.axes()):
        usual = elements[at].reshape(-1, 1) * dilate + positions[at].ravel() * stride - pad
        places.append(shifts[:, :, at] + usual.astype(shifts.dtype))
    samples = sample(data.reshape(batch * offset_groups, -1, *window.image), places, "linear")
    samples = samples if mask is None else samples * mask.reshape(*places[0].shape, 1)
    columns = np.moveaxis(samples, -1, 1).reshape(batch, groups, channels // groups * taps, -1)
    rows = weight.reshape(groups, weight.shape[0] // groups, -1)
    result = numpy_broadcast(rows, shape=(batch, *rows.shape)) @ columns
    result = result.reshape(batch, -1, *window.positions)
    return result if bias is None else result + bias.reshape(-1, *[1] * len(window.kernel))
