"""The code of one work item: a pass over its elements for each round of reductions.

Every value is a vector. One that is the same along the vector axis is computed before the loop
over that axis. The last pass stores the full results, and the reduced ones follow it.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from llvmlite import ir

from opswitch.kernels.llvm.codegen import memory
from opswitch.kernels.llvm.codegen.accumulators import Accumulator, accumulator
from opswitch.kernels.llvm.codegen.builder import BIT, INT64, POINTER, Type, Value, constant
from opswitch.kernels.llvm.codegen.functions import BOOL, apply, convert, power_by_number
from opswitch.kernels.llvm.codegen.memory import Stream, Window
from opswitch.kernels.llvm.codegen.tasks import Worker, define_entry
from opswitch.kernels.llvm.variant import (
    LONGEST_SAVED_ROW,
    LONGEST_TILE,
    POSITION,
    TERM,
    Field,
    Variant,
)
from opswitch.operators.loop_functions import TRANSCENDENTAL, Reduce, converted_dtypes, gather

Values = dict[int, Value]

_INDEX = np.dtype(np.int64)
_ZERO = INT64(0)
# Each takes up to 32 KiB of the stack.
_MOST_SAVED_ROWS = 4


def generate(variant: Variant) -> Value:
    """The kernel as a module of llvmlite's IR."""
    module = ir.Module("kernel")
    worker = Worker(module, variant)
    _Passes(worker, variant).emit()
    define_entry(worker.b.function)
    return module


