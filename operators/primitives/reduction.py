"""The primitive that reduces with a ufunc."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opswitch.dispatch.operator import definition_of
from opswitch.operators.define import checks
from opswitch.operators.define.axes import (
    Axes,
    reduced_axes,
    reduced_count,
    reduced_shape,
    with_reduced_axes,
)
from opswitch.operators.define.registration import primitive
from opswitch.operators.primitives.elementwise import numpy_full_like
from opswitch.registry.facts import Reads, reading
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidOption
from opswitch.storage import Shape, Spec, Tensor


@primitive(
    Sample((3, 4), function=np.maximum, axes=(1,)),
    Sample((2, 3, 2), function=np.multiply, axes=(0, 1), keepdims=True, initial=2),
    name="_reduce",
)
def numpy_reduce(
    data: Tensor,
    *,
    function: Callable[..., Any],
    axes: Sequence[int],
    keepdims: bool = False,
    dtype: np.dtype[Any] | None = None,
    initial: Any = None,
) -> Tensor:
    """`function.reduce` over `axes`."""
    start = () if initial is None else (initial,)
    return function.reduce(data, axes, dtype, None, keepdims, *start)  # type: ignore[attr-defined]


@numpy_reduce.infer_shape
def _reduce_shape(data: Spec, *, axes: Sequence[int], keepdims: bool, **attrs: Any) -> Spec:
    axes = reduced_axes(data.ndim, axes, False)
    small = np.ones([int(bool(length)) for length in data.shape], data.dtype)
    try:
        with np.errstate(all="ignore"):
            dtype = definition_of(numpy_reduce).body(small, axes=axes, **attrs).dtype
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidOption(str(error)) from None
    return Spec(reduced_shape(data.shape, axes, keepdims), dtype)


def repeated_along(dy: Tensor, shape: Shape, axes: Axes) -> Tensor:
    """The gradient of a sum over `axes` of an array of `shape`."""
    kept = with_reduced_axes(dy, shape, axes)
    return numpy_full_like(kept, kept, shape=shape, dtype=dy.dtype, order="C")


@numpy_reduce.gradient
@reading(lambda attrs: Reads(*[attrs["function"] is not np.add] * 2))
def _gradient(
    dy: Tensor, y: Tensor, data: Tensor, *, function: Any, axes: Axes, initial: Any, **_: Any
) -> tuple[Tensor]:
    if function is np.add or not data.size:
        return (repeated_along(dy, data.shape, axes),)
    dy, y = (with_reduced_axes(each, data.shape, axes) for each in (dy, y))
    if function is np.multiply:
        others = _products_of_the_others(checks.widened(data), axes)
        return (dy * others * (1 if initial is None else initial),)
    # Equal elements share the gradient.
    hits = data.astype(y.dtype, copy=False) == y
    counts = np.maximum(hits.sum(axes, keepdims=True), 1).astype(dy.dtype)
    return (np.where(hits, dy / counts, 0),)


def _products_of_the_others(data: Tensor, axes: Axes) -> Tensor:
    """Dividing the whole product by each element would fail at zeros, and where it underflows."""
    last = range(-len(axes), 0)
    moved = np.moveaxis(data, axes, last)
    rows = moved.reshape(-1, reduced_count(data.shape, axes))
    ones = np.ones_like(rows[:, :1])
    before = np.cumprod(np.hstack([ones, rows[:, :-1]]), 1)
    after = np.cumprod(np.hstack([ones, rows[:, :0:-1]]), 1)[:, ::-1]
    return np.moveaxis((before * after).reshape(moved.shape), last, axes)
