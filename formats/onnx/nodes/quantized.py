"""The standard's nodes on quantized values."""

from typing import Any

import numpy as np

from opswitch.formats.onnx.nodes.integers import (
    Quantized,
    conv_sums,
    laid_along,
    matmul_sums,
    per_row,
    quantized_dynamically,
    rounded,
)
from opswitch.formats.onnx.nodes.table import contributed, dtype_of, in_dtype, reads
from opswitch.storage import Tensor


@contributed("QuantizeLinear")
@reads("QuantizeLinear")
def quantize(
    x: Tensor, scale: Tensor, zero: Tensor = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0, saturate: int = 1, precision: int = 0,
) -> Tensor:  # fmt: skip
    zero = np.zeros((), dtype_of(output_dtype or 2)) if zero is None else zero
    scale, zero = (laid_along(each, x, axis, block_size) for each in (scale, zero))
    dtype = dtype_of(precision) if precision else scale.dtype
    return rounded(in_dtype(x, dtype) / in_dtype(scale, dtype), zero)


@contributed("DequantizeLinear")
@reads("DequantizeLinear")
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:  # fmt: skip
    result = Quantized(x, scale, zero, axis, block_size).floats()
    return in_dtype(result, dtype_of(output_dtype) if output_dtype else scale.dtype)


reads("DynamicQuantizeLinear")(lambda x: tuple(quantized_dynamically(x)[:3]))
reads("MatMulInteger")(matmul_sums)
reads("ConvInteger")(conv_sums)


@reads("QLinearMatMul")
def _quantized_matmul(*inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    factor = per_row(a_scale) * b_scale / scale
    return rounded(matmul_sums(a, b, a_zero, b_zero).astype(np.float32) * factor, zero)


@reads("QLinearConv")
def quantized_conv(*inputs: Tensor, **given: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    sums = conv_sums(x, w, x_zero, w_zero, **given)
    sums = sums + laid_along(bias[0], sums, 1) if bias else sums
    return rounded(sums.astype(np.float32) * laid_along(x_scale * w_scale / scale, sums, 1), zero)
