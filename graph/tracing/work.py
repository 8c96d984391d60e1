"""How much a node has to do, by its shapes, and which weights repay being packed."""

from collections.abc import Set

import numpy as np

from opswitch.graph.ir import Graph, Node, Slot
from opswitch.operators.arrays.dot import batch_dot, dot
from opswitch.operators.primitives.calls import numpy_call
from opswitch.operators.primitives.indexing import numpy_gather, numpy_write
from opswitch.storage import DENSE
from opswitch.storage.lengths import example

# Checking a weight reads it once more. A product of NumPy's can afford that only if it uses each
# element this often, or if the weight is small.
_LEAST_USES, _SMALL_WEIGHT = 16, 1 << 18
# Biases and statistics of up to this size are checked with the weights, so that they can be folded.
_MOST_BYTES_BESIDE = 1 << 15


def touched(node: Node) -> list[Slot]:
    """The slots whose sizes measure its work. Indexing touches only what it selects."""
    read = node.inputs[1:] if node.op.operator in (numpy_write, numpy_gather) else node.inputs
    return [slot for slot in (*read, *node.outputs) if slot]


def elements(node: Node) -> int:
    """Those of the largest dense array that it touches."""
    dense = (slot.spec for slot in touched(node) if slot.spec.stype is DENSE)
    return max((example(spec).size for spec in dense), default=0)


def products(node: Node) -> int:
    """The multiplications of a layer or a matrix product, as if its arrays were dense."""
    op, attributes = node.call
    if op.products is None:
        return 0
    specs = [slot and example(slot.spec) for slot in (node.outputs[0], *node.inputs)]
    return int(example(op.products(*specs, **attributes)))


def is_dense(node: Node) -> bool:
    return all(slot.spec.stype is DENSE for slot in (*node.reads(), *node.outputs))


def counts(node: Node) -> bool:
    """Whether it is `bincount` or `histogram` alone, which a loop can do as a scatter."""
    calls = node.attrs["calls"] if node.op.operator is numpy_call else ()
    return [call.function for call in calls] in ([np.bincount], [np.histogram])


def is_matrix_product(node: Node) -> bool:
    """Whether it may stand for `@`, which the plain call leaves to NumPy's BLAS."""
    return node.op.operator in (dot, batch_dot)


def weights_to_pack(graph: Graph, outside: Set[int], at_any_cost: bool) -> set[int]:
    """Those of these inputs that are better made constants, and checked on each call."""
    if not graph.written().isdisjoint(graph.inputs.values()):
        return set()
    found = set[int]()
    for node in graph.nodes if outside else ():
        if node.call.op.products and (weight := node.inputs[1]) and weight.spec.stype is DENSE:
            uses = products(node) / (example(weight.spec.size) or 1)
            is_cheap = uses >= _LEAST_USES or example(weight.spec.nbytes) <= _SMALL_WEIGHT
            is_worth_it = at_any_cost or is_cheap or not is_matrix_product(node)
            sources = set(graph.inputs_behind(weight))
            found |= sources if is_worth_it and sources <= outside else set()
    small = (
        at
        for at in outside & graph.inputs.keys()
        if example(graph.inputs[at].spec.nbytes) <= _MOST_BYTES_BESIDE
    )
    return found.union(small) if found else found
