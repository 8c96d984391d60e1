"""Reducing segments along the middle axis of an array of (any, length, width). Each is an item."""

from collections.abc import Callable

from opswitch.kernels.llvm.ir.accumulators import accumulator
from opswitch.kernels.llvm.ir.builder import INT64, Value
from opswitch.kernels.llvm.ir.memory import Window
from opswitch.kernels.llvm.ir.tasks import Worker
from opswitch.kernels.llvm.jit.library import llvm
from opswitch.kernels.llvm.jit.variant import Failure, Field, Routine
from opswitch.kernels.llvm.sparse.codegen import arrays_of

_ONE = INT64(1)


class Segments:
    """The routine's option is the ufunc, and whether the width is 1."""

    def __init__(self, worker: Worker, routine: Routine) -> None:
        self.worker, self.b = worker, worker.b
        self.starts, self.data, self.out = arrays_of(worker, routine)
        self.length, self.count = worker.fields[Field.LENGTH], worker.fields[Field.TERMS]
        self.width = worker.argument(Field.STRIDES)
        ufunc, self.is_narrow = routine.option
        self.lanes = llvm().register_bytes // self.data.dtype.itemsize
        self.running = accumulator(self.b, ufunc, self.data.dtype, self.lanes, is_long=True)

    def emit(self) -> None:
        b, length = self.b, self.length
        with self.worker.tasks() as (first, last), b.counting(first, last) as item:
            origin, at = b.mul(b.udiv(item, self.count), length), b.urem(item, self.count)
            is_last = b.icmp_signed("==", following := b.add(at, _ONE), self.count)
            start, stop = self.starts[at], self.starts[b.select(is_last, at, following)]
            # NumPy gives a segment that would be empty its first element.
            stop = b.intrinsic("smax", b.select(is_last, length, stop), b.add(start, _ONE))
            ends = [b.mul(b.add(origin, x), self.width) for x in (start, b.smaller(stop, length))]
            with b.if_else(b.icmp_unsigned("<", start, length), likely=True) as (inside, outside):
                with inside:
                    (self._of_elements if self.is_narrow else self._of_rows)(item, *ends)
                with outside:
                    self.worker.fail(Failure.BAD_INDEX)

    def _of_elements(self, item: Value, start: Value, stop: Value) -> None:
        def terms(at: Value) -> Value:
            window = Window(self.b, self.lanes, at, stop)
            return window.padded(window.load([self.data.stream()]), [self.running.identity])[0]

        total = self.running.total(self._reduced(start, stop, INT64(self.lanes), terms))
        self.b.store(self.b.lane(total), self.out.place(item), align=1)

    def _of_rows(self, item: Value, start: Value, stop: Value) -> None:
        b, data, width = self.b, self.data, self.width
        with b.counting(INT64(0), width, self.lanes) as column:
            window = Window(b, self.lanes, column, width)
            state = self._reduced(start, stop, width, lambda at: window.load([data.stream(at)])[0])
            window.store([self.out.stream(b.mul(item, width))], [self.running.result(state)])

    def _reduced(
        self, start: Value, stop: Value, step: Value, terms: Callable[[Value], Value]
    ) -> list[Value]:
        state = [*map(self.b.variable, self.running.start())]
        with self.b.counting(start, stop, step) as at:
            after = self.running.add([each.get() for each in state], terms(at))
            for each, value in zip(state, after, strict=True):
                each.set(value)
        return [each.get() for each in state]
