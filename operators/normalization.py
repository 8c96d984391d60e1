"""BatchNorm and LRN."""

from typing import Annotated, Any

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators import checks
from opswitch.operators.checks import Finite, NotNegative, Positive
from opswitch.registry.hints import Must
from opswitch.registry.records import Attrs
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.storage.errors import InvalidType, InvalidValue
from opswitch.storage.layout import Array
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor

__all__ = ["batch_norm", "lrn"]

Fraction = Annotated[float, Must("from 0 to 1", lambda x: 0 <= x <= 1)]
Odd = Annotated[Positive, Must("odd", lambda n: n % 2 == 1)]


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


@operator(name="LRN")
@checks.quiet
def lrn(
    data: Tensor, *, nsize: Odd, alpha: Finite = 1e-4, beta: Finite = 0.75, knorm: Finite = 2.0
) -> Tensor:
    """Divide by `(knorm + alpha * m) ** beta`, where m is the mean square of `nsize` channels."""
    x = checks.as_float(data)
    result = x * (knorm + alpha / nsize * neighbour_sum(x * x, nsize)) ** -beta
    return result.astype(checks.floating(data.dtype), copy=False)


def neighbour_sum(maps: Array, count: int) -> Array:
    """For each channel, the sum over the `count` channels centred on it."""
    total = maps.copy("K")
    for distance in range(1, min(count // 2 + 1, maps.shape[1])):
        total[:, distance:] += maps[:, :-distance]
        total[:, :-distance] += maps[:, distance:]
    return total


@lrn.infer_shape
def lrn_shape(data: Spec, **_: float) -> Spec:
    checks.numbers(data=data)
    checks.rank("data", data, 4, 4, "batch, channels, height, width")
    return Spec(data.shape, checks.floating(data.dtype))


lrn.infer_storage(onednn_rule())
lrn.add_samples(Sample((2, 16, 3, 2), nsize=5, alpha=0.5), Sample((1, 3, 2, 2), nsize=3, beta=0.6))
