"""The built-in fusions: a linear layer with the BatchNorm, sum and activation that follow it."""

from typing import Any

import numpy as np

from opswitch.dispatch.patterns import Link, Match, fusion
from opswitch.operators.arrays.binary import broadcast_add, elemwise_add
from opswitch.operators.arrays.reshaping import reshape
from opswitch.operators.arrays.scalar import clip, maximum_scalar, minimum_scalar
from opswitch.operators.arrays.slicing import pad
from opswitch.operators.arrays.unary import relu, sigmoid, tanh
from opswitch.operators.define.windows import per_axis
from opswitch.operators.fused.linear import (
    fold_batch_norm,
    fused_convolution,
    fused_fully_connected,
)
from opswitch.operators.nn.activation import activation, fixed_slope, leaky_relu
from opswitch.operators.nn.batch_norm import batch_norm, channel_scale
from opswitch.operators.nn.convolution import convolution
from opswitch.operators.nn.fully_connected import fully_connected
from opswitch.registry.records import BUILT_IN_PRIORITY
from opswitch.storage import DENSE, Device, Tensor
from opswitch.storage.lengths import lengths_in
from opswitch.storage.magnitude import is_moderate

# A larger factor could overflow in the weights what the unfused BatchNorm holds.
_MAX_FOLDED_SCALE = 1e15
_SUMS = ("elemwise_add", "broadcast_add")


def _not_plain_floats(call: Match) -> str | None:
    for value in filter(lambda each: each is not None, call.inputs):
        if value.stype is not DENSE or value.spec.device is not Device.CPU:
            return "only dense arrays on the CPU are fused"
    if call.output.dtype not in (np.float32, np.float64):
        return f"only float32 and float64 are fused, not {call.output.dtype}"
    if call.previous and call.previous.output != call.output:
        return f"it turns {call.previous.output} into {call.output}"
    if call.position and call.op not in _SUMS:
        return "the chain feeds one of its parameters"
    return None


def _cannot_fold(norm: Match) -> str | None:
    if not norm.flags.fuse_conv_bn:
        return "fuse_conv_bn is off"
    assert norm.previous is not None
    ndim = norm.output.ndim
    channels = 1 if norm.previous.op == "Convolution" else ndim - 1
    if norm.attrs["axis"] % ndim != channels:
        return "it does not normalise the layer's channels"
    return _not_plain_floats(norm) or _unbounded_scale(norm) or _unbounded_weights(norm.previous)


def _unbounded_weights(layer: Match) -> str | None:
    weight = layer.constants[1]
    if weight is None or is_moderate(weight):
        return None
    return "the layer's weights are NaN or huge"


def _unbounded_scale(norm: Match) -> str | None:
    """Weights that were scaled to infinities of both signs would sum to NaN."""
    _, gamma, _, _, variance = norm.constants
    gamma = np.ones(()) if norm.attrs["fix_gamma"] else gamma
    if gamma is None or variance is None:
        return "its scale is not a constant, and may be infinite"
    with np.errstate(all="ignore"):
        scale = channel_scale(gamma, variance, norm.attrs["eps"], fix_gamma=False)
    return None if (np.abs(scale) < _MAX_FOLDED_SCALE).all() else "its scale is NaN or huge"


def _addend(add: Match) -> Tensor:
    return add.inputs[0 if add.position else 1]


def _is_bias(add: Match) -> bool:
    """Exporters write a layer's bias as an addition of its own."""
    layer, bias = add.previous, add.constants[0 if add.position else 1]
    if bias is None or not layer or layer.previous or layer.inputs[2] is not None:
        return False
    shape = layer.inputs[1].shape[0], *[1] * (add.output.ndim - 2) * (layer.op == "Convolution")
    return bool((bias.shape[-len(shape) :], bias.size) == (shape, shape[0]))


def _cannot_sum(add: Match) -> str | None:
    if not add.flags.fuse_conv_sum:
        return "fuse_conv_sum is off"
    if _is_bias(add) and _addend(add).dtype == add.output.dtype:
        return _not_plain_floats(add)
    if add.previous and (add.previous.previous or add.previous).op == "FullyConnected":
        return "it adds no bias"
    if _addend(add).spec != add.output:
        return f"the addend is {_addend(add).spec}, and the sum {add.output}"
    return _not_plain_floats(add)


def _activation_attributes(act: Match | None) -> dict[str, Any]:
    if act is None:
        return {}
    given = dict(act.attrs)
    if act.op == "clip":
        return {"act": "clip", "alpha": given["a_min"], "beta": given["a_max"]}
    if act.op == "_maximum_scalar":
        return {"act": "clip", "alpha": given["scalar"], "beta": np.inf}
    kind = given.pop("act_type", act.op)
    if act.op != "LeakyReLU":
        return {"act": kind}
    return {
        "act": "leaky" if kind == "rrelu" else kind,
        "alpha": fixed_slope(kind, **given),
        "slopes": act.inputs[1],
    }


