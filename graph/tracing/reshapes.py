"""Noticing when it matters whether a reshape gave a view or a copy, which its layout decides."""

from collections import defaultdict

import numpy as np

from opswitch.graph.ir import Node, Slot
from opswitch.storage import Array
from opswitch.storage.lengths import example


class Reshapes:
    """It matters once an array is written on one side of the reshape and then read on the other."""

    def __init__(self, owners: dict[Slot, Slot]) -> None:
        self._owners = owners
        #: What `seems_a_view` has said of the results of reshapes.
        self.guesses: dict[Slot, bool] = {}
        self._views: dict[Slot, Node] = {}
        self._behind: dict[Slot, frozenset[Node]] = {}
        self._made: dict[Slot, list[Node]] = defaultdict(list)
        # By owner: each reshape with the sides on which it has been written since. True is behind.
        self._written: dict[Slot, set[tuple[Node, bool]]] = defaultdict(set)

    def seems_a_view(self, slot: Slot) -> bool:
        """A guess, for a gradient, which has to know now. It holds if the owner is in C order."""
        node = self._views.get(slot)
        if node is None or not node.op.may_copy:
            return True
        assert node.inputs[0] is not None
        source = self._stand_in(node.inputs[0])
        reshaped = node.op.body(source, **example(node.attrs))
        self.guesses[slot] = np.may_share_memory(reshaped, source)
        return self.guesses[slot]

    def _stand_in(self, slot: Slot) -> Array:
        node = self._views.get(slot)
        if node is None or node.inputs[0] is None or not node.op.built_in:
            return np.empty(example(slot.spec.shape), bool)
        others = [x and np.zeros(example(x.spec.shape), x.spec.dtype) for x in node.inputs[1:]]
        made = node.op.body(self._stand_in(node.inputs[0]), *others, **example(node.attrs))
        view: Array = made[node.outputs.index(slot)] if node.op.returns_tuple else made
        return view

    def note(self, node: Node) -> None:
        if node.op.returns_view and (source := node.inputs[0]):
            self._views |= dict.fromkeys(node.outputs, node)
            behind = self._behind.get(source, frozenset())
            if node.op.may_copy:
                behind |= {node}
                self._made[self._owners.get(source, source)].append(node)
            self._behind |= dict.fromkeys(node.outputs if behind else (), behind)
        for slot in node.written if self._made else ():
            owner, behind = self._owners.get(slot, slot), self._behind.get(slot, frozenset())
            self._written[owner] |= {(each, each in behind) for each in self._made.get(owner, ())}

    def that_matter(self, read: Slot) -> list[Node]:
        """Those on which a read of this slot depends. Each is told once."""
        owner = self._owners.get(read, read)
        if not (written := self._written.get(owner)):
            return []
        behind = self._behind.get(read, ())
        found = {node for node, side in written if side != (node in behind)}
        written -= {(node, side) for node in found for side in (False, True)}
        self._made[owner] = [node for node in self._made[owner] if node not in found]
        return sorted(found, key=lambda node: node.name)
