"""Rounding a layer's weights to 8 bits."""

from typing import NamedTuple

import numpy as np

from opswitch.graph.quantization.scales import Observed, spread
from opswitch.operators.fused.int8 import pair_reach
from opswitch.storage import Array
from opswitch.storage.casts import constant
from opswitch.storage.constants import derived

# New data varies in ways that calibration did not see: at least by this share of its variance.
_LEAST_DOUBT = 0.01
# Other engines hold a bias in 32 bits, as a count of its filter's steps. Finer steps add nothing.
_MOST_STEPS_IN_A_BIAS = 2**28
_NO_BIAS = np.zeros(1)


class Limit(NamedTuple):
    """The largest integer of one weight and, if `paired`, of two neighbouring channels together."""

    largest: int
    paired: bool = False


class Rounded(NamedTuple):
    """`scale` turns a filter's sum of integer products into the layer's units.

    `drift` is what rounding the weights adds to each filter's result on average.
    """

    weight: Array
    scale: Array
    drift: Array


def rounded(
    weight: Array, groups: int, steps: Array, seen: Observed, limit: Limit, bias: Array = _NO_BIAS
) -> Rounded:
    """For the input `seen`, with these `steps` along its channels. Made once per constant."""
    key = "int8", bias.tobytes(), groups, steps.tobytes(), seen.mean.tobytes(), limit
    return derived(weight, key, lambda _: _round(weight, bias, groups, steps, seen, limit))


def _round(
    weight: Array, bias: Array, groups: int, steps: Array, seen: Observed, limit: Limit
) -> Rounded:
    (filters, channels), largest = weight.shape[:2], limit.largest
    steps, means = (spread(each, groups * channels) for each in (steps, seen.mean))
    by_input = groups, 1, channels, 1
    # The weights take in the input's steps, so that every product of a filter has one unit.
    relative = (steps / steps.max()).astype(np.float32).reshape(by_input)
    taps = weight.reshape(groups, filters // groups, channels, -1) * relative
    peaks = (pair_reach(taps, 2) if limit.paired else np.abs(taps)).max((2, 3), keepdims=True)
    least = np.resize(np.abs(bias), peaks.shape) * largest / (steps.max() * _MOST_STEPS_IN_A_BIAS)
    peaks = np.maximum(peaks, least.astype(peaks.dtype))
    peaks[peaks == 0] = 1
    ideal = taps / peaks * largest
    if groups == 1 and seen.covariance is not None and len(seen.covariance) == channels:
        covariance = seen.covariance / np.outer(steps, steps)
        whole = _round_compensating(ideal[0], covariance, seen.samples, largest)[None]
    else:
        whole = _round_keeping_sums(ideal, largest)
    if limit.paired:
        # Rounding may have taken a pair just past the limit.
        first, second = whole[:, :, ::2], whole[:, :, 1::2]
        np.clip(second, -largest - first, largest - first, out=second)
    scale = peaks.ravel().astype(np.float64) * steps.max() / largest
    drift = ((whole - ideal).sum(3, keepdims=True) * (means / steps).reshape(by_input)).sum((2, 3))
    integers = constant(whole.astype(np.int8).reshape(weight.shape))
    return Rounded(integers, scale, drift.ravel() * scale)


def _round_compensating(ideal: Array, covariance: Array, samples: int, largest: int) -> Array:
    """Round one input channel at a time, each making up for the errors of those before it.

    It can do so as far as it varies with them. This is GPTQ (Frantar et al., 2022) over channels.
    """
    filters, channels, taps = ideal.shape
    variances = covariance.diagonal()
    # Few samples show correlations that are not there. Inputs are uncertain by their rounding.
    doubt = variances.mean() * (_LEAST_DOUBT + channels / samples) + 1 / 12
    # The liveliest channels go first, when most others are left to make up for them.
    order = np.argsort(variances)
    factor = np.linalg.cholesky(covariance[np.ix_(order, order)] + doubt * np.eye(channels))
    shares = (factor / factor.diagonal()).T.astype(np.float32, order="C")
    wanted = ideal.transpose(1, 0, 2)[order].reshape(channels, -1)
    whole, errors = np.empty_like(ideal), np.empty_like(wanted)
    for at in reversed(range(channels)):
        target = wanted[at] + shares[at, at + 1 :] @ errors[at + 1 :]
        whole[:, order[at]] = _round_keeping_sums(target.reshape(filters, taps), largest)
        errors[at] = wanted[at] - whole[:, order[at]].ravel()
    return whole


def _round_keeping_sums(ideal: Array, largest: int) -> Array:
    """Round so that the errors along the last axis nearly cancel, moving the closest calls.

    That axis is a kernel's taps. They read neighbouring pixels, whose values are much alike.
    """
    whole: Array = np.rint(ideal).clip(-largest, largest)
    if ideal.shape[-1] == 1:
        return whole
    errors = whole - ideal
    excess = np.rint(errors.sum(-1, keepdims=True))
    direction = np.sign(excess)
    rank = (-direction * errors).argsort(-1).argsort(-1)
    moved: Array = np.clip(whole - direction * (rank < np.abs(excess)), -largest, largest)
    return moved
