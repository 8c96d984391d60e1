"""Preparing a graph's scatters, so that loops can take them in with all that leads to them."""

from contextlib import suppress

import attrs
import numpy as np

from opswitch.dispatch.settings import current_flags
from opswitch.graph.ir import Graph, Node, Slot
from opswitch.graph.passes.costs import Costs, is_plain
from opswitch.graph.passes.loops import forms
from opswitch.graph.tracing.tracer import GraphValue, Tracer, labelled
from opswitch.graph.tracing.work import counts
from opswitch.operators.fused.loop import WORTH_COMPILING
from opswitch.operators.primitives.calls import evaluated
from opswitch.operators.primitives.elementwise import numpy_astype, numpy_full_like
from opswitch.operators.primitives.indexing import numpy_gather
from opswitch.runtime.errors import OpswitchError
from opswitch.storage import Spec

# Of the steps that are moved to a scatter, one behind the other.
_DEEPEST = 8


def for_scatters(graph: Graph, costs: Costs) -> Graph:
    graph = _with_counts_expanded(graph, costs)
    if not any(map(forms.is_scatter, graph.nodes)):
        return graph
    return _with_repeats(_with_plain_tables(graph)).pruned()


def _with_counts_expanded(graph: Graph, costs: Costs) -> Graph:
    least = 0 if current_flags().prefer else WORTH_COMPILING
    for node in [each for each in graph.nodes if counts(each) and is_plain(each)]:
        if costs.size(node.reads()[0].spec.shape) >= least:
            with suppress(TypeError, OpswitchError):
                graph = _expanded(graph, node)
    return graph


def _expanded(graph: Graph, node: Node) -> Graph:
    tracer, call = Tracer(), node.attrs["calls"][0].decomposed()
    with tracer.recording(), labelled(name=node.name, members=node.members, source=node.source):
        found = evaluated([call], [*map(tracer.value_of, node.reads())])
        results = found if type(found) is tuple else [found]
        are_own = [type(x) is GraphValue and x.owner is x.slot for x in results]
        made = [
            (x if own else numpy_astype(x)).slot for x, own in zip(results, are_own, strict=True)
        ]
    if [slot.spec for slot in made] != [slot.spec for slot in node.outputs]:
        return graph
    renames, at = dict(zip(made, node.outputs, strict=True)), graph.nodes.index(node)
    own = [each.renamed(renames) for each in tracer.nodes]
    return tracer.in_place_of(graph, [*graph.nodes[:at], *own, *graph.nodes[at + 1 :]])


def _with_plain_tables(graph: Graph) -> Graph:
    """A new table in C order imitates no array, which would have to be stored for that alone."""
    tables = {node.inputs[0] for node in graph.nodes if forms.is_scatter(node)}
    blank = Slot(Spec((), bool))

    def plain(node: Node) -> Node:
        is_table = node.op.operator is numpy_full_like and node.outputs[0] in tables
        if not (is_table and (node.attrs["order"] == "C" or node.outputs[0].spec.ndim < 2)):
            return node
        return attrs.evolve(node, inputs=(blank, *node.inputs[1:]))

    constants = {**graph.constants, blank: np.zeros((), bool)}
    return attrs.evolve(graph, nodes=tuple(map(plain, graph.nodes)), constants=constants)


def _is_cheap(node: Node) -> bool:
    """Whether a loop gets its result sooner by computing it again than by storing it."""
    if node.op.operator is numpy_gather:
        return node.reads()[0].spec.ndim > len(node.inputs) - 1
    value = node.inputs[-1] if node.op.operator is numpy_full_like else None
    return bool(value and value.spec.shape != node.outputs[0].spec.shape)


def _movable(graph: Graph) -> set[Node]:
    """The cheap nodes, and the element-wise ones that serve nothing but one scatter's values."""
    readers, written, found, feeding = graph.readers(), graph.written(), set[Node](), set[Node]()
    for node in reversed(graph.nodes):
        if forms.is_scatter(node):
            feeding.add(node)
        elif is_plain(node) and not node.has_effects and written.isdisjoint(node.outputs):
            (result, *_), users = node.outputs, {*readers[node.outputs[0]]}
            is_single = len(users) == 1 and users <= feeding and result not in graph.outputs
            if is_single and forms.may_be_elementwise(node) and not _is_cheap(node):
                feeding.add(node)
            if node in feeding or _is_cheap(node):
                found.add(node)
    return found


def _with_repeats(graph: Graph) -> Graph:
    """A scatter ends its loop, so what a later loop needs is computed there, and not stored."""
    owners, private, movable = graph.owners(), graph.private(), _movable(graph)
    nodes, offered = list[Node](), dict[Slot, Node]()

    def place(node: Node, depth: int = 0) -> None:
        read = forms.values_read(node)[node.op.operator is numpy_gather :]
        again = [offered[slot] for slot in dict.fromkeys(read) if slot and slot in offered]
        again = again if depth < _DEEPEST else []
        copies = {each.outputs[0]: Slot(each.outputs[0].spec) for each in again}
        for each in again:
            place(attrs.evolve(each, outputs=(copies[each.outputs[0]],)), depth + 1)
        nodes.append(node.renamed(copies) if again else node)

    for node in graph.nodes:
        (place if forms.may_be_elementwise(node) or forms.is_scatter(node) else nodes.append)(node)
        if changed := {owners.get(slot, slot) for slot in node.written}:
            # Arguments may overlap each other, so a write to one may change any.
            offered = {
                slot: each
                for slot, each in offered.items()
                if changed <= private and changed.isdisjoint(owners.get(x, x) for x in each.reads())
            }
        elif node in movable:
            offered[node.outputs[0]] = node
    return attrs.evolve(graph, nodes=tuple(nodes))
