"""Counting, binning and reducing segments, as scatters."""

import builtins
from typing import Any

import numpy as np

from opswitch.dispatch.hooks import Traced
from opswitch.operators.define.decompositions import decomposes
from opswitch.operators.numpy.operands import as_array
from opswitch.operators.primitives.indexing import ARRAY, numpy_gather
from opswitch.storage import Tensor


def _totals(length: int, places: Tensor, weights: Tensor | None) -> Tensor:
    like, dtype = (places, np.intp) if weights is None else (weights, np.float64)
    like = like if isinstance(like, Traced) else places
    totals = np.zeros_like(like, dtype, shape=length)
    np.add.at(totals, places, 1 if weights is None else weights)
    return totals


@decomposes(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Tensor:
    """It holds if the result has `minlength` bins, and otherwise raises `IndexError`."""
    x, weights = as_array(x), weights if weights is None else as_array(weights)
    if x.dtype.kind not in "iu" or not minlength:
        raise TypeError("the count of bins depends on values")
    return _totals(minlength, np.where(x < 0, minlength, x.astype(np.intp, copy=False)), weights)


@decomposes(np.histogram)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Tensor, Tensor]:
    """For bins of equal width."""
    a, weights = as_array(a), weights if weights is None else as_array(weights)
    is_weighed = weights is None or weights.dtype.kind == "f"
    if not (isinstance(bins, int | np.integer) and a.dtype.kind in "iuf" and is_weighed and a.size):
        raise TypeError("it takes a count of bins, real values and float weights")
    if range is None:
        edges = np.histogram_bin_edges(np.stack([a.min(), a.max()]), bins)
        low, high = edges[0], edges[-1]
    elif builtins.any(isinstance(each, Traced) for each in (range, *range)):
        raise TypeError("it takes a range of numbers")
    else:
        edges = np.histogram_bin_edges(np.empty(0, a.dtype), bins, range)
        low, high = range if range[0] < range[1] else (range[0] - 0.5, range[1] + 0.5)
    is_inside, values = (a >= low) & (a <= high), a.astype(edges.dtype, copy=False)
    guess = (values - edges[0]) / (edges[-1] - edges[0]) * int(bins)
    guess = np.where(is_inside, np.minimum(guess, int(bins) - 1), 0).astype(np.intp)
    # Rounding may have put a value next to its bin, so the edges decide. The last bin has no end.
    ends = np.concatenate([edges[1:-1], np.full(1, np.inf, edges.dtype)])
    lower, upper = (numpy_gather(each, guess, key=(ARRAY,)) for each in (edges, ends))
    places = guess - (values < lower) + (values >= upper)
    counts = _totals(bins + 1, np.where(is_inside, places, bins), weights)[:-1]
    counts = counts.astype(np.intp if weights is None else weights.dtype)
    return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges


def in_segments(ufunc: Any, axis: int, data: Tensor, starts: Any) -> Tensor:
    """`ufunc.reduceat` with known `starts`. Its segments may overlap, and none is empty."""
    data, starts = np.moveaxis(data, axis, 0), np.asarray(starts)
    lengths = np.maximum(np.diff(starts, append=len(data)), 1)
    segments = np.arange(len(starts)).repeat(lengths)
    places = np.arange(len(segments)) + (starts + lengths - lengths.cumsum())[segments]
    first = {np.maximum: -np.inf, np.minimum: np.inf}.get(ufunc, ufunc.identity)
    if first is None:
        raise TypeError(f"no value leaves a result of {ufunc.__name__} as it is")
    result = np.full_like(data, first, shape=(len(starts), *data.shape[1:]))
    ufunc.at(result, segments, data[places])
    return np.moveaxis(result, 0, axis)
