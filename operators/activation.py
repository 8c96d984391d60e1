"""Activation and LeakyReLU."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np
from scipy import special

from opswitch.dispatch.operator import operator
from opswitch.operators import checks
from opswitch.operators.checks import Finite
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample
from opswitch.storage.errors import InvalidType, InvalidValue
from opswitch.storage.layout import Array, Shape
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor

__all__ = ["activation", "leaky_relu"]

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805

ActivationType = Literal["relu", "sigmoid", "tanh", "softrelu", "softsign"]
LeakyType = Literal["leaky", "elu", "selu", "gelu", "prelu", "rrelu"]


def _softsign(x: Array) -> Array:
    # Dividing one infinity by another would give NaN for what tends to 1.
    limit = np.finfo(x.dtype).max
    x = np.clip(x, -limit, limit)
    result: Array = x / (1 + np.abs(x))
    return result


def _softrelu(x: Array) -> Array:
    result: Array = np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))
    return result


def _gelu(x: Array) -> Array:
    # The floor turns -inf * 0 into the limit, 0.
    result: Array = np.maximum(x, np.finfo(x.dtype).min) * (0.5 * special.erfc(-x / math.sqrt(2)))
    return result


def _elu(x: Array, slope: float) -> Array:
    return np.where(x > 0, x, slope * np.expm1(np.minimum(x, 0)))


_SMOOTH: dict[str, Callable[[Array], Array]] = {
    "sigmoid": special.expit,
    "tanh": np.tanh,
    "softrelu": _softrelu,
    "softsign": _softsign,
}


@operator(name="Activation")
@checks.quiet
def activation(data: Tensor, *, act_type: ActivationType) -> Tensor:
    """Apply an activation function to every element."""
    if act_type == "relu":
        return np.maximum(data, 0)
    return np.asarray(_SMOOTH[act_type](checks.as_float(data)), checks.floating(data.dtype))


@activation.infer_shape
def _activation_shape(data: Spec, *, act_type: str) -> Spec:
    checks.numbers(data=data)
    return Spec(data.shape, data.dtype if act_type == "relu" else checks.floating(data.dtype))


activation_rule = onednn_rule(lambda attrs: attrs["act_type"] != "softsign")
activation.infer_storage(activation_rule)
activation.add_samples(*(Sample((2, 3, 4), act_type=kind) for kind in ("relu", *_SMOOTH)))


@operator(name="LeakyReLU")
@checks.quiet
def leaky_relu(
    data: Tensor,
    gamma: Tensor | None = None,
    *,
    act_type: LeakyType = "leaky",
    slope: Finite = 0.25,
    lower_bound: Finite = 0.125,
    upper_bound: Finite = 0.334,
) -> Tensor:
    """An activation that lets negative values through.

    "leaky" and "elu" use `slope`. "prelu" takes its slopes from `gamma`, one per channel. "rrelu"
    uses the middle of its two bounds, as in inference.
    """
    x = checks.as_float(data)
    if act_type == "gelu":
        result = _gelu(x)
    elif act_type == "elu":
        result = _elu(x, slope)
    elif act_type == "selu":
        result = SELU_SCALE * _elu(x, SELU_ALPHA)
    elif gamma is not None:
        result = np.where(x > 0, x, x * gamma.reshape(slopes_shape(x.shape, gamma.shape)))
    else:
        result = np.where(x > 0, x, x * fixed_slope(act_type, slope, lower_bound, upper_bound))
    return np.asarray(result, checks.floating(data.dtype))


def fixed_slope(act_type: str, slope: float, lower_bound: float, upper_bound: float) -> float:
    return (lower_bound + upper_bound) / 2 if act_type == "rrelu" else slope


def slopes_shape(data: Shape, gamma: Shape) -> Shape:
    """The shape in which PReLU's slopes broadcast against the data."""
    if len(gamma) == 1 and len(data) > 1:
        return (1, gamma[0], *[1] * (len(data) - 2))
    return (1,) * len(data) if gamma in ((), (1,)) else gamma


@leaky_relu.infer_shape
def leaky_relu_shape(data: Spec, gamma: Spec | None, *, act_type: str, **_: float) -> Spec:
    if checks.one_dtype(data=data, gamma=gamma).itemsize > 8 and act_type == "gelu":
        raise InvalidType(f"'data' must be at most float64 for act_type='gelu', got {data.dtype}")
    if (gamma is None) == (act_type == "prelu"):
        raise InvalidType(
            f"input 'gamma' must be given for act_type='prelu' and for no other, got {act_type!r} "
            f"{'without' if gamma is None else 'with'} it"
        )
    if gamma is not None:
        slopes = slopes_shape(data.shape, gamma.shape)
        if len(slopes) != data.ndim or any(
            have not in (1, want) for have, want in zip(slopes, data.shape, strict=True)
        ):
            raise InvalidValue(
                f"'gamma' must have one slope per channel of 'data', of shape {data.shape}, or "
                f"broadcast to that shape, got {gamma.shape}"
            )
    return Spec(data.shape, checks.floating(data.dtype))


leaky_relu.infer_storage(onednn_rule())
leaky_relu.add_samples(
    *(Sample((2, 3, 4), act_type=kind, slope=0.3) for kind in ("leaky", "elu", "selu", "gelu")),
    Sample((2, 3, 4), act_type="rrelu"),
    Sample((2, 3, 4, 2), (3,), act_type="prelu"),
)
