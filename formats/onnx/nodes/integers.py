"""Quantized arrays, and their products. Sums of integer products are exact."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opswitch.dispatch.hooks import Traced
from opswitch.formats.onnx.nodes.layers import matmul
from opswitch.formats.onnx.nodes.table import gathered, in_dtype
from opswitch.formats.onnx.nodes.windows import conv, placed
from opswitch.operators.fused.quantized import (
    int8_convolution_sums,
    int8_fully_connected_sums,
    packed_fully_connected,
    packed_group,
)
from opswitch.operators.numpy.operands import arange
from opswitch.storage import Array, Tensor
from opswitch.storage.casts import constant
from opswitch.storage.constants import derived, is_constant

_BITS: dict[str, Any] = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (2, 4, 8)}


def laid_along(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zero points for all of `x`, for each place along `axis`, or for each block."""
    if values.size == 1:
        return values.reshape(())
    axis = normalize_axis_index(axis, x.ndim)
    if block_size:
        if type(values) is np.ndarray and type(x) is np.ndarray:
            return values.take(np.arange(x.shape[axis]) // block_size, axis)
        return gathered(values, arange(x.shape[axis]) // block_size, axis=axis)
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis))


def rounded(values: Tensor, zero: Tensor) -> Tensor:
    """To the nearest integer, plus the zero point, in its dtype."""
    if zero.dtype.kind not in "iu":
        raise TypeError(f"it can give integers of 8 bits or more, not {zero.dtype}")
    wide = np.promote_types(values.dtype, np.float32)
    limits, whole = np.iinfo(zero.dtype), in_dtype(np.rint(values), wide) + zero.astype(wide)
    # Each end is one instruction, and NaN becomes the lowest value, as on ONNX Runtime.
    whole = np.where(whole > limits.min, whole, limits.min)
    return np.where(whole < limits.max, whole, limits.max).astype(zero.dtype)


def is_bytes(x: Tensor) -> bool:
    return bool(x.dtype.kind in "iu" and x.dtype.itemsize == 1)


class Quantized(NamedTuple):
    """It stands for `(values - zero) * scale`. The fields are DequantizeLinear's."""

    values: Tensor
    scale: Tensor
    zero: Tensor = None
    axis: int = 1
    block_size: int = 0

    def floats(self) -> Tensor:
        x, values = self.values, self.values.astype(np.float32)
        if self.zero is not None:
            values = values - laid_along(self.zero.astype(np.float32), x, *self[3:])
        return values * laid_along(in_dtype(self.scale, np.float32), x, *self[3:])

    def has_one_scale_across(self, axis: int | None = None) -> bool:
        """Whether it is in 8 bits, with a scale that varies along this axis at most."""
        if self.scale.size == 1 or axis is None or self.block_size:
            return is_bytes(self.values) and bool(self.scale.size == 1)
        return is_bytes(self.values) and self.axis % self.values.ndim == axis

    def transposed(self) -> "Quantized":
        """Of a matrix."""
        values, scale, zero = (
            x if x is None or x.ndim < 2 else kept(lambda matrix: matrix.T, x) for x in self[:3]
        )
        return Quantized(values, scale, zero, 1 - self.axis % 2, self.block_size)


def floats(x: Tensor | Quantized) -> Tensor:
    return x.floats() if type(x) is Quantized else x


def quantized_dynamically(x: Tensor) -> Quantized:
    lows = highs = x if x.size else np.zeros((1,) * x.ndim, x.dtype)
    # Row by row first, so that threads share the loop that makes `x` and finds these.
    for axis in (-1, None):
        if lows.size > 1 and (axis is None or lows.shape[-1] > 1):
            lows, highs = lows.min(axis, keepdims=True), highs.max(axis, keepdims=True)
    low, high = np.minimum(lows, 0), np.maximum(highs, 0)
    scale = np.where(high == low, 1, (high - low) / 255)
    zero = rounded(-low / scale, np.zeros((), np.uint8))
    return Quantized(rounded(x / scale, zero), scale.reshape(()), zero.reshape(()))


