"""ONNX Runtime's nodes on quantized values, each in terms of the node that it quantizes."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from opswitch.formats.onnx.nodes.contrib.attention import projected_attention
from opswitch.formats.onnx.nodes.contrib.heads import counting
from opswitch.formats.onnx.nodes.contrib.normalization import normalized_embeddings
from opswitch.formats.onnx.nodes.integers import (
    Quantized,
    kept,
    matmul_sums,
    quantized_dynamically,
    rounded,
)
from opswitch.formats.onnx.nodes.quantized import quantize, quantized_conv
from opswitch.formats.onnx.nodes.table import contributed, gathered, rule_for, standard
from opswitch.storage import Tensor


def _stored(values: Tensor, scale: Tensor, zero: Tensor, like: Tensor) -> Tensor:
    return quantize(values, scale, np.zeros((), like.dtype) if zero is None else zero)


def _channels_first(x: Tensor, channels_last: int) -> Tensor:
    return np.moveaxis(x, -1, 1) if channels_last else x


def _channels_back(y: Tensor, channels_last: int) -> Tensor:
    return np.moveaxis(y, 1, -1) if channels_last else y


def _unary(name: str, function: Callable[..., Tensor]) -> None:
    @contributed(f"QLinear{name}")
    def rule(
        x: Tensor, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor = None, *,
        channels_last: Literal[0, 1] = 0, **given: Any,
    ) -> Tensor:  # fmt: skip
        data = _channels_first(Quantized(x, x_scale, x_zero).floats(), channels_last)
        return _stored(_channels_back(function(data, **given), channels_last), scale, zero, x)


def _binary(name: str) -> None:
    @contributed(f"QLinear{name}")
    def rule(
        a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor,
        scale: Tensor, zero: Tensor = None,
    ) -> Tensor:  # fmt: skip
        operands = Quantized(a, a_scale, a_zero), Quantized(b, b_scale, b_zero)
        return _stored(standard(name)(*(each.floats() for each in operands)), scale, zero, a)


def _softmax(x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    rule: Any = rule_for("Softmax", opset)
    return rule.run(x, axis=axis)


for _name in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"):
    _unary(_name, lambda x, name=_name, **given: standard(name)(x, **given))
_unary("Softmax", _softmax)
_unary("ReduceMean", lambda x, *, axes, keepdims=1: x.mean(axes, keepdims=bool(keepdims)))
_binary("Add")
_binary("Mul")


def _in_threes(inputs: Any) -> list[Tensor]:
    return [Quantized(*inputs[at : at + 3]).floats() for at in range(0, len(inputs), 3)]


@contributed("QLinearConcat")
def _concat(scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    return np.concatenate([quantize(each, scale, zero) for each in _in_threes(inputs)], axis)


@contributed("QLinearWhere")
def _where(condition: Tensor, *inputs: Tensor) -> Tensor:
    return quantize(np.where(condition, *_in_threes(inputs[:6])), *inputs[6:])


@contributed("QLinearConv")
def _conv(x: Tensor, *inputs: Tensor, channels_last: Literal[0, 1] = 0, **given: Any) -> Tensor:
    result = quantized_conv(_channels_first(x, channels_last), *inputs, **given)
    return _channels_back(result, channels_last)


@contributed("NhwcMaxPool")
def _max_pool(x: Tensor, **given: Any) -> Tensor:
    return _channels_back(standard("MaxPool")(_channels_first(x, 1), **given), 1)


@contributed("QGemm")
def _gemm(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor,
    c: Tensor = None, scale: Tensor = None, zero: Tensor = None, *, alpha: float = 1.0,
    transA: int = 0, transB: int = 0,
) -> Tensor:  # fmt: skip
    b = Quantized(b, b_scale).transposed().values if transB else b
    sums = matmul_sums(a.T if transA else a, b, a_zero, b_zero)
    sums, factor = (sums if c is None else sums + c).astype(np.float32), alpha * a_scale * b_scale
    if scale is None:
        return sums * factor
    return rounded(sums * (factor / scale), np.zeros((), a.dtype) if zero is None else zero)


@contributed("MatMulIntegerToFloat")
def _matmul_to_float(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, a_zero: Tensor = None,
    b_zero: Tensor = None, bias: Tensor = None,
) -> Tensor:  # fmt: skip
    result = matmul_sums(a, b, a_zero, b_zero).astype(np.float32) * (a_scale * b_scale)
    return result if bias is None else result + bias


@contributed("DynamicQuantizeMatMul")
def _dynamic_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor = None, bias: Tensor = None
) -> Tensor:
    values, a_scale, a_zero, *_ = quantized_dynamically(a)
    return _matmul_to_float(values, b, a_scale, b_scale, a_zero, b_zero, bias)


@contributed("DynamicQuantizeLSTM")
def _dynamic_lstm(
    x: Tensor, weight: Tensor, recurrence: Tensor, bias: Tensor, lengths: Tensor, hidden: Tensor,
    cell: Tensor, peepholes: Tensor, weight_scale: Tensor, weight_zero: Tensor,
    recurrence_scale: Tensor, recurrence_zero: Tensor, **given: Any,
) -> Any:  # fmt: skip
    """The state stays in floats from step to step, where ONNX Runtime rounds it to 8 bits."""

    def as_floats(values: Tensor, *others: Tensor) -> Tensor:
        """The scales are for each direction, or for each of its columns."""
        scale, zero = (each.astype(np.float32).reshape(len(values), -1, 1) for each in others)
        return (values.mT.astype(np.float32) - zero) * scale

    weights = (
        kept(as_floats, *each)
        for each in (
            (weight, weight_scale, weight_zero),
            (recurrence, recurrence_scale, recurrence_zero),
        )
    )
    others = bias, lengths, hidden, cell, peepholes
    return standard("LSTM")(quantized_dynamically(x).floats(), *weights, *others, **given)


@contributed("QAttention")
def _attention(
    x: Tensor, weight: Tensor, bias: Tensor, x_scale: Tensor, weight_scale: Tensor,
    mask_index: Tensor = None, x_zero: Tensor = None, weight_zero: Tensor = None,
    past: Tensor = None, *, do_rotary: Literal[0] = 0, past_present_share_buffer: Literal[0] = 0,
    outputs: int = 1, **given: Any,
) -> Any:  # fmt: skip
    projected = _matmul_to_float(x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return projected_attention(projected, mask_index, past, outputs=outputs, **given)


@contributed("QEmbedLayerNormalization")
def _embed_layer_norm(ids: Tensor, segments: Tensor, *inputs: Tensor, **given: Any) -> Any:
    """Three tables, gamma and beta are followed by the mask, their scales and their zero points."""
    arrays, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    places = ids, counting(ids.shape[-1])[None], segments, None, None
    parts = [
        x if x is None else Quantized(x if at is None else gathered(x, at), scale, zero).floats()
        for x, at, scale, zero in zip(arrays, places, scales, zeros, strict=True)
    ]
    return normalized_embeddings(*parts, mask, **given)[:2]  # type: ignore[call-arg]
