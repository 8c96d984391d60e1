"""Moving and comparing strings by the rules for numbers, with a number in place of each."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opswitch.formats.onnx.reader.body import Operation

# These only move their inputs' elements. The others that take strings have rules for them.
_MOVING = {
    *("Compress", "Concat", "Expand", "Gather", "GatherElements", "GatherND", "Scatter"),
    *("ScatterElements", "ScatterND", "Tile", "Where"),
}


def _is_text(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype == object


def as_numbers(
    operation: Operation, inputs: Sequence[Any], run: Callable[[Sequence[Any]], tuple[Any, ...]]
) -> tuple[Any, ...]:
    """`run(inputs)`."""
    moves = operation.op_type in _MOVING
    if not ((moves or operation.op_type == "Equal") and any(map(_is_text, inputs))):
        return run(inputs)
    numbers: dict[str, int] = {}

    def numbered(array: Any) -> Any:
        found = [numbers.setdefault(text, len(numbers)) for text in array.ravel().tolist()]
        return np.array(found, np.int64).reshape(array.shape)

    (result,) = run([numbered(each) if _is_text(each) else each for each in inputs])
    return (np.array([*numbers], object)[result, ...] if moves else result,)