def kept(make: Callable[..., Any], *weights: Any) -> Any:
    """`make(*weights)`. Of a model's own weights it is made once for all traces, as constants.

    `make` counts by its code, so whatever else it reads must follow from the weights.
    """
    owner = next(filter(is_constant, weights), None)
    if owner is None or any(map(_may_change, weights)):
        return make(*weights)
    # The other arrays are held, so that their ids stay theirs.
    others = [each for each in weights if each is not owner]
    key = make.__code__, *(id(x) if type(x) is np.ndarray else x for x in others)
    return derived(owner, key, lambda _: (_frozen(make(*weights)), others))[0]


def _may_change(x: Any) -> bool:
    """Only a file has arrays of numbers that NumPy lacks, and they cannot be constants."""
    is_ordinary = type(x) is np.ndarray and x.dtype.kind != "V" and not is_constant(x)
    return is_ordinary or isinstance(x, Traced)


def _frozen(made: Any) -> Any:
    if type(made) is tuple:
        return tuple(map(_frozen, made))
    return made if made is None else constant(made)


def _signed(weight: Array, zero: Array | None) -> tuple[Array, Array | None]:
    """Filters as int8, and what is still to be taken from the weights of each."""
    if weight.dtype == np.int8 and (zero is None or not zero.any()):
        return weight, None
    zero = np.zeros((), np.int16) if zero is None else laid_along(zero, weight, 0).astype(np.int16)
    if (centred := weight - zero).min(initial=0) >= -128 and centred.max(initial=0) < 128:
        return centred.astype(np.int8), None
    middle = np.int16(128 * (weight.dtype == np.uint8))
    rest = np.ravel(zero - middle).astype(np.int32)
    return (weight - middle).astype(np.int8), rest


def _has_kernels(data: Tensor, data_zero: Tensor, weight: Tensor, weight_zero: Tensor) -> bool:
    """Whether the weights can be packed once, and the data have one zero point."""
    is_known = is_constant(weight) and type(weight_zero) in (np.ndarray, type(None))
    has_one_zero = data_zero is None or (data_zero.size == 1 and data_zero.dtype == data.dtype)
    return bool(is_known and has_one_zero and is_bytes(data) and is_bytes(weight) and weight.size)


def _scalar(zero: Tensor) -> Tensor:
    is_none = zero is None or (type(zero) is np.ndarray and not zero.any())
    return None if is_none else zero if zero.ndim == 0 else zero.reshape(())


def _centred(summed: Any, *given: Tensor) -> tuple[Tensor, Tensor]:
    """Data and weights less their zero points, as floats that hold every sum exactly."""
    fits = math.prod(given[2].shape[axis] for axis in summed) * 255 * 255 < 2**24
    dtype = np.float32 if fits else np.float64
    data, weight = (
        x.astype(dtype) if zero is None else x.astype(dtype) - zero.astype(dtype)
        for x, zero in (given[:2], given[2:])
    )
    return data, weight


def per_row(values: Tensor) -> Tensor:
    return values[:, None] if values is not None and values.ndim == 1 != values.size else values


def matmul_sums(a: Tensor, b: Tensor, a_zero: Tensor = None, b_zero: Tensor = None) -> Tensor:
    """MatMulInteger."""
    if not (b.ndim == 2 and _has_kernels(a, a_zero, b, b_zero)):
        summed = (max(b.ndim - 2, 0),)
        return matmul(*_centred(summed, a, per_row(a_zero), b, b_zero)).astype(np.int32)
    weight, rest = kept(lambda x, zero: _signed(x.T, zero), b, b_zero)
    sums = partial(int8_fully_connected_sums, a, zero=_scalar(a_zero))
    return sums(weight) if rest is None else sums(weight) - sums(_ones(weight, 1)) * rest


