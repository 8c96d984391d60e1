"""Finding the nodes of a file that its outputs need, and an order in which they can run."""

from collections.abc import Callable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from opswitch.runtime.errors import InvalidValue

K = TypeVar("K")


def needed(wanted: Sequence[K], sources_of: Callable[[K], Sequence[K]]) -> dict[K, Sequence[K]]:
    """The sources of each needed node. They are found depth first."""
    found, pending = {}, list(reversed(wanted))
    while pending:
        if (at := pending.pop()) not in found:
            found[at] = sources_of(at)
            pending += reversed(found[at])
    return found


def running_order(sources: Mapping[int, Sequence[int]], named: Callable[[int], str]) -> list[int]:
    # The file's own order is kept if it can be, as exporters write one that needs little memory.
    if all(source < at for at, own in sources.items() for source in own):
        return sorted(sources)
    try:
        return list(TopologicalSorter(sources).static_order())
    except CycleError as error:
        raise InvalidValue(f"{named(error.args[1][0])} depends on itself, in a cycle") from None
