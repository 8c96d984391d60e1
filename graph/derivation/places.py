"""Which steps of a dense graph can run at the stored places of its sparse inputs alone.

A value that follows from a sparse input element by element is *stored*: only its elements at those
places are computed. That is enough for a sum, a product or a result of which it is part, if it is
zero *elsewhere*. A dense value that it meets is *sampled* at those places, and so never formed if
it is a product or a broadcast.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from opswitch.graph.ir import Graph, Node, Slot
from opswitch.graph.passes.loops.forms import reduction_of, values_read
from opswitch.operators.arrays import casting
from opswitch.operators.arrays.dot import dot
from opswitch.operators.primitives.calls import numpy_call
from opswitch.operators.primitives.elementwise import (
    numpy_astype,
    numpy_elementwise,
    numpy_full_like,
    numpy_number,
)
from opswitch.operators.primitives.indexing import (
    ARRAY,
    numpy_broadcast,
    numpy_reshape,
    numpy_write,
)
from opswitch.operators.primitives.transposing import transpose
from opswitch.runtime.errors import Unsupported
from opswitch.storage import CSR, Shape, Spec, StorageType
from opswitch.storage.lengths import example

#: A slot, and whether it lies transposed to the sparse inputs.
Placed = tuple[Slot, bool]


def is_elementwise(node: Node) -> bool:
    op = node.op.operator
    if op is numpy_write:
        target, value, *masks = (slot.spec for slot in node.reads())
        is_masked = node.attrs["key"] == (ARRAY,) and masks[0] == Spec(target.shape, bool)
        return is_masked and not (value.ndim or node.attrs["function"])
    if node.has_effects:
        return False
    if op is numpy_call:
        return len(node.attrs["calls"]) == 1 and node.attrs["calls"][0].is_elementwise
    if op is numpy_reshape:
        return node.reads()[0].spec.shape == node.outputs[0].spec.shape
    others = numpy_astype, numpy_number, numpy_full_like, numpy_broadcast, casting.cast
    return op is numpy_elementwise or op in others


def is_transposition(node: Node) -> bool:
    if node.op.operator is not transpose or node.outputs[0].spec.ndim != 2:
        return False
    return [axis % 2 for axis in node.attrs["axes"] or (1, 0)] == [1, 0]


def results_of(node: Node) -> Sequence[Slot]:
    """A write through a mask gives its target new contents."""
    return node.outputs or node.written


class Places:
    """It raises `Unsupported` if some step needs all the elements.

    stored: those slots, each with whether it is transposed.
    sampled: what is needed at the stored places.
    dense: what is needed whole.
    joins: the sums and products of stored values, each with the slot that it takes them from.
    """

    def __init__(self, graph: Graph, sparse: Mapping[Slot, StorageType]) -> None:
        kinds = {(stype, slot.spec.shape) for slot, stype in sparse.items()}
        if len({stype for stype, _ in kinds}) > 1:
            raise Unsupported("the sparse inputs differ in storage type")
        if len(kinds) > 1:
            raise Unsupported("the sparse inputs differ in shape")
        self.graph, ((self.stype, self.shape),) = graph, kinds
        self.stored: dict[Slot, bool] = dict.fromkeys(sparse, False)
        self.joins: dict[Node, Slot] = {}
        self._owners, self._written = graph.owners(), graph.written()
        self._viewed = {*self._owners.values()}
        for node in graph.nodes:
            self._follow(node)
        if any(map(self.stored.get, graph.outputs)):
            raise Unsupported("the result is the transpose of a sparse array")
        self.sampled: set[Placed] = {(x, False) for x in graph.outputs if x in self.stored}
        self.dense: set[Slot] = {*graph.outputs} - self.stored.keys()
        for node in reversed(graph.nodes):
            self._demand(node)

    def shape_of(self, is_transposed: bool) -> Shape:
        return self.shape[::-1] if is_transposed else self.shape

    def _follow(self, node: Node) -> None:
        read, results = [x for x in values_read(node) if x in self.stored], results_of(node)
        like = node.inputs[0] if node.op.operator is numpy_full_like else None
        if like and like in self.stored and like.spec.shape == results[0].spec.shape:
            read.append(like)
        if not read:
            return
        ways, is_matrix = {self.stored[x] for x in read if x}, self.stype is CSR
        is_transposed, target = min(ways), next(iter(node.written), None)
        is_own = target is None or (target in self.stored and target not in self._viewed)
        if is_elementwise(node) and len(ways) == 1 and is_own:
            if any(x.spec.shape != self.shape_of(is_transposed) for x in results):
                raise Unsupported("the result does not have the shape of the sparse input")
            self.stored |= dict.fromkeys(results, is_transposed)
        elif is_matrix and is_transposition(node):
            self.stored[results[0]] = not is_transposed
        elif is_matrix and len(read) == 1 and read[0] and _can_join(node):
            self.joins[node] = read[0]
        else:
            raise Unsupported(f"{named(node)} needs all the elements of the sparse array")

    def can_sample(self, node: Node, is_transposed: bool) -> bool:
        """Whether its elements at the stored places can be had without the others."""
        (result, *_) = results_of(node)
        if result in self.stored:
            return True
        if result.spec.shape != self.shape_of(is_transposed) or node.has_effects:
            return False
        if self._owners.get(result, result) in self._written or node in self.joins:
            return False
        is_product = node.op.operator is dot and {x.spec.ndim for x in node.reads()} == {2}
        return is_elementwise(node) or (
            self.stype is CSR and (is_product or is_transposition(node))
        )

    def _demand(self, node: Node) -> None:
        results, reads = results_of(node), [x for x in values_read(node) if x]
        ways = [way for way in (False, True) if any((x, way) in self.sampled for x in results)]
        for way in ways:
            if not self.can_sample(node, way):
                self.dense.update(results)
            elif node.op.operator is dot:
                self.dense.update(reads)
            else:
                self.sampled.update((x, way != is_transposition(node)) for x in reads)
        if not self.runs_whole(node):
            return
        if source := self.joins.get(node):
            self.sampled.add((source, self.stored[source]))
        elif self._is_hidden_dense(node, bool(ways)):
            raise Unsupported(f"{named(node)} makes a dense array of the sparse one's shape")
        self.dense.update(x for x in node.reads() if x not in self.stored)

    def runs_whole(self, node: Node) -> bool:
        is_stored = any(x in self.stored for x in results_of(node))
        return not is_stored and (node.has_effects or not self.dense.isdisjoint(node.outputs))

    def _is_hidden_dense(self, node: Node, is_sampled: bool) -> bool:
        """A dense result may well happen to have that shape, as that of `s @ (h @ w)` can."""
        if not any(x.spec.shape in (self.shape, self.shape[::-1]) for x in node.outputs):
            return False
        others = [x for x in self.graph.outputs if x not in self.stored and not is_sampled]
        others += [x for x in values_read(node) if x]
        return all(example(x.spec.size) < example(node.outputs[0].spec.size) for x in others)


def _can_join(node: Node) -> bool:
    if node.has_effects:
        return False
    if node.op.operator is dot:
        return all(slot.spec.ndim <= 2 for slot in node.reads())
    found = reduction_of(node)
    return bool(found and found.axes and found.ufunc in (np.add, np.maximum, np.minimum))


def named(node: Node) -> str:
    return f"{node.members[0]} at {node.source}"