class _Buffer:
    """A vector for each window of `length` elements, on the stack. Without a length, just one."""

    def __init__(self, worker: Worker, kind: Type, length: int | None) -> None:
        self.b, self.kind, self.length = worker.b, kind, length
        self.slot = self.b.slot(kind, length and length // kind.count)

    def _address(self, window: Window | None) -> Value:
        if not (window and self.length):
            return self.slot
        if self.kind.element == BIT:
            return self.b.offset(
                self.slot, self.b.udiv(window.index, INT64(window.lanes)), self.kind
            )
        return self.b.offset(self.slot, window.index, self.kind.element)

    def load(self, window: Window | None) -> Value:
        return self.b.load(self._address(window), typ=self.kind)

    def store(self, window: Window | None, vector: Value) -> None:
        self.b.store(vector, self._address(window))


class _Passes:
    def __init__(self, worker: Worker, variant: Variant) -> None:
        self.worker, self.b, self.variant = worker, worker.b, variant
        self.program = program = variant.program
        self.accesses = (*variant.sources, *variant.sinks)
        self.sources = {access.value: at for at, access in enumerate(variant.sources)}
        self.sinks = range(len(variant.sources), len(self.accesses))
        self.tables = program.tables()
        self.needed = program.needed([sink.value for sink in variant.sinks], self.sources)
        self.passes_before = program.passes_before(self.sources)
        self.dtypes = {number: each.dtype for number, each in program.numbered()}
        self.dtypes |= {access.value: access.dtype for access in variant.sources}
        # The values that vary along the vector axis, along the reduced axes, and at all.
        self.varying = self._spread(
            (a.value for a in variant.sources if a.step != 0), not variant.by_rows
        )
        self.spanning = self._spread((a.value for a in variant.sources if a.spans), False)
        self.moving = self._spread((a.value for a in variant.sources if not a.fixed), True)
        # Values that outlive a loop: in registers, and in buffers.
        self.known: Values = {}
        self.saved: dict[int, _Buffer] = {}
        self.strides = [worker.argument(Field.STRIDES + at) for at in range(len(self.accesses))]
        numbers = iter(range(Field.STRIDES + len(self.accesses), 1 << 30))
        self.indexed_axes = {
            table: [
                [worker.argument(next(numbers)) for _ in "ls"] for _ in range(self.tables[table])
            ]
            for table in self.sources
            if table in self.tables
        }

    def _spread(self, sources: Iterable[int], reductions: bool) -> set[int]:
        """These sources and all that depends on them. `reductions` says if those are among it."""
        found = set(sources)
        for number in self.needed:
            if number not in self.sources:
                function, operands, _ = self.program.instruction(number)
                if reductions if isinstance(function, Reduce) else found.intersection(operands):
                    found.add(number)
        return found

    def _function(self, number: int) -> Any:
        return None if number in self.sources else self.program.instruction(number).function

    def emit(self) -> None:
        b, worker, fields = self.b, self.worker, self.worker.fields
        self.known = self._uniform(worker.origin, set(self.needed) - self.moving)
        reductions = [n for n in self.needed if isinstance(self._function(n), Reduce)]
        full = [at for at in self.sinks if self.accesses[at].spans]
        reduced = [at for at in self.sinks if at not in full]
        counts = [self.passes_before[self.accesses[at].value] + 1 for at in full]
        count = max([0, *counts, *(self.passes_before[number] for number in reductions)])
        with worker.items() as cursors:
            left = b.sub(fields[Field.LENGTH], b.lane(cursors, POSITION))
            self.count = b.intrinsic("smin", left, fields[Field.TILE])
            for done in range(1, count + 1):
                now = [number for number in reductions if self.passes_before[number] == done]
                later = [number for number in reductions if self.passes_before[number] > done]
                stored, pending = (full, reduced) if done == count else ([], self.sinks)
                self._pass(cursors, now, stored, later + self._values_of(pending))
            if self.variant.by_rows:
                values = self._uniform(cursors, self._values_of(reduced))
                for at, vector in zip(reduced, self._converted(values, reduced), strict=True):
                    memory.store_one(b, self._stream(cursors, at), vector)
            elif reduced:
                with self._sweep(cursors, [], reduced):
                    pass

    def _pass(
        self, cursors: Value, reductions: Sequence[int], sinks: Sequence[int], later: Sequence[int]
    ) -> None:
        """Compute `reductions` and store `sinks`. `later` are the values wanted after this pass."""
        b, variant = self.b, self.variant
        terms = [self.program.instruction(number).operands[0] for number in reductions]
        accumulators = [self._accumulator(number) for number in reductions]
        length = None if variant.by_rows else LONGEST_TILE
        states = [
            [_Buffer(self.worker, start.type, length) for start in each.start()]
            for each in accumulators
        ]
        if reductions:
            with nullcontext() if variant.by_rows else self._windows() as window:
                for each, state in zip(accumulators, states, strict=True):
                    for buffer, start in zip(state, each.start(), strict=True):
                        buffer.store(window, start)
        with self._terms(cursors) as here, self._sweep(here, terms, sinks) as (window, values):
            vectors = [
                convert(b, values[term], self.dtypes[term], each.dtype)
                for term, each in zip(terms, accumulators, strict=True)
            ]
            if variant.by_rows:
                vectors = window.padded(vectors, [each.identity for each in accumulators])
            for each, state, vector in zip(accumulators, states, vectors, strict=True):
                after = each.add([buffer.load(window) for buffer in state], vector)
                for buffer, part in zip(state, after, strict=True):
                    buffer.store(window, part)
            if variant.saves_rows and len(self.saved) < _MOST_SAVED_ROWS:
                costly = [n for n in values if self._function(n) in TRANSCENDENTAL]
                self._save(window, values, self.varying.intersection(costly), later)
        if not reductions:
            return
        with nullcontext() if variant.by_rows else self._windows() as window:
            results = {
                number: each.result([buffer.load(window) for buffer in state])
                for number, each, state in zip(reductions, accumulators, states, strict=True)
            }
            if window:
                self._save(window, results, reductions, later)
            else:
                for number, each in zip(reductions, accumulators, strict=True):
                    self.known[number] = each.across_lanes(results[number])
        if not variant.by_rows:
            self._save_columns(cursors, self.passes_before[reductions[0]], later)

    def _save_columns(self, cursors: Value, passes: int, later: Sequence[int]) -> None:
        """What follows from the reductions is computed once, and not again for each term."""
        ready = {n for n in self.needed if self.passes_before[n] == passes} - self.spanning
        in_passes = [n for n in later if n in self.spanning or self.passes_before[n] > passes]
        wanted = ready.intersection(self._needed(in_passes, ready)).difference(self.saved)
        if wanted:
            with self._sweep(cursors, wanted, []) as (window, values):
                self._save(window, values, wanted, later)

    def _save(
        self, window: Window, values: Values, offered: Iterable[int], later: Sequence[int]
    ) -> None:
        """Put in buffers those of the `offered` values that `later` would have to compute."""
        offered = set(offered).difference(self.saved)
        length = LONGEST_SAVED_ROW if self.variant.by_rows else LONGEST_TILE
        for number in sorted(offered.intersection(self._needed(later, offered))):
            self.saved[number] = _Buffer(self.worker, values[number].type, length)
            self.saved[number].store(window, values[number])

    def _accumulator(self, number: int) -> Accumulator:
        ufunc, variant = self._function(number).ufunc, self.variant
        return accumulator(self.b, ufunc, self.dtypes[number], variant.lanes, variant.long_sums)

    @contextmanager
    def _terms(self, cursors: Value) -> Iterator[Value]:
        """Around code that runs at each place along the reduced axes besides the vector axis."""
        if not self.variant.walks:
            yield cursors
            return
        b, fields = self.b, self.worker.fields
        start = b.lane(cursors, TERM)
        stop = b.intrinsic("smin", b.add(start, fields[Field.TERMS_PER_ITEM]), fields[Field.TERMS])
        axes = fields[Field.REDUCED_AT], fields[Field.REDUCED_RANK]
        with self.worker.walk(*axes, cursors, start, stop) as here:
            yield here

    @contextmanager
    def _windows(self) -> Iterator[Window]:
        with self.b.counting(_ZERO, self.count, self.variant.lanes) as index:
            yield Window(self.b, self.variant.lanes, index, self.count)

    @contextmanager
    def _sweep(
        self, cursors: Value, wanted: Iterable[int], sinks: Sequence[int]
    ) -> Iterator[tuple[Window, Values]]:
        """The loop along the vector axis. It yields the `wanted` values, and stores `sinks`."""
        needed = self._needed([*wanted, *self._values_of(sinks)])
        values = self._uniform(cursors, set(needed) - self.varying)
        read = [number for number in needed if number in self.sources and number in self.varying]
        read += [number for number in needed if number in self.tables]
        streams = {number: self._stream(cursors, self.sources[number]) for number in read}
        values |= {number: streams.pop(number) for number in self.tables if number in streams}
        targets = [self._stream(cursors, at) for at in sinks]
        with self._windows() as window:
            values.update(zip(streams, window.load(list(streams.values())), strict=True))
            for number in needed:
                if number in self.saved:
                    values[number] = self.saved[number].load(window)
                elif number not in values:
                    values[number] = self._compute(number, values, window)
            yield window, values
            if sinks:
                window.store(targets, self._converted(values, sinks))

    def _uniform(self, cursors: Value, wanted: Iterable[int]) -> Values:
        """The known values and the `wanted`, which are the same along the vector axis."""
        values = dict(self.known)
        for number in self._needed(wanted):
            if number in values:
                continue
            if number not in self.sources:
                values[number] = self._compute(number, values, None)
                continue
            stream, lanes = self._stream(cursors, self.sources[number]), self.variant.lanes
            is_table = number in self.tables
            values[number] = stream if is_table else memory.load_one(self.b, stream, lanes)
        return values

    def _needed(self, wanted: Iterable[int], given: Iterable[int] = ()) -> list[int]:
        return self.program.needed(wanted, {*self.sources, *self.known, *self.saved, *given})

    def _values_of(self, sinks: Iterable[int]) -> list[int]:
        return [self.accesses[at].value for at in sinks]

    def _converted(self, values: Values, sinks: Iterable[int]) -> list[Value]:
        return [
            convert(self.b, values[sink.value], self.dtypes[sink.value], sink.dtype)
            for sink in (self.accesses[at] for at in sinks)
        ]

    def _stream(self, cursors: Value, at: int) -> Stream:
        start = self.b.inttoptr(self.b.lane(cursors, at), POINTER)
        return Stream(self.accesses[at], start, self.strides[at])

    def _compute(self, number: int, values: Values, window: Window | None) -> Value:
        b, (function, operands, dtype) = self.b, self.program.instruction(number)
        given = tuple(self.dtypes[operand] for operand in operands)
        if function is gather:
            return convert(b, self._lookup(operands, values, window), given[0], dtype)
        dtypes = converted_dtypes(function, given, dtype)
        vectors = [
            convert(b, values[operand], source, target)
            for operand, source, target in zip(operands, given, dtypes, strict=True)
        ]
        if function is np.power and operands[1] not in self.moving:
            result = power_by_number(b, *vectors)
        else:
            result = apply(b, function, dtypes[-1], vectors)
        return convert(b, result, BOOL if result.type.element == BIT else dtypes[-1], dtype)

    def _lookup(self, operands: Sequence[int], values: Values, window: Window | None) -> Value:
        """A gather. An index that is out of range is reported, and reads as 0."""
        b, lanes, (table, *indices) = self.b, self.variant.lanes, operands
        stream, is_scattered = values[table], bool(self.varying.intersection(indices))
        zero = offsets = constant(ir.VectorType(INT64, lanes), 0)
        for number, axis in zip(indices, self.indexed_axes[table], strict=True):
            length, stride = (b.splat(each, lanes) for each in axis)
            index = convert(b, values[number], self.dtypes[number], _INDEX)
            if window and is_scattered:
                (index,) = window.padded([index], [zero])
            index = b.select(b.icmp_signed("<", index, zero), b.add(index, length), index)
            is_outside = b.icmp_unsigned(">=", index, length)
            with b.if_then(b.any(is_outside), likely=False):
                self.worker.fail()
            offsets = b.add(offsets, b.mul(b.select(is_outside, zero, index), stride))
        if window and is_scattered:
            return window.lookup(stream, offsets)
        row = stream._replace(start=b.offset(stream.start, b.lane(offsets)))
        return window.load([row])[0] if window else memory.load_one(b, row, lanes)
