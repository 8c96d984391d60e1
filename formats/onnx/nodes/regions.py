"""A branch or a loop of a model as a region. One that no driver could run is `Blocked`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opswitch.dispatch import hooks
from opswitch.formats.onnx.nodes.values import Blocked, as_operand
from opswitch.graph.ir import Slot
from opswitch.graph.passes.regions.scripts import is_native
from opswitch.graph.tracing.errors import tentative
from opswitch.graph.tracing.paths import Exploration, region_for
from opswitch.graph.tracing.tracer import Tracer
from opswitch.operators.primitives.control import region
from opswitch.runtime.errors import OpswitchError
from opswitch.storage import Spec, Tensor

#: Takes `fork`, which answers a traced condition, and the carried values. It says whether it
#: repeats, and gives the next carried values if it does, and otherwise the results.
Pass = Callable[..., tuple[bool, Sequence[Any]]]


def as_region(one_pass: Pass, first: Sequence[Any] = (), trips: int = 1) -> tuple[Tensor, ...]:
    tracer = _tracer()
    given = _slots(tracer, first)
    carried = [Slot(slot.spec) for slot in given]
    root = _explored(tracer, one_pass, carried).block()
    ends = [each for each in root.walk() if not each.arms]
    results = next(each.outputs for each in ends if not each.repeats)
    for end in ends:
        if [x.spec for x in end.outputs] != [x.spec for x in (carried if end.repeats else results)]:
            raise Blocked
    body = region_for(tracer, root, carried, trips, None)
    if not is_native(body):
        raise Blocked
    inputs = *given, *body.parameters[len(carried) :]
    return region(*map(tracer.value_of, inputs), body=body)  # type: ignore[no-any-return]


def specs_given_by(run: Callable[..., Sequence[Any]], specs: Sequence[Spec]) -> list[Spec]:
    """By a trace that is dropped."""
    slots = [*map(Slot, specs)]
    path = _explored(_tracer(), lambda _, *values: (False, run(*values)), slots)
    return [slot.spec for slot in path.root.outputs]


def _tracer() -> Tracer:
    """Under a gradient, the model's own values decide."""
    if type(tracer := hooks.trace_for(())) is not Tracer or hooks.tape_level.get() > tracer.level:
        raise Blocked
    return tracer


def _slots(tracer: Tracer, values: Sequence[Any]) -> list[Slot]:
    """A sequence or an optional has no place in a region."""
    if not all(hasattr(each, "dtype") and each.dtype.kind in "biuf" for each in values):
        raise Blocked
    return [tracer.slot_of(as_operand(each)) for each in values]


def _explored(tracer: Tracer, one_pass: Pass, carried: Sequence[Slot]) -> Exploration:
    exploration = Exploration(tracer, carried)

    def fork(condition: Tensor) -> bool:
        is_flag = condition.dtype == np.bool_ and condition.shape == ()
        flag = condition if is_flag else as_operand(condition).reshape(()).astype(bool)
        return exploration.fork(tracer.slot_of(flag))

    while exploration.start_path():
        try:
            with tentative():
                repeats, values = one_pass(fork, *map(tracer.value_of, carried))
            exploration.piece.outputs, exploration.piece.repeats = _slots(tracer, values), repeats
        except (OpswitchError, ValueError):
            # A path may well be wrong for inputs on which it is never taken.
            raise Blocked from None
        finally:
            exploration.end_path()
    return exploration
