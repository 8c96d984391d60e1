"""What cannot be traced names the user's line and the cure."""

import random
import re

import numpy as np
import pytest

import opswitch as osw
from tests.graph.tracing.promise import assert_same, under_vjp
from tests.support import normal

X = normal(4)
_GENERATOR = np.random.default_rng(0)


def noise():
    return _GENERATOR.random(4)


REFUSED = [
    (lambda x: x if x.sum() > 0 else -x, "np.where"),
    (lambda x: max(x), "np.maximum"),
    (lambda x: float(x[0]), "Keep it as an array"),
    (lambda x: np.asarray(x), "use the value itself"),
    (lambda x: np.zeros(4).__setitem__(0, x[0]), "np.zeros_like"),
    (lambda x: np.zeros(4).__setitem__(..., x), "np.zeros_like"),
    (lambda x: np.zeros(4).flat.__setitem__(0, x[0]), "np.zeros_like"),
    (lambda x: np.zeros(4).__iadd__(x), "np.zeros_like"),
    (lambda x: x[: x.argmax()], "An index can be an array"),
    (lambda x: x[x > 0], "np.where"),
    (lambda x: len(np.unique(x)), "np.where"),
    (lambda x: x.tobytes(), "register the step"),
    (lambda x: setattr(x, "shape", (2, 2)), ".reshape()"),
    (lambda x: np.array_equal([x[0]], [1.0]), "np.stack"),
    (lambda x: x + np.random.rand(), "pure=False"),
    (lambda x: x + random.random(), "pure=False"),
    (lambda x: x + noise(), "pure=False"),
]


@pytest.mark.parametrize(("fn", "cure"), REFUSED)
def test_a_refusal_names_the_line_and_the_cure(fn, cure):
    line = f"{__file__}:{fn.__code__.co_firstlineno}: "
    with pytest.raises(osw.OpswitchError, match=f"(?s){re.escape(cure)}.*{re.escape(line)}"):
        osw.compile(fn)(X)


@pytest.mark.parametrize("transform", [osw.compile, under_vjp], ids=["compile", "vjp"])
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
        osw.compile(lambda x, options: x * options["missing"])(X, {"gain": 1.0})


@pytest.mark.parametrize("length", [2, 300_000])
def test_an_errstate_block_that_raises(length):
    @osw.compile
    def strict(x):
        with np.errstate(over="raise"):
            return np.exp(x)

    assert strict(np.zeros(length, np.float32)).min() == 1
    with pytest.raises(FloatingPointError):
        strict(np.full(length, 1000, np.float32))


def test_an_errstate_block_holds_whatever_state_the_first_call_had():
    @osw.compile
    def lenient(x):
        with np.errstate(divide="ignore"):
            return 1 / x

    for mode in ("ignore", "raise"):
        with np.errstate(all=mode):
            assert_same(lenient(np.zeros(1)), np.array([np.inf]))
