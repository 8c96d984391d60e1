"""Scans, the positions of extremes, and reductions of segments."""

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opswitch.graph.tracing.lowering.ragged import in_region
from opswitch.graph.tracing.lowering.table import as_array, lowers, scalar_if_0d
from opswitch.graph.tracing.scalars import concrete
from opswitch.operators.define.checks import with_axis
from opswitch.operators.primitives.scans import numpy_accumulate, numpy_position, numpy_reduceat
from opswitch.storage import Tensor
from opswitch.storage.lengths import is_ragged


def _axis_of(array: Tensor, axis: Any) -> int | None:
    """None for a call that NumPy is to answer or refuse."""
    is_plain = type(axis := concrete(axis)) is int or isinstance(axis, np.integer)
    if not (is_plain and array.ndim) or any(map(is_ragged, array.shape)):
        return None
    return normalize_axis_index(int(axis), array.ndim)


def _flat_or_along(a: Any, axis: Any) -> tuple[Tensor, Any]:
    array = as_array(a)
    if (axis is None and array.ndim != 1) or not array.ndim:
        array = array if any(map(is_ragged, array.shape)) else array.reshape(array.size)
    return array, 0 if axis is None else axis


@lowers("ufunc.accumulate")
def _accumulate(ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None) -> Any:
    if (axis := _axis_of(array := as_array(array), axis)) is None:
        return NotImplemented
    return numpy_accumulate(array, function=ufunc, axis=axis, dtype=dtype)


def _running(ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None) -> Any:
    return _accumulate(ufunc, *_flat_or_along(a, axis), dtype)


def _cumulative(
    ufunc: np.ufunc, x: Any, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    found = (
        _running(ufunc, x, axis, dtype) if axis is not None or np.ndim(x) < 2 else NotImplemented
    )
    if found is NotImplemented or not include_initial:
        return found
    first = np.full_like(found, ufunc.identity, shape=with_axis(found.shape, axis or 0, 1))
    return np.concatenate([first, found], axis or 0)


def _position(function: Any, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """A region takes it apart."""
    if in_region():
        return NotImplemented
    array, along = _flat_or_along(a, axis)
    if (along := _axis_of(array, along)) is None:
        return NotImplemented
    found = numpy_position(array, function=function, axis=along, keepdims=bool(keepdims))
    is_flattened = keepdims and array.ndim != (ndim := as_array(a).ndim)
    return scalar_if_0d(found.reshape((1,) * ndim) if is_flattened else found)


@lowers("ufunc.reduceat")
def _reduceat(ufunc: np.ufunc, array: Any, indices: Any, axis: Any = 0) -> Any:
    axis, starts = _axis_of(array := as_array(array), axis), as_array(indices)
    if axis is None or starts.dtype.kind != "i" or starts.ndim != 1 or is_ragged(starts.size):
        return NotImplemented
    return numpy_reduceat(array, starts, function=ufunc, axis=axis)


for _name, _ufunc in {"sum": np.add, "prod": np.multiply}.items():
    lowers(getattr(np, f"cum{_name}"))(partial(_running, _ufunc))
    # These are newer than NumPy 2.0.
    if hasattr(np, f"cumulative_{_name}"):
        lowers(getattr(np, f"cumulative_{_name}"))(partial(_cumulative, _ufunc))
for _function in (np.argmax, np.argmin):
    lowers(_function)(partial(_position, _function))
