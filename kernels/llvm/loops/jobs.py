"""The launches that compute a loop. Most loops need one."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opswitch.kernels.llvm.jit.launch import Launch
from opswitch.kernels.llvm.loops.nest import arrange, loop_strides
from opswitch.operators.define import checks
from opswitch.operators.fused.loop import Extent, Loop, Reduce, interpret
from opswitch.runtime.pool import recycled_bytes
from opswitch.storage import Array, Spec, layout
from opswitch.storage.spec import spec_in_order

Runner = Callable[[Sequence[Array]], None]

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
    """What stores straight into the sinks."""
    whole, size = launch_of(job), math.prod(job.extent.shape)
    terms = size // math.prod(job.extent.reduced)
    count = min(_MOST_PARTS, size // _LEAST_PART, terms // _LEAST_TERMS)
    is_cut = whole.items < _ENOUGH_ITEMS and count > 1 and job.reductions()
    return InParts(job, count) if is_cut else whole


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
