"""FullyConnected."""

import math
from typing import Any

import numpy as np

from opswitch.operators.define import backward, checks
from opswitch.operators.define.backward import Parts, as_gradient
from opswitch.operators.define.registration import built_in
from opswitch.operators.define.summation import matrix_product
from opswitch.registry.facts import Bound
from opswitch.registry.modes import FALLBACK, FCOMPUTE_EX, DispatchMode, StorageQuery
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.storage import CSR, DENSE, ROW_SPARSE, Array, Shape, Spec, Tensor
from opswitch.storage.constants import derived


def filter_products(result: Spec, data: Spec, weight: Spec, *_: Any, **__: Any) -> int:
    """Each element of a layer's result takes one filter, which is a slice along the first axis."""
    return result.size * math.prod(weight.shape[1:])


@built_in(name="FullyConnected", products=filter_products, int8_layer="_int8_FullyConnected")
@checks.quiet
def fully_connected(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    num_hidden: int | None = None,
    no_bias: bool | None = None,
    flatten: bool = True,
) -> Tensor:
    """`data @ weight.T + bias`, with `weight` of shape (hidden, features).

    With `flatten` the features are all axes but the first; without it, the last axis alone.
    """
    leading, features = split_features(data.shape, flatten)
    rows = checks.widened(data).reshape(math.prod(leading), features)
    result = matrix_product(rows, checks.widened(weight).T)
    if bias is not None:
        result += bias.reshape(len(weight))
    return result.reshape(*leading, len(weight)).astype(data.dtype, copy=False)


def split_features(data: Shape, flatten: bool) -> tuple[Shape, int]:
    """The axes that the result keeps, and the number of features."""
    return (data[:1], math.prod(data[1:])) if flatten else (data[:-1], data[-1])


@fully_connected.infer_shape
def fully_connected_shape(
    data: Spec,
    weight: Spec,
    bias: Spec | None,
    *,
    num_hidden: int | None,
    no_bias: bool | None,
    flatten: bool,
) -> Spec:
    dtype = checks.one_dtype(data=data, weight=weight, bias=bias)
    checks.rank("data", data, 1)
    checks.rank("weight", weight, 2, 2, "hidden units, features")
    hidden = weight.shape[0]
    leading, features = split_features(data.shape, flatten)
    checks.shape("weight", weight, (hidden, features), f"for 'data' of shape {data.shape}")
    # MXNet stores a row-sparse bias as a column.
    if bias is not None and bias.shape != (hidden, 1):
        checks.shape("bias", bias, (hidden,), "one value per hidden unit")
    checks.implied("num_hidden", num_hidden, hidden)
    checks.implied("no_bias", no_bias, bias is None)
    return Spec((*leading, hidden), dtype)


def _gain(weight: Array) -> float:
    """The most by which a filter can magnify its input: the largest sum of absolute weights."""
    return float(np.abs(weight).sum(tuple(range(1, weight.ndim))).max(initial=0))


@fully_connected.infer_bound
def linear_bound(data: Bound, weight: Bound, *terms: Bound, **_: Any) -> float:
    """A bound on every partial sum of a layer that applies filters and adds `terms`."""
    if type(weight.constant) is not np.ndarray or not math.isfinite(data + weight):
        return math.inf
    return derived(weight.constant, "gain", _gain) * data + sum(terms)


def _sparse_rule(query: StorageQuery) -> DispatchMode:
    return FCOMPUTE_EX if query.stypes[0] is DENSE and CSR not in query.stypes else FALLBACK


fully_connected.infer_storage(onednn_rule(sparse=_sparse_rule))
fully_connected.add_samples(
    Sample((3, 2, 4), (5, 8), (5,)),
    Sample((2, 3, 4), (6, 4), flatten=False),
    Sample((3, 4), Uniform((6, 4), stype=ROW_SPARSE), Uniform((6,), stype=ROW_SPARSE)),
)


@backward.operator_for(fully_connected, backward.layer_output_count)
def backward_fully_connected(
    out_grad: Array, data: Array, weight: Array, bias: Array | None = None, **attrs: Any
) -> Parts:
    """The gradients of a fully connected layer's data, weight and, if it has one, bias."""
    leading, features = split_features(data.shape, attrs["flatten"])
    dy = checks.as_float(out_grad).reshape(math.prod(leading), len(weight))
    x = checks.as_float(data).reshape(len(dy), features)
    bias_shape = len(weight) if bias is None else bias.shape
    return [
        lambda: as_gradient(matrix_product(dy, checks.as_float(weight)), data).reshape(data.shape),
        lambda: as_gradient(matrix_product(dy.T, x), data),
        lambda: as_gradient(backward.channel_sums(dy, 1), data).reshape(bias_shape),
    ][: backward.layer_output_count(attrs, 3 + (bias is not None))]


fully_connected.gradient(backward.layer_gradient(backward_fully_connected))
backward_fully_connected.infer_shape(backward.layer_shape_rule(fully_connected_shape, bias_axis=-1))
backward_fully_connected.infer_storage(onednn_rule())
backward_fully_connected.add_samples(
    Sample((3, 5), (3, 2, 4), (5, 8), (5,)), Sample((2, 3, 6), (2, 3, 4), (6, 4), flatten=False)
)
