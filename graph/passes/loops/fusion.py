"""The pass: each group that repays compiling becomes one call of `_loop`."""

from collections import Counter
from itertools import dropwhile
from typing import Any, NamedTuple

import attrs
import numpy as np

from opswitch.dispatch.environment import Setting
from opswitch.dispatch.operator import Operator, definition_of
from opswitch.dispatch.settings import Flags, current_flags
from opswitch.graph.ir import Graph, Node, Slot
from opswitch.graph.passes.loops.effort import WORTH_CALLING, Effort, effort_for
from opswitch.graph.passes.loops.grouping import Group, Grouper, helper, is_fusable, nodes_of
from opswitch.graph.passes.loops.networks import (
    needs_no_compiling,
    with_heavy_layers_generated,
    with_preferences,
)
from opswitch.graph.passes.loops.products import has_weights, with_products
from opswitch.graph.passes.loops.recurrences import roll_recurrences
from opswitch.graph.passes.loops.terms import Term, Terms, program_of
from opswitch.operators.int8 import int8_quantize
from opswitch.operators.loop import WORTH_COMPILING, Loop, loop
from opswitch.operators.loop_layers import attention
from opswitch.operators.primitives.elementwise import numpy_number
from opswitch.operators.primitives.indexing import numpy_broadcast, numpy_reshape
from opswitch.registry import backends
from opswitch.storage import Array, Spec
from opswitch.storage.lengths import is_free

# In elements times instructions. A small loop repays compiling if its repeats come to this much.
_WORTH_REPEATING = 1 << 19
# One function of NumPy's is vectorised already, and only threads make it faster.
_WORTH_THREADS = 1 << 18


def loop_backend(flags: Flags) -> str | None:
    """The backend that would run a loop, unless it is off or another is preferred."""
    for kernel in definition_of(loop).kernels[:-1]:
        if flags.prefer in (None, kernel.backend) and not backends.why_not(kernel.backend, flags):
            return kernel.backend
    return None


def fuse_loops(graph: Graph, also_alone: bool = False, is_tuned: bool = False) -> Graph:
    """A released operator that has nothing to be fused with stays as it is, unless `also_alone`."""
    flags = current_flags()
    effort = effort_for(graph, [node for node in graph.nodes if has_weights(graph, node)], is_tuned)
    shapes = (slot.spec.shape for node in graph.nodes for slot in (*node.reads(), *node.outputs))
    if (
        graph.exact_layouts
        or max(map(effort.size, shapes), default=0) < effort.least_size
        or not (backend := loop_backend(flags))
    ):
        return graph
    spliced = _with_bodies_spliced(graph, effort)
    grouper = Grouper(spliced, effort)
    if effort.is_network and needs_no_compiling(grouper.parts, backend):
        # Tuning finds the heavy layers by itself, and its files name the kernels of this graph.
        return graph if is_tuned else with_heavy_layers_generated(graph, backend)
    fused, alone = _with_loops(spliced, grouper, effort, backend)
    joined = with_products(fused, effort.is_network).nodes
    kept = joined if also_alone or flags.prefer else (alone.get(node, node) for node in joined)
    nodes = list(dict.fromkeys(kept))
    if not (effort.is_network or any(node.op.operator in (loop, attention) for node in nodes)):
        return graph
    fused = roll_recurrences(attrs.evolve(fused, nodes=tuple(nodes))).pruned()
    return with_preferences(fused, backend) if effort.is_network else fused


def _with_loops(
    graph: Graph, grouper: Grouper, effort: Effort, backend: str
) -> tuple[Graph, dict[Node, Node]]:
    """The graph, and for each loop that stands for one released operator alone, that one's call."""
    readers = Counter(slot for node in nodes_of(grouper.parts) for slot in node.reads())
    groups, outputs = [x for x in grouper.parts if isinstance(x, Group)], set(graph.outputs)
    drafts = {group: _draft(group, grouper.terms, readers, outputs) for group in groups}
    repeats = Counter(draft.program for draft in drafts.values())
    nodes, constants, alone = list[Node](), dict[int, tuple[Slot, Array]](), dict[Node, Node]()
    for part in grouper.parts:
        if isinstance(part, Node):
            nodes.append(part)
        elif effort.takes_all or _repays(part, effort, drafts[part].program, repeats):
            nodes += (made := _as_loop(part, drafts[part], constants, backend))
            first, *others = part.nodes
            if not (others or first.op.primitive or first.op.operator is int8_quantize):
                # The views before the loop are dropped if nothing reads them.
                alone |= dict.fromkeys(dropwhile(lambda x: x.op.operator is not loop, made), first)
        else:
            nodes += part.nodes
    arrays = {**graph.constants, **dict(constants.values())}
    return attrs.evolve(graph, nodes=tuple(nodes), constants=arrays), alone


def _with_bodies_spliced(graph: Graph, effort: Effort) -> Graph:
    """Users' derived operators as the steps of their bodies, so that loops cross their borders."""
    nodes, constants, pending = [], dict(graph.constants), list(reversed(graph.nodes))
    while pending:
        node, op = pending[-1], pending.pop().op
        slots_used = *node.reads(), *node.outputs
        is_large = any(effort.size(slot.spec.shape) >= effort.least_size for slot in slots_used)
        is_call = not (op.built_in or node.has_effects or node.takes_arguments)
        if not (op.expansion and is_call and is_large and is_fusable(node)):
            nodes.append(node)
            continue
        body = op.expansion(
            [slot and slot.spec for slot in node.inputs], {**node.attrs, **node.runtime}
        )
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
    writes = [(terms.leaf(slot), terms.spread(term, group.shape)) for slot, term in group.writes]
    return _Draft(*program_of(values, writes, group.axes or (), keepdims=True), results)


def _repays(group: Group, effort: Effort, program: Loop, repeats: Counter[Loop]) -> bool:
    work = effort.size(group.shape) * max(len(program.instructions), 1)
    if len(group.nodes) == 1 and len(program.instructions) < 2:
        return work >= _WORTH_THREADS
    is_repeated = work >= WORTH_CALLING and work * repeats[program] >= _WORTH_REPEATING
    return work >= WORTH_COMPILING or is_repeated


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
        settings={"prefer": Setting(backend, "the loop's repeats")},
    )
    return [*before, fused, *after] if outputs or group.writes else []


def _viewed(node: Node, op: Operator[..., Any], source: Slot, result: Slot, **more: Any) -> Node:
    made = helper(node, op, [source], result, shape=result.spec.shape, **more)
    return attrs.evolve(made, members=(op.name.lstrip("_"),))


def _reshaped(node: Node, source: Slot, result: Slot) -> Node:
    return _viewed(node, numpy_reshape, source, result, contiguous=False)
