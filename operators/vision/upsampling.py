"""UpSampling."""

import functools
from typing import Annotated, Any, Literal

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators.arrays.reshaping import reshape
from opswitch.operators.arrays.slicing import slice_axis
from opswitch.operators.define import checks
from opswitch.operators.nn.convolution import convolution, deconvolution_window, scatter
from opswitch.operators.nn.pooling import pooling
from opswitch.operators.primitives.transposing import transpose
from opswitch.registry.hints import Must
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidType, InvalidValue
from opswitch.storage import Array, Shape, Spec, Tensor

Scale = Annotated[int, Must("from 1 to 2**15", lambda n: 0 < n <= 2**15)]


@operator(name="UpSampling")
@checks.quiet
def up_sampling(
    *data: Tensor,
    scale: Scale,
    sample_type: Literal["nearest", "bilinear"],
    multi_input_mode: Literal["concat", "sum"] = "concat",
    num_filter: int = 0,
    num_args: int | None = None,
) -> Tensor:
    """Make images `scale` times as high and as wide.

    "nearest" repeats pixels. It brings any further inputs to the same size, and joins them along
    the channels or sums them. "bilinear" takes the images and a weight of shape (channels, 1, k, k)
    with k = 2 * scale - scale % 2, and is a deconvolution of each channel.
    """
    if sample_type == "bilinear":
        images, weight = data
        window = deconvolution_window(
            images.shape, weight.shape, stride=scale, dilate=1, pad=scale // 2, adj=0,
            target_shape=(),
        )  # fmt: skip
        return scatter(images, weight, window, len(weight)).astype(images.dtype, copy=False)
    height = data[0].shape[2] * scale
    parts = [_repeated(images, height // images.shape[2]) for images in data]
    if multi_input_mode == "concat" and len(parts) > 1:
        return np.concatenate(parts, axis=1)
    return functools.reduce(np.add, parts)


def _repeated(images: Array, times: int) -> Array:
    batch, channels, height, width = images.shape
    result = np.empty_like(images, shape=(batch, channels, height * times, width * times))
    # Splitting axes never copies, so this fills `result` in whatever layout it has.
    result.reshape(batch, channels, height, times, width, times)[...] = images[..., None, :, None]
    return result


def bilinear_kernel(scale: int) -> Shape:
    return (2 * scale - scale % 2,) * 2


@up_sampling.infer_shape
def _up_sampling_shape(*data: Spec, scale: int, sample_type: str, **attrs: Any) -> Spec:
    bilinear = sample_type == "bilinear"
    if not data or (bilinear and len(data) != 2):
        wanted = "the images and a weight" if bilinear else "at least one array"
        raise InvalidType(f"input 'data' must be {wanted}, got {len(data)} arrays")
    named = {f"data[{position}]": spec for position, spec in enumerate(data)}
    dtype = checks.one_dtype(**named)
    for name, spec in named.items():
        checks.rank(name, spec, 4, 4, "batch, channels, height, width")
        if 0 in spec.shape[1:]:
            raise InvalidValue(f"{name!r} must have a channel and a pixel, got shape {spec.shape}")
    batch, channels, height, width = data[0].shape
    size = height * scale, width * scale
    if bilinear:
        # MXNet writes num_args=1 here, and num_filter=0 where it was left out.
        checks.implied("num_filter", attrs["num_filter"] or None, channels)
        checks.shape("data[1]", data[1], (channels, 1, *bilinear_kernel(scale)), "as the weight")
        return Spec((batch, channels, *size), dtype)
    checks.implied("num_args", attrs["num_args"], len(data))
    summed = attrs["multi_input_mode"] == "sum"
    for name, spec in named.items():
        times = size[0] // spec.shape[2]
        grown = (*spec.shape[:2], spec.shape[2] * times, spec.shape[3] * times)
        if grown != (needed := (batch, channels if summed else spec.shape[1], *size)):
            raise InvalidValue(
                f"{name!r} must reach {needed} by one whole factor, got shape {spec.shape}"
            )
    return Spec((batch, channels if summed else sum(each.shape[1] for each in data), *size), dtype)


@up_sampling.gradient
def _up_sampling_gradient(
    dy: Tensor, y: Tensor, *data: Tensor, scale: int, sample_type: str, **attrs: Any
) -> tuple[Tensor, ...]:
    if sample_type == "bilinear":
        return _bilinear_gradients(dy, data[0], data[1], scale)
    gradients, begin = [], 0
    for images in data:
        part = slice_axis(dy, axis=1, begin=begin, end=begin + images.shape[1])
        times = dy.shape[2] // images.shape[2]
        gradients.append(pooling(part, kernel=times, stride=times, pool_type="sum"))
        begin += images.shape[1] * (attrs["multi_input_mode"] == "concat")
    return tuple(gradients)


def _bilinear_gradients(
    dy: Tensor, images: Tensor, weight: Tensor, scale: int
) -> tuple[Tensor, Tensor]:
    batch, channels = images.shape[:2]
    to_images = convolution(dy, weight, stride=scale, pad=scale // 2, num_group=channels)
    if not batch:
        return to_images, None
    # With the batch in the place of the channels, the images are a dilated kernel for `dy`.
    stacked = reshape(transpose(dy, axes=(1, 0, 2, 3)), shape=(1, -1, *dy.shape[2:]))
    kernels = transpose(images, axes=(1, 0, 2, 3))
    to_weight = convolution(stacked, kernels, dilate=scale, pad=scale // 2, num_group=channels)
    return to_images, reshape(to_weight, shape=weight.shape)


up_sampling.add_samples(
    Sample((2, 3, 2, 3), scale=2, sample_type="nearest"),
    Sample((1, 2, 2, 1), (1, 3, 4, 2), scale=2, sample_type="nearest"),
    Sample((1, 2, 2, 1), (1, 2, 6, 3), scale=3, sample_type="nearest", multi_input_mode="sum"),
    Sample((2, 3, 2, 3), (3, 1, 4, 4), scale=2, sample_type="bilinear"),
    Sample((1, 2, 2, 2), (2, 1, 5, 5), scale=3, sample_type="bilinear"),
)
