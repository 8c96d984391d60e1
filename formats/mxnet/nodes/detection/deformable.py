"""Convolutions whose taps move by learnt offsets."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from opswitch.formats.mxnet.nodes.detection.geometry import floats
from opswitch.formats.mxnet.nodes.table import replaceable
from opswitch.formats.sampling import deformable_convolution, sampled
from opswitch.operators.define.checks import Positive
from opswitch.operators.define.signatures import attributes_of
from opswitch.operators.define.windows import Margin, per_axis, slide
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Tensor


def _convolved(
    sample: Callable[..., Tensor],
    data: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    kernel: tuple[Positive, Positive],
    num_filter: Positive,
    stride: Sequence[Positive] = (),
    dilate: Sequence[Positive] = (),
    pad: Sequence[Margin] = (),
    num_group: Positive = 1,
    num_deformable_group: Positive = 1,
    no_bias: bool = False,
    layout: Literal["NCHW"] | None = None,
    im2col_step: int = 64,
) -> Tensor:
    data = floats("data", data, "batch", "channels", "height", "width")
    batch, channels = data.shape[:2]
    if channels % num_group or num_filter % num_group or channels % num_deformable_group:
        raise InvalidValue(
            f"{channels} channels and {num_filter} filters cannot be cut into num_group="
            f"{num_group} groups, or the channels into num_deformable_group={num_deformable_group}"
        )
    if no_bias != (bias is None):
        raise InvalidValue(f"it must have {'no' if no_bias else 'a'} bias, as no_bias={no_bias}")
    steps = per_axis("stride", stride, 2, 1), per_axis("dilate", dilate, 2, 1)
    window = slide(data.shape[2:], kernel, *steps, per_axis("pad", pad, 2, 0))
    taps = num_deformable_group * math.prod(kernel)
    return deformable_convolution(
        data,
        floats("weight", weight, num_filter, channels // num_group, *kernel),
        floats("offset", offset, batch, 2 * taps, *window.positions),
        None if no_bias else floats("bias", bias, num_filter),
        None if mask is None else floats("mask", mask, batch, taps, *window.positions),
        window, num_group, num_deformable_group, sample,
    )  # fmt: skip


def _with_a_hard_edge(images: Tensor, places: Sequence[Tensor], mode: str) -> Tensor:
    """The last pixel reaches to the image's edge, and beyond either edge all is zero at once."""
    (down, across), (height, width) = places, images.shape[2:]
    is_inside = (down >= 0) & (down < height) & (across >= 0) & (across < width)
    places = np.minimum(down, height - 1), np.minimum(across, width - 1)
    return np.where(is_inside[..., None], sampled(images, places, mode), 0)


@replaceable("_contrib_DeformableConvolution")
@attributes_of(_convolved)
def convolution(
    data: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None = None, **attrs: Any
) -> Tensor:
    return _convolved(_with_a_hard_edge, data, offset, None, weight, bias, **attrs)


@replaceable("_contrib_ModulatedDeformableConvolution")
@attributes_of(_convolved)
def modulated_convolution(
    data: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None = None,
    **attrs: Any,
) -> Tensor:  # fmt: skip
    return _convolved(sampled, data, offset, mask, weight, bias, **attrs)
