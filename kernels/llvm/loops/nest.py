"""Arranging a loop's axes for given strides: which to vectorise, which to tile, which to share.

A *work item* is one tile of the vector axis, with all the reduced axes, at one place along the
other axes. Threads take a few items at a time.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opswitch.kernels.llvm.jit.library import llvm
from opswitch.kernels.llvm.jit.variant import (
    LONGEST_SAVED_ROW,
    LONGEST_TILE,
    MOST_TASKS,
    Access,
    Field,
    Nest,
    Variant,
)
from opswitch.kernels.llvm.loops.cycles import Cycles, Traffic, step_of
from opswitch.operators.fused.loop import Extent, Instruction, Loop, Reduce
from opswitch.operators.fused.loop_functions import Accumulate, is_transcendental
from opswitch.storage import Order, Shape, Spec
from opswitch.storage.lengths import example

# A tile that needs no buffer can be as long as still leaves work for other threads.
_PLAIN_TILE = 4096
# A transposed array uses one cache line for each element of a tile. Few of those stay in the cache
# if its stride is a multiple of a large power of two.
_TRANSPOSED_TILE, _CROWDED_TILE, _CROWDING_STRIDE = 256, 16, 1024
# NumPy's pairwise sum also adds this many values one after another.
_PLAIN_TERMS = 16

# In cycles: the work that repays waking the team, and how much a thread takes at a time.
_THREADED_FROM, _CYCLES_PER_TASK = 70_000, 100_000
_FEWEST_TASKS = 8


class Axis(NamedTuple):
    """`strides` has an entry for each array."""

    length: int
    strides: tuple[int, ...]
    reduced: bool = False


def loop_strides(spec: Spec, shape: Shape, indexed: int = 0) -> tuple[int, ...]:
    """An array's strides along the loop's axes, of which its first `indexed` axes are none."""
    own = [0 if n == 1 else step for n, step in zip(spec.shape, spec.strides, strict=True)]
    return (0,) * (len(shape) - spec.ndim + indexed) + tuple(own[indexed:])


def memory_order(strides: Sequence[Sequence[int]], ndim: int) -> Order:
    """The axes from the outermost, as in NumPy's order "K". Where arrays disagree, C order wins."""
    order: list[int] = []
    for axis in reversed(range(ndim)):
        place = 0
        for at, other in enumerate(order):
            votes = [abs(s[axis]) < abs(s[other]) for s in strides if s[axis] and s[other]]
            if votes and not all(votes):
                break
            place = at + 1 if votes else place
        order.insert(place, axis)
    return tuple(order)


