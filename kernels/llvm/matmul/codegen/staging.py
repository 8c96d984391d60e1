"""The code of one work item of a layer on 8-bit integers, whose rows are first copied side by side.

The copy has all taps of a row in one line, in the form that the tile multiplies. So one tile
serves every layout, count of channels, padding and zero point.
"""

import numpy as np
from llvmlite import ir

from opswitch.kernels.llvm.ir.builder import BYTE, INT64, Value, stored_type
from opswitch.kernels.llvm.ir.memory import Stream
from opswitch.kernels.llvm.ir.tasks import Worker
from opswitch.kernels.llvm.jit.variant import Field, Variant
from opswitch.kernels.llvm.matmul.codegen.blocks import Layer
from opswitch.runtime.pool import CACHE_LINE


class Staged(Layer):
    def __init__(self, worker: Worker, variant: Variant) -> None:
        super().__init__(worker, variant)
        self.is_widened = not self.tile.takes_bytes
        self.channels = variant.channels
        self.staged = np.dtype(np.int16 if self.is_widened else np.uint8)

    def emit(self) -> None:
        b, given, most = self.b, self.given, self.worker.fields[Field.TERMS_PER_ITEM]
        used = b.mul(b.mul(given.taps, given.depth), INT64(self.staged.itemsize))
        # What follows a row's last number is multiplied by weights of zero.
        words = b.udiv(b.add(used, INT64(3)), INT64(4))
        # An odd count of cache lines spreads the rows over the cache's sets.
        lines = b.or_(b.udiv(b.add(used, INT64(CACHE_LINE - 1)), INT64(CACHE_LINE)), INT64(1))
        row_bytes = b.mul(lines, INT64(CACHE_LINE))
        sums_bytes = b.mul(given.pitch, self.with_spare_rows(most))
        is_new = self.watching_rows()
        with (
            self.worker.scratch(b.add(sums_bytes, b.mul(row_bytes, most))) as sums,
            self.worker.items() as item,
        ):
            rows = self.row_count(item)
            with b.if_then(is_new(item)):
                self._stage(item, rows, b.add(sums, sums_bytes), row_bytes)
            self.multiply(item, rows, INT64(0), INT64(1), sums, given.pitch, INT64(0), words)
            with self.each_row(item, sums, given.pitch) as (here, row):
                self.finish(here, row)

    def _stage(self, item: Value, rows: Value, data: Value, row_bytes: Value) -> None:
        b, given = self.b, self.given
        tap_bytes = b.mul(given.depth, INT64(self.staged.itemsize))
        self.find_places(item)
        with b.chunks(given.taps, given.taps_per_chunk) as (first, taps):
            self.fill_table(first, taps, rows)
            with b.counting(INT64(0), rows) as row, b.counting(INT64(0), taps) as tap:
                offset = b.add(b.mul(row, row_bytes), b.mul(b.add(first, tap), tap_bytes))
                self._copy(self.pixel(row, tap), b.add(data, offset))
        self.list_rows(rows, data, row_bytes)

    def _copy(self, pixel: Stream, target: Value) -> None:
        """Whole vectors of its channels if they lie side by side, and the rest one by one."""
        b, count, start = self.b, self.given.depth, INT64(0)
        zero, widest = self.zero_at(pixel), 4 * self.tile.lanes // self.staged.itemsize

        def copy(index: Value, lanes: int) -> None:
            source = b.offset(pixel.start, b.mul(index, pixel.stride))
            numbers = b.load(source, typ=ir.VectorType(BYTE, lanes), align=1)
            place = b.at(target, index, stored_type(self.staged))
            b.store(self._as_staged(numbers, zero), place, align=1)

        for channel in range(self.channels):
            copy(INT64(channel), 1)
        for lanes in () if self.channels else (widest, 8, 1) if pixel.access.step == 1 else (1,):
            stop = b.and_(count, INT64(-lanes))
            with b.counting(start, stop, lanes) as index:
                copy(index, lanes)
            start = stop

    def _as_staged(self, numbers: Value, zero: Value) -> Value:
        """Centred if there is room for that. Otherwise unsigned, and the epilogue centres them."""
        b, dtype = self.b, self.data.dtype
        if self.is_widened:
            return self.centred(numbers, zero, self.staged)
        shift = b.add(b.sub(self.zero, zero), BYTE(-128 if dtype.kind == "i" else 0))
        return b.add(numbers, b.splat(shift, numbers.type.count))
