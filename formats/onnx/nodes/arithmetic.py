"""Element-wise nodes."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from opswitch.formats.onnx.nodes.table import Shaped, dtype_of, in_dtype, reads, same_dtype
from opswitch.operators.arrays import unary
from opswitch.operators.nn.activation import activation, leaky_relu
from opswitch.runtime import special
from opswitch.storage import Spec, Tensor
from opswitch.storage.spec import broadcast_shapes, require_memory


def operands(*given: Tensor) -> list[Tensor]:
    """A constant of one element becomes a number, which fusions and sparse kernels know."""
    if all(type(each) is np.ndarray for each in given):
        require_memory(Spec(broadcast_shapes(*(each.shape for each in given)), given[0].dtype))
        return list(given)
    ndim = max(each.ndim for each in given if type(each) is not np.ndarray)
    return [
        x.ravel()[0] if type(x) is np.ndarray and x.size == 1 and x.ndim <= ndim else x
        for x in given
    ]


def _unary(op_type: str, function: Callable[[Tensor], Tensor]) -> None:
    reads(op_type)(lambda x: function(x))


def _binary(op_type: str, function: Callable[..., Tensor]) -> None:
    @reads(op_type)
    def rule(first: Tensor, *others: Tensor) -> Tensor:
        same_dtype(first, *others)
        return reduce(lambda a, b: function(*operands(a, b)), others, first)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    """Integers round toward zero."""
    return a / b if a.dtype.kind in "fc" else (a - np.fmod(a, b)) // b


def _erf(x: Tensor) -> Tensor:
    return in_dtype(unary.erf(x), x.dtype)


def _activation(act_type: Any) -> Callable[[Tensor], Tensor]:
    return lambda x: activation(x, act_type=act_type)


_function: Any
for _name, _function in {
    **{"Abs": np.abs, "Neg": np.negative, "Sign": np.sign, "Reciprocal": np.reciprocal},
    **{"Ceil": np.ceil, "Floor": np.floor, "Round": np.rint, "Sqrt": np.sqrt, "Erf": _erf},
    **{"Exp": np.exp, "Expm1": np.expm1, "Log": np.log, "Log1p": np.log1p},
    **{"Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Sinh": np.sinh, "Cosh": np.cosh},
    **{"Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan},
    **{"Asinh": np.arcsinh, "Acosh": np.arccosh, "Atanh": np.arctanh},
    **{"Not": np.logical_not, "BitwiseNot": np.invert, "IsNaN": np.isnan},
    **{"Relu": _activation("relu"), "Sigmoid": _activation("sigmoid"), "Tanh": _activation("tanh")},
    **{"Softplus": _activation("softrelu"), "Softsign": _activation("softsign")},
}.items():
    _unary(_name, _function)
for _name, _function in {
    **{"Add": np.add, "Sum": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide},
    **{"Max": np.maximum, "Min": np.minimum, "Equal": np.equal},
    **{"Less": np.less, "LessOrEqual": np.less_equal},
    **{"Greater": np.greater, "GreaterOrEqual": np.greater_equal},
    **{"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor},
    **{"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor},
}.items():
    _binary(_name, _function)


@reads("Mean")
def _mean(first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first) / (1 + len(others))


@reads("Mod")
def _mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    same_dtype(a, b)
    return (np.fmod if fmod else np.remainder)(*operands(a, b))


@reads("BitShift")
def _shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    return {"LEFT": np.left_shift, "RIGHT": np.right_shift}[direction](x, y)


@reads("Pow")
def _power(base: Tensor, exponent: Tensor) -> Tensor:
    x, y = operands(base, exponent)
    if base.dtype.kind == "f" and isinstance(y, np.generic):
        return x * x * x if y == 3 else x ** y.item()
    if base.dtype.kind == "f" or exponent.dtype.kind == "f":
        return in_dtype(np.power(x, y), base.dtype)
    whole = np.power(x, in_dtype(np.abs(y), base.dtype))
    return np.where((y < 0) & (np.abs(x) != 1), 0, whole)


@reads("Where")
def _where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    same_dtype(x, y)
    return np.where(*operands(condition, x, y))


@reads("IsInf")
def _is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return np.isinf(x)
    return x == (np.inf if detect_positive else -np.inf if detect_negative else np.nan)


@reads("Clip", since=11)
def _clip(x: Tensor, min: Tensor = None, max: Tensor = None) -> Tensor:
    same_dtype(x, min, max)
    if min is not None and max is not None:
        return np.clip(*operands(x, min.reshape(()), max.reshape(())))
    if min is not None:
        return np.maximum(*operands(x, min.reshape(())))
    return x if max is None else np.minimum(*operands(x, max.reshape(())))


@reads("Clip")
def _clip_to_attributes(x: Tensor, *, min: float = -3.4028235e38, max: float = 3.4028235e38) -> Any:
    return np.clip(x, min, max)


@reads("LeakyRelu")
def _leaky_relu(x: Tensor, *, alpha: float = float(np.float32(0.01))) -> Tensor:
    return leaky_relu(x, slope=alpha)


@reads("Elu")
def _elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return leaky_relu(x, act_type="elu", slope=alpha)


@reads("PRelu")
def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    shape = (1,) * (x.ndim - slope.ndim) + slope.shape
    if x.ndim > 1 and x.dtype.kind == "f" and slope.size == shape[1] == x.shape[1]:
        return leaky_relu(x, slope.reshape(-1), act_type="prelu")
    return np.where(x < 0, x * slope, x)


@reads("Gelu")
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if {"none": True, "tanh": False}[approximate]:
        return leaky_relu(x, act_type="gelu")
    return x * special.expit(1.5957691216057308 * (x + 0.044715 * x * x * x)).astype(x.dtype)


@reads("HardSigmoid")
def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return np.clip(alpha * x + beta, 0, 1)


reads("HardSwish")(lambda x: x * _hard_sigmoid(x, alpha=1 / 6))


@reads("Cast")
def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return in_dtype(x, dtype_of(to))


@reads("CastLike")
def _cast_like(x: Tensor, like: Shaped, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return in_dtype(x, Spec((), like.dtype).dtype)


@reads("BitCast")
def _bit_cast(x: Tensor, *, to: int) -> Tensor:
    if dtype_of(to).itemsize != x.dtype.itemsize:
        raise ValueError(f"{x.dtype} and {dtype_of(to)} differ in width")
    return x.view(dtype_of(to))
