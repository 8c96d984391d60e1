"""One fused loop, inline in a driver.

A tiny one is unrolled into single numbers, which LLVM keeps in registers. Any other is a nest of
loops with vectors along one axis.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opswitch.kernels.llvm.driver.codegen import views
from opswitch.kernels.llvm.driver.codegen.views import Integer, View, is_number, value
from opswitch.kernels.llvm.ir import memory
from opswitch.kernels.llvm.ir.accumulators import accumulator
from opswitch.kernels.llvm.ir.builder import INT64, Builder, Value, constant, vector_type
from opswitch.kernels.llvm.ir.functions import convert, instruction
from opswitch.kernels.llvm.ir.memory import Stream, Window
from opswitch.kernels.llvm.jit.library import llvm
from opswitch.kernels.llvm.jit.variant import Access
from opswitch.kernels.llvm.loops.cycles import step_of
from opswitch.operators.fused.loop import Loop
from opswitch.operators.fused.loop_functions import Reduce, gather, is_transcendental
from opswitch.operators.fused.script import TINY

# In instructions, of which a function like `exp` is worth `_COSTLY`: the most that is unrolled.
_MOST_UNROLLED, _COSTLY = 256, 12
_SHORT, _SCATTERED = 4, 12
_INDEX = np.dtype(np.int64)

#: For each open axis its index, or its `Window` if it is the vector axis.
Place = dict[Any, Any]
Values = dict[int, Value]
Sinks = Sequence[tuple[int, View]]


class Work(NamedTuple):
    """`sinks` are the values to store, each with its view."""

    program: Loop
    shape: Sequence[Integer]
    sources: Sequence[View]
    sinks: Sinks
    width: int = 1
    may_be_large: bool = False

    def strides_of(self, view: View) -> list[Integer]:
        return view.strides_in(len(self.shape))

    def source_strides(self) -> list[list[Integer]]:
        tables, rank = self.program.tables(), len(self.shape)
        return [view.strides_in(rank, tables.get(at, 0)) for at, view in enumerate(self.sources)]

    @property
    def weight(self) -> int:
        steps = self.program.instructions
        return 1 + sum(_COSTLY if is_transcendental(each.function) else 1 for each in steps)

    @property
    def accesses(self) -> int:
        """What its loads cost. An element that is not beside the last one takes a whole line."""
        axis, pairs = self.vector_axis(), zip(self.sources, self.source_strides(), strict=True)
        return sum(_SCATTERED if _step(x, strides[axis]) is None else 1 for x, strides in pairs)

    @property
    def is_unrolled(self) -> bool:
        if not all(type(length) is int for length in self.shape):
            return False
        size = math.prod(self.shape)
        return size == 1 or (size <= TINY and size * self.weight <= _MOST_UNROLLED)

    def vector_axis(self) -> int:
        """The one along which the fewest arrays are scattered, unless that is very short."""
        arrays = [*zip(self.sources, self.source_strides(), strict=True)]
        arrays += 2 * [(view, self.strides_of(view)) for _, view in self.sinks]

        def cost(axis: int) -> tuple[bool, bool, int]:
            length = self.shape[axis]
            scattered = sum(_step(view, strides[axis]) is None for view, strides in arrays)
            return is_number(length, 1), type(length) is int and length < _SHORT, scattered

        return min(reversed(range(len(self.shape))), key=cost)

    def flattened(self, b: Builder) -> "Work":
        """With one axis, if every array is a single number or runs through memory in one piece."""
        arrays = [*self.sources, *(view for _, view in self.sinks)]
        long = [at for at, length in enumerate(self.shape) if not is_number(length, 1)]

        def is_whole(view: View) -> bool:
            strides = self.strides_of(view)
            return view.is_contiguous and not any(is_number(strides[at], 0) for at in long)

        def is_single(view: View) -> bool:
            return all(is_number(each, 0) for each in self.strides_of(view))

        is_plain = not (self.program.axes or self.program.tables())
        if not (is_plain and all(is_whole(each) or is_single(each) for each in arrays)):
            return self
        size = [views.product(b, self.shape)]

        def flat(view: View) -> View:
            if is_single(view):
                return view._replace(shape=[], strides=[])
            return view._replace(shape=size, strides=[view.dtype.itemsize])

        sinks = [(number, flat(view)) for number, view in self.sinks]
        return self._replace(shape=size, sources=[*map(flat, self.sources)], sinks=sinks)


def _step(view: View, stride: Integer) -> int | None:
    return step_of(stride, view.dtype.itemsize) if type(stride) is int else None


class Nest:
    """`fail_if` ends the run on a condition."""

    def __init__(self, b: Builder, work: Work, fail_if: Callable[[Value], None]) -> None:
        self._b, self._work, self._program, self._fail_if = b, work, work.program, fail_if
        self._strides, self._tables = work.source_strides(), work.program.tables()
        self._dtypes = work.program.dtypes(work.sources)  # type: ignore[arg-type]
        self._axis, self._lanes = (None, 1) if work.is_unrolled else self._vectors()
        long = [at for at, length in enumerate(work.shape) if not is_number(length, 1)]
        order = sorted(long, key=lambda axis: axis == self._axis)
        self._kept = [axis for axis in order if axis not in work.program.axes]
        self._reduced = [axis for axis in order if axis in work.program.axes]
        #: For each value, the axes along which it varies.
        self._axes = [{at for at in long if not is_number(x[at], 0)} for x in self._strides]
        for function, operands, _ in work.program.instructions:
            own = set[int]().union(*(self._axes[at] for at in operands))
            self._axes.append({*self._kept} if isinstance(function, Reduce) else own)
        self._needed = work.program.needed(number for number, _ in work.sinks)
        self._passes = work.program.passes_before()
        self._postponed: list[Callable[[], None]] = []

    def _vectors(self) -> tuple[int | None, int]:
        work = self._work
        axis = work.vector_axis()
        scatters = any(_step(x, work.strides_of(x)[axis]) is None for _, x in work.sinks)
        if scatters and work.weight < _COSTLY:
            return None, 1
        floats = [each.itemsize for each in self._dtypes if each.kind == "f"]
        size = min(floats) if floats else max(each.itemsize for each in self._dtypes)
        # Only a chain of dependent sums gains from the widest vectors.
        width = min(work.width, 4 if work.program.axes and work.weight < _COSTLY else 2)
        lanes = min(width * llvm().register_bytes // size, llvm().register_bytes)
        length = work.shape[axis]
        return axis, min(lanes, 1 << (length - 1).bit_length()) if type(length) is int else lanes

    def emit(self) -> None:
        self._sweep(
            self._kept, {}, {}, [x for x in self._needed if not self._passes[x]], self._item
        )
        for store in self._postponed:
            store()

    def _item(self, place: Place, known: Values) -> None:
        """All passes over the reduced axes, at one place along the others."""
        work, passes = self._work, self._passes
        reductions = [x for x in self._needed if isinstance(self._function(x), Reduce)]
        full, rest = list[tuple[int, View]](), list[tuple[int, View]]()
        for sink in work.sinks:
            strides = work.strides_of(sink[1])
            (rest if all(is_number(strides[at], 0) for at in self._reduced) else full).append(sink)
        last = max([passes[x] for x in reductions] + [passes[x] + 1 for x, _ in full], default=0)
        for done in range(1, last + 1):
            now = [number for number in reductions if passes[number] == done]
            known = known | self._pass(place, known, now, full if done == last else [])
        self._store(rest, place, self._evaluated([number for number, _ in rest], place, known))

    def _pass(self, place: Place, known: Values, now: list[int], sinks: Sinks) -> Values:
        b, steps = self._b, list[Any](map(self._program.instruction, now))
        # In float64, plain sums drift no more than those of BLAS.
        is_long = self._work.width > 2 or self._work.may_be_large
        sums = [
            accumulator(b, x.function.ufunc, x.dtype, self._lanes, is_long and x.dtype.itemsize < 8)
            for x in steps
        ]
        states = [[*map(b.variable, each.start())] for each in sums]
        if any(each.ufunc.identity is None for each in sums):
            count = views.product(b, (self._work.shape[axis] for axis in self._reduced))
            self._fail_if(b.icmp_signed("==", value(count), INT64(0)))

        def add(place: Place, values: Values) -> None:
            terms = [
                convert(b, values[x.operands[0]], self._dtypes[x.operands[0]], x.dtype)
                for x in steps
            ]
            if terms and self._axis in self._reduced:
                terms = place[self._axis].padded(terms, [each.identity for each in sums])
            for each, state, term in zip(sums, states, terms, strict=True):
                for variable, new in zip(
                    state, each.add([x.get() for x in state], term), strict=True
                ):
                    variable.set(new)
            self._store(sinks, place, values)

        wanted = [*(step.operands[0] for step in steps), *(number for number, _ in sinks)]
        self._sweep(self._reduced, place, known, self._program.needed(wanted, known), add)
        results = [
            each.result([x.get() for x in state]) for each, state in zip(sums, states, strict=True)
        ]
        if self._axis in self._reduced:
            results = [each.across_lanes(x) for each, x in zip(sums, results, strict=True)]
        return dict(zip(now, results, strict=True))

    def _sweep(
        self, axes: Sequence[int], place: Place, known: Values, wanted: Sequence[int],
        inner: Callable[[Place, Values], None],
    ) -> None:  # fmt: skip
        """Each wanted value is computed in the outermost loop that has all its axes open."""
        values = self._evaluated([x for x in wanted if self._axes[x] <= place.keys()], place, known)
        if not axes:
            inner(place, values)
        for index in self._along(axes[0]) if axes else ():
            self._sweep(axes[1:], {**place, axes[0]: index}, values, wanted, inner)

    def _along(self, axis: int) -> Iterator[Any]:
        b, length = self._b, self._work.shape[axis]
        if self._work.is_unrolled:
            yield from range(length)
        elif axis != self._axis:
            with b.counting(INT64(0), value(length)) as index:
                yield index
        else:
            is_exact = type(length) is int and not length % self._lanes
            with b.counting(INT64(0), value(length), self._lanes) as index:
                yield Window(b, self._lanes, index, None if is_exact else value(length))

    def _function(self, number: int) -> Any:
        return (
            self._program.instruction(number).function if number >= self._program.inputs else None
        )

    def _stream(self, view: View, strides: Sequence[Integer], place: Place) -> Stream:
        b, offset = self._b, 0
        for axis in (each for each in place if each != self._axis):
            offset = views.add(b, offset, views.multiply(b, place[axis], strides[axis]))
        stride = 0 if self._axis is None else strides[self._axis]
        access = Access(0, view.dtype, _step(view, stride), spans=False, fixed=False)
        return Stream(access, views.moved(b, view, offset).pointer, value(stride))

    def _evaluated(self, wanted: Sequence[int], place: Place, known: Values) -> Values:
        b, values = self._b, dict(known)
        needed = [x for x in self._program.needed(wanted, known) if x not in known]
        read = [x for x in needed if x < self._program.inputs and x not in self._tables]
        streams = {x: self._stream(self._work.sources[x], self._strides[x], place) for x in read}
        if varying := [x for x in read if self._axis in self._axes[x]]:
            loaded = place[self._axis].load([streams[x] for x in varying])
            values.update(zip(varying, loaded, strict=True))
        for number in needed:
            if number in read and number not in varying:
                values[number] = memory.load_one(b, streams[number], self._lanes)
            elif number >= self._program.inputs:
                values[number] = self._computed(number, place, values)
        return values

    def _computed(self, number: int, place: Place, values: Values) -> Value:
        function, operands, dtype = self._program.instruction(number)
        given = tuple([self._dtypes[at] for at in operands])
        if function is gather:
            return convert(self._b, self._lookup(operands, place, values), given[0], dtype)
        is_uniform = self._axis not in self._axes[operands[-1]]
        return instruction(
            self._b, function, [values[at] for at in operands], given, dtype, is_uniform
        )

    def _lookup(self, operands: Sequence[int], place: Place, values: Values) -> Value:
        b, lanes, (number, *indices) = self._b, self._lanes, operands
        table, is_scattered = (
            self._work.sources[number],
            any(self._axis in self._axes[x] for x in indices),
        )
        zero = offsets = constant(vector_type(_INDEX, lanes), 0)
        for at, source in enumerate(indices):
            length, stride = (
                b.splat(value(each[at]), lanes) for each in (table.shape, table.strides)
            )
            index = convert(b, values[source], self._dtypes[source], _INDEX)
            index = place[self._axis].padded([index], [zero])[0] if is_scattered else index
            index = b.select(b.icmp_signed("<", index, zero), b.add(index, length), index)
            self._fail_if(b.any(b.icmp_unsigned(">=", index, length)))
            offsets = b.add(offsets, b.mul(index, stride))
        stream = self._stream(table, self._strides[number], place)
        if is_scattered:
            return place[self._axis].lookup(stream, offsets)
        row = stream._replace(start=b.offset(stream.start, b.lane(offsets)))
        is_varying = self._axis in self._axes[number]
        return place[self._axis].load([row])[0] if is_varying else memory.load_one(b, row, lanes)

    def _store(self, sinks: Sinks, place: Place, values: Values) -> None:
        b = self._b
        streams = [self._stream(view, self._work.strides_of(view), place) for _, view in sinks]
        vectors = [convert(b, values[x], self._dtypes[x], view.dtype) for x, view in sinks]

        def store() -> None:
            for stream, vector in zip(streams, vectors, strict=True):
                memory.store_one(b, stream, vector)

        if self._work.is_unrolled:
            # With all loads before all stores, the arrays may overlap in any way.
            self._postponed.append(store)
        elif self._axis not in place:
            store()
        elif sinks:
            place[self._axis].store(streams, vectors)
