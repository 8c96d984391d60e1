"""Each linear layer as generated products: where their rows lie, and the order of their weights."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import add, mul
from typing import Any, NamedTuple

import numpy as np

from opswitch.dispatch.operator import Operator
from opswitch.kernels.llvm.jit.variant import MOST_TAPS, Packing, Patch
from opswitch.kernels.llvm.matmul import winograd
from opswitch.kernels.llvm.matmul.tiling import Product, has_vnni
from opswitch.operators.arrays.dot import dot
from opswitch.operators.fused.int8 import MAX_PRODUCTS, int8_convolution, int8_fully_connected
from opswitch.operators.fused.linear import fused_convolution, fused_fully_connected
from opswitch.operators.fused.loop_layers import Layer
from opswitch.operators.fused.quantized import (
    int8_convolution_sums,
    int8_fully_connected_sums,
    packed_fully_connected,
    packed_group,
)
from opswitch.operators.nn.convolution import (
    convolution,
    convolution_window,
    deconvolution,
    deconvolution_window,
)
from opswitch.operators.nn.fully_connected import fully_connected, split_features
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Array, Shape, Spec

_SINGLE = np.dtype(np.float32)
_MOST_PARTS = 64


class Part(NamedTuple):
    """One launch, which fills a `region` of the result's last axes.

    `matrix` arranges the weights, which are this many of the layer's `inputs` after the first.
    `taps` are those that it picks along each axis, if not all.
    """

    product: Product
    matrix: Callable[..., Array]
    region: tuple[slice, ...] = ()
    inputs: int = 1
    taps: tuple[Shape, ...] = ()


def _dense(data: Spec, result: Shape, flatten: bool, transposed: bool) -> Iterator[Part]:
    leading, features = split_features(data.shape, flatten)
    if len(leading) != data.ndim - 1 and not data.is_contiguous():
        raise Unsupported("its features would first have to be copied")
    step = data.strides[-1] if len(leading) == data.ndim - 1 else data.dtype.itemsize
    moves = [(stride, 0, 0) for stride in (*data.strides[: len(leading)], 0)]
    yield Part(
        Product(result, len(leading), moves, features, step, dtype=data.dtype),
        lambda weight: (weight.T if transposed else weight)[None, :, None],
    )


def _fully_connected(
    data: Spec, weight: Spec, result: Shape, *_: Any, **given: Any
) -> Iterator[Part]:
    return _dense(data, result, given.get("flatten", False), False)


def _packed(data: Spec, weight: Spec, result: Shape, *others: Any, bits: int) -> Iterator[Part]:
    features, block = data.shape[-1], weight.shape[2] * 8 // bits
    if not (group := packed_group(features, block, bits)):
        raise Unsupported("its blocks and features must fill whole words of 32 bits")
    packing, count = Packing(bits, group * bits // 32, others[1] is not None), features // group

    def matrix(weight: Array, scales: Array, zeros: Array | None) -> Array:
        floats = [scales] if zeros is None else [scales, -scales * zeros]
        heads = [x.repeat(block // group, 1)[:, :count, None].view(np.int32) for x in floats]
        words = weight.reshape(len(weight), -1, 4 * packing.words)[:, :count]
        terms = np.concatenate([*heads, np.ascontiguousarray(words).view(np.int32)], 2)
        return terms.reshape(1, len(weight), 1, -1)

    (part,) = _dense(data, result, False, False)
    yield Part(part.product._replace(depth=count, packing=packing), matrix, inputs=3)


def _dot(data: Spec, weight: Spec, result: Shape, *_: Any, **given: Any) -> Iterator[Part]:
    if given["transpose_a"] or weight.ndim != 2:
        raise Unsupported("takes an untransposed array times a matrix")
    return _dense(data, result, False, not given["transpose_b"])


def _windowed(
    data: Spec, result: Shape, groups: int, stride: Shape, offsets: Sequence[Sequence[int]]
) -> Product:
    """`offsets` has, for each spatial axis, how far the taps lie from a window's corner."""
    if data.ndim > 4:
        raise Unsupported("takes one or two spatial axes")

    def move(pixels: Sequence[int]) -> Shape:
        distance = sum(map(math.prod, zip(pixels, data.strides[2:], strict=True)))
        return distance, *(0, *pixels)[-2:]

    along = [move([n * (at == axis) for at, n in enumerate(stride)]) for axis in range(len(stride))]
    moves = [(data.strides[0], 0, 0), (0, 0, 0), *along]
    step, patch = data.strides[1] if data.shape[1] > 1 else data.dtype.itemsize, None
    pixels = [*itertools.product(*offsets)]
    if groups == data.shape[1] == result[1] > 1 and step == data.dtype.itemsize:
        patch, pixels = _depthwise_patch(pixels, stride)
    taps, image = [*map(move, pixels)], (1, *data.shape[2:])[-2:]
    depth = data.shape[1] // groups
    return Product(result, 1, moves, depth, step, groups, taps, image, patch, data.dtype)


def _depthwise_patch(taps: Sequence[Shape], stride: Shape) -> tuple[Patch, list[Shape]]:
    """A patch of four results if the table has room for the pixels under it, and those pixels."""
    for sides in ((4,) if len(stride) == 1 else (2, 2), (1,) * len(stride)):
        corners = [[*map(mul, at, stride)] for at in np.ndindex(sides)]
        windows = [[tuple(map(add, corner, tap)) for tap in taps] for corner in corners]
        if len(pixels := sorted(set(itertools.chain(*windows)))) <= MOST_TAPS:
            return Patch(sides, tuple(tuple(map(pixels.index, x)) for x in windows)), pixels
    raise Unsupported(f"takes depthwise kernels of up to {MOST_TAPS} taps")


