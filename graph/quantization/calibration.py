"""Running a model on the user's batches, and recording the values that could become int8."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import attrs
import numpy as np

from opswitch.graph import trees
from opswitch.graph.compiled import Compiled, _flatten, _Trace, is_array
from opswitch.graph.folding import Folded
from opswitch.graph.fusion.matching import fuse
from opswitch.graph.ir import Graph, Slot
from opswitch.graph.quantization.grids import Seen
from opswitch.graph.quantization.lineage import lineage
from opswitch.graph.quantization.planning import is_plain
from opswitch.graph.tracing import GraphValue, Tracer
from opswitch.operators.int8 import int8_statistics
from opswitch.storage.casts import map_buffers
from opswitch.storage.errors import InvalidType, InvalidValue, OpswitchError
from opswitch.storage.layout import Array
from opswitch.storage.tensors import as_tensor, buffers

_MAY_READ_INT8 = frozenset(
    ("Convolution", "FullyConnected", "Pooling", "Concat", "Flatten", "Reshape")
) | {"elemwise_add", "broadcast_add"}
# One batch in this many is kept, up to a few, so that trials cost less than calibration does.
_KEEP_EVERY, _MOST_KEPT = 8, 4

T = TypeVar("T")


class Example(NamedTuple):
    """The validated arguments of one call."""

    leaves: Sequence[Any]
    structure: Any

    def copy(self) -> "Example":
        leaves = [
            map_buffers(leaf, np.copy) if is_array(leaf) and buffers(leaf) else leaf
            for leaf in self.leaves
        ]
        return Example(leaves, self.structure)


class Variant(Compiled):
    """Another compilation of a model, with the same copies of its arrays, that knows its values."""

    def __init__(self, model: Compiled, tune: Any) -> None:
        super().__init__(model._fn, tune)
        self._captures = model._captures
        self._keys: WeakKeyDictionary[Slot, str] = WeakKeyDictionary()

    def _trace(self, leaves: Sequence[Any], structure: Any) -> _Trace:
        trace = super()._trace(leaves, structure)
        self._keys.update(lineage(trace.graph))
        return trace

    def _fused(self, graph: Graph, folded: list[Folded]) -> Graph:
        return self._folder.fold(fuse(graph, self._captures, quantized=True), folded)

    def _by_slot(self, by_key: Mapping[str, T], graph: Graph) -> dict[Slot, T]:
        keys = {slot: self._keys.get(slot) for slot in graph.readers()}
        return {slot: by_key[key] for slot, key in keys.items() if key and key in by_key}


class Calibrator(Variant):
    """Runs the model unfused, so that what it learns holds however the graph is fused later."""

    def __init__(self, model: Compiled) -> None:
        super().__init__(model, tune=False)
        self.seen: dict[str, Seen] = {}
        self.names: set[str] = set()
        self.examples: list[Example] = []

    def observe(self, args: tuple[Any, ...], kwargs: dict[str, Any], keep: bool) -> None:
        given, structure = _flatten(*self._bound(args, kwargs))
        leaves = self._validated(given, dry_run=False)
        if keep and len(self.examples) < _MOST_KEPT:
            self.examples.append(Example(leaves, structure).copy())
        program = self._find(leaves, structure).program
        graph = program.schedule.graph
        results = dict(zip(graph.outputs, program.run(given, leaves), strict=True))
        for node in graph.nodes:
            if node.op.operator is int8_statistics and (slot := node.inputs[0]):
                key, seen = self._keys[slot], _seen(results[node.outputs[0]], slot)
                self.seen[key] = self.seen[key].merged(seen) if key in self.seen else seen

    def _optimized(self, graph: Graph, folded: list[Folded]) -> Graph:
        self.names.update(node.name for node in graph.nodes)
        tracer, watched = Tracer(self._captures), set(graph.constants)
        with tracer.recording():
            for node in graph.nodes:
                for slot in node.reads() if node.op.name in _MAY_READ_INT8 else ():
                    if slot not in watched and is_plain(slot):
                        watched.add(slot)
                        int8_statistics(GraphValue(tracer, slot))
                tracer.nodes.append(node)
        reports = [node.outputs[0] for node in tracer.nodes if node.op.operator is int8_statistics]
        return attrs.evolve(graph, nodes=tuple(tracer.nodes), outputs=tuple(reports))


def _seen(report: Array, slot: Slot) -> Seen:
    low, high, mean, magnitude = report[:4].copy()
    covariance = report[4:] if len(report) > 4 else None
    return Seen(low, high, mean, magnitude, slot.spec.size // len(low), covariance)


def calibrate(model: Compiled, batches: Iterable[Any]) -> Calibrator:
    calibrator, number = Calibrator(model), None
    for number, batch in enumerate(_iterate(batches)):
        try:
            with np.errstate(all="ignore"):
                calibrator.observe(*_arguments(batch), keep=number % _KEEP_EVERY == 0)
        except OpswitchError as error:
            error.args = (f"quantize: calibration batch {number}: {error}",)
            raise
    if number is None:
        raise InvalidValue("quantize: 'batches' is empty; calibration needs at least one batch")
    return calibrator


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
