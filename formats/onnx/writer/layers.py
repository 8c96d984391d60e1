"""Products, activations and recurrent layers as ONNX nodes."""

from typing import Any

import numpy as np

from opswitch.formats.onnx.writer.builder import (
    Builder,
    NoForm,
    Rewritten,
    Wire,
    fixed_ints,
    writes,
)
from opswitch.formats.onnx.writer.elementwise import wrapping
from opswitch.operators.arrays import dot
from opswitch.operators.define.windows import Window
from opswitch.operators.fused import linear
from opswitch.operators.nn import convolution
from opswitch.operators.nn.activation import activation, fixed_slope, leaky_relu, slopes_shape
from opswitch.operators.nn.fully_connected import fully_connected
from opswitch.operators.nn.nonlinearities import NONLINEARITIES
from opswitch.operators.nn.recurrent import recurrent
from opswitch.runtime import special
from opswitch.storage import Spec

_ACTIVATIONS = {"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "softrelu": "Softplus"}
_ACTIVATIONS |= {"softsign": "Softsign", "selu": "Selu", "gelu": "Gelu"}


def _product_dtype(result: Spec) -> Any:
    return result.dtype if result.dtype.kind == "f" else wrapping(result.dtype)


@writes(dot.dot)
def _dot(w: Builder, result: Spec, lhs: Wire, rhs: Wire, **attrs: Any) -> Any:
    a, b = (w.cast(each, _product_dtype(result)) for each in (lhs, rhs))
    a = w.transpose(a, np.roll(range(lhs.ndim), -attrs["transpose_a"]).tolist())
    b = w.transpose(b, np.roll(range(rhs.ndim), attrs["transpose_b"]).tolist())
    if rhs.ndim > 2:
        b = w.reshape(
            b, dot.matrix_shape(rhs.shape, attrs["transpose_b"])[:: 1 - 2 * attrs["transpose_b"]]
        )
    name = w("MatMul", a, b)
    name = w.reshape(name, result.shape) if rhs.ndim > 2 or lhs.ndim == rhs.ndim == 1 else name
    return Wire(name, Spec(result.shape, _product_dtype(result)))


@writes(dot.batch_dot)
def _batch_dot(w: Builder, result: Spec, lhs: Wire, rhs: Wire, **attrs: bool) -> Any:
    swapped, dtype = [*range(lhs.ndim - 2), lhs.ndim - 1, lhs.ndim - 2], _product_dtype(result)
    a, b = (
        w.transpose(w.cast(each, dtype), swapped if attrs[name] else [])
        for each, name in ((lhs, "transpose_a"), (rhs, "transpose_b"))
    )
    return Wire(w("MatMul", a, b), Spec(result.shape, dtype))


@writes(fully_connected)
def dense_nodes(w: Builder, result: Spec, data: Wire, weight: Any, bias: Any, **attrs: Any) -> Wire:
    spec = Spec(result.shape, _product_dtype(result))
    data, weight, bias = (w.cast(each, spec.dtype) for each in (data, weight, bias))
    rows = w.flatten(data) if attrs["flatten"] and data.ndim != 2 else data
    bias = w.reshape(bias, [-1]) if bias is not None and bias.ndim > 1 else bias
    if result.ndim == 2 and result.dtype.kind == "f":
        return Wire(w("Gemm", rows, weight, bias, transB=1), spec)
    product = w("MatMul", rows, w.transpose(weight, [1, 0]))
    return Wire(product if bias is None else w("Add", product, bias), spec)


def geometry_of(window: Window, groups: int) -> dict[str, Any]:
    fields = window.kernel, window.stride, window.dilate, window.pad * 2
    names = "kernel_shape", "strides", "dilations", "pads"
    return {"group": groups, **dict(zip(names, map(fixed_ints, fields), strict=True))}


@writes(convolution.convolution)
def convolution_nodes(
    w: Builder, result: Spec, data: Wire, weight: Wire, bias: Any, **attrs: Any
) -> str:
    if result.dtype.kind != "f":
        raise NoForm("ONNX convolves only floats")
    window = convolution.convolution_window(data.shape, weight.shape, **attrs)
    return w("Conv", data, weight, bias, **geometry_of(window, attrs["num_group"]))


@writes(convolution.deconvolution)
def _deconvolution(
    w: Builder, result: Spec, data: Wire, weight: Wire, bias: Any, **attrs: Any
) -> str:
    if result.dtype.kind != "f":
        raise NoForm("ONNX convolves only floats")
    window = convolution.deconvolution_window(data.shape, weight.shape, **attrs)
    geometry = geometry_of(window, attrs["num_group"])
    geometry["pads"] = fixed_ints([*window.pad, *(max(cut, 0) for cut in window.pad_after)])
    extra = fixed_ints(max(-cut, 0) for cut in window.pad_after)
    return w("ConvTranspose", data, weight, bias, output_padding=extra, **geometry)


def _activated(
    w: Builder, result: Spec, x: Any, slopes: Any, act: Any, alpha: float, beta: float = 0
) -> Any:
    if act in _ACTIVATIONS:
        return w(_ACTIVATIONS[act], x)
    if act == "clip":
        return w("Clip", x, w.cast(alpha, result.dtype), w.cast(beta, result.dtype))
    if act == "prelu":
        return w(
            "PRelu",
            x,
            w.reshape(w.cast(slopes, result.dtype), slopes_shape(result.shape, slopes.shape)),
        )
    return w("Elu" if act == "elu" else "LeakyRelu", x, alpha=float(alpha))


@writes(activation, leaky_relu)
def _activation(w: Builder, result: Spec, data: Wire, slopes: Any = None, **attrs: Any) -> Any:
    act, x = attrs["act_type"], w.cast(data, result.dtype)
    alpha = fixed_slope(**attrs) if "slope" in attrs else 0
    if act == "sigmoid" and (w.use.shows_tail or x.dtype == np.float64):
        return Rewritten(special.expit, [x])
    # ONNX Runtime has few activations of integers or float64, and these two are NaN at infinity.
    is_rough = act in ("softsign", "gelu") and w.use.shows_tail
    if slopes is None and (x.dtype.char not in "ef" or is_rough):
        return Rewritten(lambda x: NONLINEARITIES[act].function(x, alpha), [x])
    return _activated(w, result, x, slopes, act, alpha)


def epilogue_nodes(w: Builder, result: Spec, x: Any, attrs: Any, addend: Any, slopes: Any) -> Any:
    """The float nodes after a layer's own, which has applied the bias."""
    x = x if addend is None else w("Add", x, addend)
    if attrs["act"] is None:
        return x
    return _activated(w, result, x, slopes, attrs["act"], attrs["alpha"], attrs["beta"])


@writes(linear.fused_convolution)
def _fused_convolution(w: Builder, result: Spec, *inputs: Any, **attrs: Any) -> Any:
    data, weight, bias, addend, slopes = inputs
    sums = convolution_nodes(w, result, data, weight, bias, **attrs)
    return epilogue_nodes(w, result, sums, attrs, addend, slopes)


@writes(linear.fused_fully_connected)
def _fused_dense(w: Builder, result: Spec, *inputs: Any, **attrs: Any) -> Any:
    data, weight, bias, slopes = inputs
    sums = dense_nodes(w, result, data, weight, bias, **attrs)
    return epilogue_nodes(w, result, sums, attrs, None, slopes)


@writes(recurrent)
def _recurrent(w: Builder, results: list[Spec], *inputs: Any, cell: str, **attrs: Any) -> list[str]:
    functions = attrs.pop("activations")
    if any(alpha or beta for _, alpha, beta in functions):
        raise NoForm("engines differ on the parameters of a recurrent layer's functions")
    flags = {name: 1 for name in ("linear_before_reset", "input_forget") if attrs.pop(name)}
    given = [*inputs[:4], w.cast(inputs[4], np.int32), *inputs[5:]]
    attrs |= {"hidden_size": inputs[2].shape[2], "activations": [each[0] for each in functions]}
    return w.nodes_for(cell, len(results), given, **flags, **attrs)
