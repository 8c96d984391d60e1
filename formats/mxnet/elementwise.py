"""Comparisons and other element-wise functions. Each result has the dtype of the first input."""

from collections.abc import Callable
from functools import partial

import numpy as np

from opswitch.formats.mxnet.arrays import as_dtype
from opswitch.operators import checks
from opswitch.registry.records import Attrs, Function
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Tensor


def _remainder(lhs: Tensor, rhs: Tensor) -> Tensor:
    """A divisor of 0 gives 0."""
    is_zero = rhs == 0
    return np.where(is_zero, 0, lhs % np.where(is_zero, np.ones((), np.result_type(rhs)), rhs))


_BINARY: dict[str, Function] = {
    **{"equal": np.equal, "greater": np.greater, "greater_equal": np.greater_equal},
    **{"not_equal": np.not_equal, "lesser": np.less, "lesser_equal": np.less_equal},
    **{"logical_and": np.logical_and, "logical_or": np.logical_or, "logical_xor": np.logical_xor},
    **{"mod": _remainder, "hypot": np.hypot},
}
_WITH_SCALAR = _BINARY | {"rmod": lambda data, scalar: _remainder(scalar, data)}


def _binary(function: Function, lhs: Tensor, rhs: Tensor) -> Tensor:
    return as_dtype(function(lhs, rhs), lhs.dtype)


def _with_scalar(
    function: Function, data: Tensor, *, scalar: int | float, is_int: bool = True
) -> Tensor:
    """The scalar takes the dtype of the data, so beside integers it loses its fraction."""
    if data.dtype.kind != "f" and not (is_int and abs(scalar) < 2**63):
        data = as_dtype(data, "float64")
    with np.errstate(over="ignore"):
        number = np.array(scalar if data.dtype.kind == "f" else int(scalar)).astype(data.dtype)
    return as_dtype(function(data, number[()]), data.dtype)


def _logical_not(data: Tensor) -> Tensor:
    return as_dtype(data == 0, data.dtype)


def _where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A condition with one axis chooses whole rows."""
    checks.shape("y", y, x.shape, "like 'x'")
    if condition.shape not in (x.shape, x.shape[:1]):
        raise InvalidValue(
            f"'condition' must have shape {x.shape} or {x.shape[:1]}, got {condition.shape}"
        )
    return np.where(condition[(..., *[None] * (x.ndim - condition.ndim))] != 0, x, y)


def _smooth_l1(data: Tensor, *, scalar: checks.Finite = 1.0) -> Tensor:
    steepness, size = scalar * scalar, np.abs(data)
    edge = 1 / steepness if steepness else np.inf
    result = np.where(size > edge, size - edge / 2, data * data * (steepness / 2))
    return as_dtype(result, data.dtype)


TRANSLATIONS: dict[str, Function] = {
    **{f"broadcast_{name}": partial(_binary, each) for name, each in _BINARY.items()},
    **{f"_{name}_scalar": partial(_with_scalar, each) for name, each in _WITH_SCALAR.items()},
    "logical_not": _logical_not,
    "smooth_l1": _smooth_l1,
    "where": _where,
}
SPELLINGS = {
    **{f"broadcast_{name}": f"_{name} _{name.title()}" for name in _BINARY},
    **{f"_{name}_scalar": f"_{name.title().replace('_', '')}Scalar" for name in _BINARY},
    "_rmod_scalar": "_RModScalar",
}
OUTPUT_COUNTS: dict[str, Callable[[Attrs], int]] = {}
