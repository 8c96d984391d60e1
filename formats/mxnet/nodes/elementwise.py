"""Comparisons and other element-wise functions. Each result has the dtype of the first input."""

from functools import partial

import numpy as np

from opswitch.formats.mxnet.nodes.arrays import as_dtype
from opswitch.formats.mxnet.nodes.table import replaceable
from opswitch.operators.define import checks
from opswitch.registry.records import Function
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Tensor


def _remainder(lhs: Tensor, rhs: Tensor) -> Tensor:
    """A divisor of 0 gives 0."""
    is_zero = rhs == 0
    return np.where(is_zero, 0, lhs % np.where(is_zero, np.ones((), np.result_type(rhs)), rhs))


def _reversed_remainder(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _remainder(rhs, lhs)


def _rcbrt(x: Tensor) -> Tensor:
    return 1 / np.cbrt(x)


@checks.quiet
def _round(x: Tensor) -> Tensor:
    """A half goes away from zero."""
    return np.where(np.abs(x - np.trunc(x)) == 0.5, x + np.sign(x) / 2, np.rint(x))


@checks.quiet
def _rint(x: Tensor) -> Tensor:
    """A half goes down."""
    return np.where(x - np.floor(x) == 0.5, np.floor(x), np.rint(x))


_UNARY: dict[str, Function] = {
    **{"round": _round, "rint": _rint, "fix": np.trunc, "logical_not": np.logical_not},
    **{"degrees": np.degrees, "radians": np.radians, "rcbrt": _rcbrt},
}
_BINARY: dict[str, Function] = {
    **{"equal": np.equal, "greater": np.greater, "greater_equal": np.greater_equal},
    **{"not_equal": np.not_equal, "lesser": np.less, "lesser_equal": np.less_equal},
    **{"logical_and": np.logical_and, "logical_or": np.logical_or, "logical_xor": np.logical_xor},
    **{"mod": _remainder, "hypot": np.hypot},
}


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


def _unary(function: Function, data: Tensor) -> Tensor:
    return as_dtype(function(as_dtype(data, checks.floating(data.dtype))), data.dtype)


@replaceable("where")
def _where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A condition with one axis chooses whole rows."""
    checks.shape("y", y, x.shape, "like 'x'")
    if condition.shape not in (x.shape, x.shape[:1]):
        raise InvalidValue(
            f"'condition' must have shape {x.shape} or {x.shape[:1]}, got {condition.shape}"
        )
    if condition.ndim < x.ndim:
        condition = condition[(..., *[None] * (x.ndim - 1))]
    return np.where(condition != 0, x, y)


@replaceable("smooth_l1")
@checks.quiet
def _smooth_l1(data: Tensor, *, scalar: checks.Finite = 1.0) -> Tensor:
    steepness, size = scalar * scalar, np.abs(data)
    edge = 1 / steepness if steepness else np.inf
    result = np.where(size > edge, size - edge / 2, data * data * (steepness / 2))
    return as_dtype(result, data.dtype)


for _name, _function in _UNARY.items():
    replaceable(_name)(partial(_unary, _function))
for _name, _function in _BINARY.items():
    replaceable(f"broadcast_{_name}", f"_{_name}", f"_{_name.title()}")(partial(_binary, _function))
    _older = f"_{_name.title().replace('_', '')}Scalar"
    replaceable(f"_{_name}_scalar", _older)(partial(_with_scalar, _function))
replaceable("_rmod_scalar", "_RModScalar")(partial(_with_scalar, _reversed_remainder))
