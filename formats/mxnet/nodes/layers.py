"""MXNet's layers as operator calls. Each signature has MXNet's attributes and MXNet's defaults."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np

from opswitch.formats.mxnet.nodes.arrays import DTypeName, as_dtype, identity
from opswitch.formats.mxnet.nodes.table import reads
from opswitch.operators.arrays import indexing, scalar, unary
from opswitch.operators.arrays.reshaping import flatten, reshape
from opswitch.operators.arrays.slicing import pad as zero_pad
from opswitch.operators.define import checks
from opswitch.operators.define.checks import NotNegative, Positive
from opswitch.operators.define.signatures import attributes_of
from opswitch.operators.define.windows import Margin
from opswitch.operators.nn import activation
from opswitch.operators.nn import convolution as convolutions
from opswitch.operators.nn import pooling as poolings
from opswitch.operators.nn import softmax as softmaxes
from opswitch.operators.nn import softmax_output as heads
from opswitch.operators.nn.batch_norm import batch_norm as _batch_norm
from opswitch.operators.nn.fully_connected import fully_connected as _fully_connected
from opswitch.operators.nn.normalization import layer_norm as _layer_norm
from opswitch.operators.nn.normalization import moments
from opswitch.operators.numpy.operands import grid_of
from opswitch.operators.primitives.transposing import transpose
from opswitch.operators.vision import upsampling
from opswitch.registry.hints import Must
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Tensor

Layout = Literal["NCW", "NCHW", "NCDHW", "NWC", "NHWC", "NDHWC"] | None
Steps = Sequence[Positive]
Margins = Sequence[Margin]
NoLengths = Annotated[bool | None, Must("not True", lambda given: not given)]


def is_channels_last(layout: str | None) -> bool:
    return layout is not None and layout.endswith("C")


def _from_layout(array: Tensor, layout: Layout) -> Tensor:
    if not is_channels_last(layout):
        return array
    return transpose(array, axes=(0, -1, *range(1, array.ndim - 1)))


def _to_layout(array: Tensor, layout: Layout) -> Tensor:
    if not is_channels_last(layout):
        return array
    return transpose(array, axes=(0, *range(2, array.ndim), 1))


def _weighted(
    op: Any, data: Tensor, weight: Tensor, bias: Tensor, layout: Layout = None, **attrs: Any
) -> Tensor:
    """A layer in the dtype of its weight, whatever Cast the graph has put before it."""
    data, weight = _from_layout(as_dtype(data, weight.dtype), layout), _from_layout(weight, layout)
    bias = None if bias is None else as_dtype(bias, weight.dtype)
    return _to_layout(op(data, weight, bias, **attrs), layout)


def _filters(
    *,
    kernel: Steps,
    num_filter: Positive,
    stride: Steps = (),
    dilate: Steps = (),
    pad: Margins = (),
    num_group: Positive = 1,
    no_bias: bool = False,
    layout: Layout = None,
) -> None:
    """The attributes that Convolution and Deconvolution share."""


@reads("Convolution", "Convolution_v1")
@attributes_of(_filters)
def convolution(data: Tensor, weight: Tensor, bias: Tensor | None = None, **attrs: Any) -> Tensor:
    return _weighted(convolutions.convolution, data, weight, bias, **attrs)


@reads("Deconvolution")
@attributes_of(_filters)
def deconvolution(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    adj: Margins = (),
    target_shape: Margins = (),
    no_bias: bool = True,
    **attrs: Any,
) -> Tensor:
    attrs |= {"adj": adj, "target_shape": target_shape if any(target_shape) else ()}
    return _weighted(convolutions.deconvolution, data, weight, bias, no_bias=no_bias, **attrs)


@reads("FullyConnected")
def fully_connected(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    num_hidden: Positive,
    no_bias: bool = False,
    flatten: bool = True,
) -> Tensor:
    attrs = {"num_hidden": num_hidden, "no_bias": no_bias, "flatten": flatten}
    return _weighted(_fully_connected, data, weight, bias, None, **attrs)


@reads("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm", "_contrib_SyncBatchNorm")
def batch_norm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    moving_mean: Tensor,
    moving_var: Tensor,
    *,
    eps: NotNegative = 1e-3,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    axis: int = 1,
) -> Tensor:
    statistics = moving_mean, moving_var
    result = _batch_norm(data, gamma, beta, *statistics, eps=eps, fix_gamma=fix_gamma, axis=axis)
    if not output_mean_var:
        return result
    # What MXNet calls the variance here is the inverse of the deviation.
    return result, moving_mean, unary.rsqrt(scalar.plus_scalar(moving_var, scalar=eps))


@reads("LayerNorm")
def layer_norm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    axis: int = -1,
    eps: NotNegative = 1e-5,
    output_mean_var: bool = False,
) -> Tensor:
    data = as_dtype(data, gamma.dtype)
    result = _layer_norm(data, gamma, as_dtype(beta, gamma.dtype), axis=axis, eps=eps)
    return (result, *moments(data, (axis,), eps)[1:]) if output_mean_var else result


@reads("LeakyReLU")
@attributes_of(activation.leaky_relu)
def leaky_relu(data: Tensor, gamma: Tensor | None = None, **attrs: Any) -> Tensor:
    data = data if gamma is None else as_dtype(data, gamma.dtype)
    return activation.leaky_relu(data, gamma, **attrs)


@reads("Embedding")
def embedding(
    data: Tensor,
    weight: Tensor,
    *,
    input_dim: Positive,
    output_dim: Positive,
    dtype: DTypeName = "float32",
) -> Tensor:
    return indexing.take(weight, data)


@reads("Pooling")
def pooling(
    data: Tensor,
    *,
    kernel: Margins = (),
    pool_type: poolings.PoolType = "max",
    global_pool: bool = False,
    pooling_convention: poolings.Convention = "valid",
    stride: Margins = (),
    pad: Margins = (),
    p_value: int | None = None,
    count_include_pad: bool | None = None,
    layout: Layout = None,
) -> Tensor:
    window: dict[str, Any] = {"kernel": kernel, "stride": stride, "pad": pad}
    result = poolings.pooling(
        _from_layout(data, layout), pool_type=pool_type, global_pool=global_pool,
        pooling_convention=pooling_convention, p_value=p_value if pool_type == "lp" else None,
        count_include_pad=count_include_pad is not False, **({} if global_pool else window),
    )  # fmt: skip
    return _to_layout(result, layout)


@reads("Pooling_v1")
def pooling_v1(
    data: Tensor,
    *,
    kernel: Margins = (),
    pool_type: Literal["max", "avg", "sum"] = "max",
    global_pool: bool = False,
    pooling_convention: Literal["valid", "full"] = "valid",
    stride: Margins = (),
    pad: Margins = (),
) -> Tensor:
    """Its padding is zeros even for a maximum, and every average is over the whole kernel."""
    if global_pool:
        return poolings.pooling(data, pool_type=pool_type, global_pool=True)
    if pool_type == "max" and any(pad):
        data = zero_pad(data, mode="constant", pad_width=np.repeat((0, 0, *pad), 2).tolist())
        pad = ()
    overhangs = pool_type == "avg" and pooling_convention == "full"
    result = poolings.pooling(
        data, kernel=kernel, pool_type="sum" if overhangs else pool_type,
        pooling_convention=pooling_convention, stride=stride, pad=pad,
    )  # fmt: skip
    return scalar.div_scalar(result, scalar=math.prod(kernel)) if overhangs else result


@reads("UpSampling")
@attributes_of(upsampling.up_sampling)
def up_sampling(*data: Tensor, **attrs: Any) -> Tensor:
    if attrs["sample_type"] == "bilinear" and len(data) == 2 and data[1].ndim == 4:
        (images, weight), scale = data, attrs["scale"]
        window = {"kernel": upsampling.bilinear_kernel(scale), "stride": scale, "pad": scale // 2}
        op = convolutions.deconvolution
        return _weighted(op, images, weight, None, num_group=weight.shape[0], **window)
    return upsampling.up_sampling(*data, **attrs | {"num_filter": 0, "num_args": None})


@reads("Dropout")
def dropout(
    data: Tensor, *, p: float = 0.5, mode: Literal["training"] = "training", axes: Any = ()
) -> Tensor:
    return data


def _normalized(
    op: Any,
    data: Tensor,
    *,
    axis: int = -1,
    temperature: float | None = None,
    dtype: DTypeName | None = None,
) -> Tensor:
    """`dtype` is the result's: a narrower one must not round the input."""
    is_wider = dtype == "float64" or (dtype == "float32" and data.dtype == np.float16)
    result = op(as_dtype(data, dtype) if is_wider else data, axis=axis, temperature=temperature)
    return as_dtype(result, dtype)


