"""Finding the few values whose rounding causes most of a model's error, by trying it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.compiled import Compiled
from opswitch.graph.folding import Folded
from opswitch.graph.ir import Graph, Slot
from opswitch.graph.program import Step
from opswitch.graph.quantization.calibration import Example, Variant
from opswitch.graph.quantization.grids import Grid, Seen
from opswitch.graph.quantization.planning import LAYERS, Int8Plan, named_inputs, products
from opswitch.storage.layout import Array
from opswitch.storage.tensors import Tensor

# A value is fragile if its share of the squared error is this many times both an even share and
# its readers' share of the products. So at most the inverse of this leaves int8.
_TIMES_ITS_SHARE = 4
# Nor is it, unless rounding it moves the result by this share of its standard deviation.
_LEAST_ERROR = 0.01


def fragile_values(
    model: Compiled, seen: Mapping[str, Seen], examples: Sequence[Example]
) -> dict[str, float]:
    """The values to keep in float32, by lineage, with the relative error that each would cause."""
    trial = _Trial(model, seen)
    with hooks.unwatched(), np.errstate(all="ignore"):
        exact = trial.results(examples, ())

        def squared_error(keys: Sequence[str]) -> float:
            return max(map(_squared_error, trial.results(examples, keys), exact), default=0.0)

        keys = list(trial.costs)
        if len(keys) <= _TIMES_ITS_SHARE:
            return {}
        total, work = squared_error(keys), trial.costs.total()
        least = max(_TIMES_ITS_SHARE * total / len(keys), _LEAST_ERROR**2)

        # Squared errors add up, so a group with a small one holds no fragile value.
        def search(group: Sequence[str], error: float) -> Iterator[tuple[str, float]]:
            if not error > least:
                return
            if len(group) > 1:
                for half in (group[: len(group) // 2], group[len(group) // 2 :]):
                    yield from search(half, squared_error(half))
            elif error / total > _TIMES_ITS_SHARE * trial.costs[group[0]] / work:
                yield group[0], error**0.5

        return dict(search(keys, total))


def _squared_error(result: Array, wanted: Array) -> float:
    """Against the variance, since logits often share a large offset that means nothing."""
    variance = wanted.var() if wanted.size else 0
    return float(np.square(result - wanted).mean() / variance) if variance else 0.0


class _Trial(Variant):
    """Runs the model in float32, with chosen inputs of its layers rounded as int8 would."""

    def __init__(self, model: Compiled, seen: Mapping[str, Seen]) -> None:
        super().__init__(model, tune=False)
        self._seen = seen
        self._grids: dict[Slot, Grid] = {}
        #: For each value that can be rounded, the products of the layers that multiply it.
        self.costs: Counter[str] = Counter()

    def _optimized(self, graph: Graph, folded: list[Folded]) -> Graph:
        fused = self._fused(graph, folded)
        plan = Int8Plan(fused, self._by_slot(self._seen, fused), {}, set())
        for node in fused.nodes:
            if node.op.name in LAYERS and node not in plan.obstacles:
                for role, slot in named_inputs(node).items():
                    if slot in plan.grids and slot in self._keys:
                        self._grids[slot] = plan.grids[slot]
                        self.costs[self._keys[slot]] += products(node) * (role == "data")
        return fused

    def results(self, examples: Sequence[Example], rounded: Sequence[str]) -> list[Array]:
        """For each dense output of floats, its elements from all the examples."""
        outputs = zip(*(self._run(example, rounded) for example in examples), strict=False)
        return [np.concatenate(parts, axis=None, dtype=np.float64) for parts in outputs]

    def _run(self, example: Example, rounded: Sequence[str]) -> list[Array]:
        leaves, structure = example.copy()
        program = self._find(leaves, structure).program
        steps = program.schedule.steps

        def visit(position: int, inputs: list[Tensor], runtime: Any, run: Step) -> None:
            for slot, array in zip(steps[position].node.inputs, inputs, strict=True):
                if slot in self._grids and self._keys[slot] in rounded and array.flags.writeable:
                    self._grids[slot].round(array)
            run()

        results = program.walk(leaves, visit)
        return [each for each in results if type(each) is np.ndarray and each.dtype.kind == "f"]
