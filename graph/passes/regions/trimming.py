"""Dropping the results of regions that nothing reads, and all that only they need."""

from collections.abc import Sequence, Set
from itertools import compress

import attrs

from opswitch.graph.ir import Graph, Node, Slot
from opswitch.graph.regions import Block, Region, checks_an_index, region_of


def trim_regions(graph: Graph) -> Graph:
    if not any(map(region_of, graph.nodes)):
        return graph
    return attrs.evolve(graph, nodes=_needed(graph.nodes, {*graph.outputs})).pruned()


def _needed(nodes: Sequence[Node], needed: set[Slot]) -> tuple[Node, ...]:
    """`needed` gains what they read."""
    kept = []
    for node in reversed(nodes):
        if body := region_of(node):
            node = _trimmed(node, body, needed)
        is_kept = node.has_effects or node.is_guess or checks_an_index(node)
        if is_kept or not needed.isdisjoint(node.outputs):
            needed.update(node.reads())
            kept.append(node)
    return tuple(reversed(kept))


def _trimmed(node: Node, body: Region, needed: Set[Slot]) -> Node:
    results, carried = [slot in needed for slot in node.outputs], [False] * body.carried

    def block_of(block: Block, read: set[Slot]) -> Block:
        arms = tuple([block_of(arm, read) for arm in block.arms])
        mask = [True] if arms else carried if block.repeats else results
        read.update(outputs := tuple(compress(block.outputs, mask)))
        return Block(_needed(block.nodes, read), outputs, arms, block.repeats)

    while True:
        root = block_of(body.root, read := set[Slot]())
        used = [slot in read for slot in body.parameters]
        if used[: body.carried] == carried:
            break
        carried = used[: body.carried]
    made = attrs.evolve(
        body,
        parameters=tuple(compress(body.parameters, used)),
        carried=sum(carried),
        root=root,
        results=tuple(compress(body.results, results)),
    )
    return attrs.evolve(
        node,
        inputs=tuple(compress(node.inputs, used)),
        outputs=tuple(compress(node.outputs, results)),
        into=tuple(compress(node.into, results)),
        attrs={**node.attrs, "body": made},
    )
