"""What a `Loop` means, by its reference body."""

import pickle

import numpy as np
import pytest
from scipy import special

import opswitch as osw
from opswitch.operators.fused.loop import Loop, Reduce, can_generate, cast, chain, gather, loop
from tests.support import normal, reference

F4, I8 = np.dtype(np.float32), np.dtype(np.int64)


def run(program, *inputs):
    return reference(loop, *inputs, program=program)


def test_a_loop_is_a_value():
    def make():
        return Loop(1, [(special.erf, [0], "float32"), (Reduce(np.add), [1], F4)], [2], axes=[0])

    assert make() == pickle.loads(pickle.dumps(make())) and hash(make()) == hash(make())


def test_outputs_are_full_or_reduced():
    x, bias = normal(3, 4), normal(3, 1)
    steps = [(Reduce(np.add), [0], F4), (np.add, [2, 1], F4), (np.divide, [0, 3], F4)]
    shifted, ratio = run(Loop(2, steps, [3, 4], axes=[1]), x, bias)
    np.testing.assert_array_equal(shifted, x.sum(1, keepdims=True) + bias)
    np.testing.assert_array_equal(ratio, x / shifted)
    assert run(Loop(2, steps, [3], axes=[1], keepdims=False), x, bias)[0].shape == (3,)


def test_an_output_has_memory_of_its_own():
    x = normal(3)
    first, second = run(Loop(1, [(cast, [0], F4)], [0, 1]), x)
    assert not any(map(np.shares_memory, (x, x, first), (first, second, second)))


def test_a_gather_takes_rows_or_elements():
    table, ids = normal(5, 4), np.array([4, -1, 0])
    (rows,) = run(Loop(2, [(gather, [0, 1], F4)], [2]), table, ids[:, None])
    np.testing.assert_array_equal(rows, table[ids])
    (elements,) = run(Loop(3, [(gather, [0, 1, 2], F4)], [3]), table, ids, ids % 4)
    np.testing.assert_array_equal(elements, table[ids, ids % 4])


def test_a_write_broadcasts_and_casts_as_assignment_does():
    whole = np.zeros((3, 4), I8)
    assert run(Loop(2, [], writes=[(0, 1)]), whole[1:, ::2], np.array(2.9)) == ()
    assert whole.tolist() == [[0, 0, 0, 0], [2, 0, 2, 0], [2, 0, 2, 0]]


def test_chain_is_zero_wherever_the_gradient_is():
    result = chain(np.array([0, 0, 2, np.nan], F4), np.array([np.inf, np.nan, 3, 0], F4))
    np.testing.assert_array_equal(result, np.array([0, 0, 6, np.nan], F4), strict=True)


@pytest.mark.parametrize(
    ("make", "shapes", "message"),
    [
        (lambda: Loop(1, [(np.exp, [1], F4)], [1]), [(3,)], "earlier"),
        (lambda: Loop(1, [], [1]), [(3,)], "does not have"),
        (lambda: Loop(2, [(gather, [0, 1], F4)], [0]), [(3,), (3,)], "no other use"),
        (lambda: Loop(2, [(gather, [0, 1], F4)], [2]), [(3,), (3,)], "integers"),
        (lambda: Loop(2, [], writes=[(0, 1), (0, 1)]), [(3,), (3,)], "distinct inputs"),
        (lambda: Loop(2, [], writes=[(0, 1)]), [(3,), (2, 3)], "must have shape"),
        (lambda: Loop(2, [], [0]), [(3,), (4,)], "broadcast"),
        (lambda: Loop(2, [], [0]), [(3,)], "takes 2 inputs"),
        (lambda: Loop(1, [], [0], axes=[1]), [(3,)], "axes"),
        (lambda: Loop(1, [], [0], axes=[0], keepdims=False), [(3,)], "must be reduced"),
        (lambda: Loop(1, [(Reduce(np.maximum), [0], F4)], [1], axes=[0]), [(0,)], "no identity"),
    ],
)
def test_bad_programs_and_inputs_are_refused(make, shapes, message):
    with pytest.raises(osw.OpswitchError, match=message):
        run(make(), *(np.ones(shape, F4) for shape in shapes))


@pytest.mark.parametrize(
    ("function", "codes", "result", "expected"),
    [
        (np.add, "fl", "d", True),
        (np.exp, "l", "d", True),
        (np.exp, "b", "e", False),
        (np.power, "ll", "l", False),
        (np.less, "lL", "?", False),
        (np.subtract, "??", "?", False),
        (np.add, "DD", "D", False),
        (np.matmul, "ff", "f", False),
        (Reduce(np.add), "?", "l", True),
        (Reduce(np.subtract), "f", "f", False),
        (gather, "f?", "f", False),
        (np.sort, "f", "f", False),
    ],
)
def test_the_predicate_says_what_can_be_generated(function, codes, result, expected):
    assert can_generate(function, list(map(np.dtype, codes)), np.dtype(result)) is expected
