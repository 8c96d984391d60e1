"""ONNX Runtime's nodes on weights of a few bits, which have a scale for each block."""

from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opswitch.formats.onnx.nodes.integers import Quantized, kept
from opswitch.formats.onnx.nodes.table import contributed, in_dtype, standard
from opswitch.operators.define import checks
from opswitch.operators.fused.quantized import (
    Bits,
    dequantized_weight,
    packed_fully_connected,
    packed_group,
    unpacked,
)
from opswitch.operators.nn.fully_connected import fully_connected
from opswitch.storage import Shape, Tensor
from opswitch.storage.constants import is_constant


@contributed("MatMulNBits")
def _matmul(
    a: Tensor, b: Tensor, scales: Tensor, zero_points: Tensor = None, g_idx: Tensor = None,
    bias: Tensor = None, *, K: int, N: int, block_size: int, bits: Bits = 4,
    accuracy_level: int = 0, weight_prepacked: Literal[0] = 0,
) -> Tensor:  # fmt: skip
    """`accuracy_level` is the least that the file accepts, and float32 is the most."""
    checks.implied("K", K, a.shape[-1])
    blocks = -(-K // block_size)

    def by_block(values: Tensor, shape: Shape, bits: int) -> Tensor:
        rows = values.reshape(shape[0], -1)
        if rows.dtype == np.uint8:
            return unpacked(rows, bits)[:, : shape[1]]
        return in_dtype(rows, np.float32).reshape(shape)

    def reordered(weight: Tensor, order: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        """Each feature names its block."""
        zeros = 2 ** (bits - 1) if zeros is None else np.take(zeros, order[:K], 1)
        values = unpacked(weight, bits).reshape(N, -1)[:, :K].astype(np.float32)
        return (values - zeros) * np.take(scales, order[:K], 1)

    weight = kept(lambda x, shape: x.reshape(shape), b, (N, blocks, block_size * bits // 8))
    others = [
        x if x is None else kept(by_block, x, (N, blocks), bits) for x in (scales, zero_points)
    ]
    if g_idx is not None:
        return fully_connected(a, kept(reordered, weight, g_idx, *others), bias, flatten=False)
    # Scales that are not the model's own may need a gradient, which the packed product lacks.
    are_fixed = all(each is None or is_constant(each) for each in others)
    if not (are_fixed and packed_group(K, block_size, bits)):
        floats = kept(dequantized_weight, weight, *others, bits, K)
        return fully_connected(a, floats, bias, flatten=False)
    result = packed_fully_connected(a, weight, *others, bits=bits)
    return result if bias is None else result + bias


@contributed("GatherBlockQuantized")
def _gather(
    data: Tensor, indices: Tensor, scales: Tensor, zero_points: Tensor = None, *, bits: Bits = 4,
    block_size: int = 128, gather_axis: int = 0, quantize_axis: int = 1,
) -> Tensor:  # fmt: skip
    """Bytes hold several numbers each along the last axis. Other dtypes hold one."""
    axis, along = (normalize_axis_index(x, data.ndim) for x in (gather_axis, quantize_axis))
    is_packed = data.dtype == np.uint8
    if axis == along or (is_packed and along != data.ndim - 1):
        raise ValueError(f"quantize_axis = {along} with gather_axis = {axis} is not implemented")

    def chosen(table: Tensor) -> Tensor:
        is_narrow = table.dtype.kind == "V"
        table = kept(lambda x: x.astype(np.int8), table) if is_narrow else table
        rows = standard("Gather")(table, indices, axis=axis)
        return unpacked(rows, bits) if rows.dtype == np.uint8 else rows

    values, scales = chosen(data), chosen(scales)
    zeros = np.array(is_packed * 2 ** (bits - 1)) if zero_points is None else chosen(zero_points)
    along += (along > axis) * (indices.ndim - 1)
    return Quantized(values, scales, zeros, along, block_size).floats()
