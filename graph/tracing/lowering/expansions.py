"""The functions that a region takes apart, as one step on NumPy would keep it from being native."""

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opswitch.graph.tracing.lowering.table import as_array
from opswitch.operators.define.decompositions import decomposition_of
from opswitch.operators.primitives.elementwise import numpy_arange

_DECOMPOSED = """allclose around average count_nonzero cross fliplr flipud isclose kron nan_to_num
nanmax nanmin pad polyval round sinc take trace trapezoid tril triu"""


def _first_extreme(extreme: np.ufunc, a: Any, axis: int | None = None) -> Any:
    """`argmax` or `argmin`. A NaN beats all numbers."""
    a = as_array(a)
    if a.dtype.kind == "c" or not a.ndim:
        return NotImplemented
    a = a.ravel() if axis is None and a.ndim > 1 else a
    axis = normalize_axis_index(axis or 0, a.ndim)
    is_best = (a == extreme.reduce(a, axis, keepdims=True)) | (a != a)
    places = numpy_arange(length=a.shape[axis])[(..., *[None] * (a.ndim - 1 - axis))]
    return np.where(is_best, places, np.iinfo(np.intp).max).min(axis)


def _roll(a: Any, shift: Any, axis: Any) -> Any:
    if not all(type(each) is tuple and len(each) == len(axis) for each in (axis, shift)):
        return NotImplemented
    for count, along in zip(shift, axis, strict=True):
        a = np.roll(a, int(count), along)
    return a


_EXPANSIONS: dict[Any, Any] = {
    **{getattr(np, name): None for name in _DECOMPOSED.split()},
    np.argmax: partial(_first_extreme, np.maximum),
    np.argmin: partial(_first_extreme, np.minimum),
    np.roll: _roll,
}


def expanded(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function not in _EXPANSIONS:
        return NotImplemented
    try:
        expansion: Any = _EXPANSIONS[function] or decomposition_of(function)
        return expansion(*args, **kwargs)
    except TypeError:
        return NotImplemented
