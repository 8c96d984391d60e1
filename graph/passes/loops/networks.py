"""Which kernels the steps of a network prefer, so that neither Python nor NumPy's BLAS runs."""

from collections.abc import Sequence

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


def needs_no_compiling(parts: Sequence[Node | Group], generator: str) -> bool:
    """On one fixed shape, oneDNN runs a plain convolutional network as fast as generated code."""
    ops = {node.op for node in nodes_of(parts) if not node.op.returns_view}
    return (
        not (current_flags().prefer or in_a_family())
        and not any(isinstance(part, Group) and len(part.nodes) > 1 for part in parts)
        and any(op.operator in CONVOLUTIONS for op in ops)
        and all({x.backend for x in op.kernels if x.prepared} != {generator} for op in ops)
    )


def with_preferences(graph: Graph, generator: str) -> Graph:
    def preferring(node: Node) -> Node:
        backend = _backend_for(graph, node, generator) if is_fusable(node) else None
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
