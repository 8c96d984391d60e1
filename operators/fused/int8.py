"""Operators on 8-bit integers, which quantization makes.

A `scale` or `factor` is float32, with one value per channel. An 8-bit result is rounded to the
nearest integer, ties to even, and saturates at the ends of its dtype.
"""

import math
from typing import Any, Literal

import numpy as np

from opswitch.dispatch.operator import definition_of, operator
from opswitch.operators.define import checks
from opswitch.operators.define.registration import built_in
from opswitch.operators.define.signatures import attributes_of
from opswitch.operators.define.windows import Margins, Steps
from opswitch.operators.fused import epilogues
from opswitch.operators.fused.epilogues import Store
from opswitch.operators.fused.linear import (
    check_activation,
    fused_convolution,
    fused_fully_connected,
)
from opswitch.operators.nn.convolution import convolution, convolution_shape
from opswitch.operators.nn.fully_connected import (
    filter_products,
    fully_connected,
    fully_connected_shape,
)
from opswitch.operators.nn.pooling import Convention, covers_the_image, pooling, pooling_shape
from opswitch.registry import backends
from opswitch.registry.facts import Int8
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidType, InvalidValue, Unsupported
from opswitch.storage import Array, Shape, Spec, Tensor

Bytes = Literal["uint8", "int8"]
Axis = Literal[1, -1]
Result = Literal["uint8", "int8", "float32"]

LARGEST_WEIGHT = 127
#: Without VNNI two products are added in 16 bits, which weights up to this size cannot overflow.
NARROW_WEIGHT = 63
#: The most products that a 32-bit sum is sure to hold.
MAX_PRODUCTS = 2**31 // (255 * 128)

BYTES = ("uint8", "int8")
# Wider covariance matrices cost more time and room than they repay in accuracy.
_MOST_COVARYING = 512


def largest_weight() -> int:
    """The largest weight that this machine's int8 kernels multiply exactly."""
    libraries = (backends.probe(each.backend) for each in definition_of(int8_convolution).kernels)
    is_narrow = any(getattr(each, "adds_in_16_bits", False) for each in libraries)
    return NARROW_WEIGHT if is_narrow else LARGEST_WEIGHT


def adds_in_pairs(dtype: str, weight_shape: Shape, groups: int) -> bool:
    """Whether the two products are sure to be those of the input channels 2k and 2k + 1.

    Then each pair's weights can share the range of one, in place of having half of it each. For
    signed inputs oneDNN halves the weights itself.
    """
    return dtype == "uint8" and groups == 1 and weight_shape[1] % 4 == 0


def pair_reach(weight: Array, axis: int) -> Array:
    """For each pair of channels along `axis`, the largest sum that inputs from 0 to 1 can give."""
    first, second = (weight.take(range(at, weight.shape[axis], 2), axis) for at in (0, 1))
    reach: Array = np.abs([first, second, first + second]).max(0)
    return reach


@operator(name="_int8_quantize")
@checks.quiet
def int8_quantize(data: Tensor, factor: Tensor, *, dtype: Bytes, axis: Axis = 1) -> Tensor:
    """`data * factor` in 8 bits. One factor alone serves every channel along `axis`."""
    return Store(dtype)(data, _along_channels(factor, data.ndim) if axis == 1 else factor)


@built_in(name="_int8_Convolution", products=filter_products)
@checks.quiet
@attributes_of(fused_convolution)
def int8_convolution(
    data: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    factor: Tensor | None = None,
    slopes: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    dtype: Result = "float32",
    **attrs: Any,
) -> Tensor:
    """`act(Convolution(data, weight) * scale + bias + addend) * factor`, stored as `dtype`.

    The products are summed exactly, and the rest is float32. `act` is as in `_fused_Convolution`.
    """
    geometry = {name: attrs[name] for name in attrs.keys() - {"act", "alpha", "beta"}}
    sums = definition_of(convolution).body(*exact(data, weight), **geometry)
    inputs = {"scale": scale, "bias": bias, "addend": addend, "slopes": slopes, "factor": factor}
    return epilogues.applied(sums.astype(np.float32), 1, inputs, {**attrs, "dtype": dtype})


