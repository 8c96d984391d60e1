"""softmax and log_softmax."""

from typing import Annotated

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators import checks
from opswitch.registry.hints import Must
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample
from opswitch.storage.layout import Array
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor

__all__ = ["log_softmax", "softmax"]

Temperature = Annotated[checks.Finite, Must("above 0", lambda t: t > 0)]


def _shifted(data: Array, axis: int, temperature: float | None) -> Array:
    x = checks.as_float(data)
    shifted: Array = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted if temperature is None else shifted / temperature


def total_along(values: Array, axis: int) -> Array:
    # NumPy sums in pairs only along the innermost axis, and drifts in float32 along the others.
    total: Array = values.sum(axis, np.result_type(values, np.float64), keepdims=True)
    return total.astype(values.dtype)


@operator
@checks.quiet
def softmax(data: Tensor, *, axis: int = -1, temperature: Temperature | None = None) -> Tensor:
    """`exp(data / temperature)`, scaled to sum to 1 along `axis`."""
    powers = np.exp(_shifted(data, axis, temperature))
    return (powers / total_along(powers, axis)).astype(checks.floating(data.dtype), copy=False)


@operator
@checks.quiet
def log_softmax(data: Tensor, *, axis: int = -1, temperature: Temperature | None = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    shifted = _shifted(data, axis, temperature)
    if shifted.size:
        shifted = shifted - np.log(total_along(np.exp(shifted), axis))
    return shifted.astype(checks.floating(data.dtype), copy=False)


def softmax_shape(data: Spec, *, axis: int, temperature: float | None) -> Spec:
    checks.numbers(data=data)
    checks.axis("axis", axis, data.ndim)
    return Spec(data.shape, checks.floating(data.dtype))


for _op in (softmax, log_softmax):
    _op.infer_shape(softmax_shape)
    _op.infer_storage(onednn_rule())
    _op.add_samples(Sample((3, 7)), Sample((2, 5, 3), axis=1, temperature=2.0))
