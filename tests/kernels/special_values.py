"""The values on which native libraries are most likely to differ from NumPy."""

import numpy as np


def special_values(dtype):
    limits = np.finfo(dtype)
    tiny = [limits.smallest_subnormal, limits.smallest_normal / 8, limits.smallest_normal * 8]
    sizes = [
        0,
        *tiny,
        1e-10,
        0.5,
        1,
        2,
        88.5,
        95,
        103,
        200,
        720,
        800,
        1e6,
        1e18,
        limits.max,
        np.inf,
    ]
    values = np.array([np.nan, *sizes], dtype)
    return np.concatenate([values, -values])


def assert_same_specials(actual, expected, absolute=0.0):
    """NaN and infinities in the same places, and all else to 1e-5, subnormals included."""
    assert actual.dtype == expected.dtype
    slack = max(absolute, 2 * float(np.finfo(expected.dtype).smallest_subnormal))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=slack)
