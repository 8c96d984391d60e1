"""Putting the operators that have native kernels and fusions in the place of primitives."""

import attrs

from opswitch.dispatch.environment import Setting
from opswitch.dispatch.operator import definition_of
from opswitch.graph.ir import Graph, Node, Slot
from opswitch.operators.primitives.spelling import spelling

_ON_NUMPY = {"prefer": Setting("numpy", "a write that depends on NumPy's layouts")}


def respell(graph: Graph) -> Graph:
    if graph.exact_layouts:
        nodes = [
            attrs.evolve(each, settings={**each.settings, **_ON_NUMPY}) for each in graph.nodes
        ]
        return attrs.evolve(graph, nodes=tuple(nodes))
    graph = without_needless_writes(graph)
    return attrs.evolve(graph, nodes=tuple(map(_respelt, graph.nodes)))


def as_written(graph: Graph, traced: Graph) -> Graph:
    """With the primitives of `traced` back, since a spelling may hold at only some lengths."""
    calls = {node.outputs: node for node in without_needless_writes(traced).nodes}

    def restored(node: Node) -> Node:
        own = calls.get(node.outputs, node)
        is_same_call = (node.op, node.inputs) == (_respelt(own).op, own.inputs)
        return attrs.evolve(node, op=own.op, attrs=own.attrs) if is_same_call else node

    return attrs.evolve(graph, nodes=tuple(map(restored, graph.nodes)))


def _respelt(node: Node) -> Node:
    if not node.op.primitive or node.has_effects:
        return node
    found = spelling(node.op, [slot.spec for slot in node.inputs if slot], node.attrs)
    return attrs.evolve(node, op=definition_of(found.op), attrs=found.attrs) if found else node


def without_needless_writes(graph: Graph) -> Graph:
    """`y += b` becomes `y = y + b` where nothing else can see `y`, so that it can be fused."""
    private, latest, nodes = graph.private(), dict[Slot, Slot](), []
    private -= set(graph.owners().values())
    for node in graph.nodes:
        target = node.into[0][0] if node.op.primitive and node.into else None
        if any(slot in latest for slot in node.reads()):
            node = node.renamed(latest)
        if target and target in private and node.into[0][1] == "write":
            node, latest[target] = attrs.evolve(node, into=((None, "write"),)), node.outputs[0]
        nodes.append(node)
    outputs = tuple(latest.get(slot, slot) for slot in graph.outputs)
    return attrs.evolve(graph, nodes=tuple(nodes), outputs=outputs).pruned()
