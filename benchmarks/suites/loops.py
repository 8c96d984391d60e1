"""Unedited NumPy programs under `osw.compile`, against NumPy, JAX and Numba."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numba
import numpy as np

import opswitch as osw
from benchmarks import jax_loops, numba_loops
from benchmarks.timing import (
    Result,
    Work,
    against_fastest,
    geometric_mean,
    interleave,
    require_agreement,
)
from tests.graph.tracing.programs import PROGRAMS

# OpenBLAS's threads spin for a tenth of a second after a product.
BRIEF = {"rounds": 5, "burst": 0.01, "rest": 0.12}
WITH_PEERS = [name for name in PROGRAMS if hasattr(numba_loops, name)]


def _arguments(name: str) -> tuple[Any, ...]:
    return PROGRAMS[name].arguments("large")


def _effects(name: str, function: Callable[..., Any]) -> tuple[list[Any], Work]:
    """The results of a first call and the arrays that it changed, and a way to call it again."""
    arguments = _arguments(name)
    result = function(*arguments)
    pairs = zip(jax.tree.leaves(arguments), jax.tree.leaves(_arguments(name)), strict=True)
    changed = [after.copy() for after, before in pairs if not np.array_equal(after, before)]
    return [*jax.tree.leaves(result), *changed], partial(function, *arguments)


def _on_jax(name: str) -> tuple[list[Any], Work]:
    function = getattr(jax_loops, name)
    placed = [x if isinstance(x, int) else jax.device_put(x) for x in _arguments(name)]
    return jax.tree.leaves(function(*placed)), lambda: jax.block_until_ready(function(*placed))


def _race(work: str, contenders: dict[str, tuple[list[Any], Work]]) -> Result:
    (_, (ours, _)), *peers = contenders.items()
    for peer, (theirs, _) in peers:
        require_agreement(f"{work}, against {peer}", ours, theirs, 1e-4)
    times = interleave({who: again for who, (_, again) in contenders.items()}, **BRIEF)
    return against_fastest(work, times)


def _against_numpy(name: str) -> dict[str, tuple[list[Any], Work]]:
    function = PROGRAMS[name].function
    return {"opswitch": _effects(name, osw.compile(function)), "NumPy": _effects(name, function)}


def generated(name: str) -> Result:
    """Against the fastest peer that has the program."""
    contenders = _against_numpy(name)
    if name in WITH_PEERS:
        loops = getattr(numba_loops, name)
        contenders["JAX"] = _on_jax(name)
        contenders["Numba"] = _effects(name, numba.njit(loops))
        contenders["parallel Numba"] = _effects(name, numba.njit(loops, parallel=True))
    return _race(f"`{name}`", contenders)


def run() -> Iterator[Result]:
    rows = []
    for name in WITH_PEERS:
        rows.append(generated(name))
        yield rows[-1]
    yield geometric_mean(f"These {len(rows)} programs, geometric mean", rows)
    yield from (generated(name) for name in PROGRAMS if name not in WITH_PEERS)
