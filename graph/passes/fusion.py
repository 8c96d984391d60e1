"""Finding the chains that patterns describe, and putting their rewrites in place."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import attrs

from opswitch.dispatch.patterns import Link, Match, Pattern
from opswitch.dispatch.settings import current_flags, overriding
from opswitch.graph.ir import Graph, Node, Slot
from opswitch.graph.tracing.tracer import GraphValue, Tracer, labelled
from opswitch.registry import table
from opswitch.runtime.errors import DispatchError, Unsupported


def fuse(graph: Graph, quantized: bool = False) -> Graph:
    for pattern in sorted(table.patterns, key=lambda each: -each.priority):
        if any(node.call.op in pattern.links[0].ops for node in graph.nodes):
            graph = _Pass(graph, pattern, quantized).run()
    return graph


class _Found(NamedTuple):
    link: int
    node: Node
    match: Match


class _Pass:
    """Applies one pattern throughout a graph."""

    def __init__(self, graph: Graph, pattern: Pattern, quantized: bool) -> None:
        self.graph, self.pattern, self.quantized = graph, pattern, quantized
        self.tracer = Tracer()
        self.readers, self.outputs = graph.readers(), set(graph.outputs)
        # A fused call runs where its last member did, so no write may lie between its members.
        writes_so_far = accumulate(node.has_effects for node in graph.nodes)
        self.writes_before = dict(zip(graph.nodes, writes_so_far, strict=True))
        self.replaced: dict[Node, list[Node]] = {}

    def run(self) -> Graph:
        for node in self.graph.nodes:
            if node.call.op in self.pattern.links[0].ops and node not in self.replaced:
                with overriding(node.settings):
                    self._fuse_from(node)
        nodes = [new for old in self.graph.nodes for new in self.replaced.get(old, [old])]
        return self.tracer.in_place_of(self.graph, nodes)

    def _fuse_from(self, start: Node) -> None:
        chain, why = self._grow(start)
        required = {at for at, link in enumerate(self.pattern.links) if not link.optional}
        while len(chain) > 1 and required <= {found.link for found in chain}:
            try:
                return self._replace(chain, why)
            except Unsupported as refusal:
                why = f"stops before {chain.pop().node.call.op.name}: {refusal}"
        if why:
            self.replaced[start] = [attrs.evolve(start, note=start.note or why)]

    def _grow(self, start: Node) -> tuple[list[_Found], str | None]:
        """The longest chain from `start`, and why it stopped short of the pattern's end."""
        links = self.pattern.links
        chain = [_Found(0, start, self._match(start, None, None))]
        why = _unfit(start) or self._objection(links[0], chain[0].match)
        while why is None and (first := chain[-1].link + 1) < len(links):
            last, result = chain[-1], chain[-1].node.outputs[0]
            # The links that can come next: optional ones, and the first that is not.
            end = next((at for at in range(first, len(links)) if not links[at].optional), None)
            open_links = range(first, len(links) if end is None else end + 1)
            options = [
                (at, reader)
                for reader in self.readers[result]
                for at in open_links
                if reader.call.op in links[at].ops
            ]
            if not options:
                return chain, self._out_of_order(last.node)
            at, reader = options[0]
            if (why := self._obstacle(last.node, reader)) is None:
                match = self._match(reader, last.match, result)
                why = self._objection(links[at], match)
            if why is not None:
                return chain, f"stops before {reader.call.op.name}: {why}"
            chain.append(_Found(at, reader, match))
        return chain, why

    def _out_of_order(self, node: Node) -> str | None:
        for reader in self.readers[node.outputs[0]]:
            if any(reader.call.op in link.ops for link in self.pattern.links[1:]):
                first, second = node.call.op.name, reader.call.op.name
                return f"stops before {second}: it cannot follow {first} in a chain"
        return None

    def _obstacle(self, node: Node, reader: Node) -> str | None:
        result = node.outputs[0]
        if result in self.outputs:
            return f"the result of {node.name} is an output of the graph"
        if len(others := self.readers[result]) > 1:
            names = ", ".join(other.name for other in others)
            return f"the result of {node.name} is read more than once, by {names}"
        if reader in self.replaced:
            return f"{reader.name} is part of another chain"
        if reason := _unfit(reader):
            return reason
        if self.writes_before[reader] != self.writes_before[node]:
            return "an array is changed in place between them"
        return "they run under different settings" if reader.settings != node.settings else None

    def _objection(self, link: Link, match: Match) -> str | None:
        if not match.flags.conv_opt:
            return "fusion is switched off (conv_opt)"
        return (link.unless and link.unless(match)) or None

    def _match(self, node: Node, previous: Match | None, carried: Slot | None) -> Match:
        slots = [None if slot is carried else slot for slot in node.inputs]
        return Match(
            op=node.call.op.name,
            inputs=tuple(slot and GraphValue(self.tracer, slot) for slot in slots),
            constants=tuple(slot and self.graph.constants.get(slot) for slot in slots),
            attrs={**node.call.attrs, **node.runtime},
            output=node.outputs[0].spec,
            previous=previous,
            position=node.inputs.index(carried) if carried else None,
            flags=current_flags(),
            quantized=self.quantized,
        )

    def _replace(self, chain: Sequence[_Found], why: str | None) -> None:
        matches = {found.link: found.match for found in chain}
        first, last = chain[0].node, chain[-1].node
        self.tracer.nodes = []
        with self.tracer.recording(), labelled(name=first.name, source=first.source):
            result = self.pattern.rewrite(*map(matches.get, range(len(self.pattern.links))))
        made = self.tracer.nodes
        wanted = last.outputs[0].spec
        if (
            not made
            or made[-1].outputs != (getattr(result, "slot", None),)
            or result.spec != wanted
        ):
            raise DispatchError(
                f"the fusion {table.place_of(self.pattern.rewrite)} must return the result of its "
                f"last operator call, which must be {wanted}, got {result!r}"
            )
        members = tuple(member for found in chain for member in found.node.members)
        *helpers, main = (attrs.evolve(n, settings=first.settings) for n in made)
        self.replaced |= {found.node: [] for found in chain}
        self.replaced[last] = [
            *helpers,
            attrs.evolve(main, outputs=last.outputs, members=members, note=why),
        ]


def _unfit(node: Node) -> str | None:
    if not node.op.pure:
        return f"{node.name} is not pure"
    if node.has_effects:
        return f"{node.name} changes an array in place"
    if node.raises_float_errors:
        return f"np.errstate asks for the errors of {node.name}"
    if len(node.outputs) > 1:
        return f"{node.name} has several outputs"
    return f"an attribute of {node.name} changes between calls" if node.takes_arguments else None
