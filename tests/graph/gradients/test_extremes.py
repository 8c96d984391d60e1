"""Derivatives at huge and tiny arguments, and near removable singularities."""

import math

import numpy as np
import pytest
from scipy import special

import opswitch as osw
from opswitch import ops
from opswitch.operators.numpy.derivatives import SLOPES
from tests.support import one_graph

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Each slope is exact, or the first term of a series whose others are far below rounding.
KNOWN = [
    ("np.logaddexp(x, x)", -1e9, 1),
    ("np.logaddexp2(x, x)", 1e20, 1),
    ("np.logaddexp(x, x)", -np.inf, 1),
    ("np.logaddexp.reduce(np.stack([x, x, x, x]))", -1e9, 1),
    ("np.logaddexp.reduce(np.stack([x, 0 * x - 2.0**60, 0 * x - 2.0**60]))", -(2.0**60), 1 / 3),
    ("special.log_ndtr(x)", -1e4, 1e4 + 1e-4),
    ("special.log_ndtr(x)", -1e15, 1e15),
    ("special.expit(x)", 40, math.exp(-40)),
    ("ops.sigmoid(x)", 40, math.exp(-40)),
    ("np.tanh(x)", -20, 4 * math.exp(-40)),
    ("ops.tanh(x)", 20, 4 * math.exp(-40)),
    ("special.erfcx(x)", 1e10, -1e-20 / math.sqrt(math.pi)),
    ("special.i0e(x)", 1e12, -0.5e-18 / math.sqrt(2 * math.pi)),
    ("special.i1e(x)", -1e12, -0.5e-18 / math.sqrt(2 * math.pi)),
    ("special.j1(x)", 0, 0.5),
    ("special.rgamma(x)", 0, 1),
    ("special.rgamma(x)", -3, -6),
    ("special.psi(x)", -1e6 - 0.5, math.pi**2 - 1 / (1e6 + 1)),
    ("special.betaln(x, 1)", 1e12, -1e-12),
    ("special.beta(x, -0.5)", 0.5, -2 * math.pi),
    ("special.gammainc(1, x)", 0, 1),
    ("special.gammainc(2.0**40, x)", 2**40, 2**-20 / math.sqrt(2 * math.pi)),
    ("special.rel_entr(0, x)", 0, 0),
    ("np.sinc(x)", 2**-20, -(math.pi**2) / 3 * 2**-20),
    ("np.sinc(x)", 2**-12, -(math.pi**2) / 3 * 2**-12 + math.pi**4 / 30 * 2**-36),
    ("np.arctan2(x, 1e30)", 1e30, 0.5e-30),
    ("np.arctan2(x, 1e-30)", 1e-30, 0.5e30),
    ("np.interp(x, [0, 1, 2], [0, 3, 6])", 1, 3),
]


@pytest.mark.parametrize(("source", "at", "slope"), KNOWN)
def test_a_slope_whose_usual_formula_fails(source, at, slope):
    fn = eval(f"lambda x: ({source}).sum()", {"np": np, "special": special, "ops": ops})
    differentiated = osw.value_and_grad(fn)
    for wrapped, dtype, tolerance in (
        (differentiated, np.float64, 1e-10),
        (differentiated, np.float32, 1e-5),
        (one_graph(differentiated), np.float32, 1e-5),
    ):
        gradient = wrapped(np.full(2, at, dtype))[1]
        assert gradient.dtype == dtype
        np.testing.assert_allclose(gradient, slope, tolerance)


@pytest.mark.parametrize(
    ("function", "at", "expected"),
    [
        (special.psi, 1.0, math.pi**4 / 15),
        (special.erfcx, 0.0, -8 / math.sqrt(math.pi)),
        (special.rgamma, 0.0, 3 * np.euler_gamma**2 - math.pi**2 / 2),
        (special.j1, 0.0, -3 / 8),
        (np.sinc, 0.0, 0),
    ],
)
def test_a_formula_that_is_not_taken_leaves_the_third_derivative_alone(function, at, expected):
    def derivative(fn):
        return lambda x: osw.value_and_grad(fn)(x)[1]

    np.testing.assert_allclose(derivative(derivative(derivative(function)))(at), expected, 1e-12)


MAGNITUDES = [1e-37, 1e-20, 1e-8, 2e-4, 0.01, 0.3, 0.999, 1, 1.001, 3, 12, 30.5, 80, 1e4, 1e7, 1e20]
POINTS = np.array([0, *MAGNITUDES, *np.negative(MAGNITUDES)], np.float32)
UFUNCS = [each for each in SLOPES if isinstance(each, np.ufunc) and each is not np.ldexp]


def value_and_slope(function, operands, at):
    y, pullback = osw.vjp(lambda x: function(*operands[:at], x, *operands[at + 1 :]), operands[at])
    return y, pullback(np.ones_like(y))[0]


@pytest.mark.parametrize("function", UFUNCS, ids=lambda each: each.__name__)
def test_float32_agrees_with_float64(function):
    operands = [grid.ravel() for grid in np.meshgrid(*[POINTS] * function.nin)]
    for at in (at for at, slope in enumerate(SLOPES[function]) if slope):
        y, found = value_and_slope(function, operands, at)
        expected = value_and_slope(function, [each.astype(float) for each in operands], at)[1]
        in_range = np.isfinite(y) & (np.abs(expected) < 1e37)
        assert in_range.any()
        np.testing.assert_allclose(found[in_range], expected[in_range], 3e-5, 1e-36)


@pytest.mark.parametrize("wrap", [lambda fn: fn, one_graph], ids=["eager", "compiled"])
def test_the_gradient_of_a_singular_matrix_s_determinant_is_its_cofactors(wrap):
    matrices = np.array([[[1.0, 2], [3, 6]], [[0, 0], [0, 0]], [[1, 2], [3, 4]]])
    gradient = wrap(osw.value_and_grad(lambda a: np.linalg.det(a).sum()))(matrices)[1]
    np.testing.assert_allclose(gradient, matrices[:, ::-1, ::-1] * [[1, -1], [-1, 1]], 1e-12)
