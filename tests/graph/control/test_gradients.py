"""The gradient of a loop is a loop. The tape outside `compile`, which unrolls, is the reference."""

import tracemalloc

import numpy as np
import pytest

import opswitch as osw
from opswitch.graph.gradients import loops
from tests.graph.control.checks import assert_same, regions_run
from tests.graph.control.programs import RAGGED, SIMULATIONS, burgers, cholesky, tridiagonal
from tests.support import normal, one_graph


def in_place(first, rate, steps):
    u = first.copy()
    for _ in range(steps):
        u[1:-1] += rate * (u[2:] - 2 * u[1:-1] + u[:-2]) * np.cos(u[1:-1])
    return (u**2).sum()


def bouncing(y, loss, steps):
    height, speed, total = y[0], y[1], 0.0
    for _ in range(steps):
        height, speed = height + 0.1 * speed, speed - 0.5
        if height < 0:
            height, speed = -height, -loss * speed
        total += height
    return total


CASES = {
    **{fn: arguments for fn, (_, *arguments) in SIMULATIONS.items()},
    in_place: [normal(20, dtype=float), np.array(0.2)],
    bouncing: [np.array([1.0, 0.3]), np.array(0.8)],
}


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("fn", CASES)
def test_the_gradient_runs_in_drivers_for_any_count_of_steps(fn):
    compiled = one_graph(plain := osw.value_and_grad(fn, (0, 1)))
    assert set(regions_run(compiled, plain, *CASES[fn], 20)) == {"llvm"}
    traces = compiled.trace_count
    for steps in (12, 33):
        assert set(regions_run(compiled, plain, *CASES[fn], steps)) == {"llvm"}
    assert compiled.trace_count == traces


@pytest.mark.sweep
@pytest.mark.parametrize("fn", CASES)
@pytest.mark.parametrize("steps", [15, 16, 17, 41])
def test_a_long_loop_is_computed_again_from_checkpoints(fn, steps, monkeypatch):
    monkeypatch.setattr(loops, "MOST_SAVED_BYTES", 1)
    compiled = one_graph(plain := osw.value_and_grad(fn, (0, 1)))
    assert set(regions_run(compiled, plain, *CASES[fn], steps)) == {"llvm"}


@pytest.mark.full
def test_checkpoints_bound_what_is_saved(monkeypatch):
    monkeypatch.setattr(loops, "MOST_SAVED_BYTES", 1 << 18)
    compiled, arguments = one_graph(osw.value_and_grad(burgers)), CASES[burgers]
    with osw.config(llvm=False):
        compiled(*arguments, 20)
        tracemalloc.start()
        found = compiled(*arguments, 1000)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 500 * arguments[0].nbytes
    assert_same(found, compiled(*arguments, 1000))


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize(("fn", "size"), [(cholesky, 13), (tridiagonal, 1)])
def test_ragged_loops_have_gradients(fn, size):
    plain = osw.value_and_grad(lambda *arrays: (fn(*arrays) ** 3).sum())
    assert set(regions_run(one_graph(plain), plain, *RAGGED[fn](size))) == {"llvm"}
