"""Making, reshaping and indexing arrays as ONNX nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opswitch.formats.onnx.writer.builder import Builder, NoForm, Wire, writes
from opswitch.formats.onnx.writer.elementwise import wide, wrapping
from opswitch.formats.onnx.writer.reductions import ordered, unless_nan, unordered
from opswitch.operators.arrays import casting, slicing
from opswitch.operators.arrays.embedding import backward_embedding, checked_ids, embedding
from opswitch.operators.arrays.indexing import take
from opswitch.operators.nn.dropout import dropout
from opswitch.operators.primitives import elementwise, indexing
from opswitch.operators.primitives.joining import numpy_concatenate
from opswitch.operators.primitives.randomness import random
from opswitch.operators.primitives.transposing import transpose
from opswitch.storage import Shape, Spec
from opswitch.storage.lengths import Length, is_ragged, larger, smaller
from opswitch.storage.spec import broadcast_shapes

_FIRST, _LAST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
# Past the end of any axis. ONNX Runtime gives the largest integer a meaning of its own.
_FAR = 2**62
_COMBINATIONS = {
    None: None,
    np.add: "add",
    np.multiply: "mul",
    np.maximum: "max",
    np.minimum: "min",
}


@writes(elementwise.numpy_astype, casting.cast_storage)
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


@writes(indexing.numpy_reshape)
def _reshape(w: Builder, result: Spec, data: Wire, **_: Any) -> str:
    return w.reshape(data, result.shape)


writes(indexing.numpy_broadcast)(lambda w, result, data, shape: w.expand(data, shape))


@writes(transpose)
def _transpose(w: Builder, result: Spec, data: Wire, *, axes: Any) -> Any:
    return w.transpose(data, [axis % data.ndim for axis in axes or reversed(range(data.ndim))])


@writes(numpy_concatenate)
def _concat(w: Builder, result: Spec, *parts: Wire, axis: int) -> str:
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
    rows = [
        (*_ends(data.shape[axis], *entry), axis, entry[2] or 1)
        for axis, entry in entries
        if type(entry) is tuple and entry != indexing.WHOLE
    ]
    return w("Slice", data, *map(w.lengths, zip(*rows, strict=True))) if rows else data


def _ends(length: int, start: Any, stop: Any, step: Any) -> tuple[Any, Any]:
    """Going backward, ONNX moves a start before the first element onto it, where NumPy stops."""
    if (step or 1) < 0 and (is_ragged(start) or is_ragged(stop)):
        raise NoForm("it slices backward by bounds that depend on values")
    start, stop = (
        x if x is None or type(x) is Length else min(max(x, -_FAR), _FAR) for x in (start, stop)
    )
    if (step or 1) > 0:
        return 0 if start is None else start, _LAST if stop is None else stop
    if start is None:
        return -1, _FIRST if stop is None else stop
    # This is 0 for such a start, which makes the slice empty, and otherwise 1.
    is_inside = smaller(larger(start + length + 1, 0), 1)
    return start, (-length - 1 if stop is None else stop) * is_inside


def scattered(w: Builder, target: Wire, places: Wire, value: Wire, function: Any) -> Wire:
    """`target` with `value` put, or combined by `function`, at these places in C order."""
    if function not in _COMBINATIONS:
        raise NoForm(f"ONNX has no node for {function.__name__}.at")
    dtype = np.result_type(target.dtype, value.dtype) if function else target.dtype
    if dtype.kind == "f" and value.dtype.kind == "i" and target.dtype.kind == "u":
        dtype = target.dtype
    if dtype.kind == "f" and target.dtype.kind != "f":
        raise NoForm(f"ONNX cannot round to {target.dtype} after each of the steps of an .at")
    is_extreme = function in (np.maximum, np.minimum)
    old, new = (w.cast(each, dtype) for each in (target, value))
    if function:
        old, new = (ordered(w, x) if is_extreme else w.cast(x, wrapping(dtype)) for x in (old, new))
    flat, at, values = (w.reshape(x, [-1]) for x in (old, places, w.expand(new, places.shape)))
    name = w("ScatterElements", flat, at, values, reduction=_COMBINATIONS[function])
    if is_extreme and dtype.kind == "f":
        magnitudes = w("ScatterElements", w("Abs", flat), at, w("Abs", values), reduction="add")
        name = unless_nan(w, name, magnitudes)
    found = Wire(w.reshape(name, target.shape), old.spec)
    return w.cast(unordered(w, found, dtype) if is_extreme else found, target.dtype)  # type: ignore[no-any-return]


def _taken_positions(w: Builder, indices: Wire, length: int, mode: str) -> Any:
    places = w.cast(indices, np.int64)
    if mode == "clip":
        return w("Clip", places, np.int64(0), w.cast(length - 1, np.int64))
    return places if mode == "raise" else w("Mod", places, w.cast(length, np.int64))


@writes(take)
def _take(w: Builder, result: Spec, a: Wire, indices: Wire, *, axis: int, mode: str) -> str:
    return w("Gather", a, _taken_positions(w, indices, a.shape[axis], mode), axis=axis)


@writes(embedding)
def _embedding(w: Builder, result: Spec, data: Wire, weight: Wire, **_: Any) -> Any:
    return _take(w, result, weight, data, axis=0, mode="raise")


@writes(backward_embedding)
def _table_gradient(w: Builder, result: Spec, dy: Wire, data: Wire, **_: Any) -> Any:
    every = Wire(positions(w, result), Spec(result.shape, np.int64))
    places = Wire(_take(w, dy.spec, every, data, axis=0, mode="raise"), Spec(dy.shape, np.int64))
    zeros = Wire(w.expand(w.cast(0, result.dtype), result.shape), result)
    return scattered(w, zeros, places, dy, np.add)
