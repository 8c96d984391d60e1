"""Element-wise functions of one input. A row gives the operator, its rules and its gradient."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch.operator import Operator
from opswitch.operators.arrays import rows
from opswitch.operators.define import checks, signatures
from opswitch.operators.define.decompositions import decomposes
from opswitch.operators.define.registration import built_in
from opswitch.operators.primitives.elementwise import densified
from opswitch.registry.facts import largest_input
from opswitch.registry.records import Call
from opswitch.registry.rules import keeps_zero_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.runtime import special
from opswitch.storage import Array, Spec, Tensor

ArrayFunction = Callable[[Array], Array]
# The derivative at x, where y is the function's value there.
Derivative = Callable[[Array, Array], Any]


@attrs.frozen
class Unary:
    """`domain` is where the function is defined, and `key` is the function's `special.key`."""

    op: Operator[..., Tensor]
    derivative: Derivative
    domain: tuple[float, float]
    keeps_zero: bool
    key: Any


TABLE: dict[str, Unary] = {}

EVERYWHERE, POSITIVE, UNIT = (-math.inf, math.inf), (0.0, math.inf), (-1.0, 1.0)
FROM_ONE, FROM_MINUS_ONE = (1.0, math.inf), (-1.0, math.inf)


@signatures.unary
def _unary(
    name: str,
    function: ArrayFunction | str,
    derivative: Derivative,
    domain: tuple[float, float] = EVERYWHERE,
    as_primitive: Callable[[Spec], Call | None] | None = None,
) -> Operator[[Tensor], Tensor]:
    """A function of SciPy's is given by its name, so that it is imported only when it is used."""
    key: Any = f"special.{function}" if isinstance(function, str) else function
    compute: ArrayFunction
    if isinstance(function, str):
        compute, as_primitive = partial(_special, function), partial(_special_primitive, function)
        keeps_zero = function in _SPECIAL_THAT_KEEP_ZERO
    else:
        compute, as_primitive = function, as_primitive or (lambda data: rows.elementwise(key))
        keeps_zero = bool(checks.quiet(function)(np.zeros(1))[0] == 0)

    def body(data: Tensor) -> Tensor:
        return compute(data)

    body.__name__, body.__doc__ = name, f"`{name}` of every element."
    low, high = max(domain[0], -1.2) + 0.1, min(domain[1], 1.6) - 0.1
    op = built_in(Sample(Uniform((3, 4, 5), low, high)), as_primitive=as_primitive)(body)
    TABLE[name] = Unary(op, derivative, domain, keeps_zero, key)
    op.infer_shape(lambda data: Spec(data.shape, checks.result_dtype(compute, data=data)))
    op.gradient(partial(_gradient, derivative))
    if keeps_zero:
        op.infer_storage(keeps_zero_rule)
        op.add_samples(*(Sample(Uniform((5, 6), low, high, s)) for s in ("csr", "row_sparse")))
    return op


@checks.quiet
def _gradient(derivative: Derivative, dy: Tensor, y: Tensor, data: Tensor) -> tuple[Tensor]:
    return (densified(dy) * derivative(densified(data), densified(y)),)


_SPECIAL_THAT_KEEP_ZERO = ("erf", "erfinv")


def _special(name: str, x: Array) -> Array:
    """SciPy's functions have no float16 loops, and would give a wider result."""
    result: Array = getattr(special, name)(x)
    return result.astype(x.dtype) if x.dtype.char == "e" else result


def _special_primitive(name: str, data: Spec) -> Call | None:
    return None if data.dtype.char == "e" else rows.elementwise(getattr(special, name))


def _flat(x: Array, y: Array) -> int:
    return 0


def _reciprocal(x: Array) -> Array:
    # NumPy's own rounds an integer's reciprocal to an integer.
    return np.reciprocal(x) if x.dtype.kind == "f" else np.divide(1, x)


def _reciprocal_primitive(data: Spec) -> Call:
    is_float = data.dtype.kind == "f"
    return rows.elementwise(np.reciprocal) if is_float else rows.elementwise(np.divide, ((0, 1),))


def _relu(x: Array) -> Array:
    rectified: Array = np.maximum(x, x.dtype.type(0))
    return rectified


def _relu_primitive(data: Spec) -> Call:
    return rows.elementwise(np.maximum, ((1, data.dtype.type(0)),))


def _unit_gap(x: Array) -> Any:
    """1 - x², without the rounding of x² that would swamp it near 1."""
    return (1 - x) * (1 + x)


