"""The code of one work item of a layer: a block of sums, and then the loop that takes them."""

from llvmlite import ir

from opswitch.kernels.llvm.codegen.builder import INT32, INT64, Value
from opswitch.kernels.llvm.codegen.sweeps import Sweeps
from opswitch.kernels.llvm.codegen.tasks import Worker
from opswitch.kernels.llvm.codegen.tiles import Operands, multiply
from opswitch.kernels.llvm.variant import (
    COLUMN,
    MOST_TAPS,
    ROW,
    TABLE_PITCH,
    TERM,
    Field,
    LayerFields,
    Variant,
)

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
        self.table = self.b.slot(INT64, MOST_TAPS * TABLE_PITCH)
        self.places = [self.b.slot(INT64, TABLE_PITCH) for _ in range(3)]

    def emit(self) -> None:
        b, fields, pitch = self.b, self.worker.fields, self.given.pitch
        axes = fields[Field.REDUCED_AT], fields[Field.REDUCED_RANK]
        room = b.mul(pitch, b.add(fields[Field.TERMS_PER_ITEM], INT64(self.tile.rows)))
        with self.worker.scratch(room) as sums, self.worker.items() as cursors:
            start = b.lane(cursors, TERM)
            stop = b.smaller(b.add(start, fields[Field.TERMS_PER_ITEM]), fields[Field.TERMS])
            count = b.variable(INT64(0))
            with self.worker.walk(*axes, cursors, start, stop) as here:
                for places, lane in zip(self.places, (0, ROW, COLUMN), strict=True):
                    b.store(b.lane(here, lane), b.offset(places, count.get(), INT64))
                count.add(INT64(1))
            self._sum(cursors, count.get(), sums)
            row = b.variable(sums)
            with self.worker.walk(*axes, cursors, start, stop) as here:
                here = b.insert_element(here, row.get(), INT32(0))
                with self.sweeps.sweep(here, [], [self.own - 1]):
                    pass
                row.add(pitch)

    def _sum(self, cursors: Value, rows: Value, sums: Value) -> None:
        """Each panel is used for all rows while it is in the first level of the cache."""
        b, given, width = self.b, self.given, self.tile.columns
        columns = self.worker.tile_length(cursors)
        table, weights = b.ptrtoint(self.table, INT64), b.lane(cursors, self.own)
        with b.chunks(given.taps, given.taps_per_chunk) as (tap, taps):
            self._fill_table(tap, taps, rows)
            with b.chunks(given.depth, given.depth_per_chunk) as (done, depth):
                before = b.mul(b.add(b.mul(tap, given.depth), done), INT64(4 * width))
                after = b.add(before, b.mul(b.mul(taps, depth), INT64(4 * width)))
                # After the last panel comes the next chunk of the first, or else the next item.
                end = b.mul(
                    b.udiv(b.add(columns, INT64(width - 1)), INT64(width)), given.panel_bytes
                )
                following = b.select(b.icmp_signed("<", after, given.panel_bytes), after, end)
                panel = b.variable(b.add(weights, before))
                with b.counting(INT64(0), columns, width) as column:
                    left = b.sub(columns, column)
                    ahead = b.select(
                        b.icmp_signed(">", left, INT64(width)),
                        b.add(panel.get(), given.panel_bytes),
                        b.add(weights, following),
                    )
                    offset = b.mul(column if self.tile.depthwise else done, given.step)
                    operands = Operands(
                        table, rows, taps, left if self.tile.depthwise else depth, offset,
                        given.step, panel.get(), b.add(sums, b.mul(column, INT64(4))), given.pitch,
                        before, ahead,
                    )  # fmt: skip
                    multiply(b, given.multiply, operands)
                    panel.add(given.panel_bytes)

    def _fill_table(self, first: Value, taps: Value, rows: Value) -> None:
        """Where each row finds each of these taps. One that lies in the padding finds zeros."""
        b, given = self.b, self.given

        def spread(value: Value) -> Value:
            return b.splat(value, _ROWS_AT_ONCE)

        zeros = spread(b.lane(self.worker.origin, self.own + 1))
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
