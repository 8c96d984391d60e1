"""Which steps of a graph become one generated loop, and that it then gives NumPy's answers."""

import copy

import numpy as np
import pytest
from scipy import special

import opswitch as osw
from opswitch import ops
from tests.support import assert_close, normal, one_graph

X, Y, ROW = normal(256, 512), normal(256, 512, seed=1), normal(512)


def computing(fn, *arguments):
    """The steps that do more than take a view or find memory."""
    steps = one_graph(fn).plan(*arguments).steps
    return [s for s in steps if not s.memory.endswith("view") and s.decision.op != "_empty"]


def check(fn, *arguments, loops=1):
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    found, expected = one_graph(fn)(*ours), fn(*theirs)
    for mine, other in zip((*found, *ours), (*expected, *theirs), strict=True):
        assert type(mine) is type(other) and np.result_type(mine) == np.result_type(other)
        assert_close(mine, other, 1e-5)
    if loops is not None:
        steps = [s for s in computing(fn, *arguments) if s.outputs[:1] != (osw.Spec((), "f4"),)]
        assert [step.decision.backend for step in steps] == ["llvm"] * loops


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def logsumexp(x):
    top = x.max(axis=1)
    return top + np.log(np.exp(x - top[:, None]).sum(axis=1))


ONE_LOOP = {
    "a chain": lambda x, y, row: [np.where(x > y, np.tanh(x) * row, special.erf(y) ** 3)],
    "several results": lambda x, y, row: [(t := np.exp(x)) + y, t * row],
    "casts": lambda x, y, row: [((x * 9).astype(np.int32) // 2 + (y > 0)).astype(np.float64)],
    "slices": lambda x, y, row: [x[1:, ::2] * y[:-1, ::-2] + row[256:]],
    "a transpose": lambda x, y, row: [x[:, :256].T * y[:, :256] + 1],
    "released operators": lambda x, y, row: [ops.relu(ops.activation(x * y, act_type="softsign"))],
    "a sum over rows": lambda x, y, row: [(x * y).sum(0)],
    "a sum of all": lambda x, y, row: [np.abs(x - y).astype(np.float64).mean()],
    "softmax": lambda x, y, row: [softmax(x)],
    "logsumexp": lambda x, y, row: [logsumexp(x)],
    "a norm": lambda x, y, row: [(x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * row],
    "centred columns": lambda x, y, row: [x - (x * x).mean(0)],
    "a concatenation": lambda x, y, row: [np.concatenate([x * y + 1, x - y * 2], 1)],
    "zeros": lambda x, y, row: [np.where(x > 0, y, np.zeros_like(x))],
}


@pytest.mark.parametrize("name", ONE_LOOP)
def test_it_is_one_loop(name):
    check(ONE_LOOP[name], X, Y, ROW)


def test_a_gather_joins_the_loop_and_checks_its_indices():
    def looked_up(table, ids):
        return [table[ids] * 2 + 1]

    ids = np.arange(-256, 256)
    check(looked_up, X, ids)
    with pytest.raises(IndexError):
        one_graph(looked_up)(X, ids + 1)


def test_a_reduced_result_that_broadcasts_along_another_axis_is_not_taken_for_a_row():
    check(lambda x: [x * 2 - (x * 2).sum(1)], normal(512, 512), loops=None)


def test_reductions_over_two_axes_of_one_value():
    check(lambda x: [(e := np.exp(x)).sum(0), e / e.sum(1, keepdims=True), e.max()], X, loops=None)


def test_a_write_goes_straight_to_its_place():
    def step(a, b):
        b[1:-1] = (a[:-2] + a[2:]) / 2
        return []

    check(step, X, Y)
    assert [each.memory for each in computing(step, X, Y)] == ["in place"]


def smooth(u):
    u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])
    return [u[0]]


def through_row_and_column(u):
    u[:] = np.minimum(u, u[:, 3:4] - u[5] - 1)
    return []


def masked(u):
    u[u < 0] = 0
    v = u * 2 + 1
    v[v > 2] = np.log(v[v > 2]) * 3
    v[v < 1.5] *= 2
    return [v]


def reads_first(u):
    before = u * 2 + 1
    u += np.sin(u)
    return [before - u * 2]


@pytest.mark.parametrize("fn", [smooth, through_row_and_column, masked, reads_first])
def test_a_write_that_overlaps_what_is_read(fn):
    check(fn, X, loops=None)
    assert {each.decision.backend for each in computing(fn, X)} == {"llvm"}


def test_arguments_that_overlap_each_other():
    def fn(a, b):
        early = b * 2 + 1
        a[...] = b * 3 - 1
        return early + b

    ours, theirs = X.copy(), X.copy()
    assert_close(one_graph(fn)(ours[1:], ours[:-1]), fn(theirs[1:], theirs[:-1]))
    assert_close(ours, theirs)


def test_the_iterations_of_a_short_loop_share_one_kernel():
    def steps(u):
        for k in range(10):
            u[k] = u[k + 1] * (k + 5.5) + u[k + 2]

    found = computing(steps, normal(12, 32768))
    assert [each.decision.backend for each in found] == ["llvm"] * 10
    assert len({each.decision.code.ir() for each in found[::3]}) == 1


def test_a_gradient_shares_its_loop_with_the_forward_pass():
    def both_ways(x, dy):
        y, pullback = osw.vjp(softmax, x)
        return [y, *pullback(dy)]

    check(both_ways, X, Y)


def test_fusion_crosses_the_borders_of_derived_operators():
    double = osw.operator(lambda x: x + x, name="double", derive=True)
    shift = osw.operator(lambda x, *, by: np.tanh(x) - by, name="shift", derive=True)

    def fn(x):
        return [shift(double(x) * x, by=0.5)]

    check(fn, X)
    assert computing(fn, X)[0].ops == ("double", "elemwise_mul", "shift")


def test_an_operator_with_a_kernel_of_its_own_is_left_to_it():
    ops.exp.fcompute(np.exp, backend="mine")
    backends = [each.decision.backend for each in computing(lambda x: np.exp(x * x + 1) * x + 1, X)]
    assert backends == ["llvm", "mine", "llvm"]


@pytest.mark.parametrize("settings", [{"llvm": False}, {"prefer": "numpy"}])
def test_no_loop_is_made_while_the_backend_is_off_or_another_is_preferred(settings):
    with osw.config(fallback="ignore", **settings):
        assert [each.decision.op for each in computing(lambda x: x * x + 1, X)] == [
            "elemwise_mul",
            "_plus_scalar",
        ]


def test_small_arrays_wait_for_no_compiler_unless_it_is_preferred():
    small = normal(4, 4)
    assert {each.decision.backend for each in computing(softmax, small)} == {"numpy"}
    with osw.config(prefer="llvm"):
        check(lambda x: [softmax(x)], small)


def test_a_step_that_is_to_raise_floating_point_errors_stays_on_numpy():
    def strict(x):
        with np.errstate(divide="raise"):
            return 1 / (x - x) + 1

    with pytest.raises(FloatingPointError):
        one_graph(strict)(X)


def test_a_recorded_call_gives_the_same_values_and_the_planned_decisions():
    fast, ours, theirs = one_graph(masked), X.copy(), X.copy()
    with osw.record() as calls:
        (found,) = fast(ours)
    assert_close(found, masked(theirs)[0])
    assert calls == [step.decision for step in fast.plan(X).steps]
