"""Python loops that become one native call: ragged ones beside Numba, and gradients beside JAX."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numba

import opswitch as osw
from benchmarks.timing import Figure, Result, duration, geometric_mean, race, seconds_each
from opswitch.kernels.llvm.jit import machine
from tests.graph.control.programs import RAGGED, SIMULATIONS

SIZE, STEPS = 200, 1000

jax.config.update("jax_enable_x64", True)


def ragged(fn: Callable[..., Any]) -> Result:
    """Numba compiles the very same source."""
    arguments = RAGGED[fn](SIZE)
    ours, theirs = (partial(compiler(fn), *arguments) for compiler in (osw.compile, numba.njit))
    with warnings.catch_warnings(action="ignore", category=numba.NumbaPerformanceWarning):
        return race(f"`{fn.__name__}`", ours, {"Numba": theirs}, rounds=9)


def _gradient(fn: Callable[..., Any], steps: int) -> Callable[[], Any]:
    compiled = osw.compile(osw.value_and_grad(fn, argnums=(0, 1)))
    return lambda: compiled(*SIMULATIONS[fn][1:], steps)[1]


def gradient(fn: Callable[..., Any]) -> Result:
    step, *arguments = SIMULATIONS[fn]

    @jax.jit
    @partial(jax.value_and_grad, argnums=(0, 1))
    def scanned(state: jax.Array, parameters: jax.Array) -> jax.Array:
        last, _ = jax.lax.scan(lambda x, _: (step(x, parameters, jnp), None), state, length=STEPS)
        return (last**2).sum()

    placed = [*map(jax.device_put, arguments)]
    peers = {"JAX's `scan`": lambda: jax.block_until_ready(scanned(*placed))[1]}
    work = f"The gradient of `{fn.__name__}`, {STEPS:,} steps"
    return race(work, _gradient(fn, STEPS), peers)


def first_gradient(fn: Callable[..., Any], steps: int) -> Figure:
    machine.compiled.cache_clear()
    with osw.config(disk_cache=False):
        call = _gradient(fn, steps)
        first, second = seconds_each(call, 1), seconds_each(call, 1)
    return Figure(
        f"Compiling the gradient of `{fn.__name__}`, {steps:,} steps", duration(first - second)
    )


def run() -> Iterator[Result | Figure]:
    rows = [ragged(fn) for fn in RAGGED]
    yield from rows
    yield geometric_mean(f"These {len(rows)} ragged loops, geometric mean", rows)
    yield from map(gradient, SIMULATIONS)
    yield from (first_gradient(fn, steps) for fn in SIMULATIONS for steps in (STEPS, 100 * STEPS))
