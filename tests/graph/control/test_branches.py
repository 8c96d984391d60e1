"""An `if` on a value, as one step that holds both of its ways."""

import numpy as np
import pytest

import opswitch as osw
from tests.graph.control.checks import regions_run
from tests.graph.control.programs import checked
from tests.support import one_graph

X = np.linspace(0.1, 1, 50)


def either(x):
    if x.sum() > 0:
        y, scale = np.exp(x) + x, 2.0
    else:
        y, scale = -x, 0.5
    return y * scale


def early(x):
    if x[0] > 0 and x.max() < 5:
        return x * 2
    return x - 1


def writing(x):
    if x.min() < 0:
        x[::2] = 0
    return x.sum()


def choosing(x):
    return (x / 2 if x.max() > 0.5 else x * x) + 1


@pytest.mark.parametrize("fn", [either, early, writing, choosing])
def test_one_trace_takes_both_ways(fn):
    compiled = one_graph(fn)
    assert regions_run(compiled, fn, X) == ["llvm"]
    traces = compiled.trace_count
    for x in (-X, 9 * X, X - 0.6):
        assert regions_run(compiled, fn, x) == ["llvm"]
    assert compiled.trace_count == traces


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_check_is_no_break_and_raises_its_own_error(fullgraph):
    compiled = osw.compile(checked, fullgraph=fullgraph)
    with osw.config(prefer="llvm"):
        with osw.record() as calls:
            np.testing.assert_array_equal(compiled(X), checked(X))
        assert [each.op for each in calls].count("_require") == 2 and not compiled.plan(X).breaks
        with pytest.raises(ValueError, match=r"the least is -1\.0"):
            compiled(-X)
        with pytest.raises(AssertionError, match="too large"):
            compiled(9 * X)


def test_a_way_that_gives_back_the_argument_gives_the_argument_itself():
    def positive(x):
        return x if x.sum() > 0 else -x

    compiled = osw.compile(positive)
    with osw.config(prefer="llvm"):
        for _ in range(5):
            assert compiled(X) is X
            np.testing.assert_array_equal(compiled(-X), X)


def test_the_cause_of_a_break_names_no_variable_of_the_compiler():
    def limited(x):
        y = np.exp(-x * x)
        return y[::2] if y.max() > 0.5 else y

    (found,) = osw.compile(limited).plan(np.linspace(-1, 1, 1_000_000)).breaks
    assert found.cause.endswith("the shape of a value depends on the path")


def test_the_way_not_taken_reads_nothing():
    def looked_up(x, at):
        return x[at[0]] * 2 if at[0] < len(x) else x[0]

    compiled = one_graph(looked_up)
    for at in (3, 10**9, -2):
        assert regions_run(compiled, looked_up, X, np.array([at])) == ["llvm"]


def test_a_view_of_an_array_whose_contents_were_read_stays_shared_with_it():
    table = np.arange(8.0)

    def chosen(x):
        found = x * 2 if x.sum() > 0 else table[:6]
        return found, x * len(np.unique(table[:6]))

    compiled = osw.compile(chosen)
    assert regions_run(compiled, chosen, np.ones(6))
    with osw.config(prefer="llvm"):
        assert np.shares_memory(compiled(-np.ones(6))[0], table)


def test_arithmetic_with_an_argument_may_come_before_a_branch_in_a_loop():
    def fall(x, dt):
        for _ in range(100):
            x = x - 0.5 * dt**2
            if x[0] < 0:
                break
        return x

    compiled = one_graph(fall)
    for dt in (0.1, 0.2, 0.01):
        assert regions_run(compiled, fall, X, dt) == ["llvm"]
    assert compiled.trace_count == 1
