"""Writes in place: dropping those that nothing can see, and keeping the layouts of the rest."""

import attrs

from opswitch.dispatch.environment import Setting
from opswitch.graph.ir import Graph, Slot
from opswitch.operators.primitives.indexing import numpy_write

_ON_NUMPY = {"prefer": Setting("numpy", "a write that depends on NumPy's layouts")}


def settle_writes(graph: Graph) -> Graph:
    if not graph.exact_layouts:
        return without_needless_writes(_without_unread_scatters(graph))
    nodes = [attrs.evolve(each, settings={**each.settings, **_ON_NUMPY}) for each in graph.nodes]
    return attrs.evolve(graph, nodes=tuple(nodes))


def _without_unread_scatters(graph: Graph) -> Graph:
    """A derived gradient computes its function again, and seldom needs all of that."""
    owners, private, kept = graph.owners(), graph.private(), []
    needed = {owners.get(slot, slot) for slot in graph.outputs}
    for node in reversed(graph.nodes):
        is_scatter = node.op.operator is numpy_write and len(node.inputs) > 2
        made = {owners.get(slot, slot) for slot in (node.written if is_scatter else node.outputs)}
        is_seen = not made <= private if is_scatter else node.has_effects or node.is_guess
        if is_seen or made & needed:
            needed.update(owners.get(slot, slot) for slot in node.reads())
            kept.append(node)
    return attrs.evolve(graph, nodes=tuple(reversed(kept)))


def without_needless_writes(graph: Graph) -> Graph:
    """`y += b` becomes `y = y + b` where nothing else can see `y`, so that it can be fused."""
    private, latest, nodes = graph.private(), dict[Slot, Slot](), []
    private -= set(graph.owners().values())
    for node in graph.nodes:
        target = node.into[0][0] if node.op.primitive and node.into else None
        if any(slot in latest for slot in node.reads()):
            node = node.renamed(latest)
        is_replaced = target in private and node.into[0][1] == "write"
        if target and is_replaced and target.spec == node.outputs[0].spec:
            node, latest[target] = attrs.evolve(node, into=((None, "write"),)), node.outputs[0]
        nodes.append(node)
    outputs = tuple(latest.get(slot, slot) for slot in graph.outputs)
    return attrs.evolve(graph, nodes=tuple(nodes), outputs=outputs).pruned()
