"""A 3x3 convolution with half the multiplications: Winograd's F(4, 3) along the width.

Each row is cut into tiles of 4 outputs, which read 6 inputs. A matmul takes every tile to 6
points, a convolution with 6 groups and a 3x1 kernel multiplies there, and a second matmul brings
the points back, with the bias and the post-ops. Transforming one axis, not both, only doubles the
weights and keeps the error near that of the direct sum. Only tuning ever picks this.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opswitch.kernels.onednn.bound import Bound, Call
from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.kernel import PRIMITIVE_BYTES
from opswitch.kernels.onednn.memory import any_layout, strided
from opswitch.kernels.onednn.operands import packed, read
from opswitch.kernels.onednn.primitive import Descriptor, PostOp, Primitive, Scratch
from opswitch.operators.windows import Window
from opswitch.registry.records import Prepared
from opswitch.storage.constants import derived
from opswitch.storage.errors import Unsupported
from opswitch.storage.layout import CACHE_LINE, Array, channels_last, row_major
from opswitch.storage.spec import Spec

# Where the polynomials are evaluated, besides infinity. These lose less than the usual 1 and 2.
_POINTS = (0.0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
_SPAN, _TAPS = len(_POINTS) + 1, 3
_TILE = _SPAN - _TAPS + 1

# The input transform is a dense matrix over a whole row, whose cost grows with the width.
_MAX_WIDTH = 128
# Images go through in groups small enough for their points to stay in cache.
_GROUP_BYTES = 2 << 20

_ORDER = channels_last(4)
_ROLES = dict.fromkeys((Arg.SRC, Arg.WEIGHTS, Arg.DST))
_points = Scratch()


def applies(weight: Spec, window: Window, groups: int, post_ops: Sequence[PostOp]) -> bool:
    return (
        weight.constant
        and (window.kernel, window.stride, window.dilate) == ((3, 3), (1, 1), (1, 1))
        and (groups, window.pad) == (1, (1, 1))
        and _TILE <= window.image[1] <= _MAX_WIDTH
        and all(step.kind in ("sum", "eltwise") for step in post_ops)
    )


def _evaluation(degree: int) -> Array:
    """Takes `degree` coefficients to the values at the points; at infinity that is the last."""
    return np.vstack([np.vander(_POINTS, degree, increasing=True), np.eye(degree)[-1]])


def _along_row(width: int, per_tile: Array, first_column: int) -> Array:
    """A matrix from a row's columns to its tiles' points, with `per_tile` repeated along it."""
    tiles = -(-width // _TILE)
    matrix = np.zeros((tiles * _SPAN, tiles * _TILE + _SPAN))
    for tile in range(tiles):
        matrix[tile * _SPAN :, tile * _TILE :][:_SPAN, : per_tile.shape[1]] = per_tile
    return np.ascontiguousarray(matrix[:, first_column : first_column + width], np.float32)


def _transformed(weight: Array) -> Array:
    """(filters, channels, 3, 3) as (6 * filters, channels, 3, 1)."""
    points = np.moveaxis(weight.astype(np.float64) @ _evaluation(_TAPS).T, -1, 0)
    return np.ascontiguousarray(points, np.float32).reshape(-1, *weight.shape[1:3], 1)


def prepare(data: Spec, weight: Spec, bias: Spec | None, post_ops: Sequence[PostOp]) -> Prepared:
    batch, channels, height, width = data.shape
    filters, tiles = weight.shape[0], -(-width // _TILE)
    per_channel = 4 * height * tiles * _SPAN
    fitting = max(1, _GROUP_BYTES // (per_channel * max(channels, filters)))
    images = max(count for count in range(1, fitting + 1) if batch % count == 0)
    rows = images * height

    to_points = _along_row(width, np.linalg.inv(_evaluation(_SPAN)).T, first_column=1)
    # Whole tiles need no matrix over the row: each goes back by itself.
    back_width, backs = (width, rows) if width % _TILE else (_TILE, rows * tiles)
    from_points = np.ascontiguousarray(_along_row(back_width, _evaluation(_TILE), 0).T)
    # oneDNN is slow on an image a few tiles wide, so it sees all rows end to end, as one long row
    # in which the tiles above and below are a dilation away.
    grouped = (_SPAN, filters, channels, 1, _TAPS)
    descriptors = (
        _row_matmul(to_points, rows, channels, False, ()),
        Descriptor(
            "convolution_forward", C.forward_inference, C.convolution_direct,
            strided((images, _SPAN * channels, 1, height * tiles), _ORDER), any_layout(grouped),
            None, strided((images, _SPAN * filters, 1, height * tiles), _ORDER),
            (1, 1), (0, tiles - 1), (0, tiles), (0, tiles),
        ),
        _row_matmul(from_points, backs, filters, bias is not None, post_ops),
    )  # fmt: skip
    if any("ref" in descriptor.implementation for descriptor in descriptors):
        raise Unsupported("oneDNN has only a slow implementation for one of the stages")
    spread, multiply = (Primitive(descriptor, _ROLES) for descriptor in descriptors[:2])
    collect = Primitive(descriptors[2], {**_ROLES, Arg.BIAS: None} if bias else _ROLES)

    layout = descriptors[1].memory(Arg.WEIGHTS)
    as_points = Spec((_SPAN * filters, channels, _TAPS, 1), np.float32)
    pack = packed(1, as_points, strided(grouped), row_major(4), layout).convert
    source, offsets = read(0, data, _ORDER), [read(2, bias)] if bias else []
    split = math.ceil(images * per_channel * channels / CACHE_LINE) * CACHE_LINE
    total = split + images * per_channel * filters

    def stages(arrays: Sequence[Array], memory: Array) -> list[Call]:
        weights = derived(arrays[1], ("winograd", layout), lambda w: pack(_transformed(w)))
        inputs, outputs = source.convert(arrays[0]), arrays[-1].transpose(_ORDER)
        biases = [offset.convert(arrays[2]) for offset in offsets]
        points, products = memory[:split], memory[split:]
        return [
            stage
            for first in range(0, batch, images)
            for stage in (
                (spread, [to_points, inputs[first : first + images], points]),
                (multiply, [points, weights, products]),
                (collect, [from_points, products, outputs[first : first + images], *biases]),
            )
        ]

    def run(*arrays: Array) -> None:
        for primitive, arguments in stages(arrays, _points.array(total)):
            primitive(*arguments)

    def bind(*arrays: Array) -> Callable[[], None]:
        latest: tuple[Array, Bound] | None = None

        def bound() -> None:
            nonlocal latest
            memory = _points.array(total)
            if latest is None or latest[0] is not memory:
                latest = memory, Bound(stages(arrays, memory))
            latest[1]()

        return bound

    return Prepared(
        run,
        bind=bind if all(operand.lasting for operand in (source, *offsets)) else None,
        implementation=f"winograd+{descriptors[1].implementation}",
        orders=[_ORDER],
        # A NaN would spread over its whole row.
        needs_moderate=(0, 1),
        nbytes=len(descriptors) * PRIMITIVE_BYTES,
    )


def _row_matmul(
    matrix: Array, count: int, channels: int, with_bias: bool, post_ops: Sequence[PostOp]
) -> Descriptor:
    """`matrix` times each of `count` blocks with a row per pixel and a column per channel."""
    outputs, inputs = matrix.shape
    return Descriptor(
        "matmul",
        strided((1, outputs, inputs)),
        strided((count, inputs, channels)),
        strided((1, 1, channels)) if with_bias else None,
        strided((count, outputs, channels)),
        post_ops=post_ops,
    )