@reads("log_softmax")
@attributes_of(_normalized)
def log_softmax(data: Tensor, *, use_length: NoLengths = False, **attrs: Any) -> Tensor:
    return _normalized(softmaxes.log_softmax, data, **attrs)


@reads("softmax")
@attributes_of(_normalized)
def softmax(
    data: Tensor, length: Tensor | None = None, *, use_length: bool | None = False, **attrs: Any
) -> Tensor:
    """Each row is 0 from its `length` on."""
    if (length is not None) != bool(use_length):
        raise InvalidValue("it must have the input 'length' just if 'use_length' is set")
    if length is None:
        return _normalized(softmaxes.softmax, data, **attrs)
    axis = checks.axis("axis", attrs["axis"], data.ndim)
    checks.shape("length", length, checks.with_axis(data.shape, axis) or (1,), "one for each row")
    ends = as_dtype(length, "int32").reshape(checks.with_axis(data.shape, axis, 1))
    is_kept = as_dtype(grid_of(data.shape)[axis], "int32") < ends
    weights = _normalized(softmaxes.softmax, np.where(is_kept, data, -np.inf), **attrs)
    return np.where(is_kept, weights, 0)


@reads("SoftmaxActivation")
def softmax_activation(data: Tensor, *, mode: heads.SoftmaxMode = "instance") -> Tensor:
    return softmaxes.softmax(data, axis=heads.softmax_axis(mode))


@reads("SoftmaxOutput", "Softmax", is_loss_head=True)
def softmax_output(
    data: Tensor, *, multi_output: bool = False, preserve_shape: bool = False
) -> Tensor:
    axes = heads.class_axes(data.ndim, multi_output, preserve_shape)
    if len(axes) == 1:
        return softmaxes.softmax(data, axis=axes[0])
    return reshape(softmaxes.softmax(flatten(data)), shape=data.shape)


@reads("LogisticRegressionOutput", is_loss_head=True)
def logistic_output(data: Tensor) -> Tensor:
    return activation.activation(data, act_type="sigmoid")


for _name in ("LinearRegressionOutput", "MAERegressionOutput", "SVMOutput"):
    reads(_name, is_loss_head=True)(identity)
