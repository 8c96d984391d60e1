"""Proving that values stay moderate, so that a graph need not scan the input of every step.

Some kernels mishandle NaN and infinities, and a single call scans their inputs first. In a graph,
a bound on one step's input gives a bound on its output. An array is scanned only where no bound
is known or the bound has grown too large, which in ResNet-50 is about one step in ten.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opswitch.graph.ir import Node, Slot
from opswitch.graph.schedule import Schedule, Scheduled
from opswitch.storage.constants import derived
from opswitch.storage.layout import Array
from opswitch.storage.magnitude import MODERATE, magnitude
from opswitch.storage.tensors import Tensor

# What a scan must find. The gap up to MODERATE is the room in which bounds may then grow.
SCANNED = 1e7
# Short of float32's largest by more than Winograd's transforms can magnify a sum.
_SAFE_SUM = 1e34

# From a node, finite bounds on its inputs (0 if absent) and its constant inputs, to a bound.
Rule = Callable[[Node, Sequence[float], Sequence[Tensor]], float]


def _gain(weight: Array) -> float:
    """The most by which a filter can magnify its input: the largest sum of absolute weights."""
    return float(np.abs(weight).sum(tuple(range(1, weight.ndim))).max(initial=0))


def _sums(node: Node, bounds: Sequence[float], constants: Sequence[Tensor]) -> float:
    """A bound on every partial sum of a linear layer, before its activation."""
    if type(constants[1]) is not np.ndarray or not math.isfinite(sum(bounds)):
        return math.inf
    addend = dict(zip(node.op.schema.inputs, bounds, strict=True)).get("addend", 0)
    return derived(constants[1], "gain", _gain) * bounds[0] + bounds[2] + addend


def _linear(node: Node, bounds: Sequence[float], constants: Sequence[Tensor]) -> float:
    slopes = bounds[-1] if node.attrs.get("act") == "prelu" else 0
    return _activated(_sums(node, bounds, constants), node.attrs.get("act"), node.attrs, slopes)


def _activated(bound: float, kind: str | None, attrs: Mapping[str, Any], slopes: float) -> float:
    if kind is None or kind in ("relu", "gelu"):
        return bound
    if kind == "clip":
        low, high = attrs["alpha"], attrs["beta"]
        return float(np.abs(np.clip([-bound, bound], low, high)).max()) if bound < 1e38 else bound
    steepest = max(2, slopes, *(abs(value) for value in attrs.values() if type(value) is float))
    return (bound + 1) * steepest


def _activation(node: Node, bounds: Sequence[float], _: Sequence[Tensor]) -> float:
    return _activated(bounds[0], node.attrs["act_type"], node.attrs, max(bounds[1:], default=0))


def _largest(node: Node, bounds: Sequence[float], _: Sequence[Tensor]) -> float:
    return max(bounds)


def _pooling(node: Node, bounds: Sequence[float], _: Sequence[Tensor]) -> float:
    return bounds[0] if node.attrs["pool_type"] in ("max", "avg") else math.inf


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("Convolution", "_fused_Convolution"), _linear),
    **dict.fromkeys(("FullyConnected", "_fused_FullyConnected"), _linear),
    **dict.fromkeys(("Activation", "LeakyReLU"), _activation),
    **dict.fromkeys(("Concat", "Flatten", "Reshape", "transpose", "slice_axis"), _largest),
    "elemwise_add": lambda node, bounds, _: sum(bounds),
    "Pooling": _pooling,
}


def _cannot_overflow(step: Scheduled, bounds: Sequence[float], arrays: Sequence[Tensor]) -> bool:
    """oneDNN's linear layers want moderate inputs only so that their sums stay finite."""
    node = step.node
    is_ours = _RULES.get(node.op.name) is _linear and step.plan.decision.backend == "onednn"
    return is_ours and node.attrs.get("act") != "gelu" and _sums(node, bounds, arrays) < _SAFE_SUM


def plan_scans(schedule: Schedule) -> list[list[Slot]]:
    """For each step, the slots whose magnitude must be found below `SCANNED` before it runs."""
    constants = schedule.graph.constants
    known: dict[Slot, float] = {}

    def bound(slot: Slot | None) -> float:
        if slot is None:
            return 0.0
        if type(constants.get(slot)) is np.ndarray and slot not in known:
            found = magnitude(constants[slot])
            return found if found < SCANNED else math.inf
        return known.get(slot, math.inf)

    scans = []
    for step in schedule.steps:
        node, prepared = step.node, step.plan.prepared
        guarded = [node.inputs[at] for at in prepared.needs_moderate] if prepared else []
        arrays = [slot and constants.get(slot) for slot in node.inputs]
        if _cannot_overflow(step, [bound(slot) for slot in node.inputs], arrays):
            guarded = []
        scans.append([slot for slot in dict.fromkeys(guarded) if slot and bound(slot) >= MODERATE])
        known |= dict.fromkeys(scans[-1], SCANNED)
        bounds = [bound(slot) for slot in node.inputs]
        is_float32 = all(slot.spec.dtype == np.float32 for slot in node.outputs)
        # Only the reference takes a window that lies wholly in the padding, and it gives -3e38.
        has_rule = node.op.name in _RULES and (prepared or node.op.name != "Pooling")
        if node.has_effects:
            known.clear()
        elif has_rule and is_float32 and math.isfinite(sum(bounds)):
            result = _RULES[node.op.name](node, bounds, arrays)
            known[node.outputs[0]] = result if result < 1e38 else math.inf
    return scans
