"""Which kernels the steps of a network prefer, so that neither Python nor NumPy's BLAS runs."""

from collections.abc import Container, Sequence

import attrs

from opswitch.dispatch.environment import Setting
from opswitch.dispatch.settings import current_flags
from opswitch.graph.ir import Graph, Node
from opswitch.graph.passes.loops.grouping import Group, is_fusable, nodes_of
from opswitch.graph.passes.loops.products import is_layer
from opswitch.operators.dot import batch_dot, dot
from opswitch.operators.loop_layers import CONVOLUTIONS, LAYERS
from opswitch.registry.modes import FCOMPUTE
from opswitch.storage.lengths import in_a_family

# In weights, and in the results that each is used for.
_HEAVY_LAYER, _HEAVY_NETWORK, _FEW_USES = 1 << 18, 1 << 23, 256


def needs_no_compiling(parts: Sequence[Node | Group], generator: str) -> bool:
    """On one fixed shape, oneDNN runs a plain convolutional network as fast as generated code."""
    ops = {node.op for node in nodes_of(parts) if not node.op.returns_view}
    return (
        not (current_flags().prefer or in_a_family())
        and not any(isinstance(part, Group) and len(part.nodes) > 1 for part in parts)
        and any(op.operator in CONVOLUTIONS for op in ops)
        and all({x.backend for x in op.kernels if x.prepared} != {generator} for op in ops)
    )


def heavy_layers(graph: Graph) -> set[Node]:
    """Those that use each of many weights a few times, if there are enough to repay compiling.

    oneDNN waits for such weights, and generated code fetches them ahead.
    """
    sizes = {
        node: weight.size
        for node in graph.nodes
        if is_layer(graph, node) and node.op.operator in CONVOLUTIONS
        if (weight := node.reads()[1].spec).size >= _HEAVY_LAYER
        and node.outputs[0].spec.size <= _FEW_USES * weight.shape[0]
    }
    return set(sizes) if sum(sizes.values()) >= _HEAVY_NETWORK else set()


def with_preferences(graph: Graph, generator: str, only: Container[Node] | None = None) -> Graph:
    def preferring(node: Node) -> Node:
        is_asked = is_fusable(node) and (only is None or node in only)
        backend = _backend_for(graph, node, generator) if is_asked else None
        settings = {"prefer": Setting(backend, "a compiled network")}
        return attrs.evolve(node, settings=settings) if backend else node

    return attrs.evolve(graph, nodes=tuple(map(preferring, graph.nodes)))


def _backend_for(graph: Graph, node: Node, generator: str) -> str | None:
    op = node.op
    backends = [each.backend for each in op.kernels if each.prepared and each.mode is FCOMPUTE]
    if op.operator in (dot, batch_dot) and not is_layer(graph, node):
        # The threads of NumPy's BLAS would spin against those of the next step.
        return None if current_flags().prefer else next(iter(backends), None)
    is_fit = is_layer(graph, node) or (op.built_in and op.operator not in LAYERS)
    return generator if is_fit and generator in backends else None
