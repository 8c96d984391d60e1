"""Derivatives of NumPy's and SciPy's functions against JAX's."""

import numpy as np
import pytest
from scipy import special

from tests.graph.gradients import formulas
from tests.graph.gradients.differences import curvature_of, directions, gradient_of

pytestmark = pytest.mark.peers


@pytest.fixture
def jax():
    import jax
    import jax.scipy.special

    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield jax
    jax.config.update("jax_enable_x64", before)


@pytest.mark.parametrize("formula", formulas.FORMULAS)
def test_first_and_second_derivatives_match_those_of_jax(formula, jax):
    arguments = formulas.arguments(formula)
    weights, count = directions(arguments, 0), len(arguments)
    theirs = jax.value_and_grad(
        formulas.loss(formula, jax.numpy, jax.scipy.special), tuple(range(count))
    )
    # The gradient's derivative along the weights is the Hessian times them.
    (value, first), (_, second) = jax.jit(lambda *at: jax.jvp(theirs, at, tuple(weights)))(
        *arguments
    )

    loss = formulas.loss(formula, np, special)
    our_value, our_first = gradient_of(loss, count)(*arguments)
    _, our_second = curvature_of(loss, weights)(*arguments)
    pairs = zip([our_value, *our_first, *our_second], [value, *first, *second], strict=True)
    for found, expected in pairs:
        np.testing.assert_allclose(
            found, np.asarray(expected), rtol=1e-8, atol=1e-9, equal_nan=False, strict=True
        )
