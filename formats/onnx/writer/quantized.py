"""The products of a model that was quantized elsewhere, as the standard's nodes."""

from typing import Any

import numpy as np
from onnx import TensorProto

from opswitch.formats.onnx.writer.builder import Builder, Rewritten, Wire, writes
from opswitch.formats.onnx.writer.layers import geometry_of
from opswitch.operators.fused import quantized
from opswitch.operators.nn.convolution import convolution_window
from opswitch.storage import Spec


def _unsigned(w: Builder, x: Any, dtype: Any) -> Any:
    """The bytes plus 128 if they are signed. Every engine multiplies these, and none saturates."""
    if dtype == np.uint8:
        return x
    if x is None:
        return np.uint8(128)
    return w("Cast", w("Add", w.cast(x, np.int32), np.int32(128)), to=TensorProto.UINT8)


@writes(quantized.fully_connected_sums)
def _dense_sums(w: Builder, result: Spec, data: Wire, weight: Wire, zero: Any) -> str:
    return w("MatMulInteger", data, w.transpose(weight, [1, 0]), zero)


@writes(quantized.convolution_sums)
def _convolution_sums(
    w: Builder, result: Spec, data: Wire, weight: Wire, zero: Any, **attrs: Any
) -> str:
    window = convolution_window(data.shape, weight.shape, **attrs)
    inputs = (
        _unsigned(w, x, like.dtype)
        for x, like in ((data, data), (weight, weight), (zero, data), (None, weight))
    )
    return w("ConvInteger", *inputs, **geometry_of(window, attrs["num_group"]))


@writes(quantized.packed_fully_connected)
def _packed(w: Builder, result: Spec, *inputs: Any, bits: int) -> Rewritten:
    def product(x: Any, *weights: Any) -> Any:
        floats = quantized.dequantized_weight(*weights, bits=bits, count=x.shape[-1])  # type: ignore[misc]
        return x @ floats.T.astype(x.dtype)

    return Rewritten(product, inputs)
