"""Gradients of the reductions, and of the NumPy functions that run as one step."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree

from opswitch.dispatch.hooks import described
from opswitch.graph.gradients.moves import moved_back, moved_input, sources_of
from opswitch.graph.gradients.pullbacks import PULLBACKS
from opswitch.graph.gradients.rewrites import REWRITES
from opswitch.graph.gradients.transforms import pulled_at_once
from opswitch.graph.tracing.lowering.steps import changed_copy
from opswitch.graph.tracing.tracer import without_layout
from opswitch.operators.primitives.calls import (
    Calls,
    NumPyCall,
    Operand,
    numpy_call,
)
from opswitch.operators.primitives.derivatives import no_gradient
from opswitch.operators.reduction_gradients import backward_sum
from opswitch.operators.reductions import reduced_shape
from opswitch.runtime.errors import GradientError
from opswitch.storage import Tensor

# Unless a step moves elements, these change its float result by no more than rounding.
_ABOUT_STORAGE = ("casting", "device", "dtype", "order", "signature", "subok")


def reduce_gradient(
    dy: Tensor, y: Tensor, data: Tensor, *, function: Any, axes: Any, initial: Any, **_: Any
) -> tuple[Tensor]:
    if function is np.add or not data.size:
        return (backward_sum(dy, shape=data.shape, axes=axes, dtype=data.dtype),)
    dy, y = (each.reshape(reduced_shape(data.shape, axes, True)) for each in (dy, y))
    if function is np.multiply:
        return (dy * _products_of_the_others(data, axes) * (1 if initial is None else initial),)
    # Equal elements share the gradient.
    hits = data.astype(y.dtype, copy=False) == y
    counts = np.maximum(hits.sum(axes, keepdims=True), 1).astype(dy.dtype)
    return (np.where(hits, dy / counts, 0),)


def _products_of_the_others(data: Tensor, axes: Sequence[int]) -> Tensor:
    """Dividing the whole product by each element would fail at zeros, and where it underflows."""
    last = range(-len(axes), 0)
    moved = np.moveaxis(data, axes, last)
    rows = moved.reshape(-1, math.prod(data.shape[axis] for axis in axes))
    ones = np.ones_like(rows[:, :1])
    before = np.cumprod(np.hstack([ones, rows[:, :-1]]), 1)
    after = np.cumprod(np.hstack([ones, rows[:, :0:-1]]), 1)[:, ::-1]
    return np.moveaxis((before * after).reshape(moved.shape), last, axes)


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


def _rewritten(call: NumPyCall) -> NumPyCall | None:
    """A call with the same values, which is nearer to functions that have gradients."""
    function, args, kwargs = call
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        function, args = f"ufunc.{call.name.partition('.')[2]}", (owner, *args)
    if not kwargs.keys().isdisjoint(_ABOUT_STORAGE):
        return call._replace(kwargs={k: v for k, v in kwargs.items() if k not in _ABOUT_STORAGE})
    return NumPyCall(REWRITES[function], args, kwargs) if function in REWRITES else None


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


def moves_elements(call: NumPyCall, *_: Any) -> bool:
    return moved_input({"calls": [call]}) == 0


def _pulled_back(
    function: Callable[..., Any], wanted: Sequence[bool], dy: Sequence[Tensor], *inputs: Tensor
) -> list[Tensor]:
    def of_wanted(*chosen: Tensor) -> list[Any]:
        rest = iter(chosen)
        given = [next(rest) if w else x for x, w in zip(inputs, wanted, strict=True)]
        return optree.tree_leaves(function(*given))

    chosen = [x for x, w in zip(inputs, wanted, strict=True) if w]
    found = iter(pulled_at_once(of_wanted, chosen, list(dy)))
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
