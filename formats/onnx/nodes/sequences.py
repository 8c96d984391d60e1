"""The nodes on sequences, which are lists, and on optionals, which may be None."""

from typing import Any

import numpy as np

from opswitch.formats.onnx.nodes.shapes import split_along
from opswitch.formats.onnx.nodes.table import (
    Int,
    Known,
    Shaped,
    reads,
)
from opswitch.operators.numpy.operands import along
from opswitch.storage import Tensor

reads("SequenceEmpty")(lambda *, dtype=1: [])
reads("SequenceConstruct")(lambda *items: list(items))
reads("Optional")(lambda value=None, *, type=None: value)


@reads("SequenceLength")
def _sequence_length(items: Shaped) -> Tensor:
    return np.array(len(_sequence(items)), np.int64)


def _sequence(items: Any) -> list[Tensor]:
    if type(items) is not list:
        raise TypeError("it takes a sequence, and got an array")
    return list(items)


@reads("SequenceAt")
def _sequence_at(items: Any, position: Int) -> Tensor:
    return _sequence(items)[position]


@reads("SequenceInsert")
def _sequence_insert(items: Any, item: Tensor, position: Int = None) -> list[Tensor]:
    at = len(items := _sequence(items)) if position is None else position
    if not -len(items) <= at <= len(items):
        raise IndexError(f"position {at} is outside a sequence of {len(items)}")
    return [*items[:at], item, *items[at:]]


@reads("SequenceErase")
def _sequence_erase(items: Any, position: Int = None) -> list[Tensor]:
    del (rest := _sequence(items))[-1 if position is None else position]
    return rest


@reads("ConcatFromSequence")
def _concat_sequence(items: Any, *, axis: int, new_axis: int = 0) -> Tensor:
    return (np.stack if new_axis else np.concatenate)(_sequence(items), axis)


@reads("SplitToSequence")
def _split_to_sequence(
    data: Tensor, split: Known = None, *, axis: int = 0, keepdims: int = 1
) -> Any:
    if split is not None and split.ndim:
        return split_along(data, split.tolist(), axis)
    each = 1 if split is None else int(split)
    parts = [along(data, axis, slice(at, at + each)) for at in range(0, data.shape[axis], each)]
    return parts if keepdims or split is not None else [np.squeeze(x, axis) for x in parts]


@reads("OptionalHasElement")
def _has_element(value: Shaped = None) -> Tensor:
    return np.array(value is not None)


@reads("OptionalGetElement")
def _get_element(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return value
