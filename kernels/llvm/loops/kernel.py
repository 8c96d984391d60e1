"""`prepare`: from a `Loop` and its inputs' Specs to a kernel that any operator can attach."""

import math
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np

from opswitch.kernels.llvm.jit.launch import Launch
from opswitch.kernels.llvm.jit.library import llvm
from opswitch.kernels.llvm.jit.registration import Listing, llvm_kernel
from opswitch.kernels.llvm.loops import jobs
from opswitch.kernels.llvm.loops.nest import loop_strides, memory_order
from opswitch.operators.define.checks import DType
from opswitch.operators.fused.loop import (
    WORTH_COMPILING,
    Loop,
    can_generate,
    extent_of,
    loop,
    output_specs,
)
from opswitch.operators.fused.loop_functions import Accumulate, Position, Reduce, cast
from opswitch.registry.records import Prepared
from opswitch.runtime.caches import Bounded
from opswitch.runtime.errors import DispatchError, InvalidValue, Unsupported
from opswitch.runtime.locks import lazy
from opswitch.runtime.native import Launched
from opswitch.storage import Array, Order, Spec
from opswitch.storage.layout import address_of
from opswitch.storage.lengths import example, symbolic_shapes
from opswitch.storage.spec import spec_in_order
from opswitch.storage.tensors import spec_of

_MOST_LAYOUTS, _MOST_CLASHES = 16, 4096
_MUCH_SMALLER = 4
# Values that find no register lie on the stack, and a thread's stack may be small.
_MOST_AT_ONCE = 256
# How hard NumPy may try to prove that two views have no element in common.
_OVERLAP_EFFORT: Any = 1000

# `flags.writeable` would warn for a result of `np.broadcast_arrays`.
_describe = attrgetter("shape", "strides", "dtype", "flags.num")
_layout = attrgetter("shape", "strides", "dtype")
_only_arrays = frozenset([np.ndarray]).issuperset


def prepare(program: Loop, specs: Sequence[Spec], constants: Sequence[Array] = ()) -> Prepared:
    """Its `run(*inputs, out)` takes the outputs as a tuple or, if there is one, as an array.

    They may be views with any strides. `constants` are the program's last inputs, which `run` does
    not take. It compiles on its first run. What cannot be generated raises `Unsupported` now.
    """
    specs = [*specs, *map(spec_of, constants)]
    if reason := why_not(*specs, program=program):
        raise Unsupported(reason)
    kernel = _Kernel(program, specs, tuple(constants))
    return Prepared(
        kernel.run,
        implementation=llvm().code_path,
        orders=kernel.orders,
        slower=too_small(*specs, program=program),
        overwrites=kernel.overwritable(),
        launches=None if program.writes or kernel.is_in_parts else kernel.launches,
        code=kernel,
    )


def why_not(*specs: Spec, program: Loop) -> str | None:
    is_empty = not (program.outputs or program.writes) or any(0 in spec.shape for spec in specs)
    reason = _cannot_generate(program, *[spec.dtype for spec in specs])
    has_positions = any(type(each.function) is Position for each in program.instructions)
    if has_positions and extent_of(program, specs).shape[program.axes[0]] >= 1 << 31:
        return "counts positions in 32 bits"
    return reason or ("there is nothing to compute" if is_empty else None)


@lru_cache(maxsize=1024)
def _cannot_generate(program: Loop, *inputs: DType) -> str | None:
    dtypes = [*inputs, *(each.dtype for each in program.instructions)]
    for dtype in dtypes:
        if not can_generate(cast, [dtype], dtype):
            return f"takes float32, float64, integers and bools, not {dtype}"
    for each in program.instructions:
        operands = [dtypes[at] for at in each.operands]
        if not can_generate(each.function, operands, each.dtype):
            return f"cannot generate {each} of {', '.join(map(str, operands))}"
    if _values_at_once(program) > _MOST_AT_ONCE:
        return f"takes loops that hold up to {_MOST_AT_ONCE} values at once"
    return None


def _values_at_once(program: Loop) -> int:
    """The arrays and reductions, and the most other values that wait for their last use."""
    reductions = sum(isinstance(x.function, Reduce | Accumulate) for x in program.instructions)
    stored = [*program.outputs, *(value for _, value in program.writes)]
    waiting, most = set[int](), 0
    for number, each in reversed([*program.numbered()]):
        waiting.discard(number)
        waiting.update(at for at in each.operands if at >= program.inputs)
        most = max(most, len(waiting))
    return program.inputs + len(stored) + reductions + most


def too_small(*specs: Spec, program: Loop) -> str | None:
    size = example(math.prod(extent_of(program, specs).shape))
    if size * max(len(program.instructions), 1) < WORTH_COMPILING:
        return "the loop is too small to repay compiling it"
    return None


