"""A loop as steps on arrays. Most loops are one call of one kernel."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from opswitch.kernels.llvm.library import compiling, llvm
from opswitch.kernels.llvm.nest import Nest, arrange, loop_strides, memory_order
from opswitch.kernels.llvm.variant import Field
from opswitch.operators import checks
from opswitch.operators.loop import Extent, Loop, Reduce, interpret
from opswitch.runtime.errors import Unsupported
from opswitch.runtime.locks import lazy
from opswitch.runtime.pool import recycled_bytes
from opswitch.storage import Array, Spec, layout
from opswitch.storage.spec import spec_in_order

# The values to store, each with the position of its array.
Sinks = Sequence[tuple[int, int]]

# Reductions with fewer work items than this are cut into parts, for threads to share. The count
# follows from the sizes alone, so the result does not depend on the number of threads.
_ENOUGH_ITEMS = 8
# As many as NumPy's pairwise sum adds one after another.
_MOST_PARTS = 16
_LEAST_PART, _LEAST_TERMS = 1 << 15, 128


class Launch:
    """One kernel. It is called with arrays that have the `specs`, and uses some of them.

    `sources` has the position of the array that holds each value that is not to be computed.
    """

    def __init__(
        self,
        program: Loop,
        extent: Extent,
        specs: Sequence[Spec],
        sources: Mapping[int, int],
        sinks: Sinks,
        parts: Sequence[int] = (),
    ) -> None:
        needed = program.needed([value for value, _ in sinks], sources)
        read = {value: sources[value] for value in needed if value in sources}
        self.nest: Nest = arrange(
            program,
            extent,
            {value: specs[at] for value, at in read.items()},
            [(value, specs[at]) for value, at in sinks],
            parts,
        )
        positions = [*read.values(), *(at for _, at in sinks)]
        self._used, self._pack = itemgetter(*positions), struct.Struct(f"{len(positions)}P").pack
        self._arguments = np.array(self.nest.arguments, np.int64).tobytes()
        self._parallel = llvm().parallel
        self._threads: Callable[[], int] = llvm().threads if self.nest.threaded else lambda: 1

    @lazy
    def _machine(self) -> Any:
        try:
            with compiling:
                from opswitch.kernels.llvm.codegen import jit
            return jit.compiled(self.nest.variant)
        except (ImportError, OSError) as error:
            raise Unsupported(f"llvmlite does not work here: {error}") from None

    def __call__(self, arrays: Sequence[Array]) -> None:
        objects = self._pack(*map(id, self._used(arrays)))
        if self._machine.function(self._arguments, objects, self._parallel, self._threads()):
            raise IndexError("an index is out of bounds for its axis")


class InParts:
    """A loop that reduces to few results. Kernels reduce parts of it, and NumPy combines those."""

    def __init__(
        self, program: Loop, extent: Extent, specs: Sequence[Spec], sinks: Sinks, count: int
    ) -> None:
        self._program, self._extent = program, extent
        self._sources = {at: at for at in range(program.inputs)}
        self._reduced = [
            (value, at) for value, at in sinks if not _spans(program, extent, specs[at])
        ]
        full = [sink for sink in sinks if sink not in self._reduced]
        reductions, passes = _reductions(program, sinks), program.passes_before()
        last, specs = max(passes[number] for number in reductions), list(specs)
        # Reduced results must not read an input that has been written by then.
        is_fused = all(passes[value] < last for value, _ in full)
        self._rounds: list[tuple[Launch, list[tuple[Any, Spec]]]] = []
        for done in range(1, last + 1):
            now = {n: program.instruction(n) for n in reductions if passes[n] == done}
            partial = [Spec(extent.reduced, each.dtype) for each in now.values()]
            places = list(zip(now, range(len(specs), len(specs) + len(now)), strict=True))
            stored = full if is_fused and done == last else []
            parts = [count, *(each.nbytes for each in partial), *[0] * len(stored)]
            specs += partial
            launch = Launch(program, extent, specs, self._sources, places + stored, parts)
            functions = [each.function for each in now.values()]
            self._rounds.append((launch, list(zip(functions, partial, strict=True))))
            self._sources.update(places)
        self._count, self._last = count, None
        if not is_fused:
            parts = [count, *[0] * len(full)]
            self._last = Launch(program, extent, specs, self._sources, full, parts)
        self.nest = self._rounds[0][0].nest

    @checks.quiet
    def __call__(self, given: Sequence[Array]) -> None:
        arrays = list(given)
        for launch, results in self._rounds:
            parts = [np.empty((self._count, *spec.shape), spec.dtype) for _, spec in results]
            launch([*arrays, *parts])
            for (function, _), each in zip(results, parts, strict=True):
                arrays.append(np.asarray(function.ufunc.reduce(each, 0, each.dtype)))
        known = {value: arrays[at] for value, at in self._sources.items()}
        wanted = [value for value, _ in self._reduced]
        reduced = interpret(self._program, self._extent.shape, known, wanted)
        reduced = [np.full(self._extent.reduced, each) for each in reduced]
        if self._last:
            self._last(arrays)
        for (_, at), result in zip(self._reduced, reduced, strict=True):
            np.copyto(arrays[at], result.reshape(arrays[at].shape), "unsafe")


def _spans(program: Loop, extent: Extent, spec: Spec) -> bool:
    strides = loop_strides(spec, extent.shape)
    return any(strides[axis] for axis in program.axes)


def _reductions(program: Loop, sinks: Sinks) -> list[int]:
    needed = program.needed([value for value, _ in sinks])
    computed = [number for number in needed if number >= program.inputs]
    return [n for n in computed if isinstance(program.instruction(n).function, Reduce)]


def direct(program: Loop, extent: Extent, specs: Sequence[Spec], sinks: Sinks) -> Launch | InParts:
    """The steps that store straight into the sinks. The first `specs` are the inputs'."""
    whole = Launch(program, extent, specs, {at: at for at in range(program.inputs)}, sinks)
    size = math.prod(extent.shape)
    count = min(_MOST_PARTS, size // _LEAST_PART, size // math.prod(extent.reduced) // _LEAST_TERMS)
    if whole.nest.arguments[Field.ITEMS] >= _ENOUGH_ITEMS or count < 2:
        return whole
    return InParts(program, extent, specs, sinks, count) if _reductions(program, sinks) else whole


def staged(
    program: Loop, extent: Extent, specs: Sequence[Spec], sinks: Sinks
) -> Callable[[Sequence[Array]], None]:
    """The same by way of temporary arrays, so that all is read before anything is written."""
    count, steps = len(specs), []
    targets = [specs[at] for _, at in sinks]
    orders = [memory_order([loop_strides(each, each.shape)], each.ndim) for each in targets]
    temporary = list(map(spec_in_order, targets, orders))
    allocators = [
        layout.allocator(spec.shape, spec.dtype, order, recycled_bytes)
        for spec, order in zip(temporary, orders, strict=True)
    ]
    every = [*specs, *temporary]
    places = [(value, count + at) for at, (value, _) in enumerate(sinks)]
    steps.append(direct(program, extent, every, places))
    for at, (_, target) in enumerate(sinks):
        shape = specs[target].shape
        copy = Loop(1, ()), Extent(shape, shape, (False,))
        steps.append(Launch(*copy, every, {0: count + at}, [(0, target)]))

    def run(arrays: Sequence[Array]) -> None:
        arrays = [*arrays, *(allocate() for allocate in allocators)]
        for step in steps:
            step(arrays)

    return run
