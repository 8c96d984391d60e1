"""The primitives that go along one axis in order: scans, positions of extremes, and segments."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opswitch.operators.define import checks
from opswitch.operators.define.axes import reduced_shape
from opswitch.operators.define.registration import primitive
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidType, InvalidValue
from opswitch.storage import Spec, Tensor

Function = Callable[..., Any]


def _dtype_of(function: Any, data: Spec, dtype: Any = None) -> Any:
    try:
        return function.accumulate(np.ones(1, data.dtype), dtype=dtype).dtype
    except (TypeError, ValueError) as error:
        raise InvalidType(str(error)) from None


@primitive(
    Sample((3, 4), function=np.add, axis=1),
    Sample((4, 3), function=np.maximum, axis=0),
    Sample((5,), function=np.multiply, axis=0),
    name="_accumulate",
)
def numpy_accumulate(
    data: Tensor, *, function: Function, axis: int, dtype: np.dtype[Any] | None = None
) -> Tensor:
    """`function.accumulate` along `axis`."""
    return function.accumulate(data, axis, dtype)  # type: ignore[attr-defined]


@numpy_accumulate.infer_shape
def _accumulate_shape(data: Spec, *, function: Function, axis: int, dtype: Any) -> Spec:
    checks.axis("axis", axis, data.ndim)
    return Spec(data.shape, _dtype_of(function, data, dtype))


@primitive(
    Sample((3, 4), function=np.argmax, axis=1),
    Sample((3, 4), function=np.argmin, axis=0, keepdims=True),
    name="_position",
)
def numpy_position(
    data: Tensor, *, function: Function, axis: int, keepdims: bool = False
) -> Tensor:
    """`function`, which is `np.argmax` or `np.argmin`, along `axis`."""
    return function(data, axis, keepdims=keepdims)


@numpy_position.infer_shape
def _position_shape(data: Spec, *, function: Function, axis: int, keepdims: bool) -> Spec:
    axis = checks.axis("axis", axis, data.ndim)
    if data.shape[axis] == 0:
        raise InvalidValue(f"attempt to get {function.__name__} of an empty sequence")
    return Spec(reduced_shape(data.shape, (axis,), keepdims), np.intp)


@primitive(
    Sample((6, 3), np.array([1, 3, 3, 4]), function=np.add, axis=0),
    Sample((2, 6), np.array([0, 4, 1]), function=np.maximum, axis=1),
    name="_reduceat",
)
def numpy_reduceat(data: Tensor, starts: Tensor, *, function: Function, axis: int) -> Tensor:
    """`function.reduceat` along `axis`."""
    return function.reduceat(data, starts, axis)  # type: ignore[attr-defined]


@numpy_reduceat.infer_shape
def _reduceat_shape(data: Spec, starts: Spec, *, function: Function, axis: int) -> Spec:
    checks.rank("starts", starts, 1, 1)
    if starts.dtype.kind != "i":
        raise InvalidType(f"'starts' must hold signed integers, got {starts.dtype}")
    shape = checks.with_axis(data.shape, checks.axis("axis", axis, data.ndim), starts.shape[0])
    return Spec(shape, _dtype_of(function, data))
