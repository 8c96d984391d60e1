"""The backward twins of BatchNorm and LRN."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators import checks
from opswitch.operators.backward import parts
from opswitch.operators.backward.parts import as_gradient
from opswitch.operators.checks import Finite, NotNegative
from opswitch.operators.normalization import (
    Fraction,
    Odd,
    batch_norm,
    batch_norm_shape,
    batch_statistics,
    centred,
    channel_scale,
    lrn,
    lrn_shape,
    neighbour_sum,
    uses_batch_statistics,
)
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.storage.errors import InvalidType
from opswitch.storage.layout import Array
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor


@operator(name="_backward_BatchNorm", num_outputs=3)
@checks.quiet
def backward_batch_norm(
    out_grad: Tensor,
    data: Tensor,
    gamma: Tensor,
    moving_mean: Tensor | None = None,
    moving_var: Tensor | None = None,
    *,
    eps: NotNegative = 1e-3,
    momentum: Fraction = 0.9,
    fix_gamma: bool = False,
    use_global_stats: bool = False,
    axis: int = 1,
    training: bool = False,
) -> tuple[Tensor, ...]:
    """The gradients of BatchNorm's data, gamma and beta.

    The batch's statistics are computed again. The moving ones are needed only where the forward
    pass normalised with them, and are never changed.
    """
    return parts.every_part(
        _batch_norm_parts(
            out_grad, data, gamma, moving_mean, moving_var, eps=eps, fix_gamma=fix_gamma,
            use_global_stats=use_global_stats, axis=axis, training=training,
        )
    )  # fmt: skip


def _batch_norm_parts(
    out_grad: Array, data: Array, gamma: Array, mean: Any, variance: Any, **attrs: Any
) -> parts.Parts:
    dy, x = (np.moveaxis(checks.as_float(each), attrs["axis"], -1) for each in (out_grad, data))
    if from_batch := uses_batch_statistics(attrs):
        mean, variance = batch_statistics(x)
    scale = channel_scale(gamma, variance, attrs["eps"], attrs["fix_gamma"]).astype(x.dtype)
    unit = channel_scale(gamma, variance, attrs["eps"], fix_gamma=True).astype(x.dtype)
    normalised = cache(lambda: centred(x, mean) * unit)
    d_scale = cache(lambda: parts.channel_sums(dy * normalised(), -1))
    d_shift = cache(lambda: parts.channel_sums(dy, -1))

    def d_data() -> Array:
        direct = dy
        if from_batch:
            # Each element also moves the batch's mean and variance.
            count = x.size // max(len(gamma), 1)
            by_mean, by_variance = ((d() / count).astype(x.dtype) for d in (d_shift, d_scale))
            direct = dy - by_mean - normalised() * by_variance
        return as_gradient(np.moveaxis(direct * scale, -1, attrs["axis"]), data)

    return [
        d_data,
        lambda: as_gradient(np.zeros(len(gamma)) if attrs["fix_gamma"] else d_scale(), gamma),
        lambda: as_gradient(d_shift(), gamma),
    ]


@backward_batch_norm.infer_shape
def _batch_norm_shape(
    out_grad: Spec, data: Spec, gamma: Spec, mean: Spec | None, variance: Spec | None, **attrs: Any
) -> list[Spec]:
    if not (mean and variance) and not uses_batch_statistics(attrs):
        raise InvalidType(
            "inputs 'moving_mean' and 'moving_var' must be given, unless training=True and "
            "use_global_stats=False"
        )
    per_channel = parts.gradient_spec(gamma)
    moving = mean or per_channel, variance or per_channel
    parts.check_out_grad(out_grad, batch_norm_shape(data, gamma, gamma, *moving, **attrs))
    return [parts.gradient_spec(data), per_channel, per_channel]


@batch_norm.gradient
def _batch_norm_gradient(
    dy: Tensor,
    y: Tensor,
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *moving: Tensor,
    wanted: Sequence[bool] = (True, True, True),
    **attrs: Any,
) -> tuple[Tensor, ...]:
    # The moving statistics are state, not parameters: as in MXNet, no gradient reaches them.
    used = () if uses_batch_statistics(attrs) else moving
    found = parts.only_wanted(backward_batch_norm, wanted[:3], dy, data, gamma, *used, **attrs)
    return *found, None, None


backward_batch_norm.infer_storage(onednn_rule())
parts.skip_unwanted(backward_batch_norm, _batch_norm_parts)
backward_batch_norm.add_samples(
    Sample((4, 3, 2, 2), (4, 3, 2, 2), (3,), training=True),
    Sample((4, 2, 3), (4, 2, 3), (3,), axis=-1, fix_gamma=True, training=True),
    Sample((6, 3), (6, 3), (3,), (3,), Uniform((3,), 0.5, 2)),
)


@operator(name="_backward_LRN")
@checks.quiet
def backward_lrn(
    out_grad: Tensor,
    data: Tensor,
    *,
    nsize: Odd,
    alpha: Finite = 1e-4,
    beta: Finite = 0.75,
    knorm: Finite = 2.0,
) -> Tensor:
    """The gradient of LRN's data."""
    x = checks.as_float(data)
    base = knorm + alpha / nsize * neighbour_sum(x * x, nsize)
    direct = checks.as_float(out_grad) * base**-beta
    by_neighbours = 2 * alpha * beta / nsize * x * neighbour_sum(direct * x / base, nsize)
    return as_gradient(direct - by_neighbours, data)


@backward_lrn.infer_shape
def _lrn_shape(out_grad: Spec, data: Spec, **attrs: Any) -> Spec:
    parts.check_out_grad(out_grad, lrn_shape(data, **attrs))
    return parts.gradient_spec(data)


lrn.gradient(lambda dy, y, data, **attrs: (backward_lrn(dy, data, **attrs),))
backward_lrn.infer_storage(onednn_rule())
backward_lrn.add_samples(
    Sample((2, 16, 3, 2), (2, 16, 3, 2), nsize=5, alpha=0.5),
    Sample((1, 3, 2, 2), (1, 3, 2, 2), nsize=3, beta=0.6),
)
