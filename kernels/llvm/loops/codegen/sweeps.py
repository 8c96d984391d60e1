"""The loop along the vector axis, and the values that it loads, computes and stores.

Every value is a vector. One that is the same along the vector axis is computed before the loop,
and one that is the same everywhere before the first work item.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from opswitch.kernels.llvm.ir import memory
from opswitch.kernels.llvm.ir.builder import INT32, INT64, POINTER, Value, constant, vector_type
from opswitch.kernels.llvm.ir.functions import apply, convert, instruction
from opswitch.kernels.llvm.ir.math import exp_of_nonpositive
from opswitch.kernels.llvm.ir.memory import Buffer, Stream, Window
from opswitch.kernels.llvm.ir.tasks import Worker
from opswitch.kernels.llvm.jit.variant import Failure, Field, Variant
from opswitch.operators.fused.loop_functions import Accumulate, Reduce, Scatter, finite, gather

# By the value's number. That of a table is its `Stream`.
Values = dict[int, Value]

_INDEX = np.dtype(np.int64)


class Sweeps:
    """Arrays are named by their position among the sources and then the sinks.

    known: values that are in registers, and need not be computed again.
    saved: those that are in buffers.
    scans: the accumulator and the state of each that the current pass computes.
    """

    def __init__(self, worker: Worker, variant: Variant) -> None:
        self.worker, self.b, self.lanes = worker, worker.b, variant.lanes
        self.program, self.accesses = variant.program, (*variant.sources, *variant.sinks)
        self.sources = {access.value: at for at, access in enumerate(variant.sources)}
        self._is_one_window = bool(variant.tile and variant.walks)
        self.known: Values = {}
        self.saved: dict[int, Buffer] = {}
        self.scans: dict[int, tuple[Any, list[Buffer]]] = {}
        self._by_rows = variant.by_rows
        self.all = self.needed(sink.value for sink in variant.sinks)
        self.dtypes = {number: each.dtype for number, each in self.program.numbered()}
        self.dtypes |= {access.value: access.dtype for access in variant.sources}

        # The values that vary along the vector axis, along the reduced axes, and at all.
        sources = variant.sources
        self.varying = self._from([a.value for a in sources if a.step != 0], not variant.by_rows)
        self.spanning = self._from([a.value for a in sources if a.spans], False)
        self._moving = self._from([a.value for a in sources if not a.fixed], True)

        arguments, indexed = (
            map(worker.argument, itertools.count(Field.STRIDES)),
            self.program.tables(),
        )
        self._strides = [next(arguments) for _ in self.accesses]
        self._tables = {
            table: [(next(arguments), next(arguments)) for _ in range(indexed[table])]
            for table in self.sources
            if table in indexed
        }
        self._table_bytes = next(arguments) if self.program.scatter else None
        self.known = self._uniform(worker.origin, set(self.all) - self._moving)

    def origin_of(self, task: Value) -> Value:
        """Each task but the first scatters into a table of its own. Those lie in the last sink."""
        b, origin, at = self.b, self.worker.origin, self.sources[self.program.writes[0][0]]
        own = b.mul(b.sub(task, INT64(1)), self._table_bytes)
        own = b.add(b.lane(origin, len(self.accesses) - 1), own)
        is_first = b.icmp_signed("==", task, INT64(0))
        return b.insert_element(origin, b.select(is_first, b.lane(origin, at), own), INT32(at))

    def _from(self, sources: Iterable[int], with_reductions: bool) -> set[int]:
        """The values that depend on these sources, other than by way of a reduction."""
        found = set(sources)
        for number in self.all:
            if isinstance(self.function(number), Reduce):
                found.update([number] * with_reductions)
            elif type(self.function(number)) in (Accumulate, Scatter) or (
                self.function(number) and found & {*self.program.instruction(number).operands}
            ):
                found.add(number)
        return found

    def function(self, number: int) -> Any:
        """None for a value that is loaded."""
        return None if number in self.sources else self.program.instruction(number).function

    def needed(self, wanted: Iterable[int], given: Iterable[int] = ()) -> list[int]:
        return self.program.needed(wanted, {*self.sources, *self.known, *self.saved, *given})

    def values_of(self, sinks: Iterable[int]) -> list[int]:
        return [self.accesses[at].value for at in sinks]

    @contextmanager
    def windows(self, cursors: Value) -> Iterator[Window]:
        """The bare loop over a work item's tile."""
        b, count = self.b, self.worker.tile_length(cursors)
        with (
            nullcontext(INT64(0))
            if self._is_one_window
            else b.counting(INT64(0), count, self.lanes) as index
        ):
            yield Window(b, self.lanes, index, count)

    @contextmanager
    def sweep(
        self, cursors: Value, wanted: Iterable[int], sinks: Sequence[int] = ()
    ) -> Iterator[tuple[Window, Values]]:
        """The loop that yields the `wanted` values, and then stores the `sinks`."""
        needed = self.needed([*wanted, *self.values_of(sinks)])
        values = self._uniform(
            cursors, [n for n in needed if n not in self.varying or n in self._tables]
        )
        read = [number for number in needed if number in self.sources and number not in values]
        streams = [self._stream(cursors, self.sources[number]) for number in read]
        sinks = [at for at in sinks if type(self.function(self.accesses[at].value)) is not Scatter]
        targets = [self._stream(cursors, at) for at in sinks]
        with self.windows(cursors) as window:
            values.update(zip(read, window.load(streams), strict=True))
            for number in needed:
                if number in self.saved:
                    values[number] = self.saved[number].load(window)
                elif number not in values:
                    values[number] = self._compute(number, values, window)
            yield window, values
            if sinks:
                window.store(targets, self._converted(values, sinks))

    def store_uniform(self, cursors: Value, sinks: Sequence[int]) -> None:
        """Store sinks that have one element for the whole vector axis."""
        values = self._uniform(cursors, self.values_of(sinks))
        for at, vector in zip(sinks, self._converted(values, sinks), strict=True):
            memory.store_one(self.b, self._stream(cursors, at), vector)

    def _uniform(self, cursors: Value, wanted: Iterable[int]) -> Values:
        """The known values and the `wanted`, which are the same along the vector axis."""
        values = dict(self.known)
        for number in self.needed(wanted):
            if number in self.known:
                continue
            if number in self.sources:
                stream, is_table = (
                    self._stream(cursors, self.sources[number]),
                    number in self._tables,
                )
                values[number] = stream if is_table else memory.load_one(self.b, stream, self.lanes)
            else:
                values[number] = self._compute(number, values, None)
        return values

    def _converted(self, values: Values, sinks: Iterable[int]) -> list[Value]:
        return [
            convert(self.b, values[sink.value], self.dtypes[sink.value], sink.dtype)
            for sink in (self.accesses[at] for at in sinks)
        ]

    def _stream(self, cursors: Value, at: int) -> Stream:
        start = self.b.inttoptr(self.b.lane(cursors, at), POINTER)
        return Stream(self.accesses[at], start, self._strides[at])

    def _compute(self, number: int, values: Values, window: Window | None) -> Value:
        b, (function, operands, dtype) = self.b, self.program.instruction(number)
        given = tuple(self.dtypes[operand] for operand in operands)
        if function is gather:
            return convert(b, self._lookup(operands, values, window), given[0], dtype)
        if type(function) is Scatter:
            assert window is not None
            vector = convert(b, values[operands[-1]], given[-1], dtype)
            return self._scatter(function.ufunc, operands[:-1], vector, values, window)
        vectors = [values[operand] for operand in operands]
        if type(function) is Accumulate:
            return self._scanned(number, convert(b, vectors[0], given[0], dtype), window)
        if function is finite:
            result = convert(b, vectors[0], given[0], dtype)
            result = window.padded([result], [constant(result.type, 0)])[0] if window else result
            with b.if_then(b.any(b.not_(apply(b, np.isfinite, dtype, [result]))), likely=False):
                self.worker.fail(Failure.NOT_FINITE)
            return result
        if function is np.exp and self._is_below_maximum(operands[0]):
            return convert(b, exp_of_nonpositive(b, *vectors), given[0], dtype)
        return instruction(b, function, vectors, given, dtype, operands[-1] not in self._moving)

    def _is_below_maximum(self, number: int) -> bool:
        """Whether it is `x - x.max()` of floats, as in every softmax."""
        if self.function(number) is not np.subtract or self.dtypes[number].kind != "f":
            return False
        x, peak = self.program.instruction(number).operands
        largest = Reduce(np.maximum), (x,), self.dtypes[x]
        return peak not in self.sources and self.program.instruction(peak) == largest

    def _scanned(self, number: int, terms: Value, window: Window | None) -> Value:
        if number not in self.scans:
            return terms  # The axis has one element.
        scan, (latest,) = self.scans[number]
        if self._by_rows:
            results = scan.along_lanes(latest.load(window), terms)
            latest.store(window, self.b.pick(results, [self.lanes - 1] * self.lanes))
        else:
            latest.store(window, results := scan.add([terms], latest.load(window))[0])
        return results

    def _lookup(self, operands: Sequence[int], values: Values, window: Window | None) -> Value:
        stream = values[operands[0]]
        if window and self.varying.intersection(operands[1:]):
            return window.lookup(stream, self._offsets(operands, values, window))
        row = self._row(operands, values)
        return window.load([row])[0] if window else memory.load_one(self.b, row, self.lanes)

    def _scatter(
        self, ufunc: Any, operands: Sequence[int], vector: Value, values: Values, window: Window
    ) -> None:
        stream = values[operands[0]]

        def combined(old: Value, new: Value) -> Value:
            return apply(self.b, ufunc, stream.access.dtype, [old, new]) if ufunc else new

        if self.varying.intersection(operands[1:]) or stream.access.step == 0:
            window.update(stream, self._offsets(operands, values, window), vector, combined)
        else:
            row = [self._row(operands, values)]
            window.store(row, [combined(window.load(row)[0], vector) if ufunc else vector])

    def _row(self, operands: Sequence[int], values: Values) -> Stream:
        """The part of a table that indices select which are the same in every lane."""
        stream: Stream = values[operands[0]]
        offset = self.b.lane(self._offsets(operands, values, None))
        return stream._replace(start=self.b.offset(stream.start, offset))

    def _offsets(self, operands: Sequence[int], values: Values, window: Window | None) -> Value:
        """In bytes, for a table and its indices: of each lane or, without a window, of the first.

        An index that is out of range is reported, and 0 takes its place.
        """
        b, lanes, (table, *indices) = self.b, self.lanes if window else 1, operands
        zero = offsets = constant(vector_type(_INDEX, lanes), 0)
        for number, axis in zip(indices, self._tables[table], strict=True):
            length, stride = (b.splat(each, lanes) for each in axis)
            index = values[number] if window else b.pick(values[number], [0])
            index = convert(b, index, self.dtypes[number], _INDEX)
            (index,) = window.padded([index], [zero]) if window else (index,)
            is_usual = b.not_(b.any(b.icmp_unsigned(">=", index, length)))
            wrapped = partial(self._wrapped, index, length)
            (index,) = b.either(is_usual, partial(list, [index]), wrapped)
            offsets = b.add(offsets, b.mul(index, stride))
        return offsets

    def _wrapped(self, index: Value, length: Value) -> list[Value]:
        b, zero = self.b, constant(index.type, 0)
        index = b.select(b.icmp_signed("<", index, zero), b.add(index, length), index)
        is_outside = b.icmp_unsigned(">=", index, length)
        with b.if_then(b.any(is_outside), likely=False):
            self.worker.fail(Failure.BAD_INDEX)
        return [b.select(is_outside, zero, index)]