def conv_sums(
    x: Tensor, w: Tensor, x_zero: Tensor = None, w_zero: Tensor = None, **given: Any
) -> Tensor:
    """ConvInteger."""
    if not _has_kernels(x, x_zero, w, w_zero):
        w_zero = None if w_zero is None else laid_along(w_zero, w, 0)
        return conv(*_centred(range(1, w.ndim), x, x_zero, w, w_zero), **given).astype(np.int32)
    weight, rest = kept(_signed, w, w_zero)
    x, geometry = placed(x, w, zero := _scalar(x_zero), **given)
    sums, groups = partial(int8_convolution_sums, x, zero=zero, **geometry), geometry["num_group"]
    if rest is None:
        return sums(weight)
    totals = sums(_ones(weight, groups))
    totals = totals if groups in (1, len(w)) else np.repeat(totals, len(w) // groups, 1)
    return sums(weight) - totals * laid_along(rest, totals, 1)


def _ones(weight: Array, count: int) -> Tensor:
    """Filters that add up the data under those of `weight`."""
    return kept(lambda x, n: np.ones((n, *x.shape[1:]), np.int8), weight, count)


def product(a: Tensor | Quantized, b: Quantized) -> Tensor:
    """`a @ b`, in integers or else with packed weights, if the scales allow that."""
    if b.values.ndim != 2 or not (is_constant(b.scale) and type(b.values) is np.ndarray):
        return matmul(floats(a), b.floats())
    if type(a) is Quantized and a.has_one_scale_across() and b.has_one_scale_across(1):
        sums = matmul_sums(a.values, b.values, a.zero, b.zero)
        return sums.astype(np.float32) * (a.scale.reshape(()) * b.scale.reshape(-1))
    bits, rows = _BITS.get(b.values.dtype.name), len(b.values)
    is_by_rows = b.scale.size > 1 and b.axis % 2 == 0
    block = b.block_size if is_by_rows else 0 if b.block_size else rows
    is_known = type(b.zero) in (np.ndarray, type(None))
    if not (bits and block and is_known and b.values.size and packed_group(rows, block, bits)):
        return matmul(floats(a), _weights_as_floats(b))
    return packed_fully_connected(floats(a), *kept(_packed, bits, block, *b), bits=bits)


def _weights_as_floats(weights: Quantized) -> Tensor:
    return kept(lambda *fields: Quantized(*fields).floats(), *weights)


def _packed(bits: int, block: int, *fields_of_b: Any) -> tuple[Array | None, ...]:
    """The weights of `_packed_FullyConnected`."""
    b = Quantized(*fields_of_b)
    (rows, columns), middle = b.values.shape, 2 ** (bits - 1)
    blocks, shift = -(-rows // block), middle * b.values.dtype.name.startswith("int")
    fields = np.zeros((columns, blocks * block), np.uint8)
    fields[:, :rows] = b.values.T.astype(np.uint8) + np.uint8(shift) & np.uint8(2**bits - 1)
    weight = sum(fields[:, at :: 8 // bits] << at * bits for at in range(8 // bits))

    def by_block(values: Array) -> Array:
        laid = values.T if b.block_size else values.reshape(-1, 1)
        return np.broadcast_to(laid, (columns, blocks))

    zeros = by_block(shift + (np.int16(0) if b.zero is None else b.zero.astype(np.int16)))
    scales, has_zeros = by_block(b.scale).astype(np.float32), (zeros != middle).any()
    zeros = zeros.astype(np.uint8)
    return np.reshape(weight, (columns, blocks, -1)), scales, zeros if has_zeros else None


def convolved(x: Tensor | Quantized, w: Quantized, bias: Tensor = None, **given: Any) -> Tensor:
    """Conv, in integers if the scales allow that."""
    if not (type(x) is Quantized and x.has_one_scale_across() and w.has_one_scale_across(0)):
        return conv(floats(x), _weights_as_floats(w), bias, **given)
    sums = conv_sums(x.values, w.values, x.zero, w.zero, **given)
    result = sums.astype(np.float32) * laid_along(x.scale.reshape(()) * w.scale, sums, 1)
    return result if bias is None else result + laid_along(bias, sums, 1)
