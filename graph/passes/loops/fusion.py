"""The pass: each group that repays compiling becomes one call of `_loop`."""

from collections import Counter
from itertools import dropwhile
from typing import Any, NamedTuple

import attrs
import numpy as np

from opswitch.dispatch.operator import Operator, definition_of
from opswitch.dispatch.settings import current_flags
from opswitch.graph.ir import Graph, Node, Slot
from opswitch.graph.passes.costs import Costs, InlineCosts, is_plain, preferring
from opswitch.graph.passes.loops.epilogues import with_epilogues
from opswitch.graph.passes.loops.forms import reduction_of
from opswitch.graph.passes.loops.grouping import Group, Grouper, helper, nodes_of
from opswitch.graph.passes.loops.irregular import for_scatters
from opswitch.operators.fused.int8 import int8_quantize
from opswitch.operators.fused.loop import Loop, loop
from opswitch.operators.fused.loop_functions import Scatter
from opswitch.operators.fused.loop_layers import attention, int8_layer_loop, layer_loop
from opswitch.operators.fused.terms import Term, Terms, program_of
from opswitch.operators.primitives.elementwise import numpy_number
from opswitch.operators.primitives.indexing import numpy_broadcast, numpy_reshape
from opswitch.registry import backends
from opswitch.registry.costs import Work
from opswitch.registry.records import Kernel
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Array, Spec
from opswitch.storage.lengths import is_free

# What NumPy takes for each element of a scan or a scatter, in plain passes.
_SEQUENTIAL_PASSES = 8


def _loop_kernel() -> Kernel | None:
    """The kernel that would run a loop, unless its backend is off or another is preferred."""
    flags = current_flags()
    for kernel in definition_of(loop).kernels[:-1]:
        if flags.prefer in (None, kernel.backend) and not backends.why_not(kernel.backend, flags):
            return kernel
    return None


def fuse_loops(graph: Graph, is_tuned: bool = False, is_body: bool = False) -> Graph:
    """With the loops that repay compiling, and with the cheapest kernel for each other step.

    is_body: the graph is one operator's kernel, so no call in it needs to keep its name and mode.
    """
    costs = Costs(graph, is_tuned)
    shapes = (slot.spec.shape for node in graph.nodes for slot in (*node.reads(), *node.outputs))
    if graph.exact_layouts or max(map(costs.size, shapes), default=0) < costs.smallest_loop:
        return graph
    if kernel := _loop_kernel():
        opened = for_scatters(with_bodies_spliced(graph, costs), costs)
        fused, alone = _with_loops(opened, costs, kernel)
        nodes = with_epilogues(fused).nodes
        if not is_body:
            nodes = tuple(dict.fromkeys(alone.get(x, x) for x in nodes))
        if any(
            node.op.operator in (loop, layer_loop, int8_layer_loop, attention) for node in nodes
        ):
            return costs.with_cheapest_kernels(attrs.evolve(fused, nodes=nodes).pruned(), True)
    return costs.with_cheapest_kernels(graph, has_loops=False)


def all_in_loops(graph: Graph) -> Graph:
    """For a driver, in which even a loop of one element costs nothing to start."""
    costs, kernel = InlineCosts(), definition_of(loop).kernels[0]
    graph, count = with_bodies_spliced(graph, costs), None
    # A reduction that follows a loop along other axes becomes a loop in the next round.
    while count != (count := sum(bool(reduction_of(node)) for node in graph.nodes)):
        graph = _with_loops(graph, costs, kernel)[0].pruned()
        if not any(map(reduction_of, graph.nodes)):
            break
    return graph


def _with_loops(graph: Graph, costs: Costs, kernel: Kernel) -> tuple[Graph, dict[Node, Node]]:
    """The graph, and for each loop of one call that has kernels of its own, that call.

    It keeps its name and its mode by running as itself, unless a layer takes the loop in.
    """
    grouper = Grouper(graph, costs)
    readers = Counter(slot for node in nodes_of(grouper.parts) for slot in node.reads())
    groups, outputs = [x for x in grouper.parts if isinstance(x, Group)], set(graph.outputs)
    drafts = {group: _draft(group, grouper.terms, readers, outputs) for group in groups}
    repeats = Counter(draft.program for draft in drafts.values())

    def repays(group: Group) -> bool:
        program = drafts[group].program
        # NumPy's reductions and strided writes are slow, so even one of those counts as two passes.
        steps = max(len(program.instructions), 2) + _SEQUENTIAL_PASSES * program.is_sequential
        return costs.repays(kernel, Work(costs.size(group.shape), steps), repeats[program])

    nodes, constants, alone = list[Node](), dict[int, tuple[Slot, Array]](), dict[Node, Node]()
    for part in grouper.parts:
        if isinstance(part, Node) or not repays(part):
            nodes += nodes_of([part])
            continue
        nodes += (made := _as_loop(part, drafts[part], constants, kernel.backend))
        first, *others = part.nodes
        own = first.call.op
        if not (others or own.primitive or own.operator is int8_quantize or current_flags().prefer):
            # The views before the loop are dropped if nothing reads them.
            alone |= dict.fromkeys(dropwhile(lambda x: x.op.operator is not loop, made), first)
    arrays = {**graph.constants, **dict(constants.values())}
    return attrs.evolve(graph, nodes=tuple(nodes), constants=arrays), alone


