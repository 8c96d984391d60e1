"""Layers as ONNX nodes. An 8-bit one lies between DequantizeLinear and QuantizeLinear."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from opswitch.formats.onnx.writer.builder import (
    Builder,
    NoForm,
    Rewritten,
    Wire,
    element_type,
    writes,
)
from opswitch.formats.onnx.writer.elementwise import wrapping
from opswitch.formats.onnx.writer.reductions import reduced
from opswitch.operators.arrays import dot
from opswitch.operators.define.windows import Window
from opswitch.operators.fused import int8, linear
from opswitch.operators.fused.epilogues import Activate, Store, epilogue_of
from opswitch.operators.nn import convolution, softmax
from opswitch.operators.nn.activation import activation, fixed_slope, leaky_relu, slopes_shape
from opswitch.operators.nn.batch_norm import batch_norm
from opswitch.operators.nn.fully_connected import fully_connected
from opswitch.operators.nn.nonlinearities import NONLINEARITIES
from opswitch.operators.nn.normalization import layer_norm, lrn
from opswitch.operators.nn.pooling import pooling, pooling_window
from opswitch.operators.nn.recurrent import recurrent
from opswitch.operators.numpy.moving import repeat
from opswitch.operators.vision import boxes
from opswitch.operators.vision.interpolation import resize
from opswitch.operators.vision.upsampling import up_sampling
from opswitch.runtime import special
from opswitch.storage import Spec
from opswitch.storage.lengths import larger, lengths_in

_ACTIVATIONS = {"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "softrelu": "Softplus"}
_ACTIVATIONS |= {"softsign": "Softsign", "selu": "Selu", "gelu": "Gelu"}


def _ints(values: Any) -> list[int]:
    """An attribute cannot follow a free length, so this fixes any."""
    return [*map(int, values)]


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
def _dense(w: Builder, result: Spec, data: Wire, weight: Any, bias: Any, **attrs: Any) -> Wire:
    spec = Spec(result.shape, _product_dtype(result))
    data, weight, bias = (w.cast(each, spec.dtype) for each in (data, weight, bias))
    rows = w.flatten(data) if attrs["flatten"] and data.ndim != 2 else data
    bias = w.reshape(bias, [-1]) if bias is not None and bias.ndim > 1 else bias
    if result.ndim == 2 and result.dtype.kind == "f":
        return Wire(w("Gemm", rows, weight, bias, transB=1), spec)
    product = w("MatMul", rows, w.transpose(weight, [1, 0]))
    return Wire(product if bias is None else w("Add", product, bias), spec)


def _geometry(window: Window, groups: int) -> dict[str, Any]:
    fields = window.kernel, window.stride, window.dilate, window.pad * 2
    names = "kernel_shape", "strides", "dilations", "pads"
    return {"group": groups, **dict(zip(names, map(_ints, fields), strict=True))}


@writes(convolution.convolution)
def _convolution(
    w: Builder, result: Spec, data: Wire, weight: Wire, bias: Any, **attrs: Any
) -> str:
    if result.dtype.kind != "f":
        raise NoForm("ONNX convolves only floats")
    window = convolution.convolution_window(data.shape, weight.shape, **attrs)
    return w("Conv", data, weight, bias, **_geometry(window, attrs["num_group"]))


@writes(convolution.deconvolution)
def _deconvolution(
    w: Builder, result: Spec, data: Wire, weight: Wire, bias: Any, **attrs: Any
) -> str:
    if result.dtype.kind != "f":
        raise NoForm("ONNX convolves only floats")
    window = convolution.deconvolution_window(data.shape, weight.shape, **attrs)
    geometry = _geometry(window, attrs["num_group"])
    geometry["pads"] = _ints([*window.pad, *(max(cut, 0) for cut in window.pad_after)])
    extra = _ints(max(-cut, 0) for cut in window.pad_after)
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


def _epilogue(w: Builder, result: Spec, x: Any, attrs: Any, **inputs: Any) -> Any:
    """The nodes after a layer's own, which has applied the scale and the bias."""
    floats = Spec(result.shape, np.float32) if "dtype" in attrs else result
    for function, name in epilogue_of(inputs, attrs).steps():
        operand = inputs.get(str(name))
        match function:
            case Activate(kind, alpha, beta):
                x = _activated(w, floats, x, operand, kind, alpha, beta)
            case Store():
                x = _quantized(w, result, x, operand, result.ndim - 2 if "stride" in attrs else 0)
            case _:
                x = w("Add", x, _dequantized(w, operand))
    return x


@writes(linear.fused_convolution)
def _fused_convolution(w: Builder, result: Spec, *inputs: Any, **attrs: Any) -> Any:
    data, weight, bias, addend, slopes = inputs
    sums = _convolution(w, result, data, weight, bias, **attrs)
    return _epilogue(w, result, sums, attrs, addend=addend, slopes=slopes)


