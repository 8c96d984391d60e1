"""`quantize`: a compiled function whose convolutions and FullyConnected layers run in int8."""

from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import numpy as np

from opswitch.graph.compiled import Compiled
from opswitch.graph.folding import Folded
from opswitch.graph.ir import Graph, Node
from opswitch.graph.quantization.calibration import Variant, calibrate
from opswitch.graph.quantization.grids import Seen
from opswitch.graph.quantization.lowering import lower
from opswitch.graph.quantization.planning import Int8Plan
from opswitch.graph.quantization.sensitivity import fragile_values
from opswitch.operators.int8 import NotFinite
from opswitch.storage.errors import InvalidOption, InvalidType, nearest


class Quantized(Variant):
    """Each signature's graph is fused as usual, and then rewritten for the values in `seen`."""

    def __init__(
        self,
        model: Compiled,
        seen: Mapping[str, Seen],
        fragile: Mapping[str, float],
        excluded: Set[str],
    ) -> None:
        super().__init__(model, model._tune)
        self._model, self._seen, self._fragile, self._excluded = model, seen, fragile, excluded
        self._has_effects = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        except NotFinite:
            # Running again would repeat the writes that were already made.
            if self._has_effects:
                raise
        return self._model(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Quantized, (self._model, self._seen, self._fragile, self._excluded)

    def __repr__(self) -> str:
        return super().__repr__().replace("compiled", "quantized", 1)

    def _optimized(self, graph: Graph, folded: list[Folded]) -> Graph:
        self._has_effects |= any(node.has_effects for node in graph.nodes)
        fused = self._fused(graph, folded)
        seen, fragile = self._by_slot(self._seen, fused), self._by_slot(self._fragile, fused)
        plan = Int8Plan(fused, seen, fragile, _steps_named(self._excluded, graph, fused))
        return lower(plan, self._captures)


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


def quantize(
    model: Callable[..., Any], batches: Iterable[Any], *, exclude: Iterable[str] = ()
) -> Compiled:
    """A copy of `model` that runs its convolutions and FullyConnected layers in int8.

    `model` is a compiled function, a loaded checkpoint or a function of operator calls. It is run
    on `batches`, each an array or a tuple or dict of inputs, to learn the range of its values.
    Later values outside those ranges saturate. `exclude` names steps, as `plan` prints them, that
    stay float32.
    """
    if not callable(model):
        raise InvalidType(f"quantize: 'model' must be a function or a loaded model, got {model!r}")
    if isinstance(model, Quantized):
        model = model._model
    original = model if isinstance(model, Compiled) else Compiled(model)
    names = list(exclude) if np.iterable(exclude) and not isinstance(exclude, str) else [exclude]
    if not all(isinstance(name, str) for name in names):
        raise InvalidOption(f"quantize: 'exclude' must hold names of layers, got {exclude!r}")
    excluded = frozenset(map(str, names))
    calibrator = calibrate(original, batches)
    if unknown := sorted(excluded - calibrator.names):
        raise InvalidOption(
            f"quantize: 'exclude' must hold names that plan() prints, got {unknown[0]!r}."
            + nearest(unknown[0], calibrator.names)
        )
    fragile = fragile_values(original, calibrator.seen, calibrator.examples)
    return Quantized(original, calibrator.seen, fragile, excluded)
