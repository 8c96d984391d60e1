"""A call inside `opswitch.compile` against the reference body."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opswitch.dispatch.operator import unlisted
from opswitch.graph.compile.compiled import compile
from opswitch.storage import DENSE, Tensor
from opswitch.storage.tensors import stype
from opswitch.testing._case import Case
from opswitch.testing._trial import Trial

__tracebackhide__ = True

# A step on either side of the call. Only a prepared kernel's result lives in planned memory.
_copy = unlisted(lambda data: data.copy(), {"name": "copy"})
_copy.infer_shape(lambda data: data)
_copy.fcompute(lambda _: lambda data, out: np.copyto(out, data), prepared=True, backend="numpy")


def check_compiled(case: Case) -> None:
    if not shapes_are_known(case):
        return
    present = [position for position, each in enumerate(case.inputs) if each is not None]
    _check(case, "the compiled call", present, between_steps=False)
    # As in a model: weights are packed and folded, and the rest lives in planned memory.
    changing = [at for at in present if at == present[0] or at in case.request.mutated]
    _check(case, "the compiled call, between other steps,", changing, between_steps=True)


def shapes_are_known(case: Case) -> bool:
    """Without a shape rule a graph runs the body on zeros, and refuses a call if that misleads."""
    try:
        planned = case.request.outputs
    except Exception:
        return False
    return [spec.shape for spec in planned] == [each.shape for each in case.expected.outputs]


def _check(case: Case, culprit: str, passed: Sequence[int], between_steps: bool) -> None:
    constants = case.fresh()

    def step(value: Tensor) -> Tensor:
        return _copy(value) if between_steps and stype(value) is DENSE else value

    @partial(compile, fullgraph=True)
    def compiled(*arguments: Tensor) -> Any:
        inputs = list(constants)
        for position, value in zip(passed, arguments, strict=True):
            inputs[position] = value if position in case.request.mutated else step(value)
        result = case.op.operator(*inputs, **case.attrs)
        if case.op.returns_tuple:
            return tuple(map(step, result))
        return None if result is None else step(result)

    Trial(case, culprit, lambda inputs: compiled(*(inputs[at] for at in passed))).check_twice()
