"""Convolution and Deconvolution, in one to three spatial dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opswitch.operators.define import backward, checks
from opswitch.operators.define.backward import Parts, as_gradient
from opswitch.operators.define.checks import Positive
from opswitch.operators.define.registration import built_in
from opswitch.operators.define.summation import matrix_product
from opswitch.operators.define.windows import Margins, Steps, Window, extent, per_axis, slide
from opswitch.operators.nn.fully_connected import filter_products, linear_bound
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidOption, InvalidValue
from opswitch.storage import Array, Shape, Spec, Tensor


@built_in(name="Convolution", products=filter_products, int8_layer="_int8_Convolution")
@checks.quiet
def convolution(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel: Steps | None = None,
    stride: Steps = (),
    dilate: Steps = (),
    pad: Margins = (),
    num_filter: int | None = None,
    num_group: Positive = 1,
    no_bias: bool | None = None,
) -> Tensor:
    """Correlate `data` (batch, channels, *spatial) with `weight`.

    `weight` has the shape (filters, channels / groups, *kernel).
    `kernel`, `num_filter` and `no_bias` follow from the inputs, and are checked if given.
    """
    window = convolution_window(data.shape, weight.shape, stride=stride, dilate=dilate, pad=pad)
    return _with_bias(gather(data, weight, window, num_group), bias, data.dtype)


@built_in(
    name="Deconvolution",
    products=lambda result, data, weight, *_, **__: filter_products(data, result, weight),
)
@checks.quiet
def deconvolution(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel: Steps | None = None,
    stride: Steps = (),
    dilate: Steps = (),
    pad: Margins = (),
    adj: Margins = (),
    target_shape: Margins = (),
    num_filter: int | None = None,
    num_group: Positive = 1,
    no_bias: bool | None = None,
) -> Tensor:
    """The transpose of a convolution, with `weight` of shape (channels, filters / groups, *kernel).

    `adj` lengthens the end of each spatial axis. `target_shape` sets `pad` and `adj` for you.
    """
    window = deconvolution_window(
        data.shape, weight.shape, stride=stride, dilate=dilate, pad=pad, adj=adj,
        target_shape=target_shape,
    )  # fmt: skip
    return _with_bias(scatter(data, weight, window, num_group), bias, data.dtype)


def gather(image: Array, weight: Array, window: Window, groups: int) -> Array:
    """At each position, the weighted sum of the part of the image under the window."""
    image, weight = checks.widened(image), checks.widened(weight)
    result = np.zeros((len(image), len(weight), *window.positions), window.accumulator(image))
    for tap, in_image, at_positions in window.taps():
        result[at_positions] += _mix_channels(_tap_matrices(weight, tap, groups), image[in_image])
    return result


def scatter(values: Array, weight: Array, window: Window, groups: int) -> Array:
    """The transpose of `gather`: each position adds its weighted value to the image under it."""
    values, weight = checks.widened(values), checks.widened(weight)
    shape = len(values), weight.shape[1] * groups, *window.image
    image = np.zeros(shape, window.accumulator(values))
    for tap, in_image, at_positions in window.taps():
        matrices = _tap_matrices(weight, tap, groups).transpose(0, 2, 1)
        image[in_image] += _mix_channels(matrices, values[at_positions])
    return image


def _tap_matrices(weight: Array, tap: Shape, groups: int) -> Array:
    matrix = np.ascontiguousarray(weight.T[tap[::-1]].T)
    return matrix.reshape(groups, len(matrix) // groups, matrix.shape[1])


def _mix_channels(matrices: Array, maps: Array) -> Array:
    groups, rows, columns = matrices.shape
    batch, _, *spatial = maps.shape
    grouped = np.ascontiguousarray(maps).reshape(batch, groups, columns, math.prod(spatial))
    mixed: Array = matrices * grouped if columns == 1 else matrices @ grouped
    return mixed.reshape(batch, groups * rows, *spatial)


def _with_bias(result: Array, bias: Array | None, dtype: checks.DType) -> Array:
    if bias is not None:
        result += bias.reshape(len(bias), *[1] * (result.ndim - 2))
    return result.astype(dtype, copy=False)


def _steps(count: int, stride: Steps, dilate: Steps, pad: Margins) -> tuple[Shape, Shape, Shape]:
    return (
        per_axis("stride", stride, count, 1),
        per_axis("dilate", dilate, count, 1),
        per_axis("pad", pad, count, 0),
    )


def convolution_window(
    data: Shape, weight: Shape, *, stride: Steps, dilate: Steps, pad: Margins, **_: Any
) -> Window:
    return slide(data[2:], weight[2:], *_steps(len(data) - 2, stride, dilate, pad))


def deconvolution_window(
    data: Shape,
    weight: Shape,
    *,
    stride: Steps,
    dilate: Steps,
    pad: Margins,
    adj: Margins,
    target_shape: Margins,
    **_: Any,
) -> Window:
    """The window of the convolution that this undoes: its image is the deconvolution's result."""
    positions, kernel = data[2:], weight[2:]
    strides, dilations, pads = _steps(len(positions), stride, dilate, pad)
    reach = tuple(
        (count - 1) * step + extent(length, gap)
        for count, step, length, gap in zip(positions, strides, kernel, dilations, strict=True)
    )
    target = per_axis("target_shape", target_shape, len(positions), 0)
    if any(target):
        excess = [most - wanted for most, wanted in zip(reach, target, strict=True)]
        if min(target) == 0 or min(excess) < 0:
            raise InvalidOption(f"attribute 'target_shape' must be from 1 to {reach}, got {target}")
        pads = tuple((each + 1) // 2 for each in excess)
        return Window(target, positions, kernel, strides, dilations, pads)
    extra = per_axis("adj", adj, len(positions), 0)
    if any(more >= step for more, step in zip(extra, strides, strict=True)):
        raise InvalidOption(f"attribute 'adj' must be less than the stride {strides}, got {extra}")
    image = tuple(n - 2 * cut + more for n, cut, more in zip(reach, pads, extra, strict=True))
    if any(length < 1 for length in image + positions):
        raise InvalidValue(
            f"'data' of spatial shape {positions} with 'pad' {pads} must leave a result of at "
            f"least 1 along each axis, got {image}"
        )
    return Window(image, positions, kernel, strides, dilations, pads)


def _check_ranks(data: Spec, weight: Spec, groups: int) -> None:
    checks.rank("data", data, 3, 5, "batch, channels, and 1 to 3 spatial")
    checks.rank("weight", weight, data.ndim, data.ndim, "like 'data'")
    if 0 in weight.shape[2:]:
        raise InvalidValue(f"'weight' must have a kernel of at least 1, got shape {weight.shape}")
    if weight.shape[0] % groups:
        raise InvalidOption(
            f"attribute 'num_group' must divide the first axis of 'weight', {weight.shape[0]}, "
            f"got {groups}"
        )


def _check_channels(
    data: Spec,
    weight: Spec,
    bias: Spec | None,
    channels: int,
    filters: int,
    *,
    kernel: int | Sequence[int] | None,
    num_filter: int | None,
    num_group: int,
    no_bias: bool | None,
    **_: Any,
) -> None:
    if data.shape[1] != channels:
        raise InvalidValue(
            f"'data' must have {channels} channels for 'weight' of shape {weight.shape} and "
            f"num_group={num_group}, got {data.shape[1]} in shape {data.shape}"
        )
    checks.shape("bias", bias, (filters,), "one value per filter")
    if kernel:
        checks.implied("kernel", per_axis("kernel", kernel, data.ndim - 2, 1), weight.shape[2:])
    checks.implied("num_filter", num_filter, filters)
    checks.implied("no_bias", no_bias, bias is None)


@convolution.infer_shape
def convolution_shape(data: Spec, weight: Spec, bias: Spec | None, **attrs: Any) -> Spec:
    dtype = checks.one_dtype(data=data, weight=weight, bias=bias)
    _check_ranks(data, weight, attrs["num_group"])
    filters, channels = weight.shape[0], weight.shape[1] * attrs["num_group"]
    _check_channels(data, weight, bias, channels, filters, **attrs)
    window = convolution_window(data.shape, weight.shape, **attrs)
    return Spec((data.shape[0], filters, *window.positions), dtype)


@deconvolution.infer_shape
def deconvolution_shape(data: Spec, weight: Spec, bias: Spec | None, **attrs: Any) -> Spec:
    dtype = checks.one_dtype(data=data, weight=weight, bias=bias)
    _check_ranks(data, weight, attrs["num_group"])
    channels, filters = weight.shape[0], weight.shape[1] * attrs["num_group"]
    _check_channels(data, weight, bias, channels, filters, **attrs)
    window = deconvolution_window(data.shape, weight.shape, **attrs)
    return Spec((data.shape[0], filters, *window.image), dtype)


convolution.infer_storage(onednn_rule())
deconvolution.infer_storage(onednn_rule())
convolution.infer_bound(linear_bound)

convolution.add_samples(
    Sample((2, 3, 5, 6), (4, 3, 3, 2), (4,), stride=(2, 1), pad=(1, 0)),
    Sample((1, 4, 7), (6, 2, 3), dilate=2, num_group=2),
    Sample((1, 2, 3, 4, 3), (3, 2, 2, 2, 2), (3,), pad=1),
)
deconvolution.add_samples(
    Sample((2, 3, 3, 2), (3, 4, 3, 2), (4,), stride=(2, 1), pad=(1, 0), adj=(1, 0)),
    Sample((1, 4, 5), (4, 3, 3), dilate=2, num_group=2),
    Sample((1, 2, 2, 3, 2), (2, 3, 2, 2, 2), stride=2),
)


@backward.operator_for(convolution, backward.layer_output_count)
def backward_convolution(
    out_grad: Array, data: Array, weight: Array, bias: Array | None = None, **attrs: Any
) -> Parts:
    """The gradients of a convolution's data, weight and, if it has one, bias."""
    window, groups = convolution_window(data.shape, weight.shape, **attrs), attrs["num_group"]
    dy, x, w = map(checks.as_float, (out_grad, data, weight))
    return [
        lambda: as_gradient(scatter(dy, w, window, groups), data),
        lambda: as_gradient(_weight_gradient(x, dy, window, groups), data),
        lambda: as_gradient(backward.channel_sums(dy, 1), data),
    ][: backward.layer_output_count(attrs, 3 + (bias is not None))]


@backward.operator_for(deconvolution, backward.layer_output_count)
def backward_deconvolution(
    out_grad: Array, data: Array, weight: Array, bias: Array | None = None, **attrs: Any
) -> Parts:
    """The gradients of a deconvolution's data, weight and, if it has one, bias."""
    window, groups = deconvolution_window(data.shape, weight.shape, **attrs), attrs["num_group"]
    dy, x, w = map(checks.as_float, (out_grad, data, weight))
    return [
        lambda: as_gradient(gather(dy, w, window, groups), data),
        lambda: as_gradient(_weight_gradient(dy, x, window, groups), data),
        lambda: as_gradient(backward.channel_sums(dy, 1), data),
    ][: backward.layer_output_count(attrs, 3 + (bias is not None))]


def _weight_gradient(image: Array, values: Array, window: Window, groups: int) -> Array:
    """For each kernel element, the products of what it reads with the values at its positions."""
    result = np.zeros((values.shape[1], image.shape[1] // groups, *window.kernel), image.dtype)
    for tap, in_image, at_positions in window.taps():
        reads, weighted = (
            _by_group(image[in_image], groups),
            _by_group(values[at_positions], groups),
        )
        result.T[tap[::-1]] = matrix_product(weighted, reads.mT).reshape(result.shape[:2]).T
    return result


def _by_group(maps: Array, groups: int) -> Array:
    """Maps as (groups, channels of one group, batch and positions)."""
    batch, channels, *spatial = maps.shape
    return maps.swapaxes(0, 1).reshape(groups, channels // groups, batch * math.prod(spatial))


for _forward, _backward, _shape_rule in (
    (convolution, backward_convolution, convolution_shape),
    (deconvolution, backward_deconvolution, deconvolution_shape),
):
    _forward.gradient(backward.layer_gradient(_backward))
    _backward.infer_shape(backward.layer_shape_rule(_shape_rule, bias_axis=1))
    _backward.infer_storage(onednn_rule())

backward_convolution.add_samples(
    Sample((2, 4, 3, 5), (2, 3, 5, 6), (4, 3, 3, 2), (4,), stride=(2, 1), pad=(1, 0)),
    Sample((1, 6, 3), (1, 4, 7), (6, 2, 3), dilate=2, num_group=2),
)
backward_deconvolution.add_samples(
    Sample((2, 4, 6, 3), (2, 3, 3, 2), (3, 4, 3, 2), (4,), stride=(2, 1), pad=(1, 0), adj=(1, 0)),
    Sample((1, 6, 9), (1, 4, 5), (4, 3, 3), dilate=2, num_group=2),
)