@built_in(name="_int8_FullyConnected", products=filter_products)
@checks.quiet
@attributes_of(fused_fully_connected)
def int8_fully_connected(
    data: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    factor: Tensor | None = None,
    slopes: Tensor | None = None,
    *,
    dtype: Result = "float32",
    **attrs: Any,
) -> Tensor:
    """`act(FullyConnected(data, weight) * scale + bias) * factor`, as in `_int8_Convolution`."""
    sums = definition_of(fully_connected).body(*exact(data, weight), flatten=attrs["flatten"])
    inputs = {"scale": scale, "bias": bias, "slopes": slopes, "factor": factor}
    return epilogues.applied(sums.astype(np.float32), -1, inputs, {**attrs, "dtype": dtype})


@operator(name="_int8_Pooling")
@checks.quiet
def int8_pooling(
    data: Tensor,
    factor: Tensor | None = None,
    *,
    kernel: Margins = (),
    pool_type: Literal["max", "avg"] = "max",
    global_pool: bool = False,
    pooling_convention: Convention = "valid",
    stride: Steps = (),
    pad: Margins = (),
    count_include_pad: bool | None = True,
) -> Tensor:
    """`Pooling(data) * factor`, in the dtype of `data`."""
    result = definition_of(pooling).body(
        data, kernel=kernel, pool_type=pool_type, global_pool=global_pool, stride=stride, pad=pad,
        pooling_convention=pooling_convention, count_include_pad=count_include_pad,
    )  # fmt: skip
    factor = None if factor is None else _along_channels(factor, data.ndim)
    return Store(data.dtype.name)(result.astype(np.float32), factor)


@operator(name="_int8_statistics")
@checks.quiet
def int8_statistics(data: Tensor, *, axis: Axis = 1) -> Tensor:
    """Each channel's minimum, maximum, mean and mean magnitude, as rows of a float64 array.

    The channels' covariance matrix follows, unless there are more than `_MOST_COVARYING`.
    """
    columns = data.reshape(-1, 1) if data.ndim < 2 else np.moveaxis(data, axis, -1)
    rows = columns.reshape(-1, columns.shape[-1])
    mean = rows.mean(0, np.float64)
    report = [rows.min(0), rows.max(0), mean, np.abs(rows).mean(0, np.float64)]
    if len(mean) <= _MOST_COVARYING:
        centred = rows - mean
        report.append(centred.T @ centred / len(rows))
    return np.vstack(report)


def _along_channels(values: Array, ndim: int) -> Array:
    return values.reshape(len(values), *[1] * (ndim - 2))


def exact(data: Array, weight: Array) -> tuple[Array, Array]:
    """As floats, which BLAS multiplies, wide enough to hold every sum of products."""
    dtype = np.float32 if math.prod(weight.shape[1:]) * 255 * 128 < 2**24 else np.float64
    return data.astype(dtype), weight.astype(dtype)


def check_dtype(allowed: tuple[str, ...], **inputs: Spec | None) -> None:
    for name, spec in inputs.items():
        if spec is not None and spec.dtype.name not in allowed:
            raise InvalidType(f"{name!r} must have dtype {' or '.join(allowed)}, got {spec.dtype}")


def _check_per_channel(channels: int, **inputs: Spec | None) -> None:
    check_dtype(("float32",), **inputs)
    for name, spec in inputs.items():
        checks.shape(name, spec, (channels,), "one value per channel")


def as_floats(data: Spec, weight: Spec) -> tuple[Spec, Spec, None]:
    check_dtype(BYTES, data=data)
    check_dtype(("int8",), weight=weight)
    return Spec(data.shape, np.float32), Spec(weight.shape, np.float32), None


@int8_quantize.infer_shape
def _quantize_shape(data: Spec, factor: Spec, *, dtype: str, axis: int) -> Spec:
    check_dtype(("float32",), data=data)
    checks.rank("data", data, 1)
    shared = factor.shape == (1,) or data.ndim == 1
    _check_per_channel(1 if shared else data.shape[axis], factor=factor)
    return Spec(data.shape, dtype)


