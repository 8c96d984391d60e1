"""A kernel's entry point, and how its threads share the work items.

The items are grouped into tasks. Each thread goes round all of them, and does those that no other
has taken. So a team of any size gives the same result, and a thread that starts late does less.
Each starts at a share of its own, whose data the call before has left in its cache.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llvmlite import ir

from opswitch.kernels.llvm.ir.builder import (
    BYTE,
    INT32,
    INT64,
    POINTER,
    VOID,
    Builder,
    Type,
    Value,
    constant,
)
from opswitch.kernels.llvm.jit.variant import (
    ENTRY,
    MOST_TASKS,
    POSITION,
    Failure,
    Field,
    Routine,
    Variant,
)
from opswitch.runtime.pool import CACHE_LINE

# The address of its data is an ndarray's first field, which NumPy's C interface fixes.
_DATA_AT = object.__basicsize__
# What the threads share, as int64s. From `_TAKEN` on there is a byte for each task.
_ARGUMENTS, _ARRAYS, _THREADS, _FAILED, _TAKEN = 0, 1, 2, 3, 8
_NOTHING = INT64(0)


def call_runtime(b: Builder, table: Value, field: Field, result: Type, *operands: Value) -> Value:
    kind = ir.FunctionType(result, [each.type for each in operands]).as_pointer()
    return b.call(b.load(b.offset(table, field, INT64), typ=kind), operands)


def call_on_threads(b: Builder, table: Value, worker: Value, shared: Value, threads: Value) -> None:
    with b.if_else(b.icmp_signed(">", threads, INT64(1))) as (together, alone):
        with together:
            operands = b.bitcast(worker, POINTER), shared, b.trunc(threads, INT32), INT32(0)
            call_runtime(b, table, Field.PARALLEL, VOID, *operands)
        with alone:
            b.call(worker, [shared])


def data_of(b: Builder, arrays: Value, position: int, kind: Type) -> Value:
    array = b.load(b.offset(arrays, position, INT64), typ=POINTER)
    return b.load(b.offset(array, _DATA_AT, BYTE), typ=kind)


def define_entry(worker: Value, is_team: bool = True) -> None:
    """`run(arguments, arrays, threads)` returns 0 or a `Failure`.

    `arrays` holds the address of each ndarray object, as getting that of its data costs a
    microsecond in Python.
    """
    kind = ir.FunctionType(INT64, [POINTER, POINTER, INT64])
    b = Builder(ir.Function(worker.module, kind, ENTRY))
    arguments, arrays, threads = b.function.args
    shared = b.slot(ir.ArrayType(INT64, _TAKEN + MOST_TASKS // 8))
    head = {_ARGUMENTS: arguments, _ARRAYS: arrays, _THREADS: threads, _FAILED: INT64(0)}
    for at, value in (*head.items(), (_TAKEN, constant(ir.VectorType(INT64, MOST_TASKS // 8), 0))):
        b.store(value, b.offset(shared, at, INT64), align=8)
    if is_team:
        call_on_threads(b, arguments, worker, shared, threads)
    else:
        worker.linkage = "internal"
        b.call(worker, [shared])
    b.ret(b.load(b.offset(shared, _FAILED, INT64), typ=INT64))


class Member:
    """The function that each thread of a team runs, with what the entry was given."""

    def __init__(self, module: Value) -> None:
        self.b = b = Builder(ir.Function(module, ir.FunctionType(VOID, [POINTER]), "work"))
        (self._shared,) = b.function.args
        self.arguments, self.arrays = (
            b.load(b.offset(self._shared, at, INT64), typ=POINTER) for at in (_ARGUMENTS, _ARRAYS)
        )
        self.threads = b.load(b.offset(self._shared, _THREADS, INT64), typ=INT64)

    def fail(self, why: Failure) -> None:
        self.b.store(INT64(why), self.b.offset(self._shared, _FAILED, INT64))

    def has_failed(self) -> Value:
        b, place = self.b, self.b.offset(self._shared, _FAILED, INT64)
        return b.icmp_signed("!=", b.atomic_rmw("or", place, INT64(0), "monotonic"), INT64(0))

    def take(self, count: Value) -> Value:
        """The first of this many numbers that no thread has had."""
        place = self.b.offset(self._shared, _TAKEN, INT64)
        return self.b.atomic_rmw("add", place, count, "monotonic")


class Worker(Member):
    """That of a kernel. Its *cursors* are one vector: see `Variant.cursors`."""

    def __init__(self, module: Value, variant: Variant | Routine) -> None:
        super().__init__(module)
        b, arrays, self._reserved = self.b, self.arrays, 0
        self.fields = {field: self.argument(field) for field in Field}
        self.origin = ir.VectorType(INT64, variant.cursors)(None)
        for at in range(variant.arrays):
            self.origin = b.insert_element(self.origin, data_of(b, arrays, at, INT64), INT32(at))

    def argument(self, at: Value | int) -> Value:
        return self.b.load(self.b.offset(self.arguments, at, INT64), typ=INT64)

    def axis(self, at: Value) -> tuple[Value, Value]:
        """The length of the axis at this place in the table, and what it adds to the cursors."""
        moves = self.b.offset(self.arguments, self.b.add(at, INT64(1)), INT64)
        return self.argument(at), self.b.load(moves, typ=self.origin.type, align=8)

    def tile_length(self, cursors: Value) -> Value:
        """How much of the vector axis a work item covers."""
        left = self.b.sub(self.fields[Field.LENGTH], self.b.lane(cursors, POSITION))
        return self.b.smaller(left, self.fields[Field.TILE])

    def at_row(self, cursors: Value, numbers: int) -> Value:
        """The cursors, moved to the row that the array at position `numbers` names."""
        b, kind = self.b, cursors.type
        row = b.load(b.inttoptr(b.lane(cursors, numbers), POINTER), typ=INT64, align=1)
        moves = b.offset(self.arguments, b.add(self.fields[Field.REDUCED_AT], INT64(1)), INT64)
        return b.add(cursors, b.mul(b.load(moves, typ=kind, align=8), b.splat(row, kind.count)))

    @contextmanager
    def scratch(self, size: Value = _NOTHING) -> Iterator[Value]:
        """Around code that gets the address of this many bytes, and may `reserve` more.

        They come from the heap, since a thread's stack may be very small.
        """
        b = self.b
        allocate = ir.Function(b.module, ir.FunctionType(INT64, [INT64]), "malloc")
        free = ir.Function(b.module, ir.FunctionType(VOID, [INT64]), "free")
        # Its operand is filled in below, once all has been reserved.
        reserved = b.add(_NOTHING, _NOTHING)
        block = b.call(allocate, [b.add(b.add(reserved, size), INT64(CACHE_LINE))])
        with b.if_else(b.icmp_unsigned("==", block, INT64(0))) as (refused, granted):
            with refused:
                self.fail(Failure.NO_MEMORY)
            with granted:
                start = b.and_(b.add(block, INT64(CACHE_LINE)), INT64(-CACHE_LINE))
                self._scratch = b.at(start, reserved)
                yield b.ptrtoint(self._scratch, INT64)
                b.call(free, [block])
        reserved.operands = INT64(self._reserved), _NOTHING

    def reserve(self, size: int) -> int:
        """Set this many bytes aside below the scratch, and give their offset for `reserved`."""
        self._reserved += size + -size % CACHE_LINE
        return -self._reserved

    def reserved(self, offset: int) -> Value:
        return self.b.offset(self._scratch, offset)

    @contextmanager
    def items(self, origin_of: Callable[[Value], Value] | None = None) -> Iterator[Value]:
        """Around the code of one work item, which gets its cursors.

        `origin_of` gives each task, by its number, other arrays.
        """
        axes = self.fields[Field.OUTER_AT], self.fields[Field.OUTER_RANK]
        with self.tasks() as (start, stop):
            per_task = self.fields[Field.ITEMS_PER_TASK]
            origin = origin_of(self.b.udiv(start, per_task)) if origin_of else self.origin
            with self.walk(*axes, origin, start, stop) as cursors:
                yield cursors

    @contextmanager
    def tasks(self) -> Iterator[tuple[Value, Value]]:
        """Around the code of one task, which gets where its work items start and stop."""
        b, fields = self.b, self.fields
        count, per_task = fields[Field.ITEMS], fields[Field.ITEMS_PER_TASK]
        tasks = b.add(b.udiv(b.sub(count, INT64(1)), per_task), INT64(1))
        first = self._first_task(tasks)
        with b.counting(first, b.add(first, tasks)) as turn:
            task = b.urem(turn, tasks)
            flag = b.offset(b.offset(self._shared, _TAKEN, INT64), task)
            # Reading a flag before setting it keeps its cache line shared if it is set already.
            seen = b.load_atomic(flag, "monotonic", 1, typ=BYTE)
            (taken,) = b.either(
                b.icmp_unsigned("==", seen, BYTE(0)),
                lambda: [b.atomic_rmw("xchg", flag, BYTE(1), "monotonic")],
                lambda: [seen],
            )
            with b.if_then(b.icmp_unsigned("==", taken, BYTE(0))):
                start = b.mul(task, per_task)
                yield start, b.smaller(b.add(start, per_task), count)

    def _first_task(self, tasks: Value) -> Value:
        b, threads = self.b, self.threads

        def own_share() -> list[Value]:
            number = call_runtime(b, self.arguments, Field.THREAD_NUMBER, INT32)
            return [b.udiv(b.mul(b.zext(number, INT64), tasks), threads)]

        return b.either(b.icmp_signed(">", threads, INT64(1)), own_share, lambda: [INT64(0)])[0]

    @contextmanager
    def walk(
        self, axes_at: Value, rank: Value, origin: Value, start: Value, stop: Value
    ) -> Iterator[Value]:
        """Around code that runs at each place from `start` to `stop` along several axes.

        The place is divided into an index for each axis only once per run along the innermost.
        """
        b, kind = self.b, origin.type
        place, rest, cursors = b.slot(INT64), b.slot(INT64), b.slot(kind)
        b.store(start, place)
        with b.repeating(lambda: b.icmp_signed("<", b.load(place, typ=INT64), stop)):
            first = b.load(place, typ=INT64)
            b.store(first, rest)
            b.store(origin, cursors)
            with b.counting(INT64(0), rank) as depth:
                length, moves = self.axis(b.add(axes_at, b.mul(depth, INT64(1 + kind.count))))
                number = b.load(rest, typ=INT64)
                moved = b.mul(moves, b.splat(b.urem(number, length), kind.count))
                b.store(b.add(b.load(cursors, typ=kind), moved), cursors)
                b.store(b.udiv(number, length), rest)
            length, moves = self.axis(axes_at)
            last = b.intrinsic("smin", b.add(first, b.sub(length, b.urem(first, length))), stop)
            with b.counting(first, last):
                here = b.load(cursors, typ=kind)
                yield here
                b.store(b.add(here, moves), cursors)
            b.store(last, place)
