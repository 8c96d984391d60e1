"""Accumulating and reducing with any ufunc, in element-wise steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opswitch.operators.define.decompositions import decomposes
from opswitch.operators.numpy.operands import along, as_array, in_rows
from opswitch.storage import Tensor

# A longer scan is regrouped, so that it takes few steps.
_LONGEST_PLAIN_SCAN = 32
_ASSOCIATIVE = (
    *(np.add, np.multiply, np.maximum, np.minimum, np.fmax, np.fmin, np.hypot),
    *(np.logaddexp, np.logaddexp2, np.logical_and, np.logical_or, np.logical_xor),
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor),
)


@decomposes("ufunc.accumulate")
def _accumulate(ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None) -> Any:
    """A long product of float64 may overflow in a part where it does not from its start."""
    dtype = ufunc.accumulate(np.ones(1, array.dtype), dtype=dtype).dtype
    array, length = array.astype(dtype), array.shape[axis]
    if ufunc is np.add:
        return np.cumsum(array, axis, dtype)
    if int(length) <= _LONGEST_PLAIN_SCAN and (ufunc is np.multiply or ufunc not in _ASSOCIATIVE):
        found = [along(array, axis, slice(1))]
        for at in range(1, length):
            found.append(ufunc(found[-1], along(array, axis, slice(at, at + 1))))
        return np.concatenate(found, axis)
    if ufunc not in _ASSOCIATIVE:
        raise TypeError(f"{ufunc.__name__} would take a step for each element")
    if ufunc in (np.logaddexp, np.logaddexp2):
        parts = _doubled(partial(_with_logarithms, ufunc), [array, np.zeros_like(array)], axis)
        return parts[0] + parts[1]
    array = array.astype(np.float64) if ufunc is np.multiply and dtype.kind == "f" else array
    return _doubled(lambda a, b: [ufunc(*a, *b)], [array], axis)[0].astype(dtype)


def _with_logarithms(ufunc: np.ufunc, a: list[Tensor], b: list[Tensor]) -> list[Tensor]:
    """The largest term, and apart from it what the others add, which its rounding would swamp."""
    largest = np.maximum(a[0], b[0])
    return [largest, ufunc(*(lead(top, largest) + rest for top, rest in (a, b)))]


def lead(a: Any, b: Any) -> Any:
    """`a - b`, which is zero for equal infinities too."""
    return np.where((a == b) & np.isinf(a), 0, a - b)


def _doubled(join: Callable[..., list[Tensor]], parts: list[Tensor], axis: int) -> list[Tensor]:
    """A scan in doubling steps, as holds for an associative function."""
    step = 1
    while step < parts[0].shape[axis]:
        first, earlier, later = (
            [along(each, axis, span) for each in parts]
            for span in (slice(step), slice(-step), slice(step, None))
        )
        pairs = zip(first, join(earlier, later), strict=True)
        parts, step = [np.concatenate(pair, axis) for pair in pairs], 2 * step
    return parts


@decomposes("ufunc.reduce")
def _reduce(
    ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, *, keepdims: bool = False,
    initial: Any = None, where: Any = True,
) -> Any:  # fmt: skip
    array = as_array(array)
    dtype = ufunc.reduce(np.ones(1, array.dtype), dtype=dtype).dtype
    array = array.astype(dtype)
    neutral = None if ufunc.identity is None else ufunc.reduce(np.empty(0, dtype), dtype=dtype)
    initial = neutral if initial is None else as_array(initial).astype(dtype)
    if where is not True:
        if neutral is None and ufunc not in _ASSOCIATIVE:
            raise TypeError(f"no value leaves a result of {ufunc.__name__} as it is")
        array = np.where(where, array, initial if neutral is None else neutral)
    rows = in_rows(array, axis if array.ndim else None, keepdims)
    if initial is not None:
        rows = np.concatenate([np.full_like(rows, initial, shape=(*rows.shape[:-1], 1)), rows], -1)
    return _accumulate(ufunc, rows, -1, dtype)[..., -1]


def _reduction(ufunc: np.ufunc, a: Any, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
    return _reduce(ufunc, a, axis, *args, **kwargs)


decomposes(np.sum)(partial(_reduction, np.add))
decomposes(np.prod)(partial(_reduction, np.multiply))
decomposes(np.max, np.amax)(partial(_reduction, np.maximum))
decomposes(np.min, np.amin)(partial(_reduction, np.minimum))
