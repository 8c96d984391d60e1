"""Activations as chains of post-ops, for the element-wise kernels and the fused ones alike."""

from typing import NamedTuple

from opswitch.kernels.onednn.declarations import C
from opswitch.kernels.onednn.primitive import PostOp, eltwise_post_op
from opswitch.operators.activation import SELU_ALPHA, SELU_SCALE


class Chain(NamedTuple):
    """`exact_specials` is whether NaN and infinities come out as from the reference body."""

    post_ops: list[PostOp]
    exact_specials: bool = True


def activation_chain(kind: str, alpha: float = 0.0, beta: float = 0.0) -> Chain:
    """`alpha` is the slope of "leaky" and "elu"; `alpha` and `beta` are the range of "clip"."""
    step = eltwise_post_op
    return {
        "relu": Chain([step(C.eltwise_relu)], exact_specials=False),
        "leaky": Chain([step(C.eltwise_relu, alpha)], exact_specials=abs(alpha) > 1e-30),
        "clip": Chain([step(C.eltwise_clip, alpha, beta)], exact_specials=False),
        "gelu": Chain([step(C.eltwise_gelu_erf)], exact_specials=False),
        "elu": Chain([step(C.eltwise_elu, alpha)]),
        "selu": Chain([step(C.eltwise_elu, SELU_ALPHA), step(C.eltwise_linear, SELU_SCALE)]),
        "sigmoid": Chain([step(C.eltwise_logistic)]),
        "tanh": Chain([step(C.eltwise_tanh)]),
        # On its own it can fall a rounding error below zero.
        "softrelu": Chain([step(C.eltwise_soft_relu, 1.0), step(C.eltwise_abs)]),
    }[kind]
