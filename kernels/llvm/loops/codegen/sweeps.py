"""The loop along the vector axis, and the values that it loads, computes and stores.

Every value is a vector. One that is the same along the vector axis is computed before the loop,
and one that is the same everywhere before the first work item.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from opswitch.kernels.llvm.ir import memory
from opswitch.kernels.llvm.ir.builder import BIT, INT64, POINTER, Value, constant, vector_type
from opswitch.kernels.llvm.ir.functions import BOOL, apply, convert, power_by_number
from opswitch.kernels.llvm.ir.math import exp_of_nonpositive
from opswitch.kernels.llvm.ir.memory import Buffer, Stream, Window
from opswitch.kernels.llvm.ir.tasks import Worker
from opswitch.kernels.llvm.jit.variant import Failure, Field, Variant
from opswitch.operators.fused.loop_functions import Reduce, converted_dtypes, finite, gather

# By the value's number. That of a table is its `Stream`.
Values = dict[int, Value]

_INDEX = np.dtype(np.int64)


class Sweeps:
    """Arrays are named by their position among the sources and then the sinks.

    known: values that are in registers, and need not be computed again.
    saved: those that are in buffers.
    """

    def __init__(self, worker: Worker, variant: Variant) -> None:
        self.worker, self.b, self.lanes = worker, worker.b, variant.lanes
        self.program, self.accesses = variant.program, (*variant.sources, *variant.sinks)
        self.sources = {access.value: at for at, access in enumerate(variant.sources)}
        self._is_one_window = bool(variant.tile and variant.walks)
        self.known: Values = {}
        self.saved: dict[int, Buffer] = {}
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
        self.known = self._uniform(worker.origin, set(self.all) - self._moving)

    def _from(self, sources: Iterable[int], with_reductions: bool) -> set[int]:
        """The values that depend on these sources, other than by way of a reduction."""
        found = set(sources)
        for number in self.all:
            if isinstance(self.function(number), Reduce):
                found.update([number] * with_reductions)
            elif self.function(number) and found & {*self.program.instruction(number).operands}:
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
        dtypes = converted_dtypes(function, given, dtype)
        vectors = [
            convert(b, values[operand], source, target)
            for operand, source, target in zip(operands, given, dtypes, strict=True)
        ]
        if function is np.power and operands[1] not in self._moving:
            result = power_by_number(b, *vectors)
        elif function is finite:
            (result,) = (
                window.padded(vectors, [constant(vectors[0].type, 0)]) if window else vectors
            )
            with b.if_then(b.any(b.not_(apply(b, np.isfinite, dtype, [result]))), likely=False):
                self.worker.fail(Failure.NOT_FINITE)
        elif function is np.exp and self._is_below_maximum(operands[0]):
            result = exp_of_nonpositive(b, *vectors)
        else:
            result = apply(b, function, dtypes[-1], vectors)
        return convert(b, result, BOOL if result.type.element == BIT else dtypes[-1], dtype)

    def _is_below_maximum(self, number: int) -> bool:
        """Whether it is `x - x.max()` of floats, as in every softmax."""
        if self.function(number) is not np.subtract or self.dtypes[number].kind != "f":
            return False
        x, peak = self.program.instruction(number).operands
        largest = Reduce(np.maximum), (x,), self.dtypes[x]
        return peak not in self.sources and self.program.instruction(peak) == largest

    def _lookup(self, operands: Sequence[int], values: Values, window: Window | None) -> Value:
        """A gather. An index that is out of range is reported, and 0 takes its place."""
        b, lanes, (table, *indices) = self.b, self.lanes, operands
        stream, is_scattered = values[table], bool(self.varying.intersection(indices))
        zero = offsets = constant(vector_type(_INDEX, lanes), 0)
        for number, axis in zip(indices, self._tables[table], strict=True):
            length, stride = (b.splat(each, lanes) for each in axis)
            index = convert(b, values[number], self.dtypes[number], _INDEX)
            if window and is_scattered:
                (index,) = window.padded([index], [zero])
            index = b.select(b.icmp_signed("<", index, zero), b.add(index, length), index)
            is_outside = b.icmp_unsigned(">=", index, length)
            with b.if_then(b.any(is_outside), likely=False):
                self.worker.fail(Failure.BAD_INDEX)
            offsets = b.add(offsets, b.mul(b.select(is_outside, zero, index), stride))
        if window and is_scattered:
            return window.lookup(stream, offsets)
        row = stream._replace(start=b.offset(stream.start, b.lane(offsets)))
        return window.load([row])[0] if window else memory.load_one(b, row, lanes)
