"""Rewriting a fused graph into int8 operators, as an `Int8Plan` says."""

from collections.abc import Callable, Set
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch.settings import overriding
from opswitch.graph.ir import Graph, Node, Slot
from opswitch.graph.passes.writes import without_needless_writes
from opswitch.graph.quantization.naming import Calibration, by_slot, value_names
from opswitch.graph.quantization.planning import (
    Int8Plan,
    clips_from_zero,
    named_inputs,
    works_in_any_units,
)
from opswitch.graph.quantization.scales import Scale, spread
from opswitch.graph.quantization.weights import Limit, Rounded, rounded
from opswitch.graph.tracing.tracer import GraphValue, Tracer, labelled
from opswitch.operators.fused.int8 import (
    LARGEST_WEIGHT,
    adds_in_pairs,
    int8_quantize,
    largest_weight,
)
from opswitch.registry import table
from opswitch.storage import Array
from opswitch.storage.casts import constant


def to_int8(graph: Graph, traced: Graph, calibration: Calibration) -> Graph:
    """`graph` is `traced` after folding and fusion, which keep the slots that they do not drop."""
    names = value_names(traced, calibration.weights)
    observed = by_slot(calibration.observed, names, graph)
    fragile = by_slot(calibration.fragile, names, graph)
    excluded = _steps_named(calibration.excluded, without_needless_writes(traced), graph)
    return _Lowering(Int8Plan(graph, observed, fragile, excluded)).run()


def _steps_named(names: Set[str], graph: Graph, fused: Graph) -> set[Node]:
    """The steps of `fused` that stand for a node of `graph` with one of these names."""
    makers = {slot: node for node in fused.nodes for slot in node.outputs}
    readers, steps = graph.readers(), {node for node in fused.nodes if node.name in names}
    for slot in (slot for node in graph.nodes if node.name in names for slot in node.outputs):
        # Inside a chain, each result has one reader.
        while slot not in makers and readers[slot] and readers[slot][0].outputs:
            slot = readers[slot][0].outputs[0]
        steps.update([makers[slot]] if slot in makers else [])
    return steps


class _Lowering:
    def __init__(self, plan: Int8Plan) -> None:
        self.plan, self.tracer = plan, Tracer()
        # The values that exist only in 8 bits, and 8-bit copies of float32 ones.
        self.held: dict[Slot, GraphValue] = {}
        self.copies: dict[tuple[Slot, int, bool], GraphValue] = {}

    def run(self) -> Graph:
        graph = self.plan.graph
        with self.tracer.recording():
            for node in graph.nodes:
                with overriding(node.settings), labelled(name=node.name, source=node.source):
                    if why := self.plan.obstacles.get(node):
                        self._keep(node, why)
                    elif node.op.int8_layer:
                        self._layer(node)
                    elif self.held.keys().isdisjoint(node.reads()):
                        self._keep(node, "its input is float32")
                    else:
                        self._form(node)
        return self.tracer.in_place_of(graph).pruned()

    def _keep(self, node: Node, why: str) -> None:
        dtype = node.outputs[0].spec.dtype if node.outputs else "as it is"
        self.tracer.nodes.append(
            attrs.evolve(node, note=_joined(f"stays {dtype}: {why}", node.note))
        )

    def _stand_for(self, source: Node, **changes: Any) -> None:
        """Make the call just traced the step that `source` has become."""
        changes = {"members": source.members, "note": source.note} | changes
        self.tracer.nodes[-1] = attrs.evolve(self.tracer.nodes[-1], **changes)

    def _in_bytes(self, slot: Slot, scale: Scale) -> GraphValue:
        key = slot, len(scale.steps), scale.features
        if slot not in self.held and key not in self.copies:
            quantize: Callable[..., Any] = int8_quantize
            value = GraphValue(self.tracer, slot)
            self.copies[key] = quantize(
                value, _vector(1 / scale.steps), dtype=scale.dtype, axis=-1 if scale.features else 1
            )
        return self.held[slot] if slot in self.held else self.copies[key]

    def _form(self, node: Node) -> None:
        made = self.plan.form(node, lambda slot: self._in_bytes(slot, self.plan.scales[slot]))
        self.held[node.outputs[0]] = made.values
        if self.tracer.nodes[-1].name == node.name:
            self._stand_for(node)

    def _layer(self, node: Node) -> None:
        plan, inputs, result = self.plan, named_inputs(node), node.outputs[0]
        filters = inputs["weight"].spec.shape[0]
        bias = np.ravel(plan.graph.constants.get(inputs.get("bias"), np.zeros(filters)))  # type: ignore[arg-type]
        scale, weights = self._weights(node, bias)
        data = self._in_bytes(inputs["data"], scale)
        reader = plan.float_readers.get(result)
        target = None if reader else plan.scales.get(result)
        steps = spread(target.steps, filters) if target else np.ones(filters)
        if target and clips_from_zero(node):
            # The scale ends where the clip does or before, so saturating clips already.
            node = attrs.evolve(node, attrs={**node.attrs, "act": "relu", "beta": 0.0})

        # The sum and the activation work in `units`, and `factor` takes the result on to `steps`.
        units, extra = np.ones(filters), {}
        if (addend := inputs.get("addend")) in self.held:
            units, extra["addend"] = spread(plan.scales[addend].steps, filters), self.held[addend]
        elif addend:
            extra["addend"] = GraphValue(self.tracer, addend)
        elif works_in_any_units(node):
            units = steps
        if "slopes" in inputs:
            extra["slopes"] = GraphValue(self.tracer, inputs["slopes"])

        op = table.built_in(str(node.op.int8_layer))
        assert op is not None
        shared = op.schema.attributes.keys() & node.attrs.keys()
        made = op.operator(
            data,
            weights.weight,
            _vector(weights.scale / units),
            _vector((bias - weights.drift) / units),
            None if np.array_equal(units, steps) else _vector(units / steps),
            dtype=target.dtype if target else "float32",
            **extra,
            **{name: node.attrs[name] for name in shared},
        )
        if target:
            self.held[result] = made
            self._stand_for(node)
        else:
            note = _joined(f"int8, with a float32 result for {reader or 'its readers'}", node.note)
            self._stand_for(node, note=note, outputs=node.outputs)

    def _weights(self, node: Node, bias: Array) -> tuple[Scale, Rounded]:
        """The scale on which the layer reads its input, and its weights for that scale."""
        plan, inputs = self.plan, named_inputs(node)
        scale, seen = plan.input_of(node)
        weight, groups = plan.graph.constants[inputs["weight"]], node.attrs.get("num_group", 1)
        largest = largest_weight()
        paired = largest < LARGEST_WEIGHT and adds_in_pairs(scale.dtype, weight.shape, groups)
        limit = Limit(LARGEST_WEIGHT if paired else largest, paired)
        return scale, rounded(weight, groups, scale.steps, seen, limit, bias)


def _vector(values: Array) -> Array:
    vector: Array = constant(values.astype(np.float32))
    return vector


def _joined(*notes: str | None) -> str:
    return "; ".join(filter(None, notes))
