"""The backward twins of Activation and LeakyReLU."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

from opswitch.dispatch.operator import operator
from opswitch.operators import checks
from opswitch.operators.activation import (
    SELU_ALPHA,
    SELU_SCALE,
    ActivationType,
    LeakyType,
    activation,
    activation_rule,
    fixed_slope,
    leaky_relu,
    leaky_relu_shape,
    slopes_shape,
)
from opswitch.operators.backward import parts
from opswitch.operators.backward.parts import as_gradient
from opswitch.operators.checks import Finite
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample
from opswitch.storage.errors import InvalidType
from opswitch.storage.layout import Array
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor

# The derivatives of the others follow from their outputs.
READS_DATA = ("softrelu", "softsign")

_DERIVATIVES: dict[str, Callable[[Array], Array]] = {
    # NaN counts as positive, as in oneDNN and PyTorch.
    "relu": lambda y: ~(y <= 0),
    "sigmoid": lambda y: y * (1 - y),
    "tanh": lambda y: 1 - y * y,
    "softrelu": special.expit,
    "softsign": lambda x: (1 / (1 + np.abs(x))) ** 2,
}


@operator(name="_backward_Activation")
@checks.quiet
def backward_activation(
    out_grad: Tensor, output: Tensor, data: Tensor | None = None, *, act_type: ActivationType
) -> Tensor:
    """The gradient of an activation that gave `output`. "softrelu" and "softsign" need `data`."""
    known: Any = data if act_type in READS_DATA else output
    return as_gradient(out_grad * _DERIVATIVES[act_type](checks.as_float(known)), output)


@backward_activation.infer_shape
def _activation_shape(out_grad: Spec, output: Spec, data: Spec | None, *, act_type: str) -> Spec:
    checks.numbers(output=output, data=data)
    parts.check_out_grad(out_grad, output)
    checks.shape("data", data, output.shape, "like 'output'")
    if data is None and act_type in READS_DATA:
        raise InvalidType(f"input 'data' must be given for act_type={act_type!r}")
    return parts.gradient_spec(output)


@activation.gradient
def _activation_gradient(dy: Tensor, y: Tensor, data: Tensor, *, act_type: Any) -> tuple[Tensor]:
    return (
        backward_activation(dy, y, data if act_type in READS_DATA else None, act_type=act_type),
    )


backward_activation.infer_storage(activation_rule)
backward_activation.add_samples(*(Sample(*[(2, 3, 4)] * 3, act_type=kind) for kind in _DERIVATIVES))


@operator(
    name="_backward_LeakyReLU", num_outputs=lambda attrs, _: 1 + (attrs["act_type"] == "prelu")
)
@checks.quiet
def backward_leaky_relu(
    out_grad: Tensor,
    data: Tensor,
    gamma: Tensor | None = None,
    *,
    act_type: LeakyType = "leaky",
    slope: Finite = 0.25,
    lower_bound: Finite = 0.125,
    upper_bound: Finite = 0.334,
) -> tuple[Tensor, ...]:
    """The gradient of LeakyReLU's data and, for "prelu", of `gamma`."""
    return parts.every_part(
        _leaky_parts(
            out_grad, data, gamma, act_type=act_type, slope=slope, lower_bound=lower_bound,
            upper_bound=upper_bound,
        )
    )  # fmt: skip


def _leaky_parts(
    out_grad: Array, data: Array, gamma: Array | None, *, act_type: str, **slopes: float
) -> parts.Parts:
    dy, x = checks.as_float(out_grad), checks.as_float(data)
    if gamma is None:
        slope = fixed_slope(act_type, **slopes)
        return [lambda: as_gradient(dy * _leaky_derivative(x, act_type, slope), data)]
    shape = slopes_shape(x.shape, gamma.shape)
    shared = tuple(axis for axis, length in enumerate(shape) if length == 1)
    return [
        lambda: as_gradient(np.where(x > 0, dy, dy * gamma.reshape(shape)), data),
        lambda: as_gradient((dy * np.minimum(x, 0)).sum(shared, float), data).reshape(gamma.shape),
    ]


def _leaky_derivative(x: Array, act_type: str, slope: float) -> Array:
    one = x.dtype.type(1)
    if act_type == "gelu":
        # Beyond 40 the density is zero in any float, and infinity times zero would be NaN.
        x = np.clip(x, -40, 40)
        result: Array = special.ndtr(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
        return result
    if act_type == "selu":
        return SELU_SCALE * _leaky_derivative(x, "elu", SELU_ALPHA)
    return np.where(x > 0, one, slope * np.exp(np.minimum(x, 0)) if act_type == "elu" else slope)


@backward_leaky_relu.infer_shape
def _leaky_shape(out_grad: Spec, data: Spec, gamma: Spec | None, **attrs: Any) -> list[Spec]:
    parts.check_out_grad(out_grad, leaky_relu_shape(data, gamma, **attrs))
    return [parts.gradient_spec(spec) for spec in (data, gamma) if spec]


@leaky_relu.gradient
def _leaky_gradient(
    dy: Tensor,
    y: Tensor,
    data: Tensor,
    gamma: Tensor | None,
    *,
    wanted: Sequence[bool] = (True, True),
    **attrs: Any,
) -> tuple[Tensor, ...]:
    if gamma is None:
        return *backward_leaky_relu(dy, data, **attrs), None
    return parts.only_wanted(backward_leaky_relu, wanted, dy, data, gamma, **attrs)


backward_leaky_relu.infer_storage(onednn_rule(lambda attrs: attrs["act_type"] != "prelu"))
parts.skip_unwanted(backward_leaky_relu, _leaky_parts)
backward_leaky_relu.add_samples(
    *(Sample((3, 8), (3, 8), act_type=kind) for kind in ("leaky", "elu", "selu", "gelu", "rrelu")),
    Sample((2, 3, 4), (2, 3, 4), (3,), act_type="prelu"),
)
