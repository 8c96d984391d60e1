"""Joining a loop with the products around it: a layer and its epilogue, and attention."""

from itertools import accumulate
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch.operator import Operator
from opswitch.dispatch.settings import current_flags
from opswitch.graph.ir import Graph, Node, Slot
from opswitch.graph.passes.costs import is_plain
from opswitch.graph.passes.loops.grouping import helper
from opswitch.operators.arrays.dot import batch_dot, dot
from opswitch.operators.fused.loop import Loop, loop
from opswitch.operators.fused.loop_layers import (
    INT8_LAYERS,
    LAYERS,
    Layer,
    attention,
    carried_values,
    int8_layer_loop,
    layer_loop,
)
from opswitch.operators.fused.quantized import (
    int8_convolution_sums,
    int8_fully_connected_sums,
    packed_fully_connected,
)
from opswitch.operators.primitives.transposing import transpose
from opswitch.storage import Spec


def _is_float32(node: Node) -> bool:
    """Whether it is a plain call on float32 arrays that writes to none."""
    is_single = all(slot.spec.dtype == np.float32 for slot in (*node.reads(), *node.outputs))
    return is_single and is_plain(node) and not node.has_effects


def _can_be_generated(graph: Graph, layer: Node) -> bool:
    """Its weights must be constants, which are packed once."""
    if layer.op.operator in (
        int8_convolution_sums,
        int8_fully_connected_sums,
        packed_fully_connected,
    ):
        is_fit = layer.outputs[0].spec.dtype.itemsize == 4 and is_plain(layer)
    else:
        is_fit = layer.op.operator in LAYERS and _is_float32(layer)
    return is_fit and not layer.has_effects and layer.inputs[1] in graph.constants


def _is_like(sums: Slot, result: Slot, maker: Node) -> bool:
    """A float layer's loop keeps its dtype, so that it can also run in place after oneDNN."""
    is_whole = maker.op.operator in INT8_LAYERS
    return sums.spec.shape == result.spec.shape if is_whole else sums.spec == result.spec


def with_epilogues(graph: Graph) -> Graph:
    joiner = _Joiner(graph)
    for node in graph.nodes if current_flags().conv_opt else ():
        program = node.attrs["program"] if node.op.operator is loop else None
        is_simple = program and not (program.writes or program.tables() or program.is_sequential)
        if program and is_simple and len(program.outputs) == 1:
            joiner.join(node)
    nodes = [new for old in graph.nodes for new in joiner.replaced.get(old, [old])]
    return attrs.evolve(graph, nodes=tuple(nodes))


class _Joiner:
    """A joined call runs where its last member did."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._readers = graph, graph.readers()
        self._makers = {slot: node for node in graph.nodes for slot in node.outputs}
        writes = accumulate(node.has_effects for node in graph.nodes)
        self._writes_before = dict(zip(graph.nodes, writes, strict=True))
        self.replaced: dict[Node, list[Node]] = {}

    def join(self, node: Node) -> None:
        (result,), inputs = node.outputs, node.reads()
        for at, slot in enumerate(inputs):
            maker = self._makers.get(slot)
            if not (maker and self._only_reader(maker) is node and _is_like(slot, result, maker)):
                continue
            program: Loop = node.attrs["program"].with_first(at)
            others, later = [*inputs[:at], *inputs[at + 1 :]], self._only_reader(node)
            if _can_be_generated(self._graph, maker) and not program.axes:
                layer = Layer(maker.op.operator, tuple(maker.attrs.items()))
                operands = [*maker.inputs, *others]
                joined = int8_layer_loop if layer.op in INT8_LAYERS else layer_loop
                return self._replace([maker, node], joined, operands, program, layer=layer)
            if later and _is_attention(maker, program, later, result):
                return self._attend([maker, node, later], others, program)
        return None

    def _only_reader(self, node: Node) -> Node | None:
        (result, *_), writes = node.outputs, self._writes_before
        readers = self._readers[result]
        if len(readers) != 1 or result in self._graph.outputs or node in self.replaced:
            return None
        return readers[0] if writes[node] == writes[readers[0]] else None

    def _attend(self, members: list[Node], others: list[Slot], program: Loop) -> None:
        scores, _, mix = members
        views, operands = [], []
        for product, at in ((scores, 0), (scores, 1), (mix, 1)):
            operands.append(slot := product.reads()[at])
            if product.attrs[("transpose_a", "transpose_b")[at]]:
                *batch, rows, columns = slot.spec.shape
                operands[-1] = Slot(Spec((*batch, columns, rows), slot.spec.dtype))
                axes = (*range(len(batch)), len(batch) + 1, len(batch))
                view = helper(product, transpose, [slot], operands[-1], axes=axes)
                views.append(attrs.evolve(view, members=("transpose",)))
        self._replace(members, attention, [*operands, *others], program)
        self.replaced[mix][:0] = views

    def _replace(
        self, members: list[Node], op: Operator[..., Any], inputs: Any, program: Loop, **more: Any
    ) -> None:
        first, last = members[0], members[-1]
        made = helper(first, op, inputs, last.outputs[0], program=program, **more)
        names = tuple(name for each in members for name in each.members)
        self.replaced |= {each: [] for each in members}
        self.replaced[last] = [attrs.evolve(made, members=names, note=None)]


def _is_attention(scores: Node, program: Loop, mix: Node, weights: Slot) -> bool:
    ndim = weights.spec.ndim

    def is_product(node: Node) -> bool:
        ranks = {slot.spec.ndim for slot in node.reads()}
        is_stacked = node.op.operator is batch_dot or (node.op.operator is dot and ndim == 2)
        return is_stacked and ranks == {ndim} and _is_float32(node)

    return (
        is_product(scores)
        and is_product(mix)
        and mix.inputs[0] is weights
        and not mix.attrs["transpose_a"]
        and program.axes == (ndim - 1,)
        and carried_values(program) is not None
    )
