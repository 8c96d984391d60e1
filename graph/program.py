"""Running a scheduled graph."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from opswitch.dispatch import call, hooks
from opswitch.dispatch.outputs import writable
from opswitch.dispatch.plan import NOTHING, UNWANTED, Plan
from opswitch.dispatch.request import blaming
from opswitch.dispatch.settings import overriding
from opswitch.graph.bounds import SCANNED, plan_scans
from opswitch.graph.ir import Argument, Node, Slot
from opswitch.graph.memory import plan_memory
from opswitch.graph.schedule import Schedule, zeros_like_spec
from opswitch.graph.stretches import find_stretches
from opswitch.storage.casts import map_buffers
from opswitch.storage.errors import DispatchError, InvalidValue, OpswitchError, Unsupported
from opswitch.storage.kinds import Device
from opswitch.storage.layout import Array, large_block
from opswitch.storage.magnitude import magnitude
from opswitch.storage.memory import require_memory
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor, may_overlap

# Frames kept for later calls. More threads than this make their own and drop them.
_IDLE_FRAMES = 8

Step = Callable[[], object]
Visitor = Callable[[int, list[Tensor], Mapping[str, Any], Step], None]


class Program:
    """One graph for one signature and one set of settings. Threads each run it in a `_Frame`."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.memory = plan_memory(schedule)
        self.scans = plan_scans(schedule)
        graph = schedule.graph
        self.wanted = {*graph.outputs, *graph.readers()}
        written, owners = graph.written(), graph.owners()
        self._written_inputs = [at for at, slot in graph.inputs.items() if slot in written]
        self._copied = {s for s in graph.outputs if owners.get(s, s) in graph.constants}
        self._idle: list[_Frame] = []

    @property
    def held_bytes(self) -> int:
        return self.memory.arena_bytes * max(len(self._idle), 1)

    def run(self, given: Sequence[Any], arguments: Sequence[Any]) -> list[Tensor]:
        """`arguments` are the caller's, `given`, with the arrays among them validated."""
        for position in self._written_inputs:
            _require_in_place(given[position], arguments[position], position)
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = _Frame(self)
        # After an error or an interrupt the frame is dropped, with whatever it still holds.
        results = frame.run(self, arguments)
        if len(self._idle) < _IDLE_FRAMES:
            self._idle.append(frame)
        if not self._copied:
            return results
        return [
            map_buffers(result, np.copy) if slot in self._copied else result
            for slot, result in zip(self.schedule.graph.outputs, results, strict=True)
        ]

    def walk(self, arguments: Sequence[Any], visit: Visitor) -> list[Tensor]:
        """Call `visit(position, inputs, runtime, run)` for each step. It must call `run` once."""
        if not self._idle:
            self._idle.append(_Frame(self))
        return self._idle[0].walk(self, arguments, visit)


def _require_in_place(given: Any, validated: Tensor, position: int) -> None:
    name = f"argument {position}, which the function changes in place,"
    view = writable(given, name)
    if view is not validated and not (type(view) is np.ndarray and may_overlap(view, validated)):
        raise InvalidValue(
            f"{name} would have to be copied first; pass an ndarray in the machine's byte order, "
            "or a csr_array or RowSparse with sorted, distinct indices"
        )


