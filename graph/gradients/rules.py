"""Gradients of the reductions, and of the NumPy functions that run as one step."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree

from opswitch.dispatch.hooks import described
from opswitch.graph.gradients.pullbacks import PULLBACKS
from opswitch.graph.gradients.rewrites import REWRITES
from opswitch.graph.gradients.transforms import vjp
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
from opswitch.storage import Spec, Tensor

# Each element of their results is an element of the first argument, or zero.
_MOVES = {
    *(operator.getitem, np.take, np.compress, "compress", np.extract, np.delete, np.resize),
    *(np.tile, np.repeat, np.roll, np.rot90, np.fliplr, np.flipud, np.tril, np.triu, np.pad),
    *(np.diag, np.diagflat, np.diagonal, np.linalg.diagonal, np.take_along_axis),
    *(np.reshape, "reshape", np.ravel, "flatten", "copy", np.fft.fftshift, np.fft.ifftshift),
    np.lib.stride_tricks.sliding_window_view,
}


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
    args, kwargs = call.arguments(inputs)
    if moves_elements(call, args, kwargs) and not any(wanted[1:]):
        return _moved_back(dy[0], inputs, call), *[None] * len(inputs[1:])
    try:
        if call.function in PULLBACKS:
            return _by_pullback(dy, y, call, inputs, wanted)
        if isinstance(owner := getattr(call.function, "__self__", None), np.ufunc):
            call = NumPyCall(
                f"ufunc.{call.name.partition('.')[2]}", (owner, *call.args), call.kwargs
            )
        if call.function in REWRITES:
            rewritten = Calls([call._replace(function=REWRITES[call.function])])
            return _pulled_back(rewritten, wanted, dy, *inputs)
    except TypeError as error:
        raise GradientError(no_gradient(calls[0].name)) from error
    raise GradientError(no_gradient(calls[0].name))


def _by_pullback(
    dy: Any, y: Any, call: NumPyCall, inputs: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor]:
    args, kwargs = call.arguments(inputs)
    thunks = PULLBACKS[call.function](*((dy[0], y[0]) if len(y) == 1 else (dy, y)), *args, **kwargs)
    found: dict[int, Tensor] = {}
    for operand, thunk in zip(call.args, thunks, strict=False):
        if thunk and type(operand) is Operand and wanted[at := operand.position]:
            found[at] = found[at] + thunk() if at in found else thunk()
    if len(found) < sum(wanted):
        raise TypeError("an array was given by keyword or in a list")
    return [found.get(at) for at in range(len(inputs))]


def moves_elements(call: NumPyCall, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if call.function is np.pad:
        mode = (*args, kwargs.get("mode"))[2]
        return mode in ("edge", "reflect", "symmetric", "wrap") and "reflect_type" not in kwargs
    return call.function in _MOVES and bool(call.args) and isinstance(call.args[0], Operand)


def _moved_back(dy: Tensor, inputs: Sequence[Tensor], call: NumPyCall) -> Tensor:
    """The same call on the positions, counted from 1, shows where each element came from."""
    data = inputs[0]
    positions = np.arange(1, data.size + 1).reshape(data.shape)
    (sources,) = numpy_call(
        positions, *inputs[1:], calls=[call], results=[Spec(dy.shape, positions.dtype)]
    )
    total = np.zeros_like(dy, shape=data.size + 1)
    np.add.at(total, sources, dy)
    return total[1:].reshape(data.shape)


def _pulled_back(
    function: Callable[..., Any], wanted: Sequence[bool], dy: Sequence[Tensor], *inputs: Tensor
) -> list[Tensor]:
    def of_wanted(*chosen: Tensor) -> list[Any]:
        rest = iter(chosen)
        given = [next(rest) if w else x for x, w in zip(inputs, wanted, strict=True)]
        return optree.tree_leaves(function(*given))

    chosen = [x for x, w in zip(inputs, wanted, strict=True) if w]
    found = iter(vjp(of_wanted, *chosen)[1](list(dy)))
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
