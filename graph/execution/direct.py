"""Running a segment of NumPy steps and loops as generated Python, with no work between them.

A step that goes through its plan takes about 10 µs more, as long as NumPy takes for 50,000 floats.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from opswitch.graph.execution.memory import MemoryPlan, in_layout
from opswitch.graph.execution.schedule import Schedule, Scheduled
from opswitch.graph.ir import Node, Slot
from opswitch.operators.fused.loop import uninitialised
from opswitch.operators.primitives.control import CONTROL
from opswitch.operators.primitives.indexing import index_of, numpy_view, numpy_write
from opswitch.registry.modes import FALLBACK
from opswitch.registry.records import Attrs, Definition
from opswitch.runtime.errors import OpswitchError
from opswitch.runtime.pool import recycled_bytes
from opswitch.storage import Tensor
from opswitch.storage.layout import allocator

# Where a frame's values hold the call's arguments, and what fills in its lengths if any are free.
ARGUMENTS: Any = object()
FIX: Any = object()

Values = dict[Any, Any]


def numpy_segments(
    schedule: Schedule, memory: MemoryPlan
) -> Iterator[tuple[range, Callable[[Values], None]]]:
    """The positions of each segment, and a function that runs it on a frame's values."""
    start = 0
    taken = {*memory.bound, *memory.launched, *memory.skipped}
    marks = [
        at not in taken and _is_direct(x, bool(schedule.shapes))
        for at, x in enumerate(schedule.steps)
    ]
    for is_direct, group in groupby(marks):
        positions = range(start, start := start + len(list(group)))
        if is_direct:
            yield positions, _Source(schedule, memory).function(positions)


def _is_direct(step: Scheduled, has_free_lengths: bool) -> bool:
    node = step.node
    if step.is_generated or node.op.operator in CONTROL:
        return step.is_generated and not has_free_lengths
    if not (step.runs_body and node.op.built_in) or step.plan.decision.mode is FALLBACK:
        return False
    if not node.has_effects:
        return not node.op.returns_tuple
    if step.has_free_attributes and node.outputs:
        return False
    return node.call.op.primitive and (
        not node.outputs or (node.into[0][1] == "write" and bool(step.ufunc))
    )


def runtime_of(node: Node, values: Values) -> Attrs:
    given = node.runtime_values(values[ARGUMENTS])
    given = values[FIX](given) if FIX in values else given
    return given if node.op.primitive else node.op.schema.runtime_attributes(given)


def _blamed_body(op: Definition, *inputs: Tensor, **attributes: Any) -> Tensor:
    try:
        return op.body(*inputs, **attributes)
    except OpswitchError as error:
        error.blame(op.name)
        raise


class _Source:
    """Slots become local variables, and all other objects global ones."""

    def __init__(self, schedule: Schedule, memory: MemoryPlan) -> None:
        self._schedule, self._memory = schedule, memory
        self._globals: dict[str, Any] = {"__name__": __name__}
        self._locals: dict[Slot, str] = {}
        self._lines: list[str] = []

    def function(self, positions: range) -> Callable[[Values], None]:
        made = set[Slot]()
        for position in positions:
            step = self._schedule.steps[position]
            node = step.node
            if step.is_generated or (
                node.op.operator is uninitialised and not step.has_free_attributes
            ):
                made.update(slot for slot in node.outputs if slot not in self._memory.blocks)
                self._fill(step)
            elif node.has_effects:
                self._lines.append(self._expression(step))
            else:
                expression = self._expression(step)
                (slot,) = node.outputs
                made.add(slot)
                self._locals[slot] = f"v{position}"
                self._lines.append(f"v{position} = {self._as_planned(step, expression)}")
            for slot in self._memory.dropped.get(position, ()):
                self._lines += [f"del {self._locals.pop(slot)}"] if slot in self._locals else []
                self._lines += [] if slot in made else [f"values.pop({self._global(slot)}, None)"]
        self._lines += [
            f"values[{self._global(x)}] = {name}" for x, name in self._locals.items() if x in made
        ]
        source = "\n    ".join(["def run(values):", *self._lines])
        exec(compile(source, "<opswitch steps on NumPy>", "exec"), self._globals)
        # The function refers to its globals, so it must not be among them.
        run: Callable[[Values], None] = self._globals.pop("run")
        return run

    def _fill(self, step: Scheduled) -> None:
        """An output has its place in the arena or from the caller, or else takes pooled memory."""
        node, prepared = step.node, step.plan.prepared
        for slot in node.outputs:
            if slot not in self._memory.blocks:
                spec, name = self._schedule.specs[slot], f"new{len(self._lines)}"
                new = self._global(allocator(spec.shape, spec.dtype, spec.order, recycled_bytes))
                given = self._global(slot)
                self._lines.append(f"{name} = values[{given}] if {given} in values else {new}()")
                self._locals[slot] = name
        if prepared:
            outputs = "".join(f"{self._operand(slot)}, " for slot in node.outputs)
            self._lines.append(self._call(node, prepared.run, node.inputs, f"({outputs})"))

    def _global(self, value: Any) -> str:
        self._globals[name := f"g{id(value)}"] = value
        return name

    def _operand(self, value: Any) -> str:
        if type(value) is not Slot:
            return self._global(value)
        if value not in self._locals:
            self._locals[value] = f"read{len(self._lines)}"
            self._lines.append(f"{self._locals[value]} = values[{self._global(value)}]")
        return self._locals[value]

    def _call(self, node: Node, function: Any, operands: Sequence[Any], *more: str) -> str:
        if node.errstate:
            function = np.errstate(**node.errstate)(function)
        return f"{self._global(function)}({', '.join([*map(self._operand, operands), *more])})"

    def _expression(self, step: Scheduled) -> str:
        node, op, runtime = step.node, step.node.op, []
        if node.runtime:
            runtime.append(f"**{self._global(runtime_of)}({self._global(node)}, values)")
        if step.has_free_attributes:
            op, attributes = node.call
            given = f"**values[{self._global(FIX)}]({self._global(dict(attributes))})"
            return self._call(node, partial(_blamed_body, op), node.inputs, given, *runtime)
        if step.ufunc:
            out = node.into[0][0] or self._memory.recycled.get(node.outputs[0])
            return self._call(node, *step.ufunc, *([f"out={self._operand(out)}"] if out else []))
        if op.operator is numpy_view and len(node.inputs) == 1:
            return self._subscript(node)
        is_assignment = op.operator is numpy_write and not (node.attrs["function"] or node.errstate)
        if is_assignment and len(node.inputs) == 2:
            return f"{self._subscript(node)} = {self._operand(node.inputs[1])}"
        op, attributes = node.call
        body = partial(op.body if op.primitive else partial(_blamed_body, op), **attributes)
        return self._call(node, body, node.inputs, *runtime)

    def _subscript(self, node: Node) -> str:
        return f"{self._operand(node.inputs[0])}[{self._global(index_of(node.attrs['key'], ()))}]"

    def _as_planned(self, step: Scheduled, expression: str) -> str:
        spec = self._schedule.specs[slot := step.node.outputs[0]]
        if not spec.ndim:
            return f"{self._global(np.asarray)}({expression})"
        is_held = slot in self._memory.held
        return f"{self._global(partial(in_layout, spec))}({expression})" if is_held else expression
