"""Joining the native calls of neighbouring steps, so that no Python code runs between them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opswitch.graph.execution.schedule import Schedule
from opswitch.graph.ir import Slot
from opswitch.runtime.native import NativeCall, NativeCalls

# Ctrl-C and a fork wait for a whole merged call, and steps that write this much gain nothing.
_MAX_WRITTEN_BYTES = 32 << 20


class BoundStep(NamedTuple):
    """`call` does the work of the steps from this one up to `stop`, if they could be bound."""

    call: Callable[[], object] | None
    stop: int


def merged(
    schedule: Schedule, steps: Sequence[BoundStep], scans: Sequence[Sequence[Slot]]
) -> list[BoundStep]:
    """Each run of steps as one call at its first position. A scan starts a new run."""
    result, start, written = list(steps), 0, 0
    run: list[NativeCall] | None = None
    for position, (call, stop) in enumerate(steps):
        if not isinstance(call, NativeCalls):
            run = None
            continue
        outputs = schedule.steps[position].node.outputs if call.calls else ()
        written += (size := sum(slot.spec.nbytes for slot in outputs))
        if run is None or scans[position] or written > _MAX_WRITTEN_BYTES:
            start, written, joined = position, size, NativeCalls(run := [])
        run += call.calls
        result[start] = BoundStep(joined, stop)
    return result
