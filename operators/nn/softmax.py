"""softmax and log_softmax."""

from typing import Annotated, Any

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators.define import backward, checks
from opswitch.operators.define.axes import Axes
from opswitch.operators.define.decompositions import decomposes
from opswitch.registry.hints import Must
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.storage import Array, Spec, Tensor

Temperature = Annotated[checks.Finite, Must("above 0", lambda t: t > 0)]


def _shifted(data: Array, axis: int | Axes, temperature: float | None) -> Array:
    x = checks.as_float(data)
    shifted: Array = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted if temperature is None else shifted / temperature


def _total_along(values: Array, axis: int | Axes) -> Array:
    # NumPy sums in pairs only along the innermost axis, and drifts in float32 along the others.
    total: Array = values.sum(axis, np.result_type(values, np.float64), keepdims=True)
    return total.astype(values.dtype)


@operator
@checks.quiet
def softmax(data: Tensor, *, axis: int = -1, temperature: Temperature | None = None) -> Tensor:
    """`exp(data / temperature)`, scaled to sum to 1 along `axis`."""
    powers = np.exp(_shifted(data, axis, temperature))
    return (powers / _total_along(powers, axis)).astype(checks.floating(data.dtype), copy=False)


@operator
@checks.quiet
def log_softmax(data: Tensor, *, axis: int = -1, temperature: Temperature | None = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    shifted = _shifted(data, axis, temperature)
    if shifted.size:
        shifted = shifted - np.log(_total_along(np.exp(shifted), axis))
    return shifted.astype(checks.floating(data.dtype), copy=False)


def _parts(data: Tensor, axis: int, temperature: float | None) -> tuple[Tensor, Tensor, Tensor]:
    shifted = data - np.maximum.reduce(data, axis, keepdims=True)
    shifted = shifted if temperature is None else shifted / temperature
    return shifted, (powers := np.exp(shifted)), np.add.reduce(powers, axis, keepdims=True)


@decomposes(softmax)
def _softmax_decomposed(data: Tensor, *, axis: int, temperature: float | None) -> Tensor:
    _, powers, total = _parts(data, axis, temperature)
    return powers / total


@decomposes(log_softmax)
def _log_softmax_decomposed(data: Tensor, *, axis: int, temperature: float | None) -> Tensor:
    shifted, _, total = _parts(data, axis, temperature)
    return shifted - np.log(total)


def softmax_shape(data: Spec, *, axis: int, temperature: float | None) -> Spec:
    checks.numbers(data=data)
    checks.axis("axis", axis, data.ndim)
    return Spec(data.shape, checks.floating(data.dtype))


for _op in (softmax, log_softmax):
    _op.infer_shape(softmax_shape)
    _op.infer_storage(onednn_rule())
    _op.add_samples(Sample((3, 7)), Sample((2, 5, 3), axis=1, temperature=2.0))


@operator(name="_backward_softmax")
@checks.quiet
def backward_softmax(
    out_grad: Tensor, output: Tensor, *, axis: int = -1, temperature: Temperature | None = None
) -> Tensor:
    """The gradient of the data from which softmax made `output`."""
    dy, y = checks.as_float(out_grad), checks.as_float(output)
    return backward.as_gradient(y * (dy - _total_along(dy * y, axis)) / (temperature or 1), output)


@operator(name="_backward_log_softmax")
@checks.quiet
def backward_log_softmax(
    out_grad: Tensor, output: Tensor, *, axis: int = -1, temperature: Temperature | None = None
) -> Tensor:
    """The gradient of the data from which log_softmax made `output`."""
    dy, y = checks.as_float(out_grad), checks.as_float(output)
    return backward.as_gradient(
        (dy - np.exp(y) * _total_along(dy, axis)) / (temperature or 1), output
    )


def _shape(out_grad: Spec, output: Spec, **attrs: Any) -> Spec:
    checks.numbers(output=output)
    backward.check_out_grad(out_grad, output)
    return softmax_shape(output, **attrs)


softmax.gradient(lambda dy, y, data, **attrs: (backward_softmax(dy, y, **attrs),))
log_softmax.gradient(lambda dy, y, data, **attrs: (backward_log_softmax(dy, y, **attrs),))
for _backward, _range in ((backward_softmax, (0, 1)), (backward_log_softmax, (-3, 0))):
    _backward.infer_shape(_shape)
    _backward.infer_storage(onednn_rule())
    _backward.add_samples(
        Sample((3, 7), Uniform((3, 7), *_range)),
        Sample((2, 5, 3), Uniform((2, 5, 3), *_range), axis=1, temperature=2.0),
    )
