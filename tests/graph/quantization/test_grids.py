import numpy as np
import pytest

from opswitch.graph.quantization.grids import Seen


def seen(peaks, samples, low=0.0):
    high = np.array(peaks, float)
    return Seen(np.full_like(high, low), high, high / 2, samples)


@pytest.mark.parametrize("samples", [1, 1000, 10**9])
@pytest.mark.parametrize(("low", "dtype"), [(0, "uint8"), (-0.1, "int8")])
def test_a_grid_clips_nothing_that_was_seen(samples, low, dtype):
    values = seen([0, 0.5, 3, 100], samples, low)
    grid = values.grid()
    assert grid.dtype == dtype
    assert (grid.steps * np.iinfo(dtype).max >= values.peaks).all()
    assert grid.steps.min() > 0


def test_channels_get_their_own_range_only_once_enough_was_seen():
    np.testing.assert_allclose(seen([1, 8, 8], 4).grid().steps * 255, [8, 8, 8], rtol=0.01)
    np.testing.assert_allclose(seen([1, 8, 8], 10**8).grid().steps * 255, [1, 8, 8], rtol=0.01)


def test_a_few_channels_far_above_the_rest_bring_headroom():
    np.testing.assert_allclose(seen([1, 1, 50], 4).grid().steps * 255, 100, rtol=0.01)


def test_batches_merge_by_their_sizes():
    both = seen([2, 4], 1).merged(seen([6, 0], 3, low=-1))
    np.testing.assert_array_equal(both[:3], [[-1, -1], [6, 4], [2.5, 0.5]])
    assert seen([2, 4], 1).merged(seen([1, 1, 9], 1)).high.tolist() == [9]
