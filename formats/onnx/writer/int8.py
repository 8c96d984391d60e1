"""The steps of `quantize` as ONNX nodes. A layer lies between DequantizeLinear and QuantizeLinear.

An activation's steps are part of the next layer's weights, so its own scale is 1.
"""

import math
from typing import Any

import numpy as np

from opswitch.formats.onnx.writer.builder import Builder, Wire, writes
from opswitch.formats.onnx.writer.layers import convolution_nodes, dense_nodes, epilogue_nodes
from opswitch.formats.onnx.writer.pooling import pooling_nodes
from opswitch.operators.fused import int8
from opswitch.operators.nn.convolution import convolution_window
from opswitch.storage import Spec


def _dequantized(w: Builder, x: Any, scale: Any = None, axis: int = 0) -> Any:
    if x is None or x.dtype.kind == "f":
        return x
    zero = np.zeros(() if scale is None else scale.shape, x.dtype)
    scaled = (np.float32(1), zero) if scale is None else (scale, zero)
    name = w("DequantizeLinear", x, *scaled, axis=None if scale is None else axis)
    return Wire(name, Spec(x.shape, np.float32))


def _along(w: Builder, vector: Any, trailing: int) -> Any:
    """It lies along the axis that has `trailing` others after it."""
    return w.reshape(vector, [-1, *[1] * trailing]) if trailing > 0 else vector


def _quantized(w: Builder, result: Spec, x: Any, factor: Any, trailing: int) -> Any:
    x = x if factor is None else w("Mul", x, _along(w, factor, trailing))
    if result.dtype.kind == "f":
        return x
    return w("QuantizeLinear", x, np.float32(1), np.zeros((), result.dtype))


@writes(int8.int8_quantize)
def _quantize(w: Builder, result: Spec, data: Wire, factor: Wire, *, axis: int, **_: Any) -> Any:
    return _quantized(w, result, data, factor, data.ndim - 2 if axis == 1 else 0)


@writes(int8.int8_pooling)
def _pooling(w: Builder, result: Spec, data: Wire, factor: Any, **attrs: Any) -> Any:
    floats = Spec(result.shape, np.float32)
    found = pooling_nodes(w, floats, _dequantized(w, data), p_value=None, **attrs)
    return _quantized(w, result, found, factor, data.ndim - 2)


def _holds_bias(w: Builder, weight: Wire, scale: Wire, bias: Wire) -> bool:
    """Engines add a layer's bias to its 32-bit sums, as a whole number of the weights' steps."""
    steps, offsets = w.contents(scale), w.contents(bias)
    room = 2**31 - 255 * 128 * math.prod(weight.shape[1:])
    if steps is None or offsets is None:
        return False
    return bool(np.all(np.abs(offsets) < 0.99 * room * np.abs(steps.astype(np.float64))))


def _with_bias(w: Builder, sums: Any, bias: Wire, trailing: int) -> str:
    """Engines would take an Add or a Sum into the layer again."""
    return w("Sub", sums, w("Neg", _along(w, bias, trailing)))


def _finished(w: Builder, result: Spec, sums: Any, trailing: int, attrs: Any, *inputs: Any) -> Any:
    factor, slopes, addend = inputs
    floats, addend = Spec(result.shape, np.float32), _dequantized(w, addend)
    if attrs["act"] == "relu" and result.dtype == np.uint8 and _is_positive(w, factor):
        attrs = {"act": None}  # Saturating to uint8 is a ReLU already.
    found = epilogue_nodes(w, floats, sums, attrs, addend, slopes)
    return _quantized(w, result, found, factor, trailing)


def _is_positive(w: Builder, factor: Any) -> bool:
    return factor is None or ((known := w.contents(factor)) is not None and bool(np.all(known > 0)))


def _along_the_last_axis(w: Builder, data: Wire, weight: Wire, scale: Wire, bias: Wire) -> str:
    """With its bias, ONNX Runtime would make a Gemm of it, which stays in floats or is refused."""
    matrix = Wire(w.transpose(weight, [1, 0]), Spec(weight.shape[::-1], weight.dtype))
    sums = w("MatMul", _dequantized(w, data), _dequantized(w, matrix, scale, axis=1))
    return _with_bias(w, sums, bias, 0)


@writes(int8.int8_fully_connected)
def _dense(w: Builder, result: Spec, data: Wire, *inputs: Any, **attrs: Any) -> Any:
    weight, scale, bias, factor, slopes = inputs
    if attrs["flatten"] and data.ndim != 2:
        data = Wire(w.flatten(data), Spec((data.shape[0], weight.shape[1]), data.dtype))
    if data.ndim == 2 and _holds_bias(w, weight, scale, bias):
        operands = _dequantized(w, data), _dequantized(w, weight, scale), bias
        sums: Any = dense_nodes(w, Spec(result.shape, np.float32), *operands, flatten=False)
    else:
        sums = _along_the_last_axis(w, data, weight, scale, bias)
    return _finished(w, result, sums, 0, attrs, factor, slopes, None)


@writes(int8.int8_convolution)
def _convolution(w: Builder, result: Spec, data: Wire, *inputs: Any, **attrs: Any) -> Any:
    weight, scale, bias, factor, slopes, addend = inputs
    window, trailing = convolution_window(data.shape, weight.shape, **attrs), data.ndim - 2
    holds_bias = _holds_bias(w, weight, scale, bias)
    is_plain = factor is None and addend is None and attrs["act"] in (None, "relu")
    steps = {*window.kernel, *window.stride, attrs["num_group"]}
    is_fused = is_plain and holds_bias and result.dtype.kind != "f"
    if steps == {1} and not any(window.pad) and not is_fused:
        sums = _as_a_product(w, data, weight, scale, bias)
    else:
        operands = _dequantized(w, data), _dequantized(w, weight, scale)
        floats = Spec(result.shape, np.float32)
        sums = convolution_nodes(w, floats, *operands, bias if holds_bias else None, **attrs)
        sums = sums if holds_bias else _with_bias(w, sums, bias, trailing)
    return _finished(w, result, sums, trailing, attrs, factor, slopes, addend)


def _as_a_product(w: Builder, data: Wire, weight: Wire, scale: Wire, bias: Wire) -> Any:
    """ONNX Runtime convolves in 8 bits only if QuantizeLinear follows, but it multiplies anyway.

    Its 8-bit images have their channels last, so it drops most transposes. The second one comes
    before the sum, since OpenVINO loses the stride of a convolution that follows one.
    """
    order = [0, *range(2, data.ndim), 1]
    rows = Wire(w.transpose(data, order), Spec([data.shape[at] for at in order], data.dtype))
    matrix = Wire(w.reshape(weight, weight.shape[:2]), Spec(weight.shape[:2], weight.dtype))
    sums = _along_the_last_axis(w, rows, matrix, scale, bias)
    return w.transpose(sums, np.argsort(order).tolist())
