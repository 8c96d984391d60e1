"""Making, reshaping, indexing and reducing arrays as ONNX nodes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opswitch.formats.onnx.writing.builder import Builder, NoForm, Rewritten, Wire, writes
from opswitch.formats.onnx.writing.elementwise import applied, wide
from opswitch.operators import casting, reductions, reshaping, slicing
from opswitch.operators.checks import with_axis
from opswitch.operators.concat import concat
from opswitch.operators.dropout import dropout
from opswitch.operators.embedding import backward_embedding, checked_ids, embedding
from opswitch.operators.indexing import backward_take, take
from opswitch.operators.ordering import top_positions
from opswitch.operators.primitives import elementwise, indexing
from opswitch.operators.primitives.joining import numpy_concatenate
from opswitch.operators.primitives.reduction import numpy_reduce
from opswitch.operators.randomness import random
from opswitch.operators.reduction_gradients import backward_sum
from opswitch.storage import Shape, Spec
from opswitch.storage.spec import broadcast_shapes

_FIRST, _LAST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
_REDUCTIONS: dict[Any, str] = {
    **{np.add: "ReduceSum", np.multiply: "ReduceProd", np.mean: "ReduceMean"},
    **dict.fromkeys((np.maximum, np.logical_or), "ReduceMax"),
    **dict.fromkeys((np.minimum, np.logical_and), "ReduceMin"),
}


@writes(elementwise.numpy_astype, casting.cast, casting.backward_cast, casting.cast_storage)
@writes(dropout, checked_ids)
def _cast(w: Builder, result: Spec, data: Wire, **_: Any) -> Any:
    return w.cast(data, result.dtype)


@writes(elementwise.numpy_number)
def _number(w: Builder, result: Spec, *, value: Any, dtype: Any) -> Any:
    return w.cast(value, dtype)


@writes(elementwise.numpy_arange)
def positions(w: Builder, result: Spec, **_: Any) -> str:
    """0, 1, 2 and so on, in the shape of `result`."""
    flat = w("Range", np.int64(0), w.cast(result.size, np.int64), np.int64(1))
    return flat if result.ndim == 1 else w.reshape(flat, result.shape)


@writes(elementwise.numpy_full_like)
def _full(w: Builder, result: Spec, like: Wire, value: Wire | None, **_: Any) -> str:
    return w.expand(w.cast(0 if value is None else value, result.dtype), result.shape)


@writes(random)
def _random(w: Builder, result: Spec, *, distribution: str, **_: Any) -> str:
    return w(f"Random{distribution.title()}Like", w.expand(result.dtype.type(0), result.shape))


@writes(indexing.numpy_reshape, reshaping.reshape, reshaping.backward_reshape)
def _reshape(w: Builder, result: Spec, data: Wire, **_: Any) -> str:
    return w.reshape(data, result.shape)


writes(reshaping.flatten)(lambda w, result, data: w("Flatten", data))
writes(indexing.numpy_broadcast)(lambda w, result, data, shape: w.expand(data, shape))


@writes(slicing.transpose)
def _transpose(w: Builder, result: Spec, data: Wire, *, axes: Any) -> Any:
    return w.transpose(data, [axis % data.ndim for axis in axes or reversed(range(data.ndim))])


@writes(concat, numpy_concatenate)
def _concat(w: Builder, result: Spec, *parts: Wire, **attrs: Any) -> str:
    axis = attrs.get("dim", attrs.get("axis"))
    return w("Concat", *(w.cast(each, result.dtype) for each in parts), axis=axis)


@writes(slicing.pad)
def pad(
    w: Builder, result: Spec, data: Wire, *, mode: str, pad_width: Shape, constant_value: Any
) -> Any:
    widths, dtype = w.lengths([*pad_width[::2], *pad_width[1::2]]), wide(data.dtype)
    value = w.cast(w.cast(constant_value, data.dtype), dtype) if mode == "constant" else None
    name = w("Pad", w.cast(data, dtype), widths, value, mode=mode) if data.ndim else data.name
    return w.cast(Wire(name, Spec(result.shape, dtype if data.ndim else data.dtype)), result.dtype)


@writes(indexing.numpy_view, indexing.numpy_gather)
def indexed(w: Builder, result: Spec, data: Wire, *arrays: Wire, key: Any) -> Any:
    entries = indexing.entries_by_axis(data.ndim, key, arrays)
    place = indexing.place_of_arrays([entry for _, entry in entries])
    value, entries = _sliced(w, data, entries), [each for each in entries if each[1] is not ...]
    if added := [axis for axis, (_, entry) in enumerate(entries) if entry is None]:
        value = w("Unsqueeze", value, w.lengths(added))
    picks = {
        axis: w.cast(entry, np.int64)
        for axis, (_, entry) in enumerate(entries)
        if entry is not None and type(entry) is not tuple
    }
    if len(picks) == 1 or not any(each.ndim for each in picks.values()):
        for axis in reversed(picks):
            value = w("Gather", value, picks[axis], axis=axis)
        return value
    shape = broadcast_shapes(*(each.shape for each in picks.values()))
    columns = [w("Unsqueeze", w.expand(each, shape), w.lengths([-1])) for each in picks.values()]
    order = [*picks, *(axis for axis in range(len(entries)) if axis not in picks)]
    value = w("GatherND", w.transpose(value, order), w("Concat", *columns, axis=-1))
    others = list(range(len(shape), result.ndim))
    return w.transpose(value, [*others[:place], *range(len(shape)), *others[place:]])


def _sliced(w: Builder, data: Wire, entries: Sequence[tuple[int, Any]]) -> Any:
    rows = []
    for axis, entry in entries:
        if type(entry) is tuple and entry != indexing.WHOLE:
            start, stop, step = entry
            ends = (0, _LAST) if (step or 1) > 0 else (-1, _FIRST)
            given = [end if x is None else x for x, end in zip((start, stop), ends, strict=True)]
            rows.append((*given, axis, step or 1))
    return w("Slice", data, *map(w.lengths, zip(*rows, strict=True))) if rows else data


def scattered(w: Builder, target: Wire, places: Wire, value: Wire, function: Any) -> Wire:
    """`target` with `value` put, or combined by `function`, at these places in C order."""
    reductions = {
        None: None,
        np.add: "add",
        np.multiply: "mul",
        np.maximum: "max",
        np.minimum: "min",
    }
    if function not in reductions:
        raise NoForm(f"ONNX has no node for {function.__name__}.at")
    values = w.expand(w.cast(value, target.dtype), places.shape)
    flat = (w.reshape(each, [-1]) for each in (target, places, values))
    name = w("ScatterElements", *flat, reduction=reductions[function])
    return Wire(w.reshape(name, target.shape), target.spec)


def _taken_positions(w: Builder, indices: Wire, length: int, mode: str) -> Any:
    places = w.cast(indices, np.int64)
    if mode == "clip":
        return w("Clip", places, np.int64(0), w.cast(length - 1, np.int64))
    return places if mode == "raise" else w("Mod", places, w.cast(length, np.int64))


@writes(take)
def _take(w: Builder, result: Spec, a: Wire, indices: Wire, *, axis: int, mode: str) -> str:
    return w("Gather", a, _taken_positions(w, indices, a.shape[axis], mode), axis=axis)


@writes(backward_take)
def _put_back(
    w: Builder, result: Spec, dy: Wire, indices: Wire, *, shape: Shape, **attrs: Any
) -> Any:
    every = Wire(positions(w, result), Spec(shape, np.int64))
    places = Wire(_take(w, dy.spec, every, indices, **attrs), Spec(dy.shape, np.int64))
    zeros = Wire(w.expand(w.cast(0, result.dtype), shape), result)
    return scattered(w, zeros, places, dy, np.add)


@writes(embedding)
def _embedding(w: Builder, result: Spec, data: Wire, weight: Wire, **_: Any) -> Any:
    return _take(w, result, weight, data, axis=0, mode="raise")


@writes(backward_embedding)
def _table_gradient(w: Builder, result: Spec, dy: Wire, data: Wire, **_: Any) -> Any:
    return _put_back(w, result, dy, data, shape=result.shape, axis=0, mode="raise")


def reduced(
    w: Builder, result: Spec, data: Wire, function: Any, axes: Sequence[int], initial: Any = None
) -> Any:
    if 0 in [data.shape[axis] for axis in axes]:
        neutral = np.nan if function is np.mean else function.identity
        return w.expand(w.cast(neutral if initial is None else initial, result.dtype), result.shape)
    is_wrapping = result.dtype == np.uint64 and function in (np.add, np.multiply)
    dtype = np.dtype(np.int64) if is_wrapping else wide(result.dtype)
    value = w.cast(w.cast(data, result.dtype if result.dtype.kind != "f" else dtype), dtype)
    if axes:
        keepdims = int(result.ndim == data.ndim)
        name = w(_REDUCTIONS[function], value, w.lengths(axes), keepdims=keepdims)
        value = Wire(name, Spec(result.shape, dtype))
    value = w.cast(value, result.dtype)
    return value if initial is None else applied(w, result, function, [value, initial])


@writes(numpy_reduce)
def _reduce(w: Builder, result: Spec, data: Wire, *, function: Any, axes: Any, **attrs: Any) -> Any:
    return reduced(w, result, data, function, axes, attrs["initial"])


def _reduction(op: Any, function: Any) -> None:
    @writes(op)
    def rule(
        w: Builder, result: Spec, data: Wire, *, axis: Any, exclude: bool, **attrs: Any
    ) -> Any:
        axes = reductions.reduced_axes(data.ndim, axis, exclude)
        return reduced(w, result, data, function, axes, attrs.get("initial"))


_reduction(reductions.sum, np.add)
_reduction(reductions.mean, np.mean)
_reduction(reductions.prod, np.multiply)
_reduction(reductions.max, np.maximum)
_reduction(reductions.min, np.minimum)


@writes(reductions.norm)
def _norm(w: Builder, result: Spec, data: Wire, *, ord: int, axis: Any, **attrs: Any) -> Any:
    axes, keep = reductions.reduced_axes(data.ndim, axis, attrs["exclude"]), attrs["keepdims"]
    values = [w.cast(data, wide(result.dtype))]
    return Rewritten(lambda x: np.linalg.vector_norm(x, axis=axes, keepdims=keep, ord=ord), values)


@writes(reductions.argmax)
def extreme_position(
    w: Builder, result: Spec, data: Wire, *, axis: Any, keepdims: bool, op_type: str = "ArgMax"
) -> str:
    values = w.cast(data, wide(data.dtype))
    if axis is None:
        return w.reshape(w(op_type, w.reshape(values, [-1])), result.shape)
    return w(op_type, values, axis=axis, keepdims=int(keepdims))


@writes(top_positions)
def _top(w: Builder, result: Spec, data: Wire, *, k: int, axis: int, largest: bool) -> str:
    inputs = w.cast(data, wide(data.dtype)), w.lengths([k])
    return w.nodes_for("TopK", 2, inputs, axis=axis, largest=int(largest))[1]


@writes(backward_sum)
def _spread(w: Builder, result: Spec, dy: Wire, *, axes: Any, divisor: int, **_: Any) -> str:
    kept = w.reshape(w.cast(dy, result.dtype), reductions.reduced_shape(result.shape, axes, True))
    shares = w("Div", kept, w.cast(divisor, result.dtype)) if divisor != 1 else kept
    return w.expand(shares, result.shape)


def repeated(x: Any, repeats: int, axis: int | None = None) -> Any:
    """`numpy.repeat`, in functions that have nodes."""
    if np.ndim(repeats):
        raise NoForm("ONNX has no node for a repeat with a count for each element")
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis % x.ndim)
    spread = with_axis(x.shape, axis, x.shape[axis], repeats)
    merged = with_axis(x.shape, axis, math.prod(spread[axis : axis + 2]))
    return np.broadcast_to(np.expand_dims(x, axis + 1), spread).reshape(merged)
