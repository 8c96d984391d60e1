"""BatchNorm."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators.define import backward, checks
from opswitch.operators.define.backward import Parts, as_gradient
from opswitch.operators.define.checks import Fraction, NotNegative
from opswitch.registry.facts import Reads, reading
from opswitch.registry.records import Attrs
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.runtime.errors import InvalidType, InvalidValue
from opswitch.storage import Array, Spec, Tensor


def uses_batch_statistics(attrs: Attrs) -> bool:
    return bool(attrs["training"] and not attrs["use_global_stats"])


def _moving_statistics(attrs: Attrs) -> tuple[str, ...]:
    return ("moving_mean", "moving_var") if uses_batch_statistics(attrs) else ()


@operator(name="BatchNorm", mutates=_moving_statistics)
@checks.quiet
def batch_norm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    moving_mean: Tensor,
    moving_var: Tensor,
    *,
    eps: NotNegative = 1e-3,
    momentum: Fraction = 0.9,
    fix_gamma: bool = False,
    use_global_stats: bool = False,
    axis: int = 1,
    training: bool = False,
) -> Tensor:
    """Normalise each channel, then scale it by `gamma` and shift it by `beta`.

    With `training`, and unless `use_global_stats`, it uses the batch's own mean and variance and
    moves `moving_mean` and `moving_var` toward them in place. `fix_gamma` reads `gamma` as 1.
    """
    x = np.moveaxis(checks.as_float(data), axis, -1)
    mean, variance = moving_mean, moving_var
    if training and not use_global_stats:
        mean, variance = batch_statistics(x)
        update_moving(moving_mean, mean, momentum)
        update_moving(moving_var, variance, momentum)
    scale = channel_scale(gamma, variance, eps, fix_gamma)
    result = centred(x, mean) * scale.astype(x.dtype) + beta.astype(x.dtype)
    return np.moveaxis(result, -1, axis).astype(checks.floating(data.dtype), copy=False)


def batch_statistics(channels_last: Array) -> tuple[Array, Array]:
    """The mean and the biased variance of each channel, in float64."""
    if not channels_last.size:
        return np.zeros(0), np.zeros(0)
    others = tuple(range(channels_last.ndim - 1))
    return channels_last.mean(others, np.float64), channels_last.var(others, np.float64)


def centred(channels_last: Array, mean: Array) -> Array:
    """The data less its mean, without the error of rounding a large mean to the data's dtype."""
    rounded = mean.astype(channels_last.dtype)
    result: Array = channels_last - rounded
    if mean.dtype != rounded.dtype:
        result -= np.where(np.isfinite(rounded), mean - rounded, 0).astype(result.dtype)
    return result


def update_moving(moving: Array, batch: Array, momentum: float) -> None:
    moving[...] = momentum * moving + (1 - momentum) * batch


def channel_scale(gamma: Array, variance: Array, eps: float, fix_gamma: bool) -> Array:
    """What BatchNorm multiplies each centred channel by, in float64."""
    scale: Array = (1 if fix_gamma else gamma) / np.sqrt(variance.astype(np.float64) + eps)
    return scale


@batch_norm.infer_shape
def batch_norm_shape(
    data: Spec, gamma: Spec, beta: Spec, moving_mean: Spec, moving_var: Spec, **attrs: Any
) -> Spec:
    moving = {"moving_mean": moving_mean, "moving_var": moving_var}
    per_channel = {"gamma": gamma, "beta": beta, **moving}
    checks.numbers(data=data, **per_channel)
    checks.rank("data", data, 1)
    channels = data.shape[checks.axis("axis", attrs["axis"], data.ndim)]
    for name, spec in per_channel.items():
        checks.shape(name, spec, (channels,), "one value per channel")
    if uses_batch_statistics(attrs):
        if channels and not data.size:
            raise InvalidValue(f"'data' must not be empty in training, got shape {data.shape}")
        for name, spec in moving.items():
            if spec.dtype.kind != "f":
                raise InvalidType(f"{name!r} must have a float dtype in training, got {spec.dtype}")
    return Spec(data.shape, checks.floating(data.dtype))


batch_norm.infer_storage(onednn_rule())
_STATISTICS = (3,), (3,), (3,), Uniform((3,), 0.5, 2)
batch_norm.add_samples(
    Sample((2, 3, 4, 2), *_STATISTICS),
    Sample((4, 2, 3), *_STATISTICS, axis=-1, fix_gamma=True),
    Sample((4, 3, 2, 2), *_STATISTICS, training=True),
    Sample((6, 3), *_STATISTICS, training=True, use_global_stats=True),
)


@backward.in_parts("_backward_BatchNorm", num_outputs=3)
def backward_batch_norm(
    out_grad: Tensor,
    data: Tensor,
    gamma: Tensor,
    moving_mean: Tensor = None,
    moving_var: Tensor = None,
    *,
    eps: NotNegative = 1e-3,
    momentum: Fraction = 0.9,
    fix_gamma: bool = False,
    use_global_stats: bool = False,
    axis: int = 1,
    training: bool = False,
) -> Parts:
    """The gradients of BatchNorm's data, gamma and beta.

    The batch's statistics are computed again. The moving ones are needed only where the forward
    pass normalised with them, and are never changed.
    """
    dy, x = (np.moveaxis(checks.as_float(each), axis, -1) for each in (out_grad, data))
    mean, variance = moving_mean, moving_var
    if from_batch := training and not use_global_stats:
        mean, variance = batch_statistics(x)
    scale = channel_scale(gamma, variance, eps, fix_gamma).astype(x.dtype)
    unit = channel_scale(gamma, variance, eps, fix_gamma=True).astype(x.dtype)
    normalised = cache(lambda: centred(x, mean) * unit)
    d_scale = cache(lambda: backward.channel_sums(dy * normalised(), -1))
    d_shift = cache(lambda: backward.channel_sums(dy, -1))

    def d_data() -> Array:
        direct = dy
        if from_batch:
            # Each element also moves the batch's mean and variance.
            count = x.size // max(len(gamma), 1)
            by_mean, by_variance = ((d() / count).astype(x.dtype) for d in (d_shift, d_scale))
            direct = dy - by_mean - normalised() * by_variance
        return as_gradient(np.moveaxis(direct * scale, -1, axis), data)

    return [
        d_data,
        lambda: as_gradient(np.zeros(len(gamma)) if fix_gamma else d_scale(), gamma),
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
    per_channel = backward.gradient_spec(gamma)
    moving = mean or per_channel, variance or per_channel
    backward.check_out_grad(out_grad, batch_norm_shape(data, gamma, gamma, *moving, **attrs))
    return [backward.gradient_spec(data), per_channel, per_channel]


@batch_norm.gradient
@reading(Reads(result=False))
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
    found = backward.only_wanted(backward_batch_norm, wanted[:3], dy, data, gamma, *used, **attrs)
    return *found, None, None


backward_batch_norm.infer_storage(onednn_rule())
backward_batch_norm.add_samples(
    Sample((4, 3, 2, 2), (4, 3, 2, 2), (3,), training=True),
    Sample((4, 2, 3), (4, 2, 3), (3,), axis=-1, fix_gamma=True, training=True),
    Sample((6, 3), (6, 3), (3,), (3,), Uniform((3,), 0.5, 2)),
)
