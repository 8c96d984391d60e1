"""Python loops that fill one row or column after another."""

import numpy as np
import pytest

import opswitch as osw
from opswitch.kernels.llvm.jit.launch import Launch
from opswitch.operators.fused.loop import Loop
from tests.support import assert_close, normal, run_on


def looping(steps, statement):
    namespace = {}
    exec(f"def fn(x, y, w):\n for j in range({steps}): {statement}", namespace)
    return namespace["fn"]


def loops_run(fn, make):
    """Checks the writes against the plain call, and gives the number of generated steps."""
    ours, watched, theirs, compiled = make(), make(), make(), osw.compile(fn)
    with osw.config(prefer="llvm"):
        compiled(*ours)
        with osw.record():
            compiled(*watched)
        backends = [step.decision.backend for step in compiled.plan(*ours).steps]
    fn(*theirs)
    for found, expected in zip((*ours, *watched), theirs * 2, strict=True):
        assert_close(found, expected, 1e-12)
    return backends.count("llvm")


def arrays(*shape, order="C"):
    return [normal(*shape, dtype=np.float64, seed=seed).copy(order) for seed in range(3)]


@pytest.fixture
def launches(monkeypatch):
    seen, launch = [], Launch.__call__
    monkeypatch.setattr(Launch, "__call__", lambda *given: seen.append(1) or launch(*given))
    return seen


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("shape", "steps", "statement"),
    [
        ((3001, 40), "2, 40", "y[:, j] = x[:, j] + 0.5 * y[:, j - 1] - 0.2 * y[:, j - 2]"),
        ((40, 3001), "38, -1, -1", "y[j] = x[j + 1] * w[0] + 0.5 * y[j + 1]"),
        ((37, 9), "-8, 0", "y[:, j] += 0.5 * y[:, j - 1]"),
        ((37, 9), "-2, -10, -1", "y[1:-1, j] = y[1:-1, j + 1] * x[2:, j]"),
        ((5, 7, 20), "2, 20, 2", "y[..., j] = y[..., j - 2] * x[..., j // 2] + w[0, :, 0]"),
        ((5, 20, 7), "19", "y[:, j] = y[:, j + 1] - x[:, j, :1]"),
    ],
)
def test_independent_chains_take_one_launch(shape, steps, statement, order, launches):
    assert loops_run(looping(steps, statement), lambda: arrays(*shape, order=order)) == 1
    assert len(launches) == 2  # One for each of the two calls.


@pytest.mark.parametrize(
    "statement",
    [
        "y[j, 1:-1] = 0.5 * (y[j - 1, 2:] + y[j - 1, :-2])",
        "y[j] = 0.5 * y[j - 1, ::-1] + x[j]",
        "y[j] = 0.5 * y[:, j] + x[j]",
        "y[j] = 0.1 * y[3] + x[j]",
    ],
)
def test_steps_that_read_other_places_run_one_by_one(statement, launches):
    assert loops_run(looping("1, 40", statement), lambda: arrays(40, 40)) == 1
    assert len(launches) >= 2 * 39


@pytest.mark.parametrize("shift", [-41, -40, -39, -1, 0, 1, 2, 39, 40])
def test_arguments_that_overlap_give_what_the_plain_call_gives(shift):
    def overlapping():
        memory = normal(1700, dtype=np.float64)
        x, y = (memory[50 + at :][:1600].reshape(40, 40) for at in (0, shift))
        return x, y, memory

    assert loops_run(looping("40", "y[:, j] = 0.5 * x[:, j] + 1"), overlapping) == 1
    assert loops_run(looping("40", "y[j] = 0.5 * x[j] + 1"), overlapping) == 1


@pytest.mark.parametrize(
    ("steps", "statement", "count"),
    [
        ("9", "y[j] = 0.5 * y[j - 1] + x[j]", 2),
        ("3", "y[j * j] = 0.5 * y[j] + x[j]", 2),
        ("3", "y[0] = 0.5 * y[0] + x[j]", 3),
        ("3", "y[j] = 0.5 * y[j] + x[j]; x[0, 0] = j", 3),
    ],
)
def test_only_evenly_spaced_steps_with_nothing_between_them_are_joined(steps, statement, count):
    assert loops_run(looping(steps, statement), lambda: arrays(9, 11)) == count


@pytest.mark.parametrize("backend", ["numpy", "llvm"])
def test_each_step_sees_the_writes_of_the_one_before(backend):
    program = Loop(2, [(np.add, [0, 1], "float64")], writes=[(0, 2)], is_recurrence=True)
    x, expected = np.ones((9, 11)), np.cumsum(np.ones((9, 11)), 0)
    run_on(backend, "_loop", x[1:], x[:-1], program=program)
    np.testing.assert_array_equal(x, expected)
