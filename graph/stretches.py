"""Joining neighbouring steps, so that the interpreter does not run between them.

After a kernel the interpreter's own data is out of cache, and a step's few lines of Python take
10 to 25 µs. That is a tenth of a small network's time.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opswitch.graph.ir import Slot
from opswitch.graph.schedule import Schedule
from opswitch.registry.records import Joinable

# Ctrl-C and a fork wait for a whole stretch, and steps that write this much gain nothing.
_MAX_WRITTEN_BYTES = 32 << 20


class Stretch(NamedTuple):
    """The steps from one position up to `stop`."""

    steps: Joinable
    stop: int


def find_stretches(
    schedule: Schedule,
    bound: Sequence[Callable[[], object] | None],
    scans: Sequence[Sequence[Slot]],
) -> dict[int, Stretch]:
    """The runs of steps that can be joined, by their first position. A scan starts a new one."""
    stretches: dict[int, Stretch] = {}
    start = written = 0
    for position, step in enumerate(bound):
        if not isinstance(step, Joinable):
            continue
        size = sum(schedule.specs[slot].nbytes for slot in schedule.steps[position].node.outputs)
        last, joined = stretches.get(start), None
        fits = written + size <= _MAX_WRITTEN_BYTES
        if last and last.stop == position and fits and not scans[position]:
            joined = last.steps.joined(step)
        if joined is None:
            start, written = position, 0
        stretches[start] = Stretch(joined or step, position + 1)
        written += size
    return stretches
