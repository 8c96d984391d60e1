"""Joining a loop with the products around it: a layer and its epilogue, and attention."""

from itertools import accumulate
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch.operator import Operator
from opswitch.graph.ir import Graph, Node, Slot
from opswitch.graph.passes.loops.grouping import helper
from opswitch.operators.dot import batch_dot, dot
from opswitch.operators.loop import Loop, loop
from opswitch.operators.loop_layers import LAYERS, Layer, attention, carried_values, layer_loop
from opswitch.operators.recurrent import recurrent
from opswitch.operators.slicing import transpose
from opswitch.storage import DENSE, Spec


def is_plain(node: Node) -> bool:
    """Whether it is a call on dense float32 arrays that nobody has given settings or a kernel."""
    specs = [slot.spec for slot in (*node.reads(), *node.outputs)]
    is_single = all(each.stype is DENSE and each.dtype == np.float32 for each in specs)
    return is_single and not (node.has_effects or node.settings or node.op.has_own_kernel)


def has_weights(graph: Graph, node: Node) -> bool:
    """Whether it is a layer whose weights can be packed once."""
    return node.op.operator in (*LAYERS, recurrent) and node.inputs[1] in graph.constants


def is_layer(graph: Graph, node: Node) -> bool:
    """Whether it is one that can be generated."""
    return node.op.operator in LAYERS and has_weights(graph, node) and is_plain(node)


def with_products(graph: Graph, takes_layers: bool) -> Graph:
    joiner = _Joiner(graph)
    for node in graph.nodes:
        program = node.attrs["program"] if node.op.operator is loop else None
        if program and len(program.outputs) == 1 and not (program.writes or program.tables()):
            joiner.join(node, takes_layers)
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

    def join(self, node: Node, takes_layers: bool) -> None:
        (result,), inputs = node.outputs, node.reads()
        for at, slot in enumerate(inputs):
            maker = self._makers.get(slot)
            if not (maker and self._only_reader(maker) is node and slot.spec == result.spec):
                continue
            program: Loop = node.attrs["program"].with_first(at)
            others, later = [*inputs[:at], *inputs[at + 1 :]], self._only_reader(node)
            if takes_layers and is_layer(self._graph, maker) and not program.axes:
                layer = Layer(maker.op.operator, tuple(maker.attrs.items()))
                operands = [*maker.inputs, *others]
                return self._replace([maker, node], layer_loop, operands, program, layer=layer)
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
        return is_stacked and ranks == {ndim} and is_plain(node)

    return (
        is_product(scores)
        and is_product(mix)
        and mix.inputs[0] is weights
        and not mix.attrs["transpose_a"]
        and program.axes == (ndim - 1,)
        and carried_values(program) is not None
    )
