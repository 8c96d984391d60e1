"""Deciding which steps of a fused graph run in int8, and on what grid each value lies."""

import math
from collections.abc import Mapping, Set

import numpy as np

from opswitch.graph.ir import Graph, Node, Slot
from opswitch.graph.quantization.grids import Grid, Seen, spread
from opswitch.operators.int8 import MAX_PRODUCTS
from opswitch.operators.pooling import pooling_window, window_sizes
from opswitch.storage.kinds import DENSE, Device
from opswitch.storage.magnitude import is_moderate

CONVOLUTIONS = ("Convolution", "_fused_Convolution")
LAYERS = (*CONVOLUTIONS, "FullyConnected", "_fused_FullyConnected")
#: For these activations, act(x * c) is act(x) * c, so they can work in any units.
SCALE_FREE = (None, "relu", "leaky", "prelu")

_CARRIERS = ("Pooling", "Concat", "Flatten", "Reshape")
# A layer stays float32 if it has under this share of the model's products, so that int8 would save
# next to nothing, and its typical input channel spans fewer than this many steps of its grid.
_CHEAP_SHARE, _COARSE_STEPS = 0.001, 16


def is_plain(slot: Slot) -> bool:
    spec = slot.spec
    on_cpu = spec.stype is DENSE and spec.device is Device.CPU
    return on_cpu and spec.dtype == np.float32 and spec.size > 0 and spec.ndim > 0


def named_inputs(node: Node) -> dict[str, Slot]:
    return {
        name: slot for name, slot in zip(node.op.schema.inputs, node.inputs, strict=True) if slot
    }


def has_channels_last(layer: Node) -> bool:
    """Whether it is a FullyConnected whose features do not start at axis 1, as grids do."""
    return layer.op.name not in CONVOLUTIONS and layer.outputs[0].spec.ndim != 2


