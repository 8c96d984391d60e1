"""The code of one work item of a Winograd layer, whose rows are patches and whose taps are points.

A row of the working memory has all the points of one patch, which are transformed in place.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from opswitch.kernels.llvm.ir.builder import INT64, Value, constant
from opswitch.kernels.llvm.ir.memory import Stream, Window
from opswitch.kernels.llvm.ir.tasks import Worker
from opswitch.kernels.llvm.jit.variant import Field, Variant
from opswitch.kernels.llvm.matmul.codegen.patches import Patches
from opswitch.kernels.llvm.matmul.winograd import transforms
from opswitch.runtime.pool import CACHE_LINE
from opswitch.storage import Array


class Winograd(Patches):
    def __init__(self, worker: Worker, variant: Variant) -> None:
        super().__init__(worker, variant)
        b, side = self.b, self.patch.sides[0]
        self.span, self.matrices = side + 2, transforms(side)
        self.is_whole = self.tile.form == "pairs"
        lines = b.add(b.udiv(b.sub(self.given.depth, INT64(1)), INT64(CACHE_LINE // 4)), INT64(2))
        self.data_pitch = b.mul(lines, INT64(CACHE_LINE))

    def emit(self) -> None:
        b, given, fields = self.b, self.given, self.worker.fields
        data_row, sums_row = (
            b.add(b.mul(pitch, given.taps), INT64(CACHE_LINE))
            for pitch in (self.data_pitch, given.pitch)
        )
        most = fields[Field.TERMS_PER_ITEM]
        data_bytes, sums_bytes = b.mul(data_row, most), b.mul(sums_row, self.with_spare_rows(most))
        is_new = self.watching_rows()
        with (
            self.worker.scratch(b.add(data_bytes, sums_bytes)) as data,
            self.worker.items() as item,
        ):
            sums, rows = b.add(data, data_bytes), self.row_count(item)
            # The items of one block of patches follow each other, and share its points.
            with b.if_then(is_new(item)):
                self._spread(item, rows, data, data_row)
            with b.counting(INT64(0), given.taps) as point:
                offset, target = b.mul(point, self.data_pitch), b.mul(point, given.pitch)
                self.multiply(item, rows, point, INT64(1), b.add(sums, target), sums_row, offset)
            with self.each_row(item, sums, sums_row) as (here, row):
                columns = self.worker.tile_length(here)
                self._transform(self.matrices.results, row, given.pitch, columns)
                self.finish_patch(here, row, self.span)

    def _spread(self, item: Value, rows: Value, data: Value, row_bytes: Value) -> None:
        """Take each patch's pixels to its points, and leave the addresses of those in the table."""
        b, given = self.b, self.given
        self.find_places(item)
        self.fill_table(INT64(0), given.taps, rows)
        with b.counting(INT64(0), rows) as row:
            start, pixel = b.add(data, b.mul(row, row_bytes)), partial(self.pixel, row)
            self._transform(self.matrices.data, start, self.data_pitch, given.depth, pixel)
        self.list_rows(rows, data, row_bytes)

    def _transform(
        self, matrix: Array, start: Value, pitch: Value, length: Value,
        source: Callable[[Value], Stream] | None = None,
    ) -> None:  # fmt: skip
        """`matrix` down and then across a square of vectors, which may first come from `source`."""
        b, span, is_paired = self.b, self.span, self.is_whole and source is not None
        access = self.dense._replace(dtype=np.dtype(np.int16)) if is_paired else self.dense
        lanes, count = self.tile.lanes << is_paired, b.shl(length, INT64(int(is_paired)))

        def own(point: Value) -> Stream:
            return Stream(access, b.at(start, b.mul(point, pitch)), None)

        passes = (source or own, span, 1, span), (own, len(matrix), span, 1)
        for read, lines, between, along in passes:
            with b.counting(INT64(0), INT64(lines * between), between) as first:
                points = [b.add(first, INT64(at * along)) for at in range(span)]
                streams, targets = [*map(read, points)], [*map(own, points)]
                zeros = [None if read is own else self.zero_at(each) for each in streams]
                with b.counting(INT64(0), count, lanes) as index:
                    # The working memory has room for whole vectors.
                    loaded = Window(b, lanes, index, None if read is own else count).load(streams)
                    vectors = [*map(partial(self.centred, dtype=access.dtype), loaded, zeros)]
                    results = [self._combined(factors, vectors) for factors in matrix]
                    if self.is_whole and not source:
                        # Along each axis, the weights were doubled to make them whole.
                        results = [b.ashr(each, constant(each.type, 1)) for each in results]
                    Window(b, lanes, index, None).store(targets[: len(matrix)], results)

    def _combined(self, factors: Array, vectors: Sequence[Value]) -> Value:
        b, kind = self.b, vectors[0].type
        terms = [(x, vector) for x, vector in zip(factors.tolist(), vectors, strict=True) if x]
        if self.is_whole:
            return reduce(b.add, [b.mul(vector, constant(kind, int(x))) for x, vector in terms])
        (first, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = b.fmul(total, constant(kind, first))
        for factor, vector in rest:
            total = b.intrinsic("fmuladd", vector, constant(kind, factor), total)
        return total
