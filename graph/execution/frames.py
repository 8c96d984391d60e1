"""A program's steps as bound to one arena, and the loop that runs them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opswitch.dispatch import call, hooks
from opswitch.dispatch.plan import UNWANTED, Plan
from opswitch.dispatch.request import as_outputs, blaming
from opswitch.dispatch.settings import overriding
from opswitch.graph.execution.bounds import SCANNED
from opswitch.graph.execution.direct import ARGUMENTS, FIX, runtime_of
from opswitch.graph.execution.launches import MOST_WRITTEN_BYTES, Launches, Run
from opswitch.graph.execution.memory import in_layout
from opswitch.graph.ir import Node, Slot
from opswitch.graph.regions import attributes_at
from opswitch.graph.tracing.errors import at_line
from opswitch.operators.primitives.control import Abandoned
from opswitch.registry.records import Attrs
from opswitch.runtime.errors import DispatchError, OpswitchError, Unsupported
from opswitch.runtime.native import NativeCall, NativeCalls
from opswitch.storage import Array, Device, Spec, Tensor
from opswitch.storage.casts import map_buffers
from opswitch.storage.magnitude import magnitude
from opswitch.storage.tensors import may_overlap, spec_of

if TYPE_CHECKING:
    from opswitch.graph.execution.program import Program

_NOTHING_TO_DO = NativeCalls(())
_AS_THEY_ARE = nullcontext()

# Called before each step, with its position, its inputs and its `Runtime` attributes.
Visitor = Callable[[int, list[Tensor], Mapping[str, Any]], None]


class UnexpectedShape(DispatchError):
    """A result is not as the trace has guessed. `source` is the line of its call."""

    source: str


class _Failed(Exception):
    """A generated kernel has met bad values. Its step runs again, and raises the right error."""


class _Bound(NamedTuple):
    """`call` does the work of the steps from this one up to `stop`, if they could be bound."""

    call: Callable[[], object] | None
    stop: int


class _Values(dict[Any, Tensor]):
    """An array in the arena, and a view that no step takes, is made when Python first needs it."""

    program: "Program"
    arena: Array

    def __missing__(self, slot: Slot) -> Tensor:
        program, fix = self.program, self.get(FIX) or _unchanged
        if block := program.memory.blocks.get(slot):
            spec, offset = fix((program.schedule.specs[slot], block.offset))
            self[slot] = np.ndarray(spec.shape, spec.dtype, self.arena, offset, spec.strides)
        else:
            node = program.schedule.steps[program.memory.views[slot]].node
            made = node.op.body(self[node.inputs[0]], **fix(dict(node.attrs)))
            views = as_outputs(node.op, made, len(node.outputs), "the body")
            self.update(zip(node.outputs, views, strict=True))
        return self[slot]


class Frame:
    """It holds no reference to its program between calls, nor a cycle."""

    def __init__(self, program: "Program", arena: Array) -> None:
        schedule, memory = program.schedule, program.memory
        for plan in dict.fromkeys(step.plan for step in schedule.steps):
            with blaming(plan.request.op):
                plan.admit()
        self.values = values = _Values(schedule.graph.constants)
        values[None] = None
        values.program, values.arena = program, arena
        # A kernel tells that it works in place by being given the very same array.
        for slot in memory.fixed - values.keys():
            values[slot]
        for slot, source in memory.reused.items() if memory.fixed else ():
            values[slot] = values[source]
        del values.program
        self._lasting, self._words = len(values), np.empty(0, np.int64)
        self._last_attributes: dict[int, tuple[Sequence[int], Attrs]] = {}
        self._single = [
            _Bound(self._bind(program, at), at + 1) for at in range(len(schedule.steps))
        ]
        self._joined: list[_Bound] | None = None

    def _bind(self, program: "Program", position: int) -> Callable[[], object] | None:
        step, memory = program.schedule.steps[position], program.memory
        node, prepared = step.node, step.plan.prepared
        if position in memory.skipped:
            return _NOTHING_TO_DO
        if position not in memory.bound or prepared is None:
            return None
        if prepared.skips_null and not program.wanted.issuperset(node.outputs):
            return None
        out = step.plan.package([self.values[slot] for slot in node.outputs])
        if not set(node.reads()) <= memory.fixed:
            run, lookup = prepared.run, self.values.__getitem__
            return lambda: run(*map(lookup, node.inputs), out)
        arrays = *(self.values[slot] for slot in node.inputs), out
        return prepared.bind(*arrays) if prepared.bind else partial(prepared.run, *arrays)

    def _join(self, program: "Program") -> list[_Bound]:
        """Neighbouring native calls become one, at the first of their steps."""
        steps = list(self._single)
        with suppress(Unsupported):
            if launches := program.launches:
                self._words = launches.words_for(self.values.arena)
                for run in launches.runs:
                    steps[run.start] = _Bound(
                        _launching(launches, run, self._words, self.values), run.stop
                    )
        joined, start, written, position = list(steps), 0, 0, 0
        calls: list[NativeCall] | None = None
        while position < len(steps):
            bound, stop = steps[position]
            if isinstance(bound, NativeCalls):
                outputs = (
                    program.schedule.steps[position].plan.request.outputs if bound.calls else ()
                )
                written += (size := sum(spec.nbytes for spec in outputs))
                if calls is None or program.scans[position] or written > MOST_WRITTEN_BYTES:
                    start, written, whole = position, size, NativeCalls(calls := [])
                calls += bound.calls
                joined[start] = _Bound(whole, stop)
            else:
                calls = None
            position = stop
        return joined

    def run(
        self, program: "Program", arguments: Sequence[Any], visit: Visitor | None,
        numbers: Sequence[int] | None,
    ) -> list[Tensor]:  # fmt: skip
        """A step is a bound call while the planned bounds hold, and otherwise runs by its plan."""
        schedule, values = program.schedule, self.values
        values.program, values[ARGUMENTS] = program, arguments
        # Only plans report to observers, so a watched call runs every step through its plan.
        trusted, steps = hooks.watch.get() is None, self._single
        if trusted and not visit:
            steps = self._joined = self._joined or self._join(program)
        if numbers is not None:
            values[FIX], self._numbers = program.fix_at(numbers), numbers
            if self._words.size:
                program.launches.set_numbers(self._words, numbers[program.first_number :])
        for position, slot in schedule.graph.inputs.items():
            if slot in program.memory.blocks:
                values[slot][...] = arguments[position]
            else:
                values[slot] = arguments[position]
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
                        for slot in program.dropped_by(position, stop):
                            values.pop(slot, None)
                        continue
                    except _Failed as failed:
                        position = failed.args[0]
                    except Unsupported:
                        pass
                stop = position + 1
                trusted &= self._run_by_plan(program, position, trusted)
        except OpswitchError as error:
            if type(error) is Abandoned and not error.source:
                error.source = schedule.steps[position].node.source
                error.args = (f"{error}{at_line(error.source)}",)
            names = (step.plan.request.op.name for step in schedule.steps[position:stop])
            error.blame(" or ".join(dict.fromkeys(names)))
            raise
        results = [values[slot] for slot in schedule.graph.outputs]
        del values.program
        while len(values) > self._lasting:
            values.popitem()
        return results

    def _operands(self, node: Node) -> tuple[list[Tensor], Attrs]:
        runtime = node.runtime and runtime_of(node, self.values)
        return [self.values[slot] for slot in node.inputs], runtime

    def _plan(self, program: "Program", position: int, inputs: Sequence[Tensor]) -> Plan:
        """A step whose kernel is not the same for all lengths asks the dispatcher."""
        step = program.schedule.steps[position]
        if FIX not in self.values:
            return step.plan
        op, attributes = step.node.call
        numbers, known = self._last_attributes.get(position, (None, attributes))
        if step.has_free_attributes and numbers != self._numbers:
            known = attributes_at(step.node, self.values[FIX])
            self._last_attributes[position] = self._numbers, known
        return call.plan_for(op, inputs, known)

    def _run_by_plan(self, program: "Program", position: int, trusted: bool) -> bool:
        """Run one step, and return whether the planned kernel is what ran."""
        node, values, memory = program.schedule.steps[position].node, self.values, program.memory
        inputs, runtime = self._operands(node)
        with (
            overriding(node.settings) if node.settings else _AS_THEY_ARE,
            np.errstate(**node.errstate) if node.errstate else _AS_THEY_ARE,
        ):
            plan = self._plan(program, position, inputs)
            decision = plan.decision
            if node.has_effects:
                # A call that writes takes the general path, with its checks and announcements.
                op, keywords = plan.request.op, {**plan.request.attrs, **runtime}
                outs = {slot: values[slot] for slot, _ in node.into}
                result = call.call(op, inputs, keywords, *node.out_and_req(outs))
                results = result if node.op.returns_tuple else [result] * len(node.outputs)
            else:
                targets = [
                    self._target(program, slot) if slot in program.wanted else UNWANTED
                    for slot in node.outputs
                ]
                # The bounds on values were proved for one set of lengths.
                is_proved = trusted and FIX not in values
                results, decision = call.run(plan, inputs, targets, runtime, is_proved)
        for slot, result in zip(node.outputs, results, strict=True):
            is_kept = slot in memory.views or (slot in memory.blocks and result is values[slot])
            if (slot in program.wanted or node.is_guess) and not is_kept:
                self._keep(program, node, slot, result)
        for slot in memory.dropped.get(position, ()):
            values.pop(slot, None)
        return decision is plan.decision or FIX in values

    def _target(self, program: "Program", slot: Slot) -> Array | None:
        memory = program.memory
        target: Array | None = self.values[
            slot if slot in memory.blocks else memory.recycled.get(slot)
        ]
        return target

    def _keep(self, program: "Program", node: Node, slot: Slot, result: Tensor) -> None:
        values, spec = self.values, program.schedule.specs[slot]
        shape = values[FIX](spec.shape) if FIX in values else spec.shape
        if spec.device is Device.CPU and (result.shape != shape or result.dtype != spec.dtype):
            error = UnexpectedShape(
                f"{node.name} gave {spec_of(result)} where the graph expects "
                f"{Spec(shape, spec.dtype, spec.stype)}; in one graph, "
                f"a result's shape must follow from the inputs' shapes{at_line(node.source)}"
            )
            error.source = node.source
            raise error
        if slot in program.memory.blocks:
            values[slot][...] = result
            return
        if type(result) is np.ndarray and slot in program.memory.held:
            result = in_layout(spec, result)
        if not node.op.returns_view and may_overlap(result, values.arena):
            result = map_buffers(result, lambda array: array.copy("K"))
        values[slot] = result


def _unchanged(value: Any) -> Any:
    return value


def _fail(status: int) -> None:
    raise _Failed(status - 1)


def _launching(launches: Launches, run: Run, words: Array, values: _Values) -> Callable[[], object]:
    drive, threads, memory = launches.launch.driver(words)
    if not run.moving:
        return NativeCalls(
            [NativeCall(lambda _: [(drive, run.orders, memory, threads())], threads, _fail)]
        )
    makers = [(slot, values.program.allocator(slot)) for slot in run.new]
    layouts = [(slot, values.program.in_layout(slot)) for slot in run.moving]

    def launch() -> None:
        fix = values.get(FIX)
        for slot, make in makers:
            if slot not in values:
                values[slot] = make(fix)
        arrays = [laid_out(values[slot], fix) for slot, laid_out in layouts]
        launches.set_arrays(words, run, arrays)
        if status := drive(run.orders, memory, threads()):
            _fail(status)

    return launch
