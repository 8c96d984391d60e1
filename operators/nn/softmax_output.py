"""MXNet's older softmax layers: SoftmaxActivation and SoftmaxOutput."""

import math
from typing import Any, Literal

import numpy as np

from opswitch.dispatch.operator import definition_of, operator
from opswitch.operators.arrays.binary import broadcast_sub, elemwise_mul
from opswitch.operators.arrays.reductions import sum as sum_over
from opswitch.operators.define import checks
from opswitch.operators.define.axes import Axes, reduced_count
from opswitch.operators.define.checks import Finite, Fraction
from opswitch.operators.nn.softmax import softmax
from opswitch.operators.primitives.elementwise import densified
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Spec, Tensor

SoftmaxMode = Literal["instance", "channel"]
Normalization = Literal["null", "batch", "valid"]
# Unlike the operator, its body takes several axes.
_softmax = definition_of(softmax).body


def _softmax_gradient(dy: Tensor, y: Tensor, axes: Axes) -> Tensor:
    expected = sum_over(elemwise_mul(dy, y), axis=axes, keepdims=True)
    return elemwise_mul(y, broadcast_sub(dy, expected))


@operator(name="SoftmaxActivation")
@checks.quiet
def softmax_activation(data: Tensor, *, mode: SoftmaxMode = "instance") -> Tensor:
    """softmax along the last axis ("instance") or along axis 1 ("channel")."""
    return _softmax(data, axis=softmax_axis(mode))


def softmax_axis(mode: str) -> int:
    return 1 if mode == "channel" else -1


softmax_activation.infer_shape(
    lambda data, *, mode: checks.floating_result(data, 1 + (mode == "channel"))
)
softmax_activation.gradient(
    lambda dy, y, data, *, mode: (_softmax_gradient(dy, y, (softmax_axis(mode),)),)
)
softmax_activation.add_samples(Sample((3, 5)), Sample((2, 3, 4), mode="channel"))


@operator(name="SoftmaxOutput")
@checks.quiet
def softmax_output(
    data: Tensor,
    label: Tensor | None = None,
    *,
    grad_scale: Finite = 1.0,
    ignore_label: Finite = -1.0,
    multi_output: bool = False,
    use_ignore: bool = False,
    preserve_shape: bool = False,
    normalization: Normalization = "null",
    out_grad: bool = False,
    smooth_alpha: Fraction = 0.0,
) -> Tensor:
    """softmax over all axes but the first, axis 1 (`multi_output`) or the last (`preserve_shape`).

    `label` and the other attributes bear only on the gradient. With a label it is that of the
    cross-entropy loss, as in MXNet, and takes no notice of the incoming one unless `out_grad`.
    """
    return _softmax(data, axis=class_axes(data.ndim, multi_output, preserve_shape))


def class_axes(ndim: int, multi_output: bool, preserve_shape: bool) -> Axes:
    if multi_output:
        return (1,)
    return (ndim - 1,) if preserve_shape or ndim == 1 else tuple(range(1, ndim))


@softmax_output.infer_shape
def _softmax_output_shape(data: Spec, label: Spec | None, **attrs: Any) -> Spec:
    return checks.floating_result(data, 1 + attrs["multi_output"])


@softmax_output.gradient
def _softmax_output_gradient(
    dy: Tensor, y: Tensor, data: Tensor, label: Tensor | None, *, out_grad: bool, **attrs: Any
) -> tuple[Tensor, None]:
    if label is None:
        axes = class_axes(y.ndim, attrs["multi_output"], attrs["preserve_shape"])
        return _softmax_gradient(dy, y, axes), None
    gradient = cross_entropy_gradient(y, densified(label), **attrs)
    return (elemwise_mul(gradient, dy) if out_grad else gradient), None


@checks.quiet
def cross_entropy_gradient(
    output: Tensor, label: Tensor, *, grad_scale: float, ignore_label: float, multi_output: bool,
    use_ignore: bool, preserve_shape: bool, normalization: str, smooth_alpha: float,
) -> Tensor:  # fmt: skip
    """`label` has class numbers, or probabilities like `output`."""
    checks.numbers(label=label)
    if label.shape == output.shape:
        return ((output - label) * grad_scale).astype(output.dtype)
    shape, axes = output.shape, class_axes(output.ndim, multi_output, preserve_shape)
    rows, places = math.prod(shape[: axes[0]]), math.prod(shape[axes[-1] + 1 :])
    if label.size != rows * places:
        raise InvalidValue(
            f"'label' must have {rows * places} class numbers, or probabilities of shape "
            f"{shape}, got shape {label.shape}"
        )
    labels, classes = np.trunc(label).reshape(rows, 1, places), reduced_count(shape, axes)
    smoothing = 0 if multi_output else smooth_alpha
    is_right = labels == np.arange(classes)[:, None]
    target = np.where(is_right, 1 - smoothing, smoothing / max(classes - 1, 1))
    counted = labels != int(ignore_label)
    gradient = (output.reshape(target.shape) - target) * (counted if use_ignore else 1)
    if normalization == "valid":
        divisor = np.maximum(counted.sum(), 1)
    else:
        divisor = places * (rows if normalization == "batch" else 1) or 1
    return (gradient * grad_scale / divisor).astype(output.dtype).reshape(shape)


softmax_output.add_samples(
    Sample((2, 3, 4)), Sample((2, 3, 4), multi_output=True), Sample((2, 3, 4), preserve_shape=True)
)
