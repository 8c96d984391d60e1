"""Planning memory: where each intermediate lives in one arena, and when each array is dropped."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Set
from functools import reduce
from itertools import accumulate

import attrs
import numpy as np

from opswitch.dispatch.keys import value_key
from opswitch.graph.execution.schedule import Schedule, Scheduled
from opswitch.graph.ir import Slot
from opswitch.operators.primitives.elementwise import numpy_elementwise
from opswitch.runtime.pool import CACHE_LINE
from opswitch.storage import DENSE, Array, Spec
from opswitch.storage.lengths import example, larger
from opswitch.storage.spec import has_layout, zeros_like_spec

_MOST_SEARCHED = 512
# Copying this many bytes takes about as long as running a step that is not bound.
_LEAST_STAGED_BYTES, _MOST_STAGED_BYTES = 1 << 14, 1 << 20


@attrs.define(eq=False)
class Block:
    """A part of the arena, in use from step `first` to step `last`."""

    nbytes: int
    first: int
    last: int
    offset: int = 0


@attrs.frozen
class MemoryPlan:
    """A result that NumPy or SciPy allocates has no block, nor has a large one for the caller.

    reused: for an output written over an input that nothing needs again, that input.
    recycled: the same outside the arena, for the outputs of element-wise steps.
    held: the slots that must have their planned strides, as a kernel that was chosen for those
        reads them. Any other keeps the layout that NumPy gave it.
    views: those that are taken only if Python needs them, each with the position of its step.
    skipped: those positions.
    fixed: the slots that are the same array in each call: constants, blocks and views of them.
    launched: the positions of the steps whose generated kernels a driver calls.
    bound: those of the other kernels whose arrays, but for arguments, stay in place.
    dropped: for each step, the slots that no later step reads.
    live_bytes: the largest set of intermediates that is live at once, with or without a block.
    """

    blocks: Mapping[Slot, Block]
    reused: Mapping[Slot, Slot]
    recycled: Mapping[Slot, Slot]
    held: Set[Slot]
    views: Mapping[Slot, int]
    skipped: Set[int]
    fixed: Set[Slot]
    launched: Set[int]
    bound: Set[int]
    dropped: Mapping[int, list[Slot]]
    arena_bytes: int
    live_bytes: int


def plan_memory(schedule: Schedule) -> MemoryPlan:
    graph, steps = schedule.graph, schedule.steps
    owners, last_use = schedule.owners, {}
    for position, step in enumerate(steps):
        for slot in (*step.node.outputs, *step.node.reads()):
            last_use[slot] = last_use[owners.get(slot, slot)] = position
    is_free = schedule.shapes is not None
    staged = set() if is_free else _staged(schedule, owners)
    handed_out = {*graph.outputs, *(owners.get(slot, slot) for slot in graph.outputs)}
    for slot in staged & handed_out:
        last_use[slot] = len(steps)
    handed_out -= staged

    blocks = {
        slot: Block(_in_lines(slot.spec), 0, last_use[slot])
        for slot in graph.inputs.values()
        if slot in staged
    }
    lives = dict(blocks)
    reused: dict[Slot, Slot] = {}
    recycled = (
        {} if graph.exact_layouts or is_free else _recycled(schedule, last_use, handed_out | staged)
    )
    outside = {*recycled, *recycled.values()}
    for position, step in enumerate(steps):
        for slot in step.node.outputs:
            spec = schedule.specs[slot]
            if slot in recycled and recycled[slot] in lives:
                lives[slot] = lives[recycled[slot]]
                lives[slot].last = last_use[slot]
                continue
            if slot in handed_out or slot in owners or spec.stype is not DENSE:
                continue
            source = _overwritable(step, owners)
            is_spent = source in blocks and last_use[source] == position and slot not in outside
            if source and is_spent and schedule.specs[source] == spec:
                reused[slot], lives[slot] = source, blocks[source]
                lives[slot].last = last_use[slot]
            else:
                lives[slot] = Block(_in_lines(spec), position, last_use[slot])
            if step.fills and slot not in outside:
                blocks[slot] = lives[slot]

    fixed = set() if is_free else {*blocks, *graph.constants}
    views, launched, bound = _in_place(schedule, fixed, {*blocks, *handed_out})
    # A view that is taken late needs its source until then, which may be a view itself.
    for slot, position in reversed(views.items()):
        source = steps[position].node.reads()[0]
        last_use[source] = max(last_use[source], last_use[slot])
    dropped = defaultdict(list)
    for slot, position in last_use.items():
        if not any(slot in each for each in (handed_out, blocks, graph.constants, fixed)):
            dropped[position].append(slot)
    arena_bytes = (_place_in_bins if is_free else _place)(list(dict.fromkeys(blocks.values())))
    return MemoryPlan(
        blocks, reused, recycled, set() if is_free else _held(schedule), views, {*views.values()},
        fixed, launched, bound, dict(dropped), arena_bytes, _peak(set(lives.values())),
    )  # fmt: skip


def _in_lines(spec: Spec) -> int:
    return -(-spec.nbytes // CACHE_LINE) * CACHE_LINE


def _staged(schedule: Schedule, owners: Mapping[Slot, Slot]) -> set[Slot]:
    """The inputs and outputs that are copied through the arena, so that their steps can be bound.

    Those are the ones that are no larger than the weights of a network, and that no others share.
    """
    graph, specs = schedule.graph, schedule.specs
    most = min(sum(slot.spec.nbytes for slot in graph.constants), _MOST_STAGED_BYTES)
    nodes = [step.node for step in schedule.steps if step.bindable and not step.launches]
    if most < _LEAST_STAGED_BYTES or any(node.has_effects for node in graph.nodes):
        return set()
    results = Counter(owners.get(slot, slot) for slot in graph.outputs)
    read = {owners.get(slot, slot) for node in nodes for slot in node.reads()}
    found = [slot for slot in graph.inputs.values() if slot in read and slot not in results]
    found += [slot for node in nodes for slot in node.outputs if results[slot] == 1]
    return {
        slot
        for slot in found
        if (spec := specs[slot]).stype is DENSE
        and 0 < spec.nbytes <= most
        and spec.is_contiguous(spec.order)
        and not spec.constant
    }


def _in_place(
    schedule: Schedule, fixed: set[Slot], placed: set[Slot]
) -> tuple[dict[Slot, int], set[int], set[int]]:
    """The views, and the launched and the bound steps. `fixed` gains the views of its slots."""
    graph, views, launched, bound = schedule.graph, dict[Slot, int](), set[int](), set[int]()
    arguments, written = set(graph.inputs.values()), graph.written()
    launched_reads = {
        schedule.owners.get(x, x)
        for step in schedule.steps
        if step.launches
        for x in step.node.reads()
    }
    for position, step in enumerate(schedule.steps):
        node, moving = step.node, set(step.node.reads()) - fixed
        if node.runtime:
            continue
        if step.offsets and step.runs_body and not node.has_effects:
            # A late reshape of an array that has changed could be a copy of the new contents.
            owner = schedule.owners[node.outputs[0]]
            if not moving or (owner in launched_reads and owner not in written):
                views |= dict.fromkeys(node.outputs, position)
                fixed.update(() if moving else node.outputs)
        elif step.launches and placed.issuperset(node.outputs):
            # Weights are packed before the first launch, so they cannot be arguments.
            weights = (x for x in node.reads() if schedule.specs[x].constant)
            launched.update([position] if arguments.isdisjoint(weights) else [])
        elif step.bindable and moving <= arguments and fixed.issuperset(node.outputs):
            bound.add(position)
    return views, launched, bound


def _is_elementwise(step: Scheduled) -> bool:
    return step.node.op.operator is numpy_elementwise


def _is_among_layers(step: Scheduled, schedule: Schedule, in_arena: Set[Slot]) -> bool:
    """Its kernel is then best bound to a place in the arena, which outlives the call.

    The rest of NumPy code gets its arrays as the plain call does, and so needs no more memory.
    """
    node = step.node
    is_layer = not _is_elementwise(step) and any(x in schedule.graph.constants for x in node.inputs)
    return is_layer or not in_arena.isdisjoint(node.inputs)


def _recycled(
    schedule: Schedule, last_use: Mapping[Slot, int], handed_out: Set[Slot]
) -> dict[Slot, Slot]:
    in_arena: set[Slot] = set()
    found, free, owners = {}, schedule.graph.private() - handed_out, schedule.owners
    for position, step in enumerate(schedule.steps):
        if step.fills and _is_among_layers(step, schedule, in_arena):
            in_arena.update(step.node.outputs)
            free.difference_update(step.node.outputs)
            continue
        if step.node.op.returns_view and step.node.inputs[0] in in_arena:
            in_arena.update(step.node.outputs)
        if not step.node.has_effects and _is_elementwise(step):
            (output,), spec = step.node.outputs, schedule.specs[step.node.outputs[0]]
            for slot in step.node.inputs if step.ufunc else [_overwritable(step, owners)]:
                if (
                    slot
                    and slot in free
                    and last_use[slot] == position
                    and schedule.specs[slot] == spec
                ):
                    found[output] = slot
                    break
    return found


def _held(schedule: Schedule) -> set[Slot]:
    held: set[Slot] = set()
    for step in reversed(schedule.steps):
        node = step.node
        if not (step.runs_body or step.is_generated) or (
            node.op.returns_view and not held.isdisjoint(node.outputs)
        ):
            held.update(node.reads())
    return held


def _overwritable(step: Scheduled, owners: Mapping[Slot, Slot]) -> Slot | None:
    """The input that the kernel can write over, unless the step also reads it in another role."""
    prepared, node = step.plan.prepared, step.node
    if not step.fills or not prepared or prepared.overwrites is None or len(node.outputs) != 1:
        return None
    source = node.inputs[prepared.overwrites]
    roles = sum(owners.get(slot, slot) is source for slot in node.reads())
    return source if roles == 1 else None


def _place(blocks: list[Block]) -> int:
    """Largest first, each at the lowest offset that is free for its whole life."""
    firsts, lasts, starts, ends = placed = np.zeros((4, len(blocks)))
    for count, block in enumerate(sorted(blocks, key=lambda each: -each.nbytes)):
        live = np.flatnonzero((firsts[:count] <= block.last) & (lasts[:count] >= block.first))
        block.offset = int(ends[live].max(initial=0))
        # With many live blocks, searching for a gap would dominate the time to compile.
        if 0 < len(live) <= _MOST_SEARCHED:
            live = live[starts[live].argsort()]
            free_from = np.maximum.accumulate(np.append(0, ends[live[:-1]]))
            block.offset = int(
                free_from[starts[live] - free_from >= block.nbytes].min(initial=block.offset)
            )
        placed[:, count] = block.first, block.last, block.offset, block.offset + block.nbytes
    return int(ends.max(initial=0))


def _place_in_bins(blocks: list[Block]) -> int:
    """For sizes that are not numbers yet. The blocks of a bin take turns, and all start at once."""
    bins: list[list[Block]] = []
    for block in sorted(blocks, key=lambda each: each.first):
        free = [each for each in bins if each[-1].last < block.first]
        size = example(block.nbytes)
        nearest = min(free, key=lambda each: abs(example(each[0].nbytes) - size), default=None)
        if nearest is None:
            bins.append(nearest := [])
        nearest.append(block)
    end = 0
    for each in bins:
        for block in each:
            block.offset = end
        end += reduce(larger, {value_key(x.nbytes): x.nbytes for x in each}.values())
    return end


def _peak(blocks: set[Block]) -> int:
    changes: dict[int, int] = defaultdict(int)
    for block in blocks:
        changes[block.first] += example(block.nbytes)
        changes[block.last + 1] -= example(block.nbytes)
    return max(accumulate(changes[position] for position in sorted(changes)), default=0)


def in_layout(spec: Spec, array: Array) -> Array:
    """With the strides that later steps expect. Along an axis of length 1, any will do."""
    if has_layout(array, spec):
        return array
    copy = zeros_like_spec(spec)
    copy[...] = array
    return copy
