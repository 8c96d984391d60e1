"""Arranging a linear layer as a generated product: its tile, its packed weights and its blocks.

The code depends on the tile and the epilogue alone, and the packed weights on the tile alone. So
all batch sizes, lengths and images share both, and give each element the same sum.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from operator import mul
from typing import NamedTuple

import numpy as np

from opswitch.kernels.llvm.jit.library import llvm
from opswitch.kernels.llvm.jit.variant import (
    DEPTH_PER_CHUNK,
    MOST_ROWS,
    MOST_TAPS,
    MOST_TASKS,
    Access,
    Form,
    LayerFields,
    Nest,
    Packing,
    Patch,
    Tile,
    Variant,
)
from opswitch.kernels.llvm.loops.cycles import step_of
from opswitch.kernels.llvm.loops.nest import Axis, argument_table, loop_strides, merged_axes, row_of
from opswitch.operators.define.checks import DType
from opswitch.operators.fused.loop import Loop
from opswitch.operators.fused.loop_functions import is_transcendental
from opswitch.runtime.pool import CACHE_LINE, large_block
from opswitch.storage import Array, Shape, Spec
from opswitch.storage.lengths import example, larger, smaller
from opswitch.storage.magnitude import without_subnormals

# By the lanes of a register: the rows of a tile of so many vectors, the best first. AVX-512 has 32
# registers, and the others have 16. Each row also takes a general register for its address.
_ROWS = {16: {4: 6, 3: 8, 2: 8, 1: 8}, 8: {2: 6, 3: 4, 1: 8}, 4: {2: 4, 1: 8}}
# A tile of one vector loads a float for each multiplication, and so waits for its loads.
_NARROW_COST = 1.2
# A block's sums stay in the second level of the cache.
_MOST_COLUMNS = 192
_ITEMS_PER_THREAD = 8
# This many stay in the second level, for each thread to read them all.
_FEW_WEIGHTS = 1 << 16
# In cycles. The team is still spinning after the layer before.
THREADED_FROM = 12_000
_CYCLES_PER_WEIGHT = 0.15
# Winograd magnifies the error of a sum, which shorter chunks keep down.
_PATCH_DEPTH, _PATCH_COLUMNS, _COLUMNS_PER_PATCH = 128, 64, 8
# So few are staged one by one, and a loop over them would take longer than they do.
_FEW_CHANNELS = 4
_SINGLE = np.dtype(np.float32)


class Product(NamedTuple):
    """A result of `shape`, in which each element is a sum over the taps and `depth` floats.

    axis: the result's columns, which fall into `groups`. Each group has floats of its own.
    moves: for each of the result's axes, how far the data's window moves in bytes, rows and
        columns of the `image`.
    taps: where each lies from the window's corner, in the same terms.
    step: the bytes between the floats.
    patch: each row is one of these, and the taps are the pixels under it.
    dtype: the data's. In the place of floats it may have 8-bit integers.
    packing: that of the weights. The `depth` then counts groups of floats.
    is_narrow: 16 bits hold the sum of any two neighbouring products of bytes.
    """

    shape: Shape
    axis: int
    moves: Sequence[Shape]
    depth: int
    step: int
    groups: int = 1
    taps: Sequence[Shape] = ((0, 0, 0),)
    image: Shape = (1, 1)
    patch: Patch | None = None
    dtype: DType = _SINGLE
    packing: Packing | None = None
    is_narrow: bool = False

    @property
    def sides(self) -> Shape:
        """How many results along each axis make one row."""
        sides = [1, 1, *self.patch.sides] if self.patch else [1] * len(self.shape)
        sides[self.axis] = self.shape[self.axis]
        return tuple(sides)

    @property
    def rows(self) -> Shape:
        """How many lie along each axis."""
        return tuple(-(-n // side) for n, side in zip(self.shape, self.sides, strict=True))

    @property
    def is_depthwise(self) -> bool:
        return bool(self.patch and self.patch.reads)

    @property
    def blocks(self) -> Shape:
        """The groups, and the columns of each. A depthwise layer takes its groups as columns."""
        groups = 1 if self.is_depthwise else self.groups
        return groups, self.shape[self.axis] // groups

    @property
    def tile(self) -> Tile:
        if self.is_depthwise:
            return usual_tile(1)
        tile = _best_tile(self.blocks[1], llvm().register_bytes // 4)
        if self.dtype == _SINGLE:
            return tile._replace(packing=self.packing)
        direct: Form = "quads" if has_vnni() else "narrow" if self.is_narrow else "widened"
        form = "pairs" if self.patch else direct
        # A narrow tile holds ones in a register, for which one of 16 has no room beside 12 sums.
        is_full = form == "narrow" and tile.lanes < 16 and tile.rows * tile.vectors == 12
        return tile._replace(form=form, rows=tile.rows - is_full)

    @property
    def is_staged(self) -> bool:
        return self.dtype != _SINGLE and not self.patch

    @property
    def terms(self) -> int:
        """Of one sum, as the tile counts them."""
        if self.patch and self.patch.reads:
            return len(self.patch.reads[0])
        per_term = (4 if self.tile.takes_bytes else 2) if self.is_staged else 1
        return -(-len(self.taps) * self.depth // per_term)


def has_vnni() -> bool:
    return llvm().has_vnni


@lru_cache(maxsize=256)
def _best_tile(columns: int, lanes: int) -> Tile:
    def cost(tile: Tile) -> float:
        return (
            -(-columns // tile.columns) * tile.columns * (_NARROW_COST if tile.vectors == 1 else 1)
        )

    tiles = [Tile(rows, vectors, lanes) for vectors, rows in _ROWS[lanes].items()]
    return next(tile for tile in tiles if cost(tile) <= 1.02 * min(map(cost, tiles)))


def usual_tile(vectors: int) -> Tile:
    lanes = llvm().register_bytes // 4
    return Tile(_ROWS[lanes][vectors], vectors, lanes)


def packed(weights: Array, tile: Tile) -> Array:
    """From (groups, columns, taps, depth) to panels of a tile's columns, filled up with zeros."""
    groups, columns, *rest = weights.shape
    shape = groups, -(-columns // tile.columns), *rest, tile.columns
    panels = large_block(weights.itemsize * math.prod(shape)).view(weights.dtype).reshape(shape)
    panels[:, -1] = 0
    # A few panels at a time, so that no temporary array is as large as the weights.
    count = max((1 << 16) // panels[:, 0].size, 1)
    whole = columns // tile.columns
    for first in range(0, whole, count):
        stop = min(first + count, whole)
        part = weights[:, first * tile.columns : stop * tile.columns]
        part = np.moveaxis(part.reshape(groups, -1, tile.columns, *rest), 2, -1)
        panels[:, first:stop] = without_subnormals(part)
    if left := columns % tile.columns:
        panels[:, -1, ..., :left] = np.moveaxis(without_subnormals(weights[:, -left:]), 1, -1)
    return panels


def accesses(
    program: Loop,
    specs: Sequence[Spec],
    strides: Sequence[Shape],
    axis: int,
    summed: int | None = None,
    is_whole: bool = False,
) -> tuple[tuple[Access, ...], tuple[Access, ...]]:
    """Of a loop on a product. `specs` are its other inputs and then its output."""
    values = [*range(1, program.inputs), *program.outputs]
    *sources, sink = (
        Access(
            value, spec.dtype, step_of(own[axis], spec.dtype.itemsize),
            spans=summed is not None and own[summed] != 0, fixed=not any(own),
        )
        for value, spec, own in zip(values, specs, strides, strict=True)
    )  # fmt: skip
    first = Access(
        0, np.dtype("i4" if is_whole else "f4"), 1, spans=summed is not None, fixed=False
    )
    return (first, *sources), (sink._replace(step=1, fixed=False),)


def arrange_layer(product: Product, program: Loop, specs: Sequence[Spec]) -> Nest:
    """For the data, then the arrays with the `specs`, and then the packed weights and zeros."""
    shape, axis, tile, taps = product.shape, product.axis, product.tile, len(product.taps)
    strides, patch = [loop_strides(spec, shape) for spec in specs], product.patch
    (groups, columns), rows = product.blocks, math.prod(product.rows)
    is_costly = any(is_transcendental(each.function) for each in program.instructions)
    vectors = 2 if product.is_depthwise else 2 - tile.vectors % 2
    lanes = tile.lanes * (4 if is_costly and not columns % (4 * tile.lanes) else vectors)
    sources, sinks = accesses(program, specs, strides, axis, is_whole=product.dtype != _SINGLE)
    step = 1 if product.step == product.dtype.itemsize else None
    data = sources[0]._replace(dtype=product.dtype, step=step)
    is_copied = bool(patch or product.is_staged)
    variant = Variant(
        program, sources, sinks, lanes, tile=tile, patch=patch, data=data if is_copied else None,
        channels=product.depth if product.is_staged and product.depth <= _FEW_CHANNELS else 0,
    )  # fmt: skip

    panel_bytes, panels = tile.term_bytes * product.terms, -(-columns // tile.columns)
    weights, uses = groups * panels * panel_bytes // 4, 4 if product.is_depthwise else 0.5
    usual = example(rows)
    per_row = groups * panels * tile.vectors * product.terms * tile.floats * uses
    cycles = usual * per_row + weights * _CYCLES_PER_WEIGHT
    cycles += (
        example(math.prod(shape)) * (1 + len(program.instructions) + 16 * is_costly) / tile.lanes
    )
    is_threaded = cycles >= THREADED_FROM
    # Threads that keep their rows from layer to layer need little of each other's results.
    shares_rows = usual * (product.terms if product.is_staged else product.depth) > weights or (
        usual >= MOST_ROWS and weights <= _FEW_WEIGHTS
    )
    items = min(llvm().threads() * _ITEMS_PER_THREAD, int(2 * cycles / THREADED_FROM))
    wanted, unit = -(-items // groups) if is_threaded else 1, math.lcm(tile.columns, lanes)
    if product.is_depthwise:
        height, width = smaller(-(-rows // wanted), MOST_ROWS), -(-columns // unit) * unit
    elif patch:
        height, width = _winograd_block(rows, columns, tile, unit)
    else:
        height, width = _block(rows, columns, tile, unit, wanted, shares_rows)

    def along_columns(count: int, data: int, packed: int) -> list[int]:
        return [data, *(count * own[axis] for own in strides), packed]

    across = along_columns(width, 0, width // tile.columns * panel_bytes)
    blocks = [
        row_of(variant, -(-rows // height), [], term=height),
        row_of(variant, -(-columns // width), across, position=width),
    ][:: -1 if shares_rows or patch else 1]
    by_group = along_columns(columns, product.depth * product.step, panels * panel_bytes)
    outer = [*blocks, row_of(variant, groups, by_group)]
    items = math.prod(each[0] for each in outer)
    fields = LayerFields(
        multiply=0,
        taps=taps,
        taps_per_chunk=_evenly(taps, min(max(DEPTH_PER_CHUNK // product.depth, 1), MOST_TAPS)),
        depth=product.depth,
        depth_per_chunk=_evenly(
            product.terms if product.is_staged else product.depth,
            _PATCH_DEPTH if patch else DEPTH_PER_CHUNK // tile.floats,
        ),
        step=product.step,
        height=product.image[0],
        width=product.image[1],
        panel_bytes=panel_bytes,
        # A power of two would put all rows of a tile in one set of the cache.
        pitch=4 * width + CACHE_LINE,
    )
    head = [items, -(-items // MOST_TASKS), columns, width, rows, height]
    body = [4, *(own[axis] for own in strides), *fields, *(n for tap in product.taps for n in tap)]
    moves = _moves(product, variant, strides)
    for at in range(2, len(shape)) if patch else ():
        body += row_of(variant, shape[at] * sum(product.moves[at][1:]), [x[at] for x in moves])
    by_row = [[*map(mul, each, product.sides)] for each in moves]
    axes = merged_axes(product.rows, (), by_row) or [Axis(1, ())]
    walk = [row_of(variant, each.length, each.strides) for each in axes]
    return Nest(
        variant, argument_table(head, body, [outer, walk]), is_threaded and example(items) > 1
    )


def _evenly(total: int, most: int) -> int:
    """The length of the fewest equal chunks."""
    return math.ceil(total / math.ceil(total / most))


def _block(rows: int, columns: int, tile: Tile, unit: int, wanted: int, shares_rows: bool) -> Shape:
    """The rows and columns of a work item, of which there should be `wanted` or more."""
    totals, units = (rows, columns), (tile.rows, unit)
    most = [-(-total // each) for total, each in zip(totals, units, strict=True)]
    counts = [-(-most[0] // (MOST_ROWS // tile.rows)), -(-most[1] // max(_MOST_COLUMNS // unit, 1))]
    for at in (0, 1) if shares_rows else (1, 0):
        counts[at] = smaller(larger(counts[at], -(-wanted // counts[1 - at])), most[at])
    return tuple(-(-n // count) * each for n, count, each in zip(most, counts, units, strict=True))


def _winograd_block(rows: int, columns: int, tile: Tile, unit: int) -> Shape:
    """The points of a few patches stay in the cache. Many weights are better read for more."""
    most = max(min(columns // _COLUMNS_PER_PATCH, MOST_ROWS) // tile.rows, 2)
    width = _evenly(-(-columns // unit), max(_PATCH_COLUMNS // unit, 1)) * unit
    return _evenly(-(-rows // tile.rows), most) * tile.rows, width


def _moves(product: Product, variant: Variant, strides: Sequence[Shape]) -> list[Shape]:
    """For each cursor up to `COLUMN`, how far it moves along each of the result's axes."""
    data, down, across = zip(*product.moves, strict=True)
    unused = [(0,) * len(data)] * (variant.cursors - len(strides) - 5)
    return [data, *strides, *unused, down, across]
