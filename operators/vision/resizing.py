"""Operators that change the size of images, by weighted sums of pixels or by moving them."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np

from opswitch.operators.arrays.binary import broadcast_mul
from opswitch.operators.arrays.casting import with_dtype
from opswitch.operators.arrays.indexing import take
from opswitch.operators.arrays.reductions import sum as sum_over
from opswitch.operators.arrays.reshaping import reshape
from opswitch.operators.define import checks
from opswitch.operators.define.checks import Positive
from opswitch.operators.define.registration import composite
from opswitch.operators.nn.pooling import pooling
from opswitch.operators.primitives.transposing import transpose
from opswitch.operators.vision.interpolation import resize
from opswitch.registry.hints import Must
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidOption, InvalidType, InvalidValue
from opswitch.storage import Tensor

# MXNet holds these lengths in 16 bits.
MAX_SIDE = 2**15 - 1
Side = Annotated[int, Must(f"from 1 to {MAX_SIDE}", lambda n: 0 < n <= MAX_SIDE)]
Factor = Annotated[float, Must(f"from 0 to {MAX_SIDE}", lambda x: 0 < x <= MAX_SIDE)]
Mode = Literal[
    "size", "like", "odd_scale", "to_even_down", "to_even_up", "to_odd_down", "to_odd_up"
]  # fmt: skip


def _images(name: str, data: Tensor) -> Tensor:
    checks.rank(name, data, 4, 4, "batch, channels, height, width")
    if 0 in data.shape[2:]:
        raise InvalidValue(f"{name!r} must have at least one pixel, got shape {data.shape}")
    return data


@composite(Sample((1, 2, 5, 6), output_size=(2, 4)), name="_contrib_AdaptiveAvgPooling2D")
@checks.quiet
def adaptive_avg_pooling(data: Tensor, *, output_size: Side | Sequence[Side] = ()) -> Tensor:
    """Average each image down to `output_size`, by default one pixel."""
    output_size = checks.listed(output_size)
    if len(output_size) > 2:
        raise InvalidOption(f"attribute 'output_size' must have 1 or 2 entries, got {output_size}")
    sizes = (tuple(output_size) * 2 or (1, 1))[:2]
    kernel, left_over = np.divmod(_images("data", data).shape[2:], sizes)
    if not left_over.any():
        return pooling(data, pool_type="avg", kernel=kernel.tolist(), stride=kernel.tolist())
    data = with_dtype(data, checks.floating(data.dtype))
    for axis, size in enumerate(sizes, 2):
        edges = np.arange(size + 1)[:, None] * data.shape[axis]
        starts, stops = edges[:-1] // size, -(-edges[1:] // size)
        positions = starts + np.arange((stops - starts).max())
        weights = ((positions < stops) / (stops - starts)).astype(data.dtype)
        taps = take(data, np.minimum(positions, stops - 1), axis=axis)
        data = sum_over(broadcast_mul(taps, weights[..., *[None] * (3 - axis)]), axis=axis + 1)
    return data


@composite(
    Sample((1, 2, 3, 4), height=5, width=3), name="_contrib_BilinearResize2D", returns_view=True
)
@checks.quiet
def bilinear_resize(
    data: Tensor,
    like: Tensor | None = None,
    *,
    height: Side = 1,
    width: Side = 1,
    scale_height: Factor | None = None,
    scale_width: Factor | None = None,
    mode: Mode = "size",
    align_corners: bool = True,
) -> Tensor:
    """Interpolate each image to a size, by two scales, or to the size of `like`."""
    if (like is None) == (mode == "like"):
        raise InvalidType(f"input 'like' must be given for mode='like' and no other, got {mode=}")
    rows, columns = _images("data", data).shape[2:]
    if like is not None:
        height, width = _images("like", like).shape[2:]
    else:
        if mode == "size" and scale_height is None:
            scale_width = None  # MXNet reads neither scale then.
        elif mode == "size" and scale_width is None:
            raise InvalidOption("attribute 'scale_width' must be given with 'scale_height'")
        height = _new_side(rows, height, scale_height, mode)
        width = _new_side(columns, width, scale_width, mode)
    data = with_dtype(data, checks.floating(data.dtype))
    return resize(
        data,
        sizes=(*data.shape[:2], height, width),
        mode="linear",
        coordinate_transformation_mode="align_corners" if align_corners else "pytorch_half_pixel",
    )


def _new_side(old: int, given: int, scale: float | None, mode: str) -> int:
    if mode.startswith("to_"):
        is_wrong = old % 2 != ("odd" in mode)
        new = old + is_wrong * (1 if mode.endswith("up") else -1)
    elif scale is None:
        new = given if mode == "size" else 0
    else:
        kept = old % 2 if mode == "odd_scale" else 0
        new = int(np.float32(scale) * np.float32(old - kept)) + kept
    if not 0 < new <= MAX_SIDE:
        raise InvalidOption(
            f"{mode=} with the scale {scale} must turn a side of {old} into one from 1 to "
            f"{MAX_SIDE}, got {new}"
        )
    return new


@composite(Sample((1, 8, 2, 3), block_size=2), returns_view=True)
def depth_to_space(data: Tensor, *, block_size: Positive) -> Tensor:
    """Move blocks of channels into squares of `block_size` pixels."""
    checks.rank("data", data, 4, 4, "batch, channels, height, width")
    blocks = reshape(data, shape=(0, -4, block_size**2, -1, -2))
    blocks = reshape(blocks, shape=(0, -4, block_size, block_size, -2))
    return reshape(transpose(blocks, axes=(0, 3, 4, 1, 5, 2)), shape=(0, 0, -3, -3))


@composite(Sample((1, 2, 4, 6), block_size=2), returns_view=True)
def space_to_depth(data: Tensor, *, block_size: Positive) -> Tensor:
    """Move squares of `block_size` pixels into blocks of channels."""
    checks.rank("data", data, 4, 4, "batch, channels, height, width")
    blocks = reshape(data, shape=(0, 0, -4, -1, block_size, -4, -1, block_size))
    blocks = reshape(transpose(blocks, axes=(0, 3, 5, 1, 2, 4)), shape=(0, -3, -2))
    return reshape(blocks, shape=(0, -3, -2))
