"""Finding the few values whose rounding causes most of a model's error, by trying it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.compile.pipeline import Pipeline, applied
from opswitch.graph.compile.programs import Programs
from opswitch.graph.execution.schedule import Schedule, schedule
from opswitch.graph.ir import Graph, Slot
from opswitch.graph.quantization.naming import Calibration, by_slot, value_names
from opswitch.graph.quantization.observers import Example
from opswitch.graph.quantization.planning import Int8Plan, named_inputs
from opswitch.graph.quantization.scales import Scale
from opswitch.graph.tracing.function import TracedFunction
from opswitch.graph.tracing.recording import Call
from opswitch.graph.tracing.work import products
from opswitch.storage import Array, Tensor

# A value is fragile if it causes this many times more of the squared error than the average value
# does, and than its part of the model's multiplications would justify.
_TIMES_ITS_SHARE = 4
# Rounding it must also move the result by this share of its standard deviation.
_LEAST_ERROR = 0.01


def fragile_values(
    function: TracedFunction, calibration: Calibration, examples: Sequence[Example]
) -> dict[str, float]:
    """The values to keep in float32, by name, with the relative error that each would cause."""
    trial = _Trial(function, calibration)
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


class _Trial:
    """Runs the model in float32, with chosen inputs of its layers rounded as int8 would."""

    def __init__(self, function: TracedFunction, calibration: Calibration) -> None:
        self._calibration, self._pipeline = calibration, Pipeline()
        self._programs, self._fn = Programs(function, self._schedule), function.fn
        self._scales: dict[Slot, tuple[str, Scale]] = {}
        #: For each value that can be rounded, the products of the layers that multiply it.
        self.costs: Counter[str] = Counter()

    def _schedule(self, traced: Graph, leaves: Sequence[Any]) -> Schedule:
        graph = applied(self._pipeline.in_float32(for_int8=True), traced)
        names = value_names(traced, self._calibration.weights)
        plan = Int8Plan(graph, by_slot(self._calibration.observed, names, graph), {}, set())
        for node in graph.nodes:
            if node.op.int8_layer and node not in plan.obstacles:
                for role, slot in named_inputs(node).items():
                    if slot in plan.scales and slot in names:
                        scale = plan.input_of(node)[0] if role == "data" else plan.scales[slot]
                        self._scales[slot] = names[slot], scale
                        self.costs[names[slot]] += products(node) * (role == "data")
        return schedule(graph, leaves)

    def results(self, examples: Sequence[Example], rounded: Sequence[str]) -> list[Array]:
        """For each dense output of floats, its elements from all the examples."""
        outputs = zip(*(self._run(example, rounded) for example in examples), strict=False)
        return [np.concatenate(parts, axis=None, dtype=np.float64) for parts in outputs]

    def _run(self, example: Example, rounded: Sequence[str]) -> list[Array]:
        found = self._programs.find(Call(self._fn, *example.copy()))
        steps = found.program.schedule.steps

        def visit(position: int, inputs: list[Tensor], _: object) -> None:
            for slot, array in zip(steps[position].node.inputs, inputs, strict=True):
                name, scale = self._scales.get(slot, (None, None)) if slot else (None, None)
                if scale and name in rounded and array.flags.writeable:
                    scale.round(array)

        results = found.program.run(found.leaves, found.leaves, visit)
        return [each for each in results if type(each) is np.ndarray and each.dtype.kind == "f"]