def _arccosh_slope(x: Array, y: Array) -> Any:
    return 1 / (np.sqrt(x - 1) * np.sqrt(x + 1))


def _erfinv_slope(x: Array, y: Array) -> Any:
    return _ROOT_PI / 2 * np.exp(y * y)


def _sigmoid_slope(x: Array, y: Array) -> Any:
    """`y * (1 - y)` would be zero as soon as `y` rounds to 1."""
    return y / (1 + np.exp(x.astype(y.dtype, copy=False)))


def _tanh_slope(x: Array, y: Array) -> Any:
    """`1 - y * y` would be zero as soon as `y` rounds to 1."""
    return np.square(1 / np.cosh(x))


def _rsqrt(x: Array) -> Array:
    return 1 / np.sqrt(x)


decomposes(_rsqrt)(_rsqrt)


_ROOT_PI, _LN2, _LN10 = math.sqrt(math.pi), math.log(2), math.log(10)

# Name, function, derivative, domain.
abs = _unary("abs", np.abs, lambda x, y: np.sign(x))
arccos = _unary("arccos", np.arccos, lambda x, y: -(_unit_gap(x) ** -0.5), UNIT)
arccosh = _unary("arccosh", np.arccosh, _arccosh_slope, FROM_ONE)
arcsin = _unary("arcsin", np.arcsin, lambda x, y: _unit_gap(x) ** -0.5, UNIT)
arcsinh = _unary("arcsinh", np.arcsinh, lambda x, y: 1 / np.hypot(x, 1))
arctan = _unary("arctan", np.arctan, lambda x, y: 1 / (1 + x * x))
arctanh = _unary("arctanh", np.arctanh, lambda x, y: 1 / _unit_gap(x), UNIT)
cbrt = _unary("cbrt", np.cbrt, lambda x, y: 1 / (3 * y * y))
ceil = _unary("ceil", np.ceil, _flat)
cos = _unary("cos", np.cos, lambda x, y: -np.sin(x))
cosh = _unary("cosh", np.cosh, lambda x, y: np.sinh(x))
erf = _unary("erf", "erf", lambda x, y: 2 / _ROOT_PI * np.exp(-x * x))
erfinv = _unary("erfinv", "erfinv", _erfinv_slope, UNIT)
exp = _unary("exp", np.exp, lambda x, y: y)
expm1 = _unary("expm1", np.expm1, lambda x, y: np.exp(x))
floor = _unary("floor", np.floor, _flat)
gamma = _unary("gamma", "gamma", lambda x, y: y * special.psi(x), POSITIVE)
gammaln = _unary("gammaln", "gammaln", lambda x, y: special.psi(x), POSITIVE)
log = _unary("log", np.log, lambda x, y: 1 / x, POSITIVE)
log10 = _unary("log10", np.log10, lambda x, y: 1 / (x * _LN10), POSITIVE)
log1p = _unary("log1p", np.log1p, lambda x, y: 1 / (1 + x), FROM_MINUS_ONE)
log2 = _unary("log2", np.log2, lambda x, y: 1 / (x * _LN2), POSITIVE)
negative = _unary("negative", np.negative, lambda x, y: -1)
reciprocal = _unary(
    "reciprocal", _reciprocal, lambda x, y: -y * y, as_primitive=_reciprocal_primitive
)
# NaN counts as positive in the derivative, as in `Activation`.
relu = _unary("relu", _relu, lambda x, y: ~(y <= 0), as_primitive=_relu_primitive)
rsqrt = _unary("rsqrt", _rsqrt, lambda x, y: -y / (2 * x), POSITIVE)
sigmoid = _unary("sigmoid", "expit", _sigmoid_slope)
sign = _unary("sign", np.sign, _flat)
sin = _unary("sin", np.sin, lambda x, y: np.cos(x))
sinh = _unary("sinh", np.sinh, lambda x, y: np.cosh(x))
sqrt = _unary("sqrt", np.sqrt, lambda x, y: 1 / (2 * y), POSITIVE)
square = _unary("square", np.square, lambda x, y: 2 * x)
tan = _unary("tan", np.tan, lambda x, y: 1 + y * y)
tanh = _unary("tanh", np.tanh, _tanh_slope)
trunc = _unary("trunc", np.trunc, _flat)

relu.infer_bound(largest_input)
sigmoid.infer_bound(lambda data: 1)
tanh.infer_bound(lambda data: 1)
