"""From a symbol's nodes to the operations that compute the wanted outputs."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from opswitch.formats.mxnet.reader.expectations import Pattern, expected_of
from opswitch.formats.mxnet.reader.network import Operation, Source
from opswitch.formats.mxnet.reader.symbol import Node, Output, variable
from opswitch.formats.mxnet.reader.unsized import Unsized, not_inferred
from opswitch.formats.mxnet.reader.vocabulary import (
    Translation,
    is_replaced,
    known_names,
    translation_of,
)
from opswitch.formats.ordering import needed, running_order
from opswitch.runtime.errors import InvalidOption, InvalidValue, UnknownOperator, citing, nearest

# Each layer of a transformer spreads the same mask over its heads with these. Once is enough.
_SHARED = frozenset({"broadcast_axis", "expand_dims", "Reshape"})


class Use(NamedTuple):
    """A variable in the place of a layer's parameter, and the shapes that it may have there."""

    slot: str
    layer: str
    shapes: list[Pattern]


def named_outputs(nodes: Sequence[Node], names: Iterable[str]) -> tuple[Output, ...]:
    """Outputs by a node's name, or as MXNet's `get_internals` names them: `fc1_output`."""
    positions = {node.name: position for position, node in enumerate(nodes)}

    def find(name: str) -> Output:
        if name in positions:
            return Output(positions[name], 0)
        parts = re.fullmatch(r"(.*)_output([0-9]{0,9})", name)
        if parts and parts[1] in positions:
            return Output(positions[parts[1]], int(parts[2] or 0))
        raise InvalidOption(f"'outputs' must name nodes, got {name!r}.{nearest(name, positions)}")

    return tuple(map(find, names))


def _refuse_unknown(nodes: Iterable[Node]) -> None:
    known, unknown = known_names(), defaultdict(list)
    for node in nodes:
        if not node.is_variable and node.op not in known:
            unknown[node.op].append(node.name)
    if unknown:
        listed = ", ".join(f"{op!r} (first at node {at[0]!r})" for op, at in unknown.items())
        raise UnknownOperator(
            f"it uses unknown operators: {listed}. Register them with @opswitch.operator, or end "
            "the model before them with outputs=..."
        )


class Builder:
    """The operations for `heads`, and the variables that they read, in the order of first use."""

    def __init__(self, nodes: Sequence[Node], heads: Sequence[Output]) -> None:
        self.operations: list[Operation] = []
        self.variables: dict[str, Node] = {}
        self.uses: defaultdict[str, list[Use]] = defaultdict(list)
        self._nodes, self._unsized = nodes, Unsized(self.operations)
        # By the position of each node so far: its operation's position and its number of outputs.
        self._placed: dict[int, tuple[int, int]] = {}
        self._channels: dict[Source, int | None] = {}
        # The position of each operation, by what it computes.
        self._recipes: dict[Hashable, int] = {}
        sources = needed([x.node for x in heads], lambda at: [x.node for x in nodes[at].inputs])
        order = running_order(sources, lambda at: f"node {nodes[at].name!r}")
        # Depth first is MXNet's order of the inputs.
        for node in (nodes[position] for position in sources if nodes[position].is_variable):
            self.variables.setdefault(node.name, node)
        _refuse_unknown(nodes[position] for position in order)
        for position in order:
            if not (node := nodes[position]).is_variable:
                with citing(f"node {node.name!r} ({node.op})"):
                    self._add(position, node, translation_of(node))
        self.heads = tuple(map(self._source, heads))
        for origin in filter(None, map(self._unsized.origin, self.heads)):
            raise not_inferred(origin)

    def _source(self, output: Output) -> Source:
        node = self._nodes[output.node]
        operation, count = self._placed.get(output.node, (0, 1))
        if output.number >= count:
            raise InvalidValue(
                f"output {output.number} of node {node.name!r} is read, but it has only {count}"
            )
        return node.name if node.is_variable else (operation, output.number)

    def _add(self, position: int, node: Node, translation: Translation) -> None:
        sources = list(map(self._source, node.inputs))
        # What is known of an operator by its name does not hold for a user's own.
        op = "Custom" if is_replaced(node.op) else node.op
        expected = expected_of(op, translation.attrs, list(map(self._channels.get, sources)))
        for at, (slot, shapes) in enumerate(expected.parameters.items(), 1):
            if at == len(sources):
                # Files from before MXNet 0.9 leave out BatchNorm's moving statistics.
                implied = f"{node.name}_{slot}" if node.name else slot
                self.variables.setdefault(implied, variable(implied))
                sources.append(implied)
            if sources and isinstance(name := sources[at], str):
                self.uses[name].append(Use(slot, f"{node.op} {node.name!r}", shapes))
        schema = translation.schema
        least = max(len(schema.inputs) - len(schema.optional), bool(schema.variadic))
        most = len(sources) if schema.variadic else len(schema.inputs)
        if not least <= len(sources) <= most:
            wanted = f"at least {least}" if len(sources) < least else f"at most {most}"
            raise InvalidValue(f"it must have {wanted} inputs, got {len(sources)}")
        cited = [
            f"{schema.input_name(at)}={name!r}"
            for at, name in enumerate(sources[:8])
            if isinstance(name, str)
        ]
        citation = f"node {node.name!r}" + f" ({', '.join(cited)})" * bool(cited)
        operation = Operation(
            node.name, op, translation.run, translation.attrs, tuple(sources), citation
        )
        recipe = (op, operation.inputs, *operation.attrs.values()) if op in _SHARED else position
        if recipe not in self._recipes:
            self._unsized.append(operation, len(expected.parameters))
            self._recipes[recipe] = len(self.operations) - 1
        self._placed[position] = self._recipes[recipe], translation.output_count
        self._channels[self._recipes[recipe], 0] = expected.channels
