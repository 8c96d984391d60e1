"""Element-wise functions of one input. A row gives the operator, its gradient and its kernels."""

import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from scipy import special

from opswitch.dispatch.operator import Operator, operator
from opswitch.operators import checks
from opswitch.registry.rules import keeps_zero_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.storage.errors import InvalidOption
from opswitch.storage.layout import Array
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor

__all__ = [
    "abs",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctanh",
    "cbrt",
    "ceil",
    "cos",
    "cosh",
    "erf",
    "erfinv",
    "exp",
    "expm1",
    "floor",
    "gamma",
    "gammaln",
    "log",
    "log1p",
    "log2",
    "log10",
    "negative",
    "reciprocal",
    "relu",
    "rsqrt",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "tan",
    "tanh",
    "trunc",
]  # fmt: skip

ArrayFunction = Callable[[Array], Array]
# The derivative at x, where y is the function's value there.
Derivative = Callable[[Array, Array], Any]


@attrs.frozen
class Row:
    """`domain` is where the function is defined, and `vml` its name in MKL's vector math."""

    op: Operator[..., Tensor]
    derivative: Derivative
    vml: str | None
    domain: tuple[float, float]
    keeps_zero: bool


TABLE: dict[str, Row] = {}

EVERYWHERE, POSITIVE, UNIT = (-math.inf, math.inf), (0.0, math.inf), (-1.0, 1.0)


def _unary(
    name: str,
    function: ArrayFunction,
    derivative: Derivative,
    vml: str | None = None,
    domain: tuple[float, float] = EVERYWHERE,
) -> Operator[[Tensor], Tensor]:
    function = _keeping_float16(function)

    def body(data: Tensor) -> Tensor:
        return function(data)

    body.__name__, body.__doc__ = name, f"`{name}` of every element."
    op = operator(body)
    with np.errstate(all="ignore"):
        keeps_zero = bool(function(np.zeros(1))[0] == 0)
    TABLE[name] = Row(op, derivative, vml, domain, keeps_zero)

    op.infer_shape(lambda data: Spec(data.shape, checks.result_dtype(function, data=data)))
    op.gradient(lambda dy, y, data: (backward_unary(dy, data, y, function=name),))
    low, high = max(domain[0], -1.2) + 0.1, min(domain[1], 1.6) - 0.1
    op.add_samples(Sample(Uniform((3, 4, 5), low, high)))
    if keeps_zero:
        op.infer_storage(keeps_zero_rule)
        op.add_samples(*(Sample(Uniform((5, 6), low, high, s)) for s in ("csr", "row_sparse")))
    return op


@operator(name="_backward_unary")
def backward_unary(out_grad: Tensor, data: Tensor, output: Tensor, *, function: str) -> Tensor:
    """The gradient of the unary operator named `function`, which made `output` from `data`."""
    return np.asarray(out_grad * TABLE[function].derivative(data, output), output.dtype)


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
    return np.divide(1, x)


def _relu(x: Array) -> Array:
    result: Array = np.maximum(x, x.dtype.type(0))
    return result


_ROOT_PI = math.sqrt(math.pi)

# Name, function, derivative, name in VML, domain.
abs = _unary("abs", np.abs, lambda x, y: np.sign(x), "Abs")
arccos = _unary("arccos", np.arccos, lambda x, y: -1 / np.sqrt(1 - x * x), "Acos", UNIT)
arccosh = _unary("arccosh", np.arccosh, lambda x, y: 1 / np.sqrt(x * x - 1), "Acosh", (1, math.inf))
arcsin = _unary("arcsin", np.arcsin, lambda x, y: 1 / np.sqrt(1 - x * x), "Asin", UNIT)
arcsinh = _unary("arcsinh", np.arcsinh, lambda x, y: 1 / np.hypot(x, 1), "Asinh")
arctan = _unary("arctan", np.arctan, lambda x, y: 1 / (1 + x * x), "Atan")
arctanh = _unary("arctanh", np.arctanh, lambda x, y: 1 / (1 - x * x), "Atanh", UNIT)
cbrt = _unary("cbrt", np.cbrt, lambda x, y: 1 / (3 * y * y), "Cbrt")
ceil = _unary("ceil", np.ceil, _flat, "Ceil")
cos = _unary("cos", np.cos, lambda x, y: -np.sin(x), "Cos")
cosh = _unary("cosh", np.cosh, lambda x, y: np.sinh(x), "Cosh")
erf = _unary("erf", special.erf, lambda x, y: 2 / _ROOT_PI * np.exp(-x * x), "Erf")
erfinv = _unary("erfinv", special.erfinv, lambda x, y: _ROOT_PI / 2 * np.exp(y * y), "ErfInv", UNIT)
exp = _unary("exp", np.exp, lambda x, y: y, "Exp")
expm1 = _unary("expm1", np.expm1, lambda x, y: np.exp(x), "Expm1")
floor = _unary("floor", np.floor, _flat, "Floor")
gamma = _unary("gamma", special.gamma, lambda x, y: y * special.digamma(x), "TGamma", POSITIVE)
gammaln = _unary("gammaln", special.gammaln, lambda x, y: special.digamma(x), "LGamma", POSITIVE)
log = _unary("log", np.log, lambda x, y: 1 / x, "Ln", POSITIVE)
log10 = _unary("log10", np.log10, lambda x, y: 1 / (x * math.log(10)), "Log10", POSITIVE)
log1p = _unary("log1p", np.log1p, lambda x, y: 1 / (1 + x), "Log1p", (-1, math.inf))
log2 = _unary("log2", np.log2, lambda x, y: 1 / (x * math.log(2)), "Log2", POSITIVE)
negative = _unary("negative", np.negative, lambda x, y: -1)
reciprocal = _unary("reciprocal", _reciprocal, lambda x, y: -y * y, "Inv")
relu = _unary("relu", _relu, lambda x, y: x > 0)
rsqrt = _unary("rsqrt", lambda x: 1 / np.sqrt(x), lambda x, y: -y / (2 * x), "InvSqrt", POSITIVE)
sigmoid = _unary("sigmoid", special.expit, lambda x, y: y * (1 - y))
sign = _unary("sign", np.sign, _flat)
sin = _unary("sin", np.sin, lambda x, y: np.cos(x), "Sin")
sinh = _unary("sinh", np.sinh, lambda x, y: np.cosh(x), "Sinh")
sqrt = _unary("sqrt", np.sqrt, lambda x, y: 1 / (2 * y), "Sqrt", POSITIVE)
square = _unary("square", np.square, lambda x, y: 2 * x, "Sqr")
tan = _unary("tan", np.tan, lambda x, y: 1 + y * y, "Tan")
tanh = _unary("tanh", np.tanh, lambda x, y: 1 - y * y, "Tanh")
trunc = _unary("trunc", np.trunc, _flat, "Trunc")