def _convolution(data: Spec, weight: Spec, result: Shape, *_: Any, **given: Any) -> Iterator[Part]:
    window = convolution_window(data.shape, weight.shape, **given)
    offsets = [range(-pad, kernel * gap - pad, gap) for _, _, kernel, _, gap, pad in window.axes()]
    product = _windowed(data, result, given["num_group"], window.stride, offsets)
    yield Part(product, lambda weight: weight.reshape(*product.blocks, product.depth, -1).mT)


def _winograd(
    side: int, data: Spec, weight: Spec, result: Shape, *_: Any, **given: Any
) -> Iterator[Part]:
    window = convolution_window(data.shape, weight.shape, **given)
    product = _windowed(data, result, 1, (1, 1), [range(-n, side + 2 - n) for n in window.pad])
    patch = Patch((side, side))
    depth = product.depth if data.dtype == _SINGLE else product.depth // 2
    yield Part(product._replace(patch=patch, depth=depth), partial(winograd.at_points, side))


def takes_winograd(data: Spec, weight: Spec, **given: Any) -> bool:
    window = convolution_window(data.shape, weight.shape, **given)
    geometry = window.kernel, window.stride, window.dilate, given["num_group"]
    return geometry == ((3, 3), (1, 1), (1, 1), 1)


def _deconvolution(
    data: Spec, weight: Spec, result: Shape, *_: Any, **given: Any
) -> Iterator[Part]:
    """The results at each phase of the stride are a convolution with some of the taps."""
    window, groups = deconvolution_window(data.shape, weight.shape, **given), given["num_group"]
    if math.prod(window.stride) > _MOST_PARTS:
        raise Unsupported(f"takes strides whose product is at most {_MOST_PARTS}")
    phases = [
        [
            (
                slice(phase, None, step),
                len(range(phase, length, step)),
                {k: n // step for k in range(kernel) if not (n := phase + pad - k * gap) % step},
            )
            for phase in range(min(step, length))
        ]
        for length, _, kernel, step, gap, pad in window.axes()
    ]

    def matrix(product: Product, taps: Sequence[Any], weight: Array) -> Array:
        chosen = weight[(..., *np.ix_(*map(list, taps)))]
        grouped = chosen.reshape(groups, product.depth, -1, math.prod(map(len, taps)))
        return np.moveaxis(grouped, 1, -1).reshape(*product.blocks, -1, product.depth)

    for phase in itertools.product(*phases):
        region, lengths, taps = zip(*phase, strict=True)
        if not all(taps):
            raise Unsupported("some of its results have no tap")
        offsets = [[*each.values()] for each in taps]
        product = _windowed(data, (*result[:2], *lengths), groups, (1,) * len(taps), offsets)
        yield Part(product, partial(matrix, product, taps), region, taps=(*map(tuple, taps),))


PARTS: dict[Operator[..., Any], Callable[..., Iterator[Part]]] = {
    **dict.fromkeys(
        (convolution, fused_convolution, int8_convolution, int8_convolution_sums), _convolution
    ),
    **dict.fromkeys(
        (fully_connected, fused_fully_connected, int8_fully_connected, int8_fully_connected_sums),
        _fully_connected,
    ),
    deconvolution: _deconvolution,
    dot: _dot,
    packed_fully_connected: _packed,
}


def parts_of(
    layer: Layer, specs: Sequence[Any], result: Shape, side: int | None, is_narrow: bool
) -> list[Part]:
    """With the `side` of a patch, a convolution is Winograd's."""
    (data, weight, *others), given = specs[: layer.inputs], layer.attrs
    split = PARTS[layer.op]
    if data.dtype != _SINGLE and math.prod(weight.shape[1:]) > MAX_PRODUCTS:
        raise Unsupported("its sums could overflow 32 bits")
    # F(2, 3) in 16-bit integers is exact. It beats a direct sum in 8 bits that lacks VNNI.
    # It holds 3.6 times the bytes of its weights.
    if split is _convolution and data.dtype != _SINGLE and not has_vnni():
        is_safe = not data.shape[1] % 2 and 4 * math.prod(weight.shape[1:]) <= MAX_PRODUCTS
        side = 2 if is_safe and takes_winograd(data, weight, **given) else None
    parts = (partial(_winograd, side) if side else split)(data, weight, result, *others, **given)
    return [_in_words(each, is_narrow) for each in parts]


def _in_words(part: Part, is_narrow: bool) -> Part:
    """8-bit weights go as a term multiplies them: in pairs or fours, or else as floats."""
    product = part.product._replace(is_narrow=is_narrow)

    def matrix(weight: Array) -> Array:
        blocks = part.matrix(weight)
        if product.is_depthwise:
            return blocks.astype(_SINGLE)
        per_term = 4 if product.tile.takes_bytes else 2
        return _in_lines(blocks, per_term)[:, :, None].view(f"i{per_term}")

    is_direct = product.is_staged or (product.is_depthwise and product.dtype != _SINGLE)
    return Part(product, matrix) if is_direct else part


def _in_lines(blocks: Array, multiple: int) -> Array:
    """Each column's weights of all taps in one line, which zeros fill up to a multiple."""
    count = math.prod(blocks.shape[2:])
    lines = np.zeros((*blocks.shape[:2], count + -count % multiple), np.int8)
    lines[..., :count] = blocks.reshape(*blocks.shape[:2], count)
    return lines


def weights_are_narrow(weight: Array) -> bool:
    """Whether a direct layer with these filters may add its products in 16 bits, two by two."""
    if weight.min() >= -64 and weight.max() <= 64:
        return True
    lines = _in_lines(np.moveaxis(weight, 1, -1)[None], 2)
    return bool(np.abs(np.add(lines[..., ::2], lines[..., 1::2], dtype=np.int16)).max() <= 128)
