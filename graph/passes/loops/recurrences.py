"""Rolling up again a Python loop that fills one row or column after another."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from opswitch.graph.ir import Graph, Node, Slot
from opswitch.graph.passes.loops.grouping import helper
from opswitch.operators.fused.loop import loop
from opswitch.operators.primitives.elementwise import numpy_number
from opswitch.operators.primitives.indexing import numpy_view
from opswitch.operators.primitives.transposing import transpose
from opswitch.storage import Spec


class _Move(NamedTuple):
    """From one step to the next, an input's index grows `by` this much in one `entry`."""

    entry: int
    by: int


Moves = list[_Move | None]
_STAYS = _Move(0, 0)


def roll_recurrences(graph: Graph) -> Graph:
    """Loops that differ only in evenly spaced indices become one, which threads can share."""
    views: dict[Slot | None, Node] = {}
    nodes: list[Node] = []
    run: list[Node] = []
    moves: Moves = []
    for node in graph.nodes:
        is_view = node.op.operator is numpy_view and len(node.inputs) == 1
        if is_view or node.op.operator is numpy_number:
            # Neither reads an array's contents, so the steps may wait until after it.
            views |= {node.outputs[0]: node} if is_view else {}
            nodes.append(node)
            continue
        found = _moves(run[-1], node, views) if run else []
        if found and (len(run) == 1 or found == moves):
            moves = found
            run.append(node)
            continue
        nodes += _rolled(run, moves, views)
        run = [node] if _is_step(node) else []
        nodes += [] if run else [node]
    return attrs.evolve(graph, nodes=(*nodes, *_rolled(run, moves, views)))


def _is_step(node: Node) -> bool:
    program = node.attrs["program"] if node.op.operator is loop else None
    return bool(program and not (program.outputs or program.axes or program.tables()))


def _moves(step: Node, following: Node, views: dict[Slot | None, Node]) -> Moves:
    """That of each input, or nothing unless the second node is the next step of the first."""
    if not _is_step(following) or following.attrs != step.attrs:
        return []
    moves = [
        _STAYS if a is b else _move(views.get(a), views.get(b))
        for a, b in zip(step.inputs, following.inputs, strict=True)
    ]
    ranks = [slot.spec.ndim for slot in step.reads()]
    fit = (x is _STAYS or (x and rank == max(ranks)) for x, rank in zip(moves, ranks, strict=True))
    targets = (moves[target] for target, _ in step.attrs["program"].writes)
    return moves if all(fit) and _STAYS not in targets else []


def _move(view: Node | None, following: Node | None) -> _Move | None:
    if not (view and following and view.inputs == following.inputs):
        return None
    key, later = view.attrs["key"], following.attrs["key"]
    if len(key) != len(later):
        return None
    match [(at, a, b) for at, (a, b) in enumerate(zip(key, later, strict=True)) if a != b]:
        case []:
            return _STAYS
        # A slice cannot wrap round from -1 to 0.
        case [(entry, int(a), int(b))] if (a < 0) == (b < 0):
            return _Move(entry, b - a)
    return None


def _rolled(steps: Sequence[Node], moves: Moves, views: dict[Slot | None, Node]) -> list[Node]:
    if len(steps) < 2:
        return list(steps)
    first, nodes, inputs = steps[0], [], []
    for slot, move in zip(first.inputs, moves, strict=True):
        if move and move.by:
            nodes += _of_all_steps(views[slot], move, len(steps))
            slot = nodes[-1].outputs[0]
        inputs.append(slot)
    program = attrs.evolve(first.attrs["program"], is_recurrence=True)
    return [*nodes, attrs.evolve(first, inputs=tuple(inputs), attrs={"program": program})]


def _of_all_steps(view: Node, move: _Move, count: int) -> list[Node]:
    """The calls that give the views of all steps as one, with the steps along its first axis."""
    key, spec = list(view.attrs["key"]), view.outputs[0].spec
    before, start, after = key[: move.entry], key[move.entry], key[move.entry + 1 :]
    stop = start + count * move.by
    key[move.entry] = start, stop if (stop < 0) == (start < 0) else None, move.by
    axis = spec.ndim - _axis_count(after) if ... in before else _axis_count(before)
    sliced = Slot(Spec((*spec.shape[:axis], count, *spec.shape[axis:]), spec.dtype))
    nodes = [helper(view, numpy_view, view.reads(), sliced, key=tuple(key))]
    if axis:
        order = axis, *(at for at in range(spec.ndim + 1) if at != axis)
        moved = Slot(Spec((count, *spec.shape), spec.dtype))
        nodes.append(helper(view, transpose, [sliced], moved, axes=order))
    return nodes


def _axis_count(entries: Sequence[object]) -> int:
    return sum(type(entry) is not int for entry in entries)
