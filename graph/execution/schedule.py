"""Resolving each node through the dispatcher, with the layouts that earlier steps produce."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from opswitch.dispatch import hooks
from opswitch.dispatch.call import plan_for
from opswitch.dispatch.plan import Plan
from opswitch.dispatch.request import as_outputs, blaming
from opswitch.dispatch.settings import overriding
from opswitch.graph.ir import Argument, Graph, Node, Slot
from opswitch.graph.regions import attributes_at, region_of
from opswitch.operators.fused.loop import loop
from opswitch.operators.primitives.elementwise import numpy_elementwise, operands_of
from opswitch.operators.primitives.located import Located
from opswitch.registry.modes import FALLBACK
from opswitch.runtime.errors import OpswitchError, Unsupported
from opswitch.runtime.native import Launched
from opswitch.storage import DENSE, Device, Spec
from opswitch.storage.constants import derived, is_constant
from opswitch.storage.layout import address_of, row_major
from opswitch.storage.lengths import example, lengths_in
from opswitch.storage.spec import spec_in_order, zeros_like_spec
from opswitch.storage.symbolic import SymbolicShapes
from opswitch.storage.tensors import spec_of

# Given a node and the dispatcher's plan for it, the plan to run. Tuning may pick another.
Chooser = Callable[[Node, Plan], Plan]

_outputs: WeakKeyDictionary[Plan, tuple[Sequence[Spec], Sequence[int]]] = WeakKeyDictionary()


class Scheduled(NamedTuple):
    """A node with its plan, which is that for the example if lengths are free.

    fills: its outputs can be given to it in advance.
    runs_body: it runs the operator's NumPy body, on dense arrays, which takes any layout.
    bindable: running it is nothing but running its kernel.
    outputs: their specs, with strides.
    offsets: if its outputs are sure to be views, the bytes from its first input to each.
    launches: `Prepared.launches` of its kernel, if that holds for all lengths.
    """

    node: Node
    plan: Plan
    fills: bool
    runs_body: bool
    bindable: bool
    outputs: Sequence[Spec]
    offsets: Sequence[int]
    launches: Callable[..., Sequence[Launched]] | None = None
    has_free_attributes: bool = False

    @property
    def is_generated(self) -> bool:
        """Whether it runs a generated loop, which also takes any layout."""
        return self.node.op.operator is loop and self.plan.decision.code is not None

    @property
    def ufunc(self) -> tuple[np.ufunc, Sequence[Any]] | None:
        """The ufunc that the body is, if it runs, and its operands, with slots for the arrays."""
        node = self.node
        is_elementwise = self.runs_body and node.op.operator is numpy_elementwise
        if not (is_elementwise and isinstance(function := node.attrs["function"], np.ufunc)):
            return None
        return function, operands_of(node.inputs, node.attrs["numbers"])


class Schedule(NamedTuple):
    """`specs` has the strides that each dense slot is held to when the steps run.

    `owners` are as the graph's, but a kernel that fills its output makes no view. `shapes` has its
    free lengths, and the guards under which the steps serve other values of them.
    """

    graph: Graph
    steps: list[Scheduled]
    specs: Mapping[Slot, Spec]
    owners: Mapping[Slot, Slot]
    shapes: SymbolicShapes | None = None


def schedule(
    graph: Graph, arguments: Sequence[Any], choose: Chooser | None = None,
    shapes: SymbolicShapes | None = None,
) -> Schedule:  # fmt: skip
    """The arrays among `arguments` may be Specs, with the free lengths of `shapes`."""
    given = {slot: spec_of(arguments[position]) for position, slot in graph.inputs.items()}
    given |= {
        slot: derived(x, "spec", spec_of) if is_constant(x) else spec_of(x)
        for slot, x in graph.constants.items()
    }
    # Equal specs are one object, so that the calls of repeated layers are told by identity.
    shared: dict[Spec, Spec] = {}
    specs: dict[Any, Any] = {slot: shared.setdefault(spec, spec) for slot, spec in given.items()}
    steps, known = [], dict[Hashable, Scheduled]()
    for node in graph.nodes:
        inputs = [*map(specs.get, node.inputs)]
        op, attributes = node.call
        call = op, id(attributes), id(node.settings or None), node.has_effects, *map(id, inputs)
        key = node if node.runtime or choose else call
        if (step := known.get(key)) is None:
            with overriding(node.settings), blaming(op):
                if shapes:
                    step = _for_all_lengths(node, inputs, shapes)
                else:
                    plan = plan_for(op, inputs, attributes)
                    step = _scheduled(node, choose(node, plan) if choose else plan)
            outputs = [shared.setdefault(each, each) for each in step.outputs]
            step = known[key] = step._replace(outputs=outputs)
        specs.update(zip(node.outputs, step.outputs, strict=True))
        steps.append(Scheduled(node, *step[1:]))
    if shapes:
        _require_known_sharing(graph, steps)
    return Schedule(graph, steps, specs, graph.owners({x.node for x in steps if x.fills}), shapes)


def _require_known_sharing(graph: Graph, steps: Sequence[Scheduled]) -> None:
    """A reshape that copies at the example's lengths may give a view at others."""
    owners, written_later = graph.owners(), set[Slot]()
    for step in reversed(steps):
        node = step.node
        if node.op.may_copy and not step.offsets and owners[node.outputs[0]] in written_later:
            raise Unsupported("whether a write goes through this reshape depends on the lengths")
        written_later.update(owners.get(slot, slot) for slot in node.written)