class Int8Plan:
    """A *layer* multiplies in int8. A *carrier*, such as pooling, passes int8 values along.

    grids: for each value that could be held in 8 bits, how.
    obstacles: for each node that cannot run in int8, why.
    float_readers: for each value that must be made in float32, what needs that.
    """

    def __init__(
        self,
        graph: Graph,
        seen: Mapping[Slot, Seen],
        fragile: Mapping[Slot, float],
        excluded: Set[Node],
    ) -> None:
        self.graph, self._fragile = graph, fragile
        self.seen = {slot: _fitted(each, slot) for slot, each in seen.items()}
        self.grids = {slot: each.grid() for slot, each in self.seen.items() if not each.problem()}
        self.obstacles: dict[Node, str] = {}
        self.float_readers = dict.fromkeys(graph.outputs, "the caller")
        self._owners, self._written = graph.owners(), graph.written()
        self._products = sum(products(node) for node in graph.nodes if node.op.name in LAYERS)
        for node in graph.nodes:
            why = "it is excluded" if node in excluded else self._obstacle(node)
            if why:
                self.obstacles[node] = why
            elif node.op.name in _CARRIERS:
                self.grids[node.outputs[0]] = self._carried_grid(node)
            elif has_channels_last(node) and node.outputs[0] in self.grids:
                self.grids[node.outputs[0]] = self.seen[node.outputs[0]].pooled().grid()
        self._find_float_readers()

    def _find_float_readers(self) -> None:
        for node in reversed(self.graph.nodes):
            reader = self.float_readers.get(node.outputs[0]) if node.outputs else None
            if node.op.name in _CARRIERS and reader:
                self.obstacles.setdefault(node, f"{reader} needs its result in float32")
            for slot in self._needed_as_floats(node):
                self.float_readers.setdefault(slot, node.name)

    def _needed_as_floats(self, node: Node) -> list[Slot]:
        if node in self.obstacles:
            return list(node.reads())
        if node.op.name in _CARRIERS:
            return []
        inputs, needed = named_inputs(node), []
        if has_channels_last(node) and len(self.grids[inputs["data"]].steps) > 1:
            needed.append(inputs["data"])
        addend = inputs.get("addend")
        if addend and (node.attrs["act"] not in SCALE_FREE or addend in self._fragile):
            needed.append(addend)
        return needed

    def _obstacle(self, node: Node) -> str | None:
        if node.op.name not in (*LAYERS, *_CARRIERS):
            return "it has no int8 form"
        slots = *node.reads(), *node.outputs
        if node.has_effects or any(self._owners.get(s, s) in self._written for s in slots):
            return "one of its arrays is changed in place"
        if odd := next((slot for slot in slots if not is_plain(slot)), None):
            return f"only dense float32 arrays with elements are quantized, not {odd.spec}"
        for slot in list(node.reads())[: 1 if node.op.name in LAYERS else None]:
            if problem := self.seen[slot].problem() if slot in self.seen else "was not calibrated":
                return f"its input {problem}"
        return self._unfit_layer(node) if node.op.name in LAYERS else self._unfit_carrier(node)

    def _unfit_layer(self, node: Node) -> str | None:
        inputs = named_inputs(node)
        for name in sorted(inputs.keys() - {"data", "addend"}, reverse=True):
            if inputs[name] not in self.graph.constants:
                return f"its {name!r} input is not a constant"
            if not is_moderate(self.graph.constants[inputs[name]]):
                return f"its {name!r} input holds NaN, infinite or huge values"
        if math.prod(inputs["weight"].spec.shape[1:]) > MAX_PRODUCTS:
            return f"a sum of more than {MAX_PRODUCTS} products could overflow 32 bits"
        if "slopes" in inputs and has_channels_last(node):
            return "PReLU's channels are not the hidden units"
        if error := self._fragile.get(inputs["data"]):
            return f"rounding its input alone moved the model's result by {error:.1%}"
        seen = self.seen[inputs["data"]]
        span = np.median(seen.peaks / seen.grid().steps)
        if span < _COARSE_STEPS and products(node) < _CHEAP_SHARE * self._products:
            return f"it is cheap, and its typical input would span only {span:.0f} steps of 8 bits"
        return None

    def _unfit_carrier(self, node: Node) -> str | None:
        sources, result = list(node.reads()), node.outputs[0]
        before, after = sources[0].spec.shape, result.spec.shape
        if node.op.name == "Concat":
            if len(after) < 2 or node.attrs["dim"] % len(after) != 1:
                return "it does not join channels"
            mixed = len({self.grids[slot].dtype for slot in sources}) > 1
            return "it joins signed and unsigned values" if mixed else None
        if node.op.name != "Pooling":
            keeps = len(before) > 1 and (after[:2] == before[:2] or after[:-1] == before[:1])
            return None if keeps else "it moves values between channels"
        if node.attrs["pool_type"] not in ("max", "avg"):
            return "only max and average pooling have an int8 form"
        if not window_sizes(pooling_window(before, **node.attrs), with_padding=False).all():
            return "a window lies wholly in the padding"
        return None if result in self.grids else "no calibrated int8 layer reads its result"

    def _carried_grid(self, node: Node) -> Grid:
        sources, result = list(node.reads()), node.outputs[0]
        first = self.grids[sources[0]]
        # Averages are smaller than what they average, so they get a finer grid of their own.
        if node.attrs.get("pool_type") == "avg":
            return self.seen[result].grid(first.dtype)
        steps = [spread(self.grids[slot].steps, slot.spec.shape[1]) for slot in sources]
        return Grid(spread(np.concatenate(steps), result.spec.shape[1]), first.dtype)


def products(layer: Node) -> int:
    return layer.outputs[0].spec.size * math.prod(named_inputs(layer)["weight"].spec.shape[1:])


def _fitted(seen: Seen, slot: Slot) -> Seen:
    """Where axis 1 is not as long as in calibration, it does not count channels."""
    return seen if slot.spec.shape[1:2] == seen.low.shape else seen.pooled()
