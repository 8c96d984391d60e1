"""The code of one work item of attention: a vector of queries against all keys.

It works on the transposes, with a lane for each query. The keys and values are then the rows of
both products, which may have any strides, and the scores are the panel of the second as they lie.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from llvmlite import ir

from opswitch.kernels.llvm.ir.accumulators import accumulator
from opswitch.kernels.llvm.ir.builder import FLOAT, INT64, Value, Variable, constant
from opswitch.kernels.llvm.ir.functions import convert
from opswitch.kernels.llvm.ir.tasks import Worker
from opswitch.kernels.llvm.jit.variant import AttentionFields, Field, Variant
from opswitch.kernels.llvm.loops.codegen.sweeps import Sweeps, Values
from opswitch.kernels.llvm.matmul.codegen.tiles import Operands, multiply
from opswitch.operators.fused.loop_functions import Reduce
from opswitch.operators.fused.loop_layers import carried_values

_DEPTH_PER_CHUNK = 128


class Attention:
    """Its arrays are the queries in the place of the scores, the loop's, the keys and values."""

    def __init__(self, worker: Worker, variant: Variant) -> None:
        assert variant.tile is not None
        self.worker, self.b, self.variant, self.tile = worker, worker.b, variant, variant.tile
        self.sweeps = Sweeps(worker, variant)
        self.own, self.keys = len(self.sweeps.accesses), worker.fields[Field.TERMS]
        first = Field.STRIDES + self.own
        self.given = AttentionFields(
            *map(worker.argument, range(first, first + len(AttentionFields._fields)))
        )
        self.vector, self.pitch = ir.VectorType(FLOAT, variant.lanes), INT64(4 * variant.lanes)

    def emit(self) -> None:
        b, given, own = self.b, self.given, self.own
        longest = b.intrinsic("smax", self.keys, b.intrinsic("smax", given.depth, given.width))
        room = b.mul(b.add(longest, INT64(self.tile.rows)), self.pitch)
        key_bytes, value_bytes = (b.mul(self.keys, x) for x in (given.key_row, given.value_row))
        sizes = [*accumulate([room, room, room, key_bytes, value_bytes], b.add)]
        copied = b.variable(INT64(0)), b.variable(INT64(0))
        with self.worker.scratch(sizes[-1]) as table, self.worker.items() as cursors:
            scores, columns, *copies = (b.add(table, each) for each in sizes[:-1])
            with b.counting(INT64(0), given.depth) as at:
                b.store(constant(self.vector, 0), b.at(columns, at, self.vector), align=4)
            queries = b.lane(cursors, 0), given.query_stride, given.query_step
            with self._transposed(cursors, *queries, given.depth, columns) as (outer, inner):
                b.store(b.load(outer, typ=FLOAT, align=1), inner)
            keys = self._rows(
                b.lane(cursors, own), given.key_stride, given.key_row, copies[0], copied[0]
            )
            self._product(table, *keys, given.key_step, self.keys, given.depth, columns, scores)
            self._weigh(cursors, scores)
            start, stride = self._rows(
                b.lane(cursors, own + 1), given.value_stride, given.value_row, copies[1], copied[1]
            )
            self._product(
                table, start, given.value_step, stride, given.width, self.keys, scores, columns
            )
            results = b.lane(cursors, own - 1), given.result_stride, given.result_step
            with self._transposed(cursors, *results, given.width, columns) as (outer, inner):
                b.store(b.load(inner, typ=FLOAT), outer, align=1)

    def _rows(
        self, start: Value, stride: Value, size: Value, copy: Value, copied: Variable
    ) -> tuple[Value, Value]:
        """Where a head's keys or values start, and their stride. Rows with a `size` are copied."""
        b, is_wanted = self.b, self.b.icmp_signed(">", size, INT64(0))
        with b.if_then(b.and_(is_wanted, b.icmp_signed("!=", copied.get(), start))):
            copied.set(start)
            with b.counting(INT64(0), self.keys) as row:
                b.copy(b.at(start, b.mul(row, stride)), b.at(copy, b.mul(row, size)), size)
        return b.select(is_wanted, copy, start), b.select(is_wanted, size, stride)

    @contextmanager
    def _transposed(
        self, cursors: Value, start: Value, stride: Value, step: Value, length: Value, panel: Value
    ) -> Iterator[tuple[Value, Value]]:
        """Around code for each element of the queries' rows: its address, and that in the panel."""
        b = self.b
        with b.counting(INT64(0), self.worker.tile_length(cursors)) as query:
            row = b.add(start, b.mul(query, stride))
            with b.counting(INT64(0), length) as at:
                inner = b.at(b.add(panel, b.mul(at, self.pitch)), query, FLOAT)
                yield b.at(row, b.mul(at, step)), inner

    def _product(
        self, table: Value, start: Value, stride: Value, step: Value, rows: Value, depth: Value,
        panel: Value, sums: Value,
    ) -> None:  # fmt: skip
        b, last = self.b, self.b.sub(rows, INT64(1))
        with b.counting(INT64(0), b.add(rows, INT64(self.tile.rows))) as row:
            b.store(b.add(start, b.mul(b.smaller(row, last), stride)), b.at(table, row, INT64))
        with b.chunks(depth, INT64(_DEPTH_PER_CHUNK)) as (done, count):
            part = b.add(panel, b.mul(done, self.pitch))
            operands = Operands(
                table, rows, INT64(1), count, b.mul(done, step), step, part, sums, self.pitch,
                done, part, sums, self.pitch,
            )  # fmt: skip
            multiply(b, self.given.multiply, operands)

    def _weigh(self, cursors: Value, scores: Value) -> None:
        """Run the loop on the scores. Each pass leaves in their place what the next one needs."""
        b, sweeps, program = self.b, self.sweeps, self.variant.program
        carried, before = carried_values(program), program.passes_before()
        assert carried is not None
        reductions = [n for n in sweeps.all if isinstance(sweeps.function(n), Reduce)]
        for done, (held, kept) in enumerate(zip([0, *carried], carried, strict=False), 1):
            now = [number for number in reductions if before[number] == done]
            terms = [program.instruction(number).operands[0] for number in now]
            made = [
                accumulator(b, sweeps.function(n).ufunc, sweeps.dtypes[n], self.variant.lanes, True)
                for n in now
            ]
            states = [[b.variable(part) for part in each.start()] for each in made]
            with self._each_key(cursors, scores, held, kept, terms) as values:
                for term, each, state in zip(terms, made, states, strict=True):
                    vector = convert(b, values[term], sweeps.dtypes[term], each.dtype)
                    after = each.add([part.get() for part in state], vector)
                    for part, value in zip(state, after, strict=True):
                        part.set(value)
            for number, each, state in zip(now, made, states, strict=True):
                sweeps.known[number] = each.result([part.get() for part in state])

    @contextmanager
    def _each_key(
        self, cursors: Value, scores: Value, held: int, kept: int, wanted: Sequence[int]
    ) -> Iterator[Values]:
        b, sweeps, fields = self.b, self.sweeps, self.worker.fields
        axes, row = (fields[Field.REDUCED_AT], fields[Field.REDUCED_RANK]), b.variable(scores)
        with self.worker.walk(*axes, cursors, INT64(0), self.keys) as here:
            sweeps.known[held] = b.load(b.at(row.get()), typ=self.vector, align=4)
            with sweeps.sweep(here, [*wanted, kept]) as (_, values):
                b.store(values[kept], b.at(row.get()), align=4)
                yield values
            del sweeps.known[held]
            row.add(self.pitch)
