"""Users' formulas as `derive=True` operators, and their gradients, against `jax.jit`."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import opswitch as osw
from benchmarks.formulas import FORMULAS, arguments, as_operator
from benchmarks.timing import Figure, Result, duration, geometric_mean, race

BRIEF = {"rounds": 9, "burst": 0.01, "rest": 0.005}


def _against_jax(
    work: str, ours: Callable[..., Any], theirs: Callable[..., Any], arrays: list[Any]
) -> Result:
    # Imported here, so that a process that times a first call does not load it.
    import jax

    jitted, placed = jax.jit(theirs), jax.device_put(arrays)
    peers = {"`jax.jit`": lambda: jax.block_until_ready(jitted(*placed))}
    return race(work, partial(ours, *arrays), peers, tolerance=1e-4, **BRIEF)


def forward(name: str) -> Result:
    import jax.numpy as jnp

    theirs = partial(FORMULAS[name], jnp)
    return _against_jax(f"`{name}`", as_operator(name), theirs, arguments(name))


def gradient(name: str) -> Result:
    """The result and the gradient of every input, for a given gradient of the result."""
    import jax

    def both_ways(vjp: Any, function: Any) -> Callable[..., Any]:
        def step(dy: Any, *inputs: Any) -> Any:
            y, pullback = vjp(function, *inputs)
            return y, *pullback(dy)

        return step

    inputs = arguments(name)
    dy = np.random.default_rng(1).standard_normal(FORMULAS[name](np, *inputs).shape, np.float32)
    ours = osw.compile(both_ways(osw.vjp, as_operator(name)), fullgraph=True)
    theirs = both_ways(jax.vjp, partial(FORMULAS[name], jax.numpy))
    return _against_jax(f"`{name}` and its gradient", ours, theirs, [dy, *inputs])


def first_calls() -> dict[str, float]:
    """The seconds that each operator's first call takes, one after another in this process."""
    seconds = {}
    for name in FORMULAS:
        operator, arrays = as_operator(name), arguments(name)
        start = time.perf_counter()
        operator(*arrays)
        seconds[name] = time.perf_counter() - start
    return seconds


def _first_call_figures() -> Iterator[Figure]:
    runs = []
    for _ in range(3):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            runs.append(pool.submit(first_calls).result())
    seconds = {name: float(np.median([run[name] for run in runs])) for name in FORMULAS}
    first, *later = seconds
    slowest = max(later, key=seconds.__getitem__)
    for work, value in (
        (f"First call in a new process, `{first}`, which also loads LLVM", seconds[first]),
        ("First call of each later formula, the median", np.median([seconds[n] for n in later])),
        (f"First call of each later formula, the slowest: `{slowest}`", seconds[slowest]),
    ):
        yield Figure(work, duration(value))


def run() -> Iterator[Result | Figure]:
    for measure, title in ((forward, "formulas"), (gradient, "gradients")):
        rows = []
        for name in FORMULAS:
            rows.append(measure(name))
            yield rows[-1]
        yield geometric_mean(f"These {len(rows)} {title}, geometric mean", rows)
    yield from _first_call_figures()
