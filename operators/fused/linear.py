"""Operators that fusion makes: a linear layer, then a sum and an activation."""

from typing import Any, Literal

import numpy as np

from opswitch.dispatch.operator import definition_of, operator
from opswitch.operators.define import checks
from opswitch.operators.define.checks import NotNegative, Positive
from opswitch.operators.define.registration import built_in
from opswitch.operators.define.windows import Margins, Steps
from opswitch.operators.fused import epilogues
from opswitch.operators.nn.activation import leaky_relu_shape
from opswitch.operators.nn.batch_norm import channel_scale
from opswitch.operators.nn.convolution import convolution, convolution_shape
from opswitch.operators.nn.fully_connected import (
    filter_products,
    fully_connected,
    fully_connected_shape,
    linear_bound,
)
from opswitch.operators.nn.nonlinearities import NONLINEARITIES
from opswitch.registry.facts import Bound
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.runtime.errors import InvalidOption
from opswitch.storage import Spec, Tensor

Act = Literal[
    "relu", "sigmoid", "tanh", "softrelu", "leaky", "elu", "selu", "gelu", "prelu", "clip"
]


@built_in(name="_fused_Convolution", products=filter_products, int8_layer="_int8_Convolution")
@checks.quiet
def fused_convolution(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    slopes: Tensor | None = None,
    *,
    stride: Steps = (),
    dilate: Steps = (),
    pad: Margins = (),
    num_group: Positive = 1,
    act: Act | None = None,
    alpha: float = 0.0,
    beta: float = 0.0,
) -> Tensor:
    """`act(Convolution(data, weight, bias) + addend)`.

    `alpha` is the slope of "leaky" and "elu", `alpha` and `beta` are the range of "clip", and
    `slopes` are those of "prelu".
    """
    result = definition_of(convolution).body(
        data, weight, bias, stride=stride, dilate=dilate, pad=pad, num_group=num_group
    )
    inputs = {"addend": addend, "slopes": slopes}
    return epilogues.applied(result, 1, inputs, {"act": act, "alpha": alpha, "beta": beta})


@built_in(name="_fused_FullyConnected", products=filter_products, int8_layer="_int8_FullyConnected")
@checks.quiet
def fused_fully_connected(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    slopes: Tensor | None = None,
    *,
    flatten: bool = True,
    act: Act | None = None,
    alpha: float = 0.0,
    beta: float = 0.0,
) -> Tensor:
    """`act(FullyConnected(data, weight, bias))`, with `act` as in `_fused_Convolution`."""
    result = definition_of(fully_connected).body(data, weight, bias, flatten=flatten)
    inputs = {"slopes": slopes}
    return epilogues.applied(result, -1, inputs, {"act": act, "alpha": alpha, "beta": beta})


@fused_convolution.infer_bound
@fused_fully_connected.infer_bound
def _fused_bound(*inputs: Bound, act: str | None, alpha: float, beta: float, **_: Any) -> float:
    *operands, slopes = inputs
    sums = linear_bound(*operands)
    if act is None or not sums < 1e38:
        return sums
    if act == "clip":
        return float(np.abs(np.clip([-sums, sums], alpha, beta)).max())
    return NONLINEARITIES[act].bound(sums, slopes if act == "prelu" else alpha)


def check_activation(
    result: Spec, slopes: Spec | None, *, act: str | None, alpha: float, beta: float, **_: Any
) -> None:
    checks.floats(data=result)
    if not (alpha <= beta if act == "clip" else np.isfinite(alpha)):
        raise InvalidOption(f"attribute 'alpha' must be finite, or at most 'beta', got {alpha}")
    leaky_relu_shape(result, slopes, act_type=act or "none")
    if slopes is not None:
        checks.rank("slopes", slopes, 1, 1)
        checks.shape("slopes", slopes, result.shape[1:2], "one per channel")


@fused_convolution.infer_shape
def _convolution_shape(*specs: Any, **attrs: Any) -> Spec:
    data, weight, bias, addend, slopes = specs
    result = convolution_shape(
        data, weight, bias, kernel=None, num_filter=None, no_bias=None, **attrs
    )
    checks.one_dtype(data=data, addend=addend)
    checks.shape("addend", addend, result.shape, "like the convolution's result")
    check_activation(result, slopes, **attrs)
    return result


@fused_fully_connected.infer_shape
def _fully_connected_shape(
    data: Spec, weight: Spec, bias: Spec | None, slopes: Spec | None, *, flatten: bool, **attrs: Any
) -> Spec:
    result = fully_connected_shape(
        data, weight, bias, num_hidden=None, no_bias=None, flatten=flatten
    )
    check_activation(result, slopes, **attrs)
    return result


@operator(name="_fold_BatchNorm", num_outputs=2)
@checks.quiet
def fold_batch_norm(
    weight: Tensor,
    bias: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    moving_mean: Tensor,
    moving_var: Tensor,
    *,
    eps: NotNegative,
    fix_gamma: bool,
) -> tuple[Tensor, Tensor]:
    """The weight and bias with which a linear layer does the BatchNorm after it too."""
    scale = channel_scale(gamma, moving_var, eps, fix_gamma)
    offset = np.zeros(len(weight)) if bias is None else bias.reshape(len(weight)).astype(float)
    scaled = weight * scale.astype(weight.dtype).reshape(len(weight), *[1] * (weight.ndim - 1))
    return scaled, ((offset - moving_mean) * scale + beta).astype(weight.dtype)


@fold_batch_norm.infer_shape
def _fold_shape(weight: Spec, bias: Spec | None, *statistics: Spec, **_: Any) -> tuple[Spec, Spec]:
    checks.one_dtype(weight=weight, bias=bias)
    checks.floats(weight=weight)
    checks.rank("weight", weight, 2)
    channels = weight.shape[:1]
    named = dict(zip(("gamma", "beta", "moving_mean", "moving_var"), statistics, strict=True))
    checks.numbers(**named)
    for name, spec in named.items():
        checks.shape(name, spec, channels, "one value per channel")
    if bias is not None and bias.shape != (*channels, 1):
        checks.shape("bias", bias, channels, "one value per channel")
    return weight, Spec(channels, weight.dtype)


fused_convolution.infer_storage(onednn_rule())
fused_fully_connected.infer_storage(onednn_rule())

_LAYER = (2, 3, 5, 5), (4, 3, 3, 3), (4,)
fused_convolution.add_samples(
    Sample(*_LAYER, (2, 4, 5, 5), pad=1, act="relu"),
    Sample(*_LAYER, None, (4,), act="prelu"),
    Sample((1, 4, 6), (4, 1, 3), num_group=4, act="clip", alpha=-1.0, beta=0.5),
    Sample(*_LAYER, stride=2, act="gelu"),
)
fused_fully_connected.add_samples(
    Sample((3, 2, 4), (5, 8), (5,), act="tanh"), Sample((3, 4), (5, 4), None, (5,), act="prelu")
)
fold_batch_norm.add_samples(
    Sample((3, 4), (3,), (3,), (3,), (3,), Uniform((3,), 0.5, 2), eps=1e-3, fix_gamma=False)
)
