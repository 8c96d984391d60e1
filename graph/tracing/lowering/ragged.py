"""Slices and shapes inside a region, whose lengths only a run of the graph knows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.tracing.lowering.numbers import (
    as_node,
    calculated,
    is_integer,
    is_run_time,
    scalar_of,
)
from opswitch.graph.tracing.scalars import Lowered
from opswitch.graph.tracing.stand_ins import innermost
from opswitch.operators.primitives.control import bind_length, require
from opswitch.operators.primitives.elementwise import apply
from opswitch.operators.primitives.indexing import SCALAR, WHOLE, Key, entries_by_axis, numpy_view
from opswitch.storage import Shape, Tensor
from opswitch.storage.lengths import as_length, example, is_ragged, symbolic_shapes

# What a length is taken to be, for estimates, where nothing bounds it.
_USUAL_LENGTH = 32


def in_region() -> bool:
    return bool(getattr(hooks.trace_for(()), "explorations", None))


def is_unknown_integer(value: Any) -> bool:
    return (isinstance(value, Lowered) or is_run_time(value)) and in_region() and is_integer(value)


def length_of(value: Any) -> int:
    """`operator.index` of a length, which may be free or become ragged."""
    if is_ragged(value) or not is_unknown_integer(value):
        return as_length(value)
    return _bound(_integer(value), _USUAL_LENGTH)


def _integer(value: Any) -> Tensor:
    """As an int64, which is traced unless the value is a constant."""
    return scalar_of(calculated(int, value) if is_unknown_integer(value) else value).value


def _bound(count: Tensor, usual: int) -> int:
    if not isinstance(count, Lowered):
        return int(count)
    shapes = symbolic_shapes()
    assert shapes is not None
    length = shapes.ragged(innermost(count).slot, max(usual, 2))
    bind_length(count, length=length)
    return length  # type: ignore[return-value]


def settled(shape: Shape, key: Key, arrays: list[Tensor]) -> tuple[Key, list[Tensor]]:
    """The same index, in which each ragged slice lies within its axis."""
    ends = [end for entry in key if type(entry) is tuple for end in entry]
    if not any(map(is_ragged, shape)) and not any(map(is_unknown_integer, ends)):
        return key, arrays
    new_key, new_arrays, words = list[Any](), list[Tensor](), (x for x in key if type(x) is str)
    for axis, entry in entries_by_axis(len(shape), key, arrays):
        length = shape[axis] if axis < len(shape) else 0
        if hasattr(entry, "dtype"):
            new_arrays.append(entry)
            entry = next(words)
        elif type(entry) is tuple:
            entry = _within(length, *entry)
        elif entry is not None and entry is not ... and is_ragged(length):
            new_arrays.append(as_node(_integer(entry)))
            entry = SCALAR
        # It stands for no axis by now, but makes a view of a single element.
        new_key += [] if entry is ... and not any(x is ... for x in key) else [entry]
    return tuple(new_key), new_arrays


def _within(length: int, start: Any, stop: Any, step: Any) -> tuple[Any, Any, Any]:
    is_whole = start is None and stop is None and step in (None, 1, -1)
    is_known = not (is_ragged(length) or is_unknown_integer(start) or is_unknown_integer(stop))
    if is_whole or is_known or is_ragged(start) or is_ragged(stop):
        return start, stop, step
    step = 1 if step is None else int(step)
    if not step:
        raise ValueError("slice step cannot be zero")
    total = _integer(length)
    low, high = (np.int64(0), total) if step > 0 else (np.int64(-1), total - 1)

    def position(given: Any, default: Tensor) -> Tensor:
        if given is None:
            return default
        at = _integer(given)
        return apply(
            np.where, at < 0, apply(np.maximum, at + total, low), apply(np.minimum, at, high)
        )

    first = position(start, low if step > 0 else high)
    span = (position(stop, high if step > 0 else low) - first) * (1 if step > 0 else -1)
    span = span if abs(step) == 1 else (span + (abs(step) - 1)) // abs(step)
    count = _bound(as_node(apply(np.maximum, span, 0)), example(length) // 2)
    begin = _bound(apply(np.maximum, first, 0), 2)
    return begin, begin + count * step, step


def fitted(array: Tensor, shape: Sequence[int | None]) -> Tensor:
    """A view whose last axes have these lengths, if only a run can show that they are equal."""
    key = [WHOLE] * array.ndim
    for axis in range(-min(array.ndim, len(shape)), 0):
        own, wanted = array.shape[axis], shape[axis]
        if wanted is None or not (is_ragged(own) or is_ragged(wanted)) or own == wanted:
            continue
        if own != 1 and wanted != 1:
            require(_integer(own) == _integer(wanted))
            key[axis] = 0, wanted, 1  # type: ignore[assignment]
    return array if all(entry is WHOLE for entry in key) else numpy_view(array, key=tuple(key))


def fitted_together(operands: list[Any]) -> list[Any]:
    """For those that are to broadcast. A length that is not ragged wins."""
    shapes = [getattr(each, "shape", ()) for each in operands]
    if not any(is_ragged(length) for shape in shapes for length in shape):
        return operands
    common: list[Any] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, length in enumerate(shape, len(common) - len(shape)):
            if common[axis] == 1 or (
                is_ragged(common[axis]) and not is_ragged(length) and length != 1
            ):
                common[axis] = length
    return [fitted(x, common) if shape else x for x, shape in zip(operands, shapes, strict=True)]
