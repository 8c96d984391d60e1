"""Further sums, and the layers that normalise by them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opswitch.formats.mxnet.nodes import arrays, layers
from opswitch.formats.mxnet.nodes.arrays import Axes, DTypeName, as_dtype
from opswitch.formats.mxnet.nodes.table import replaceable
from opswitch.operators.arrays import reductions, unary
from opswitch.operators.define import checks
from opswitch.operators.define.checks import NotNegative, Positive
from opswitch.operators.define.signatures import attributes_of
from opswitch.operators.nn.normalization import moments
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Tensor


@replaceable("_np_cumsum", "cumsum")
def _cumsum(a: Tensor, *, axis: int | None = None, dtype: DTypeName | None = None) -> Tensor:
    a = as_dtype(a, dtype)
    return as_dtype(np.cumsum(a, axis), a.dtype)


@attributes_of(arrays.reduce)
def _without_nan(op: Any, neutral: int, data: Tensor, **attrs: Any) -> Tensor:
    return arrays.reduce(op, np.where(data == data, data, neutral), **attrs)


replaceable("nanprod")(partial(_without_nan, reductions.prod, 1))
replaceable("nansum")(partial(_without_nan, reductions.sum, 0))


@replaceable("_square_sum")
@attributes_of(arrays.reduce)
def _square_sum(data: Tensor, **attrs: Any) -> Tensor:
    return arrays.reduce(reductions.sum, unary.square(data), **attrs)


@replaceable("moments", outputs=lambda _: 2)
def _moments(data: Tensor, *, axes: Axes = None, keepdims: bool = False) -> Tensor:
    mean = partial(arrays.reduce, reductions.mean, axis=axes)
    squares = np.square(data - mean(data, keepdims=True))
    return mean(data, keepdims=keepdims), mean(squares, keepdims=keepdims)


@replaceable("softmin")
@attributes_of(layers.log_softmax)
def _softmin(data: Tensor, **attrs: Any) -> Tensor:
    return layers.softmax(unary.negative(data), **attrs)


@replaceable("GroupNorm")
def _group_norm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    num_groups: Positive = 1,
    eps: NotNegative = 1e-5,
    output_mean_var: bool = False,
) -> Tensor:
    """In MXNet 1, `gamma` and `beta` have a value for each group."""
    checks.rank("data", data, 3, meaning="batch, channels, and spatial")
    if data.shape[1] % num_groups:
        raise InvalidValue(f"{num_groups} groups must share the channels, got {data.shape[1]}")
    for name, vector in (("gamma", gamma), ("beta", beta)):
        checks.shape(name, vector, (num_groups,), "one value per group")
    centred, mean, deviation = moments(data.reshape(data.shape[0], num_groups, -1), (2,), eps)
    result = (centred * (gamma[:, None] / deviation) + beta[:, None]).reshape(data.shape)
    return (result, mean[..., 0], deviation[..., 0]) if output_mean_var else result


@replaceable("_image_to_tensor")
def _to_tensor(data: Tensor) -> Tensor:
    checks.rank("data", data, 3, 4, "height, width, channels")
    return np.moveaxis(as_dtype(data, "float32"), -1, -3) / 255


@replaceable("_image_normalize")
def _normalize(
    data: Tensor, *, mean: Sequence[float] = (0.0,), std: Sequence[float] = (1.0,)
) -> Tensor:
    checks.rank("data", data, 3, 4, "channels, height, width")
    shift, scale = (np.array(each, data.dtype)[:, None, None] for each in (mean, std))
    return (data - shift) / scale
