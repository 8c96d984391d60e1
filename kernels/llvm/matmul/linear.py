"""Generated kernels for the linear layers, each with its bias, sum, activation and epilogue."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from operator import add, mul
from typing import Any, NamedTuple

import attrs
import numpy as np

from opswitch.dispatch.operator import Operator, definition_of
from opswitch.kernels.llvm.jit.launch import Launch
from opswitch.kernels.llvm.jit.registration import layer_cost, llvm_kernel, of_launches
from opswitch.kernels.llvm.jit.variant import MOST_TAPS, Patch
from opswitch.kernels.llvm.loops.kernel import why_not
from opswitch.kernels.llvm.matmul import winograd
from opswitch.kernels.llvm.matmul.epilogues import Operand, whole_epilogue
from opswitch.kernels.llvm.matmul.tiling import Product, arrange_layer, packed
from opswitch.operators.arrays.dot import dot
from opswitch.operators.define.checks import not_float32
from opswitch.operators.fused.int8 import MAX_PRODUCTS, int8_convolution
from opswitch.operators.fused.linear import fused_convolution, fused_fully_connected
from opswitch.operators.fused.loop import Loop
from opswitch.operators.fused.loop_layers import CONVOLUTIONS, Layer, layer_loop
from opswitch.operators.nn.convolution import (
    convolution,
    convolution_window,
    deconvolution,
    deconvolution_window,
)
from opswitch.operators.nn.fully_connected import fully_connected, split_features
from opswitch.registry.records import Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Array, Order, Shape, Spec
from opswitch.storage.constants import derived
from opswitch.storage.layout import channels_last, row_major
from opswitch.storage.spec import spec_in_order

_SINGLE = np.dtype(np.float32)
_MOST_PARTS = 64
_MOST_TERMS = 1 << 19
_MOST_ZEROS = 1 << 28


class Part(NamedTuple):
    """One launch, which fills a `region` of the result's last axes. `matrix` views the weights."""

    product: Product
    matrix: Callable[[Array], Array]
    region: tuple[slice, ...] = ()


def _dense(data: Spec, result: Shape, flatten: bool, transposed: bool) -> Iterator[Part]:
    leading, features = split_features(data.shape, flatten)
    if len(leading) != data.ndim - 1 and not data.is_contiguous():
        raise Unsupported("its features would first have to be copied")
    step = data.strides[-1] if len(leading) == data.ndim - 1 else 4
    moves = [(stride, 0, 0) for stride in (*data.strides[: len(leading)], 0)]
    yield Part(
        Product(result, len(leading), moves, features, step),
        lambda weight: (weight.T if transposed else weight)[None, :, None],
    )


def _fully_connected(data: Spec, weight: Spec, result: Shape, **given: Any) -> Iterator[Part]:
    return _dense(data, result, given["flatten"], False)


