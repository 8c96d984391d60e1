"""F(4, 3) along the width: half the multiplications, for twice the weights.

A matmul takes every tile of a row to its 6 points, a convolution with 6 groups and a 3x1 kernel
multiplies there, and a second matmul brings the points back, with the bias and the post-ops.
"""

from collections.abc import Sequence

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

# Images go through in groups small enough for their points to stay in cache.
_GROUP_FLOATS = 1 << 19


def along_rows(shape: Shape, filters: int, with_bias: bool, post_ops: Sequence[PostOp]) -> Stages:
    batch, channels, height, width = shape
    tiles = matrices.tile_count(width)
    per_image = height * tiles * SPAN * max(channels, filters)
    images = group_size(batch, _GROUP_FLOATS // per_image)
    forth, back = matrices.to_points(width), matrices.from_points(width)

    # oneDNN is slow on an image a few tiles wide, so it sees all rows end to end, as one long row
    # in which the tiles above and below are a dilation away.
    grouped = (SPAN, filters, channels, 1, TAPS)
    products = Descriptor(
        "convolution_forward", C.forward_inference, C.convolution_direct,
        strided((images, SPAN * channels, 1, height * tiles), ORDER), any_layout(grouped),
        None, strided((images, SPAN * filters, 1, height * tiles), ORDER),
        (1, 1), (0, tiles - 1), (0, tiles), (0, tiles),
    )  # fmt: skip
    spread, multiply = transform(forth, (images * height,), channels), fast_primitive(products)
    blocks = images * height * width // len(back)
    collect = transform(back, (blocks,), filters, with_bias=with_bias, post_ops=post_ops)
    layout = products.memory(Arg.WEIGHTS)
    pack = packer(grouped, layout)

    def transformed(weight: Array) -> Array:
        points = weight.astype(np.float64) @ matrices.evaluation(TAPS).T
        return pack(np.moveaxis(points, -1, 0).reshape(grouped))

    def calls(
        weight: Array, bias: list[Array], source: Array, result: Array, first: Array, second: Array
    ) -> list[Call]:
        return [
            (spread, [forth, source, first]),
            (multiply, [first, derived(weight, ("winograd", layout), transformed), second]),
            (collect, [back, second, result, *bias]),
        ]

    return Stages(calls, images, images * per_image, f"winograd+{products.implementation}", 3)
