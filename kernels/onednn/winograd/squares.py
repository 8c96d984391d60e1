"""F(4, 3) along both axes: a quarter of the multiplications, for four times the weights.

Two matmuls take every 4x4 tile to its 6x6 points, and two bring them back. Between them, each of
the 6 vertical points has a 1x1 convolution, with a group for each horizontal point.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.memory import any_layout, strided
from opswitch.kernels.onednn.primitive import Descriptor, PostOp
from opswitch.kernels.onednn.winograd import matrices
from opswitch.kernels.onednn.winograd.matrices import SPAN, TAPS
from opswitch.kernels.onednn.winograd.stages import (
    ORDER,
    Call,
    Stages,
    fast_primitive,
    group_size,
    packer,
    transform,
)
from opswitch.storage import Array, Shape
from opswitch.storage.constants import derived

# A group of images has up to this many tiles, over which each read of the weights is shared.
_GROUP_TILES = 64


def along_both(shape: Shape, filters: int, with_bias: bool, post_ops: Sequence[PostOp]) -> Stages:
    batch, channels, height, width = shape
    down, across = matrices.tile_count(height), matrices.tile_count(width)
    images = group_size(batch, _GROUP_TILES // (down * across))
    bands, tiles = images * down, images * down * across
    forth = matrices.to_points(height), matrices.to_points(width)
    back = matrices.from_points(width), matrices.from_points(height)

    grouped = (SPAN, filters, channels, 1, 1)
    products = Descriptor(
        "convolution_forward", C.forward_inference, C.convolution_direct,
        strided((1, SPAN * channels, 1, tiles), ORDER), any_layout(grouped),
        None, strided((1, SPAN * filters, 1, tiles), ORDER), (1, 1), (0, 0), (0, 0), (0, 0),
    )  # fmt: skip
    multiply = fast_primitive(products)
    # The convolutions want each vertical point's tiles together, so that axis moves outermost.
    spread_down = transform(forth[0], (images,), width * channels)
    spread_across = transform(forth[1], (bands, SPAN), channels, (None, (1, 0, 2, 3)))
    pieces = width // len(back[0])
    collect_across = transform(back[0], (bands, SPAN, pieces), filters, ((1, 0, 2, 3, 4), None))
    blocks = (images * height // len(back[1]),)
    collect_down = transform(back[1], blocks, width * filters, (None, None), with_bias, post_ops)
    layout = products.memory(Arg.WEIGHTS)
    pack = packer(grouped, layout)

    def transformed(weight: Array) -> list[Array]:
        taps = np.ascontiguousarray(weight.transpose(2, 3, 0, 1), np.float64)
        # Not with BLAS, whose threads would spin on and spoil the times that tuning takes next.
        along_first = partial(np.einsum, "pt,t...->p...", matrices.evaluation(TAPS))
        return [pack(along_first(row).reshape(grouped)) for row in along_first(taps)]

    def calls(
        weight: Array, bias: list[Array], source: Array, result: Array, first: Array, second: Array
    ) -> list[Call]:
        weights = derived(weight, ("winograd_2d", layout), transformed)
        size = 4 * tiles * SPAN
        return [
            (spread_down, [forth[0], source, first]),
            (spread_across, [forth[1], first, second]),
            *(
                (multiply, [second[at * size * channels :], each, first[at * size * filters :]])
                for at, each in enumerate(weights)
            ),
            (collect_across, [back[0], first, second]),
            (collect_down, [back[1], second, result, *(np.tile(each, width) for each in bias)]),
        ]

    room = tiles * SPAN * SPAN * max(channels, filters)
    return Stages(calls, images, room, f"winograd_2d+{products.implementation}", 5)