def _for_all_lengths(node: Node, inputs: Sequence[Any], shapes: SymbolicShapes) -> Scheduled:
    """The step for the example, whose kernel or view is then worked out with the lengths free."""
    (op, attributes), body = node.call, region_of(node)
    given = {**attributes, "body": None} if body else dict(attributes)
    is_free = bool(body or lengths_in(given) or lengths_in(dict(node.attrs)))
    examples = attributes_at(node, example)
    sized = node.renamed(
        {x: Slot(example(x.spec)) for x in node.outputs},
        None if body else example(dict(node.attrs)),
    )
    step = _scheduled(sized, plan := plan_for(op, example([*inputs]), examples))
    outputs = [
        spec_in_order(slot.spec, spec.order)
        if spec.stype is DENSE and spec.device is Device.CPU
        else spec
        for slot, spec in zip(node.outputs, step.outputs, strict=True)
    ]
    made = step._replace(
        node=node, outputs=outputs, offsets=(), launches=None, has_free_attributes=is_free
    )
    with suppress(OpswitchError, TypeError, AttributeError), shapes.fixing_none():
        if step.offsets:
            views = as_outputs(
                node.op, node.op.body(Located(inputs[0]), **node.attrs), len(outputs), ""
            )
            return made._replace(outputs=[x.spec for x in views], offsets=[x.offset for x in views])
        if step.launches:
            prepared = plan.kernel.function(*inputs, **{**plan.request.attrs, **given})
            is_alike = prepared.overwrites == plan.prepared.overwrites  # type: ignore[union-attr]
            if is_alike and not prepared.needs_moderate:
                outputs = [*map(spec_in_order, outputs, prepared.orders)]
                return made._replace(outputs=outputs, launches=prepared.launches)
    return made


def _scheduled(node: Node, plan: Plan) -> Scheduled:
    decision, request, op = plan.decision, plan.request, plan.request.op
    stypes, is_on_cpu = set(decision.out_stypes), request.device is Device.CPU
    fills = bool(plan.prepared and is_on_cpu and stypes == {DENSE} and not node.has_effects)
    fills &= not op.returns_view or decision.code is not None
    runs_body = request.all_dense and stypes <= {DENSE} and plan.kernel is op.kernels[-1]
    bindable = fills and decision.mode is not FALLBACK and not node.runtime
    if (found := _outputs.get(plan)) is None:
        may_view = op.returns_view and is_on_cpu and request.all_dense and DENSE in stypes
        found = _views(node, plan) if may_view and not plan.prepared else (_results(node, plan), ())
        if op.built_in and not node.runtime:
            _outputs[plan] = found
    launches = plan.prepared.launches if plan.prepared and bindable else None
    return Scheduled(node, plan, fills, runs_body, bindable, *found, launches)


def _results(node: Node, plan: Plan) -> list[Spec]:
    request, specs = plan.request, []
    like = [each for each in request.present if each.stype is DENSE]
    for at, (slot, stype) in enumerate(zip(node.outputs, plan.decision.out_stypes, strict=True)):
        spec = slot.spec
        if stype is not DENSE or request.device is not Device.CPU:
            is_large = any(each.many_values for each in request.present)
            specs.append(Spec(spec.shape, spec.dtype, stype, spec.device, many_values=is_large))
            continue
        # NumPy gives a result the order of inputs of its shape. One that differs is copied.
        orders = (each.order for each in like if each.shape == spec.shape)
        order = plan.orders[at] if plan.prepared else next(orders, row_major(spec.ndim))
        specs.append(spec_in_order(spec, order))
    return specs


def _views(node: Node, plan: Plan) -> tuple[list[Spec], list[int]]:
    """The specs and offsets of views, found by taking them of zeros with the input's strides."""
    runtime = {k: 1.0 if isinstance(v, Argument) else v for k, v in node.runtime.items()}
    stand_ins: list[Any] = [spec and zeros_like_spec(spec) for spec in plan.request.specs]
    with hooks.unwatched(), np.errstate(all="ignore"):
        result = node.op.body(*stand_ins, **node.attrs, **runtime)
    views = [*map(np.asarray, as_outputs(node.op, result, len(node.outputs), "the body"))]
    # Which elements a view has may depend on the values of other inputs.
    is_sure = node.op.built_in and len(stand_ins) == 1 and not runtime
    is_sure = is_sure and all(np.may_share_memory(view, stand_ins[0]) for view in views)
    offsets = [address_of(view) - address_of(stand_ins[0]) for view in views if is_sure]
    return [Spec(view.shape, view.dtype, strides=view.strides) for view in views], offsets
