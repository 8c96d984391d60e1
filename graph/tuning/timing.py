"""Finding the fastest accurate candidate of each step.

Candidates are timed in their place in the graph. Timed alone, one that reads twice the weights
would find them in cache, and look faster than it is in a real run.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from opswitch.dispatch.plan import Plan
from opswitch.graph.execution.program import Program
from opswitch.graph.execution.schedule import Schedule, schedule
from opswitch.graph.ir import Node
from opswitch.graph.tuning.candidates import DEFAULT, agrees, candidates, made, signature
from opswitch.storage import Tensor
from opswitch.storage.constants import forget_derived

# Plans by signature and then by name.
Options: TypeAlias = dict[str, dict[str, Plan]]

_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS = 5, 60, 2.0
# A candidate must beat the dispatcher's own choice by more than the noise.
_MARGIN = 0.97
# One that first takes this many times as long as the default is timed no further. A single
# call can be a millisecond late, if it must wake a thread or touch new pages.
_HOPELESS, _JITTER = 2.0, 1e-3


def fastest(
    plain: Schedule, leaves: Sequence[Any], arguments: Sequence[Any], wanted: set[str]
) -> dict[str, str]:
    """The name of the best candidate for each of the `wanted` signatures.

    The steps are planned for `leaves`, and run on `arguments`, which stand in for them.
    """
    from tqdm import tqdm  # Here, so that only those who tune pay for importing it.

    # With `disable=None`, the bars show only on a terminal.
    progress = partial(tqdm, leave=False, disable=None)
    with progress(total=len(wanted), desc="Checking candidates", unit="step") as bar:
        options = _accurate_candidates(plain, arguments, wanted, bar.update)
    count = max(map(len, options.values()), default=0)
    trials = [_Trial(plain, leaves, options, number) for number in range(count if count > 1 else 0)]
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    seconds = [trial.run(arguments, defaultdict(list)) for trial in trials * 2][len(trials) :]
    rounds = min(max(int(_SECONDS / max(sum(seconds), 1e-6)), _LEAST_ROUNDS), _MOST_ROUNDS)
    for trial in progress(trials * rounds, desc="Timing candidates", unit="run"):
        trial.run(arguments, times)
    # The losers' packed weights would otherwise live as long as the constants do.
    for array in plain.graph.constants.values():
        forget_derived(array)

    def best(key: str) -> str:
        costs = {name: _typical(times[key, name]) for name in options[key]}
        costs[DEFAULT] *= _MARGIN
        return min(costs, key=costs.__getitem__)

    return {key: best(key) for key in options}


def _typical(seconds: list[float]) -> float:
    """The lower quartile: other work on the machine only ever adds time."""
    return sorted(seconds)[len(seconds) // 4] if seconds else math.inf


def _accurate_candidates(
    plain: Schedule, arguments: Sequence[Any], wanted: set[str], advance: Callable[[], object]
) -> Options:
    """The plans that agree with the default on the step's real inputs, and are not hopeless."""
    options: Options = {}

    def examine(position: int, inputs: list[Tensor], runtime: Mapping[str, Any]) -> None:
        node, plan = plain.steps[position].node, plain.steps[position].plan
        if (key := signature(plan)) in wanted and key not in options:
            options[key] = {DEFAULT: plan}
            if not node.has_effects:
                options[key] |= _passing(plan, inputs, runtime)
            advance()

    Program(plain).run(arguments, arguments, examine)
    return options


def _passing(plan: Plan, inputs: list[Tensor], runtime: Mapping[str, Any]) -> dict[str, Plan]:
    def timed(each: Plan) -> tuple[Sequence[Tensor] | None, float]:
        start = time.perf_counter()
        results, decision = each.execute(inputs, None, runtime)
        return results if decision is each.decision else None, time.perf_counter() - start

    others = {name: other for name, make in candidates(plan).items() if (other := made(make))}
    if not others or (expected := timed(plan)[0]) is None:
        return {}
    limit, passing = _HOPELESS * timed(plan)[1] + _JITTER, {}
    for name, other in others.items():
        results, seconds = timed(other)
        # The first call of a prepared kernel packs its weights.
        if other.prepared and seconds > limit:
            seconds = timed(other)[1]
        if seconds <= limit and results is not None and agrees(results, expected):
            passing[name] = other
    return passing


class _Trial:
    """The graph with one candidate at each step. Across the trials, every candidate gets a turn."""

    def __init__(
        self, plain: Schedule, leaves: Sequence[Any], options: Options, number: int
    ) -> None:
        self.entries: list[tuple[str, str]] = []

        def choose(node: Node, plan: Plan) -> Plan:
            key = signature(plan)
            plans = list(options.get(key, {DEFAULT: plan}).items())
            name, chosen = plans[number % len(plans)]
            self.entries.append((key, name))
            return chosen

        self.program = Program(schedule(plain.graph, leaves, choose))

    def run(self, arguments: Sequence[Any], times: dict[tuple[str, str], list[float]]) -> float:
        marks: list[float] = []
        self.program.run(arguments, arguments, lambda *_: marks.append(time.perf_counter()))
        marks.append(time.perf_counter())
        for entry, seconds in zip(self.entries, np.diff(marks).tolist(), strict=True):
            times[entry].append(seconds)
        return marks[-1] - marks[0]
