"""Deciding which steps of a fused graph run in int8, and on what scale each value lies."""

import math
from collections.abc import Callable, Mapping, Set

import numpy as np

from opswitch.graph.ir import Graph, Node, Slot
from opswitch.graph.quantization.scales import Observed, Scale, spread
from opswitch.graph.tracing.tracer import GraphValue, Tracer
from opswitch.graph.tracing.work import products
from opswitch.operators.fused.int8 import MAX_PRODUCTS
from opswitch.operators.nn.nonlinearities import NONLINEARITIES
from opswitch.registry.facts import Int8
from opswitch.runtime.errors import DispatchError, Unsupported
from opswitch.storage import DENSE, Array, Device, Spec
from opswitch.storage.lengths import lengths_in
from opswitch.storage.magnitude import is_moderate

# A layer stays float32 if it has under this share of the model's products, so that int8 would save
# next to nothing, and its typical input channel spans fewer than this many steps of its scale.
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
    """Whether it is a FullyConnected whose features do not start at axis 1, as scales do."""
    return named_inputs(layer)["weight"].spec.ndim == 2 != layer.outputs[0].spec.ndim


def reads_features(layer: Node) -> bool:
    """Whether it also multiplies along the last axis alone, as in a transformer."""
    return has_channels_last(layer) and layer.outputs[0].spec.ndim > 2


def works_in_any_units(layer: Node) -> bool:
    act = layer.attrs.get("act")
    return act is None or (act in NONLINEARITIES and NONLINEARITIES[act].homogeneous)


def clips_from_zero(layer: Node) -> bool:
    return layer.attrs.get("act") == "clip" and layer.attrs["alpha"] == 0 < layer.attrs["beta"]