@writes(linear.fused_fully_connected)
def _fused_dense(w: Builder, result: Spec, *inputs: Any, **attrs: Any) -> Any:
    data, weight, bias, slopes = inputs
    sums = _dense(w, result, data, weight, bias, **attrs)
    return _epilogue(w, result, sums, attrs, slopes=slopes)


def _dequantized(w: Builder, x: Any, scale: Any = None) -> Any:
    """An activation's steps are part of the next layer's weights, so its own scale is 1."""
    if x is None or x.dtype.kind == "f":
        return x
    zero = np.zeros(() if scale is None else scale.shape, x.dtype)
    scaled = (np.float32(1), zero) if scale is None else (scale, zero)
    name = w("DequantizeLinear", x, *scaled, axis=None if scale is None else 0)
    return Wire(name, Spec(x.shape, np.float32))


def _quantized(w: Builder, result: Spec, x: Any, factor: Any, trailing: int) -> Any:
    """The factors lie along the axis that has `trailing` others after it."""
    if factor is not None:
        x = w("Mul", x, w.reshape(factor, [-1, *[1] * trailing]) if trailing > 0 else factor)
    if result.dtype.kind == "f":
        return x
    return w("QuantizeLinear", x, np.float32(1), np.zeros((), result.dtype))


@writes(int8.int8_quantize)
def _quantize(w: Builder, result: Spec, data: Wire, factor: Wire, *, axis: int, **_: Any) -> Any:
    return _quantized(w, result, data, factor, data.ndim - 2 if axis == 1 else 0)


def _can_fuse_bias(w: Builder, data: Wire, weight: Wire, scale: Wire, bias: Wire) -> bool:
    """Engines add a layer's bias to its 32-bit sums, as a whole number of the weights' steps.

    To fuse that of a sequence of fixed shape, ONNX Runtime reshapes it, and fails if it is signed.
    """
    if data.dtype == np.int8 and weight.ndim == 2 != data.ndim and not lengths_in(data.shape):
        return False
    steps, offsets = w.contents(scale), w.contents(bias)
    room = 2**31 - 255 * 128 * math.prod(weight.shape[1:])
    if steps is None or offsets is None:
        return False
    return bool(np.all(np.abs(offsets) < 0.99 * room * np.abs(steps.astype(np.float64))))


def _int8_layer(op: Any, layer: Any) -> None:
    @writes(op)
    def rule(w: Builder, result: Spec, *inputs: Any, **attrs: Any) -> Any:
        data, weight, scale, bias, factor, slopes = inputs[:6]
        addend = inputs[6] if len(inputs) > 6 else None
        floats, weight = Spec(result.shape, np.float32), _dequantized(w, weight, scale)
        if attrs.get("flatten") and data.ndim != 2:
            data = Wire(w.flatten(data), Spec((data.shape[0], weight.shape[1]), data.dtype))
        is_apart = not _can_fuse_bias(w, data, weight, scale, bias)
        sums = layer(w, floats, _dequantized(w, data), weight, None if is_apart else bias, **attrs)
        if is_apart:
            # Engines would take an Add or a Sum into the layer again.
            sums = w("Sub", sums, w("Neg", w.reshape(bias, [-1, *[1] * (weight.ndim - 2)])))
        return _epilogue(w, result, sums, attrs, addend=addend, slopes=slopes, factor=factor)


_int8_layer(int8.int8_convolution, _convolution)
_int8_layer(int8.int8_fully_connected, _dense)


@writes(int8.int8_pooling)
def _int8_pooling(w: Builder, result: Spec, data: Wire, factor: Any, **attrs: Any) -> Any:
    floats = Spec(result.shape, np.float32)
    found = _pooling(w, floats, _dequantized(w, data), p_value=None, **attrs)
    return _quantized(w, result, found, factor, data.ndim - 2)


@writes(pooling)
def _float_pooling(w: Builder, result: Spec, data: Wire, **attrs: Any) -> Any:
    """Engines' max pooling skips NaN, and starts above -inf. A network keeps it, for speed."""
    is_max = attrs["pool_type"] == "max"
    window = {name: x for name, x in attrs.items() if name not in ("pool_type", "p_value")}
    if is_max and attrs["global_pool"] and not np.can_cast(data.dtype, np.float32):
        return reduced(w, result, data, np.maximum, range(2, data.ndim))
    if is_max and data.dtype.itemsize == 8 and data.dtype.kind != "f":
        # Engines pool only floats, which cannot hold every such integer.
        return Rewritten(partial(_largest, pooling_window(data.shape, **window), result), [data])
    found = _pooling(w, result, data, **attrs)
    if not is_max or data.dtype.kind != "f" or w.use.is_summed:
        return found
    x, single = w.cast(data, found.dtype), element_type(np.float32)
    low, nan = w.cast(-np.inf, x.dtype), w.cast(np.nan, x.dtype)
    # The kinds of value, in rising order: 0 for -inf, 1 for a number, 2 for NaN.
    ranks = w("Where", w("IsNaN", x), np.float32(2), w("Cast", w("Greater", x, low), to=single))
    floats = Wire(ranks, Spec(data.shape, np.float32))
    highest = _pooling(w, Spec(result.shape, np.float32), floats, **attrs)
    name = w("Where", w("Equal", highest, np.float32(0)), low, found)
    return Wire(w("Where", w("Equal", highest, np.float32(2)), nan, name), found.spec)


