"""Running a model on the user's batches, and recording the values that could become int8."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import attrs
import numpy as np

from opswitch.dispatch.settings import config
from opswitch.graph.compile.programs import Programs
from opswitch.graph.execution.schedule import Schedule, schedule
from opswitch.graph.ir import Graph, Slot
from opswitch.graph.passes.folding import ConstantFolding
from opswitch.graph.passes.fusion import fuse
from opswitch.graph.passes.writes import settle_writes
from opswitch.graph.quantization.naming import value_names, weights_of
from opswitch.graph.quantization.planning import is_plain, reads_features
from opswitch.graph.quantization.scales import Observed
from opswitch.graph.tracing import trees
from opswitch.graph.tracing.arguments import is_array
from opswitch.graph.tracing.function import TracedFunction
from opswitch.graph.tracing.recording import Call
from opswitch.graph.tracing.tracer import GraphValue, Tracer
from opswitch.operators.fused.int8 import int8_statistics
from opswitch.runtime.errors import InvalidType, InvalidValue, citing
from opswitch.storage import Array
from opswitch.storage.tensors import as_tensor, buffers

# One batch in this many is kept, up to a few, so that trials cost less than calibration does.
_KEEP_EVERY, _MOST_KEPT = 8, 4


class Example(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copy(self) -> "Example":
        leaves, structure = trees.flatten((self.args, self.kwargs))
        copies = [deepcopy(leaf) if is_array(leaf) else leaf for leaf in leaves]
        return Example(*trees.unflatten(structure, copies))


class Observer:
    """Runs the function unfused, so that what it learns holds however the graph is fused later."""

    def __init__(self, function: TracedFunction) -> None:
        self._function, self._fold = function, ConstantFolding()
        self._programs = Programs(function, self._schedule)
        self._names: WeakKeyDictionary[Slot, str] = WeakKeyDictionary()
        self.weights: dict[Hashable, None] = {}
        self.observed: dict[str, Observed] = {}
        self.node_names: set[str] = set()
        self.examples: list[Example] = []

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], keep: bool) -> None:
        example = Example(*self._function.parameters.checked(args, kwargs))
        if keep and len(self.examples) < _MOST_KEPT:
            self.examples.append(example.copy())
        found = self._programs.find(Call(self._function.fn, *example))
        graph = found.program.schedule.graph
        results = dict(zip(graph.outputs, found.run(), strict=True))
        seen: dict[Slot, Observed] = {}
        for node in graph.nodes:
            if node.op.operator is int8_statistics and (slot := node.inputs[0]):
                new = _observed(results[node.outputs[0]], slot)
                is_last = node.attrs["axis"] == -1
                seen[slot] = seen[slot]._replace(features=new) if is_last else new
        for slot, new in seen.items():
            name = self._names[slot]
            self.observed[name] = self.observed[name].merged(new) if name in self.observed else new

    def _schedule(self, traced: Graph, leaves: Sequence[Any]) -> Schedule:
        self.weights |= dict.fromkeys(weights_of(traced))
        self._names.update(value_names(traced, list(self.weights)))
        graph = self._fold(settle_writes(traced))
        self.node_names.update(node.name for node in graph.nodes)
        return schedule(_with_statistics(graph), leaves)


def _with_statistics(graph: Graph) -> Graph:
    """Its outputs become reports on each value that an int8 step could read, fused or not."""
    with config(conv_opt=True, fuse_conv_bn=True, fuse_conv_act=True, fuse_conv_sum=True):
        nodes = *graph.nodes, *fuse(graph, quantized=True).nodes
    readers = [node for node in nodes if node.op.int8_layer or node.call.op.int8_form]
    wanted = {slot for node in readers for slot in node.reads() if is_plain(slot)}
    wanted -= graph.constants.keys()
    by_features = {x.inputs[0] for x in readers if x.op.int8_layer and reads_features(x)}
    tracer = Tracer()
    with tracer.recording():
        for node in graph.nodes:
            for slot in filter(wanted.__contains__, node.reads()):
                wanted.remove(slot)
                for axis in (1, -1) if slot in by_features else (1,):
                    int8_statistics(GraphValue(tracer, slot), axis=axis)
            tracer.nodes.append(node)
    reports = [node.outputs[0] for node in tracer.nodes if node.op.operator is int8_statistics]
    return attrs.evolve(tracer.in_place_of(graph), outputs=tuple(reports))


def _observed(report: Array, slot: Slot) -> Observed:
    low, high, mean, magnitude = report[:4].copy()
    covariance = report[4:] if len(report) > 4 else None
    return Observed(low, high, mean, magnitude, slot.spec.size // len(low), covariance)


def observe(function: TracedFunction, batches: Iterable[Any]) -> Observer:
    observer, number = Observer(function), None
    for number, batch in enumerate(_iterate(batches)):
        with citing(f"quantize: calibration batch {number}"), np.errstate(all="ignore"):
            observer.run(*_arguments(batch), keep=number % _KEEP_EVERY == 0)
    if number is None:
        raise InvalidValue("quantize: 'batches' is empty; calibration needs at least one batch")
    return observer


def _iterate(batches: Iterable[Any]) -> Iterator[Any]:
    if is_array(batches) or isinstance(batches, Mapping | str) or not np.iterable(batches):
        raise InvalidType(
            "quantize: 'batches' must be an iterable of batches, such as [x] for the one batch x, "
            f"got {type(batches).__name__}"
        )
    return iter(batches)


def _arguments(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    by_name = dict(batch) if isinstance(batch, Mapping) else {}
    by_position = () if by_name else tuple(batch) if isinstance(batch, tuple | list) else (batch,)
    leaves = trees.flatten((by_position, by_name))[0]
    arrays = [as_tensor(leaf) for leaf in leaves if is_array(leaf)]
    if not arrays:
        raise InvalidType(
            f"it must be an array, or a tuple or dict of inputs, got no array in {batch!r:.60}"
        )
    for array in arrays:
        if 0 in array.shape:
            raise InvalidValue(f"it must not be empty, got an array of shape {array.shape}")
        if not all(np.isfinite(part).all() for part in buffers(array)):
            raise InvalidValue("its values must be finite, got NaN or an infinity")
    return by_position, by_name
