"""What a region's results may share with other arrays in the plain call.

A region gives copies. In Python, a loop of no trips leaves its variable bound to the very array
that it began with. So each array that a region carries has a *tag*, which says what it would be.
Where a write or a result would show the difference, the graph checks the tag.
"""

from typing import Any, NamedTuple

import attrs

from opswitch.graph.ir import Slot
from opswitch.operators.primitives.control import require
from opswitch.storage import Tensor

#: It is new, a view of an earlier array, or a new array that another variable has too. A positive
#: tag counts the region's links.
NEW, VIEW, TWICE = 0, -1, -2


class Link(NamedTuple):
    """An array from before the region: what the function holds for it, and its memory.

    is_outside: it is not the function's own, and `owner` is the graph's copy of its contents.
    """

    value: Any
    owner: Slot
    is_outside: bool = False


@attrs.frozen(eq=False)
class Origin:
    """Of one result. The results of a region share the list of links."""

    tag: Tensor
    links: list[Link]


class Sharing:
    def __init__(self) -> None:
        self.origins: dict[Slot, Origin] = {}
        #: The arguments that a region has taken for copies.
        self.linked: set[Slot] = set()
        #: By the memory that they concern. Each path of a region starts from the same ones.
        self.watched: dict[Slot, tuple[Origin, ...]] = {}

    def add(self, result: Slot, origin: Origin) -> None:
        self.origins[result] = origin
        owners = result, *(each.owner for each in origin.links)
        self.watched = self.watched | {x: (*self.watched.get(x, ()), origin) for x in owners}

    def before_write(self, owner: Slot) -> None:
        for origin in self.watched.get(owner, ()):
            require(origin.tag == NEW)

    def check_results(self, owners: list[Slot], replaced: dict[Slot, set[int]]) -> None:
        """These go to the caller, but for the tags at which a link takes a result's place."""
        given = [x for x in dict.fromkeys(owners) if x in self.origins]
        for owner in given:
            tag, links = self.origins[owner].tag, self.origins[owner].links
            seen = [
                number
                for number, (_, other, is_outside) in enumerate(links, 1)
                if is_outside or other.name is not None or other in owners or other in self.origins
            ]
            others = [x for x in given if x is not owner and self.origins[x].links is links]
            if others:
                seen = [*range(1, len(links) + 1)]
            refused = {*seen, *[VIEW] * bool(seen), *[TWICE] * bool(others)}
            for number in sorted(refused - replaced.get(owner, set())):
                require(tag != number)
