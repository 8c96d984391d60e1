"""The sigmoid, the error function and the tails of the normal distribution."""

import math
from collections.abc import Sequence

from opswitch.kernels.llvm.ir.math import coefficients
from opswitch.kernels.llvm.ir.math.exponential import (
    LN2,
    exp_nonpositive,
    expm1_moderate,
    saturation,
)
from opswitch.kernels.llvm.ir.math.vector import Floats


def expit(x: Floats) -> Floats:
    decay = exp_nonpositive(-abs(x))
    return decay.where(x > 0, 1) / (decay + 1)


def erf(x: Floats) -> Floats:
    # erf(x) is -expm1(log(erfc(x))), and one polynomial fits that logarithm until erf rounds to 1.
    magnitude = abs(x).at_most(coefficients.ERF_LIMIT[x.width])
    log_erfc = magnitude.muladd(magnitude.polynomial(coefficients.ERF[x.width]), -magnitude)
    return expm1_moderate(log_erfc).copysign(x)


def erfc(x: Floats) -> Floats:
    tail = _gaussian_tail(abs(x), 1, coefficients.ERFC[x.width])
    return tail.where(x < 0, 2 - tail)


def ndtr(x: Floats) -> Floats:
    tail = _gaussian_tail(abs(x), 0.5, coefficients.NDTR[x.width]) * 0.5
    return tail.where(x > 0, 1 - tail)


def _gaussian_tail(x: Floats, rate: float, terms: Sequence[float]) -> Floats:
    """erfc(x sqrt(rate)) for x >= 0, as exp(-rate x**2) / (1 + x q) with q a fitted function."""
    x = x.at_most(math.sqrt(saturation(x) * LN2 / rate))
    factor = x * -rate
    exponent = x * factor
    gaussian = exp_nonpositive(exponent, tail=x.fma(factor, -exponent))
    center = coefficients.TAIL_CENTER
    return gaussian / x.muladd(((x - center) / (x + center)).polynomial(terms), 1)
