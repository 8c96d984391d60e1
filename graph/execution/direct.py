"""Running a step on NumPy with little more work than the line of NumPy that it came from."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opswitch.graph.execution.memory import MemoryPlan
from opswitch.graph.execution.schedule import Scheduled
from opswitch.graph.ir import Node, Slot, value_of
from opswitch.operators.primitives.indexing import index_of, numpy_view, numpy_write
from opswitch.registry.modes import FALLBACK
from opswitch.storage import Tensor

# Where a frame's values hold the call's arguments.
ARGUMENTS: Any = object()

Values = dict[Any, Any]
Keeper = Callable[[Tensor], Tensor]


def direct_call(
    step: Scheduled, position: int, memory: MemoryPlan, values: Values, keep: Keeper | None
) -> Callable[[], None] | None:
    """None if the step needs its plan's checks. `keep` holds a result to its planned layout."""
    node = step.node
    if not (step.runs_body and node.op.built_in) or step.plan.decision.mode is FALLBACK:
        return None
    if node.op.returns_tuple or (
        node.has_effects and not (node.op.primitive and _is_plain_write(step))
    ):
        return None
    compute = _computation(step, memory.recycled, values)
    compute = np.errstate(**node.errstate)(compute) if node.errstate else compute
    output = None if node.has_effects else node.outputs[0]
    dropped = memory.dropped.get(position, ())

    def run() -> None:
        result = compute()
        if output:
            result = result if type(result) is np.ndarray else np.asarray(result)
            values[output] = keep(result) if keep else result
        for slot in dropped:
            values.pop(slot, None)

    return run


def _is_plain_write(step: Scheduled) -> bool:
    node = step.node
    return not node.outputs or (step.ufunc is not None and node.into[0][1] == "write")


def _computation(
    step: Scheduled, recycled: Mapping[Slot, Slot], values: Values
) -> Callable[[], Any]:
    node, inputs = step.node, step.node.inputs
    if step.ufunc:
        function, operands = step.ufunc
        out = node.into[0][0] or recycled.get(node.outputs[0])
        return lambda: function(
            *[values[x] if type(x) is Slot else x for x in operands], out=values[out]
        )
    if node.op.operator is numpy_view and len(inputs) == 1:
        index, (source,) = index_of(node.attrs["key"], ()), inputs
        return lambda: values[source][index]
    if node.op.operator is numpy_write and len(inputs) == 2 and not node.attrs["function"]:
        index, (target, value) = index_of(node.attrs["key"], ()), inputs
        return lambda: values[target].__setitem__(index, values[value])
    body, attributes = node.op.body, node.attrs
    if not node.runtime:
        return lambda: body(*[values[slot] for slot in inputs], **attributes)
    return lambda: body(*[values[x] for x in inputs], **attributes, **runtime_of(node, values))


def runtime_of(node: Node, values: Values) -> dict[str, Any]:
    given = {name: value_of(each, values[ARGUMENTS]) for name, each in node.runtime.items()}
    return given if node.op.primitive else node.op.schema.runtime_attributes(given)