def _largest(window: Window, result: Spec, x: Any) -> Any:
    widths = [
        (0, 0),
        (0, 0),
        *zip(window.pad, [larger(n, 0) for n in window.pad_after], strict=True),
    ]
    x = np.pad(x, widths, constant_values=np.iinfo(x.dtype).min)
    for axis, (kernel, step) in enumerate(zip(window.kernel, window.stride, strict=True), 2):
        parts = [slice(at, at + (result.shape[axis] - 1) * step + 1, step) for at in range(kernel)]
        x = reduce(np.maximum, [x[(*[slice(None)] * axis, part)] for part in parts])
    return x


def _pooling(
    w: Builder, result: Spec, data: Wire, *, pool_type: str, p_value: Any, **attrs: Any
) -> Any:
    dtype = np.promote_types(result.dtype, np.float32)
    window, x = pooling_window(data.shape, **attrs), w.cast(data, dtype)
    is_max, with_padding = pool_type == "max", attrs["count_include_pad"] is not False
    convention = attrs["pooling_convention"]
    if attrs["global_pool"] and pool_type in ("max", "avg"):
        return Wire(
            w("GlobalMaxPool" if is_max else "GlobalAveragePool", x), Spec(result.shape, dtype)
        )
    if pool_type == "lp":
        powers = Wire(w("Pow", x, w.cast(p_value, dtype)), x.spec)
        sums = _pooling(
            w, Spec(result.shape, dtype), powers, pool_type="sum", p_value=None, **attrs
        )
        return Rewritten(lambda s: np.sign(s) * np.abs(s) ** (1 / p_value), [sums])
    if attrs["global_pool"]:
        return Wire(w("ReduceSum", x, w.lengths(range(2, data.ndim))), Spec(result.shape, dtype))
    steps = {"kernel_shape": _ints(window.kernel), "strides": _ints(window.stride)}
    # ONNX leaves out a last window that starts past the image, and takes no padding that wide.
    slack = [k - p - (s if convention == "full" else 1) for _, _, k, s, _, p in window.axes()]
    if pool_type == "sum" or convention == "same" or min(slack) < 0:
        name = _pooled_with_own_padding(w, x, window, pool_type, with_padding, steps)
    else:
        options = {"pads": _ints(window.pad * 2), "ceil_mode": int(convention == "full")}
        options |= {} if is_max else {"count_include_pad": int(with_padding)}
        name = w("MaxPool" if is_max else "AveragePool", x, **steps, **options)
    return Wire(name, Spec(result.shape, dtype))


def _pooled_with_own_padding(
    w: Builder, x: Wire, window: Window, pool_type: str, with_padding: bool, steps: Any
) -> str:
    def pooled(op_type: str, value: Any, before: Any, after: Any, fill: Any = 0) -> str:
        widths = w.lengths([0, 0, *before, 0, 0, *after])
        return w(op_type, w("Pad", value, widths, w.cast(fill, x.dtype)), **steps)

    after, size = [larger(reach, 0) for reach in window.pad_after], math.prod(window.kernel)
    if pool_type == "max":
        return pooled("MaxPool", x, window.pad, after, np.finfo(x.dtype).min)
    means = pooled("AveragePool", x, window.pad, after)
    if pool_type == "sum":
        return w("Mul", means, w.cast(size, x.dtype))
    counted = [pad * with_padding for pad in window.pad]
    image = [length + 2 * pad for length, pad in zip(window.image, counted, strict=True)]
    rest = [[a - b for a, b in zip(each, counted, strict=True)] for each in (window.pad, after)]
    shares = pooled("AveragePool", w.expand(w.cast(1, x.dtype), [1, 1, *image]), *rest)
    return w("Div", means, w("Max", shares, w.cast(1 / size, x.dtype)))


