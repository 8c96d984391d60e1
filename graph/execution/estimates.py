"""The time of a step in microseconds, from shapes alone. It serves to rank a plan's steps."""

import math

import attrs

from opswitch.dispatch.operator import definition_of
from opswitch.graph.ir import Node
from opswitch.graph.regions import region_of
from opswitch.graph.tracing.work import elements, is_dense, products
from opswitch.operators.fused.loop import extent_of, loop
from opswitch.operators.fused.loop_layers import attention, int8_layer_loop, layer_loop
from opswitch.registry.costs import Work, on_numpy
from opswitch.storage.lengths import example

# Of starting a step, and the passes over an array that a fused instruction is worth.
_START, _PER_INSTRUCTION = 1.0, 0.3


def estimate(node: Node) -> float:
    if body := region_of(node):
        return _START + body.trips * sum(estimate(x) - _START for x in body.flat.nodes)
    if node.op.returns_view:
        return _START
    if multiplications := is_dense(node) and _with_fused_products(node):
        return _START + on_numpy(Work(0, products=multiplications)).run
    if node.op.operator is loop:
        program = node.attrs["program"]
        shape = extent_of(program, [example(slot.spec) for slot in node.reads()]).shape
        passes = max(_PER_INSTRUCTION * len(program.instructions), 1)
        return _START + passes * on_numpy(Work(math.prod(shape))).run
    return _START + on_numpy(Work(elements(node))).run


def _with_fused_products(node: Node) -> int:
    if node.op.operator is attention:
        query, key, *_, result = (example(slot.spec) for slot in (*node.reads(), *node.outputs))
        return int((query.size + result.size) * key.shape[-1])
    if node.op.operator in (layer_loop, int8_layer_loop):
        layer = node.attrs["layer"]
        inputs = node.inputs[: layer.inputs]
        node = attrs.evolve(node, op=definition_of(layer.op), attrs=layer.attrs, inputs=inputs)
    return products(node)
