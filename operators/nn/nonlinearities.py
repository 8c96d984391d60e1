"""Each activation function, defined once. The operators of every spelling read this table."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opswitch.runtime import special
from opswitch.storage import Array

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


class Nonlinearity(NamedTuple):
    """Each function also takes the `slope` for negative values, which most have no use for.

    derivative: from the result if `from_output`, and otherwise from the argument.
    bound: on the result's magnitude, from one on the argument's.
    homogeneous: f(c * x) is c * f(x) for every c > 0, so it works in any units.
    """

    function: Callable[[Array, Any], Any]
    derivative: Callable[[Array, Any], Any]
    bound: Callable[[float, float], float] = lambda x, slope: x
    from_output: bool = False
    homogeneous: bool = False


def _softsign(x: Array, _: float) -> Any:
    # Dividing one infinity by another would give NaN for what tends to 1.
    limit = np.finfo(x.dtype).max
    x = np.clip(x, -limit, limit)
    return x / (1 + np.abs(x))


def _gelu(x: Array, _: float) -> Any:
    # The floor turns -inf * 0 into the limit, 0.
    return np.maximum(x, np.finfo(x.dtype).min) * (0.5 * special.erfc(-x / math.sqrt(2)))


def _gelu_derivative(x: Array, _: float) -> Any:
    # Beyond 40 the density is zero in any float, and infinity times zero would be NaN.
    x = np.clip(x, -40, 40)
    return special.ndtr(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _elu(x: Array, slope: float) -> Array:
    return np.where(x > 0, x, slope * np.expm1(np.minimum(x, 0)))


def _elu_derivative(x: Array, slope: float) -> Array:
    return np.where(x > 0, x.dtype.type(1), slope * np.exp(np.minimum(x, 0)))


_LEAKY = Nonlinearity(
    lambda x, slope: np.where(x > 0, x, x * slope),
    lambda x, slope: np.where(x > 0, x.dtype.type(1), slope),
    lambda x, slope: x * max(1, abs(slope)),
    homogeneous=True,
)

NONLINEARITIES = {
    # NaN counts as positive in the derivative, as in oneDNN and PyTorch.
    "relu": Nonlinearity(
        lambda x, _: np.maximum(x, x.dtype.type(0)),
        lambda y, _: ~(y <= 0),
        from_output=True,
        homogeneous=True,
    ),
    "sigmoid": Nonlinearity(
        lambda x, _: special.expit(x), lambda y, _: y * (1 - y), lambda *_: 1, from_output=True
    ),
    "tanh": Nonlinearity(
        lambda x, _: np.tanh(x), lambda y, _: 1 - y * y, lambda *_: 1, from_output=True
    ),
    "softrelu": Nonlinearity(
        lambda x, _: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
        lambda x, _: special.expit(x),
        lambda x, _: x + 1,
    ),
    "softsign": Nonlinearity(_softsign, lambda x, _: (1 / (1 + np.abs(x))) ** 2),
    **dict.fromkeys(("leaky", "prelu", "rrelu"), _LEAKY),
    "elu": Nonlinearity(_elu, _elu_derivative, lambda x, slope: max(x, abs(slope))),
    "selu": Nonlinearity(
        lambda x, _: SELU_SCALE * _elu(x, SELU_ALPHA),
        lambda x, _: SELU_SCALE * _elu_derivative(x, SELU_ALPHA),
        lambda x, _: 2 * x,
    ),
    "gelu": Nonlinearity(_gelu, _gelu_derivative),
}
