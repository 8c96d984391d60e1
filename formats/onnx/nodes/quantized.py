"""Nodes on quantized values. Their sums of integer products are exact."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opswitch.formats.onnx.nodes.layers import matmul
from opswitch.formats.onnx.nodes.table import dtype_of, gathered, in_dtype, reads
from opswitch.formats.onnx.nodes.windows import conv
from opswitch.operators.numpy.operands import arange
from opswitch.storage import Tensor
from opswitch.storage.casts import constant
from opswitch.storage.constants import derived


def _laid_along(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zero points for all of `x`, for each place along `axis`, or for each block."""
    if values.size == 1:
        return values.reshape(())
    axis = normalize_axis_index(axis, x.ndim)
    if block_size:
        return gathered(values, arange(x.shape[axis]) // block_size, axis=axis)
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis))


def _rounded(values: Tensor, zero: Tensor) -> Tensor:
    if zero.dtype.kind not in "iu":
        raise TypeError(f"it can give integers of 8 bits or more, not {zero.dtype}")
    limits, whole = np.iinfo(zero.dtype), np.rint(values)
    return np.clip(whole + zero.astype(whole.dtype), limits.min, limits.max).astype(zero.dtype)


@reads("QuantizeLinear")
def _quantize(
    x: Tensor, scale: Tensor, zero: Tensor = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0, saturate: int = 1, precision: int = 0,
) -> Tensor:  # fmt: skip
    zero = np.zeros((), dtype_of(output_dtype or 2)) if zero is None else zero
    scale, zero = (_laid_along(each, x, axis, block_size) for each in (scale, zero))
    dtype = dtype_of(precision) if precision else scale.dtype
    return _rounded(in_dtype(x, dtype) / in_dtype(scale, dtype), zero)


@reads("DequantizeLinear")
def _dequantize(
    x: Tensor, scale: Tensor, zero: Tensor = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:  # fmt: skip
    values = x.astype(np.float32)
    if zero is not None:
        values = values - _laid_along(zero.astype(np.float32), x, axis, block_size)
    result = values * _laid_along(in_dtype(scale, np.float32), x, axis, block_size)
    return in_dtype(result, dtype_of(output_dtype) if output_dtype else scale.dtype)


@reads("DynamicQuantizeLinear")
def _quantize_dynamically(x: Tensor) -> tuple[Tensor, ...]:
    seen = x if x.size else np.zeros(1, x.dtype)
    low, high = np.minimum(seen.min(), 0), np.maximum(seen.max(), 0)
    scale = np.where(high == low, 1, (high - low) / 255)
    zero = _rounded(-low / scale, np.zeros((), np.uint8))
    return _rounded(x / scale, zero), scale, zero


def _centred(
    data: Tensor, data_zero: Tensor, weight: Tensor, weight_zero: Tensor, summed: Any
) -> tuple[Tensor, Tensor]:
    """Both less their zero points, as floats that hold every sum over the axes `summed` exactly."""

    def less_zero(values: Tensor, zero: Tensor, dtype: Any) -> Tensor:
        return values.astype(dtype) if zero is None else values.astype(dtype) - zero.astype(dtype)

    def as_floats(_: Tensor) -> Tensor:
        centred = less_zero(weight, weight_zero, np.float32)
        fits = np.abs(centred).sum(summed, np.float64).max(initial=0) * 255 < 2**24
        return constant(centred if fits else centred.astype(np.float64))

    if type(weight) is np.ndarray and type(weight_zero) in (np.ndarray, type(None)):
        key = "centred", summed, None if weight_zero is None else weight_zero.tobytes()
        weight = derived(weight, key, as_floats)
    else:
        fits = math.prod(weight.shape[axis] for axis in summed) * 255 * 255 < 2**24
        weight = less_zero(weight, weight_zero, np.float32 if fits else np.float64)
    return less_zero(data, data_zero, weight.dtype), weight


def _per_row(values: Tensor) -> Tensor:
    return values[:, None] if values is not None and values.ndim == 1 != values.size else values


def _products(a: Tensor, b: Tensor, a_zero: Tensor = None, b_zero: Tensor = None) -> Tensor:
    return matmul(*_centred(a, _per_row(a_zero), b, b_zero, (max(b.ndim - 2, 0),)))


def _filtered(
    x: Tensor, w: Tensor, x_zero: Tensor = None, w_zero: Tensor = None, **given: Any
) -> Any:
    w_zero = None if w_zero is None else _laid_along(w_zero, w, 0)
    return conv(*_centred(x, x_zero, w, w_zero, tuple(range(1, w.ndim))), **given)


reads("MatMulInteger")(lambda *inputs: _products(*inputs).astype(np.int32))
reads("ConvInteger")(lambda *inputs, **given: _filtered(*inputs, **given).astype(np.int32))


@reads("QLinearMatMul")
def _quantized_matmul(*inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    factor = _per_row(a_scale) * b_scale / scale
    return _rounded(in_dtype(_products(a, b, a_zero, b_zero), np.float32) * factor, zero)


@reads("QLinearConv")
def _quantized_conv(*inputs: Tensor, **given: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    sums = _filtered(x, w, x_zero, w_zero, **given)
    sums = sums + _laid_along(bias[0].astype(sums.dtype), sums, 1) if bias else sums
    factor = _laid_along(x_scale * w_scale / scale, sums, 1)
    return _rounded(in_dtype(sums, np.float32) * factor, zero)
