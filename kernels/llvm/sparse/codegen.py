"""The routines on CSR arrays.

A routine's arrays start with a matrix's three. Its method of `Routines` takes the other arrays and
then its numbers, and emits the work on one task's items, which are rows unless it says otherwise.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from opswitch.kernels.llvm.ir.builder import (
    BIT,
    BYTE,
    DOUBLE,
    INT32,
    INT64,
    POINTER,
    VOID,
    Builder,
    Value,
    constant,
    like,
    stored_type,
    vector_type,
)
from opswitch.kernels.llvm.ir.functions import apply, convert
from opswitch.kernels.llvm.ir.memory import Stream, Window
from opswitch.kernels.llvm.ir.tasks import Worker
from opswitch.kernels.llvm.jit.library import llvm
from opswitch.kernels.llvm.jit.variant import PANEL, Access, Failure, Field, Routine
from opswitch.operators.define.checks import DType
from opswitch.operators.fused.loop import Loop
from opswitch.runtime.pool import CACHE_LINE

_ZERO, _ONE, _WIDE = INT64(0), INT64(1), np.dtype(np.float64)
# `llvm.prefetch`: of data, for reading, into the first level of the cache.
_PREFETCH = INT32(0), INT32(3), INT32(1)
_ENTRIES_AHEAD, _BYTES_AHEAD = 8, 2048
# A dense operand of up to this many elements stays in the cache, and prefetching only costs.
_CACHED = 1 << 16


class Memory:
    """A contiguous array, indexed as if flat. An integer element is an int64 in registers."""

    def __init__(self, builder: Builder, start: Value, dtype: DType) -> None:
        self.b, self.start, self.dtype, self.kind = builder, start, dtype, stored_type(dtype)

    def place(self, at: Value) -> Value:
        return self.b.offset(self.start, at, self.kind)

    def stream(self, at: Value = _ZERO) -> Stream:
        return Stream(Access(0, self.dtype, 1, False, False), self.place(at), None)

    def vector(self, at: Value, lanes: int) -> Value:
        return self.b.load(self.place(at), typ=vector_type(self.dtype, lanes), align=1)

    def __getitem__(self, at: Value) -> Value:
        element = self.b.load(self.place(at), typ=self.kind, align=1)
        return self.b.sext(element, INT64) if self.dtype.kind == "i" else element

    def __setitem__(self, at: Value, value: Value) -> None:
        value = self.b.trunc(value, self.kind) if value.type == INT64 else value
        self.b.store(value, self.place(at), align=1)


class Matrix(NamedTuple):
    indptr: Memory
    indices: Memory
    data: Memory


def arrays_of(worker: Worker, routine: Routine) -> list[Memory]:
    b = worker.b
    return [Memory(b, b.at(b.lane(worker.origin, at)), x) for at, x in enumerate(routine.dtypes)]


def emit(worker: Worker, routine: Routine) -> None:
    arrays = arrays_of(worker, routine)
    with worker.tasks() as (first, last):
        routines = Routines(worker, Matrix(*arrays[:3]), first, last, routine.option)
        method = getattr(routines, routine.name)
        count = len(inspect.signature(method).parameters) - len(arrays[3:])
        numbers = [worker.argument(Field.STRIDES + at) for at in range(count)]
        with routines.checked() if routine.checks else nullcontext():
            method(*arrays[3:], *numbers)


class Routines:
    def __init__(self, worker: Worker, matrix: Matrix, first: Value, last: Value, option: Any):
        self.worker, self.b, self.option = worker, worker.b, option
        self.matrix, self.first, self.last = matrix, first, last
        self.columns = worker.fields[Field.LENGTH]

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Around code that runs if the task's rows are canonical. Otherwise the routine fails.

        Rises from one index to the next are counted in vectors, with no regard to rows. With the
        rows' first entries that are no rise, they must account for every entry. A row that rises
        is in range if its ends are. Whatever the arrays hold, nothing outside them is read.
        """
        b, indices, (begin, end) = self.b, self.matrix.indices, self._entries()
        stored, columns = self.worker.fields[Field.TERMS], self.columns
        lanes, is_good = self._lanes(indices, 4), b.variable(BIT(1))

        @contextmanager
        def requiring(*comparisons: tuple[str, Value, Value]) -> Iterator[None]:
            holds = reduce(b.and_, (b.icmp_unsigned(*each) for each in comparisons))
            with b.if_else(holds, likely=True) as (then, otherwise):
                with then:
                    yield
                with otherwise:
                    self.worker.fail(Failure.BAD_INDEX)
                    is_good.set(BIT(0))

        with requiring(("<=", begin, end), ("<=", end, stored)):
            counts = b.variable(constant(vector_type(indices.dtype, lanes), 0))
            with self._windows(indices, begin, b.sub(end, _ONE), lanes) as window:
                rises = b.icmp_signed("<", *window.load([indices.stream(), indices.stream(_ONE)]))
                counts.set(b.sub(counts.get(), b.sext(rises, like(rises, indices.kind))))
            wide = b.sext(counts.get(), like(rises, INT64))
            proven = b.variable(b.intrinsic("vector.reduce.add", wide, result=INT64))
            previous = b.variable(INT64(2**63 - 1))
            with (
                self._rows() as (_, start, stop),
                b.if_then(b.icmp_signed("!=", start, stop)),
                requiring(("<", start, stop), ("<=", stop, end)),
            ):
                lowest, highest = indices[start], indices[b.sub(stop, _ONE)]
                with requiring(("<", lowest, columns), ("<", highest, columns)):
                    proven.add(b.zext(b.icmp_signed(">=", previous.get(), lowest), INT64))
                    previous.set(highest)
            with requiring(("==", proven.get(), b.sub(end, begin)), ("==", is_good.get(), BIT(1))):
                yield

    def check(self) -> None:
        """Nothing but the check."""

    def copy(
        self,
        numbers: Memory,
        out_indptr: Memory,
        out_indices: Memory,
        out_data: Memory,
        offset: Value,
    ) -> None:
        """Copies the rows to the entries from `offset` on, with the option's loop of each value."""
        b, (_, indices, data), (begin, end) = self.b, self.matrix, self._entries()
        with self._rows() as (row, _, stop):
            out_indptr[row] = b.add(stop, offset)
        for source, target in ((indices, out_indices), (data, out_data)):
            is_computed = source is data and self.option.instructions
            if source.dtype == target.dtype and not is_computed:
                size = b.mul(b.sub(end, begin), INT64(source.dtype.itemsize))
                b.copy(source.place(begin), target.place(b.add(begin, offset)), size)
                continue
            with self._windows(source, begin, end, self._lanes(target, 2)) as window:
                values = convert(b, window.load([source.stream()])[0], source.dtype, target.dtype)
                values = self._applied(values, data.dtype, numbers) if is_computed else values
                window.store([target.stream(offset)], [values])

    def total(self, out: Memory) -> None:
        """Of the option's loop of each value. `out` has a sum for each task."""
        out[self._task()] = self._sum(*self._entries())

    def row_sums(self, out: Memory) -> None:
        with self._rows() as (row, start, stop):
            out[row] = self._sum(start, stop)

    def column_sums(self, out: Memory) -> None:
        """`out` has a row of sums for each task."""
        b, origin = self.b, self.b.mul(self._task(), self.columns)
        with self._windows(self.matrix.data, *self._entries(), 8) as window:
            columns, terms = self._padded(window, self.matrix.indices), self._terms(window)
            for lane in range(window.lanes):
                at = b.add(origin, b.sext(b.lane(columns, lane), INT64))
                out[at] = b.fadd(out[at], b.fpext(b.lane(terms, lane), DOUBLE))

    def product(self, dense: Memory, out: Memory, width: Value) -> None:
        """`out = matrix @ dense`. A panel of a row of sums stays in registers to the end."""
        b, (indptr, indices, data), width = self.b, self.matrix, self._width(width)
        final = b.sub(indptr[self.last], _ONE)
        is_far = b.icmp_signed(">", b.mul(self.columns, width), INT64(_CACHED))
        with self._rows() as (row, start, stop):
            for column, vectors in self._panels(width):
                totals = [b.variable(constant(vector_type(out.dtype, n), 0)) for _, n in vectors]
                size = sum(lanes for _, lanes in vectors) * out.dtype.itemsize
                with b.counting(start, stop) as entry:
                    if size >= CACHE_LINE:
                        with b.if_then(is_far):
                            later = indices[b.smaller(b.add(entry, INT64(_ENTRIES_AHEAD)), final)]
                            place = dense.place(b.add(b.mul(later, width), column))
                            self._prefetch(place, size + 1)  # It seldom starts a cache line.
                    origin, value = b.add(b.mul(indices[entry], width), column), data[entry]
                    for total, (at, lanes) in zip(totals, vectors, strict=True):
                        terms = b.fmul(
                            b.splat(value, lanes), dense.vector(b.add(origin, at), lanes)
                        )
                        total.set(b.fadd(total.get(), terms))
                for total, (at, _) in zip(totals, vectors, strict=True):
                    out[b.add(b.add(b.mul(row, width), column), at)] = total.get()

    def transposed_product(self, dense: Memory, out: Memory, width: Value, rows: Value) -> None:
        """`out = matrix.T @ dense`. The items are rows of `out`, so each task walks every row.

        Each sum has its terms in the order of the rows, however the items are shared.
        """
        b, (indptr, indices, data), width = self.b, self.matrix, self._width(width)
        self._clear(out, b.mul(self.first, width), b.mul(b.sub(self.last, self.first), width))
        is_shared = b.icmp_signed("<", b.sub(self.last, self.first), self.columns)
        with b.counting(_ZERO, rows) as row:
            start, stop = indptr[row], indptr[b.add(row, _ONE)]
            low, high = b.variable(start), b.variable(b.select(is_shared, start, stop))
            with b.if_then(is_shared), b.counting(start, stop) as entry:
                for bound, limit in ((low, self.first), (high, self.last)):
                    bound.add(b.zext(b.icmp_signed("<", indices[entry], limit), INT64))
            for column, vectors in self._panels(width):
                origin = b.add(b.mul(row, width), column)
                factors = [dense.vector(b.add(origin, at), lanes) for at, lanes in vectors]
                with b.counting(low.get(), high.get()) as entry:
                    origin, value = b.add(b.mul(indices[entry], width), column), data[entry]
                    for factor, (at, lanes) in zip(factors, vectors, strict=True):
                        place, terms = b.add(origin, at), b.fmul(b.splat(value, lanes), factor)
                        out[place] = b.fadd(out.vector(place, lanes), terms)

    def spread(self, dense: Memory, out: Memory) -> None:
        """`out` is the matrix plus `dense` or, without the option, the matrix alone."""
        b, (_, indices, data), width = self.b, self.matrix, self.columns
        with self._rows() as (row, start, stop):
            origin = b.mul(row, width)
            if self.option:
                size = b.mul(width, INT64(out.dtype.itemsize))
                b.copy(dense.place(origin), out.place(origin), size)
            else:
                self._clear(out, origin, width)
            with b.counting(start, stop) as entry:
                at = b.add(origin, indices[entry])
                out[at] = b.fadd(out[at], data[entry])

    def merge(
        self,
        other_indptr: Memory,
        other_indices: Memory,
        other_data: Memory,
        out_indptr: Memory,
        out_indices: Memory,
        out_data: Memory,
    ) -> None:
        """The option's ufunc of two matrices, without its zeros, as one task.

        Where the columns differ, which is the lower is a coin toss, so no branch depends on that.
        Every entry is stored, and the next overwrites a zero. `out` needs room for that spare one.
        """
        b, function, count = self.b, self.option, self.b.variable(_ZERO)
        _, indices, data = self.matrix
        zero = constant(vector_type(data.dtype, 1), 0)

        def keep(column: Value, *operands: Value) -> None:
            value = b.lane(reduce(lambda *pair: apply(b, function, data.dtype, pair), operands))
            out_indices[count.get()], out_data[count.get()] = column, value
            count.add(b.zext(b.fcmp_unordered("!=", value, value.type(0)), INT64))

        with self._rows() as (row, start, stop):
            left, right = b.variable(start), b.variable(other_indptr[row])
            other_stop = other_indptr[b.add(row, _ONE)]

            def both_go_on() -> Value:
                has_more = b.icmp_signed("<", left.get(), stop)
                return b.and_(has_more, b.icmp_signed("<", right.get(), other_stop))

            with b.repeating(both_go_on):
                here, there = left.get(), right.get()
                ours, theirs = indices[here], other_indices[there]
                with b.if_else(b.icmp_signed("==", ours, theirs)) as (shared, apart):
                    with shared:
                        keep(ours, data.vector(here, 1), other_data.vector(there, 1))
                        left.add(_ONE)
                        right.add(_ONE)
                    with apart:
                        is_ours = b.icmp_signed("<", ours, theirs)
                        left.add(step := b.zext(is_ours, INT64))
                        right.add(b.sub(_ONE, step))
                        if function is not np.multiply:
                            place = b.select(is_ours, data.place(here), other_data.place(there))
                            value = b.load(place, typ=zero.type, align=1)
                            if function is np.subtract:
                                sign = b.sitofp(b.sub(b.add(step, step), _ONE), data.kind)
                                value = b.fmul(value, b.splat(sign, 1))
                            keep(b.smaller(ours, theirs), value)
            if function is not np.multiply:
                with b.counting(left.get(), stop) as entry:
                    keep(indices[entry], data.vector(entry, 1))
                with b.counting(right.get(), other_stop) as entry:
                    keep(other_indices[entry], zero, other_data.vector(entry, 1))
            out_indptr[row] = count.get()

    def stored_rows(self, out: Memory) -> None:
        """Whatever `indptr` holds, nothing outside `out` is written."""
        b, stored, lanes = self.b, self.worker.fields[Field.TERMS], self._lanes(out, 1)
        with self._rows() as (row, start, stop):
            start, stop = b.intrinsic("smax", start, _ZERO), b.smaller(stop, stored)
            number = b.splat(b.trunc(row, out.kind), lanes)
            with b.counting(start, stop, lanes) as index:
                Window(b, lanes, index, stop).store([out.stream()], [number])

    def _task(self) -> Value:
        return self.b.udiv(self.first, self.worker.fields[Field.ITEMS_PER_TASK])

    def _entries(self) -> tuple[Value, Value]:
        """Where those of the task's rows start and stop."""
        return self.matrix.indptr[self.first], self.matrix.indptr[self.last]

    def _lanes(self, array: Memory, registers: int) -> int:
        return registers * llvm().register_bytes // array.dtype.itemsize

    @contextmanager
    def _rows(self) -> Iterator[tuple[Value, Value, Value]]:
        """Around code for each of the task's rows, which gets where its entries start and stop."""
        with self.b.counting(self.first, self.last) as row:
            yield row, self.matrix.indptr[row], self.matrix.indptr[self.b.add(row, _ONE)]

    @contextmanager
    def _windows(self, array: Memory, start: Value, stop: Value, lanes: int) -> Iterator[Window]:
        """Around code for each window. Past the caches, prefetching reads a fifth faster."""
        with self.b.counting(start, stop, lanes) as index:
            ahead = self.b.offset(array.place(index), _BYTES_AHEAD)
            self._prefetch(ahead, lanes * array.dtype.itemsize)
            yield Window(self.b, lanes, index, stop)

    def _prefetch(self, place: Value, size: int) -> None:
        for at in range(0, size, CACHE_LINE):
            self.b.intrinsic("prefetch", self.b.offset(place, at), *_PREFETCH, result=VOID)

    def _width(self, given: Value) -> Value:
        """The option is the width, or the least that has whole panels and the same remainder."""
        return given if self.option >= PANEL else INT64(self.option)

    def _panels(self, width: Value) -> Iterator[tuple[Value, list[tuple[Value, int]]]]:
        """The first column of each, and the offset and lanes of its vectors.

        LLVM would take a vector apart unless its lanes are a power of two.
        """
        whole = self.b.sub(width, INT64(rest := self.option % PANEL))
        if self.option >= PANEL:
            with self.b.counting(_ZERO, whole, PANEL) as column:
                yield column, [(_ZERO, PANEL)]
        if rest:
            counts = [1 << bit for bit in range(rest.bit_length()) if rest >> bit & 1]
            yield whole, [(INT64(rest & -2 * lanes), lanes) for lanes in counts]

    def _applied(self, values: Value, dtype: DType, numbers: Any = None) -> Value:
        """The option is a loop of floats, whose further inputs are `numbers`."""
        program: Loop = self.option
        lanes, others = values.type.count, range(program.inputs - 1)
        known = [values, *(self.b.splat(numbers[INT64(at)], lanes) for at in others)]
        for function, operands, _ in program.instructions:
            known.append(apply(self.b, function, dtype, [known[at] for at in operands]))
        return known[program.outputs[0]]

    def _padded(self, window: Window, array: Memory) -> Value:
        zeros = constant(vector_type(array.dtype, window.lanes), 0)
        return window.padded(window.load([array.stream()]), [zeros])[0]

    def _terms(self, window: Window) -> Value:
        """What a sum adds up. The loop, if there is one, runs in float64."""
        values = self._padded(window, data := self.matrix.data)
        if not self.option.instructions:
            return values
        return self._applied(convert(self.b, values, data.dtype, _WIDE), _WIDE)

    def _sum(self, start: Value, stop: Value) -> Value:
        """The running sums are float64, so that they cannot drift."""
        b, lanes = self.b, self._lanes(self.matrix.data, 1)
        total = b.variable(constant(vector_type(_WIDE, lanes), 0))
        with self._windows(self.matrix.data, start, stop, 4 * lanes) as window:
            terms = self._folded(self._terms(window), lanes)
            total.set(b.fadd(total.get(), b.fpext(terms, like(terms, DOUBLE))))
        return self._folded(total.get(), 1)

    def _folded(self, vector: Value, lanes: int) -> Value:
        """Its halves added, until so many lanes are left."""
        while (half := vector.type.count // 2) >= lanes:
            halves = (self.b.pick(vector, range(at, at + half)) for at in (0, half))
            vector = self.b.fadd(*halves)
        return vector

    def _clear(self, array: Memory, at: Value, count: Value) -> None:
        operands = array.place(at), BYTE(0), self.b.mul(count, INT64(array.dtype.itemsize)), BIT(0)
        self.b.intrinsic("memset", *operands, result=VOID, overloads=(POINTER, INT64))
