"""Steps that only move elements. The same call on their positions shows where each one went."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opswitch.operators.primitives.calls import NumPyCall, Operand, numpy_call
from opswitch.storage import Array, Spec, Tensor

# With the order "A" or "K", these read an array as it lies in memory.
_ORDERED = {np.reshape, "reshape", np.ravel, "ravel", "flatten"}
# Each element of their results is zero, or an element of the argument at this position.
_MOVES: dict[Any, int] = {
    **dict.fromkeys((*_ORDERED, "copy", operator.getitem, np.take, np.take_along_axis), 0),
    **dict.fromkeys((np.tile, np.repeat, np.resize, np.delete, "compress", np.pad), 0),
    **dict.fromkeys((np.roll, np.rot90, np.fliplr, np.flipud, np.tril, np.triu), 0),
    **dict.fromkeys((np.diag, np.diagflat, np.diagonal, np.linalg.diagonal), 0),
    **dict.fromkeys((np.fft.fftshift, np.fft.ifftshift), 0),
    np.lib.stride_tricks.sliding_window_view: 0,
    **dict.fromkeys((np.compress, np.extract), 1),
}
_DATA_KEYWORDS = ("a", "A", "arr", "array", "m", "v", "x")
_COPYING_PADS = ("edge", "reflect", "symmetric", "wrap")


def moved_input(attributes: Mapping[str, Any]) -> int | None:
    """The input whose elements a step moves, if it does nothing else with that input."""
    calls: Sequence[NumPyCall] = attributes.get("calls", ())
    if len(calls) != 1 or calls[0].function not in _MOVES:
        return None
    function, args, kwargs = calls[0]
    if function is np.pad:
        mode = args[2] if len(args) > 2 else kwargs.get("mode")
        if mode not in _COPYING_PADS or kwargs.get("reflect_type", "even") != "even":
            return None
    given = [*args[_MOVES[function] :], *(kwargs[x] for x in _DATA_KEYWORDS if x in kwargs)]
    if type(data := given[0]) is not Operand:
        return None
    is_read_once = sum(type(x) is Operand and x == data for x in (*args, *kwargs.values())) == 1
    return data.position if is_read_once else None


def memory_order(attributes: Mapping[str, Any]) -> str | None:
    """The order, A or K, of a step whose result depends on the layout of its input."""
    for function, args, kwargs in attributes.get("calls", ())[:1]:
        for each in (*args, *kwargs.values()) if function in _ORDERED else ():
            if isinstance(each, str) and each.upper() in "AK":
                return each.upper()
    return None


def sources_of(result: Tensor, inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> Tensor:
    """For each element of the result, its flat position in the moved input, counted from 1."""
    at = moved_input(attributes)
    assert at is not None
    data, given = inputs[at], list(inputs)
    if order := memory_order(attributes):
        # Inside a trace, the layout is known only when the step runs.
        call = NumPyCall(_positions_laid_out_as, (Operand(0), order), {})
        (given[at],) = numpy_call(data, calls=[call], results=[Spec(data.shape, np.int64)])
    else:
        given[at] = _positions(data)
    return numpy_call(*given, calls=attributes["calls"], results=[Spec(result.shape, np.int64)])[0]


def _positions(data: Tensor) -> Array:
    return np.arange(1, data.size + 1, dtype=np.int64).reshape(data.shape)


def _positions_laid_out_as(data: Array, order: Any) -> Array:
    # A ufunc lays out its result in the very order in which `ravel` reads.
    positions = np.asarray(np.isnan(data, order=order)).astype(np.int64)
    positions[...] = _positions(data)
    return positions


def moved_back(dy: Tensor, data: Tensor, sources: Tensor) -> Tensor:
    total = np.zeros_like(dy, shape=data.size + 1)
    np.add.at(total, sources, dy)
    return total[1:].reshape(data.shape)