@writes(batch_norm)
def _batch_norm(w: Builder, result: Spec, *inputs: Wire, axis: int, **attrs: Any) -> Any:
    x, gamma, *others = (w.cast(each, result.dtype) for each in inputs)
    if attrs["fix_gamma"]:
        gamma = w("Expand", w.cast(1, result.dtype), w("Shape", gamma))
    if result.ndim == 1:
        name = w("BatchNormalization", w.reshape(x, [1, -1]), gamma, *others, epsilon=attrs["eps"])
        return w.reshape(name, [-1])
    order = list(range(result.ndim))
    order[1], order[axis] = order[axis], order[1]
    name = w("BatchNormalization", w.transpose(x, order), gamma, *others, epsilon=attrs["eps"])
    return w.transpose(name, order)


@writes(layer_norm)
def _layer_norm(w: Builder, result: Spec, *inputs: Wire, axis: int, eps: float) -> Any:
    (x, *vectors), order = (w.cast(each, result.dtype) for each in inputs), list(range(result.ndim))
    order[-1], order[axis] = order[axis], order[-1]
    return w.transpose(w("LayerNormalization", w.transpose(x, order), *vectors, epsilon=eps), order)


@writes(lrn)
def _lrn(w: Builder, result: Spec, data: Wire, *, nsize: int, knorm: float, **attrs: float) -> str:
    return w("LRN", w.cast(data, result.dtype), size=nsize, bias=knorm, **attrs)


def _softmax(op: Any, op_type: str) -> None:
    @writes(op)
    def rule(w: Builder, result: Spec, data: Wire, *, axis: int, temperature: Any) -> str:
        x = w.cast(data, result.dtype)
        return w(
            op_type, w("Div", x, w.cast(temperature, x.dtype)) if temperature else x, axis=axis
        )


_softmax(softmax.softmax, "Softmax")
_softmax(softmax.log_softmax, "LogSoftmax")


@writes(up_sampling)
def _up_sampling(w: Builder, result: Spec, *data: Wire, **attrs: Any) -> Any:
    if attrs["sample_type"] == "bilinear":
        steps = {
            "stride": attrs["scale"],
            "pad": attrs["scale"] // 2,
            "num_group": data[1].shape[0],
        }
        return Rewritten(partial(convolution.deconvolution, **steps), data)

    def enlarged(*images: Any) -> Any:
        for axis in (2, 3):
            images = tuple(repeat(x, result.shape[axis] // x.shape[axis], axis) for x in images)
        is_sum = attrs["multi_input_mode"] == "sum"
        return sum(images[1:], images[0]) if is_sum else np.concatenate(images, 1)

    return Rewritten(enlarged, data)


@writes(resize)
def _resize(
    w: Builder, result: Spec, data: Wire, *, sizes: Any, scales: Any, roi: Any, **attrs: Any
) -> Any:
    if attrs["coordinate_transformation_mode"] == "tf_half_pixel_for_nn":
        raise NoForm("the standard has dropped tf_half_pixel_for_nn")
    inputs = [np.float32(each) if each else None for each in (roi, scales)]
    options = {name: int(x) if type(x) is bool else x for name, x in attrs.items()}
    inputs.append(None if scales else w.lengths(sizes))
    if data.dtype.kind == "f" or attrs["mode"] == "nearest":
        return w("Resize", data, *inputs, **options)
    # Engines differ on how they round integers.
    floats = Spec(result.shape, np.promote_types(data.dtype, np.float32))
    name, limits = w("Resize", w.cast(data, floats.dtype), *inputs, **options), np.iinfo(data.dtype)
    return Rewritten(lambda x: np.rint(x).clip(limits.min, limits.max), [Wire(name, floats)])


@writes(boxes.roi_align)
def _roi_align(w: Builder, result: Spec, data: Wire, rois: Wire, images: Wire, **attrs: Any) -> str:
    return w(
        "RoiAlign", data, w.cast(rois, data.dtype), w.cast(images, np.int64), mode=attrs["mode"],
        output_height=attrs["size"][0], output_width=attrs["size"][1],
        sampling_ratio=attrs["samples"], spatial_scale=attrs["scale"],
        coordinate_transformation_mode="half_pixel" if attrs["aligned"] else "output_half_pixel",
    )  # fmt: skip


@writes(recurrent)
def _recurrent(w: Builder, results: list[Spec], *inputs: Any, cell: str, **attrs: Any) -> list[str]:
    functions = attrs.pop("activations")
    if any(alpha or beta for _, alpha, beta in functions):
        raise NoForm("engines differ on the parameters of a recurrent layer's functions")
    flags = {name: 1 for name in ("linear_before_reset", "input_forget") if attrs.pop(name)}
    given = [*inputs[:4], w.cast(inputs[4], np.int32), *inputs[5:]]
    attrs |= {"hidden_size": inputs[2].shape[2], "activations": [each[0] for each in functions]}
    return w.nodes_for(cell, len(results), given, **flags, **attrs)
