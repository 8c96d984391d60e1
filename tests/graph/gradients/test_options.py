"""Gradients of functions with their options, on each layout, against finite differences."""

import numpy as np
import pytest
from scipy import special

import opswitch as osw
from tests.graph.gradients import formulas
from tests.graph.gradients.differences import Differences, directions, gradient_of, inner
from tests.graph.gradients.options import OPTIONS
from tests.support import one_graph
from tests.sweeps import sample

LAYOUTS = {
    "C": lambda x: x,
    "Fortran": lambda x: x.copy("F"),
    "reversed": lambda x: np.flip(np.flip(x).copy()) if x.ndim else x,
}


def check(formula, layout, wrap):
    def make():
        return [*map(LAYOUTS[layout], formulas.arguments(formula))]

    differences = Differences(formulas.loss(formula, np, special), make, len(make()))
    value, gradients = wrap(gradient_of(differences.fn, differences.count))(*make())
    differences.assert_near(value, differences.value, 1e-12)
    for seed in range(2):
        direction = directions(differences.arrays, seed)
        differences.assert_near(inner(gradients, direction), differences.slope(direction), 1e-7)


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("formula", OPTIONS)
def test_the_gradient_follows_the_options_and_the_layout(formula):
    for layout in sample(LAYOUTS, 2, formula):
        check(formula, layout, lambda fn: fn)
    check(formula, "Fortran", one_graph)


@pytest.mark.parametrize("order", ["A", "K"])
def test_a_write_through_a_view_in_memory_order(order):
    def cleared(x):
        y = 2 * x
        y.ravel(order)[1] = 0
        return y.sum()

    gradient = osw.value_and_grad(cleared)(np.ones((2, 3), order="F"))[1]
    assert gradient.tolist() == [[2, 2, 2], [0, 2, 2]]
