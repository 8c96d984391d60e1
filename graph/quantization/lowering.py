"""Rewriting a fused graph into int8 operators, as an `Int8Plan` says."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from opswitch.graph.captures import Captures
from opswitch.graph.ir import Graph, Node, Slot
from opswitch.graph.quantization.grids import Grid, spread
from opswitch.graph.quantization.planning import (
    CONVOLUTIONS,
    LAYERS,
    SCALE_FREE,
    Int8Plan,
    has_channels_last,
    named_inputs,
)
from opswitch.graph.quantization.weights import Limit, Rounded, rounded
from opswitch.graph.tracing import GraphValue, Tracer
from opswitch.operators.int8 import (
    LARGEST_WEIGHT,
    adds_in_pairs,
    int8_convolution,
    int8_fully_connected,
    int8_pooling,
    int8_quantize,
    largest_weight,
)
from opswitch.storage.casts import constant
from opswitch.storage.layout import Array

_LAYER_ATTRIBUTES = ("stride", "dilate", "pad", "num_group", "flatten", "act", "alpha", "beta")


def lower(plan: Int8Plan, captures: Captures) -> Graph:
    return _Lowering(plan, captures).run()


class _Lowering:
    def __init__(self, plan: Int8Plan, captures: Captures) -> None:
        self.plan, self.tracer = plan, Tracer(captures)
        # The values that exist only in 8 bits, and 8-bit copies of float32 ones, by grid size.
        self.held: dict[Slot, GraphValue] = {}
        self.copies: dict[tuple[Slot, int], GraphValue] = {}

    def run(self) -> Graph:
        graph = self.plan.graph
        with self.tracer.recording():
            for node in graph.nodes:
                if why := self.plan.obstacles.get(node):
                    self._keep(node, why)
                elif node.op.name in LAYERS:
                    self._layer(node)
                elif self.held.keys().isdisjoint(node.reads()):
                    self._keep(node, "its input is float32")
                else:
                    self._carrier(node)
        constants = {**graph.constants, **self.tracer.constants}
        return attrs.evolve(graph, nodes=tuple(self.tracer.nodes), constants=constants).pruned()

    def _keep(self, node: Node, why: str) -> None:
        dtype = node.outputs[0].spec.dtype if node.outputs else "as it is"
        self.tracer.nodes.append(
            attrs.evolve(node, note=_joined(f"stays {dtype}: {why}", node.note))
        )

    def _amend(self, source: Node, **changes: Any) -> None:
        """Make the call just traced part of what `source` has become."""
        nodes = self.tracer.nodes
        nodes[-1] = attrs.evolve(nodes[-1], name=source.name, settings=source.settings, **changes)

    def _in_bytes(self, slot: Slot, grid: Grid, reader: Node) -> GraphValue:
        if slot in self.held:
            return self.held[slot]
        key = slot, len(grid.steps)
        if key not in self.copies:
            quantize: Callable[..., Any] = int8_quantize
            value = GraphValue(self.tracer, slot)
            self.copies[key] = quantize(value, _vector(1 / grid.steps), dtype=grid.dtype)
            self._amend(reader)
        return self.copies[key]

    def _carrier(self, node: Node) -> None:
        grids, result = self.plan.grids, node.outputs[0]
        sources = list(node.reads())
        inputs: list[Any] = [self._in_bytes(slot, grids[slot], node) for slot in sources]
        op, given = node.op.operator, dict(node.attrs)
        if node.op.name == "Pooling":
            op = int8_pooling
            del given["p_value"]
            if given["pool_type"] == "avg":
                ratio = grids[sources[0]].steps / grids[result].steps
                inputs.append(_vector(spread(ratio, result.spec.shape[1])))
        self.held[result] = op(*inputs, **given)
        self._amend(node, members=node.members, note=node.note)

    def _layer(self, node: Node) -> None:
        plan, inputs, result = self.plan, named_inputs(node), node.outputs[0]
        grid, weights = self._weights(node)
        data, filters = self._in_bytes(inputs["data"], grid, node), len(weights.scale)
        bias = plan.graph.constants[inputs["bias"]].ravel() if "bias" in inputs else 0
        reader = plan.float_readers.get(result)
        target = None if reader else plan.grids.get(result)
        steps = spread(target.steps, filters) if target else np.ones(filters)

        # The sum and the activation work in `units`, and `factor` takes the result on to `steps`.
        units, extra = np.ones(filters), {}
        if (addend := inputs.get("addend")) in self.held:
            units, extra["addend"] = spread(plan.grids[addend].steps, filters), self.held[addend]
        elif addend:
            extra["addend"] = GraphValue(self.tracer, addend)
        elif node.attrs.get("act") in SCALE_FREE:
            units = steps
        if "slopes" in inputs:
            extra["slopes"] = GraphValue(self.tracer, inputs["slopes"])

        op: Callable[..., Any]
        op = int8_convolution if node.op.name in CONVOLUTIONS else int8_fully_connected
        made = op(
            data,
            weights.weight,
            _vector(weights.scale / units),
            _vector((bias - weights.drift) / units),
            None if np.array_equal(units, steps) else _vector(units / steps),
            dtype=target.dtype if target else "float32",
            **extra,
            **{name: node.attrs[name] for name in _LAYER_ATTRIBUTES if name in node.attrs},
        )
        if target:
            self.held[result] = made
            self._amend(node, members=node.members, note=node.note)
        else:
            note = _joined(f"int8, with a float32 result for {reader or 'its readers'}", node.note)
            self._amend(node, members=node.members, note=note, outputs=node.outputs)

    def _weights(self, node: Node) -> tuple[Grid, Rounded]:
        """The grid on which the layer reads its input, and its weights for that grid."""
        plan, inputs = self.plan, named_inputs(node)
        grid, seen = plan.grids[inputs["data"]], plan.seen[inputs["data"]]
        if has_channels_last(node):
            seen = seen.pooled()
            grid = grid if len(grid.steps) == 1 else seen.grid()
        weight, groups = plan.graph.constants[inputs["weight"]], node.attrs.get("num_group", 1)
        largest = largest_weight()
        paired = largest < LARGEST_WEIGHT and adds_in_pairs(grid.dtype, weight.shape, groups)
        limit = Limit(LARGEST_WEIGHT if paired else largest, paired)
        return grid, rounded(weight, groups, grid.steps, seen, limit)


def _vector(values: Array) -> Array:
    vector: Array = constant(values.astype(np.float32))
    return vector


def _joined(*notes: str | None) -> str:
    return "; ".join(filter(None, notes))
