"""Which kernels the steps of a network prefer, so that neither Python nor NumPy's BLAS runs."""

from collections.abc import Iterable, Mapping, Sequence

import attrs

from opswitch.dispatch.environment import Setting
from opswitch.dispatch.settings import current_flags
from opswitch.graph.ir import Graph, Node
from opswitch.graph.passes.loops.grouping import Group, is_fusable, nodes_of
from opswitch.graph.passes.loops.products import has_weights, is_layer
from opswitch.operators.dot import batch_dot, dot
from opswitch.operators.int8 import NARROW_WEIGHT, int8_convolution, largest_weight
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


def with_preferences(graph: Graph, generator: str) -> Graph:
    chosen = {node: _backend_for(graph, node, generator) for node in graph.nodes}
    return _preferring(graph, chosen | dict.fromkeys(_large_int8_layers(graph), generator))


def with_heavy_layers_generated(graph: Graph, generator: str) -> Graph:
    """oneDNN waits for weights that it uses only a few times, and generated code fetches ahead."""
    heavy = _if_many_weights(
        node
        for node in graph.nodes
        if is_layer(graph, node) and node.op.operator in CONVOLUTIONS
        if (weight := node.reads()[1].spec).size >= _HEAVY_LAYER
        and node.outputs[0].spec.size <= _FEW_USES * weight.shape[0]
    )
    return _preferring(graph, dict.fromkeys(heavy + _large_int8_layers(graph), generator))


def _large_int8_layers(graph: Graph) -> list[Node]:
    """Without VNNI, the generated kernel is the faster one for those that it takes."""
    layers = (x for x in graph.nodes if x.op.operator is int8_convolution and has_weights(graph, x))
    large = _if_many_weights(layers)
    return large if large and largest_weight() == NARROW_WEIGHT else []


def _if_many_weights(layers: Iterable[Node]) -> list[Node]:
    """The layers, if they are enough to repay compiling."""
    sizes = {node: node.reads()[1].spec.size for node in layers}
    return list(sizes) if sum(sizes.values()) >= _HEAVY_NETWORK else []


def _preferring(graph: Graph, chosen: Mapping[Node, str | None]) -> Graph:
    def preferring(node: Node) -> Node:
        if not ((backend := chosen.get(node)) and is_fusable(node)):
            return node
        return attrs.evolve(node, settings={"prefer": Setting(backend, "a compiled network")})

    return attrs.evolve(graph, nodes=tuple(map(preferring, graph.nodes)))


def _backend_for(graph: Graph, node: Node, generator: str) -> str | None:
    op = node.op
    backends = [each.backend for each in op.kernels if each.prepared and each.mode is FCOMPUTE]
    if op.operator in (dot, batch_dot) and not is_layer(graph, node):
        # The threads of NumPy's BLAS would spin against those of the next step.
        return None if current_flags().prefer else next(iter(backends), None)
    is_fit = is_layer(graph, node) or (op.built_in and op.operator not in LAYERS)
    return generator if is_fit and generator in backends else None
