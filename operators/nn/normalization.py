"""LayerNorm, LRN and the other layers that normalise each example alone."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators.arrays import reductions, unary
from opswitch.operators.arrays.binary import (
    broadcast_add,
    broadcast_div,
    broadcast_mul,
    broadcast_sub,
    elemwise_mul,
    elemwise_sub,
)
from opswitch.operators.arrays.casting import cast, with_dtype
from opswitch.operators.arrays.reshaping import reshape
from opswitch.operators.arrays.scalar import plus_scalar
from opswitch.operators.define import backward, checks
from opswitch.operators.define.axes import Axes
from opswitch.operators.define.backward import as_gradient
from opswitch.operators.define.checks import Finite, NotNegative, Positive
from opswitch.operators.define.decompositions import decomposes
from opswitch.operators.define.registration import composite
from opswitch.operators.define.summation import total
from opswitch.operators.primitives.elementwise import densified
from opswitch.registry.facts import Reads, reading
from opswitch.registry.hints import Must
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample
from opswitch.storage import Array, Spec, Tensor


def _row_means(rows: Array) -> Array:
    means: Array = total(rows, (rows.ndim - 1,), keepdims=True) / max(rows.shape[-1], 1)
    return means


@operator(name="LayerNorm")
@checks.quiet
def layer_norm(
    data: Tensor, gamma: Tensor, beta: Tensor, *, axis: int = -1, eps: NotNegative = 1e-5
) -> Tensor:
    """Give the values along `axis` mean 0 and variance 1, then scale by `gamma` and add `beta`."""
    rows = checks.as_float(data).swapaxes(axis, -1)
    rows = rows - _row_means(rows)
    rows /= np.sqrt(_row_means(np.square(rows)) + eps)
    rows *= gamma
    rows += beta
    return rows.swapaxes(axis, -1).astype(checks.floating(data.dtype), copy=False)


def _check_vectors(data: Spec, axis: int, **vectors: Spec) -> None:
    checks.one_dtype(data=data, **vectors)
    length = data.shape[checks.axis("axis", axis, data.ndim)]
    for name, spec in vectors.items():
        checks.shape(name, spec, (length,), f"one value per position along axis {axis} of 'data'")


@layer_norm.infer_shape
def _layer_norm_shape(data: Spec, gamma: Spec, beta: Spec, *, axis: int, eps: float) -> Spec:
    _check_vectors(data, axis, gamma=gamma, beta=beta)
    return Spec(data.shape, checks.floating(data.dtype))


layer_norm.infer_storage(onednn_rule())
layer_norm.add_samples(Sample((3, 7), (7,), (7,)), Sample((2, 5, 3), (5,), (5,), axis=1, eps=0.1))


@decomposes(layer_norm)
def _normalized(data: Tensor, gamma: Tensor, beta: Tensor, *, axis: int, eps: float) -> Tensor:
    if axis % data.ndim != data.ndim - 1:
        raise TypeError("takes the last axis")
    centred = data - np.add.reduce(data, -1, keepdims=True) / data.shape[-1]
    variance = np.add.reduce(np.square(centred), -1, keepdims=True) / data.shape[-1]
    return centred * np.reciprocal(np.sqrt(variance + eps)) * gamma + beta


@layer_norm.gradient
@reading(Reads(result=False))
@checks.quiet
def _layer_norm_gradient(
    dy: Tensor, y: Tensor, data: Tensor, gamma: Tensor, beta: Tensor, *, axis: int, eps: float
) -> tuple[Tensor, ...]:
    dy, x, gamma = (checks.as_float(densified(each)) for each in (dy, data, gamma))
    axis %= x.ndim
    centred, _, deviation = moments(x, (axis,), eps)
    standard, scaled = centred / deviation, dy * gamma[(..., *[None] * (x.ndim - 1 - axis))]
    mean = partial(reductions.mean, axis=axis, keepdims=True)
    over_the_rest = partial(reductions.sum, axis=axis, exclude=True)
    to_data = (scaled - mean(scaled) - standard * mean(scaled * standard)) / deviation
    return to_data, over_the_rest(dy * standard), over_the_rest(dy)


Odd = Annotated[Positive, Must("odd", lambda n: n % 2 == 1)]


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


@backward.operator_for(lrn)
def backward_lrn(out_grad: Tensor, data: Tensor, **attrs: Any) -> Tensor:
    """The gradient of LRN's data."""
    x = checks.as_float(data)
    nsize, alpha, beta = attrs["nsize"], attrs["alpha"], attrs["beta"]
    base = attrs["knorm"] + alpha / nsize * neighbour_sum(x * x, nsize)
    direct = checks.as_float(out_grad) * base**-beta
    by_neighbours = 2 * alpha * beta / nsize * x * neighbour_sum(direct * x / base, nsize)
    return as_gradient(direct - by_neighbours, data)


