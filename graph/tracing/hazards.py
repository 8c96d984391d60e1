"""What a trace's graph says of whether it may stand for the function."""

from collections.abc import Container

import attrs
import numpy as np

from opswitch.dispatch.settings import current_flags
from opswitch.graph.ir import Graph, Node
from opswitch.graph.regions import all_nodes
from opswitch.graph.tracing.errors import refused
from opswitch.graph.tracing.work import touched
from opswitch.operators.primitives.control import CONTROL, region
from opswitch.operators.primitives.elementwise import numpy_elementwise, numpy_number
from opswitch.operators.primitives.indexing import numpy_gather, numpy_view, numpy_write
from opswitch.storage.lengths import example, lengths_in

# Past this many calls, a loop's body is compiled in place of the loop. Calls with fewer elements
# than `_SMALL` gain too little to be worth unrolling even so far.
_MOST_CALLS, _MOST_SMALL_CALLS, _SMALL = 20_000, 1_000, 400
_MOST_REGIONS = 24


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


def stop_at(position: int, cause: str, node: Node, count: int) -> None:
    if count >= position:
        raise refused(cause)


def may_fail(node: Node) -> bool:
    """Whether some values could make it raise an error."""
    op = node.op
    if op.operator in CONTROL:
        return False
    if not op.built_in or "calls" in node.attrs or node.raises_float_errors:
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