class _Frame:
    """An arena, and the steps bound to it. It holds no reference to its program, nor a cycle."""

    def __init__(self, program: Program) -> None:
        schedule, memory = program.schedule, program.memory
        for step in schedule.steps:
            with blaming(step.node.op):
                step.plan.admit()
        require_memory(Spec((memory.arena_bytes,), np.uint8))
        self.arena = large_block(memory.arena_bytes)
        self.planned: dict[Slot, Array] = {}
        for slot, block in memory.blocks.items():
            spec = schedule.specs[slot]
            # A kernel tells that it works in place by being given the very same array.
            self.planned[slot] = (
                self.planned[memory.reused[slot]]
                if slot in memory.reused
                else np.ndarray(spec.shape, spec.dtype, self.arena, block.offset, spec.strides)
            )
        self.fixed: dict[Slot | None, Tensor] = {None: None}
        self.fixed.update((*schedule.graph.constants.items(), *self.planned.items()))
        self.values = dict(self.fixed)
        self.bound = [self._bind(program, position) for position in range(len(schedule.steps))]
        self.stretches = find_stretches(schedule, self.bound, program.scans)

    def _bind(self, program: Program, position: int) -> Callable[[], object] | None:
        step = program.schedule.steps[position]
        node, prepared = step.node, step.plan.prepared
        in_place = all(slot in self.fixed for slot in (*node.inputs, *node.outputs))
        if not (
            prepared and step.bindable and in_place and program.wanted.issuperset(node.outputs)
        ):
            return None
        out = step.plan.package([self.planned[slot] for slot in node.outputs])
        arrays = *(self.fixed[slot] for slot in node.inputs), out
        return prepared.bind(*arrays) if prepared.bind else partial(prepared.run, *arrays)

    def run(self, program: Program, arguments: Sequence[Any]) -> list[Tensor]:
        graph, values = program.schedule.graph, self.values
        for position, slot in graph.inputs.items():
            values[slot] = arguments[position]
        # The quick way relies on the bounds. A watched call takes the other, which reports.
        done = self._run_quickly(program, arguments) if hooks.watch.get() is None else 0
        for position in range(done, len(self.bound)):
            with blaming(program.schedule.steps[position].node.op):
                self._run_step(program, position, arguments, trusted=False)
        results = [values[slot] for slot in graph.outputs]
        while len(values) > len(self.fixed):
            values.popitem()
        return results

    def walk(self, program: Program, arguments: Sequence[Any], visit: Visitor) -> list[Tensor]:
        schedule, values = program.schedule, self.values
        values.update((slot, arguments[at]) for at, slot in schedule.graph.inputs.items())

        def run(position: int) -> None:
            if bound := self.bound[position]:
                with suppress(Unsupported):
                    bound()
                    return
            self._run_step(program, position, arguments, trusted=not bound)

        for position, step in enumerate(schedule.steps):
            inputs = [values[slot] for slot in step.node.inputs]
            runtime = _runtime_attributes(step.node, arguments)
            visit(position, inputs, runtime, partial(run, position))
        return [values[slot] for slot in schedule.graph.outputs]

    def _run_quickly(self, program: Program, arguments: Sequence[Any]) -> int:
        """Run steps until one meets values that it must hand on, and return how many ran."""
        position, stop, values = 0, 0, self.values
        try:
            while (position := stop) < len(self.bound):
                for slot in program.scans[position]:
                    if not magnitude(values[slot]) < SCANNED:
                        return position
                if stretch := self.stretches.get(position):
                    stop = stretch.stop
                    if stretch.steps.attempt():
                        continue
                stop = position + 1
                if bound := self.bound[position]:
                    bound()
                elif not self._run_step(program, position, arguments, trusted=True):
                    return stop
        except Unsupported:
            return position
        except OpswitchError as error:
            names = (step.node.op.name for step in program.schedule.steps[position:stop])
            error.blame(" or ".join(dict.fromkeys(names)))
            raise
        return position

    def _run_step(
        self, program: Program, position: int, arguments: Sequence[Any], trusted: bool
    ) -> bool:
        """Run one step through its plan, and return whether the planned kernel is what ran."""
        step, values = program.schedule.steps[position], self.values
        node, plan = step.node, step.plan
        inputs = [values[slot] for slot in node.inputs]
        runtime = _runtime_attributes(node, arguments) if node.runtime else NOTHING
        decision = plan.decision
        if node.has_effects:
            results = self._call(node, plan, inputs, runtime)
        else:
            targets = [
                self.planned.get(slot) if slot in program.wanted else UNWANTED
                for slot in node.outputs
            ]
            if trusted and not node.settings:
                results, decision = plan.execute(inputs, targets, runtime, trusted)
            else:
                with overriding(node.settings):
                    results = call.run(plan, inputs, targets, runtime)
        for slot, result in zip(node.outputs, results, strict=True):
            if slot in program.wanted and result is not self.planned.get(slot):
                self._keep(node, slot, program.schedule.specs[slot], result)
        for slot in program.memory.dropped.get(position, ()):
            values.pop(slot, None)
        return decision is plan.decision

    def _call(self, node: Node, plan: Plan, inputs: list[Tensor], runtime: Any) -> Sequence[Tensor]:
        """A call that writes takes the general path, with its checks and announcements."""
        out = plan.package([self.values[slot] for slot, _ in node.into]) if node.into else None
        req = plan.package([req for _, req in node.into]) or "write"
        with overriding(node.settings):
            result = call.call(node.op, inputs, {**node.attrs, **runtime}, out, req)
        return result if node.op.returns_tuple else [result] * len(node.outputs)

    def _keep(self, node: Node, slot: Slot, spec: Spec, result: Tensor) -> None:
        """Hold a result to the layout that the later steps were prepared for."""
        if spec.device is Device.CPU and (result.shape != spec.shape or result.dtype != spec.dtype):
            raise DispatchError(
                f"{node.name} gave {result.dtype}{list(result.shape)} where the graph expects "
                f"{spec}; in a graph, a result's shape must follow from the inputs' shapes"
            )
        if slot in self.planned:
            self.planned[slot][...] = result
            return
        if type(result) is np.ndarray and not _has_strides(result, spec):
            result, source = zeros_like_spec(spec), result
            result[...] = source
        elif not node.op.returns_view and may_overlap(result, self.arena):
            result = map_buffers(result, lambda array: array.copy("K"))
        self.values[slot] = result


def _has_strides(array: Array, spec: Spec) -> bool:
    """Along an axis of length 1, any stride will do."""
    if array.strides == spec.strides or not array.size:
        return True
    steps = zip(array.shape, array.strides, spec.strides, strict=True)
    return all(length == 1 or got == wanted for length, got, wanted in steps)


def _runtime_attributes(node: Node, arguments: Sequence[Any]) -> dict[str, Any]:
    attributes = node.op.schema.attributes
    return {
        name: attributes[name].check(arguments[value.position])
        if isinstance(value, Argument)
        else value
        for name, value in node.runtime.items()
    }
