"""The products of a model that was quantized elsewhere. Its scales and rounding follow as loops."""

import math
from typing import Any, Literal

import numpy as np

from opswitch.dispatch.operator import definition_of
from opswitch.operators.define import checks
from opswitch.operators.define.checks import Positive
from opswitch.operators.define.registration import built_in
from opswitch.operators.define.windows import Margins, Steps
from opswitch.operators.fused.int8 import BYTES, as_floats, check_dtype, exact, ramp
from opswitch.operators.nn.convolution import convolution, convolution_shape
from opswitch.operators.nn.fully_connected import (
    filter_products,
    fully_connected,
    fully_connected_shape,
)
from opswitch.operators.primitives.elementwise import densified
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidType
from opswitch.storage import Array, Spec, Tensor

Bits = Literal[2, 4, 8]

# The most weights that are packed with one scale, as a chunk of a panel takes whole groups.
_LARGEST_GROUP = 128


def _sums(layer: Any, data: Array, weight: Array, zero: Array | None, **attrs: Any) -> Array:
    data, weight = exact(data, weight)
    sums: Array = definition_of(layer).body(data if zero is None else data - zero, weight, **attrs)
    return sums.astype(np.int64).astype(np.int32)


@built_in(name="_int8_ConvolutionSums", products=filter_products)
def int8_convolution_sums(
    data: Tensor,
    weight: Tensor,
    zero: Tensor | None = None,
    *,
    stride: Steps = (),
    dilate: Steps = (),
    pad: Margins = (),
    num_group: Positive = 1,
) -> Tensor:
    """`Convolution(data - zero, weight)` of 8-bit integers, exactly, in int32."""
    geometry = {"stride": stride, "dilate": dilate, "pad": pad, "num_group": num_group}
    return _sums(convolution, data, weight, zero, **geometry)


@built_in(name="_int8_FullyConnectedSums", products=filter_products)
def int8_fully_connected_sums(data: Tensor, weight: Tensor, zero: Tensor | None = None) -> Tensor:
    """`(data - zero) @ weight.T` of 8-bit integers, exactly, in int32."""
    return _sums(fully_connected, data, weight, zero, flatten=False)


def _check_zero(data: Spec, zero: Spec | None) -> None:
    checks.one_dtype(data=data, zero=zero)
    checks.shape("zero", zero, (), "one number")


@int8_convolution_sums.infer_shape
def _convolution_shape(data: Spec, weight: Spec, zero: Spec | None, **attrs: Any) -> Spec:
    _check_zero(data, zero)
    attrs |= dict.fromkeys(("kernel", "num_filter", "no_bias"))
    return Spec(convolution_shape(*as_floats(data, weight), **attrs).shape, np.int32)


def _dense_shape(data: Spec, weight: Spec, bias: None) -> Spec:
    return fully_connected_shape(data, weight, bias, num_hidden=None, no_bias=None, flatten=False)


@int8_fully_connected_sums.infer_shape
def _fully_connected_shape(data: Spec, weight: Spec, zero: Spec | None) -> Spec:
    _check_zero(data, zero)
    return Spec(_dense_shape(*as_floats(data, weight)).shape, np.int32)


def unpacked(packed: Tensor, bits: int) -> Tensor:
    """The numbers in the bytes along the last axis, the lowest bits first, as uint8."""
    shifts = range(0, 8, bits)
    fields = np.stack([packed >> np.uint8(at) & np.uint8(2**bits - 1) for at in shifts], -1)
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def packed_group(features: int, block: int, bits: int) -> int:
    """How many weights go with one scale in a panel, or 0 if they do not fill whole words."""
    group = math.gcd(features, block, _LARGEST_GROUP)
    return group if group * bits >= 32 else 0


def dequantized_weight(weight: Tensor, scales: Tensor, zeros: Tensor, bits: int, count: int) -> Any:
    """The first `count` features of each unit of `_packed_FullyConnected`, as floats."""
    middle = np.float32(1 << bits - 1) if zeros is None else zeros.astype(np.float32)[..., None]
    blocks = (unpacked(weight, bits).astype(np.float32) - middle) * scales[..., None]
    return blocks.reshape(blocks.shape[0], math.prod(blocks.shape[1:]))[:, :count]


@built_in(
    name="_packed_FullyConnected", products=lambda result, x, *_, **__: result.size * x.shape[-1]
)
@checks.quiet
def packed_fully_connected(
    data: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor | None = None, *, bits: Bits = 4
) -> Tensor:
    """`data @ ((weight - zeros) * scales).T`, for weights of a few bits each.

    `weight` has the bytes of each block of each hidden unit, and the others a number for each
    block. Without `zeros`, the middle of the range stands for 0. The last block may be partly used.
    """
    floats = dequantized_weight(weight, scales, zeros, bits, data.shape[-1])
    return definition_of(fully_connected).body(data, floats.astype(data.dtype), flatten=False)


@packed_fully_connected.infer_shape
def _packed_shape(data: Spec, weight: Spec, scales: Spec, zeros: Spec | None, *, bits: int) -> Spec:
    check_dtype(("float32", "float64"), data=data)
    check_dtype(("uint8",), weight=weight)
    check_dtype(("float32",), scales=scales)
    check_dtype((BYTES[0], "float32"), zeros=zeros)
    checks.rank("data", data, 1)
    checks.rank("weight", weight, 3, 3, "hidden units, blocks, bytes")
    for name, spec in (("scales", scales), ("zeros", zeros)):
        checks.shape(name, spec, weight.shape[:2], "one value per block")
    (hidden, blocks, _), size = weight.shape, weight.shape[2] * 8 // bits
    if not (blocks - 1) * size < data.shape[-1] <= blocks * size:
        raise InvalidType(f"{blocks} blocks of {size} weights do not fit 'data', {data.shape}")
    return Spec((*data.shape[:-1], hidden), data.dtype)


@packed_fully_connected.gradient
def _packed_gradient(
    out_grad: Tensor, output: Tensor, data: Tensor, *weights: Tensor, bits: int
) -> tuple[Tensor, ...]:
    weight, scales, zeros = map(densified, weights)
    floats = dequantized_weight(weight, scales, zeros, bits, data.shape[-1])
    return out_grad @ floats.astype(data.dtype), None, None, None


_ZERO, _SCALES = np.array(9, np.uint8), np.array([[0.5, 0.125]] * 5, np.float32)
int8_convolution_sums.add_samples(
    Sample(ramp("uint8", 2, 4, 5, 5), ramp("int8", 4, 4, 3, 3), _ZERO, pad=1),
    Sample(ramp("int8", 1, 6, 7), ramp("int8", 4, 3, 2), stride=2, num_group=2),
)
int8_fully_connected_sums.add_samples(Sample(ramp("uint8", 3, 2, 7), ramp("int8", 4, 7), _ZERO))
packed_fully_connected.add_samples(
    Sample((3, 32), ramp("uint8", 5, 2, 8), _SCALES),
    Sample((2, 3, 24), ramp("uint8", 5, 2, 16), _SCALES / 16, ramp("uint8", 5, 2), bits=8),
)
