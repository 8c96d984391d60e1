"""Gradients of scans, of segments, and of the NumPy functions that run as one step."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import optree

from opswitch.dispatch.hooks import described
from opswitch.graph.gradients.formulas import PULLBACKS
from opswitch.graph.gradients.moves import moved_back, moved_input, sources_of
from opswitch.graph.gradients.taping import pulled_at_once
from opswitch.graph.tracing.lowering.unlowered import changed_copy
from opswitch.graph.tracing.tracer import without_layout
from opswitch.operators.define.decompositions import DECOMPOSITIONS
from opswitch.operators.numpy.derivatives import no_gradient
from opswitch.operators.numpy.operands import grid_of
from opswitch.operators.numpy.scatters import in_segments
from opswitch.operators.primitives.calls import (
    Calls,
    NumPyCall,
    Operand,
    numpy_call,
)
from opswitch.runtime.errors import GradientError
from opswitch.storage import Tensor

# Unless a step moves elements, these change its float result by no more than rounding.
_ABOUT_STORAGE = ("casting", "device", "dtype", "order", "signature", "subok")


def step_gradient(
    dy: Sequence[Tensor],
    y: Sequence[Tensor],
    *inputs: Tensor,
    calls: Sequence[NumPyCall],
    results: Any,
    wanted: Sequence[bool] = (),
) -> Sequence[Any]:
    wanted, call = tuple(wanted or [True] * len(inputs)), calls[0]
    if len(calls) > 1 or call.function in (changed_copy, _pulled_back):
        return _when_shapes_are_known(dy, inputs, Calls(calls), wanted)
    moved = moved_input({"calls": calls})
    if moved is not None:
        # Its other inputs only choose elements.
        sources = sources_of(dy[0], inputs, {"calls": calls})
        gradient = moved_back(dy[0], inputs[moved], sources)
        return [gradient if at == moved else None for at in range(len(inputs))]
    try:
        if call.function in PULLBACKS:
            return _by_pullback(dy, y, call, inputs, wanted)
        if rewritten := _rewritten(call):
            # The forward pass has given its warnings, and branches that are not taken have none.
            with np.errstate(all="ignore"):
                return _pulled_back(Calls([rewritten]), wanted, dy, *inputs)
    except TypeError as error:
        raise GradientError(no_gradient(call.name)) from error
    raise GradientError(no_gradient(call.name))


def scan_gradient(
    dy: Tensor, y: Tensor, data: Tensor, *, function: Any, axis: int, **_: Any
) -> Sequence[Tensor]:
    """A running maximum or minimum passes its gradient to the latest of equal elements."""
    if function is np.add:
        return [np.flip(np.cumsum(np.flip(dy, axis), axis), axis)]
    if function in (np.maximum, np.minimum):
        grid, total = grid_of(data.shape), np.zeros_like(dy, order="C")
        grid[axis] = np.maximum.accumulate(np.where(data == y, grid[axis], 0), axis)
        np.add.at(total, tuple(grid), np.where(y == y, dy, 0))
        return [total]
    steps = partial(DECOMPOSITIONS["ufunc.accumulate"], function, axis=axis)
    try:
        with np.errstate(all="ignore"):
            return _pulled_back(steps, [True], [dy], data)
    except TypeError as error:
        raise GradientError(no_gradient(f"{function.__name__}.accumulate")) from error


def segments_gradient(
    dy: Tensor, y: Tensor, data: Tensor, starts: Tensor, *, function: Any, axis: int
) -> Sequence[Tensor]:
    if function not in (np.add, np.multiply, np.maximum, np.minimum):
        raise GradientError(no_gradient(f"{function.__name__}.reduceat"))
    call = NumPyCall(in_segments, (function, axis, Operand(0), Operand(1)), {})
    return _when_shapes_are_known([dy], [data, starts], Calls([call]), (True, False))


def _rewritten(call: NumPyCall) -> NumPyCall | None:
    """A call with the same values, which is nearer to functions that have gradients."""
    if call.kwargs.keys().isdisjoint(_ABOUT_STORAGE):
        return call.decomposed(finite_floats=True)
    return call._replace(kwargs={k: v for k, v in call.kwargs.items() if k not in _ABOUT_STORAGE})


def _by_pullback(
    dy: Any, y: Any, call: NumPyCall, inputs: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor]:
    (args, kwargs), pullback = call.arguments(inputs), PULLBACKS[call.function]
    thunks = pullback(*((dy[0], y[0]) if len(y) == 1 else (dy, y)), *args, **kwargs)
    operands = inspect.signature(pullback).bind(dy, y, *call.args, **call.kwargs).args[2:]
    found: dict[int, Tensor] = {}
    for operand, thunk in zip(operands, thunks, strict=False):
        if thunk and type(operand) is Operand and wanted[at := operand.position]:
            found[at] = found[at] + thunk() if at in found else thunk()
    if len(found) < sum(wanted):
        raise TypeError("an array was given in a list")
    return [found.get(at) for at in range(len(inputs))]


def _pulled_back(
    function: Callable[..., Any], wanted: Sequence[bool], dy: Sequence[Tensor], *inputs: Tensor
) -> list[Tensor]:
    found = iter(
        pulled_at_once(
            lambda *given: optree.tree_leaves(function(*given)), inputs, wanted, list(dy)
        )
    )
    return [next(found) if w else None for w in wanted]


def _when_shapes_are_known(
    dy: Sequence[Tensor], inputs: Sequence[Tensor], function: Calls, wanted: Sequence[bool]
) -> list[Tensor]:
    """A step that takes the gradient as it runs, when the masks are real arrays."""
    operands = [Operand(at) for at in range(len(inputs) + len(dy))]
    arguments = function, wanted, operands[len(inputs) :], *operands[: len(inputs)]
    specs = [without_layout(described(x)) for x, w in zip(inputs, wanted, strict=True) if w]
    found = iter(
        numpy_call(*inputs, *dy, calls=[NumPyCall(_pulled_back, arguments, {})], results=specs)
    )
    return [next(found) if w else None for w in wanted]
