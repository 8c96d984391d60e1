"""The launches that compute a loop. Most loops need one."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opswitch.kernels.llvm.jit.launch import Launch
from opswitch.kernels.llvm.loops.nest import arrange, loop_strides
from opswitch.operators.define import checks
from opswitch.operators.fused.loop import Extent, Loop, Reduce, interpret
from opswitch.operators.fused.loop_functions import REDUCING, neutral
from opswitch.runtime.locks import lazy
from opswitch.runtime.pool import recycled_bytes
from opswitch.storage import Array, Spec, layout
from opswitch.storage.lengths import example
from opswitch.storage.spec import spec_in_order

Runner = Callable[[Sequence[Array]], None]

# Reductions with fewer work items than this are cut into parts, for threads to share. The count
# follows from the sizes alone, so the result does not depend on the number of threads.
_ENOUGH_ITEMS = 8
# As many as NumPy's pairwise sum adds one after another.
_MOST_PARTS = 16
_LEAST_PART, _LEAST_TERMS = 1 << 15, 128
# A thread repays a table of its own if it has this many terms for each place in that.
_TERMS_PER_PLACE = 3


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


class Scattering:
    """A loop that ends in a scatter. Each thread but one has a table of its own, if that is small.

    So the rounding of a sum depends on the count of threads, and on nothing else.
    """

    def __init__(self, job: Job) -> None:
        scatter, ((self._at, number),) = job.program.scatter, job.program.writes
        assert scatter is not None
        self._scatter, self._table, self._job = scatter, job.specs[self._at], job
        self._share = math.prod(job.extent.shape) // self._table.size
        sinks = [(value, len(job.specs) if value == number else at) for value, at in job.sinks]
        self._whole = launch_of(job._replace(specs=[*job.specs, self._table], sinks=sinks))
        self.variant, self._in_tasks = self._whole.variant, cache(self._whole.in_tasks)
        can_join = scatter.ufunc in REDUCING and self._table.is_contiguous(self._table.order)
        self._most = min(self._whole.items, self._share // _TERMS_PER_PLACE) if can_join else 1

    @lazy
    def _trial(self) -> Launch:
        """It scatters into one element, and so only shows whether the indices are in range."""
        job, spec = self._job, self._table
        specs = [*job.specs]
        specs[self._at] = Spec(spec.shape, spec.dtype, strides=[0] * spec.ndim)
        sinks = [each for each in job.sinks if each[1] == self._at]
        return launch_of(job._replace(specs=specs, sinks=sinks)).in_tasks(1)

    def __call__(self, arrays: Sequence[Array]) -> None:
        table, is_seen = arrays[self._at], not self._scatter.is_scratch
        if is_seen and not self._share:
            one = as_strided(np.zeros(1, table.dtype), table.shape, [0] * table.ndim)
            self._trial([one if at == self._at else each for at, each in enumerate(arrays)])
        before = table.copy("K") if is_seen and self._share else None
        try:
            self._run(arrays, table)
        except IndexError:
            if before is not None:
                table[...] = before
            raise

    def _run(self, arrays: Sequence[Array], table: Array) -> None:
        if (count := min(self._whole.threads(), self._most)) < 2:
            return self._in_tasks(1)([*arrays, table])
        ufunc: Any = self._scatter.ufunc
        shape, strides = (count - 1, *table.shape), (table.nbytes, *table.strides)
        others = np.ndarray(shape, table.dtype, recycled_bytes(shape[0] * table.nbytes), 0, strides)
        others.fill(neutral(ufunc, table.dtype))
        self._in_tasks(count)([*arrays, others])
        with np.errstate(all="ignore"):
            for each in others:
                ufunc(table, each, out=table)
        return None


def direct(job: Job) -> Launch | InParts | Scattering:
    """What stores straight into the sinks."""
    if job.program.scatter:
        return Scattering(job)
    whole, size = launch_of(job), example(math.prod(job.extent.shape))
    terms = size // example(math.prod(job.extent.reduced))
    count = min(_MOST_PARTS, size // _LEAST_PART, terms // _LEAST_TERMS)
    is_cut = example(whole.items) < _ENOUGH_ITEMS and count > 1 and job.reductions()
    return InParts(job, count) if is_cut and not job.program.is_sequential else whole


def staged(job: Job, written: Sequence[int]) -> Runner:
    """The same, but the `written` arrays get their values last, by way of temporary ones."""
    targets = [job.specs[at] for at in written]
    specs = [*job.specs, *(spec_in_order(each, each.order) for each in targets)]
    allocators = [layout.allocator(t.shape, t.dtype, t.order, recycled_bytes) for t in targets]
    temporary = {target: at for at, target in enumerate(written, len(job.specs))}
    sinks = [(value, temporary.get(at, at)) for value, at in job.sinks]
    runners: list[Runner] = [direct(job._replace(specs=specs, sinks=sinks))]
    for target, at in temporary.items():
        extent = Extent(specs[at].shape, specs[at].shape, (False,))
        runners.append(launch_of(Job(Loop(1, ()), extent, specs, {0: at}, [(0, target)])))

    def run(given: Sequence[Array]) -> None:
        arrays = [*given, *(allocate() for allocate in allocators)]
        for runner in runners:
            runner(arrays)

    return run
