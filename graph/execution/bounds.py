"""Proving that values stay moderate, so that a graph need not scan the input of every step.

Some kernels mishandle NaN and infinities, and a single call scans their inputs first. In a graph,
an operator's bound rule carries a bound from its inputs to its result. An array is scanned only
where no bound is known or the bound has grown too large: in ResNet-50, about one step in ten.
"""

import math

import numpy as np

from opswitch.graph.execution.schedule import Schedule
from opswitch.graph.ir import Slot
from opswitch.registry.facts import Bound
from opswitch.storage.magnitude import MODERATE, magnitude

# What a scan must find. The gap up to MODERATE is the room in which bounds may then grow.
SCANNED = 1e7


def plan_scans(schedule: Schedule) -> list[list[Slot]]:
    """For each step, the slots whose magnitude must be found below `SCANNED` before it runs."""
    is_needed = any(x.plan.prepared and x.plan.prepared.needs_moderate for x in schedule.steps)
    if schedule.shapes or not is_needed:
        return [[]] * len(schedule.steps)
    constants = schedule.graph.constants
    known: dict[Slot, float] = {}

    def bound(slot: Slot | None) -> Bound:
        if slot is None:
            return Bound(0)
        array, limit = constants.get(slot), known.get(slot, math.inf)
        if type(array) is np.ndarray and slot not in known and magnitude(array) < SCANNED:
            limit = magnitude(array)
        return Bound(limit, slot.spec, array)

    scans = []
    for step in schedule.steps:
        node, prepared = step.node, step.plan.prepared
        guarded = [node.inputs[at] for at in prepared.needs_moderate] if prepared else []
        if (
            guarded
            and prepared
            and prepared.tolerates
            and prepared.tolerates(*map(bound, node.inputs))
        ):
            guarded = []
        scans.append([slot for slot in dict.fromkeys(guarded) if slot and bound(slot) >= MODERATE])
        known |= dict.fromkeys(scans[-1], SCANNED)
        if node.has_effects:
            known.clear()
        elif node.op.bound_rule and all(slot.spec.dtype == np.float32 for slot in node.outputs):
            bounds = [bound(slot) for slot in node.inputs]
            if math.isfinite(sum(bounds)):
                result = float(node.op.bound_rule(*bounds, **node.attrs))
                known |= dict.fromkeys(node.outputs, result if result < 1e38 else math.inf)
    return scans
