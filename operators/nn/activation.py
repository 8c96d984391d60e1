"""Activation and LeakyReLU, which apply the functions of `nonlinearities.py`."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators.arrays import scalar
from opswitch.operators.define import backward, checks
from opswitch.operators.define.backward import Parts, as_gradient
from opswitch.operators.define.checks import Finite
from opswitch.operators.define.decompositions import decomposes
from opswitch.operators.define.registration import composite
from opswitch.operators.nn.nonlinearities import NONLINEARITIES
from opswitch.registry.facts import Reads, reading
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidType, InvalidValue
from opswitch.storage import Array, Shape, Spec, Tensor

ActivationType = Literal["relu", "sigmoid", "tanh", "softrelu", "softsign"]
LeakyType = Literal["leaky", "elu", "selu", "gelu", "prelu", "rrelu"]


@operator(name="Activation", derive=True)
@checks.quiet
def activation(data: Tensor, *, act_type: ActivationType) -> Tensor:
    """Apply an activation function to every element."""
    checks.numbers(data=data)
    if act_type == "relu":
        return NONLINEARITIES[act_type].function(data, 0)
    result = NONLINEARITIES[act_type].function(checks.as_float(data), 0)
    return result.astype(checks.floating(data.dtype), copy=False)


activation_rule = onednn_rule(lambda attrs: attrs["act_type"] != "softsign")
activation.infer_storage(activation_rule)
activation.add_samples(*(Sample((2, 3, 4), act_type=kind) for kind in get_args(ActivationType)))
activation.infer_bound(lambda data, *, act_type: NONLINEARITIES[act_type].bound(data, 0))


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
    slopes = fixed_slope(act_type, slope, lower_bound, upper_bound)
    if gamma is not None:
        slopes = gamma.reshape(slopes_shape(data.shape, gamma.shape))
    result = NONLINEARITIES[act_type].function(checks.as_float(data), slopes)
    return np.asarray(result, checks.floating(data.dtype))


@decomposes(activation, leaky_relu)
def _decomposed(data: Tensor, gamma: Tensor = None, *, act_type: str, **slopes: float) -> Tensor:
    if gamma is not None or data.dtype.kind != "f":
        raise TypeError("takes floats, and no slopes")
    return NONLINEARITIES[act_type].function(data, fixed_slope(act_type, **slopes) if slopes else 0)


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


@leaky_relu.infer_bound
def _leaky_bound(data: float, gamma: float, *, act_type: str, **slopes: float) -> float:
    slope = gamma if act_type == "prelu" else fixed_slope(act_type, **slopes)
    return NONLINEARITIES[act_type].bound(data, slope)


leaky_relu.infer_storage(onednn_rule())
leaky_relu.add_samples(
    *(Sample((2, 3, 4), act_type=kind, slope=0.3) for kind in ("leaky", "elu", "selu", "gelu")),
    Sample((2, 3, 4), act_type="rrelu"),
    Sample((2, 3, 4, 2), (3,), act_type="prelu"),
)


@operator(name="_backward_Activation", derive=True)
@checks.quiet
def backward_activation(
    out_grad: Tensor, output: Tensor, data: Tensor | None = None, *, act_type: ActivationType
) -> Tensor:
    """The gradient of an activation that gave `output`. "softrelu" and "softsign" need `data`."""
    kind = NONLINEARITIES[act_type]
    known: Any = output if kind.from_output else data
    return as_gradient(out_grad * kind.derivative(checks.as_float(known), 0), output)


@backward_activation.infer_shape
def _backward_shape(out_grad: Spec, output: Spec, data: Spec | None, *, act_type: str) -> Spec:
    checks.numbers(output=output, data=data)
    backward.check_out_grad(out_grad, output)
    checks.shape("data", data, output.shape, "like 'output'")
    if data is None and not NONLINEARITIES[act_type].from_output:
        raise InvalidType(f"input 'data' must be given for act_type={act_type!r}")
    return backward.gradient_spec(output)


@activation.gradient
@reading(lambda attrs: Reads(inputs=not NONLINEARITIES[attrs["act_type"]].from_output))
def _activation_gradient(dy: Tensor, y: Tensor, data: Tensor, *, act_type: Any) -> tuple[Tensor]:
    data = None if NONLINEARITIES[act_type].from_output else data
    return (backward_activation(dy, y, data, act_type=act_type),)


backward_activation.infer_storage(activation_rule)
backward_activation.add_samples(
    *(Sample(*[(2, 3, 4)] * 3, act_type=kind) for kind in get_args(ActivationType))
)


@backward.operator_for(leaky_relu, lambda attrs, _: 1 + (attrs["act_type"] == "prelu"), derive=True)
def backward_leaky_relu(
    out_grad: Array, data: Array, gamma: Array | None = None, **attrs: Any
) -> Parts:
    """The gradient of LeakyReLU's data and, for "prelu", of `gamma`."""
    dy, x = checks.as_float(out_grad), checks.as_float(data)
    if gamma is None:
        derivative = NONLINEARITIES[attrs["act_type"]].derivative
        return [lambda: as_gradient(dy * derivative(x, fixed_slope(**attrs)), data)]
    shape = slopes_shape(x.shape, gamma.shape)
    shared = tuple(axis for axis, length in enumerate(shape) if length == 1)
    return [
        lambda: as_gradient(np.where(x > 0, dy, dy * gamma.reshape(shape)), data),
        lambda: as_gradient((dy * np.minimum(x, 0)).sum(shared, float), data).reshape(gamma.shape),
    ]


@backward_leaky_relu.infer_shape
def _leaky_shape(out_grad: Spec, data: Spec, gamma: Spec | None, **attrs: Any) -> list[Spec]:
    backward.check_out_grad(out_grad, leaky_relu_shape(data, gamma, **attrs))
    return [backward.gradient_spec(spec) for spec in (data, gamma) if spec]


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
    return backward.only_wanted(backward_leaky_relu, wanted, dy, data, gamma, **attrs)


backward_leaky_relu.infer_storage(onednn_rule(lambda attrs: attrs["act_type"] != "prelu"))
backward_leaky_relu.add_samples(
    *(Sample((3, 8), (3, 8), act_type=kind) for kind in ("leaky", "elu", "selu", "gelu", "rrelu")),
    Sample((2, 3, 4), (2, 3, 4), (3,), act_type="prelu"),
)


@composite(Sample((3, 4)))
def softsign(data: Tensor) -> Tensor:
    """`data / (1 + abs(data))`."""
    return activation(data, act_type="softsign")


@composite(Sample((3, 4), alpha=0.5))
@checks.quiet
def hard_sigmoid(data: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    """`alpha * data + beta`, limited to the range from 0 to 1."""
    return scalar.clip(alpha * data + beta, a_min=0, a_max=1)
