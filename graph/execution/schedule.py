"""Resolving each node through the dispatcher, with the layouts that earlier steps produce."""

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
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
from opswitch.storage import DENSE, Device, Spec
from opswitch.storage.layout import row_major
from opswitch.storage.spec import spec_in_order, zeros_like_spec
from opswitch.storage.tensors import spec_of

# Given a node and the dispatcher's plan for it, the plan to run. Tuning may pick another.
Chooser = Callable[[Node, Plan], Plan]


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
            and not self.node.has_effects
            and (not self.node.op.returns_view or decision.code is not None)
        )

    @property
    def may_view(self) -> bool:
        request = self.plan.request
        is_plain = request.device is Device.CPU and request.all_dense and not self.plan.prepared
        return self.node.op.returns_view and is_plain and DENSE in self.plan.decision.out_stypes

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
    """`specs` has the strides that each dense slot is held to when the steps run.

    `views` are the slots that are sure to share the memory of their step's first input.
    """

    graph: Graph
    steps: list[Scheduled]
    specs: Mapping[Slot, Spec]
    views: Set[Slot]

    def owners(self) -> dict[Slot, Slot]:
        """As the graph's, but a kernel that fills its output makes no view."""
        steps = (step for step in self.steps if step.node.op.returns_view and step.fills)
        return self.graph.owners({step.node for step in steps})


def schedule(graph: Graph, arguments: Sequence[Any], choose: Chooser | None = None) -> Schedule:
    """The arrays among `arguments` may be Specs."""
    specs = {slot: spec_of(arguments[position]) for position, slot in graph.inputs.items()}
    specs |= {slot: spec_of(array) for slot, array in graph.constants.items()}
    steps, views = [], set[Slot]()
    outputs: dict[Hashable, tuple[list[Spec], bool]] = {}
    for node in graph.nodes:
        with overriding(node.settings), blaming(node.op):
            plan = plan_for(node.op, [slot and specs[slot] for slot in node.inputs], node.attrs)
            step = Scheduled(node, choose(node, plan) if choose else plan)
            key = node if node.runtime else step.plan
            if key not in outputs:
                outputs[key] = _view_specs(step) if step.may_view else (_output_specs(step), False)
            specs.update(zip(node.outputs, outputs[key][0], strict=True))
        views.update(node.outputs if outputs[key][1] else ())
        steps.append(step)
    return Schedule(graph, steps, specs, views)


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


def _view_specs(step: Scheduled) -> tuple[list[Spec], bool]:
    """The results' strides and whether all are views, by taking them of zeros like the input."""
    node, request = step.node, step.plan.request
    runtime = {k: 1.0 if isinstance(v, Argument) else v for k, v in node.runtime.items()}
    with hooks.unwatched(), np.errstate(all="ignore"):
        stand_ins = [spec and zeros_like_spec(spec) for spec in request.specs]
        result = node.op.body(*stand_ins, **node.attrs, **runtime)
    views = as_outputs(node.op, result, len(node.outputs), "the body")
    shared = (
        type(view) is np.ndarray and np.may_share_memory(view, stand_ins[0]) for view in views
    )
    return [attrs.evolve(spec_of(np.asarray(view)), constant=False) for view in views], all(shared)
