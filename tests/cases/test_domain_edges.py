"""Gradients where a function stops being smooth, defined or finite."""

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from tests.support import BACKENDS, one_graph

pytestmark = pytest.mark.filterwarnings("error")
INF, NAN = np.inf, np.nan


def gradients(fn, *values, dy=1.0, compiled=False):
    def pulled(*arrays):
        y, pullback = osw.vjp(fn, *arrays)
        return pullback(np.full(y.shape, dy, np.float32))

    return (one_graph(pulled) if compiled else pulled)(*map(np.float32, values))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("bases", "exponents", "to_bases", "to_exponents"),
    [
        ([0, 0, 0], [3, 1, 2], [0, 1, 0], [0, 0, 0]),
        ([0, 1e-45, 1], [0, 0, 0], [0, 0, 0], [0, np.log(np.float32(1e-45)), 0]),
        ([0, INF], [0.5, -1], [INF, 0], [0, 0]),
        ([-2], [2], [-4], [NAN]),
    ],
)
def test_a_power_has_no_slope_where_it_is_flat(bases, exponents, to_bases, to_exponents, compiled):
    found = gradients(ops.broadcast_power, bases, exponents, compiled=compiled)
    np.testing.assert_allclose(found, [to_bases, to_exponents], rtol=1e-6)


def test_a_power_has_second_derivatives():
    def slope(x):
        return osw.value_and_grad(lambda x: ops.sum(ops.broadcast_power(x, np.float32([3]))))(x)[1]

    np.testing.assert_allclose(gradients(slope, [0, 2])[0], [0, 12])


@pytest.mark.parametrize("settings", BACKENDS)
@pytest.mark.parametrize("name", ["relu", "sigmoid", "tanh"])
def test_both_spellings_of_an_activation_have_one_gradient(name, settings):
    values = [NAN, INF, -INF, 0, -0.0, 1, -1, 30]
    with osw.config(fallback="ignore", **settings):
        [layer] = gradients(lambda x: ops.activation(x, act_type=name), values)
        np.testing.assert_allclose(gradients(name, values)[0], layer, atol=1e-7)


@pytest.mark.parametrize("name", ["broadcast_maximum", "broadcast_minimum"])
def test_an_infinite_gradient_reaches_only_the_operand_that_was_taken(name):
    found = gradients(name, [1, 2], [2, 1], dy=INF)
    assert sorted(np.ravel(found)) == [0, 0, INF, INF]


@pytest.mark.parametrize(("name", "power"), [("arcsin", -0.5), ("arccos", -0.5), ("arctanh", -1)])
def test_a_slope_keeps_its_digits_near_one(name, power):
    x = np.float32([0.9998, -0.99983])
    exact = (1 - x.astype(float) ** 2) ** power
    np.testing.assert_allclose(abs(gradients(name, x)[0]), exact, rtol=1e-6)


def test_the_gradient_of_l2_normalization_survives_squares_that_overflow():
    [small], [large] = (gradients(ops.l2_normalization, [[3 * k, 4 * k]]) for k in (1, 1e20))
    np.testing.assert_allclose(large * 1e20, small, rtol=1e-5)
