"""What a trace's graph says of whether it may stand for the function, and of its weights."""

from collections.abc import Container, Set

import attrs
import numpy as np

from opswitch.dispatch.settings import current_flags
from opswitch.graph.ir import Graph, Node, Slot
from opswitch.graph.regions import all_nodes
from opswitch.graph.tracing.errors import refused
from opswitch.operators.arrays.dot import batch_dot, dot
from opswitch.operators.primitives.calls import numpy_call
from opswitch.operators.primitives.control import CONTROL, region
from opswitch.operators.primitives.elementwise import numpy_elementwise, numpy_number
from opswitch.operators.primitives.indexing import numpy_gather, numpy_view, numpy_write
from opswitch.storage import DENSE
from opswitch.storage.lengths import example, lengths_in

# Past this many calls, a loop's body is compiled in place of the loop. Calls with fewer elements
# than `_SMALL` gain too little to be worth unrolling even so far.
_MOST_CALLS, _MOST_SMALL_CALLS, _SMALL = 20_000, 1_000, 400
_MOST_REGIONS = 24
# Checking a weight reads it once more. A product of NumPy's can afford that only if it uses each
# element this often, or if the weight is small.
_LEAST_USES, _SMALL_WEIGHT = 16, 1 << 18
# Biases and statistics of up to this size are checked with the weights, so that they can be folded.
_MOST_BYTES_BESIDE = 1 << 15


class LongLoops:
    """Stops a trace that unrolls more than is worth its time."""

    def __init__(self) -> None:
        self._elements, self._regions, self._takes_small = 0, 0, bool(current_flags().prefer)

    def __call__(self, node: Node, count: int) -> None:
        self._regions += node.op.operator is region
        if self._regions > _MOST_REGIONS:
            raise refused(
                f"its loop holds over {_MOST_REGIONS} others, which are too many to unroll"
            )
        if not node.op.returns_view:
            self._elements += max((example(x.spec.size) for x in touched(node)), default=0)
        is_small = self._elements < _SMALL * count and not self._takes_small
        if count >= (_MOST_SMALL_CALLS if is_small else _MOST_CALLS):
            raise refused(f"its loop makes over {count:,} calls, which are too many to unroll")


def touched(node: Node) -> list[Slot]:
    """The slots whose sizes measure its work. Indexing touches only what it selects."""
    read = node.inputs[1:] if node.op.operator in (numpy_write, numpy_gather) else node.inputs
    return [slot for slot in (*read, *node.outputs) if slot]


def stop_at(position: int, cause: str, node: Node, count: int) -> None:
    if count >= position:
        raise refused(cause)


def may_fail(node: Node) -> bool:
    """Whether some values could make it raise an error."""
    op = node.op
    if op.operator in CONTROL:
        return False
    if not op.built_in or "calls" in node.attrs or "raise" in (node.errstate or {}).values():
        return True
    has_integers = [x.spec.dtype.kind in "iu" for x in node.inputs if x]
    if op.operator is numpy_number:
        return node.outputs[0].spec.dtype.kind in "iu"
    if op.operator is numpy_elementwise:
        return node.attrs["function"] is np.power and all(has_integers)
    if op.operator is numpy_write:
        return len(has_integers) > 2 and (any(has_integers[2:]) or node.inputs[1].spec.ndim > 0)  # type: ignore[union-attr]
    if op.operator in (numpy_gather, numpy_view):
        return len(has_integers) > 1
    return not op.primitive and any(has_integers)


def may_give_up(graph: Graph) -> bool:
    """A program of such a graph keeps copies of the arguments that it changes, to put back."""
    return any(node.op.operator in CONTROL for node in graph.nodes)


def is_lasting(node: Node) -> bool:
    """Whether it has an effect that nothing can undo."""
    return any(not (x.op.pure or x.op.operator in CONTROL) for x in all_nodes([node]))


def why_needless(graph: Graph, node: Node) -> str | None:
    """Python can run a loop over known values during the trace, which keeps its results known."""
    sources = attrs.evolve(
        graph, nodes=graph.nodes[: graph.nodes.index(node)], outputs=tuple(node.reads())
    )
    nodes = sources.pruned().nodes
    read = {*node.reads(), *(slot for each in nodes for slot in each.reads())}
    varies = any(
        x.takes_arguments or lengths_in(dict(x.attrs)) or is_lasting(x) for x in (*nodes, node)
    )
    return (
        None if varies or not read.isdisjoint(graph.inputs.values()) else "all its values are known"
    )


def fails_midway(graph: Graph) -> Node | None:
    """The first step whose error would leave changes behind, so that the call cannot run again."""
    owners, given, has_changed = graph.owners(), set(graph.inputs.values()), False
    if may_give_up(graph):
        given.clear()
    for node in graph.nodes:
        changes = is_lasting(node) or any(owners.get(x, x) in given for x in node.written)
        if may_fail(node) and (has_changed or (changes and not node.op.built_in)):
            return node
        has_changed |= changes
    return None


def first_unsafe(
    graph: Graph, is_observed: bool, unsure: Container[str]
) -> tuple[Node, str] | None:
    """A step that must run in Python, and why.

    A graph that fails is run again in Python, which gives the plain call's error or result. One
    that cannot be may only pass an error on, and only if no handler or store `is_observed`.
    """
    guesses = [node for node in graph.nodes if node.is_guess and node.outputs]
    if found := next((node for node in guesses if node.source in unsure), None):
        return found, f"the shape or dtype that {found.members[0]} gives depends on values"
    if (is_observed or guesses) and (found := fails_midway(graph)):
        return found, f"{found.members[0]} may raise an error after an array has been changed"
    return None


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
        op, attributes = node.call
        if op.products and (weight := node.inputs[1]) and weight.spec.stype is DENSE:
            specs = [x and x.spec for x in (node.outputs[0], *node.inputs)]
            uses = example(op.products(*specs, **attributes)) / (example(weight.spec.size) or 1)
            is_cheap = uses >= _LEAST_USES or example(weight.spec.nbytes) <= _SMALL_WEIGHT
            is_worth_it = at_any_cost or is_cheap or not is_matrix_product(node)
            sources = graph.sources([weight]).inputs.keys()
            found |= sources if is_worth_it and sources <= outside else set()
    small = (
        at
        for at in outside & graph.inputs.keys()
        if example(graph.inputs[at].spec.nbytes) <= _MOST_BYTES_BESIDE
    )
    return found.union(small) if found else found
