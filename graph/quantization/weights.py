"""Rounding a layer's weights to 8 bits."""

from typing import NamedTuple

import numpy as np

from opswitch.storage.casts import constant
from opswitch.storage.constants import derived
from opswitch.storage.layout import Array


class Rounded(NamedTuple):
    """`scale` turns a filter's sum of integer products into the layer's units.

    `drift` is what rounding the weights adds to each filter's result on average.
    """

    weight: Array
    scale: Array
    drift: Array


def rounded(weight: Array, groups: int, steps: Array, means: Array, largest: int) -> Rounded:
    """For an input with these `steps` and `means` along its channels. Made once per constant."""
    key = "int8", groups, steps.tobytes(), means.tobytes(), largest
    return derived(weight, key, lambda _: _round(weight, groups, steps, means, largest))


def _round(weight: Array, groups: int, steps: Array, means: Array, largest: int) -> Rounded:
    filters, channels = weight.shape[:2]
    by_input = groups, 1, channels, 1
    # The weights take in the input's steps, so that every product of a filter has one unit.
    relative = (steps / steps.max()).astype(np.float32).reshape(by_input)
    taps = weight.reshape(groups, filters // groups, channels, -1) * relative
    peaks = np.abs(taps).max((2, 3), keepdims=True)
    peaks[peaks == 0] = 1
    ideal = taps / peaks * largest
    whole = _round_keeping_sums(ideal, largest)
    scale = peaks.ravel().astype(np.float64) * steps.max() / largest
    drift = ((whole - ideal).sum(3, keepdims=True) * (means / steps).reshape(by_input)).sum((2, 3))
    integers = constant(whole.astype(np.int8).reshape(weight.shape))
    return Rounded(integers, scale, drift.ravel() * scale)


def _round_keeping_sums(ideal: Array, largest: int) -> Array:
    """Round so that the errors along the last axis nearly cancel, moving the closest calls.

    That axis is a kernel's taps. They read neighbouring pixels, whose values are much alike.
    """
    whole: Array = np.rint(ideal)
    if ideal.shape[-1] == 1:
        return whole
    errors = whole - ideal
    excess = np.rint(errors.sum(-1, keepdims=True))
    direction = np.sign(excess)
    rank = (-direction * errors).argsort(-1).argsort(-1)
    moved: Array = np.clip(whole - direction * (rank < np.abs(excess)), -largest, largest)
    return moved
