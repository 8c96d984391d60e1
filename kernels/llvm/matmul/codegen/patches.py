"""Layers in which a row is a patch of neighbouring results, and its taps the pixels under it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import repeat

import numpy as np
from llvmlite import ir

from opswitch.kernels.llvm.ir.builder import FLOAT, INT32, INT64, Value, constant, like
from opswitch.kernels.llvm.ir.memory import Window
from opswitch.kernels.llvm.ir.tasks import Worker
from opswitch.kernels.llvm.jit.variant import COLUMN, ROW, Variant
from opswitch.kernels.llvm.matmul.codegen.blocks import Layer

_SINGLE = np.dtype(np.float32)


class Patches(Layer):
    def __init__(self, worker: Worker, variant: Variant) -> None:
        super().__init__(worker, variant)
        assert variant.patch is not None
        self.patch, self.dense = variant.patch, variant.sources[0]

    def finish_patch(self, corner: Value, sums: Value, per_line: int) -> None:
        """Run the loop on each result of a patch, which the image's edge may cut short."""
        b, sides, cursors, point = self.b, self.patch.sides, corner, INT64(0)
        at = b.add(INT64(self.taps_at), b.mul(self.given.taps, INT64(3)))
        with ExitStack() as nested:
            for side, lane in zip(sides, (ROW, COLUMN)[-len(sides) :], strict=True):
                end, moves = self.worker.axis(at)
                index, cursors = nested.enter_context(self._along(cursors, moves, side))
                nested.enter_context(b.if_then(b.icmp_signed("<", b.lane(cursors, lane), end)))
                point = b.add(b.mul(point, INT64(per_line)), index)
                at = b.add(at, INT64(1 + corner.type.count))
            self.finish(cursors, b.add(sums, b.mul(point, self.given.pitch)))

    @contextmanager
    def _along(self, start: Value, moves: Value, count: int) -> Iterator[tuple[Value, Value]]:
        cursors = self.b.variable(start)
        with self.b.counting(INT64(0), INT64(count)) as index:
            yield index, cursors.get()
            cursors.add(moves)


class Depthwise(Patches):
    """Each channel is a lane. The results of a patch share their loads of pixels and weights."""

    def emit(self) -> None:
        b, given = self.b, self.given
        room = b.mul(given.pitch, INT64(len(self.patch.reads)))
        with self.worker.scratch(room) as sums, self.worker.items() as item:
            self.find_places(item)
            self.fill_table(INT64(0), given.taps, self.row_count(item))
            with self.each_row(item, INT64(0), INT64(1)) as (here, row):
                self._sum(here, row, sums)
                self.finish_patch(here, sums, self.patch.sides[-1])

    def _sum(self, here: Value, row: Value, sums: Value) -> None:
        b, reads, lanes = self.b, self.patch.reads, self.tile.lanes
        vector, count = ir.VectorType(FLOAT, lanes), self.worker.tile_length(here)
        streams = [self.pixel(row, INT64(tap)) for tap in range(1 + max(map(max, reads)))]
        weights, zeros = b.lane(here, self.own), [*map(self.zero_at, streams)]
        targets = [b.add(sums, b.mul(self.given.pitch, INT64(at))) for at in range(len(reads))]

        def as_sums(total: Value) -> Value:
            """Floats hold every sum of 8-bit products over these few taps exactly."""
            return total if zeros[0] is None else b.fptosi(total, like(total, INT32))

        def multiply(window: Window) -> None:
            panel = b.at(weights, b.mul(window.index, INT64(len(reads[0]))), FLOAT)
            pixels = [*map(self.centred, window.load(streams), zeros, repeat(_SINGLE))]
            totals = [constant(vector, 0)] * len(reads)
            for at, taps in enumerate(zip(*reads, strict=True)):
                weight = b.load(b.offset(panel, at, vector), typ=vector, align=4)
                totals = [
                    b.intrinsic("fmuladd", pixels[tap], weight, total)
                    for tap, total in zip(taps, totals, strict=True)
                ]
            for target, total in zip(targets, totals, strict=True):
                b.store(as_sums(total), b.at(target, window.index, FLOAT), align=4)

        # Apart from the last, the windows have no branch, at which all pixels would be spilled.
        whole = b.and_(count, INT64(-lanes))
        with b.counting(INT64(0), whole, lanes) as index:
            multiply(Window(b, lanes, index, None))
        with b.if_then(b.icmp_signed("<", whole, count)):
            multiply(Window(b, lanes, whole, count))
