"""Winograd's F(m, 3): a 3x3 convolution with fewer multiplications, and more weights.

A *patch* of m by m results reads m + 2 pixels each way. Along each axis, those and the weights are
taken to as many *points*, where one product each is enough.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from opswitch.operators.nn.fully_connected import linear_bound
from opswitch.registry.facts import Bound
from opswitch.storage import Array

# By the side of a patch: where the polynomials are evaluated, besides infinity. These lose less
# than the usual 1 and 2, and their powers are exact in float32.
POINTS = {2: (0, 1, -1), 4: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}
# Short of float32's largest by more than the transforms can magnify a value.
_SAFE = 1e34


class Transforms(NamedTuple):
    """Along one axis, a patch is `results @ ((data @ pixels) * (weights @ taps))`."""

    data: Array
    weights: Array
    results: Array


@cache
def transforms(side: int) -> Transforms:
    points = np.array(POINTS[side], float)

    def evaluation(degree: int) -> Array:
        return np.vstack([np.vander(points, degree, increasing=True), np.eye(degree)[-1]])

    # Lagrange's polynomials, whose divisors go to the weights, where they cost nothing.
    others = [np.delete(points, at) for at in range(len(points))]
    data = [*([*np.poly(roots)[::-1], 0] for roots in others), np.poly(points)[::-1]]
    divisors = [*(np.prod(x - roots) for x, roots in zip(points, others, strict=True)), 1]
    return Transforms(np.array(data), evaluation(3) / np.c_[divisors], evaluation(side).T)


def at_points(side: int, weight: Array) -> Array:
    """From (filters, channels, 3, 3) to (1, filters, points, channels).

    Integers are multiplied by 4, which keeps them whole in F(2, 3). They go in pairs, as int32.
    """
    matrix, (filters, channels) = transforms(side).weights, weight.shape[:2]
    is_float = weight.dtype.kind == "f"
    result = np.empty((len(matrix), len(matrix), filters, channels), "f4" if is_float else "i2")
    matrix = matrix if is_float else 2 * matrix
    # A few filters at a time, so that no temporary array is as large as the weights.
    for first in range(0, filters, count := max((1 << 13) // channels, 1)):
        taps = np.ascontiguousarray(weight[first : first + count].transpose(2, 3, 0, 1), np.float64)
        # Not with BLAS, whose threads would spin on and spoil the times that tuning takes next.
        for row, factors in zip(result[:, :, first : first + count], matrix, strict=True):
            row[...] = np.einsum("pt,t...->p...", matrix, np.einsum("t,t...", factors, taps))
    stored = result if is_float else result.view(np.int32)
    return stored.reshape(1, len(matrix) ** 2, filters, -1).swapaxes(1, 2)


def stays_finite(data: Bound, weight: Bound, *_: Any) -> bool:
    return max(data, weight, linear_bound(data, weight)) < _SAFE