def with_bodies_spliced(graph: Graph, costs: Costs) -> Graph:
    """Users' derived operators as the steps of their bodies, so that loops cross their borders."""
    nodes, constants, pending = [], dict(graph.constants), list(reversed(graph.nodes))
    while pending:
        node, op = pending[-1], pending.pop().op
        slots_used = *node.reads(), *node.outputs
        is_large = any(costs.size(slot.spec.shape) >= costs.smallest_loop for slot in slots_used)
        is_call = not (op.built_in or node.has_effects or node.takes_arguments)
        if not (op.expansion and is_call and is_large and is_plain(node)):
            nodes.append(node)
            continue
        try:
            body = op.expansion([x and x.spec for x in node.inputs], {**node.attrs, **node.runtime})
        except Unsupported:
            nodes.append(node)
            continue
        made = [slot for inner in body.nodes for slot in inner.outputs]
        if body.exact_layouts or len(set(made) & set(body.outputs)) != len(node.outputs):
            nodes.append(node)
            continue
        # Calls share the body's slots, and each has its own attributes among the constants.
        slots: dict[Any, Any] = {x: Slot(x.spec) for x in (*made, *body.constants)}
        slots |= {slot: node.inputs[position] for position, slot in body.inputs.items()}
        slots |= dict(zip(body.outputs, node.outputs, strict=True))
        constants |= {slots[slot]: array for slot, array in body.constants.items()}
        pending += [
            attrs.evolve(
                inner.renamed(slots), name=node.name, members=node.members, source=node.source
            )
            for inner in reversed(body.nodes)
        ]
    return attrs.evolve(graph, nodes=tuple(nodes), constants=constants)


class _Draft(NamedTuple):
    program: Loop
    leaves: list[Term]
    results: list[Slot]


def _draft(group: Group, terms: Terms, readers: Counter[Slot], outputs: set[Slot]) -> _Draft:
    inside = Counter(slot for node in group.nodes for slot in node.reads())
    results = [x for x in group.terms if x in outputs or readers[x] > inside[x]]
    shapes = [x.spec.shape if x.spec.shape == group.shape else group.reduced(True) for x in results]
    values = [terms.spread(group.terms[x], shape) for x, shape in zip(results, shapes, strict=True)]
    writes = [
        (term.operands[0], term)
        if type(term.function) is Scatter
        else (terms.leaf(slot), terms.spread(term, group.shape))
        for slot, term in group.writes
    ]
    return _Draft(*program_of(values, writes), results)


def _as_loop(
    group: Group, draft: _Draft, constants: dict[int, tuple[Slot, Array]], backend: str
) -> list[Node]:
    last, before, after, inputs = group.nodes[-1], [], [], []
    for leaf in draft.leaves:
        slot = Slot(Spec(leaf.shape, leaf.dtype))
        if is_free(leaf.array):
            number = helper(last, numpy_number, [], slot, dtype=leaf.dtype)
            before.append(attrs.evolve(number, runtime={"value": leaf.array}, members=("number",)))
        elif isinstance(leaf.array, np.ndarray):
            scalar = constants.setdefault(id(leaf.array), (Slot(Spec((), leaf.dtype)), leaf.array))[
                0
            ]
            if leaf.shape:
                before.append(_viewed(last, numpy_broadcast, scalar, slot))
            slot = slot if leaf.shape else scalar
        elif isinstance(leaf.array, Slot):
            if leaf.array.spec.shape == leaf.shape:
                slot = leaf.array
            else:
                before.append(_reshaped(last, leaf.array, slot))
        inputs.append(slot)
    outputs = []
    for result in draft.results:
        is_as_made = result.spec.shape in (group.shape, group.reduced(True))
        outputs.append(result if is_as_made else Slot(Spec(group.reduced(True), result.spec.dtype)))
        after += [] if is_as_made else [_reshaped(last, outputs[-1], result)]
    fused = attrs.evolve(
        helper(last, loop, inputs, None, program=draft.program),
        name=group.nodes[0].name,
        outputs=tuple(outputs),
        into=((None, "write"),) * len(outputs),
        members=tuple(dict.fromkeys(name for node in group.nodes for name in node.members)),
        settings=preferring(backend),
    )
    return [*before, fused, *after] if outputs or group.writes else []


def _viewed(node: Node, op: Operator[..., Any], source: Slot, result: Slot, **more: Any) -> Node:
    made = helper(node, op, [source], result, shape=result.spec.shape, **more)
    return attrs.evolve(made, members=(op.name.lstrip("_"),))


def _reshaped(node: Node, source: Slot, result: Slot) -> Node:
    return _viewed(node, numpy_reshape, source, result, contiguous=False)
