"""oneDNN's algorithm for each activation, for the element-wise, fused and backward kernels."""

import math
from typing import NamedTuple

from opswitch.kernels.onednn.declarations import C
from opswitch.kernels.onednn.primitive import PostOp, eltwise_post_op
from opswitch.operators.nn.nonlinearities import SELU_ALPHA, SELU_SCALE


class Algorithm(NamedTuple):
    """How oneDNN computes one activation, and where it falls short.

    from_output: the algorithm for a gradient that reads the result, where there is one.
    alpha, scale: a fixed parameter in place of the slope, and a factor on the result.
    exact_specials: NaN and infinities come out as from the reference body.
    faint: arguments for which its error, which is absolute, would swamp the result.
    """

    forward: C
    from_output: C | None = None
    alpha: float | None = None
    scale: float = 1.0
    exact_specials: bool = True
    faint: tuple[float, float] | None = None


ALGORITHMS = {
    "relu": Algorithm(C.eltwise_relu, C.eltwise_relu_use_dst_for_bwd, 0.0, exact_specials=False),
    "leaky": Algorithm(C.eltwise_relu),
    "rrelu": Algorithm(C.eltwise_relu),
    "clip": Algorithm(C.eltwise_clip, exact_specials=False),
    "gelu": Algorithm(C.eltwise_gelu_erf, alpha=0.0, exact_specials=False, faint=(-math.inf, -3.5)),
    "elu": Algorithm(C.eltwise_elu, faint=(-2e-3, 2e-3)),
    "selu": Algorithm(C.eltwise_elu, alpha=SELU_ALPHA, scale=SELU_SCALE, faint=(-2e-3, 2e-3)),
    "sigmoid": Algorithm(
        C.eltwise_logistic, C.eltwise_logistic_use_dst_for_bwd, 0.0, faint=(-math.inf, -70.0)
    ),
    "tanh": Algorithm(C.eltwise_tanh, C.eltwise_tanh_use_dst_for_bwd, 0.0),
    "softrelu": Algorithm(C.eltwise_soft_relu, alpha=1.0, faint=(-math.inf, -4.5)),
}


class Chain(NamedTuple):
    post_ops: list[PostOp]
    exact_specials: bool = True


def activation_chain(kind: str, alpha: float = 0.0, beta: float = 0.0) -> Chain:
    """`alpha` is the slope of "leaky" and "elu"; `alpha` and `beta` are the range of "clip"."""
    row = ALGORITHMS[kind]
    alpha = alpha if row.alpha is None else row.alpha
    steps = [eltwise_post_op(row.forward, alpha, beta if kind == "clip" else 0.0)]
    steps += [eltwise_post_op(C.eltwise_linear, row.scale)] * (row.scale != 1)
    # On its own, softrelu can fall a rounding error below zero.
    steps += [eltwise_post_op(C.eltwise_abs)] * (kind == "softrelu")
    is_relu = row.forward == C.eltwise_relu and abs(alpha) <= 1e-30
    return Chain(steps, row.exact_specials and not is_relu)
