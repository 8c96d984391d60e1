"""The innermost code of every generated product: a few rows times a panel, summed in registers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from llvmlite import binding, ir

from opswitch.kernels.llvm.ir.builder import (
    BYTE,
    FLOAT,
    INT32,
    INT64,
    POINTER,
    VOID,
    Builder,
    Type,
    Value,
    Variable,
    constant,
)
from opswitch.kernels.llvm.jit.library import llvm
from opswitch.kernels.llvm.jit.variant import ENTRY, TABLE_PITCH, Packing, Tile
from opswitch.runtime.pool import CACHE_LINE

# Two units that each take four cycles need this many independent sums to stay busy.
_FEWEST_SUMS = 8
# Up to this many rows each unpack the weights for themselves, and never store them.
_UNPACKING_ROWS = 2
# By the bits of a register: the features that bring VNNI, and what multiplies bytes without it.
_VNNI = {128: [], 256: ["avxvnni", "avx512vnni"], 512: ["avx512vnni"]}
_IN_TWO_STEPS = {
    128: (["ssse3"], "x86.ssse3.pmadd.ub.sw.128", "x86.sse2.pmadd.wd"),
    256: (["avx2"], "x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"),
    512: (["avx512bw"], "x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"),
}
# `llvm.prefetch`: of data, for reading, into the second level of the cache; and for writing.
_PREFETCH, _TO_WRITE = (INT32(0), INT32(2), INT32(1)), (INT32(1), INT32(3), INT32(1))


class Operands(NamedTuple):
    """What the function takes. Each is an int64, and all distances are in bytes.

    table: for each tap, the address of each row. It and `sums` have room for whole tiles.
    depth: how many terms of a row to multiply. Its numbers start at `offset`, and lie `step` apart.
    panel: for each tap and term, the weights of the tile's columns.
    sums: the result, with rows `pitch` apart. Unless it `adds`, their contents are replaced.
    ahead: the panel that comes next, which is fetched meanwhile.
    results: where the rows will probably be written in the end, which is fetched too.
    zeros: the address of rows in the padding.
    room: for the floats of a panel that is packed.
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
    room: Value = INT64(0)


_SIGNATURE = ir.FunctionType(VOID, [INT64] * len(Operands._fields))


def multiply(b: Builder, function: Value, operands: Operands) -> None:
    """Call the compiled tile that lies at the address `function`."""
    b.call(b.inttoptr(function, _SIGNATURE.as_pointer()), operands)


def generate(tile: Tile) -> Value:
    module = ir.Module("tile")
    b = Builder(ir.Function(module, _SIGNATURE, ENTRY))
    (_Unpacker if tile.packing else _Multiplier)(b, tile, Operands(*b.function.args)).emit()
    b.ret_void()
    return module


