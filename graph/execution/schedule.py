"""Resolving each node through the dispatcher, with the layouts that earlier steps produce."""

import mmap
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch import hooks
from opswitch.dispatch.call import plan_for
from opswitch.dispatch.plan import Plan
from opswitch.dispatch.request import as_outputs, blaming
from opswitch.dispatch.settings import overriding
from opswitch.graph.ir import Argument, Graph, Node, Slot
from opswitch.operators.loop import loop
from opswitch.registry.modes import FALLBACK
from opswitch.storage import DENSE, Array, Device, Spec
from opswitch.storage.layout import row_major
from opswitch.storage.spec import spec_in_order
from opswitch.storage.tensors import spec_of

# Given a node and the dispatcher's plan for it, the plan to run. Tuning may pick another.
Chooser = Callable[[Node, Plan], Plan]

# Linux's MAP_NORESERVE, which Python names only from 3.13.
_NO_RESERVE = 0x4000


@attrs.frozen(eq=False)
class Scheduled:
    """A node with its plan. If it `fills` its outputs, they can be given to it in advance."""

    node: Node
    plan: Plan

    @property
    def fills(self) -> bool:
        decision = self.plan.decision
        return (
            self.plan.prepared is not None
            and decision.device is Device.CPU
            and set(decision.out_stypes) == {DENSE}
            and not (self.node.has_effects or self.node.op.returns_view)
        )

    @property
    def runs_body(self) -> bool:
        """Whether it runs the operator's NumPy body, on dense arrays, which takes any layout."""
        plan = self.plan
        is_dense = plan.request.all_dense and set(plan.decision.out_stypes) <= {DENSE}
        return is_dense and plan.kernel is self.node.op.kernels[-1]

    @property
    def is_generated(self) -> bool:
        """Whether it runs a generated loop, which also takes any layout."""
        return self.node.op.operator is loop and self.plan.decision.code is not None

    @property
    def ufunc(self) -> tuple[np.ufunc, Sequence[Any]] | None:
        """The ufunc that the body is, if it runs, and its operands, with slots for the arrays."""
        node = self.node
        if not (node.op.elementwise and self.runs_body):
            return None
        function, operands = node.op.elementwise(*node.inputs, **node.attrs)
        return (function, operands) if isinstance(function, np.ufunc) else None

    @property
    def bindable(self) -> bool:
        """Whether running it is nothing but running its kernel."""
        return self.fills and self.plan.decision.mode is not FALLBACK and not self.node.runtime


@attrs.frozen
class Schedule:
    """`specs` has the strides that each dense slot is held to when the steps run."""

    graph: Graph
    steps: list[Scheduled]
    specs: Mapping[Slot, Spec]


def schedule(graph: Graph, arguments: Sequence[Any], choose: Chooser | None = None) -> Schedule:
    """The arrays among `arguments` may be Specs."""
    specs = {slot: spec_of(arguments[position]) for position, slot in graph.inputs.items()}
    specs |= {slot: spec_of(array) for slot, array in graph.constants.items()}
    steps = []
    outputs: dict[Hashable, list[Spec]] = {}
    for node in graph.nodes:
        with overriding(node.settings), blaming(node.op):
            plan = plan_for(node.op, [slot and specs[slot] for slot in node.inputs], node.attrs)
            step = Scheduled(node, choose(node, plan) if choose else plan)
            key = node if node.runtime else step.plan
            if key not in outputs:
                outputs[key] = _output_specs(step)
            specs.update(zip(node.outputs, outputs[key], strict=True))
        steps.append(step)
    return Schedule(graph, steps, specs)


def _output_specs(step: Scheduled) -> list[Spec]:
    request = step.plan.request
    shapes = [slot.spec for slot in step.node.outputs]
    specs = [
        Spec(spec.shape, spec.dtype, stype, spec.device)
        for spec, stype in zip(shapes, step.plan.decision.out_stypes, strict=True)
    ]
    if request.device is not Device.CPU:
        return specs
    if step.plan.prepared:
        orders = step.plan.orders
    elif step.node.op.returns_view and request.all_dense and DENSE in step.plan.decision.out_stypes:
        return _view_specs(step)
    else:
        # NumPy gives a result the order of inputs of its shape. One that differs is copied.
        like = [each for each in request.present if each.stype is DENSE]
        orders = [
            next((each.order for each in like if each.shape == spec.shape), row_major(spec.ndim))
            for spec in specs
        ]
    return [
        spec_in_order(spec, order) if spec.stype is DENSE else spec
        for spec, order in zip(specs, orders, strict=True)
    ]


def _view_specs(step: Scheduled) -> list[Spec]:
    """The strides of a view, found by taking it of zeros that have the input's strides."""
    node, request = step.node, step.plan.request
    runtime = {k: 1.0 if isinstance(v, Argument) else v for k, v in node.runtime.items()}
    with hooks.unwatched(), np.errstate(all="ignore"):
        stand_ins = [spec and zeros_like_spec(spec) for spec in request.specs]
        result = node.op.body(*stand_ins, **node.attrs, **runtime)
    views = as_outputs(node.op, result, len(node.outputs), "the body")
    return [attrs.evolve(spec_of(np.asarray(view)), constant=False) for view in views]


def zeros_like_spec(spec: Spec) -> Array:
    """Zeros with exactly these strides. Pages that are never touched take no memory."""
    if not spec.size:
        return np.zeros(spec.shape, spec.dtype)
    reaches = [(length - 1) * step for length, step in zip(spec.shape, spec.strides, strict=True)]
    start = -sum(reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + spec.dtype.itemsize
    # A view of a mapped file may reach further than the system would promise memory for.
    is_huge = size > 1 << 30 and sys.platform == "linux"
    memory: Any = (
        mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE) if is_huge else np.zeros(size, "u1")
    )
    return np.ndarray(spec.shape, spec.dtype, memory, start, spec.strides)
