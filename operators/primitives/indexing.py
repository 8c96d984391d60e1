"""The primitives that take views of an array, and read and write parts of it."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from opswitch.operators.define.registration import primitive
from opswitch.registry.facts import largest_input
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidOption, InvalidValue, OpswitchError
from opswitch.storage import Array, Shape, Spec, Tensor
from opswitch.storage.lengths import example, is_ragged, larger, smaller, symbolic_shapes
from opswitch.storage.spec import broadcast_shapes

# An index with no array in it. An entry is an integer, None, an Ellipsis, a slice's three fields,
# or one of these two words, which stand for the next of the operator's further inputs.
Key = Sequence[Any]
ARRAY, SCALAR = "array", "scalar"
WHOLE = (None, None, None)


class InvalidIndex(OpswitchError, IndexError):
    """An index that NumPy refuses."""


class Placed(NamedTuple):
    """A gradient that is zero but `at` an index. Adding it costs no more than its own size."""

    at: tuple[Any, ...]
    values: Tensor
    may_repeat: bool


def index_of(key: Key, arrays: Sequence[Any]) -> tuple[Any, ...]:
    rest, index = iter(arrays), []
    for entry in key:
        if type(entry) is str:
            index.append(next(rest)[()] if entry == SCALAR else next(rest))
        else:
            index.append(slice(*entry) if type(entry) is tuple else entry)
    return tuple(index)


def indexes_first_axes(key: Key, count: int) -> bool:
    """Whether it is this many arrays, and takes the other axes whole."""
    entries = enumerate(key)
    return count > 0 and all(x == ARRAY if at < count else x in (..., WHOLE) for at, x in entries)


def selected_shape(shape: Shape, key: Key, arrays: Sequence[Any]) -> Shape:
    """With masks among `arrays`, the shape that they select if nothing is set."""
    if len(arrays) != sum(type(entry) is str for entry in key):
        raise InvalidOption(f"attribute 'key' must have a place for each of {len(arrays)} arrays")
    blanks = [np.broadcast_to(each.dtype.type(0), example(each.shape)) for each in arrays]
    try:
        # Elements without fields take no memory.
        found = np.empty(example(shape), [])[index_of(example(key), blanks)].shape
    except (IndexError, TypeError, ValueError) as error:
        raise InvalidIndex(str(error)) from None
    return _in_free_lengths(shape, key, arrays) if symbolic_shapes() else tuple(found)


def entries_by_axis(ndim: int, key: Key, arrays: Sequence[Any]) -> list[tuple[int, Any]]:
    """Each entry with the first axis that it indexes, and each array in the place of its word.

    Whole slices follow the Ellipsis, which is added if there is none, for the axes that it covers.
    """
    rest = iter(arrays)
    entries = [next(rest) if type(entry) is str else entry for entry in key]
    entries += [] if any(entry is ... for entry in key) else [...]

    def width(entry: Any) -> int:
        is_mask = hasattr(entry, "dtype") and entry.dtype == bool
        return int(entry.ndim) if is_mask else int(entry is not None and entry is not ...)

    at = next(at for at, entry in enumerate(entries) if entry is ...)
    entries[at + 1 : at + 1] = [WHOLE] * (ndim - sum(map(width, entries)))
    return list(zip(accumulate(map(width, entries), initial=0), entries, strict=False))


def place_of_arrays(entries: Sequence[Any]) -> int:
    """How many axes of the result come before those of the arrays and integers in an index."""
    places = [at for at, x in enumerate(entries) if not (x is None or x is ... or type(x) is tuple)]
    are_together = bool(places) and places[-1] - places[0] + 1 == len(places)
    return sum(entry is not ... for entry in entries[: places[0]]) if are_together else 0


def _in_free_lengths(shape: Shape, key: Key, arrays: Sequence[Any]) -> Shape:
    """NumPy's rules for an index that it has accepted."""
    entries, kept, indices = entries_by_axis(len(shape), key, arrays), [], []
    for axis, entry in entries:
        if entry is None or type(entry) is tuple:
            kept.append(slice_length(shape[axis], *entry) if entry else 1)
        elif hasattr(entry, "dtype"):
            indices.append((0,) if entry.dtype == bool else entry.shape)
        elif entry is not ... and not -shape[axis] <= entry < shape[axis]:
            raise InvalidIndex(f"index {entry} is out of bounds for axis {axis} of {shape}")
    at = place_of_arrays([entry for _, entry in entries])
    return (*kept[:at], *broadcast_shapes(*indices), *kept[at:])


def slice_start(length: int, start: int | None, stop: int | None, step: int | None) -> int:
    last = length if (step or 1) > 0 else length - 1
    if start is None:
        return 0 if (step or 1) > 0 else last
    if any(map(is_ragged, (length, start, stop))):
        return start
    return larger(start + length, 0) if start < 0 else smaller(start, last)