class _Multiplier:
    def __init__(self, builder: Builder, tile: Tile, given: Operands) -> None:
        self.b, self.tile, self.given = builder, tile, given
        self.vector = ir.VectorType(FLOAT if tile.form == "floats" else INT32, tile.lanes)
        self.ahead = builder.variable(given.ahead)
        # Each tile fetches its share of the next panel.
        tiles = builder.udiv(builder.add(given.rows, INT64(tile.rows - 1)), INT64(tile.rows))
        share = builder.udiv(INT64(tile.term_bytes + 3), tiles)
        self.fetched = builder.smaller(share, INT64(CACHE_LINE))

    def emit(self) -> None:
        """Whole tiles, and then short ones if those waste less."""
        b, most = self.b, self.tile.rows
        short, row = min(-(-_FEWEST_SUMS // self.tile.vectors), most), b.variable(INT64(0))
        counts = {most: (most - 1) // short * short, short: 0}
        if self.tile.form != "floats":
            # Integers are added at once, so a single row wastes nothing.
            counts = {most: most - 2, 2: 1, 1: 0}
        for count, spared in counts.items():
            last = b.sub(self.given.rows, INT64(spared))
            with b.counting(row.get(), last, count) as first:
                self._tile(first, count)
                row.set(b.add(first, INT64(count)))

    def _tile(self, first: Value, count: int) -> None:
        b, given, sums = self.b, self.given, self.cleared(count)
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
                weights = [self._weights(panel.get(), at) for at in range(self.tile.vectors)]
                for row, totals in zip(rows, sums, strict=True):
                    self.accumulate(totals, b.offset(row, offset.get()), weights)
                b.intrinsic("prefetch", b.at(self.ahead.get()), *_PREFETCH, result=VOID)
                self.ahead.add(self.fetched)
                panel.add(INT64(self.tile.term_bytes))
                offset.add(given.step)
        self.store(first, sums)

    def cleared(self, count: int) -> list[list[Variable]]:
        parts = range(self.tile.vectors)
        return [[self.b.variable(constant(self.vector, 0)) for _ in parts] for _ in range(count)]

    def accumulate(self, totals: list[Variable], address: Value, weights: list[Value]) -> None:
        number = self.b.load(address, typ=self.vector.element, align=1)
        factor = self.b.splat(number, self.tile.lanes)
        for weight, total in zip(weights, totals, strict=True):
            total.set(self._added(total.get(), factor, weight))

    def store(self, first: Value, sums: list[list[Variable]]) -> None:
        b, given = self.b, self.given
        rows = (b.add(first, INT64(at)) for at in range(len(sums)))
        starts = [b.add(given.sums, b.mul(row, given.pitch)) for row in rows]
        places = [
            (b.at(start, at, self.vector), total)
            for start, totals in zip(starts, sums, strict=True)
            for at, total in enumerate(totals)
        ]
        add = b.fadd if self.tile.form == "floats" else b.add
        with b.if_then(b.icmp_signed("!=", given.adds, INT64(0))):
            for place, total in places:
                total.set(add(total.get(), b.load(place, typ=self.vector, align=4)))
        for place, total in places:
            b.store(total.get(), place, align=4)

    def _split(self, parts: int, element: Type) -> Type:
        return ir.VectorType(element, parts * self.tile.lanes)

    def _weights(self, panel: Value, at: int) -> Value:
        form, kind = self.tile.form, self.vector
        if form != "floats":
            parts = 4 if self.tile.takes_bytes else 2
            kind = self._split(parts, ir.IntType(16) if form == "pairs" else BYTE)
        return self.b.load(self.b.at(panel, at, kind), typ=kind, align=2)

    def _added(self, total: Value, factor: Value, weight: Value) -> Value:
        b, parts = self.b, weight.type.count // self.tile.lanes
        if parts == 1:
            return b.intrinsic("fmuladd", factor, weight, total)
        numbers = b.bitcast(factor, self._split(parts, ir.IntType(32 // parts)))
        bits = 32 * self.tile.lanes
        if self.tile.form == "quads" and has_instruction(_VNNI[bits], bits):
            return b.intrinsic(f"x86.avx512.vpdpbusd.{bits}", total, numbers, weight, overloads=())
        features, of_bytes, of_pairs = _IN_TWO_STEPS[bits]
        if self.tile.form == "narrow" and has_instruction(features, bits):
            kind = self._split(2, ir.IntType(16))
            pairs = b.intrinsic(of_bytes, numbers, weight, result=kind, overloads=())
            ones = constant(kind, 1)
            return b.add(
                total, b.intrinsic(of_pairs, pairs, ones, result=self.vector, overloads=())
            )
        # Of pairs, LLVM makes one `pmaddwd`.
        wide, extend = self._split(parts, INT32), b.zext if parts == 4 else b.sext
        products = b.mul(extend(numbers, wide), b.sext(weight, wide))
        picked = (b.pick(products, range(at, wide.count, parts)) for at in range(parts))
        return b.add(total, reduce(b.add, picked))

    def _skipped(self, rows: list[Value], panel: Variable) -> Value:
        """How many terms of a tap to leave out: all, if every row lies in the padding."""
        b, skipped = self.b, self.b.variable(INT64(0))
        tests = (b.icmp_unsigned("==", b.ptrtoint(row, INT64), self.given.zeros) for row in rows)
        with (
            b.if_then(next(tests), likely=False),
            b.if_then(reduce(b.and_, tests, ir.IntType(1)(1))),
        ):
            skipped.set(self.given.depth)
            panel.add(b.mul(self.given.depth, INT64(self.tile.term_bytes)))
        return skipped.get()


def has_instruction(features: Sequence[str], bits: int) -> bool:
    """Whether LLVM's target has one of these. An emulator may lack what the system describes."""
    is_allowed = bits <= 8 * llvm().register_bytes and (features != _VNNI[bits] or llvm().has_vnni)
    return is_allowed and any(map(binding.get_host_cpu_features().get, features))


class _Unpacker(_Multiplier):
    """A term is a group of floats. Its weights are each column's scale, any offset, and words."""

    def emit(self) -> None:
        b, given, tile = self.b, self.given, self.tile
        with b.if_else(b.icmp_signed("<=", given.rows, INT64(_UNPACKING_ROWS))) as (few, many):
            with few, b.counting(INT64(0), given.rows) as row:
                self._row(row)
            with many:
                self._unpack()
                depth = b.mul(given.depth, INT64(tile.floats))
                floats = given._replace(depth=depth, panel=given.room, ahead=given.room)
                _Multiplier(b, tile._replace(packing=None), floats).emit()

    def _row(self, row: Value) -> None:
        b, given = self.b, self.given
        sums = self.cleared(max(_FEWEST_SUMS // 2 // self.tile.vectors, 1))
        start = b.load(b.at(given.table, row, INT64), typ=INT64)
        address = b.variable(b.add(start, given.offset))
        with self._words() as (count, weights):
            for at in range(count):
                self.accumulate(sums[at % len(sums)], b.at(address.get()), weights(at))
                address.add(given.step)
        for total, *others in zip(*sums, strict=True):
            total.set(reduce(b.fadd, (each.get() for each in others), total.get()))
        self.store(row, sums[:1])

    def _unpack(self) -> None:
        b, target = self.b, self.b.variable(self.given.room)
        with self._words() as (count, weights):
            for at in range(count):
                for part, vector in enumerate(weights(at)):
                    b.store(vector, b.at(target.get(), part, self.vector), align=4)
                target.add(INT64(4 * self.tile.columns))

    @contextmanager
    def _words(self) -> Iterator[tuple[int, Callable[[int], list[Value]]]]:
        """Around code for each word, which gets how many weights it holds, and those at a place."""
        b, panel, packing = self.b, self.b.variable(self.given.panel), self.tile.packing
        assert type(packing) is Packing
        bits, whole, line = packing.bits, self._split(1, INT32), 4 * self.tile.columns

        def following(kind: Type) -> list[Value]:
            places = [b.at(panel.get(), at, kind) for at in range(self.tile.vectors)]
            for at in range(0, line, CACHE_LINE):
                b.intrinsic("prefetch", b.at(self.ahead.get(), at), *_PREFETCH, result=VOID)
            panel.add(INT64(line))
            self.ahead.add(INT64(line))
            return [b.load(place, typ=kind, align=4) for place in places]

        def weight(at: int, word: Value, scale: Value, offset: Value) -> Value:
            field = b.and_(b.lshr(word, constant(whole, at * bits)), constant(whole, 2**bits - 1))
            return b.intrinsic("fmuladd", b.sitofp(field, self.vector), scale, offset)

        with b.counting(INT64(0), self.given.depth):
            scales, middle = following(self.vector), constant(self.vector, -(2 ** (bits - 1)))
            offsets = (
                following(self.vector) if packing.has_zeros else [b.fmul(x, middle) for x in scales]
            )
            with b.counting(INT64(0), INT64(packing.words)):
                parts = [*zip(following(whole), scales, offsets, strict=True)]
                yield 32 // bits, lambda at: [weight(at, *each) for each in parts]
