"""The primitive that reduces with a ufunc."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opswitch.dispatch.operator import definition_of
from opswitch.operators.composite import primitive
from opswitch.operators.reductions import reduced_axes, reduced_shape
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidOption
from opswitch.storage import Spec, Tensor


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