def slice_length(length: int, start: int | None, stop: int | None, step: int | None) -> int:
    step = int(step or 1)
    if any(map(is_ragged, (length, start, stop))):
        # Such a slice is whole, or has been made to lie within its axis.
        return length if stop is None else (stop - (start or 0)) // step
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def position(given: int | None, default: int) -> int:
        if given is None:
            return default
        return larger(given + length, low) if given < 0 else smaller(given, high)

    span = position(stop, high if step > 0 else low) - position(start, low if step > 0 else high)
    return larger((span * (1 if step > 0 else -1) + abs(step) - 1) // abs(step), 0)


@primitive(Sample((4, 5), key=((1, None, 2), None, -1, ...)), name="_view", returns_view=True)
def numpy_view(data: Tensor, *positions: Tensor, key: Key) -> Tensor:
    """Basic indexing. `positions` are the integers in the index that are computed."""
    return data[index_of(key, positions)]


_ROWS = np.array([2, 0, 2])


@primitive(Sample((4, 5), _ROWS, key=(ARRAY, (None, 3, None))), name="_gather")
def numpy_gather(data: Tensor, *indices: Tensor, key: Key) -> Tensor:
    """Indexing that gives a copy: by arrays of integers, or by an integer for each axis."""
    return data[index_of(key, indices)]


def _selection_shape(data: Spec, *arrays: Spec, key: Key) -> Spec:
    return Spec(selected_shape(data.shape, key, arrays), data.dtype)


def _selection_gradient(dy: Tensor, y: Tensor, data: Tensor, *arrays: Tensor, key: Key) -> Any:
    return Placed(index_of(key, arrays), dy, ARRAY in key), *[None] * len(arrays)


for _op in (numpy_view, numpy_gather):
    _op.infer_shape(_selection_shape)
    _op.gradient(_selection_gradient)
    _op.infer_bound(lambda data, *_, key: data)


@primitive(
    Sample((4, 5), (5,), key=((1, 3, None),)),
    Sample((4, 5), (3, 5), _ROWS, key=(ARRAY,), function=np.add),
    name="_write",
    mutates=["target"],
    num_outputs=0,
)
def numpy_write(
    target: Tensor,
    value: Tensor,
    *indices: Tensor,
    key: Key,
    function: Callable[..., Any] | None = None,
) -> None:
    """`target[index] = value`, or `function.at(target, index, value)`."""
    if function is None:
        target[index_of(key, indices)] = value
    else:
        function.at(target, index_of(key, indices), value)  # type: ignore[attr-defined]


@numpy_write.infer_shape
def _write_shape(target: Spec, value: Spec, *indices: Spec, key: Key, **_: Any) -> tuple[()]:
    shape = selected_shape(target.shape, key, indices)
    # How much a mask selects shows only when it runs, and NumPy checks it then.
    if not any(each.dtype == bool for each in indices):
        widened = (1,) * (value.ndim - len(shape)) + shape
        if broadcast_shapes(value.shape, widened) != widened:
            raise InvalidValue(f"an array of shape {value.shape} does not fit the shape {shape}")
    return ()


@primitive(Sample((2, 6), shape=(3, 4)), name="_reshape", returns_view=True, may_copy=True)
def numpy_reshape(data: Tensor, *, shape: Sequence[int], contiguous: bool = False) -> Tensor:
    """A view where the layout allows, and otherwise a copy. `contiguous` asks for no gaps too."""
    flat: Array = data.ravel() if contiguous else data
    return flat.reshape(shape)


@numpy_reshape.infer_shape
def _reshape_shape(data: Spec, *, shape: Shape, contiguous: bool) -> Spec:
    result = Spec(shape, data.dtype)
    if result.size != data.size:
        raise InvalidOption(f"attribute 'shape' must have {data.size} elements, got {shape}")
    return result


numpy_reshape.gradient(lambda dy, y, data, **_: (dy.reshape(data.shape),))


@primitive(Sample((3, 1), shape=(2, 3, 4)), name="_broadcast", returns_view=True)
def numpy_broadcast(data: Tensor, *, shape: Sequence[int]) -> Tensor:
    """A read-only view that repeats `data` to `shape`."""
    return np.broadcast_to(data, shape)


@numpy_broadcast.infer_shape
def _broadcast_shape(data: Spec, *, shape: Shape) -> Spec:
    result = Spec(shape, data.dtype)
    if broadcast_shapes(data.shape, shape) != shape:
        raise InvalidValue(f"'data' must broadcast to the shape {shape}, got {data.shape}")
    return result


numpy_broadcast.gradient(lambda dy, y, data, shape: (dy,))
numpy_broadcast.infer_bound(largest_input)
numpy_reshape.infer_bound(largest_input)