def arrange(
    program: Loop,
    extent: Extent,
    sources: Mapping[int, Spec],
    sinks: Sequence[tuple[int, Spec]],
    parts: Sequence[int] = (),
) -> Nest:
    """The nest that computes the `sinks` from the `sources`, each given with its value's number.

    `parts` cuts the reductions into partial ones. It is their count, and for each sink the bytes
    from one part's results to the next.
    """
    tables, arrays = program.tables(), [*sources.items(), *sinks]
    scattered = {value: tables[table] for table, value in program.writes if program.scatter}
    tables |= scattered
    strides = [loop_strides(spec, extent.shape, tables.get(value, 0)) for value, spec in arrays]
    spans = [
        any(own[axis] or value in scattered for axis in program.axes)
        for own, (value, _) in zip(strides, arrays, strict=True)
    ]
    sizes = tuple(spec.dtype.itemsize for _, spec in arrays)
    needed = program.needed([value for value, _ in sinks], sources)
    work = [program.instruction(number) for number in needed if number not in sources]

    # A source is read in each pass, and a reduced sink is stored once for many elements.
    size, passes = example(math.prod(extent.shape)), _passes(work)
    once = example(math.prod(extent.reduced)) / size
    times = [passes if at < len(sources) else 1 if full else once for at, full in enumerate(spans)]
    traffic = zip(arrays, times, strict=True)
    costs = Cycles(work, [Traffic(spec.dtype, n, value in tables) for (value, spec), n in traffic])
    axes = merged_axes(extent.shape, program.axes, strides) or [Axis(1, sizes)]
    vector = min(axes, key=lambda axis: costs.per_element(*axis))
    inner = [axis for axis in axes if axis.reduced and axis is not vector]
    terms, lanes = math.prod(axis.length for axis in inner), costs.lanes(*vector[:2])

    steps = map(step_of, vector.strides, sizes)
    accesses = tuple(
        Access(value, spec.dtype, step, full, fixed=not any(own) and value not in tables)
        for (value, spec), step, full, own in zip(arrays, steps, spans, strides, strict=True)
    )
    per_lane = terms * (-(-vector.length // lanes) if vector.reduced else 1)
    sums = any(each.function == Reduce(np.add) and each.dtype.kind == "f" for each in work)
    fits = vector.reduced and not inner and vector.length <= LONGEST_SAVED_ROW
    variant = Variant(
        program,
        accesses[: len(sources)],
        accesses[len(sources) :],
        lanes,
        by_rows=vector.reduced,
        walks=bool(inner),
        long_sums=sums and per_lane > _PLAIN_TERMS,
        saves_rows=fits and passes > 1 and any(is_transcendental(each.function) for each in work),
    )

    tile, terms_per_item, outer = _work_items(variant, axes, vector, terms, parts)
    items, cycles = math.prod(row[0] for row in outer), size * costs.per_element(*vector)
    per_task, is_threaded = tasks_for(items, cycles)
    head = [items, per_task, vector.length, tile, terms, terms_per_item]
    indexed = [
        number
        for value, spec in sources.items()
        for axis in range(tables.get(value, 0))
        for number in (spec.shape[axis], spec.strides[axis])
    ]
    indexed += [spec.nbytes for value, spec in sinks if value in scattered]
    reduced = [row_of(variant, axis.length, axis.strides) for axis in inner]
    arguments = argument_table(head, [*vector.strides, *indexed], [outer, reduced])
    return Nest(variant, arguments, is_threaded and example(items) > example(per_task))


def tasks_for(items: int, cycles: float) -> tuple[int, bool]:
    """How many work items a thread takes at a time, and whether the work repays a team."""
    tasks = min(max(int(cycles / _CYCLES_PER_TASK), _FEWEST_TASKS), MOST_TASKS)
    return -(-items // tasks), cycles >= _THREADED_FROM


def _passes(work: Sequence[Instruction]) -> int:
    """At most this many: each reduction that has a later instruction may start another."""
    return 1 + sum(isinstance(each.function, Reduce) for each in work[:-1])


def argument_table(
    head: list[int], body: list[int], walks: Sequence[Sequence[list[int]]]
) -> list[int]:
    """The kernel's arguments, laid out as `Field` says. `head` starts at `ITEMS`."""
    for rows in walks:
        head = [*head, Field.STRIDES + len(body), len(rows)]
        body = [*body, *itertools.chain(*rows)]
    return [*llvm().runtime, *head, *body]


def merged_axes(
    shape: Shape, reduced: Sequence[int], strides: Sequence[Sequence[int]]
) -> list[Axis]:
    """Innermost first, with neighbours joined where every array runs on from one to the next."""
    axes: list[Axis] = []
    for at in reversed(memory_order(strides, len(shape))):
        axis = Axis(shape[at], tuple(each[at] for each in strides), at in reduced)
        if axes and axis[1:] == (_times(axes[-1].length, axes[-1].strides), axes[-1].reduced):
            axes[-1] = axes[-1]._replace(length=axes[-1].length * axis.length)
        elif axis.length > 1:
            axes.append(axis)
    return axes


def _times(factor: int, strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(factor * stride for stride in strides)


def row_of(
    variant: Variant, length: int, strides: Sequence[int], position: int = 0, term: int = 0
) -> list[int]:
    """An axis as the kernel reads it."""
    return [length, *strides, *[0] * (variant.cursors - len(strides) - 2), position, term]


def _work_items(
    variant: Variant,
    axes: Sequence[Axis],
    vector: Axis,
    terms: int,
    parts: Sequence[int],
) -> tuple[int, int, list[list[int]]]:
    """The length of a tile, the terms of an item, and the rows of the outer axes."""
    lanes, kept = variant.lanes, [axis for axis in axes if not axis.reduced or axis is vector]
    across = _transposed_partner(variant, kept, vector)
    reduces = any(isinstance(x.function, Reduce | Accumulate) for x in variant.program.instructions)
    longest = LONGEST_TILE if reduces else _PLAIN_TILE
    if across:
        kept = [across, *(axis for axis in kept if axis is not across)]
        is_crowded = any(
            stride and not stride % _CROWDING_STRIDE for stride in example(vector.strides)
        )
        longest = max(_CROWDED_TILE, lanes) if is_crowded else _TRANSPOSED_TILE
    count, *between_sinks = parts or (1,)
    between = (0,) * len(variant.sources) + tuple(between_sinks or [0] * len(variant.sinks))
    cuts_rows = vector.reduced and terms < count
    is_whole = vector.reduced or vector.length <= longest
    tiles = (count if cuts_rows else 1) if is_whole else -(-vector.length // longest)
    tile = -(-vector.length // (tiles * lanes)) * lanes
    terms_per_item = terms if cuts_rows else -(-terms // count)
    rows = []
    for axis in kept:
        if axis is not vector:
            rows.append(row_of(variant, axis.length, axis.strides))
        elif not is_whole:
            rows.append(row_of(variant, tiles, _times(tile, vector.strides), position=tile))
    if cuts_rows:
        moves = [a + b for a, b in zip(_times(tile, vector.strides), between, strict=True)]
        rows.append(row_of(variant, count, moves, position=tile))
    elif count > 1 or not rows:
        rows.append(row_of(variant, count, between, term=terms_per_item))
    return tile, terms_per_item, rows


def _transposed_partner(variant: Variant, kept: Sequence[Axis], vector: Axis) -> Axis | None:
    """The axis along which an array that is scattered along the vector axis is contiguous."""
    for at, access in enumerate((*variant.sources, *variant.sinks)):
        if access.step is None and not vector.reduced:
            for axis in kept:
                if abs(axis.strides[at]) == access.dtype.itemsize:
                    return axis
    return None
