"""Programs that were written with no thought for a compiler give the plain call's answers."""

import numpy as np
import pytest
from scipy.sparse import issparse

import opswitch as osw
from tests.graph.compile.fields import catalog, clustering
from tests.sweeps import sized

# Each edge is a break in the graph, and the catalog's 6,000 take many seconds.
SMALLER = {"dijkstra": lambda: (clustering.dijkstra, (catalog.random_graph(50, 300), 0))}
PROGRAMS = catalog.PROGRAMS | sized(SMALLER, {})

# These take no array, so all that they compute is known while they are traced.
FOLDED = {"seir_epidemic", "asian_monte_carlo", "american_binomial"}


def assert_alike(found, expected):
    assert type(found) is type(expected)
    if issparse(expected):
        assert (found != expected).nnz == 0
    elif isinstance(expected, np.ndarray | np.generic | float):
        found, expected = np.asarray(found), np.asarray(expected)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind in "fc":
            tolerance = 1e-4 if np.finfo(expected.dtype).bits == 32 else 1e-8
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * largest)
        else:
            np.testing.assert_array_equal(found, expected)
    elif isinstance(expected, dict):
        assert_alike(list(found.items()), list(expected.items()))
    elif isinstance(expected, tuple | list):
        for ours, theirs in zip(found, expected, strict=True):
            assert_alike(ours, theirs)
    elif isinstance(expected, np.random.Generator):
        assert found.bit_generator.state == expected.bit_generator.state
    elif hasattr(expected, "__dict__") and found is not expected:
        assert_alike(vars(found), vars(expected))
    else:
        assert found == expected


def three_calls(name):
    (ours, our_arguments), (theirs, their_arguments) = PROGRAMS[name](), PROGRAMS[name]()
    compiled = osw.compile(ours)
    with osw.record() as calls:
        for _ in range(3):
            results = compiled(*our_arguments), theirs(*their_arguments)
            if name == "adamw_step":
                # Its norm is a Python float, but made of sums in float32.
                results = [(weights, np.float32(norm)) for weights, norm in results]
            assert_alike(*results)
            assert_alike(our_arguments, their_arguments)
            assert_alike(getattr(ours, "__self__", ours), getattr(theirs, "__self__", theirs))
    return calls, lambda: compiled.plan(*our_arguments)


@pytest.mark.sweep(one_in=3)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_the_plain_answers_by_default(name):
    calls, _ = three_calls(name)
    if name == "poisson_jacobi":
        assert "llvm" in {each.backend for each in calls}


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_the_plain_answers_with_all_of_it_compiled_that_can_be(name):
    with osw.config(prefer="numpy"):
        calls, planned = three_calls(name)
        if name in FOLDED and not calls:
            plan = planned()
            assert (plan.steps, plan.breaks, plan.as_written) == ((), (), None)
        else:
            assert calls