class _Kernel:
    """Generated code trusts its strides, so each call looks up the launch for those it is given.

    Its arrays are the inputs, the constants and then the outputs.
    """

    def __init__(self, program: Loop, specs: Sequence[Spec], constants: tuple[Array, ...]) -> None:
        self.program, self.extent, self._constants = program, extent_of(program, specs), constants
        self.orders = [self._output_order(specs)] * len(program.outputs)
        outputs = map(spec_in_order, output_specs(*specs, program=program), self.orders)
        self.specs = [*specs, *outputs]
        self._given = len(specs) - len(constants)
        self._targets = [target for target, _ in program.writes]
        read = [at for at in self._job(self.specs).needed() if at < program.inputs]
        self._may_clash = [(target, at) for target in self._targets for at in read if at != target]
        # NumPy writes nothing if an index is out of range.
        self._is_always_staged = bool(program.writes and program.tables() and not program.scatter)
        self._clashes: Bounded[tuple[Any, ...], bool] = Bounded(_MOST_CLASHES)
        self._by_layout: Bounded[tuple[Any, ...], jobs.Runner] = Bounded(_MOST_LAYOUTS)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.program, self.specs[: self.program.inputs], self._constants)

    def _output_order(self, specs: Sequence[Spec]) -> Order:
        program, shape, tables = self.program, self.extent.shape, self.program.tables()
        strides = [loop_strides(spec, shape, tables.get(at, 0)) for at, spec in enumerate(specs)]
        kept = [axis for axis in range(len(shape)) if program.keepdims or axis not in program.axes]
        return tuple(kept.index(axis) for axis in memory_order(strides, len(shape)) if axis in kept)

    def overwritable(self) -> int | None:
        """An element is read for the last time before its place in the output is written."""
        program = self.program
        if len(program.outputs) != 1 or program.writes or program.tables() or not program.keepdims:
            return None
        *inputs, output = [(spec.shape, spec.dtype, spec.strides) for spec in self.specs]
        given = inputs[: len(inputs) - len(self._constants)]
        return given.index(output) if output in given else None

    def run(self, *given: Any) -> None:
        arrays = self._arrays(*given)
        clashing = [pair for pair in self._may_clash if self._clash(*pair, arrays)]
        # Copying a broadcast row or column is cheaper than staging the whole target.
        if clashing and all(
            self.program.scatter or arrays[at].size * _MUCH_SMALLER <= arrays[x].size
            for x, at in clashing
        ):
            while clashing:
                at = clashing.pop()[1]
                arrays[at] = arrays[at].copy()
        self._runner_for(arrays, bool(clashing))(arrays)

    @lazy
    def _planned(self) -> Launch | jobs.InParts | jobs.Scattering:
        return jobs.direct(self._job(self.specs))

    @property
    def is_in_parts(self) -> bool:
        """With free lengths, this also arranges the loop while their guards can be noted."""
        may_be = bool(self.program.axes or symbolic_shapes())
        return may_be and isinstance(self._planned, jobs.InParts)

    def launches(self, *given: Any) -> list[Launched]:
        """For arrays that lie as its specs say, and of which no output overlaps another."""
        assert isinstance(self._planned, Launch)
        out = given[-1] if type(given[-1]) is tuple else given[-1:]
        return [self._planned.on([*given[: self._given], *self._constants, *out])]

    def _arrays(self, *given: Any) -> list[Array]:
        out = given[-1]
        arrays = [*given[: self._given], *self._constants, *(out if type(out) is tuple else (out,))]
        return arrays if _only_arrays(map(type, arrays)) else [*map(np.asarray, arrays)]

    def _runner_for(self, arrays: Sequence[Array], clashes: bool) -> jobs.Runner:
        is_staged = clashes or self._is_always_staged
        key = is_staged, *map(_describe, arrays)
        return self._by_layout.find(key) or self._new_runner(key, arrays, is_staged)

    def _clash(self, target: int, at: int, arrays: Sequence[Array]) -> bool:
        """Whether writing an element of one array could change another element of the other."""
        written, other = arrays[target], arrays[at]
        if not np.may_share_memory(written, other):
            return False
        if self.program.scatter:
            return True
        # The iterations of a Python loop mostly ask the same question.
        key = target, at, written.strides, other.strides, address_of(other) - address_of(written)
        if (found := self._clashes.find(key)) is None:
            is_same = key[-1] == 0 and _layout(written) == _layout(other)
            found = self._clashes[key] = not is_same and _share_elements(written, other)
        return found

    def _new_runner(
        self, key: tuple[Any, ...], arrays: Sequence[Array], is_staged: bool
    ) -> jobs.Runner:
        if [(a.shape, a.dtype) for a in arrays] != [(s.shape, s.dtype) for s in self.specs]:
            raise DispatchError(f"the kernel was prepared for {', '.join(map(str, self.specs))}")
        job = self._job(list(map(spec_of, arrays)))
        if not all(arrays[at].flags.writeable for _, at in job.sinks):
            raise InvalidValue("an array that the loop writes is read-only")
        runner = jobs.staged(job, self._targets) if is_staged else jobs.direct(job)
        self._by_layout[key] = runner
        return runner

    def _job(self, specs: Sequence[Spec]) -> jobs.Job:
        program, specs = self.program, list(specs)
        sinks = [(value, at) for at, value in enumerate(program.outputs, program.inputs)]
        # A kernel sees an output with the axes that it loses without `keepdims`.
        for _, at in () if program.keepdims else sinks:
            strides = list(specs[at].strides)
            for axis in sorted(program.axes):
                strides.insert(axis, 0)
            specs[at] = Spec(self.extent.reduced, specs[at].dtype, strides=strides)
        sinks += [(value, target) for target, value in program.writes]
        sources = {at: at for at in range(program.inputs)}
        return jobs.Job(program, self.extent, specs, sources, sinks)

    def ir(self) -> str:
        return self._listing().ir()

    def assembly(self) -> str:
        return self._listing().assembly()

    def _listing(self) -> Listing:
        """Of a loop that takes several kernels, this is the first."""
        return Listing(self._planned.variant)


def _share_elements(target: Array, other: Array) -> bool:
    try:
        return np.shares_memory(target, other, max_work=_OVERLAP_EFFORT)
    except np.exceptions.TooHardError:
        return True


@llvm_kernel(loop, unless=why_not, slower=too_small)
def _loop(*specs: Spec, program: Loop) -> Prepared:
    return prepare(program, specs)
