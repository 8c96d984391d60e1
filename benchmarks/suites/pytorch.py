"""Operators inside PyTorch, forward and backward, against its eager and compiled code."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

import opswitch as osw
from benchmarks import torch_operators
from benchmarks.formulas import FORMULAS, arguments, as_operator
from benchmarks.timing import (
    Result,
    against_fastest,
    geometric_mean,
    interleave,
    race,
    require_agreement,
)
from tests.graph.derivation.irregular import calls

EAGER, COMPILED = "eager PyTorch", "`torch.compile`"


def _step(function: Callable[..., Any], arrays: Sequence[Any]) -> Callable[[], list[Any]]:
    tensors = [torch.tensor(each, requires_grad=each.dtype.kind == "f") for each in arrays]
    floats, y = [each for each in tensors if each.requires_grad], function(*tensors)
    dy = torch.tensor(np.random.default_rng(1).standard_normal(y.shape), dtype=y.dtype)

    def step() -> list[Any]:
        y = function(*tensors)
        return [y.detach(), *torch.autograd.grad(y, floats, dy)]

    return step


def _times(name: str, ours: Any, theirs: Any, arrays: Sequence[Any], **attributes: Any) -> Any:
    torch.compiler.reset()
    functions = {"opswitch": osw.to_torch(ours), EAGER: theirs, COMPILED: torch.compile(theirs)}
    steps = {who: _step(partial(each, **attributes), arrays) for who, each in functions.items()}
    for peer in (EAGER, COMPILED):
        require_agreement(f"{name}, against {peer}", steps["opswitch"](), steps[peer]())
    return interleave(steps, rounds=9, burst=0.02, rest=0.01)


def _swish(x: Any) -> Any:
    return x / (1 + np.exp(-x))


def _hand_wrapped() -> Any:
    """The same NumPy body, with its gradient in PyTorch's own functions."""

    @torch.library.custom_op("bench::swish", mutates_args=())
    def swish(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(_swish(x.detach().numpy()))

    def gradient(ctx: Any, dy: torch.Tensor) -> torch.Tensor:
        (x,) = ctx.saved_tensors
        return dy * (sigmoid := x.sigmoid()) * (1 + x * (1 - sigmoid))

    swish.register_autograd(
        gradient, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
    )
    return swish


def run() -> Iterator[Result]:
    times = {
        name: _times(name, as_operator(name), torch_operators.formula(name), arguments(name))
        for name in FORMULAS
    }
    for name, call in calls().items():
        if theirs := torch_operators.IRREGULAR.get(name):
            times[name] = _times(name, call.operator(), theirs, call.inputs, **call.attributes)
    yield from (against_fastest(f"`{name}`", each) for name, each in times.items())
    for peer in (EAGER, COMPILED):
        pairs = [{who: each[who] for who in ("opswitch", peer)} for each in times.values()]
        rows = [against_fastest("", each) for each in pairs]
        yield geometric_mean(f"These {len(rows)} operators, geometric mean", rows)
    small = [np.linspace(-2, 2, 64, dtype="f4")]
    ours = _step(osw.to_torch(osw.operator(_swish, derive=True)), small)
    peers = {"a hand-written `custom_op`": _step(_hand_wrapped(), small)}
    yield race("Swish of 64 elements", ours, peers)
