"""Unedited NumPy programs, compiled and differentiated, against the plain call."""

import numpy as np
import pytest

import opswitch as osw
from tests.graph.gradients.differences import Differences, directions, inner
from tests.graph.tracing.programs import PROGRAMS
from tests.support import one_graph

DIFFERENTIABLE = [name for name, program in PROGRAMS.items() if program.differentiable]


def assert_same_tree(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same_tree(list(found.values()), list(expected.values()))
    elif isinstance(expected, tuple | list):
        for ours, theirs in zip(found, expected, strict=True):
            assert_same_tree(ours, theirs)
    elif is_float_array(expected):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        tolerance = (1e-4 if expected.dtype == np.float32 else 1e-11) * max(abs(expected).max(), 1)
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, equal_nan=False)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


def is_float_array(value):
    return hasattr(value, "dtype") and value.dtype.kind == "f"


def map_floats(fn, tree):
    if isinstance(tree, dict):
        return {key: map_floats(fn, each) for key, each in tree.items()}
    if isinstance(tree, tuple | list):
        return type(tree)(map_floats(fn, each) for each in tree)
    return fn(tree) if is_float_array(tree) else tree


def floats_in(tree):
    found = []
    map_floats(found.append, tree)
    return found


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_compiled_program_gives_the_results_and_writes_of_the_plain_call(name):
    program = PROGRAMS[name]
    compiled = one_graph(program.function)
    for seed in range(2):
        ours, theirs = program.arguments("small", seed), program.arguments("small", seed)
        # The second call goes on from what the first has written.
        for _ in range(2):
            assert_same_tree(compiled(*ours), program.function(*theirs))
            assert_same_tree(ours, theirs)


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_compiled_program_agrees_on_arrays_large_enough_for_threads(name):
    program = PROGRAMS[name]
    ours, theirs = program.arguments("large"), program.arguments("large")
    assert_same_tree(one_graph(program.function)(*ours), program.function(*theirs))
    assert_same_tree(ours, theirs)


@pytest.mark.sweep
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_the_gradient_of_a_program_matches_finite_differences(name, compiled):
    program = PROGRAMS[name]
    template = program.arguments("small")

    def make():
        return [each.astype(np.float64) for each in floats_in(template)]

    def loss(*arrays):
        remaining = iter(arrays)
        arguments = map_floats(lambda _: next(remaining), template)
        # Several programs return nothing, and leave their answer in their arguments.
        outputs = floats_in((program.function(*arguments), arguments))
        rng = np.random.default_rng(0)
        return sum(np.sum(rng.uniform(-1, 1, each.shape) * each) for each in outputs)

    count = len(make())
    differences = Differences(loss, make, count)
    differentiated = osw.value_and_grad(loss, argnums=tuple(range(count)))
    value, gradients = (one_graph(differentiated) if compiled else differentiated)(*make())
    differences.assert_near(value, differences.value, 1e-10)
    for position in range(count):
        # One array at a time, so that a small gradient is not hidden by a large one.
        direction = [
            each * (at == position) for at, each in enumerate(directions(make(), position))
        ]
        assert gradients[position].shape == direction[position].shape
        differences.assert_near(inner(gradients, direction), differences.slope(direction), 1e-7)
