"""Numbers among the arguments of a compiled function."""

import copy
import math

import numpy as np
import pytest

import opswitch as osw
from opswitch import Runtime
from tests.graph.tracing.promise import assert_as_plain, assert_same, cases, function_of
from tests.support import normal, one_graph

X, BYTES = normal(2), np.array([101, 3], np.uint8)


@pytest.mark.parametrize("values", [(1.5, 2.5), (1, 2), np.array([1.5, 2.5])], ids=str)
@pytest.mark.parametrize(
    "source",
    cases("""
    x * (n * 0.5) | n - x | x / (1 - 0.9**n) | x * np.sqrt(n) | x > n | np.where(x > 0, x, n)
    np.clip(x, 0, n) | n + 1 | np.full_like(x, n) | x[0] = n; x | x += n; x | x + n * np.ones(2)
    """),
)
def test_arithmetic_needs_no_new_trace(source, values):
    assert assert_as_plain(function_of("x, n", source), *[(X, n) for n in values]) == 1


@pytest.mark.parametrize("n", [np.int64(3), np.float64(2), True, np.True_, 2j, 3, 0.5], ids=repr)
@pytest.mark.parametrize("x", [X, BYTES], ids=["float32", "uint8"])
def test_a_number_promotes_as_in_numpy(x, n):
    assert_as_plain(lambda x, n: (x * n, n + x, x == n, np.where(x > 4, x, n)), (x, n))


@pytest.mark.parametrize("n", [-1, 300, 2**70])
def test_an_integer_compares_with_an_array_that_cannot_hold_it(n):
    assert_as_plain(lambda x, n: x > n, (BYTES, 5), (BYTES, n))


@pytest.mark.parametrize(
    "source",
    cases("""
    x[:n] | x * math.sqrt(n) | x if n > 1 else -x | [x] * n | np.arange(n) + x[0] | np.roll(x, n)
    x * np.float32(n) | f'{n}' | x * max(n, 2) | x if isinstance(n, int) else -x
    """),
)
def test_any_other_use_gives_the_answer_for_each_value(source):
    assert_as_plain(function_of("x, n", source, math=math), (X, 1), (X, 3), (X, 0))


def test_a_branch_on_the_exact_type_of_a_number():
    fast = one_graph(lambda x, n: x if type(n) is int else -x)
    assert_same([fast(X, 1), fast(X, 1.0)], [X, -X])


def test_a_number_in_a_returned_function_is_that_of_the_call():
    fast = one_graph(lambda x, n: (x * n, lambda: float(n)))
    assert [fast(X, n)[1]() for n in (1.0, 2.0)] == [1, 2]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, dict])
def test_a_float_in_a_config_that_the_function_copies(duplicate):
    calls = [(X, {"rate": rate}) for rate in (0.5, 0.25)]
    assert assert_as_plain(lambda x, config: x * duplicate(config)["rate"], *calls) == 1


def test_a_step_counter_feeds_a_runtime_attribute_without_a_new_trace():
    @osw.operator
    def decayed(x, *, step: Runtime[int]):
        return x / step

    calls = [(X, step) for step in range(20)]
    assert assert_as_plain(lambda x, step: decayed(x, step=step + 1), *calls) == 1


@pytest.mark.parametrize("source", ["a.fill(t); a", "a[0] = t; a", "a[1:] = x.max() * t; a"])
def test_a_scalar_that_an_integer_array_cannot_hold_is_refused_as_numpy_does(source):
    fn, arrays = function_of("a, x, t", source), (np.zeros(3, np.int32), np.ones(2))
    assert assert_as_plain(fn, *[(*arrays, np.float32(t)) for t in (2.5, -7)]) == 1
    for each in (fn, one_graph(fn)):
        with pytest.raises((OverflowError, osw.OpswitchError), match="infinity"):
            each(*arrays, np.float32("inf"))


def test_the_dtype_of_a_power_of_bools_depends_on_the_exponent():
    assert_as_plain(lambda x, n: x**n, *[(X > 0, n) for n in (3, 2, 1)])
