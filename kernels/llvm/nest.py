"""Arranging a loop's axes for given strides: which to vectorise, which to tile, which to share.

A *work item* is one tile of the vector axis, with all the reduced axes, at one place along the
other axes. Threads take a few items at a time.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opswitch.kernels.llvm.library import llvm
from opswitch.kernels.llvm.variant import (
    LONGEST_SAVED_ROW,
    LONGEST_TILE,
    Access,
    Field,
    Variant,
)
from opswitch.operators.checks import DType
from opswitch.operators.loop import Extent, Loop, Reduce
from opswitch.operators.loop_functions import TRANSCENDENTAL
from opswitch.storage import Order, Shape, Spec

# Up to this step, loading whole vectors and picking from them beats loading each element.
_LONGEST_STEP = 4
_MOST_LANES = 32
# Without buffers to fit in, a tile only has to leave work for the other threads.
_PLAIN_TILE = 4096
# A transposed array uses one cache line for each element of a tile.
_TRANSPOSED_TILE = 128
# NumPy's pairwise sum also adds this many values one after another.
_PLAIN_TERMS = 16

# Rough costs in cycles: of starting along the vector axis, of combining a vector's lanes, of a
# vector's access to memory, and of a transcendental function.
_START, _COMBINE, _ACCESS, _FUNCTION = 6, 12, 3, 12
# Waking the team takes about as long as this many cycles of work save.
_THREADED_FROM = 100_000
_CYCLES_PER_TASK = 25_000


class Axis(NamedTuple):
    """`strides` has an entry for each array."""

    length: int
    strides: tuple[int, ...]
    reduced: bool = False


class Nest(NamedTuple):
    variant: Variant
    arguments: list[int]
    threaded: bool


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
    strides = [loop_strides(spec, extent.shape, tables.get(value, 0)) for value, spec in arrays]
    sizes = [spec.dtype.itemsize for _, spec in arrays]
    needed = program.needed([value for value, _ in sinks], sources)
    work = [program.instruction(number) for number in needed if number not in sources]
    lanes = _lanes([each.dtype for each in (*work, *(spec for _, spec in arrays))])
    cycles = sum(_FUNCTION if each.function in TRANSCENDENTAL else 0.5 for each in work)
    reduces = [each for each in work if isinstance(each.function, Reduce)]
    spans = [any(each[axis] for axis in program.axes) for each in strides]
    # A reduced result is stored once for many elements.
    once = math.prod(extent.reduced) / math.prod(extent.shape)
    shares = [1 if at < len(sources) or varies else once for at, varies in enumerate(spans)]

    def cost(axis: Axis) -> float:
        """Of one element, with this as the vector axis."""
        steps = map(_step, axis.strides, sizes)
        costs = [lanes if step is None else _ACCESS * abs(step) for step in steps]
        access = sum(each * share for each, share in zip(costs, shares, strict=True))
        ends = _START + len(arrays) + axis.reduced * _COMBINE * len(reduces)
        return (-(-axis.length // lanes) * (1 + cycles + access) + ends) / axis.length

    axes = _merged_axes(extent.shape, program.axes, strides) or [Axis(1, tuple(sizes))]
    vector = min(axes, key=cost)
    inner = [axis for axis in axes if axis.reduced and axis is not vector]
    terms = math.prod(axis.length for axis in inner)
    per_lane = terms * (-(-vector.length // lanes) if vector.reduced else 1)
    accesses = [
        Access(value, spec.dtype, _step(stride, size), varies, not any(own) and value not in tables)
        for (value, spec), stride, size, varies, own in zip(
            arrays, vector.strides, sizes, spans, strides, strict=True
        )
    ]
    variant = Variant(
        program,
        tuple(accesses[: len(sources)]),
        tuple(accesses[len(sources) :]),
        lanes,
        by_rows=vector.reduced,
        walks=bool(inner),
        long_sums=per_lane > _PLAIN_TERMS and any(_drifts(*each) for each in reduces),
        saves_rows=vector.reduced
        and not inner
        and vector.length <= LONGEST_SAVED_ROW
        and any(each.function in TRANSCENDENTAL for each in work),
    )
    tile, terms_per_item, outer = _work_items(variant, axes, vector, terms, parts)
    items = math.prod(row[0] for row in outer)
    total = math.prod(extent.shape) * cost(vector)
    indexed = [
        number
        for value, spec in sources.items()
        for axis in range(tables.get(value, 0))
        for number in (spec.shape[axis], spec.strides[axis])
    ]
    outer_at = Field.STRIDES + len(arrays) + len(indexed)
    arguments = [
        *(items, math.ceil(items * _CYCLES_PER_TASK / total), vector.length, tile),
        *(terms, terms_per_item, outer_at, len(outer)),
        *(outer_at + len(outer) * (1 + variant.cursors), len(inner)),
        *vector.strides,
        *indexed,
    ]
    for row in (*outer, *(_row(variant, *axis[:2]) for axis in inner)):
        arguments += row
    return Nest(variant, arguments, total >= _THREADED_FROM and items > 1)


def _drifts(function: object, _: object, dtype: DType) -> bool:
    return isinstance(function, Reduce) and function.ufunc.__name__ == "add" and dtype.kind == "f"


def _lanes(dtypes: Sequence[DType]) -> int:
    """As many as fill a register with the narrowest floats, or else with the widest integers."""
    floats = [each.itemsize for each in dtypes if each.kind == "f"]
    size = min(floats) if floats else max(each.itemsize for each in dtypes)
    return min(llvm().register_bytes // size, _MOST_LANES)


def _step(stride: int, itemsize: int) -> int | None:
    step, rest = divmod(stride, itemsize)
    return step if not rest and abs(step) <= _LONGEST_STEP else None


def _merged_axes(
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


def _row(
    variant: Variant, length: int, strides: Sequence[int], position: int = 0, term: int = 0
) -> list[int]:
    """An axis as the kernel reads it."""
    return [length, *strides, *[0] * (variant.cursors - len(strides) - 2), position, term]


def _work_items(
    variant: Variant, axes: Sequence[Axis], vector: Axis, terms: int, parts: Sequence[int]
) -> tuple[int, int, list[list[int]]]:
    """The length of a tile, the terms of an item, and the rows of the outer axes."""
    lanes, kept = variant.lanes, [axis for axis in axes if not axis.reduced or axis is vector]
    across = _transposed_partner(variant, kept, vector)
    longest = LONGEST_TILE if variant.program.axes else _PLAIN_TILE
    if across:
        kept, longest = [across, *(axis for axis in kept if axis is not across)], _TRANSPOSED_TILE
    count, *between_sinks = parts or (1,)
    between = (0,) * len(variant.sources) + tuple(between_sinks or [0] * len(variant.sinks))
    cuts_rows = vector.reduced and terms < count
    tiles = (count if cuts_rows else 1) if vector.reduced else -(-vector.length // longest)
    tile = -(-vector.length // (tiles * lanes)) * lanes
    terms_per_item = terms if cuts_rows else -(-terms // count)
    rows = []
    for axis in kept:
        if axis is not vector:
            rows.append(_row(variant, axis.length, axis.strides))
        elif not vector.reduced and tiles > 1:
            rows.append(_row(variant, tiles, _times(tile, vector.strides), position=tile))
    if cuts_rows:
        moves = [a + b for a, b in zip(_times(tile, vector.strides), between, strict=True)]
        rows.append(_row(variant, count, moves, position=tile))
    elif count > 1 or not rows:
        rows.append(_row(variant, count, between, term=terms_per_item))
    return tile, terms_per_item, rows


def _transposed_partner(variant: Variant, kept: Sequence[Axis], vector: Axis) -> Axis | None:
    """The axis along which an array that is scattered along the vector axis is contiguous."""
    for at, access in enumerate((*variant.sources, *variant.sinks)):
        if access.step is None and not vector.reduced:
            for axis in kept:
                if abs(axis.strides[at]) == access.dtype.itemsize:
                    return axis
    return None
