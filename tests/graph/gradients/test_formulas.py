"""Derivatives of NumPy's and SciPy's functions against finite differences."""

import numpy as np
import pytest
from scipy import special

from tests.graph.gradients import formulas
from tests.graph.gradients.differences import (
    Differences,
    curvature_of,
    directions,
    gradient_of,
    inner,
)
from tests.support import one_graph

pytestmark = [
    pytest.mark.parametrize("wrap", [lambda fn: fn, one_graph], ids=["eager", "compiled"]),
    pytest.mark.parametrize("formula", formulas.FORMULAS),
]


def differences_of(formula):
    loss, count = formulas.loss(formula, np, special), len(formulas.arguments(formula))
    return Differences(loss, lambda: formulas.arguments(formula), count)


@pytest.mark.sweep
def test_the_gradient_matches_finite_differences(formula, wrap):
    differences = differences_of(formula)
    value, gradients = wrap(gradient_of(differences.fn, differences.count))(*differences.make())
    differences.assert_near(value, differences.value, 1e-12)
    for found, expected in zip(gradients, differences.gradient(), strict=True):
        differences.assert_near(found, expected, 1e-8)


@pytest.mark.sweep
def test_the_second_derivative_matches_finite_differences(formula, wrap):
    differences = differences_of(formula)
    weights, *probes = (directions(differences.arrays, seed) for seed in range(4))
    _, found = wrap(curvature_of(differences.fn, weights))(*differences.make())
    for probe in probes:
        differences.assert_near(inner(found, probe), differences.curvature(weights, probe), 1e-6)