@backward_lrn.infer_shape
def _lrn_shape(out_grad: Spec, data: Spec, **attrs: Any) -> Spec:
    backward.check_out_grad(out_grad, lrn_shape(data, **attrs))
    return backward.gradient_spec(data)


lrn.gradient(lambda dy, y, data, **attrs: (backward_lrn(dy, data, **attrs),))
backward_lrn.infer_storage(onednn_rule())
backward_lrn.add_samples(
    Sample((2, 16, 3, 2), (2, 16, 3, 2), nsize=5, alpha=0.5),
    Sample((1, 3, 2, 2), (1, 3, 2, 2), nsize=3, beta=0.6),
)

NormMode = Literal["instance", "channel", "spatial"]


@operator(name="L2Normalization")
@checks.quiet
def l2_normalization(
    data: Tensor, *, eps: NotNegative = 1e-10, mode: NormMode = "instance"
) -> Tensor:
    """Divide by `sqrt(sum of squares + eps)`.

    The sum is over all axes but the first ("instance"), axis 1 ("channel") or the later ones.
    """
    x = checks.as_float(data)
    squares = np.square(x, dtype=np.promote_types(x.dtype, np.float64))
    lengths = np.sqrt(squares.sum(_norm_axes(x.ndim, mode), keepdims=True) + eps)
    return (x / lengths.astype(x.dtype)).astype(checks.floating(data.dtype), copy=False)


def _norm_axes(ndim: int, mode: str) -> Axes:
    return (1,) if mode == "channel" else tuple(range(1 if mode == "instance" else 2, ndim))


@l2_normalization.infer_shape
def _l2_shape(data: Spec, *, eps: float, mode: str) -> Spec:
    return checks.floating_result(data, {"instance": 1, "channel": 2, "spatial": 3}[mode])


@l2_normalization.gradient
def _l2_gradient(dy: Tensor, y: Tensor, data: Tensor, *, eps: float, mode: str) -> tuple[Tensor]:
    axes = _norm_axes(data.ndim, mode)
    # As in the body, the squares are float64: in float32 they overflow from 2e19.
    squares = reductions.sum(
        unary.square(cast(data, dtype=np.dtype(float))), axis=axes, keepdims=True
    )
    scale = cast(unary.rsqrt(plus_scalar(squares, scalar=eps)), dtype=y.dtype)
    along = broadcast_mul(y, reductions.sum(elemwise_mul(dy, y), axis=axes, keepdims=True))
    return (broadcast_mul(elemwise_sub(dy, along), scale),)


l2_normalization.add_samples(
    *(Sample((2, 3, 4, 2), mode=mode) for mode in ("instance", "channel", "spatial"))
)


def moments(data: Tensor, axes: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`data` less its mean, the mean, and the deviation."""
    mean = reductions.mean(data, axis=axes, keepdims=True)
    centred = broadcast_sub(data, mean)
    variance = reductions.mean(unary.square(centred), axis=axes, keepdims=True)
    return centred, mean, unary.sqrt(plus_scalar(variance, scalar=eps))


@composite(Sample((2, 3, 4, 2), (3,), (3,)), name="InstanceNorm")
@checks.quiet
def instance_norm(data: Tensor, gamma: Tensor, beta: Tensor, *, eps: NotNegative = 1e-3) -> Tensor:
    """Give each channel of each example mean 0 and variance 1, then scale and shift it."""
    checks.rank("data", data, 3, meaning="batch, channels, and spatial")
    for name, vector in (("gamma", gamma), ("beta", beta)):
        checks.shape(name, vector, data.shape[1:2], "one value per channel")
    centred, _, deviation = moments(with_dtype(data, gamma.dtype), range(2, data.ndim), eps)
    per_channel = (-1, *[1] * (data.ndim - 2))
    scale = broadcast_div(reshape(gamma, shape=per_channel), deviation)
    scaled = broadcast_mul(centred, scale)
    return broadcast_add(scaled, reshape(beta, shape=per_channel))
