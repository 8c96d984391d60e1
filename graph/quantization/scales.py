"""What calibration saw of a value, and the 8-bit scale that follows from it."""

from typing import NamedTuple

import numpy as np

from opswitch.storage import Array

# New data passes a channel's peak by more, the less that channel was seen to fire. So its range
# gets this many times the widest peak, over the root of how much it fired, as a margin.
_MARGIN = 11
# A channel that never fired keeps a narrow range. A wide one would coarsen the next weights.
_LEAST_FIRING = 0.08
_FEATURE_MARGIN, _LEAST_PEAK = 1.3, 0.01
# Outside these, steps and their reciprocals leave float32's range.
_USABLE_PEAKS = 1e-18, 1e18


class Scale(NamedTuple):
    """The integer n stands for n * step. `steps` has one entry per channel, or one for all.

    The channels lie along axis 1 or, if they are `features`, along the last.
    """

    steps: Array
    dtype: str
    features: bool = False

    def round(self, array: Array) -> None:
        """Move each element, in place, to the nearest value that the scale holds."""
        steps = self.steps if self.features else self.steps.reshape(-1, *[1] * (array.ndim - 2))
        limits = np.iinfo(self.dtype)
        array /= steps.astype(array.dtype)
        np.clip(np.rint(array, out=array), limits.min, limits.max, out=array)
        array *= steps.astype(array.dtype)


class Observed(NamedTuple):
    """Each channel's extremes, mean and mean magnitude over `samples` values; how they covary.

    `features` is the same along the last axis, for a value that a layer multiplies along that.
    """

    low: Array
    high: Array
    mean: Array
    magnitude: Array
    samples: int
    covariance: Array | None = None
    features: "Observed | None" = None

    def merged(self, other: "Observed") -> "Observed":
        features = (
            self.features.merged(other.features) if self.features and other.features else None
        )
        if len(self.low) != len(other.low):
            return self.pooled().merged(other.pooled())._replace(features=features)
        count = self.samples + other.samples
        share, shift, covariance = other.samples / count, other.mean - self.mean, None
        if self.covariance is not None and other.covariance is not None:
            between = np.outer(share * shift, shift)
            covariance = (1 - share) * (self.covariance + between) + share * other.covariance
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        magnitude = (1 - share) * self.magnitude + share * other.magnitude
        return Observed(
            low, high, self.mean + share * shift, magnitude, count, covariance, features
        )

    def pooled(self) -> "Observed":
        """With all channels as one."""
        return Observed(
            self.low.min(keepdims=True),
            self.high.max(keepdims=True),
            self.mean.mean(keepdims=True),
            self.magnitude.mean(keepdims=True),
            self.samples * len(self.low),
        )

    @property
    def peaks(self) -> Array:
        peaks: Array = np.maximum(-self.low, self.high)
        return peaks

    def problem(self) -> str | None:
        """Why no scale can hold this value."""
        peak = self.peaks.max()
        if _USABLE_PEAKS[0] < peak < _USABLE_PEAKS[1]:
            return None
        return f"reached {peak:.3g} in calibration" if peak else "was all zero in calibration"

    def scale(self, dtype: str | None = None) -> Scale:
        """A scale that clips nothing that was seen, unsigned if nothing negative was."""
        dtype = dtype or ("int8" if self.low.min() < 0 else "uint8")
        peaks, widest = self.peaks, self.peaks.max()
        fired = self.samples * (self.magnitude / np.where(peaks, peaks, 1) + _LEAST_FIRING)
        # Where a few channels fire far above the rest, as those that detect whole objects do,
        # calibration has seen only some of what can fire, and even the widest peak is too low.
        ceiling = 2 * widest - np.median(peaks)
        ranges = np.minimum(peaks + _MARGIN * widest / np.sqrt(fired), ceiling)
        return Scale(ranges / np.iinfo(dtype).max, dtype)

    def smoothed_scale(self) -> Scale:
        """For features, of which a transformer has a few far above the rest.

        The data and the weights each take the root of a feature's excess. This is SmoothQuant
        (Xiao et al., 2023).
        """
        dtype, widest = "int8" if self.low.min() < 0 else "uint8", self.peaks.max()
        ranges = _FEATURE_MARGIN * np.sqrt(np.maximum(self.peaks, widest * _LEAST_PEAK) * widest)
        return Scale(ranges / np.iinfo(dtype).max, dtype, features=True)


def spread(values: Array, count: int) -> Array:
    """Values for whole channels, repeated for the `count` features that those flatten into."""
    return np.repeat(values, count // len(values))