def _cannot_activate(act: Match) -> str | None:
    if not act.flags.fuse_conv_act:
        return "fuse_conv_act is off"
    fused = _activation_attributes(act)
    if fused["act"] == "softsign":
        return "oneDNN has no softsign"
    assert act.previous is not None
    if (
        act.quantized
        and fused["act"] == "clip"
        and act.previous.op in _SUMS
        and not _is_bias(act.previous)
    ):
        return "in int8 a sum works in its addend's units, which a clip's bounds are not in"
    if np.isnan(fused.get("alpha", 0.0)):
        return "its bound is NaN"
    slopes = fused.get("slopes")
    if slopes is not None and (act.output.ndim < 2 or slopes.shape != act.output.shape[1:2]):
        return "its slopes are not one per channel"
    return _not_plain_floats(act)


_BATCH_NORM = Link(batch_norm, optional=True, unless=_cannot_fold)
_SUM = Link(elemwise_add, broadcast_add, optional=True, unless=_cannot_sum)
_ACTIVATION = Link(
    *(activation, leaky_relu, clip, maximum_scalar, relu, sigmoid, tanh),
    optional=True,
    unless=_cannot_activate,
)


def _parameters(layer: Match, norm: Match | None, add: Match | None) -> tuple[Tensor, Tensor]:
    _, weight, bias = layer.inputs
    if add and _is_bias(add):
        bias = _addend(add) if _addend(add).ndim == 1 else reshape(_addend(add), shape=(-1,))
    if norm is None:
        return weight, bias
    eps, fix_gamma = norm.attrs["eps"], norm.attrs["fix_gamma"]
    return fold_batch_norm(weight, bias, *norm.inputs[1:], eps=eps, fix_gamma=fix_gamma)


@fusion(
    Link(convolution, unless=_not_plain_floats),
    _BATCH_NORM,
    _SUM,
    _ACTIVATION,
    priority=BUILT_IN_PRIORITY,
)
def fuse_convolution(
    conv: Match, norm: Match | None, add: Match | None, act: Match | None
) -> Tensor:
    geometry = {name: conv.attrs[name] for name in ("stride", "dilate", "pad", "num_group")}
    return fused_convolution(
        conv.inputs[0],
        *_parameters(conv, norm, add),
        addend=None if add is None or _is_bias(add) else _addend(add),
        **geometry,
        **_activation_attributes(act),
    )


@fusion(
    Link(fully_connected, unless=_not_plain_floats),
    _BATCH_NORM,
    _SUM,
    _ACTIVATION,
    priority=BUILT_IN_PRIORITY,
)
def fuse_fully_connected(
    layer: Match, norm: Match | None, add: Match | None, act: Match | None
) -> Tensor:
    return fused_fully_connected(
        layer.inputs[0],
        *_parameters(layer, norm, add),
        flatten=layer.attrs["flatten"],
        **_activation_attributes(act),
    )


def _no_plain_margins(padding: Match) -> str | None:
    widths = padding.attrs["pad_width"]
    is_zeros = padding.attrs["mode"] == "constant" and padding.attrs["constant_value"] == 0
    is_even = widths[::2] == widths[1::2] and not any(widths[:4]) and not lengths_in(widths)
    return _not_plain_floats(padding) if is_zeros and is_even else "a convolution pads otherwise"


def _reads_no_zeros(conv: Match) -> str | None:
    """Its own padding is skipped, where zeros would turn an infinite weight into NaN."""
    is_finite = (
        not conv.position and conv.constants[1] is not None and is_moderate(conv.constants[1])
    )
    return None if is_finite else "the weights may be infinite"


# TensorFlow's models, and their ports, pad in a step of their own.
@fusion(
    Link(pad, unless=_no_plain_margins),
    Link(convolution, unless=_reads_no_zeros),
    priority=BUILT_IN_PRIORITY + 1,
)
def fuse_padding(padding: Match, conv: Match) -> Tensor:
    more = padding.attrs["pad_width"][4::2]
    margins = [*map(sum, zip(more, per_axis("pad", conv.attrs["pad"], len(more), 0), strict=True))]
    return convolution(padding.inputs[0], *conv.inputs[1:], **{**conv.attrs, "pad": margins})


def _not_a_range(ceiling: Match) -> str | None:
    assert ceiling.previous is not None
    if not ceiling.flags.fuse_conv_act:
        return "fuse_conv_act is off"
    in_order = ceiling.previous.attrs["scalar"] <= ceiling.attrs["scalar"]
    return _not_plain_floats(ceiling) if in_order else "the floor is above the ceiling"


# This is how older checkpoints write ReLU6. It goes first, so that a layer can take in the clip.
@fusion(
    Link(maximum_scalar, unless=_not_plain_floats),
    Link(minimum_scalar, unless=_not_a_range),
    priority=BUILT_IN_PRIORITY + 1,
)
def fuse_range(floor: Match, ceiling: Match) -> Tensor:
    return clip(floor.inputs[0], a_min=floor.attrs["scalar"], a_max=ceiling.attrs["scalar"])
