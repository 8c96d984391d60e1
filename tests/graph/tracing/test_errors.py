"""What cannot be traced names the user's line and the cure."""

import random
import re

import numpy as np
import pytest
from scipy import linalg

import opswitch as osw
from tests.graph.tracing.promise import assert_same, under_vjp
from tests.support import normal, one_graph

X = normal(4)
GENERATOR = np.random.default_rng(0)
LOG = []
REFUSED = [
    (lambda x: x if x.sum() > 0 else x[1:], "it branches on a traced value"),
    (lambda x: max(x), "np.maximum"),
    (lambda x: float(x[0]), "Keep it as an array"),
    (lambda x: f"{x}", "it makes text"),
    (lambda x: np.ndarray(4).__setitem__(..., x), "needs a real array"),
    (lambda x: x[: x.argmax()], "an end of a slice"),
    (lambda x: x[x > 0], "shape depends on values"),
    (lambda x: len(np.unique(x)), "shape depends on values"),
    (lambda x: x.tobytes(), "register the step"),
    (lambda x: setattr(x, "shape", (2, 2)), ".reshape()"),
    (lambda x: linalg.expm(np.diag(x)), "it calls expm"),
    (lambda x: print(1) or x, "it calls print"),
    (lambda x: LOG.append(x), "changes the length of 'LOG'"),
    (lambda x: x + np.random.rand(), "it calls rand"),
    (lambda x: x + random.random(), "it calls random"),
    (lambda x: x + np.random.default_rng().random(), "it calls default_rng"),
    (lambda x: x + GENERATOR.random(4), "it uses 'GENERATOR', a Generator"),
]


@pytest.mark.parametrize(("fn", "cure"), REFUSED)
def test_a_refusal_names_the_line_and_the_cure(fn, cure):
    line = f"{__file__}:{fn.__code__.co_firstlineno}: "
    with pytest.raises(osw.OpswitchError, match=f"(?s){re.escape(cure)}.*{re.escape(line)}"):
        one_graph(fn)(X)


@pytest.mark.parametrize("transform", [one_graph, under_vjp], ids=["compile", "vjp"])
def test_a_refusal_that_the_function_catches_still_stands(transform):
    def careful(x):
        try:
            return x * float(x[0])
        except TypeError:
            return x

    with pytest.raises(osw.OpswitchError, match=r"return x \* float"):
        transform(careful)(X)


def test_an_error_of_the_function_itself_is_left_as_it_is():
    with pytest.raises(KeyError, match="missing"):
        one_graph(lambda x, options: x * options["missing"])(X, {"gain": 1.0})


@pytest.mark.parametrize("length", [2, 300_000])
def test_an_errstate_block_that_raises(length):
    @one_graph
    def strict(x):
        with np.errstate(over="raise"):
            return np.exp(x)

    assert strict(np.zeros(length, np.float32)).min() == 1
    with pytest.raises(FloatingPointError):
        strict(np.full(length, 1000, np.float32))


def test_an_errstate_block_holds_whatever_state_the_first_call_had():
    @one_graph
    def lenient(x):
        with np.errstate(divide="ignore"):
            return 1 / x

    for mode in ("ignore", "raise"):
        with np.errstate(all=mode):
            assert_same(lenient(np.zeros(1)), np.array([np.inf]))
