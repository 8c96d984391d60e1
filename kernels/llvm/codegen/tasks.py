"""A kernel's entry point, and how its threads share the work items.

Each thread takes the next few items from a counter until none is left. So a team of any size gives
the same result, and a thread that starts late takes less.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from opswitch.kernels.llvm.codegen.builder import BYTE, INT32, INT64, POINTER, VOID, Builder, Value
from opswitch.kernels.llvm.variant import Field, Variant

ENTRY = "run"

# The address of its data is an ndarray's first field, which NumPy's C interface fixes.
_DATA_AT = object.__basicsize__
# What the threads share, as int64s. The counter has a cache line to itself.
_COUNTER, _ARGUMENTS, _ARRAYS, _FAILED, _SHARED = 0, 8, 9, 10, 16


def define_entry(worker: Value) -> None:
    """`run(arguments, arrays, GOMP_parallel, threads)` returns whether an index was out of range.

    `arrays` holds the address of each ndarray object, as getting that of its data costs a
    microsecond in Python.
    """
    parallel = ir.FunctionType(VOID, [POINTER, POINTER, INT32, INT32])
    kind = ir.FunctionType(INT64, [POINTER, POINTER, parallel.as_pointer(), INT32])
    b = Builder(ir.Function(worker.module, kind, ENTRY))
    arguments, arrays, start_team, threads = b.function.args
    shared = b.slot(INT64, _SHARED)
    zero = INT64(0)
    for at, value in (_COUNTER, zero), (_ARGUMENTS, arguments), (_ARRAYS, arrays), (_FAILED, zero):
        b.store(value, b.offset(shared, at, INT64))
    with b.if_else(b.icmp_signed(">", threads, INT32(1))) as (together, alone):
        with together:
            b.call(start_team, [b.bitcast(worker, POINTER), shared, threads, INT32(0)])
        with alone:
            b.call(worker, [shared])
    b.ret(b.load(b.offset(shared, _FAILED, INT64), typ=INT64))


class Worker:
    """The function that each thread runs. Its *cursors* are one vector: see `Variant.cursors`."""

    def __init__(self, module: Value, variant: Variant) -> None:
        self.b = b = Builder(ir.Function(module, ir.FunctionType(VOID, [POINTER]), "work"))
        (self._shared,) = b.function.args
        self._arguments, arrays = (
            b.load(b.offset(self._shared, at, INT64), typ=POINTER) for at in (_ARGUMENTS, _ARRAYS)
        )
        self.fields = {field: self.argument(field) for field in Field}
        self.origin = ir.VectorType(INT64, variant.cursors)(None)
        for at in range(len(variant.sources) + len(variant.sinks)):
            array = b.load(b.offset(arrays, at, INT64), typ=POINTER)
            data = b.load(b.offset(array, _DATA_AT, BYTE), typ=INT64)
            self.origin = b.insert_element(self.origin, data, INT32(at))

    def argument(self, at: Value | int) -> Value:
        return self.b.load(self.b.offset(self._arguments, at, INT64), typ=INT64)

    def fail(self) -> None:
        self.b.store(INT64(1), self.b.offset(self._shared, _FAILED, INT64))

    @contextmanager
    def items(self) -> Iterator[Value]:
        """Around the code of one work item, which gets its cursors."""
        b, fields = self.b, self.fields
        count, per_task, taken = fields[Field.ITEMS], fields[Field.ITEMS_PER_TASK], []

        def takes_a_task() -> Value:
            taken.append(b.atomic_rmw("add", self._shared, per_task, "monotonic"))
            return b.icmp_signed("<", taken[0], count)

        with b.repeating(takes_a_task):
            stop = b.intrinsic("smin", b.add(taken[0], per_task), count)
            axes = fields[Field.OUTER_AT], fields[Field.OUTER_RANK]
            with self.walk(*axes, self.origin, taken[0], stop) as cursors:
                yield cursors
        b.ret_void()

    @contextmanager
    def walk(
        self, axes_at: Value, rank: Value, origin: Value, start: Value, stop: Value
    ) -> Iterator[Value]:
        """Around code that runs at each place from `start` to `stop` along several axes.

        The place is divided into an index for each axis only once per run along the innermost.
        """
        b, kind = self.b, origin.type
        place, rest, cursors = b.slot(INT64), b.slot(INT64), b.slot(kind)

        def axis(at: Value) -> tuple[Value, Value]:
            moves = b.offset(self._arguments, b.add(at, INT64(1)), INT64)
            return self.argument(at), b.load(moves, typ=kind, align=8)

        b.store(start, place)
        with b.repeating(lambda: b.icmp_signed("<", b.load(place, typ=INT64), stop)):
            first = b.load(place, typ=INT64)
            b.store(first, rest)
            b.store(origin, cursors)
            with b.counting(INT64(0), rank) as depth:
                length, moves = axis(b.add(axes_at, b.mul(depth, INT64(1 + kind.count))))
                number = b.load(rest, typ=INT64)
                moved = b.mul(moves, b.splat(b.urem(number, length), kind.count))
                b.store(b.add(b.load(cursors, typ=kind), moved), cursors)
                b.store(b.udiv(number, length), rest)
            length, moves = axis(axes_at)
            last = b.intrinsic("smin", b.add(first, b.sub(length, b.urem(first, length))), stop)
            with b.counting(first, last):
                here = b.load(cursors, typ=kind)
                yield here
                b.store(b.add(here, moves), cursors)
            b.store(last, place)
