"""Element-wise functions of one input and numbers that are attributes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opswitch.dispatch.operator import Operator, operator
from opswitch.operators import checks
from opswitch.registry.samples import Sample, Uniform
from opswitch.storage.errors import InvalidOption
from opswitch.storage.layout import Array
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor

__all__ = [
    "clip",
    "div_scalar",
    "maximum_scalar",
    "minimum_scalar",
    "minus_scalar",
    "mul_scalar",
    "plus_scalar",
    "rdiv_scalar",
    "rminus_scalar",
]


def _scalar(
    name: str, formula: str, function: Callable[[Array, Any], Array]
) -> Operator[..., Tensor]:
    def body(data: Tensor, *, scalar: int | float) -> Tensor:
        return function(data, scalar)

    body.__name__, body.__doc__ = name, f"`{formula}` for every element."
    op = operator(body, name=f"_{name}")

    @op.infer_shape
    def shape_rule(data: Spec, *, scalar: float) -> Spec:
        return Spec(data.shape, checks.result_dtype(lambda x: function(x, scalar), data=data))

    op.add_samples(Sample(Uniform((3, 4), 0.5, 2), scalar=1.25))
    return op


plus_scalar = _scalar("plus_scalar", "data + scalar", np.add)
minus_scalar = _scalar("minus_scalar", "data - scalar", np.subtract)
rminus_scalar = _scalar("rminus_scalar", "scalar - data", lambda x, s: np.subtract(s, x))
mul_scalar = _scalar("mul_scalar", "data * scalar", np.multiply)
div_scalar = _scalar("div_scalar", "data / scalar", np.divide)
rdiv_scalar = _scalar("rdiv_scalar", "scalar / data", lambda x, s: np.divide(s, x))
maximum_scalar = _scalar("maximum_scalar", "max(data, scalar)", np.maximum)
minimum_scalar = _scalar("minimum_scalar", "min(data, scalar)", np.minimum)


@operator
def clip(data: Tensor, *, a_min: int | float, a_max: int | float) -> Tensor:
    """Limit every element to the range from `a_min` to `a_max`. NaN stays NaN."""
    return np.clip(data, a_min, a_max)


@clip.infer_shape
def _clip_shape(data: Spec, *, a_min: float, a_max: float) -> Spec:
    if not a_min <= a_max:
        raise InvalidOption(f"attribute 'a_min' must be at most 'a_max', {a_max}, got {a_min}")
    return Spec(data.shape, checks.result_dtype(lambda x: np.clip(x, a_min, a_max), data=data))


clip.add_samples(Sample((3, 4, 5), a_min=-0.5, a_max=1.0), Sample((7,), a_min=0.5, a_max=1.5))
