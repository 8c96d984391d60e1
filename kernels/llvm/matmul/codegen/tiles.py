"""The innermost code of every generated product: a few rows times a panel, summed in registers."""

from functools import reduce
from typing import NamedTuple

from llvmlite import ir

from opswitch.kernels.llvm.ir.builder import (
    FLOAT,
    INT32,
    INT64,
    POINTER,
    VOID,
    Builder,
    Value,
    Variable,
    constant,
)
from opswitch.kernels.llvm.jit.variant import ENTRY, TABLE_PITCH, Tile
from opswitch.runtime.pool import CACHE_LINE

# Two units that each take four cycles need this many independent sums to stay busy.
_FEWEST_SUMS = 8
# `llvm.prefetch`: of data, for reading, into the second level of the cache; and for writing.
_PREFETCH, _TO_WRITE = (INT32(0), INT32(2), INT32(1)), (INT32(1), INT32(3), INT32(1))


class Operands(NamedTuple):
    """What the function takes. Each is an int64, and all distances are in bytes.

    table: for each tap, the address of each row. It and `sums` have room for whole tiles.
    depth: how many floats of a row to multiply. They start at `offset`, and lie `step` apart.
    panel: for each tap and float, a weight for each of the tile's columns.
    sums: the result, with rows `pitch` apart. Unless it `adds`, their contents are replaced.
    ahead: the panel that comes next, which is fetched meanwhile.
    results: where the rows will probably be written in the end, which is fetched too.
    zeros: the address of rows in the padding.
    """

    table: Value
    rows: Value
    taps: Value
    depth: Value
    offset: Value
    step: Value
    panel: Value
    sums: Value
    pitch: Value
    adds: Value
    ahead: Value
    results: Value
    results_pitch: Value
    zeros: Value = INT64(0)


_SIGNATURE = ir.FunctionType(VOID, [INT64] * len(Operands._fields))


def multiply(b: Builder, function: Value, operands: Operands) -> None:
    """Call the compiled tile that lies at the address `function`."""
    b.call(b.inttoptr(function, _SIGNATURE.as_pointer()), operands)


def generate(tile: Tile) -> Value:
    module = ir.Module("tile")
    _Multiplier(Builder(ir.Function(module, _SIGNATURE, ENTRY)), tile).emit()
    return module


class _Multiplier:
    def __init__(self, builder: Builder, tile: Tile) -> None:
        self.b, self.tile, self.given = builder, tile, Operands(*builder.function.args)
        self.vector = ir.VectorType(INT32 if tile.pairs else FLOAT, tile.lanes)
        self.ahead = builder.variable(self.given.ahead)
        # Each tile fetches its share of the next panel.
        tiles = builder.udiv(builder.add(self.given.rows, INT64(tile.rows - 1)), INT64(tile.rows))
        share = builder.udiv(INT64(4 * tile.columns + 3), tiles)
        self.fetched = builder.smaller(share, INT64(CACHE_LINE))

    def emit(self) -> None:
        """Whole tiles, and then short ones if those waste less."""
        b, most = self.b, self.tile.rows
        short, row = min(-(-_FEWEST_SUMS // self.tile.vectors), most), b.variable(INT64(0))
        for count, spared in {most: (most - 1) // short * short, short: 0}.items():
            last = b.sub(self.given.rows, INT64(spared))
            with b.counting(row.get(), last, count) as first:
                self._tile(first, count)
                row.set(b.add(first, INT64(count)))
        b.ret_void()

    def _tile(self, first: Value, count: int) -> None:
        b, given, parts = self.b, self.given, range(self.tile.vectors)
        sums = [[b.variable(constant(self.vector, 0)) for _ in parts] for _ in range(count)]
        panel = b.variable(given.panel)
        # Taking a line from another core's cache is slow, and here the sums hide the wait.
        for at in range(count):
            row = b.add(given.results, b.mul(b.add(first, INT64(at)), given.results_pitch))
            for line in range(0, 4 * self.tile.columns, CACHE_LINE):
                b.intrinsic("prefetch", b.at(row, line), *_TO_WRITE, result=VOID)
        with b.counting(INT64(0), given.taps) as tap:
            entries = b.at(given.table, b.add(b.mul(tap, INT64(TABLE_PITCH)), first), INT64)
            rows = [b.load(b.offset(entries, at, INT64), typ=POINTER) for at in range(count)]
            offset = b.variable(given.offset)
            with b.counting(self._skipped(rows, panel), given.depth):
                weights = [self._load(b.at(panel.get(), at, self.vector)) for at in parts]
                for row, totals in zip(rows, sums, strict=True):
                    number = b.load(b.offset(row, offset.get()), typ=self.vector.element, align=1)
                    factor = b.splat(number, self.tile.lanes)
                    for weight, total in zip(weights, totals, strict=True):
                        total.set(self._added(total.get(), factor, weight))
                b.intrinsic("prefetch", b.at(self.ahead.get()), *_PREFETCH, result=VOID)
                self.ahead.add(self.fetched)
                panel.add(INT64(4 * self.tile.columns))
                offset.add(given.step)
        starts = [
            b.add(given.sums, b.mul(b.add(first, INT64(at)), given.pitch)) for at in range(count)
        ]
        places = [
            (b.at(start, at, self.vector), total)
            for start, totals in zip(starts, sums, strict=True)
            for at, total in enumerate(totals)
        ]
        with b.if_then(b.icmp_signed("!=", given.adds, INT64(0))):
            for place, total in places:
                total.set((b.add if self.tile.pairs else b.fadd)(total.get(), self._load(place)))
        for place, total in places:
            b.store(total.get(), place, align=4)

    def _added(self, total: Value, factor: Value, weight: Value) -> Value:
        b, count = self.b, 2 * self.tile.lanes
        if not self.tile.pairs:
            return b.intrinsic("fmuladd", factor, weight, total)
        # LLVM makes one `pmaddwd` of this.
        halves, wide = (ir.VectorType(ir.IntType(bits), count) for bits in (16, 32))
        products = b.mul(*(b.sext(b.bitcast(each, halves), wide) for each in (factor, weight)))
        return b.add(total, b.add(*(b.pick(products, range(at, count, 2)) for at in (0, 1))))

    def _skipped(self, rows: list[Value], panel: Variable) -> Value:
        """How many floats of a tap to leave out: all, if every row lies in the padding."""
        b, skipped = self.b, self.b.variable(INT64(0))
        tests = (b.icmp_unsigned("==", b.ptrtoint(row, INT64), self.given.zeros) for row in rows)
        with b.if_then(next(tests), likely=False), b.if_then(reduce(b.and_, tests)):
            skipped.set(self.given.depth)
            panel.add(b.mul(self.given.depth, INT64(4 * self.tile.columns)))
        return skipped.get()

    def _load(self, address: Value) -> Value:
        return self.b.load(address, typ=self.vector, align=4)
