"""The time of a step in microseconds, from shapes alone. It serves to rank a plan's steps."""

import math

from opswitch.dispatch.operator import definition_of
from opswitch.graph.ir import Node
from opswitch.graph.regions import region_of
from opswitch.graph.tracing.hazards import touched
from opswitch.operators.fused.loop import extent_of, loop
from opswitch.operators.fused.loop_layers import attention, layer_loop
from opswitch.registry.costs import Work, on_numpy
from opswitch.storage import DENSE
from opswitch.storage.lengths import example

# Of starting a step, and the passes over an array that a fused instruction is worth.
_START, _PER_INSTRUCTION = 1.0, 0.3


def estimate(node: Node) -> float:
    if body := region_of(node):
        return _START + body.trips * sum(estimate(x) - _START for x in body.flat.nodes)
    if node.op.returns_view:
        return _START
    if products := _products(node):
        return _START + on_numpy(Work(0, products=products)).run
    if node.op.operator is loop:
        program = node.attrs["program"]
        shape = extent_of(program, [example(slot.spec) for slot in node.reads()]).shape
        passes = max(_PER_INSTRUCTION * len(program.instructions), 1)
        return _START + passes * on_numpy(Work(math.prod(shape))).run
    sizes = (example(slot.spec).size for slot in touched(node) if slot.spec.stype is DENSE)
    return _START + on_numpy(Work(max(sizes, default=0))).run


def _products(node: Node) -> int:
    (op, attributes), specs = node.call, [x and example(x.spec) for x in node.inputs]
    given = [*filter(None, specs)]
    if not node.outputs or any(each.stype is not DENSE for each in given):
        return 0
    result = example(node.outputs[0].spec)
    if op.operator is attention:
        return int((given[0].size + result.size) * given[1].shape[-1])
    if op.operator is layer_loop:
        layer = attributes["layer"]
        op, attributes, specs = definition_of(layer.op), layer.attrs, specs[: layer.inputs]
    return example(op.products(result, *specs, **attributes)) if op.products else 0
