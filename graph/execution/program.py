"""Running a scheduled graph."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from opswitch.dispatch import call, hooks
from opswitch.dispatch.outputs import writable
from opswitch.dispatch.plan import UNWANTED
from opswitch.dispatch.request import as_outputs, blaming
from opswitch.dispatch.settings import overriding
from opswitch.graph.execution.arenas import Arenas
from opswitch.graph.execution.bounds import SCANNED, plan_scans
from opswitch.graph.execution.direct import ARGUMENTS, numpy_segments, runtime_of
from opswitch.graph.execution.memory import in_layout, plan_memory
from opswitch.graph.execution.merging import BoundStep, merged
from opswitch.graph.execution.schedule import Schedule
from opswitch.graph.ir import Node, Slot
from opswitch.graph.tracing.errors import at_line
from opswitch.registry.records import Attrs
from opswitch.runtime import sparse
from opswitch.runtime.errors import DispatchError, InvalidValue, OpswitchError, Unsupported
from opswitch.runtime.locks import lazy
from opswitch.runtime.native import NativeCalls
from opswitch.storage import Array, Device, Spec, Tensor
from opswitch.storage.casts import map_buffers
from opswitch.storage.layout import address_of
from opswitch.storage.magnitude import magnitude
from opswitch.storage.tensors import mark_written, may_overlap, spec_of

# What the objects of one bound step are taken to weigh.
_STEP_BYTES = 4096
_NOTHING_TO_DO = NativeCalls(())
_AS_THEY_ARE = nullcontext()

# Called before each step, with its position, its inputs and its `Runtime` attributes.
Visitor = Callable[[int, list[Tensor], Mapping[str, Any]], None]


class Program:
    """One graph for one signature and one set of settings. Threads each run it in a `_Frame`.

    If it `lends_constants`, an output may be a view of one.
    """

    def __init__(
        self, schedule: Schedule, arenas: Arenas | None = None, lends_constants: bool = False
    ) -> None:
        self.schedule, self._arenas = schedule, arenas or Arenas()
        self.memory = plan_memory(schedule)
        self.scans = plan_scans(schedule)
        graph = schedule.graph
        self.wanted = {*graph.outputs, *graph.readers()}
        written, owners = graph.written(), schedule.owners
        self._written_inputs = [at for at, slot in graph.inputs.items() if slot in written]
        kept = {*(() if lends_constants else graph.constants), *self.memory.blocks}
        self._copied = [at for at, x in enumerate(graph.outputs) if owners.get(x, x) in kept]

    @lazy
    def numpy_segments(self) -> dict[int, tuple[int, Callable[[Any], None]]]:
        """By its first position: where each segment of NumPy steps stops, and what runs it."""
        return {at.start: (at.stop, run) for at, run in numpy_segments(self.schedule, self.memory)}

    @property
    def nbytes(self) -> int:
        """What it holds besides its arena and its constants."""
        steps = self.schedule.steps
        kernels = {step.plan: step.plan.prepared.nbytes for step in steps if step.plan.prepared}
        return sum(kernels.values()) + len(steps) * _STEP_BYTES

    def run(
        self,
        given: Sequence[Any],
        arguments: Sequence[Any],
        visit: Visitor | None = None,
        into: Sequence[Array] = (),
    ) -> list[Tensor]:
        """`arguments` are the caller's, `given`, with the arrays among them validated.

        `into` offers an array for each output. The caller checks whether the result is that array.
        """
        for position in self._written_inputs:
            _require_in_place(given[position], arguments[position], position)
            hooks.announce_writes([arguments[position]], "a compiled function")
            mark_written(given[position])
        if self.schedule.graph.numbers:
            arguments = self.schedule.graph.with_numbers(arguments)
        # After an error or an interrupt the arena is dropped, with whatever it still holds.
        arena = self._arenas.take(self.memory.arena_bytes)
        if (frame := arena.frames.get(self)) is None:
            frame = arena.frames[self] = _Frame(self, arena.memory)
        for slot, array in zip(self.schedule.graph.outputs, into, strict=False):
            frame.values.setdefault(slot, array)
        results = frame.run(self, arguments, visit)
        for at in self._copied:
            results[at] = map_buffers(results[at], np.copy)
        self._arenas.give_back(arena)
        for position in self._written_inputs:
            if given[position] is not arguments[position] and sparse.issparse(given[position]):
                _refill(given[position], arguments[position])
        return results


def _require_in_place(given: Any, validated: Tensor, position: int) -> None:
    if given is validated and type(given) is np.ndarray and given.flags.carray:
        return
    if given is not validated and sparse.issparse(given):
        return  # It is refilled from its CSR form after the run.
    name = f"argument {position}, which the function changes in place,"
    view = writable(given, name)
    if view is not validated and not (type(view) is np.ndarray and may_overlap(view, validated)):
        raise InvalidValue(
            f"{name} would have to be copied first; pass an ndarray in the machine's byte order, "
            "or a RowSparse with sorted, distinct indices"
        )


def _refill(matrix: Any, csr: Tensor) -> None:
    """Give a SciPy array of any format the values of `csr`."""
    if matrix.format in ("csc", "coo") and matrix.nnz == csr.nnz > 0:
        # The values stay in their buffer if they can, as a transpose or the caller may share it.
        values = csr[matrix.tocoo(copy=False).coords]
        if np.count_nonzero(values) == np.count_nonzero(csr.data):
            matrix.data[: matrix.nnz] = values
            return
    options = {"blocksize": matrix.blocksize} if matrix.format == "bsr" else {}
    vars(matrix).update(vars(type(matrix)(csr, **options)))


class _Frame:
    """The steps as bound to one arena. It holds no reference to its program, nor a cycle."""

    def __init__(self, program: Program, arena: Array) -> None:
        schedule, memory = program.schedule, program.memory
        for plan in dict.fromkeys(step.plan for step in schedule.steps):
            with blaming(plan.request.op):
                plan.admit()
        self.arena, self._base, self._start = arena, arena[:0].base, address_of(arena)
        self._arrays: dict[tuple[int, int], Array] = {}
        self.planned = {
            slot: self._array(schedule.specs[slot], block.offset)
            for slot, block in memory.blocks.items()
        }
        self.fixed: dict[Slot | None, Tensor] = {None: None}
        self.fixed.update((*schedule.graph.constants.items(), *self.planned.items()))
        self.values: dict[Any, Tensor] = {}
        self.single = [
            BoundStep(self._bind(program, at), at + 1) for at in range(len(schedule.steps))
        ]
        self.values.update(self.fixed)
        self.merged = merged(schedule, self.single, program.scans)

    def _array(self, spec: Spec, offset: int) -> Array:
        """A kernel tells that it works in place by being given the very same array."""
        if (array := self._arrays.get(key := (id(spec), offset))) is None:
            array = np.ndarray(spec.shape, spec.dtype, self.arena, offset, spec.strides)
            self._arrays[key] = array
        return array

    def _bind(self, program: Program, position: int) -> Callable[[], object] | None:
        step = program.schedule.steps[position]
        node, prepared = step.node, step.plan.prepared
        if position not in program.memory.bound:
            return None
        if prepared is None:
            source = self.fixed[node.inputs[0]]
            views: Sequence[Array]
            if source.base is self._base:
                start = address_of(source) - self._start
                views = [
                    self._array(x, start + by)
                    for x, by in zip(step.outputs, step.offsets, strict=True)
                ]
            else:
                views = as_outputs(
                    node.op, node.op.body(source, **node.attrs), len(node.outputs), "the body"
                )
            self.fixed.update(zip(node.outputs, views, strict=True))
            return _NOTHING_TO_DO
        if prepared.skips_null and not program.wanted.issuperset(node.outputs):
            return None
        out = step.plan.package([self.planned[slot] for slot in node.outputs])
        if not all(slot in self.fixed for slot in node.inputs):
            run, lookup = prepared.run, self.values.__getitem__
            return lambda: run(*map(lookup, node.inputs), out)
        arrays = *(self.fixed[slot] for slot in node.inputs), out
        return prepared.bind(*arrays) if prepared.bind else partial(prepared.run, *arrays)

    def run(
        self, program: Program, arguments: Sequence[Any], visit: Visitor | None
    ) -> list[Tensor]:
        """A step is a bound call while the planned bounds hold, and otherwise runs by its plan."""
        schedule, values = program.schedule, self.values
        values[ARGUMENTS] = arguments
        for position, slot in schedule.graph.inputs.items():
            if slot in self.planned:
                self.planned[slot][...] = arguments[position]
            else:
                values[slot] = arguments[position]
        # Only plans report to observers, so a watched call runs every step through its plan.
        trusted, steps = hooks.watch.get() is None, self.single if visit else self.merged
        direct = program.numpy_segments if trusted and not visit else {}
        position = stop = 0
        try:
            while (position := stop) < len(steps):
                if position in direct:
                    stop, run = direct[position]
                    run(values)
                    continue
                bound, stop = steps[position]
                if visit:
                    visit(position, *self._operands(schedule.steps[position].node))
                for slot in program.scans[position]:
                    trusted = trusted and magnitude(values[slot]) < SCANNED
                if bound and trusted:
                    try:
                        bound()
                        continue
                    except Unsupported:
                        pass
                stop = position + 1
                trusted &= self._run_by_plan(program, position, trusted)
        except OpswitchError as error:
            names = (step.plan.request.op.name for step in schedule.steps[position:stop])
            error.blame(" or ".join(dict.fromkeys(names)))
            raise
        results = [values[slot] for slot in schedule.graph.outputs]
        while len(values) > len(self.fixed):
            values.popitem()
        return results

    def _operands(self, node: Node) -> tuple[list[Tensor], Attrs]:
        runtime = node.runtime and runtime_of(node, self.values)
        return [self.values[slot] for slot in node.inputs], runtime

    def _run_by_plan(self, program: Program, position: int, trusted: bool) -> bool:
        """Run one step, and return whether the planned kernel is what ran."""
        step = program.schedule.steps[position]
        node, plan, decision = step.node, step.plan, step.plan.decision
        inputs, runtime = self._operands(node)
        with (
            overriding(node.settings) if node.settings else _AS_THEY_ARE,
            np.errstate(**node.errstate) if node.errstate else _AS_THEY_ARE,
        ):
            if node.has_effects:
                # A call that writes takes the general path, with its checks and announcements.
                op, keywords = plan.request.op, {**plan.request.attrs, **runtime}
                result = call.call(op, inputs, keywords, *node.out_and_req(self.values))
                results = result if node.op.returns_tuple else [result] * len(node.outputs)
            else:
                targets = [
                    self._target(program, slot) if slot in program.wanted else UNWANTED
                    for slot in node.outputs
                ]
                results, decision = call.run(plan, inputs, targets, runtime, trusted)
        for slot, result in zip(node.outputs, results, strict=True):
            is_wanted = slot in program.wanted or node.op.guesses_shapes
            if (
                is_wanted
                and result is not self.planned.get(slot)
                and slot not in program.memory.views
            ):
                self._keep(program, node, slot, result)
        for slot in program.memory.dropped.get(position, ()):
            self.values.pop(slot, None)
        return decision is plan.decision

    def _target(self, program: Program, slot: Slot) -> Array | None:
        target: Array | None = self.planned.get(
            slot, self.values[program.memory.recycled.get(slot)]
        )
        return target

    def _keep(self, program: Program, node: Node, slot: Slot, result: Tensor) -> None:
        spec = program.schedule.specs[slot]
        if spec.device is Device.CPU and (result.shape != spec.shape or result.dtype != spec.dtype):
            raise DispatchError(
                f"{node.name} gave {spec_of(result)} where the graph expects {spec}; in a graph, a "
                "result's shape must follow from the inputs' shapes, so make this call outside"
                f"{at_line(node.source)}"
            )
        if slot in self.planned:
            self.planned[slot][...] = result
            return
        if type(result) is np.ndarray and slot in program.memory.held:
            result = in_layout(spec, result)
        if not node.op.returns_view and may_overlap(result, self.arena):
            result = map_buffers(result, lambda array: array.copy("K"))
        self.values[slot] = result
