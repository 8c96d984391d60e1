"""Folding the nodes that compute shapes, where those hold free lengths."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from opswitch.formats.onnx.nodes.table import dtype_of
from opswitch.formats.onnx.nodes.values import Lengths, array_of
from opswitch.formats.onnx.reader.body import Operation
from opswitch.storage import Array
from opswitch.storage.lengths import equal, larger, smaller

# Any larger array is data, and no shape.
MOST_ITEMS = 64
# For the nodes that only move elements: the inputs that those come from.
_MOVES = {"Concat": slice(None), "Where": slice(1, None)} | dict.fromkeys(
    ("Gather", "Slice", "Split", "Squeeze", "Unsqueeze", "Reshape", "Flatten", "Transpose"),
    slice(1),
)
# A node that sets any other attribute is left to its rule. On whole numbers in a vector, the last
# three change nothing.
_UNDERSTOOD = {"to", "keepdims", "axes", "saturate", "round_mode"}


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a >= 0) == (b > 0) else -1)


def _at_least(a: int, b: int) -> bool:
    return equal(larger(a, b), a)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": _quotient,
    "Mod": operator.mod, "Neg": operator.neg, "Abs": abs,
    "Max": lambda *x: reduce(larger, x), "Min": lambda *x: reduce(smaller, x),
    "Floor": operator.pos, "Ceil": operator.pos, "Cast": operator.pos,
}  # fmt: skip
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": equal,
    "GreaterOrEqual": _at_least,
    "LessOrEqual": lambda a, b: _at_least(b, a),
    "Less": lambda a, b: not _at_least(a, b),
    "Greater": lambda a, b: not _at_least(b, a),
}


def folded(operation: Operation, inputs: Sequence[Any]) -> tuple[Any, ...] | None:
    """The node's results, if its inputs are known and it keeps whole numbers whole."""
    given = [each for each in inputs if each is not None]
    if not all(type(x) in (Lengths, np.ndarray) and x.size <= MOST_ITEMS for x in given):
        return None
    if operation.op_type in _MOVES:
        return _moved(operation, inputs, range(len(inputs))[_MOVES[operation.op_type]])
    dtype, items = given[0].dtype, [*map(_items, given)]
    if None in items or any(operation.attrs[x] for x in operation.attrs.keys() - _UNDERSTOOD):
        return None
    if operation.op_type == "ReduceProd" and len(given) == given[0].ndim == 1:
        return (
            array_of([math.prod(given[0].items)], (1,) * operation.attrs.get("keepdims", 1), dtype),
        )
    dtype = dtype_of(operation.attrs["to"]) if operation.op_type == "Cast" else dtype
    function = _ARITHMETIC.get(operation.op_type) or _COMPARISONS.get(operation.op_type)
    # An unsigned number would wrap where a length goes below zero.
    can_hold = dtype.itemsize >= 4 and dtype.kind in "if"
    if function is None or not can_hold or (operation.op_type == "Div" and dtype.kind == "f"):
        return None
    places = np.broadcast_arrays(*(np.arange(x.size).reshape(x.shape) for x in given))
    columns = [[found[at] for at in x.flat] for found, x in zip(items, places, strict=True)]  # type: ignore[index]
    results = [function(*each) for each in zip(*columns, strict=True)]
    return (
        array_of(results, places[0].shape, bool if operation.op_type in _COMPARISONS else dtype),
    )


def _items(value: Array | Lengths) -> list[Any] | None:
    if isinstance(value, Lengths):
        return value.items
    is_whole = value.dtype.kind in "iu" or (value.dtype.kind == "f" and (value % 1 == 0).all())
    return [*map(int, value.ravel().tolist())] if is_whole else None


def _moved(operation: Operation, inputs: Sequence[Any], sources: range) -> tuple[Any, ...] | None:
    """The node moves the positions of the items, in place of the items."""
    given, pool = list(inputs), list[Any]()
    for at in sources:
        if (items := _items(inputs[at])) is None:
            return None
        given[at] = np.arange(len(pool), len(pool) + len(items)).reshape(inputs[at].shape)
        pool += items
    if any(type(each) is Lengths for each in given):
        return None
    results = operation.rule(given, operation.attrs)
    return tuple(
        array_of([pool[at] for at in np.ravel(each)], each.shape, inputs[sources[0]].dtype)
        for each in (results if type(results) is tuple else (results,))
    )
