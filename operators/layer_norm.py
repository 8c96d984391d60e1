"""LayerNorm."""

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators import checks
from opswitch.operators.checks import NotNegative
from opswitch.operators.summation import total
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample
from opswitch.storage.layout import Array
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor

__all__ = ["layer_norm"]


def _row_means(rows: Array) -> Array:
    means: Array = total(rows, (rows.ndim - 1,), keepdims=True) / max(rows.shape[-1], 1)
    return means


def _as_rows(array: Array, axis: int) -> Array:
    return checks.as_float(array).swapaxes(axis, -1)


def _standardized(rows: Array, eps: float) -> tuple[Array, Array]:
    """The rows with mean 0 and variance 1, and the deviation that each was divided by."""
    centred = rows - _row_means(rows)
    deviation = np.sqrt(_row_means(np.square(centred)) + eps)
    return centred / deviation, deviation


@operator(name="LayerNorm")
@checks.quiet
def layer_norm(
    data: Tensor, gamma: Tensor, beta: Tensor, *, axis: int = -1, eps: NotNegative = 1e-5
) -> Tensor:
    """Give the values along `axis` mean 0 and variance 1, then scale by `gamma` and add `beta`."""
    rows, _ = _standardized(_as_rows(data, axis), eps)
    rows *= gamma
    rows += beta
    return rows.swapaxes(axis, -1).astype(checks.floating(data.dtype), copy=False)


def _check_vectors(data: Spec, axis: int, **vectors: Spec) -> None:
    checks.one_dtype(data=data, **vectors)
    length = data.shape[checks.axis("axis", axis, data.ndim)]
    for name, spec in vectors.items():
        checks.shape(name, spec, (length,), f"one value per position along axis {axis} of 'data'")


@layer_norm.infer_shape
def _layer_norm_shape(data: Spec, gamma: Spec, beta: Spec, *, axis: int, eps: float) -> Spec:
    _check_vectors(data, axis, gamma=gamma, beta=beta)
    return Spec(data.shape, checks.floating(data.dtype))


layer_norm.infer_storage(onednn_rule())
layer_norm.add_samples(Sample((3, 7), (7,), (7,)), Sample((2, 5, 3), (5,), (5,), axis=1, eps=0.1))


@operator(name="_backward_LayerNorm", num_outputs=3)
@checks.quiet
def backward_layer_norm(
    out_grad: Tensor, data: Tensor, gamma: Tensor, *, axis: int = -1, eps: NotNegative = 1e-5
) -> tuple[Tensor, ...]:
    """The gradients of LayerNorm for `data`, `gamma` and `beta`."""
    rows, deviation = _standardized(_as_rows(data, axis), eps)
    dy, others = _as_rows(out_grad, axis), tuple(range(data.ndim - 1))
    scaled = dy * gamma
    dx = (scaled - _row_means(scaled) - rows * _row_means(scaled * rows)) / deviation
    gradients = dx.swapaxes(axis, -1), total(dy * rows, others), total(dy, others)
    return tuple(each.astype(checks.floating(data.dtype), copy=False) for each in gradients)


@backward_layer_norm.infer_shape
def _backward_shape(
    out_grad: Spec, data: Spec, gamma: Spec, *, axis: int, eps: float
) -> tuple[Spec, ...]:
    _check_vectors(data, axis, gamma=gamma)
    checks.numbers(out_grad=out_grad)
    checks.shape("out_grad", out_grad, data.shape, "like 'data'")
    return tuple(Spec(each.shape, checks.floating(data.dtype)) for each in (data, gamma, gamma))


backward_layer_norm.add_samples(Sample((3, 7), (3, 7), (7,)))
layer_norm.gradient(
    lambda dy, y, x, gamma, beta, **attrs: backward_layer_norm(dy, x, gamma, **attrs)
)
