"""Operators with pure=False."""

import numpy as np
import pytest

import opswitch as osw
from tests.support import one_graph

ZERO = np.zeros(1)


def test_a_call_is_never_folded_merged_or_dropped():
    calls = []

    @osw.operator(pure=False)
    def counted(x):
        calls.append(1)
        return x + len(calls)

    counted.infer_shape(lambda x: x)
    fast = one_graph(lambda x: [counted(ZERO), counted(ZERO), counted(x), counted(x)][:3])
    assert [np.ravel(fast(ZERO)).tolist() for _ in range(2)] == [[1, 2, 3], [5, 6, 7]]


@pytest.mark.parametrize("derive", [False, True])
def test_a_random_operator_draws_anew_from_the_generator_that_it_is_given(derive):
    @osw.operator(pure=False, derive=derive)
    def noisy(x, *, rng):
        return x + rng.random(x.shape)

    rng = np.random.default_rng(0)
    fast = one_graph(lambda x: noisy(x, rng=rng))
    assert len({fast(ZERO).item() for _ in range(3)}) == 3


def test_a_derived_operator_differentiates_the_numbers_that_it_drew():
    rng = np.random.default_rng(0)
    draw = osw.operator(lambda x: rng.random(x.shape), name="draw", pure=False)
    masked = osw.operator(lambda x: x * draw(np.zeros(x.shape)), name="masked", derive=True)
    fast = one_graph(osw.value_and_grad(lambda x: masked(x).sum()))
    (first, slope), (second, _) = fast(np.ones(1)), fast(np.ones(1))
    assert first == slope[0] != second
