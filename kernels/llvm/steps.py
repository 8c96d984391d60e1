"""A loop as steps on a list of arrays. Most loops are one call of one kernel."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from opswitch.kernels.llvm.library import llvm
from opswitch.kernels.llvm.machine import compiled
from opswitch.kernels.llvm.nest import Nest, arrange, loop_strides
from opswitch.kernels.llvm.variant import Failure, Field
from opswitch.operators import checks
from opswitch.operators.loop import Extent, Loop, Reduce, gather, interpret
from opswitch.operators.loop_functions import finite
from opswitch.runtime.errors import LimitError
from opswitch.runtime.locks import lazy
from opswitch.runtime.native import NativeCall
from opswitch.runtime.pool import recycled_bytes
from opswitch.storage import Array, Spec, layout
from opswitch.storage.layout import address_of
from opswitch.storage.spec import spec_in_order

Step = Callable[[Sequence[Array]], None]

# Reductions with fewer work items than this are cut into parts, for threads to share. The count
# follows from the sizes alone, so the result does not depend on the number of threads.
_ENOUGH_ITEMS = 8
# As many as NumPy's pairwise sum adds one after another.
_MOST_PARTS = 16
_LEAST_PART, _LEAST_TERMS = 1 << 15, 128


class Job(NamedTuple):
    """What to compute on arrays that have the `specs`.

    sources: for each value that is not to be computed, the position of its array.
    sinks: the values to store, each with the position of its array.
    """

    program: Loop
    extent: Extent
    specs: Sequence[Spec]
    sources: Mapping[int, int]
    sinks: Sequence[tuple[int, int]]

    def needed(self) -> list[int]:
        return self.program.needed([value for value, _ in self.sinks], self.sources)

    def reductions(self) -> dict[int, np.ufunc]:
        computed = [number for number in self.needed() if number not in self.sources]
        functions = {number: self.program.instruction(number).function for number in computed}
        return {n: each.ufunc for n, each in functions.items() if isinstance(each, Reduce)}


class Steps(NamedTuple):
    """An array with a part for each step along its first axis."""

    array: Array


class Launch:
    """One kernel, compiled on its first call. It takes a list's arrays at `positions`, or all."""

    def __init__(self, nest: Nest, positions: Sequence[int] = ()) -> None:
        self.variant, self._table = nest.variant, nest.arguments
        self.items = self._table[Field.ITEMS]
        self._used = itemgetter(*positions or range(self.variant.arrays))
        self._pack = struct.Struct(f"{self.variant.arrays}P").pack
        self._threads = llvm().threads if nest.threaded else _one

    @lazy
    def _code(self) -> tuple[Any, bytes, list[Any]]:
        """The function, its table of arguments, and the machines that must outlive it."""
        variant, table = self.variant, list(self._table)
        machines = [compiled(each) for each in (variant, variant.tile) if each]
        for tile in machines[1:]:
            table[Field.STRIDES + len(variant.sources) + len(variant.sinks)] = tile.address
        return machines[0].function, struct.pack(f"{len(table)}q", *table), machines

    def __call__(self, arrays: Sequence[Array]) -> None:
        function, table, _ = self._code
        if status := function(table, self._pack(*map(id, self._used(arrays))), self._threads()):
            self._fail(arrays, status)

    def bound(self, arrays: Sequence[Array]) -> NativeCall:
        return NativeCall(
            lambda _: [self._call(arrays)], self._threads, partial(self._fail, arrays)
        )

    def stepping(self, arrays: Sequence[Any], count: int) -> tuple[list[Any], Array]:
        """The native calls for `count` steps, and a table that must outlive them.

        A kernel reads nothing of an array but the address in it, so a cell stands for each.
        """
        used = [x.array if type(x) is Steps else x[None] for x in self._used(arrays)]
        moves = [x.strides[0] * (len(x) > 1) for x in used]
        cells = np.array([*map(address_of, used)]) + np.outer(np.arange(count), moves)
        objects = address_of(cells) - object.__basicsize__ + 8 * np.arange(cells.size)
        (function, table, _), threads = self._code, self._threads()
        return [(function, table, x.tobytes(), threads) for x in objects.reshape(count, -1)], cells

    def _call(self, arrays: Sequence[Array]) -> tuple[Any, ...]:
        return *self._code[:2], self._pack(*map(id, self._used(arrays))), self._threads()

    def _fail(self, arrays: Sequence[Array], status: int) -> None:
        if status == Failure.NO_MEMORY:
            out_of_memory()
        if status == Failure.NOT_FINITE:
            finite(np.array(np.nan))
        # NumPy's error names the index.
        program, used = self.variant.program, self._used(arrays)
        known = {each.value: x for each, x in zip(self.variant.sources, used, strict=False)}
        lookups = [number for number, each in program.numbered() if each.function is gather]
        with suppress(KeyError, ValueError):
            interpret(program, (), known, lookups)
        raise IndexError("an index is out of bounds for its axis")


