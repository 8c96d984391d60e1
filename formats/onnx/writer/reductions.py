"""Reducing and ranking as ONNX nodes.

ONNX Runtime sums and multiplies integers in floats, skips NaN in a maximum, takes the mean of
nothing for 0, and cannot order uint64. The nodes here give NumPy's answer all the same.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opswitch.formats.onnx.writer.builder import (
    Builder,
    Rewritten,
    Wire,
    element_type,
    is_always_empty,
    writes,
)
from opswitch.formats.onnx.writer.elementwise import applied, wide, wrapping
from opswitch.operators.arrays import reductions
from opswitch.operators.define.axes import reduced_axes
from opswitch.operators.define.checks import with_axis
from opswitch.operators.primitives.ordering import top_positions
from opswitch.operators.primitives.reduction import numpy_reduce
from opswitch.storage import Spec
from opswitch.storage.lengths import lengths_in

_SIGN_BIT = np.int64(np.iinfo(np.int64).min)
# So many halvings reduce any axis of integers that fits in memory.
_MOST_HALVINGS = 36
_REDUCTIONS: dict[Any, str] = {
    **{np.add: "ReduceSum", np.multiply: "ReduceProd", np.mean: "ReduceMean"},
    **dict.fromkeys((np.maximum, np.logical_or), "ReduceMax"),
    **dict.fromkeys((np.minimum, np.logical_and), "ReduceMin"),
}


def ordered(w: Builder, data: Wire) -> Wire:
    """In the same order, in a dtype that engines can rank."""
    if data.dtype != np.uint64:
        return w.cast(data, wide(data.dtype))  # type: ignore[no-any-return]
    return Wire(w("BitwiseXor", w.cast(data, np.int64), _SIGN_BIT), Spec(data.shape, np.int64))


def unordered(w: Builder, keys: Wire, dtype: Any) -> Any:
    """The values that `ordered` made these of."""
    if dtype == np.uint64:
        keys = keys._replace(name=w("BitwiseXor", keys, _SIGN_BIT))
    return w.cast(keys, dtype)


def unless_nan(w: Builder, found: Any, magnitudes: str) -> str:
    """A sum of magnitudes is NaN just where one of its terms is."""
    return w("Where", w("IsNaN", magnitudes), magnitudes, found)


def reduced(
    w: Builder, result: Spec, data: Wire, function: Any, axes: Sequence[int], initial: Any = None
) -> Any:
    if is_always_empty([data.shape[axis] for axis in axes]):
        neutral = np.nan if function is np.mean else function.identity
        return w.expand(w.cast(neutral if initial is None else initial, result.dtype), result.shape)
    if not axes:
        value = w.cast(data, result.dtype)
    elif result.dtype.kind == "f":
        value = w.cast(_of_floats(w, result, data, function, axes), result.dtype)
    elif result.dtype.kind != "b" and function in (np.add, np.multiply):
        value = w.cast(_wrapped(w, result, data, function, axes), result.dtype)
    else:
        value = _extreme(w, result, w.cast(data, result.dtype), function, axes)
    if initial is None:
        return value
    return applied(w, result, function, [value, w.cast(initial, result.dtype)[()]])


def _node(w: Builder, op_type: str, result: Spec, data: Any, axes: Sequence[int]) -> str:
    return w(op_type, data, w.lengths(axes), keepdims=int(result.ndim == data.ndim))


def _of_floats(w: Builder, result: Spec, data: Wire, function: Any, axes: Sequence[int]) -> Wire:
    x = w.cast(w.cast(data, result.dtype), wide(result.dtype))
    count = math.prod(data.shape[axis] for axis in axes)
    if function is np.mean and lengths_in(count):
        name = w("Div", _node(w, "ReduceSum", result, x, axes), w.cast(count, x.dtype))
    else:
        name = _node(w, _REDUCTIONS[function], result, x, axes)
    if function in (np.maximum, np.minimum) and not w.use.is_shift:
        magnitudes = x._replace(name=w("Abs", x))
        name = unless_nan(w, name, _node(w, "ReduceSum", result, magnitudes, axes))
    return Wire(name, Spec(result.shape, x.dtype))


def _extreme(w: Builder, result: Spec, data: Wire, function: Any, axes: Sequence[int]) -> Any:
    """Of integers or bools. That of no elements is the limit of the wider dtype."""
    function = {np.add: np.maximum, np.multiply: np.minimum}.get(function, function)
    keys = ordered(w, data)
    name = _node(w, _REDUCTIONS[function], result, keys, axes)
    if keys.dtype.itemsize > data.dtype.itemsize and lengths_in([data.shape[at] for at in axes]):
        is_bool = data.dtype.kind == "b"
        limits = (0, 1) if is_bool else (np.iinfo(data.dtype).min, np.iinfo(data.dtype).max)
        name = w("Clip", name, *map(keys.dtype.type, limits))
    return unordered(w, Wire(name, Spec(result.shape, keys.dtype)), result.dtype)


def _wrapped(w: Builder, result: Spec, data: Wire, function: Any, axes: Sequence[int]) -> Wire:
    """The sum or product of integers, in all their bits."""
    x = w.cast(w.cast(data, result.dtype), wrapping(result.dtype))
    spec, one = Spec(result.shape, x.dtype), np.ones((), x.dtype)
    if function is np.add and data.dtype.itemsize <= 2 and x.dtype.itemsize == 8:
        return Wire(_node(w, "ReduceSum", result, x, axes), spec)
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    count = math.prod(x.shape[axis] for axis in axes)
    rows = w.reshape(w.transpose(x, order), [result.size, count])
    if function is np.add:
        return Wire(w.reshape(w("MatMul", rows, w.expand(one, [count, 1])), result.shape), spec)
    ones = w.expand(one, [result.size, 1])
    rows = w("Concat", rows, ones, axis=1)
    for _ in range(_MOST_HALVINGS if lengths_in(count) else count.bit_length()):
        padded = w("Concat", rows, ones, axis=1)
        bounds = (0, -1), (1, np.iinfo(np.int64).max)
        halves = (w("Slice", padded, *(w.lengths([n]) for n in (*ends, 1, 2))) for ends in bounds)
        rows = w("Mul", *halves)
    return Wire(w.reshape(rows, result.shape), spec)


@writes(numpy_reduce)
def _reduce(w: Builder, result: Spec, data: Wire, *, function: Any, axes: Any, **attrs: Any) -> Any:
    return reduced(w, result, data, function, axes, attrs["initial"])


@writes(reductions.mean)
def _mean(w: Builder, result: Spec, data: Wire, *, axis: Any, exclude: bool, **_: Any) -> Any:
    return reduced(w, result, data, np.mean, reduced_axes(data.ndim, axis, exclude))


@writes(reductions.norm)
def _norm(w: Builder, result: Spec, data: Wire, *, ord: int, axis: Any, **attrs: Any) -> Any:
    axes, keep = reduced_axes(data.ndim, axis, attrs["exclude"]), attrs["keepdims"]
    values = [w.cast(data, wide(result.dtype))]
    return Rewritten(lambda x: np.linalg.vector_norm(x, axis=axes, keepdims=keep, ord=ord), values)


@writes(reductions.argmax)
def extreme_position(
    w: Builder, result: Spec, data: Wire, *, axis: Any, keepdims: bool, op_type: str = "ArgMax"
) -> str:
    """The first NaN comes before any number."""
    keys = ordered(w, data)
    values = w.reshape(keys, [-1]) if axis is None or not data.ndim else keys
    along = {"axis": (axis or 0) % (data.ndim or 1), "keepdims": int(keepdims)}
    name = w(op_type, values, **along)
    if data.dtype.kind == "f":
        flags = w("Cast", w("IsNaN", values), to=element_type(np.uint8))
        most = w("ReduceMax", flags, w.lengths([along["axis"]]), keepdims=along["keepdims"])
        name = w("Where", w("Cast", most, to=element_type(bool)), w("ArgMax", flags, **along), name)
    return name if values is keys else w.reshape(name, result.shape)


@writes(top_positions)
def _top(w: Builder, result: Spec, data: Wire, *, k: int, axis: int, largest: bool) -> str:
    keys, options = ordered(w, data), {"axis": axis, "largest": int(largest)}
    if not lengths_in(k):
        return w.nodes_for("TopK", 2, [keys, w.lengths([k])], **options)[1]
    # TopK must take at least one, so an element is added that ranks last.
    is_float = keys.dtype.kind == "f"
    low, high = (
        (-np.inf, np.nan) if is_float else (np.iinfo(keys.dtype).min, np.iinfo(keys.dtype).max)
    )
    last = w.expand(keys.dtype.type(low if largest else high), with_axis(data.shape, axis, 1))
    longer = w("Concat", keys, last, axis=axis)
    order = w.nodes_for("TopK", 2, [longer, w.lengths([k + 1])], **options)[1]
    return w("Slice", order, *(w.lengths([n]) for n in (0, -1, axis)))
