"""The code of one work item: a pass over its elements for each round of reductions.

The last pass also stores the full results, and the reduced ones follow it. So nothing is read
after it has been overwritten.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from opswitch.kernels.llvm.ir.accumulators import Accumulator, FirstExtreme, Scan, accumulator
from opswitch.kernels.llvm.ir.builder import Value
from opswitch.kernels.llvm.ir.functions import convert
from opswitch.kernels.llvm.ir.memory import Buffer, Window
from opswitch.kernels.llvm.ir.tasks import Worker
from opswitch.kernels.llvm.jit.variant import LONGEST_SAVED_ROW, LONGEST_TILE, TERM, Field, Variant
from opswitch.kernels.llvm.loops.codegen.sweeps import Sweeps, Values
from opswitch.operators.fused.loop_functions import Accumulate, Position, Reduce, is_transcendental

# Each takes up to 32 KiB of the cache.
_MOST_SAVED_ROWS = 4


class Passes:
    def __init__(self, worker: Worker, variant: Variant) -> None:
        self.worker, self.b, self.variant = worker, worker.b, variant
        self.sweeps = Sweeps(worker, variant)
        self.passes_before = variant.program.passes_before(self.sweeps.sources)

    def emit(self) -> None:
        sweeps, before = self.sweeps, self.passes_before
        reductions = [n for n in sweeps.all if isinstance(sweeps.function(n), Reduce)]
        sinks = range(len(sweeps.sources), len(sweeps.accesses))
        full = [at for at in sinks if sweeps.accesses[at].spans]
        reduced = [at for at in sinks if at not in full]
        ends = [before[n] for n in reductions] + [before[n] + 1 for n in sweeps.values_of(full)]
        count = max(ends, default=0)
        has_buffers = self.variant.saves_rows or (count and not self.variant.by_rows)
        with (
            self.worker.scratch() if has_buffers else nullcontext(),
            self.worker.items(
                sweeps.origin_of if self.variant.program.scatter else None
            ) as cursors,
        ):
            if self.variant.indexed:
                cursors = self.worker.at_row(cursors, self.variant.arrays - 1)
            for done in range(1, count + 1):
                now = [number for number in reductions if before[number] == done]
                stored, pending = (full, reduced) if done == count else ([], full + reduced)
                later = [n for n in reductions if before[n] > done] + sweeps.values_of(pending)
                self._pass(cursors, now, stored, later)
                if done < count and not self.variant.by_rows:
                    self._save_columns(cursors, done, later)
            if self.variant.by_rows:
                sweeps.store_uniform(cursors, reduced)
            elif reduced:
                # A loop without axes has no vector axis, and only this one element.
                with sweeps.sweep(cursors, [], reduced):
                    pass

    def _pass(
        self, cursors: Value, reductions: Sequence[int], sinks: Sequence[int], later: Sequence[int]
    ) -> None:
        """Compute `reductions` and store `sinks`. `later` are the values wanted after this pass."""
        sweeps, variant = self.sweeps, self.variant
        terms = [variant.program.instruction(number).operands[0] for number in reductions]
        running = [self._start(cursors, number) for number in reductions]
        needed = sweeps.needed([*terms, *sweeps.values_of(sinks)])
        scans = [number for number in needed if type(sweeps.function(number)) is Accumulate]
        sweeps.scans = {number: self._start(cursors, number) for number in scans}
        with self._terms(cursors) as here, sweeps.sweep(here, terms, sinks) as (window, values):
            for term, (each, state) in zip(terms, running, strict=True):
                vector = convert(self.b, values[term], sweeps.dtypes[term], each.dtype)
                if variant.by_rows:
                    (vector,) = window.padded([vector], [each.identity])
                after = each.add([buffer.load(window) for buffer in state], vector)
                for buffer, part in zip(state, after, strict=True):
                    buffer.store(window, part)
            if variant.saves_rows:
                costly = [n for n in values if is_transcendental(sweeps.function(n))]
                useful = self._useful(sweeps.varying.intersection(costly), later)
                self._save(window, values, useful[: _MOST_SAVED_ROWS - len(sweeps.saved)])
        sweeps.scans = {}
        for number, (each, state) in zip(reductions, running, strict=True):
            with self._states(cursors) as place:
                parts = [buffer.load(place) for buffer in state]
                if place:
                    self._save(place, {number: each.result(parts)}, [number])
                else:
                    sweeps.known[number] = each.total(parts)

    def _start(self, cursors: Value, number: int) -> tuple[Accumulator, list[Buffer]]:
        """The accumulator of a reduction or a scan, and the buffers of its state."""
        variant, function, dtypes = self.variant, self.sweeps.function(number), self.sweeps.dtypes
        length = None if variant.by_rows else LONGEST_TILE
        made: Accumulator
        if type(function) is Position:
            dtype = dtypes[variant.program.instruction(number).operands[0]]
            made = FirstExtreme(self.b, function.ufunc, dtype, variant.lanes)
        elif type(function) is Accumulate:
            made = Scan(self.b, function.ufunc, dtypes[number], variant.lanes)
        else:
            made = accumulator(
                self.b, function.ufunc, dtypes[number], variant.lanes, variant.long_sums
            )
        state = [Buffer(self.worker, part.type, length) for part in made.start()]
        with self._states(cursors) as place:
            for buffer, part in zip(state, made.start(), strict=True):
                buffer.store(place, part)
        return made, state

    def _states(self, cursors: Value) -> AbstractContextManager[Window | None]:
        """Around code for each state of a reduction: one for a row, or else one for each window."""
        return nullcontext() if self.variant.by_rows else self.sweeps.windows(cursors)

    def _save_columns(self, cursors: Value, done: int, later: Sequence[int]) -> None:
        """Compute what follows from the new reductions once, and not again for each term."""
        sweeps, before = self.sweeps, self.passes_before
        ready = {number for number in sweeps.all if before[number] == done} - sweeps.spanning
        in_passes = [n for n in later if n in sweeps.spanning or before[n] > done]
        if useful := self._useful(ready, in_passes):
            with sweeps.sweep(cursors, useful) as (window, values):
                self._save(window, values, useful)

    def _useful(self, offered: set[int], later: Iterable[int]) -> list[int]:
        """Those of the `offered` values that `later` ones would otherwise have to compute."""
        needed = self.sweeps.needed(later, offered)
        return [n for n in needed if n in offered and n not in self.sweeps.saved]

    def _save(self, window: Window, values: Values, numbers: Iterable[int]) -> None:
        length = LONGEST_SAVED_ROW if self.variant.by_rows else LONGEST_TILE
        for number in numbers:
            self.sweeps.saved[number] = Buffer(self.worker, values[number].type, length)
            self.sweeps.saved[number].store(window, values[number])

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