def out_of_memory(*_: int) -> None:
    raise LimitError("there is no memory left for a kernel to work in")


def _one() -> int:
    return 1


def launch_of(job: Job, parts: Sequence[int] = ()) -> Launch:
    """`arrange` explains `parts`."""
    read = {value: job.sources[value] for value in job.needed() if value in job.sources}
    sources = {value: job.specs[at] for value, at in read.items()}
    sinks = [(value, job.specs[at]) for value, at in job.sinks]
    nest = arrange(job.program, job.extent, sources, sinks, parts)
    return Launch(nest, [*read.values(), *(at for _, at in job.sinks)])


def filling(program: Loop, specs: Sequence[Spec]) -> Launch:
    """For an element-wise program's inputs, and then outputs to which those broadcast."""
    count, shape = program.inputs, specs[-1].shape
    extent = Extent(shape, shape, (False,) * (count + len(program.instructions)))
    sinks = [(value, at) for at, value in enumerate(program.outputs, count)]
    return launch_of(Job(program, extent, specs, {at: at for at in range(count)}, sinks))


class InParts:
    """A loop that reduces to few results. Kernels reduce parts of it, and NumPy combines those.

    There is a kernel for each round of reductions, whose results join the list of arrays.
    """

    def __init__(self, job: Job, count: int) -> None:
        program, reductions = job.program, job.reductions()
        strides = {at: loop_strides(job.specs[at], job.extent.shape) for _, at in job.sinks}
        full = [sink for sink in job.sinks if any(strides[sink[1]][axis] for axis in program.axes)]
        reduced = [sink for sink in job.sinks if sink not in full]
        before = program.passes_before()
        last = max([before[n] for n in reductions] + [before[value] + 1 for value, _ in full])
        self._count = count
        self._rounds: list[tuple[Launch, list[tuple[np.ufunc, Spec]]]] = []
        for done in range(1, last + 1):
            now = [number for number in reductions if before[number] == done]
            results = [Spec(job.extent.reduced, program.instruction(n).dtype) for n in now]
            places = [(number, at) for at, number in enumerate(now, len(job.specs))]
            stored = full if done == last else []
            job = job._replace(specs=[*job.specs, *results], sinks=places + stored)
            launch = launch_of(job, [count, *(each.nbytes for each in results), *[0] * len(stored)])
            ufuncs = [reductions[number] for number in now]
            self._rounds.append((launch, list(zip(ufuncs, results, strict=True))))
            job = job._replace(sources={**job.sources, **dict(places)})
        self._rest = job._replace(sinks=reduced)
        self.variant = self._rounds[0][0].variant

    @checks.quiet
    def __call__(self, given: Sequence[Array]) -> None:
        arrays, (program, extent, _, sources, sinks) = list(given), self._rest
        for launch, results in self._rounds:
            parts = [np.empty((self._count, *spec.shape), spec.dtype) for _, spec in results]
            launch([*arrays, *parts])
            for (ufunc, _), each in zip(results, parts, strict=True):
                arrays.append(np.asarray(ufunc.reduce(each, 0, each.dtype)))
        known = {value: arrays[at] for value, at in sources.items()}
        values = interpret(program, extent.shape, known, [value for value, _ in sinks])
        copies = [np.full(extent.reduced, each) for each in values]
        for (_, at), copy in zip(sinks, copies, strict=True):
            np.copyto(arrays[at], copy.reshape(arrays[at].shape), "unsafe")


def direct(job: Job) -> Launch | InParts:
    """The step that stores straight into the sinks."""
    whole, size = launch_of(job), math.prod(job.extent.shape)
    terms = size // math.prod(job.extent.reduced)
    count = min(_MOST_PARTS, size // _LEAST_PART, terms // _LEAST_TERMS)
    is_cut = whole.items < _ENOUGH_ITEMS and count > 1 and job.reductions()
    return InParts(job, count) if is_cut else whole


def staged(job: Job, written: Sequence[int]) -> Step:
    """The same, but the `written` arrays get their values last, by way of temporary ones."""
    targets = [job.specs[at] for at in written]
    specs = [*job.specs, *(spec_in_order(each, each.order) for each in targets)]
    allocators = [layout.allocator(t.shape, t.dtype, t.order, recycled_bytes) for t in targets]
    temporary = {target: at for at, target in enumerate(written, len(job.specs))}
    sinks = [(value, temporary.get(at, at)) for value, at in job.sinks]
    steps: list[Step] = [direct(job._replace(specs=specs, sinks=sinks))]
    for target, at in temporary.items():
        extent = Extent(specs[at].shape, specs[at].shape, (False,))
        steps.append(launch_of(Job(Loop(1, ()), extent, specs, {0: at}, [(0, target)])))

    def run(given: Sequence[Array]) -> None:
        arrays = [*given, *(allocate() for allocate in allocators)]
        for step in steps:
            step(arrays)

    return run
