"""Loops unroll, up to a limit."""

import itertools

import numpy as np
import pytest

import opswitch as osw
from opswitch.graph.tracing import tracer
from tests.graph.tracing.promise import assert_same
from tests.support import normal, one_graph

U = normal(8, dtype=np.float64)


def diffused(u):
    for _ in range(1000):
        u[1:-1] += 0.001 * (u[2:] + u[:-2])
    return u


def test_a_loop_of_a_thousand_writes_compiles():
    assert_same(one_graph(diffused)(U.copy()), diffused(U.copy()))


def test_a_loop_of_a_thousand_writes_has_a_gradient():
    gradient = osw.value_and_grad(lambda u: diffused(u.copy()).sum())(U)[1]
    assert_same(gradient, diffused(np.eye(8)).sum(0))


def test_a_thousand_steps_of_arithmetic_on_a_number_compile():
    def decayed(x, rate):
        for _ in range(1000):
            rate = rate * 0.999 + 1e-4
        return x * rate

    fast = one_graph(decayed)
    assert_same([fast(U, rate) for rate in (1.0, 2.0)], [decayed(U, 1.0), decayed(U, 2.0)])


def test_an_endless_loop_is_refused_with_the_cure(monkeypatch):
    def endless(x, step):
        for _ in itertools.count():
            x = x + step

    monkeypatch.setattr(tracer, "MAX_NODES", 500)
    with pytest.raises(osw.OpswitchError, match=r"(?s)500 calls.*the loop's body.*x = x \+ step"):
        one_graph(endless)(U, 1.0)
