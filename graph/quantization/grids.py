"""What calibration saw of a value, and the 8-bit grid that follows from it."""

from typing import NamedTuple

import numpy as np

from opswitch.storage.layout import Array

# A channel's own peak gives it the finest grid, but the fewer values it was seen to take, the
# likelier new data exceeds it. At this count its range is midway to the peak of all channels.
_HALF_TRUSTED_SAMPLES = 20_000
# Where a few channels fire far above the rest, as those that detect whole objects do, calibration
# has seen only some of what can fire. The range then widens by this power of their lead.
_HEADROOM_POWER = 0.3
_MOST_HEADROOM = 2
# A channel that stayed quiet during calibration still gets this share of the widest range.
_LEAST_SHARE = 1 / 32
# Outside these, steps and their reciprocals leave float32's range.
_USABLE_PEAKS = 1e-18, 1e18


class Grid(NamedTuple):
    """The integer n stands for n * step. `steps` has one entry per channel, or one for all."""

    steps: Array
    dtype: str


class Seen(NamedTuple):
    """The extremes and mean of each channel, over `samples` values apiece."""

    low: Array
    high: Array
    mean: Array
    samples: int

    def merged(self, other: "Seen") -> "Seen":
        if len(self.low) != len(other.low):
            return self.pooled().merged(other.pooled())
        count = self.samples + other.samples
        mean = (self.mean * self.samples + other.mean * other.samples) / count
        return Seen(np.minimum(self.low, other.low), np.maximum(self.high, other.high), mean, count)

    def pooled(self) -> "Seen":
        """With all channels as one."""
        return Seen(
            self.low.min(keepdims=True),
            self.high.max(keepdims=True),
            self.mean.mean(keepdims=True),
            self.samples * len(self.low),
        )

    @property
    def peaks(self) -> Array:
        peaks: Array = np.maximum(-self.low, self.high)
        return peaks

    def problem(self) -> str | None:
        """Why no grid can hold this value."""
        peak = self.peaks.max()
        if _USABLE_PEAKS[0] < peak < _USABLE_PEAKS[1]:
            return None
        return f"reached {peak:.3g} in calibration" if peak else "was all zero in calibration"

    def grid(self, dtype: str | None = None) -> Grid:
        """A grid that clips nothing that was seen, unsigned if nothing negative was."""
        dtype = dtype or ("int8" if self.low.min() < 0 else "uint8")
        widest = self.peaks.max()
        shares = np.maximum(self.peaks / widest, _LEAST_SHARE)
        trust = self.samples / (self.samples + _HALF_TRUSTED_SAMPLES)
        headroom = min(np.median(shares) ** (_HEADROOM_POWER * (trust - 1)), _MOST_HEADROOM)
        ranges = widest * headroom * shares**trust
        return Grid(ranges / np.iinfo(dtype).max, dtype)