class Int8Plan:
    """A *layer* multiplies in int8. An operator with an int8 *form* passes 8-bit values on.

    scales: for each value that could be held in 8 bits, how.
    obstacles: for each node that cannot run in int8, why.
    float_readers: for each value that must be made in float32, what needs that.
    """

    def __init__(
        self,
        graph: Graph,
        seen: Mapping[Slot, Observed],
        fragile: Mapping[Slot, float],
        excluded: Set[Node],
    ) -> None:
        self.graph, self._fragile = graph, fragile
        self.observed = {slot: _fitted(each, slot) for slot, each in seen.items()}
        self._features = {slot: each.features for slot, each in seen.items()}
        self.scales = {
            slot: each.scale() for slot, each in self.observed.items() if not each.problem()
        }
        self.obstacles: dict[Node, str] = {}
        self.float_readers = dict.fromkeys(graph.outputs, "the caller")
        self._owners, self._written = graph.owners(), graph.written()
        self._products = sum(products(node) for node in graph.nodes if node.op.int8_layer)
        for node in graph.nodes:
            why = "it is excluded" if node in excluded else self._obstacle(node)
            if why:
                self.obstacles[node] = why
            elif node.op.int8_layer and node.outputs[0] in self.scales:
                self.scales[node.outputs[0]] = self._scale_after(node)
        self._find_float_readers()

    def _scale_after(self, layer: Node) -> Scale:
        seen = self.observed[layer.outputs[0]]
        scale = (seen.pooled() if has_channels_last(layer) else seen).scale()
        if not clips_from_zero(layer):
            return scale
        return scale._replace(steps=np.minimum(scale.steps, layer.attrs["beta"] / 255))

    def input_of(self, layer: Node) -> tuple[Scale, Observed]:
        """The scale on which a layer reads its data, and what was seen of that."""
        data = layer.reads()[0]
        scale, seen = self.scales[data], self.observed[data]
        if not has_channels_last(layer):
            return scale, seen
        if (features := self._features.get(data)) and features.low.shape == data.spec.shape[-1:]:
            return features.smoothed_scale(), features
        return scale if len(scale.steps) == 1 else seen.pooled().scale(), seen.pooled()

    def _find_float_readers(self) -> None:
        for node in reversed(self.graph.nodes):
            reader = self.float_readers.get(node.outputs[0]) if node.outputs else None
            if node.call.op.int8_form and reader:
                self.obstacles.setdefault(node, f"{reader} needs its result in float32")
            for slot in self._needed_as_floats(node):
                self.float_readers.setdefault(slot, node.name)

    def _needed_as_floats(self, node: Node) -> list[Slot]:
        if node in self.obstacles:
            return node.reads()
        if node.call.op.int8_form:
            return []
        inputs, needed = named_inputs(node), []
        if self.input_of(node)[0] is not self.scales[inputs["data"]]:
            needed.append(inputs["data"])
        addend = inputs.get("addend")
        if addend and (not works_in_any_units(node) or addend in self._fragile):
            needed.append(addend)
        return needed

    def _obstacle(self, node: Node) -> str | None:
        if (
            not (node.op.int8_layer or node.call.op.int8_form)
            or len(node.outputs) != 1
            or node.runtime
        ):
            return "it has no int8 form"
        slots = *node.reads(), *node.outputs
        if node.has_effects or any(self._owners.get(s, s) in self._written for s in slots):
            return "one of its arrays is changed in place"
        if odd := next((slot for slot in slots if not is_plain(slot)), None):
            return f"only dense float32 arrays with elements are quantized, not {odd.spec}"
        for slot in node.reads()[: 1 if node.op.int8_layer else None]:
            if (
                problem := self.observed[slot].problem()
                if slot in self.observed
                else "was not calibrated"
            ):
                return f"its input {problem}"
        return self._unfit_layer(node) if node.op.int8_layer else self._try_form(node)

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
        seen = self.input_of(node)[1]
        span = np.median(seen.peaks / seen.scale().steps)
        if span < _COARSE_STEPS and products(node) < _CHEAP_SHARE * self._products:
            return f"it is cheap, and its typical input would span only {span:.0f} steps of 8 bits"
        return None

    def _try_form(self, node: Node) -> str | None:
        """Trace the form to learn its result's scale, or why it declines."""
        if lengths_in([slot.spec.shape[1:2] for slot in (*node.reads(), *node.outputs)]):
            return "its channels are a free length"
        tracer = Tracer()
        specs = {slot: Spec(slot.spec.shape, self.scales[slot].dtype) for slot in node.reads()}
        try:
            with tracer.recording():
                made = self.form(node, lambda slot: GraphValue(tracer, Slot(specs[slot])))
        except Unsupported as why:
            return str(why).removeprefix(f"{why.operator}: ")
        self.scales[node.outputs[0]] = Scale(np.ravel(made.steps), made.values.dtype.name)
        return None

    def form(self, node: Node, values_of: Callable[[Slot], GraphValue]) -> Int8:
        """Call the node's int8 form."""
        assert node.call.op.int8_form is not None
        result, steps = node.outputs[0], None
        inputs = [s and Int8(values_of(s), _per_channel(self.scales[s], s)) for s in node.inputs]
        if result in self.observed and not self.observed[result].problem():
            dtype = self.scales[node.reads()[0]].dtype
            steps = _per_channel(self.observed[result].scale(dtype), result)
        made = node.call.op.int8_form(steps, *inputs, **node.call.attrs)
        is_int8 = isinstance(made, Int8) and isinstance(made.values, GraphValue)
        if not (
            is_int8
            and (made.values.shape, made.values.dtype.itemsize) == (result.spec.shape, 1)
            and np.size(made.steps) in (1, *result.spec.shape[1:2])
        ):
            raise DispatchError(
                f"{node.call.op.name}: its int8 form must return an Int8 of shape "
                f"{result.spec.shape}, with a step for each channel, got {made!r}"
            )
        return Int8(*made)


def _per_channel(scale: Scale, slot: Slot) -> Array:
    return spread(scale.steps, math.prod(slot.spec.shape[1:2]))


def _fitted(seen: Observed, slot: Slot) -> Observed:
    """Where axis 1 is not as long as in calibration, it does not count channels."""
    return seen if slot.spec.shape[1:2] == seen.low.shape else seen.pooled()
