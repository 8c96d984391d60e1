"""The code of one work item of a layer: a block of sums, and then the loop that takes them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from opswitch.kernels.llvm.ir.builder import BYTE, INT32, INT64, POINTER, Value
from opswitch.kernels.llvm.ir.functions import convert
from opswitch.kernels.llvm.ir.memory import Stream
from opswitch.kernels.llvm.ir.tasks import Worker
from opswitch.kernels.llvm.jit.variant import (
    COLUMN,
    DEPTH_PER_CHUNK,
    MOST_TAPS,
    ROW,
    TABLE_PITCH,
    TERM,
    Field,
    LayerFields,
    Variant,
)
from opswitch.kernels.llvm.loops.codegen.sweeps import Sweeps
from opswitch.kernels.llvm.matmul.codegen.tiles import Operands, multiply
from opswitch.operators.define.checks import DType

_ROWS_AT_ONCE = 8
_ROWS = ir.VectorType(INT64, _ROWS_AT_ONCE)


class Layer:
    """The arrays are the data in the place of the sums, the loop's, the weights and zeros.

    The result's rows are the terms of the walk, and its columns the vector axis.
    """

    def __init__(self, worker: Worker, variant: Variant) -> None:
        assert variant.tile is not None
        self.worker, self.b, self.tile = worker, worker.b, variant.tile
        self.sweeps = Sweeps(worker, variant)
        self.own = len(self.sweeps.accesses)
        first = Field.STRIDES + self.own
        self.taps_at = first + len(LayerFields._fields)
        self.given = LayerFields(*map(worker.argument, range(first, self.taps_at)))
        self.zeros = self.b.lane(worker.origin, self.own + 1)
        self._table = worker.reserve(8 * MOST_TAPS * TABLE_PITCH)
        self._places = [worker.reserve(8 * TABLE_PITCH) for _ in range(3)]
        self._room = worker.reserve(
            4 * DEPTH_PER_CHUNK * self.tile.columns * bool(self.tile.packing)
        )
        self.data = variant.data or variant.sources[0]
        if self.data.dtype.itemsize == 1:
            self.zero = self.b.load(self.b.at(self.b.lane(worker.origin, 1)), typ=BYTE)

    @property
    def table(self) -> Value:
        return self.worker.reserved(self._table)

    @property
    def places(self) -> list[Value]:
        """Each row's address, and where it lies down and across the image."""
        return [*map(self.worker.reserved, self._places)]

    def emit(self) -> None:
        b, given = self.b, self.given
        room = b.mul(given.pitch, self.with_spare_rows(self.worker.fields[Field.TERMS_PER_ITEM]))
        with self.worker.scratch(room) as sums, self.worker.items() as item:
            rows = self.row_count(item)
            self.find_places(item)
            with b.chunks(given.taps, given.taps_per_chunk) as (tap, taps):
                self.fill_table(tap, taps, rows)
                self.multiply(item, rows, tap, taps, sums, given.pitch)
            with self.each_row(item, sums, given.pitch) as (here, row):
                self.finish(here, row)

    def with_spare_rows(self, rows: Value) -> Value:
        """The last tile may reach past the rows."""
        return self.b.add(rows, INT64(self.tile.rows))

    def row_count(self, item: Value) -> Value:
        b, fields = self.b, self.worker.fields
        left = b.sub(fields[Field.TERMS], b.lane(item, TERM))
        return b.smaller(left, fields[Field.TERMS_PER_ITEM])

    @contextmanager
    def each_row(self, item: Value, first: Value, step: Value) -> Iterator[tuple[Value, Value]]:
        """Around code that gets a row's cursors, and a number that grows by `step` with each."""
        b, fields, start = self.b, self.worker.fields, self.b.lane(item, TERM)
        axes, number = (fields[Field.REDUCED_AT], fields[Field.REDUCED_RANK]), b.variable(first)
        with self.worker.walk(*axes, item, start, b.add(start, self.row_count(item))) as here:
            yield here, number.get()
            number.add(step)

    def find_places(self, item: Value) -> None:
        with self.each_row(item, INT64(0), INT64(1)) as (here, row):
            for places, lane in zip(self.places, (0, ROW, COLUMN), strict=True):
                self.b.store(self.b.lane(here, lane), self.b.offset(places, row, INT64))

    def pixel(self, row: Value, tap: Value) -> Stream:
        """The channels of one of a row's taps, as the table has it."""
        b = self.b
        entry = b.offset(self.table, b.add(b.mul(tap, INT64(TABLE_PITCH)), row), INT64)
        return Stream(self.data, b.load(entry, typ=POINTER), self.given.step)

    def zero_at(self, pixel: Stream) -> Value:
        """The zero point of 8-bit data, and None for floats. That of the padding is 0."""
        if self.data.dtype.kind == "f":
            return None
        is_padding = self.b.icmp_unsigned("==", self.b.ptrtoint(pixel.start, INT64), self.zeros)
        return self.b.select(is_padding, BYTE(0), self.zero)

    def centred(self, numbers: Value, zero: Value, dtype: DType) -> Value:
        """A vector of the data less its zero point, in `dtype`."""
        if zero is None:
            return numbers
        b, zeros = self.b, self.b.splat(zero, numbers.type.count)
        wide = (convert(b, each, self.data.dtype, dtype) for each in (numbers, zeros))
        return (b.fsub if dtype.kind == "f" else b.sub)(*wide)

    def watching_rows(self) -> Callable[[Value], Value]:
        """A test of whether an item has other data than the one before, whose copy could serve."""
        b, last = self.b, [self.b.variable(INT64(-1)) for _ in range(2)]

        def is_new(item: Value) -> Value:
            now = b.lane(item, 0), b.lane(item, TERM)
            changed = [b.icmp_signed("!=", x.get(), y) for x, y in zip(last, now, strict=True)]
            for each, value in zip(last, now, strict=True):
                each.set(value)
            return b.or_(*changed)

        return is_new

    def list_rows(self, rows: Value, first: Value, row_bytes: Value) -> None:
        """Have the table lead to copies of the rows."""
        b = self.b
        with b.counting(INT64(0), self.with_spare_rows(rows)) as row:
            start = b.add(first, b.mul(b.smaller(row, b.sub(rows, INT64(1))), row_bytes))
            b.store(start, b.offset(self.table, row, INT64))

    def finish(self, here: Value, sums: Value) -> None:
        """Run the loop on one row of sums."""
        with self.sweeps.sweep(self.b.insert_element(here, sums, INT32(0)), [], [self.own - 1]):
            pass

    def multiply(
        self, item: Value, rows: Value, tap: Value, taps: Value, sums: Value, pitch: Value,
        point: Value | None = None, terms: Value | None = None,
    ) -> None:  # fmt: skip
        """Each panel is used for all rows while it is in the first level of the cache.

        With a `point`, the terms lie side by side that far into each row, and start new sums.
        """
        b, given, width = self.b, self.given, self.tile.columns
        columns, step = self.worker.tile_length(item), INT64(4) if point else given.step
        table, weights = b.ptrtoint(self.table, INT64), b.lane(item, self.own)
        results = (sums, pitch) if point else self._results(item)
        term_bytes, term_step = INT64(self.tile.term_bytes), b.mul(step, INT64(self.tile.floats))
        room = b.ptrtoint(self.worker.reserved(self._room), INT64)
        with b.chunks(terms or given.depth, given.depth_per_chunk) as (done, depth):
            before = b.mul(b.add(b.mul(tap, given.depth), done), term_bytes)
            after = b.add(before, b.mul(b.mul(taps, depth), term_bytes))
            # After the last panel comes the next chunk of the first, or else the next item.
            end = b.mul(b.udiv(b.add(columns, INT64(width - 1)), INT64(width)), given.panel_bytes)
            following = b.select(b.icmp_signed("<", after, given.panel_bytes), after, end)
            panel = b.variable(b.add(weights, before))
            with b.counting(INT64(0), columns, width) as column:
                ahead = b.select(
                    b.icmp_signed(">", b.sub(columns, column), INT64(width)),
                    b.add(panel.get(), given.panel_bytes),
                    b.add(weights, following),
                )
                operands = Operands(
                    table, rows, taps, depth,
                    b.add(b.mul(done, term_step), point or INT64(0)), step, panel.get(),
                    b.add(sums, b.mul(column, INT64(4))), pitch, done if point else before, ahead,
                    b.add(results[0], b.mul(column, INT64(4))), results[1], self.zeros, room,
                )  # fmt: skip
                multiply(b, given.multiply, operands)
                panel.add(given.panel_bytes)

    def _results(self, item: Value) -> tuple[Value, Value]:
        """Where an item's results start and their pitch, provided that all rows are in line."""
        b, moves = self.b, self.worker.axis(self.worker.fields[Field.REDUCED_AT])[1]
        pitch = b.lane(moves, self.own - 1)
        return b.add(b.lane(item, self.own - 1), b.mul(b.lane(item, TERM), pitch)), pitch

    def fill_table(self, first: Value, taps: Value, rows: Value) -> None:
        """Where each row finds each of these taps. One that lies in the padding finds zeros."""
        b, given = self.b, self.given

        def spread(value: Value) -> Value:
            return b.splat(value, _ROWS_AT_ONCE)

        zeros = spread(self.zeros)
        with b.counting(INT64(0), taps) as tap:
            at = b.add(INT64(self.taps_at), b.mul(b.add(first, tap), INT64(3)))
            moves = [spread(self.worker.argument(b.add(at, INT64(each)))) for each in range(3)]
            entries = b.offset(self.table, b.mul(tap, INT64(TABLE_PITCH)), INT64)
            with b.counting(INT64(0), rows, _ROWS_AT_ONCE) as row:
                address, down, across = (
                    b.add(b.load(b.offset(places, row, INT64), typ=_ROWS, align=8), move)
                    for places, move in zip(self.places, moves, strict=True)
                )
                is_inside = b.and_(
                    b.icmp_unsigned("<", down, spread(given.height)),
                    b.icmp_unsigned("<", across, spread(given.width)),
                )
                b.store(b.select(is_inside, address, zeros), b.offset(entries, row, INT64), align=8)
            # The last tile may reach past the rows.
            first_row = spread(b.load(entries, typ=INT64))
            b.store(first_row, b.offset(entries, rows, INT64), align=8)
