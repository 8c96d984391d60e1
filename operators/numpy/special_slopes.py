"""Slopes of SciPy's special functions, whose textbook formulas cancel or give 0 * infinity.

A formula that `where` does not take gets a harmless argument, to keep higher derivatives finite.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opswitch.operators.numpy.ufuncs import half_turns
from opswitch.operators.primitives.chain import chain
from opswitch.operators.primitives.elementwise import apply
from opswitch.runtime import special

_ROOT_PI = math.sqrt(math.pi)


def widened(slope: Callable[..., Any]) -> Callable[..., Any]:
    """A slope of the operands alone, in float64, in which SciPy computes every dtype anyway."""

    def in_float64(y: Any, *operands: Any) -> Any:
        return slope(*(each.astype(np.float64) for each in operands)).astype(y.dtype)

    return in_float64


def hurwitz_zeta(s: Any, x: Any) -> Any:
    return special.zeta(s, x).astype(x.dtype)


def trigamma(x: Any) -> Any:
    """By reflection below zero, where SciPy adds a term for each integer on the way up."""
    zeta = apply(hurwitz_zeta, 2, np.where(x < 0, 1 - x, x))
    return np.where(x < 0, (math.pi / half_turns(np.where(x < 0, x, 0.5))[0]) ** 2 - zeta, zeta)


def rgamma(x: Any) -> Any:
    """By reflection on the left, where the function is zero at the poles of `psi`."""
    left, right = np.where(x < 0.5, x, 0), np.where(x < 0.5, 1, x)
    sin, cos = half_turns(left)
    reflected = special.gamma(1 - left) * (cos - sin * special.psi(1 - left) / math.pi)
    return np.where(x < 0.5, reflected, -apply(chain, special.rgamma(right), special.psi(right)))


def betaln(a: Any, b: Any) -> Any:
    """psi(a) - psi(a + b). Over a short way, that is Gauss's rule for the integral of its slope."""
    is_short = np.abs(b) < 1e-3 * a
    # SciPy's zeta is quickest for a huge argument.
    nodes = (np.where(is_short, a + b * (0.5 + side / math.sqrt(12)), 1e9) for side in (-1, 1))
    first, second = (apply(hurwitz_zeta, 2, each) for each in nodes)
    return np.where(is_short, -b / 2 * (first + second), special.psi(a) - special.psi(a + b))


def beta(a: Any, b: Any) -> Any:
    value = special.beta(a, b)
    is_zero = (value == 0) & (a + b <= 0)
    first, second = (special.gamma(np.where(is_zero, each, 1)) for each in (a, b))
    return np.where(is_zero, first * second * rgamma(a + b), value * betaln(a, b))


def erfcx(x: Any) -> Any:
    """By the asymptotic series on the right."""
    small, series = 0.5 * np.where(x > 50, x, 1) ** -2, 1
    for odd in (11, 9, 7, 5, 3):
        series = 1 - odd * small * series
    return np.where(x > 50, -small * series, _ROOT_PI * x * special.erfcx(x) - 1) * (2 / _ROOT_PI)


def log_ndtr(x: Any) -> Any:
    return math.sqrt(2 / math.pi) / special.erfcx(x / -math.sqrt(2))


def _scaled_bessel(v: Any, x: Any, value: Any, unscaled_slope: Any) -> Any:
    """Far out, the logarithmic derivative of the asymptotic series."""
    is_far = np.abs(x) > 1000 * (1 + v * v)
    far, term, total, weighted = np.where(is_far, x, np.inf), 1.0, 1.0, 0.5
    for k in range(1, 5):
        term = term * ((2 * k - 1) ** 2 - 4 * v * v) / (8 * k * np.abs(far))
        total, weighted = total + term, weighted + (k + 0.5) * term
    return np.where(is_far, -value * weighted / total / far, unscaled_slope - np.sign(x) * value)


def i0e(x: Any) -> Any:
    return _scaled_bessel(0, x, special.i0e(x), special.i1e(x))


def i1e(x: Any) -> Any:
    value = special.i1e(x)
    return _scaled_bessel(1, x, value, special.i0e(x) - _over_x(value, x, special.ive, 1))


def ive(v: Any, x: Any) -> Any:
    return _scaled_bessel(v, x, special.ive(v, x), bessel(special.ive, 1, v, x))


def i1(x: Any) -> Any:
    return special.i0(x) / 2 + special.iv(2, x) / 2


def j1(x: Any) -> Any:
    return special.j0(x) - _over_x(special.j1(x), x, special.jv, -1)


def _over_x(value: Any, x: Any, function: Any, sign: int) -> Any:
    """A Bessel function of order 1 over its argument. Near zero, its neighbours give that."""
    is_near, by_neighbours = np.abs(x) < 1, (function(0, x) - sign * function(2, x)) / 2
    return np.where(is_near, by_neighbours, value / np.where(is_near, 1, x))


def bessel(function: Any, sign: int, v: Any, x: Any) -> Any:
    """The first form loses a tiny order in `v - 1`, and the second divides by zero."""
    above = sign * function(v + 1, x)
    is_tiny = (np.abs(v) < 0.5) & (x != 0)
    by_quotient = v * function(v, x) / np.where(is_tiny, x, 1) + above
    return np.where(is_tiny, by_quotient, (function(v - 1, x) + above) / 2)


def gammainc(a: Any, x: Any) -> Any:
    """The density. For a large `a`, Stirling's series cancels its large terms in advance."""
    plain = special.xlogy(a - 1, x) - x - special.gammaln(a)
    excess = (x - a) / a
    stirling = a * (np.log1p(excess) - excess) + np.log(a / (2 * math.pi)) / 2 - 1 / (12 * a)
    density = np.exp(np.where((a > 1e4) & (x > 0), stirling - np.log(x), plain))
    return np.where(x == np.inf, 0, density)


def betainc(a: Any, b: Any, x: Any) -> Any:
    return np.exp(special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - special.betaln(a, b))


def stdtr(df: Any, t: Any) -> Any:
    density = np.exp(-(df + 1) / 2 * np.log1p(t * t / df) - special.betaln(0.5, df / 2))
    return np.where(
        df == np.inf, np.exp(-t * t / 2) / math.sqrt(2 * math.pi), density / np.sqrt(df)
    )


def expn(n: Any, x: Any) -> Any:
    return -np.where(n == 0, np.exp(-x) * (1 + x) / (x * x), special.expn(np.maximum(n - 1, 0), x))