@int8_convolution.infer_shape
def _convolution_shape(*specs: Any, **attrs: Any) -> Spec:
    data, weight, scale, bias, factor, slopes, addend = specs
    result = convolution_shape(
        *as_floats(data, weight), kernel=None, num_filter=None, no_bias=None, **attrs
    )
    _check_per_channel(weight.shape[0], scale=scale, bias=bias, factor=factor)
    check_dtype((*BYTES, "float32"), addend=addend)
    checks.shape("addend", addend, result.shape, "like the convolution's result")
    check_activation(result, slopes, **attrs)
    return Spec(result.shape, attrs["dtype"])


@int8_fully_connected.infer_shape
def _fully_connected_shape(*specs: Any, **attrs: Any) -> Spec:
    data, weight, scale, bias, factor, slopes = specs
    result = fully_connected_shape(
        *as_floats(data, weight), num_hidden=None, no_bias=None, flatten=attrs["flatten"]
    )
    _check_per_channel(weight.shape[0], scale=scale, bias=bias, factor=factor)
    check_activation(result, slopes, **attrs)
    return Spec(result.shape, attrs["dtype"])


@int8_pooling.infer_shape
def _pooling_shape(data: Spec, factor: Spec | None, **attrs: Any) -> Spec:
    check_dtype(BYTES, data=data)
    result = pooling_shape(data, p_value=None, **attrs)
    _check_per_channel(data.shape[1], factor=factor)
    return Spec(result.shape, data.dtype)


@int8_statistics.infer_shape
def _statistics_shape(data: Spec, *, axis: int) -> Spec:
    checks.numbers(data=data)
    if not data.size:
        raise InvalidValue(f"'data' must have at least one element, got shape {data.shape}")
    channels = data.shape[axis] if data.ndim > 1 else 1
    return Spec((4 + (channels if channels <= _MOST_COVARYING else 0), channels), np.float64)


@pooling.int8_form
def _pooling_in_int8(steps: Array | None, data: Int8, *, p_value: int | None, **attrs: Any) -> Int8:
    if attrs["pool_type"] not in ("max", "avg"):
        raise Unsupported("only max and average pooling have an int8 form")
    if not covers_the_image(data.values.shape, **attrs):
        raise Unsupported("a window lies wholly in the padding")
    if steps is None:
        raise Unsupported("no calibrated int8 layer reads its result")
    if attrs["pool_type"] == "max":
        return Int8(int8_pooling(data.values, **attrs), data.steps)
    # Averages are smaller than what they average, so they get finer steps of their own.
    return Int8(int8_pooling(data.values, np.float32(data.steps / steps), **attrs), steps)


for _op in (int8_quantize, int8_convolution, int8_fully_connected, int8_pooling):
    _op.infer_storage(onednn_rule())


def ramp(dtype: str, *shape: int, span: int = 256) -> Array:
    """Scattered whole numbers. With factors that are powers of two, no step of a sample rounds."""
    values = np.arange(math.prod(shape)).reshape(shape) * 37 % span
    return (values if dtype == "uint8" else values - span // 2).astype(dtype)


_FACTORS = np.array([0.5, 1, 2, 0.25], np.float32)
_IMAGES = ramp("uint8", 2, 4, 5, 5)
_LAYER = ramp("int8", 4, 4, 3, 3, span=127), _FACTORS / 256, _FACTORS * 8
int8_quantize.add_samples(
    Sample(ramp("float32", 2, 4, 3, 3), _FACTORS, dtype="int8"),
    Sample(ramp("float32", 3, 5), _FACTORS[:1], dtype="uint8"),
    Sample(ramp("float32", 2, 3, 4), _FACTORS, dtype="int8", axis=-1),
)
int8_convolution.add_samples(
    Sample(_IMAGES, *_LAYER, _FACTORS, None, _IMAGES, pad=1, act="relu", dtype="uint8"),
    Sample(ramp("int8", 1, 4, 6, 5), *_LAYER, stride=2),
)
int8_fully_connected.add_samples(
    Sample(ramp("uint8", 3, 2, 4), ramp("int8", 4, 8, span=127), *_LAYER[1:], dtype="int8")
)
int8_pooling.add_samples(
    Sample(_IMAGES, kernel=3, stride=2, pad=1), Sample(_IMAGES, _FACTORS, kernel=2, pool_type="avg")
)
int8_statistics.add_samples(Sample((2, 3, 4)), Sample((5,)))
