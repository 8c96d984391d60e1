"""One quick pass that tells whether an array holds NaN, infinities or huge values."""

import math

import numpy as np

from opswitch.storage.constants import derived
from opswitch.storage.layout import Array, flat_view

# Two vectors with norms below this have a dot product that float32 can hold.
MODERATE = 1e19


def _norm(array: Array) -> float:
    flat = flat_view(array)
    if flat is None or flat.dtype.char not in "fd":
        flat = array.astype(np.result_type(array, np.float32), order="K").ravel("K")
    # vdot runs at memory speed, allocates nothing and never warns of overflow.
    return math.sqrt(np.vdot(flat, flat))


def magnitude(array: Array) -> float:
    """The Euclidean norm, which bounds every element. NaN or infinite if any element is."""
    return derived(array, "magnitude", _norm)


def is_moderate(array: Array) -> bool:
    return magnitude(array) < MODERATE


def without_subnormals(weights: Array) -> Array:
    """Subnormal weights as zeros: multiplying by one takes some CPUs a hundred times as long."""
    if weights.dtype.kind != "f":
        return weights
    is_tiny = np.abs(weights) < np.finfo(weights.dtype).smallest_normal
    is_clean = not is_tiny.any() or not weights[is_tiny].any()
    return weights if is_clean else np.where(is_tiny, weights.dtype.type(0), weights)
