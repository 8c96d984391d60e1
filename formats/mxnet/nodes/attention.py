"""The matrix products of attention layers."""

import math
from typing import Any

import numpy as np

from opswitch.formats.mxnet.nodes.table import replaceable
from opswitch.operators.arrays.binary import elemwise_add
from opswitch.operators.arrays.dot import batch_dot, dot
from opswitch.operators.arrays.scalar import div_scalar, mul_scalar
from opswitch.operators.define import checks
from opswitch.operators.define.checks import Positive
from opswitch.operators.define.signatures import attributes_of
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Tensor


@replaceable("_contrib_div_sqrt_dim")
def _div_sqrt_dim(data: Tensor) -> Tensor:
    checks.rank("data", data, 1)
    return div_scalar(data, scalar=math.sqrt(data.shape[-1]))


@replaceable("_linalg_gemm2", "linalg_gemm2")
def _gemm2(
    a: Tensor,
    b: Tensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    axis: int = -2,
) -> Tensor:
    """`axis` is that of the rows."""
    checks.rank("a", a, 2)
    checks.rank("b", b, a.ndim, a.ndim, "like 'a'")
    axis = checks.axis("axis", axis, a.ndim)
    a, b = (x if axis == a.ndim - 2 else np.moveaxis(x, axis, -2) for x in (a, b))
    op = dot if a.ndim == b.ndim == 2 else batch_dot
    product = op(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    product = product if alpha == 1 else mul_scalar(product, scalar=alpha)
    return product if axis == a.ndim - 2 else np.moveaxis(product, -2, axis)


@replaceable("_linalg_gemm", "linalg_gemm")
@attributes_of(_gemm2)
def _gemm(a: Tensor, b: Tensor, c: Tensor, *, beta: float = 1.0, **attrs: Any) -> Tensor:
    return elemwise_add(_gemm2(a, b, **attrs), mul_scalar(c, scalar=beta))


def _heads(data: Tensor, heads: int, count: int, part: int) -> Tensor:
    """One of `count` interleaved projections, as (batch times heads, steps, features)."""
    checks.rank("the projections", data, 3, 3, "steps, batch, features")
    steps, batch, features = data.shape
    if features % (heads * count):
        raise InvalidValue(
            f"{heads} heads of {count} projections must share the features equally, got {features}"
        )
    depth = features // (heads * count)
    return data.reshape(steps, batch * heads, count, depth)[:, :, part].transpose(1, 0, 2)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    return div_scalar(batch_dot(queries, keys, transpose_b=True), scalar=math.sqrt(keys.shape[2]))


def _mixed(attention: Tensor, values: Tensor, heads: int) -> Tensor:
    result = batch_dot(attention, values).transpose(1, 0, 2)
    steps, stacked, depth = result.shape
    return result.reshape(steps, stacked // heads, heads * depth)


@replaceable("_contrib_interleaved_matmul_selfatt_qk")
def _self_scores(queries_keys_values: Tensor, *, heads: Positive) -> Tensor:
    return _scores(*(_heads(queries_keys_values, heads, 3, part) for part in (0, 1)))


@replaceable("_contrib_interleaved_matmul_selfatt_valatt")
def _self_mixed(queries_keys_values: Tensor, attention: Tensor, *, heads: Positive) -> Tensor:
    return _mixed(attention, _heads(queries_keys_values, heads, 3, 2), heads)


@replaceable("_contrib_interleaved_matmul_encdec_qk")
def _cross_scores(queries: Tensor, keys_values: Tensor, *, heads: Positive) -> Tensor:
    return _scores(_heads(queries, heads, 1, 0), _heads(keys_values, heads, 2, 0))


@replaceable("_contrib_interleaved_matmul_encdec_valatt")
def _cross_mixed(keys_values: Tensor, attention: Tensor, *, heads: Positive) -> Tensor:
    return _mixed(attention, _heads(keys_values, heads, 2, 1), heads)
