import numpy as np
import pytest

from opswitch.graph.quantization.scales import Observed
from opswitch.operators.fused.int8 import int8_statistics
from tests.support import assert_close, normal


def seen(peaks, samples, low=0.0, firing=0.5):
    high = np.array(peaks, float)
    return Observed(np.full_like(high, low), high, high * firing, high * firing, samples)


def ranges(values):
    return values.scale().steps * 255


@pytest.mark.parametrize("samples", [1, 1000, 10**9])
@pytest.mark.parametrize(("low", "dtype"), [(0, "uint8"), (-0.1, "int8")])
def test_a_grid_clips_nothing_that_was_seen(samples, low, dtype):
    values = seen([0, 0.5, 3, 100], samples, low)
    grid = values.scale()
    assert grid.dtype == dtype
    assert (grid.steps * np.iinfo(dtype).max >= values.peaks).all()
    assert grid.steps.min() > 0


def test_channels_get_their_own_range_only_once_enough_was_seen():
    np.testing.assert_allclose(ranges(seen([1, 8, 8], 4)), [8, 8, 8], rtol=0.01)
    np.testing.assert_allclose(ranges(seen([1, 8, 8], 10**10)), [1, 8, 8], rtol=0.01)


def test_a_channel_that_seldom_fired_gets_a_wider_margin():
    busy, quiet = ranges(seen([1, 1, 8], 10**4, firing=np.array([0.5, 0.001, 0.5])))[:2]
    assert 1 < busy < 0.6 * quiet


def test_a_few_channels_far_above_the_rest_bring_headroom():
    assert (ranges(seen([1, 1, 50], 4)) > 70).all()


def test_merged_batches_give_the_statistics_of_their_union():
    def of(rows):
        report = int8_statistics(rows)
        return Observed(*report[:4], len(rows), report[4:])

    first, second = normal(5, 3), 2 * normal(15, 3, seed=1) + 4
    rows = np.concatenate([first, second]).astype(float)
    expected = rows.min(0), rows.max(0), rows.mean(0), np.abs(rows).mean(0), 20
    merged = of(first).merged(of(second))
    for mine, exact in zip(merged[:6], (*expected, np.cov(rows.T, bias=True)), strict=True):
        np.testing.assert_allclose(mine, exact, rtol=1e-9)


def test_batches_with_other_channel_counts_merge_as_one_channel():
    assert_close(seen([2, 4], 1).merged(seen([1, 1, 9], 1)).high, np.array([9.0]))
