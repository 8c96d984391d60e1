"""The products of a model that was quantized elsewhere, as the standard's nodes."""

from typing import Any

import numpy as np
from onnx import TensorProto

from opswitch.formats.onnx.writer.builder import Builder, Rewritten, Wire, writes
from opswitch.formats.onnx.writer.layers import geometry_of
from opswitch.operators.fused import quantized
from opswitch.operators.nn.convolution import convolution_window
from opswitch.storage import Spec


def _unsigned(w: Builder, data: Wire, weight: Wire, zero: Any) -> list[Any]:
    """Both operands and their zero points as uint8, of which no engine's sums saturate."""

    def shifted(x: Any) -> Any:
        if x is None:
            return np.uint8(128)
        return w("Cast", w("Add", w.cast(x, np.int32), np.int32(128)), to=TensorProto.UINT8)

    own = (data, zero) if data.dtype == np.uint8 else (shifted(data), shifted(zero))
    return [own[0], shifted(weight), own[1], shifted(None)]


@writes(quantized.int8_fully_connected_sums)
def _dense_sums(w: Builder, result: Spec, data: Wire, weight: Wire, zero: Any) -> str:
    matrix = Wire(w.transpose(weight, [1, 0]), Spec(weight.shape[::-1], weight.dtype))
    return w("MatMulInteger", *_unsigned(w, data, matrix, zero))


@writes(quantized.int8_convolution_sums)
def _convolution_sums(
    w: Builder, result: Spec, data: Wire, weight: Wire, zero: Any, **attrs: Any
) -> str:
    geometry = geometry_of(
        convolution_window(data.shape, weight.shape, **attrs), attrs["num_group"]
    )
    return w("ConvInteger", *_unsigned(w, data, weight, zero), **geometry)


@writes(quantized.packed_fully_connected)
def _packed(w: Builder, result: Spec, *inputs: Any, bits: int) -> Rewritten:
    def product(x: Any, *weights: Any) -> Any:
        floats = quantized.dequantized_weight(*weights, bits=bits, count=x.shape[-1])  # type: ignore[misc]
        return x @ floats.T.astype(x.dtype)

    return Rewritten(product, inputs)
