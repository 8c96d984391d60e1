"""The primitives that apply an element-wise NumPy function, or make a new array."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from opswitch.dispatch.hooks import Traced
from opswitch.operators.define.registration import primitive
from opswitch.registry.facts import largest_input
from opswitch.registry.hints import Runtime
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidType, InvalidValue
from opswitch.storage import DENSE, Shape, Spec, Tensor
from opswitch.storage.spec import broadcast_shapes
from opswitch.storage.tensors import stype

Function = Callable[..., Any]
# Python's and NumPy's numbers among a function's operands, each after its position.
Numbers = Sequence[tuple[int, Any]]
MemoryOrder = Literal["K", "A", "C", "F"]

NUMBER = int | float | complex | np.generic


def dtype_or_weak(operand: Any) -> Any:
    """As `ufunc.resolve_dtypes` takes it: the type of a Python number, and else the dtype."""
    kind = type(operand)
    return kind if kind in (int, float, complex) else np.dtype(getattr(operand, "dtype", bool))


def operands_of(arrays: Sequence[Any], numbers: Numbers) -> list[Any]:
    operands = list(arrays)
    for position, number in numbers:
        operands.insert(position, number)
    return operands


@primitive(
    Sample((3, 4), (4,), function=np.arctan2),
    Sample((3, 4), function=np.subtract, numbers=[(0, 1.5)]),
    name="_elementwise",
)
def numpy_elementwise(*arrays: Tensor, function: Function, numbers: Numbers = ()) -> Tensor:
    """`function`, a ufunc or the like, of the arrays, with `numbers` at their positions."""
    return function(*operands_of(arrays, numbers))


@numpy_elementwise.infer_shape
def _elementwise_shape(*arrays: Spec, function: Function, numbers: Numbers) -> Spec:
    shape = broadcast_shapes(*(each.shape for each in arrays))
    try:
        with np.errstate(all="ignore"):
            result = function(*operands_of([np.empty(0, each.dtype) for each in arrays], numbers))
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidType(f"{function.__name__}: {error}") from None
    return Spec(shape, result.dtype)


def apply(function: Function, *operands: Any, out: Tensor = None) -> Tensor:
    """Call an element-wise function, through the primitive if an operand is traced."""
    if out is None and not any(isinstance(each, Traced) for each in operands):
        return function(*operands)
    numbers = tuple((at, each) for at, each in enumerate(operands) if isinstance(each, NUMBER))
    arrays = [each for each in operands if not isinstance(each, NUMBER)]
    return numpy_elementwise(*arrays, function=function, numbers=numbers, out=out)


@primitive(Sample(value=1.5, dtype="float32"), name="_number")
def numpy_number(*, value: Runtime[Any], dtype: np.dtype[Any]) -> Tensor:
    """A number that changes from call to call, as an array without axes."""
    return np.asarray(value, dtype)


numpy_number.infer_shape(lambda dtype: Spec((), dtype))


@primitive(Sample(length=5), name="_arange")
def numpy_arange(*, length: int) -> Tensor:
    """The positions along a free length."""
    return np.arange(length, dtype=np.int64)


numpy_arange.infer_shape(lambda length: Spec((length,), np.int64))


@primitive(Sample((3, 4)), Sample((3, 4), dtype="float64", order="F"), name="_astype")
def numpy_astype(
    data: Tensor, *, dtype: np.dtype[Any] | None = None, order: MemoryOrder = "K"
) -> Tensor:
    """A copy of `data`, in `dtype` and with its axes in `order`."""
    return data.astype(data.dtype if dtype is None else dtype, order)


numpy_astype.infer_shape(
    lambda data, dtype, order: Spec(data.shape, data.dtype if dtype is None else dtype)
)
numpy_astype.gradient(lambda dy, y, data, **_: (dy,))
numpy_astype.infer_bound(largest_input)


@primitive(Sample((3, 4), (4,), shape=(2, 4), dtype="float64"), name="_full_like")
def numpy_full_like(
    like: Tensor,
    value: Tensor | None = None,
    *,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    order: MemoryOrder = "K",
) -> Tensor:
    """A new array that is laid out as `like` is, and holds `value` or else zeros."""
    if value is not None:
        return np.full_like(like, value, dtype, order, shape=shape)
    # The system's zeroed pages cost nothing until they are used.
    is_row_major = order == "C" or (order == "K" and like.flags.c_contiguous)
    return (
        np.zeros(shape, dtype) if is_row_major else np.zeros_like(like, dtype, order, shape=shape)
    )


@numpy_full_like.infer_shape
def _full_shape(like: Spec, value: Spec | None, *, shape: Shape, dtype: Any, order: str) -> Spec:
    result = Spec(shape, dtype)
    if value and broadcast_shapes(value.shape, shape) != shape:
        raise InvalidValue(f"'value' must broadcast to the shape {shape}, got {value.shape}")
    return result


numpy_full_like.gradient(lambda dy, y, like, value, **_: (None, dy))


def densified(array: Tensor) -> Tensor:
    """For a rule that takes no sparse array. The copy is a fallback, which a setting can refuse."""
    return array if array is None or stype(array) is DENSE else numpy_astype(array)
