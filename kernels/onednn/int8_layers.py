"""The int8 convolution and FullyConnected, each one primitive with post-ops."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import attrs
import numpy as np

from opswitch.kernels.onednn.convolution import Filters, filters, geometry
from opswitch.kernels.onednn.costs import int8_cost
from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.fused import adding_in_place
from opswitch.kernels.onednn.int8_steps import any_dtype
from opswitch.kernels.onednn.kernel import (
    launch,
    onednn_kernel,
    other_implementations,
    require_size,
    requiring,
)
from opswitch.kernels.onednn.memory import MemoryDesc, any_layout, strided
from opswitch.kernels.onednn.operands import Operand, packed, read, written
from opswitch.kernels.onednn.padding import ExplicitPadding, has_wide_padding
from opswitch.kernels.onednn.post_ops import SUM, PostOps, post_ops_of
from opswitch.kernels.onednn.primitive import Descriptor
from opswitch.operators.define import checks
from opswitch.operators.define.windows import Window
from opswitch.operators.fused.int8 import (
    LARGEST_WEIGHT,
    MAX_PRODUCTS,
    NARROW_WEIGHT,
    adds_in_pairs,
    int8_convolution,
    int8_fully_connected,
    largest_weight,
    pair_reach,
)
from opswitch.operators.nn.convolution import convolution_window
from opswitch.operators.nn.fully_connected import split_features
from opswitch.registry.records import Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Array, Order, Shape, Spec
from opswitch.storage.casts import constant
from opswitch.storage.constants import derived
from opswitch.storage.layout import channels_last, row_major

_DATA, _WEIGHT, _SCALE, _BIAS, _FACTOR, _SLOPES, _ADDEND = range(7)
# oneDNN lists these implementations on a CPU with VNNI too.
_NO_VNNI = ("avx2", "avx512_core")

Specs = tuple[Any, ...]


@onednn_kernel(int8_convolution, unless=any_dtype, cost=int8_cost)
def _convolution(*specs: Any, **given: Any) -> Prepared:
    data, weight = specs[:2]
    window = convolution_window(data.shape, weight.shape, **given)
    order, weights = channels_last(data.ndim), filters(weight, given["num_group"])
    if not has_wide_padding(window):
        return _layer(specs, data.shape, weights, window, order, order, given)
    padding = ExplicitPadding(window)
    data = padding.spec(data)
    inner = _layer((data, *specs[1:]), data.shape, weights, padding.window, order, order, given)
    return padding.reading(inner, _DATA)


@onednn_kernel(int8_fully_connected, unless=any_dtype, cost=int8_cost)
def _fully_connected(*specs: Any, **given: Any) -> Prepared:
    """A matrix lies in memory as a channels-last image of one line, with a pixel for each row."""
    data, weight = specs[:2]
    leading, features = split_features(data.shape, given["flatten"])
    if specs[_SLOPES] and len(leading) != 1:
        raise Unsupported("PReLU's channels are not the hidden units")
    image = 1, features, math.prod(leading)
    pointwise = Spec((*weight.shape, 1), weight.dtype)
    window = convolution_window(image, pointwise.shape, stride=1, dilate=1, pad=0)
    weights = filters(pointwise, 1)._replace(order=row_major(2))
    orders = row_major(data.ndim), row_major(len(leading) + 1)
    return _layer((*specs, None), image, weights, window, *orders, given)


def _layer(
    specs: Specs,
    image: Shape,
    weights: Filters,
    window: Window,
    data_order: Order,
    result_order: Order,
    given: Mapping[str, Any],
) -> Prepared:
    data, weight, scale, bias, *_ = specs
    if math.prod(weight.shape[1:]) > MAX_PRODUCTS:
        raise Unsupported(f"a sum of more than {MAX_PRODUCTS} products could overflow 32 bits")
    result, order = (image[0], weight.shape[0], *window.positions), channels_last(len(image))
    require_size(result)
    steps = post_ops_of(int8_convolution, specs, result, given)
    describe = partial(
        Descriptor,
        "convolution_forward",
        C.forward_inference,
        C.convolution_direct,
        strided(image, order, data.dtype),
        any_layout(weights.dims, weight.dtype),
        strided(bias.shape),
        strided(result, order, given["dtype"]),
        *geometry(window),
        post_ops=steps.chain,
        # One scale for each filter, which with groups is counted along two axes.
        scale_masks={Arg.WEIGHTS: 0b11 if len(weights.dims) > len(image) else 0b1},
    )

    def prepare(descriptor: Descriptor) -> Prepared:
        if len(weights.dims) > len(image):
            _refuse_known_faults(descriptor.implementation, data, weights.dims, steps)
        layout = descriptor.memory(Arg.WEIGHTS)
        packing = packed(_WEIGHT, weight, weights.plain, weights.order, layout)
        scaling = read(_SCALE, scale)._replace(desc=strided(scale.shape))
        narrow = largest_weight() == NARROW_WEIGHT or descriptor.implementation.endswith(_NO_VNNI)
        if narrow and _packing_halves(weight, weights, layout):
            packing = _scaled_first(packing, 2, weight)
            scaling = _scaled_first(scaling, 0.5, scale)
        operands = {
            Arg.SRC: read(_DATA, data, data_order),
            Arg.WEIGHTS: packing,
            Arg.ATTR_SCALES | Arg.WEIGHTS: scaling,
            Arg.BIAS: read(_BIAS, bias),
            Arg.DST: written(result_order),
            **steps.operands,
        }
        floats = [at for at, spec in enumerate(specs) if spec and spec.dtype.kind == "f"]
        prepared = launch(descriptor, operands, result_order, floats)
        prepared = adding_in_place(prepared, _ADDEND) if SUM in steps.chain else prepared
        paired = adds_in_pairs(data.dtype.name, weight.shape, given.get("num_group", 1))
        return _without_saturation(prepared, paired) if narrow else prepared

    # gemm is slower, and in 3.2 it is wrong for signed inputs with some weight shapes.
    candidates = partial(other_implementations, describe, prepare, hopeless=["gemm"])
    return attrs.evolve(prepare(describe()), candidates=candidates)


def _refuse_known_faults(implementation: str, data: Spec, dims: Shape, steps: PostOps) -> None:
    """Grouped convolutions that oneDNN accepts and gets wrong: in 3.2, and in 3.13."""
    groups, outputs, inputs, *kernel = dims
    depthwise = implementation.startswith("jit_uni") and outputs == inputs == 1
    if depthwise and groups % 8 and steps.operands:
        raise Unsupported("its depthwise post-ops go wrong unless the channels come in eights")
    if data.dtype == np.int8 and (
        (implementation.startswith("brg") and inputs < 4)
        or (depthwise and math.prod(kernel) == 8)
        or "gemm_s8s8" in implementation
    ):
        raise Unsupported("it miscounts signed inputs for weights of this shape")


def _packing_halves(weight: Spec, weights: Filters, layout: MemoryDesc) -> bool:
    """For signed inputs, some implementations halve the weights and so lose their last bit."""
    twos = np.full(weight.shape, 2, np.int8)
    pack = packed(0, Spec(twos.shape, twos.dtype), weights.plain, weights.order, layout).convert
    return bool(pack(twos).flat[0] == 1)


def _scaled_first(operand: Operand, factor: float, spec: Spec) -> Operand:
    @checks.quiet
    def scaled(array: Array) -> Array:
        result: Array = constant(array * factor)
        return result

    return operand._replace(
        convert=lambda array: operand.convert(derived(array, ("times", factor), scaled)),
        lasting=spec.constant,
    )


def _without_saturation(prepared: Prepared, paired: bool) -> Prepared:
    """Without VNNI two products are added in 16 bits, so hand on weights that could saturate."""
    limit = LARGEST_WEIGHT if paired else NARROW_WEIGHT

    def reach(weight: Array) -> int:
        wide = weight.astype(np.int16)
        return int((pair_reach(wide, 1) if paired else np.abs(wide)).max())

    def fits(weight: Array) -> bool:
        return derived(weight, ("reach", paired), reach) <= limit

    weights = "pairs of weights" if paired else "weights"
    reason = f"without VNNI, {weights} past {limit} can saturate a sum"
    return requiring(prepared, _WEIGHT, fits, reason)
