import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opswitch.operators.primitives.indexing import slice_length
from opswitch.runtime.callers import in_users_code
from opswitch.runtime.scoping import Assigned
from opswitch.storage.lengths import equal, larger, smaller
from opswitch.storage.symbolic import SymbolicShapes

FUNCTIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
EXPRESSIONS = st.recursive(
    st.sampled_from("nm") | st.integers(-4, 6),
    lambda inner: st.tuples(st.sampled_from([*FUNCTIONS, smaller, larger]), inner, inner),
    max_leaves=8,
)
PAIRS = st.tuples(st.integers(1, 12), st.integers(1, 12))
ENDS = st.none() | st.integers(-9, 9)


def admits(shapes, lengths):
    return shapes.evaluator()(lengths) is not None


def evaluated(expression, n, m):
    if type(expression) is tuple:
        return expression[0](*(evaluated(each, n, m) for each in expression[1:]))
    return {"n": n, "m": m}.get(expression, expression)


def outcome(expression, n, m):
    try:
        value = evaluated(expression, n, m)
        return value, value > 3, value == 2
    except ZeroDivisionError:
        return None


@given(EXPRESSIONS, PAIRS, st.lists(PAIRS, min_size=8, max_size=8))
def test_arithmetic_holds_at_all_lengths_that_the_guards_admit(expression, traced, others):
    with (shapes := SymbolicShapes(traced)).in_use(), Assigned(in_users_code, True):
        found = outcome(expression, *shapes.lengths)
    assert admits(shapes, traced) or found is None
    for lengths in filter(shapes.evaluator(), [traced, *others] if found else []):
        assert shapes.at(lengths)(found) == outcome(expression, *lengths)


@given(ENDS, ENDS, st.sampled_from([None, 1, 2, 3, -1, -2]))
def test_the_length_of_a_slice_needs_no_guard(start, stop, step):
    with (shapes := SymbolicShapes([5])).in_use():
        length = slice_length(shapes.lengths[0], start, stop, step)
    assert not shapes.guards
    for n in range(1, 20):
        assert shapes.at([n])(length) == len(range(n)[start:stop:step])


@pytest.mark.parametrize(
    "use", [range, int, float, str, hash, np.arange, np.asarray, lambda n: n in {5}, "{}".format]
)
def test_any_use_as_a_plain_integer_fixes_the_length(use):
    with (shapes := SymbolicShapes([5])).in_use(), Assigned(in_users_code, True):
        use(shapes.lengths[0])
    assert admits(shapes, [5]) and not admits(shapes, [6])


def test_a_comparison_admits_the_lengths_with_the_same_answer():
    with (shapes := SymbolicShapes([5])).in_use():
        (n,) = shapes.lengths
        assert isinstance(n, int) and n and n < 9 and not equal(n, 3) and (n * 6) // 3 == 2 * n
    assert [n for n in range(12) if admits(shapes, [n])] == [1, 2, 4, 5, 6, 7, 8]


def test_outside_its_trace_a_length_is_an_integer():
    (n,) = SymbolicShapes([5]).lengths
    assert (n + 1, 2 * n, n / 2, [0] * n) == (6, 10, 2.5, [0] * 5)
    assert type(n + 1) is int