def _dot(data: Spec, weight: Spec, result: Shape, **given: Any) -> Iterator[Part]:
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
    step, patch = data.strides[1] if data.shape[1] > 1 else 4, None
    pixels = [*itertools.product(*offsets)]
    if groups == data.shape[1] == result[1] > 1 and step == 4:
        patch, pixels = _depthwise_patch(pixels, stride)
    taps, image = [*map(move, pixels)], (1, *data.shape[2:])[-2:]
    return Product(result, 1, moves, data.shape[1] // groups, step, groups, taps, image, patch)


def _depthwise_patch(taps: Sequence[Shape], stride: Shape) -> tuple[Patch, list[Shape]]:
    """A patch of four results if the table has room for the pixels under it, and those pixels."""
    for sides in ((4,) if len(stride) == 1 else (2, 2), (1,) * len(stride)):
        corners = [[*map(mul, at, stride)] for at in np.ndindex(sides)]
        windows = [[tuple(map(add, corner, tap)) for tap in taps] for corner in corners]
        if len(pixels := sorted(set(itertools.chain(*windows)))) <= MOST_TAPS:
            return Patch(
                sides, _SINGLE, 1, tuple(tuple(map(pixels.index, x)) for x in windows)
            ), pixels
    raise Unsupported(f"takes depthwise kernels of up to {MOST_TAPS} taps")


def _convolution(data: Spec, weight: Spec, result: Shape, **given: Any) -> Iterator[Part]:
    window = convolution_window(data.shape, weight.shape, **given)
    offsets = [range(-pad, kernel * gap - pad, gap) for _, _, kernel, _, gap, pad in window.axes()]
    product = _windowed(data, result, given["num_group"], window.stride, offsets)
    yield Part(product, lambda weight: weight.reshape(*product.blocks, product.depth, -1).mT)


def _winograd(side: int, data: Spec, weight: Spec, result: Shape, **given: Any) -> Iterator[Part]:
    window = convolution_window(data.shape, weight.shape, **given)
    product = _windowed(data, result, 1, (1, 1), [range(-n, side + 2 - n) for n in window.pad])
    patch = Patch((side, side), data.dtype, 1 if product.step == data.dtype.itemsize else None)
    depth = product.depth if data.dtype == _SINGLE else product.depth // 2
    yield Part(product._replace(patch=patch, depth=depth), partial(winograd.at_points, side))


def _takes_winograd(data: Spec, weight: Spec, **given: Any) -> bool:
    window = convolution_window(data.shape, weight.shape, **given)
    geometry = window.kernel, window.stride, window.dilate, given["num_group"]
    return geometry == ((3, 3), (1, 1), (1, 1), 1)


def _deconvolution(data: Spec, weight: Spec, result: Shape, **given: Any) -> Iterator[Part]:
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
        yield Part(product, partial(matrix, product, taps), region)


_PARTS: dict[Operator[..., Any], Callable[..., Iterator[Part]]] = {
    **dict.fromkeys((convolution, fused_convolution), _convolution),
    **dict.fromkeys((fully_connected, fused_fully_connected), _fully_connected),
    deconvolution: _deconvolution,
    dot: _dot,
}


@lru_cache(maxsize=32)
def _zeros(bits: int) -> Array:
    return np.zeros(1 << bits, np.uint8)


def _reads_padding(product: Product) -> bool:
    for at, length in enumerate(product.image, 1):
        reach = sum(
            (n - 1) * move[at] for n, move in zip(product.shape, product.moves, strict=True)
        )
        if not all(0 <= tap[at] < length - reach for tap in product.taps):
            return True
    return False


def _in_region(spec: Spec, region: Sequence[slice]) -> tuple[Spec, tuple[Any, ...]]:
    """An array's part for a region of the result, and its index. It may be broadcast."""
    shape, strides, index = list(spec.shape), list(spec.strides), []
    for axis in range(-min(len(region), spec.ndim), 0):
        index.append(slice(None) if shape[axis] == 1 else region[axis])
        shape[axis] = len(range(shape[axis])[index[-1]])
        strides[axis] *= index[-1].step or 1
    is_whole = tuple(shape) == spec.shape
    return (spec, ()) if is_whole else (Spec(shape, spec.dtype, strides=strides), (..., *index))


def prepare(*specs: Any, layer: Layer, program: Loop, side: int | None = None) -> Prepared:
    """With the `side` of a patch, a convolution is Winograd's."""
    data, weight = specs[:2]
    rule: Any = definition_of(layer.op).shape_rule
    shape = rule(*specs[: layer.inputs], **layer.attrs).shape
    if not (math.prod(shape) and data.size):
        raise Unsupported("an array is empty")
    if weight.size > _MOST_TERMS * shape[1 if layer.op in CONVOLUTIONS else -1]:
        raise Unsupported(f"its sums drift past {_MOST_TERMS} terms")
    split = partial(_winograd, side) if side else _PARTS[layer.op]
    parts = [*split(data, weight, shape, **layer.attrs)]
    axis, ndim = parts[0].product.axis, len(shape)
    epilogue, operands = whole_epilogue(layer, specs, axis, ndim, program)
    loop_specs = [
        Spec(shape, "i4" if parts[0].product.tile.pairs else "f4"),
        *(each.spec for each in operands),
    ]
    if reason := why_not(*loop_specs, program=epilogue):
        raise Unsupported(reason)
    order: Order = channels_last(ndim) if axis == 1 else row_major(ndim)
    result = spec_in_order(Spec(shape, epilogue.dtypes(loop_specs)[epilogue.outputs[0]]), order)
    operands.append(Operand(-1, result))
    is_padded = any(_reads_padding(part.product) for part in parts)
    reach = max(data.shape[1] * parts[0].product.step, 4) if is_padded else 4
    if is_padded and not (parts[0].product.step > 0 and reach < _MOST_ZEROS):
        raise Unsupported("the channels of a padded image must lie near each other, in order")
    zeros = _zeros(reach.bit_length())

    def launch(part: Part) -> tuple[Launch, Callable[[Sequence[Array]], list[Array]]]:
        own, indices = zip(*(_in_region(each.spec, part.region) for each in operands), strict=True)
        tile = part.product.tile
        geometry = [layer.attrs.get(name) for name in ("stride", "dilate", "pad", "target_shape")]
        phase = repr((part.region, geometry)) if part.region else None
        kind = _PARTS.get(layer.op), layer.attrs.get("transpose_b"), side
        key = *kind, tile, part.product.blocks, phase

        def arrays(given: Sequence[Array]) -> list[Array]:
            others: list[Any] = [
                given[x.source] if type(x.source) is int else x.source for x in operands
            ]
            views = [x[index] if index else x for x, index in zip(others, indices, strict=True)]
            panels = derived(given[1], key, lambda weights: packed(part.matrix(weights), tile))
            return [given[0], *views, panels, zeros]

        return Launch(arrange_layer(part.product, epilogue, own)), arrays

    same = [at for at in range(2, len(specs)) if specs[at] == result]
    prepared = of_launches(
        [*specs, result],
        [*map(launch, parts)],
        lasting=weight.constant,
        overwrites=same[0] if same else None,
        # It multiplies the padding's zeros by the weights, and 0 * inf is NaN.
        needs_moderate=(1,) if is_padded else (),
    )
    if side:
        # A NaN would spread over its whole patch.
        name, tolerates = _winograd_name(side), winograd.stays_finite
        return attrs.evolve(
            prepared, implementation=name, needs_moderate=(0, 1), tolerates=tolerates
        )

    def candidates() -> dict[str, Callable[[], Prepared]]:
        again = partial(prepare, *specs, layer=layer, program=program)
        is_fit = split is _convolution and weight.constant
        sides = winograd.POINTS if is_fit and _takes_winograd(data, weight, **layer.attrs) else ()
        return {_winograd_name(each): partial(again, side=each) for each in sides}

    return attrs.evolve(prepared, candidates=candidates)


def _winograd_name(side: int) -> str:
    return f"winograd_{side}x{side}"


def _not_generated(*specs: Spec | None, layer: Layer, **_: Any) -> str | None:
    return not_float32(*specs[: layer.inputs]) if layer.op in _PARTS else f"has no {layer.op.name}"


def _alone(op: Operator[..., Any], side: int | None, /, *specs: Any, **given: Any) -> Prepared:
    layer = Layer(op, tuple(given.items()))
    return prepare(*specs, layer=layer, program=Loop(1, (), [0]), side=side)


@llvm_kernel(int8_convolution, cost=partial(layer_cost, speed=2))
def _int8_convolution(*specs: Any, **given: Any) -> Prepared:
    """F(2, 3) in 16-bit integers is exact. It beats a direct sum in 8 bits that lacks VNNI."""
    data, weight = specs[:2]
    if not _takes_winograd(data, weight, **given) or data.shape[1] % 2:
        raise Unsupported("takes plain 3x3 convolutions of an even count of channels")
    if 4 * math.prod(weight.shape[1:]) > MAX_PRODUCTS:
        raise Unsupported("its sums could overflow 32 bits")
    floats = tuple(at for at, spec in enumerate(specs) if spec and spec.dtype.kind == "f")
    prepared = _alone(int8_convolution, 2, *specs, **given)
    return attrs.evolve(prepared, needs_moderate=floats, tolerates=None)


llvm_kernel(layer_loop, unless=_not_generated, slower=None, cost=None)(prepare)
for _op in _PARTS:
    llvm_kernel(_op, unless=not_float32, cost=layer_cost)(partial(_alone, _op, None))
