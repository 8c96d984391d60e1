"""A traced function as data: nodes in the order in which they were called."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from opswitch.dispatch.environment import Setting
from opswitch.registry.records import Attrs, Definition
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor


@attrs.frozen(eq=False)
class Slot:
    """One array of a graph. Its spec has no strides: those follow from the kernels chosen."""

    spec: Spec


@attrs.frozen
class Argument:
    """The value of a `Runtime` attribute that is a float argument of the compiled function."""

    position: int


@attrs.frozen(eq=False)
class Node:
    """One call.

    attrs: checked and complete. `runtime` holds the `Runtime` ones, as values or `Argument`s.
    into: for each output, the slot given as `out=` (or None) and its `req`.
    settings: those of `config` blocks inside the traced function.
    members: the operators that the node stands for; several after fusion.
    note: why its chain stopped short, or why it stayed float32.
    """

    name: str
    op: Definition
    inputs: tuple[Slot | None, ...]
    outputs: tuple[Slot, ...]
    attrs: Attrs
    runtime: Mapping[str, Any]
    into: tuple[tuple[Slot | None, str], ...]
    settings: Mapping[str, Setting]
    members: tuple[str, ...]
    note: str | None = None

    @property
    def written(self) -> list[Slot]:
        """The slots that it changes in place."""
        mutated = [self.inputs[position] for position in self.op.mutated_positions(self.attrs)]
        return [slot for slot in (*mutated, *(slot for slot, _ in self.into)) if slot]

    @property
    def has_effects(self) -> bool:
        return not self.outputs or bool(self.written)

    @property
    def takes_arguments(self) -> bool:
        """Whether a `Runtime` attribute changes from call to call."""
        return any(isinstance(value, Argument) for value in self.runtime.values())

    def reads(self) -> Iterator[Slot]:
        yield from filter(None, self.inputs)
        yield from (slot for slot, _ in self.into if slot)


@attrs.frozen
class Graph:
    """`inputs` maps the position of each array among the function's arguments to its slot."""

    inputs: Mapping[int, Slot]
    constants: Mapping[Slot, Tensor]
    nodes: tuple[Node, ...]
    outputs: tuple[Slot, ...]

    def readers(self) -> dict[Slot, list[Node]]:
        """For each slot, the nodes that read it, once per use."""
        found = defaultdict(list)
        for node in self.nodes:
            for slot in node.reads():
                found[slot].append(node)
        return found

    def owners(self) -> dict[Slot, Slot]:
        """For each slot that may be a view, the slot whose memory it would share."""
        found: dict[Slot, Slot] = {}
        for node in self.nodes:
            if node.op.returns_view and (source := node.inputs[0]):
                found |= dict.fromkeys(node.outputs, found.get(source, source))
        return found

    def written(self) -> set[Slot]:
        """The slots that own memory which some node changes in place."""
        owners = self.owners()
        return {owners.get(slot, slot) for node in self.nodes for slot in node.written}

    def pruned(self) -> "Graph":
        """Without the nodes and constants that neither an output nor an effect depends on."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.has_effects or not needed.isdisjoint(node.outputs):
                needed.update(node.reads())
                kept.append(node)
        constants = {slot: array for slot, array in self.constants.items() if slot in needed}
        return attrs.evolve(self, constants=constants, nodes=tuple(reversed(kept)))
