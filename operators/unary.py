"""Element-wise functions of one input. A row gives the operator, its rules and its gradient."""

import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch.operator import Operator, definition_of, operator
from opswitch.operators import checks, signatures
from opswitch.operators.nonlinearities import NONLINEARITIES
from opswitch.registry.rules import keeps_zero_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.runtime import special
from opswitch.runtime.errors import InvalidOption
from opswitch.storage import Array, Spec, Tensor

ArrayFunction = Callable[[Array], Array]
# The derivative at x, where y is the function's value there.
Derivative = Callable[[Array, Array], Any]


@attrs.frozen
class Row:
    """`domain` is where the function is defined, and `ufunc` the one that it is, if any."""

    op: Operator[..., Tensor]
    derivative: Derivative
    domain: tuple[float, float]
    keeps_zero: bool
    ufunc: np.ufunc | None


TABLE: dict[str, Row] = {}

EVERYWHERE, POSITIVE, UNIT = (-math.inf, math.inf), (0.0, math.inf), (-1.0, 1.0)
FROM_ONE, FROM_MINUS_ONE = (1.0, math.inf), (-1.0, math.inf)


@signatures.unary
def _unary(
    name: str,
    function: ArrayFunction,
    derivative: Derivative,
    domain: tuple[float, float] = EVERYWHERE,
) -> Operator[[Tensor], Tensor]:
    ufunc = function if isinstance(function, np.ufunc) else None
    function = _keeping_float16(function)

    def body(data: Tensor) -> Tensor:
        return function(data)

    body.__name__, body.__doc__ = name, f"`{name}` of every element."
    op = operator(body)
    with np.errstate(all="ignore"):
        keeps_zero = bool(function(np.zeros(1))[0] == 0)
    TABLE[name] = Row(op, derivative, domain, keeps_zero, ufunc)
    definition_of(op).elementwise = lambda data: (function, [data])

    op.infer_shape(lambda data: Spec(data.shape, checks.result_dtype(function, data=data)))
    op.gradient(lambda dy, y, data: (backward_unary(dy, data, y, function=name),))
    low, high = max(domain[0], -1.2) + 0.1, min(domain[1], 1.6) - 0.1
    op.add_samples(Sample(Uniform((3, 4, 5), low, high)))
    if keeps_zero:
        op.infer_storage(keeps_zero_rule)
        op.add_samples(*(Sample(Uniform((5, 6), low, high, s)) for s in ("csr", "row_sparse")))
    return op


@operator(name="_backward_unary", derive=True)
@checks.quiet
def backward_unary(out_grad: Tensor, data: Tensor, output: Tensor, *, function: str) -> Tensor:
    """The gradient of the unary operator named `function`, which made `output` from `data`."""
    return (out_grad * TABLE[function].derivative(data, output)).astype(output.dtype, copy=False)


@backward_unary.infer_shape
def _backward_shape(out_grad: Spec, data: Spec, output: Spec, *, function: str) -> Spec:
    if function not in TABLE:
        raise InvalidOption(f"attribute 'function' must be one of {list(TABLE)}, got {function!r}")
    checks.numbers(out_grad=out_grad, data=data, output=output)
    checks.shape("out_grad", out_grad, data.shape, "like 'data'")
    checks.shape("output", output, data.shape, "like 'data'")
    return output


backward_unary.add_samples(Sample((3, 4), (3, 4), (3, 4), function="tanh"))


def _keeping_float16(function: ArrayFunction) -> ArrayFunction:
    """SciPy's functions have no float16 loops, and would give a wider result."""
    if function(np.empty(0, np.float16)).dtype == np.float16:
        return function
    return lambda x: function(x).astype(x.dtype) if x.dtype.char == "e" else function(x)


def _flat(x: Array, y: Array) -> int:
    return 0


def _reciprocal(x: Array) -> Array:
    # NumPy's own rounds an integer's reciprocal to an integer.
    return np.reciprocal(x) if x.dtype.kind == "f" else np.divide(1, x)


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


@signatures.unary
def _nonlinearity(
    name: str, derivative: Derivative, ufunc: np.ufunc | None = None
) -> Operator[[Tensor], Tensor]:
    """Another spelling of `Activation`, with NumPy's dtypes and a sparse kernel."""
    kind = NONLINEARITIES[name]
    op = _unary(name, ufunc or (lambda x: kind.function(x, 0)), derivative)
    op.infer_bound(lambda data: kind.bound(data, 0))
    return op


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
erf = _unary("erf", special.erf, lambda x, y: 2 / _ROOT_PI * np.exp(-x * x))
erfinv = _unary("erfinv", special.erfinv, _erfinv_slope, UNIT)
exp = _unary("exp", np.exp, lambda x, y: y)
expm1 = _unary("expm1", np.expm1, lambda x, y: np.exp(x))
floor = _unary("floor", np.floor, _flat)
gamma = _unary("gamma", special.gamma, lambda x, y: y * special.psi(x), POSITIVE)
gammaln = _unary("gammaln", special.gammaln, lambda x, y: special.psi(x), POSITIVE)
log = _unary("log", np.log, lambda x, y: 1 / x, POSITIVE)
log10 = _unary("log10", np.log10, lambda x, y: 1 / (x * _LN10), POSITIVE)
log1p = _unary("log1p", np.log1p, lambda x, y: 1 / (1 + x), FROM_MINUS_ONE)
log2 = _unary("log2", np.log2, lambda x, y: 1 / (x * _LN2), POSITIVE)
negative = _unary("negative", np.negative, lambda x, y: -1)
reciprocal = _unary("reciprocal", _reciprocal, lambda x, y: -y * y)
relu = _nonlinearity("relu", lambda x, y: NONLINEARITIES["relu"].derivative(y, 0))
rsqrt = _unary("rsqrt", _rsqrt, lambda x, y: -y / (2 * x), POSITIVE)
sigmoid = _nonlinearity("sigmoid", _sigmoid_slope, special.expit)
sign = _unary("sign", np.sign, _flat)
sin = _unary("sin", np.sin, lambda x, y: np.cos(x))
sinh = _unary("sinh", np.sinh, lambda x, y: np.cosh(x))
sqrt = _unary("sqrt", np.sqrt, lambda x, y: 1 / (2 * y), POSITIVE)
square = _unary("square", np.square, lambda x, y: 2 * x)
tan = _unary("tan", np.tan, lambda x, y: 1 + y * y)
tanh = _nonlinearity("tanh", _tanh_slope, np.tanh)
trunc = _unary("trunc", np.trunc, _flat)
