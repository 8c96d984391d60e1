"""Element-wise functions as ONNX nodes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

from opswitch.formats.onnx.writing.builder import Builder, NoForm, Rewritten, Wire, writes
from opswitch.operators import unary
from opswitch.operators.checks import DType
from opswitch.operators.primitives.chain import chain
from opswitch.operators.primitives.elementwise import dtype_or_weak, numpy_elementwise, operands_of
from opswitch.storage import Spec

_TESTS: dict[Any, str] = {
    **{np.less: "Less", np.less_equal: "LessOrEqual", np.equal: "Equal"},
    **{np.greater: "Greater", np.greater_equal: "GreaterOrEqual"},
    **{np.isnan: "IsNaN", np.isinf: "IsInf"},
}
_LOGIC: dict[Any, str] = {
    **{np.logical_and: "And", np.logical_or: "Or", np.logical_xor: "Xor", np.logical_not: "Not"},
}
_BITWISE: dict[Any, str] = {
    **{np.bitwise_and: "And", np.bitwise_or: "Or", np.bitwise_xor: "Xor", np.invert: "Not"},
}
_NODES: dict[Any, str] = {
    **{np.add: "Add", np.subtract: "Sub", np.multiply: "Mul", np.divide: "Div", np.power: "Pow"},
    **{np.maximum: "Max", np.minimum: "Min", np.negative: "Neg", np.sign: "Sign"},
    **{np.absolute: "Abs", np.fabs: "Abs", np.positive: "Identity", np.conjugate: "Identity"},
    **{np.floor: "Floor", np.ceil: "Ceil", np.rint: "Round", np.float_power: "Pow"},
    **{np.sqrt: "Sqrt", np.exp: "Exp", np.log: "Log", np.reciprocal: "Reciprocal"},
    **{np.sin: "Sin", np.cos: "Cos", np.tan: "Tan", np.sinh: "Sinh", np.cosh: "Cosh"},
    **{np.arcsin: "Asin", np.arccos: "Acos", np.arctan: "Atan", np.tanh: "Tanh"},
    **{np.arcsinh: "Asinh", np.arccosh: "Acosh", np.arctanh: "Atanh"},
    **{special.erf: "Erf", special.expit: "Sigmoid", np.fmod: "Mod"},
}


_REFUSED_KINDS: dict[Any, str] = {np.reciprocal: "iu", np.power: "u", np.negative: "u"}


def _log1p(x: Any) -> Any:
    """The ratio undoes the rounding of `1 + x`."""
    u = 1 + x
    return np.where(u == 1, x, np.where(np.isinf(u), np.log(u), np.log(u) * (x / (u - 1))))


def _expm1(x: Any) -> Any:
    half = np.tanh(x / 2)
    return np.where(np.abs(x) < 0.5, 2 * half / (1 - half), np.exp(x) - 1)


def _is_negative(x: Any) -> Any:
    return (x < 0) | (1 / x < 0) if x.dtype.kind == "f" else x < 0


def _arctan2(y: Any, x: Any) -> Any:
    ratio = np.where(np.abs(y) == np.abs(x), np.sign(y) * np.sign(x), y / x)
    return np.arctan(ratio) + np.copysign(math.pi * _is_negative(x).astype(x.dtype), y)


def _hypot(a: Any, b: Any) -> Any:
    large, small = np.maximum(np.abs(a), np.abs(b)), np.minimum(np.abs(a), np.abs(b))
    found = large * np.sqrt(1 + np.square(np.where(small == large, 1, small / large)))
    return np.where(np.isinf(a) | np.isinf(b), np.inf, found)


def _logaddexp(a: Any, b: Any) -> Any:
    return np.maximum(a, b) + np.log1p(np.exp(np.where(a == b, 0, -np.abs(a - b))))


def _remainder(a: Any, b: Any) -> Any:
    rest = np.fmod(a, b)
    return np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _floor_quotient(a: Any, b: Any) -> Any:
    return np.where(b == 0, a / b, np.rint((a - a % b) / b))


def _power_of_two(count: Any) -> Any:
    if not (isinstance(count, np.integer) and 0 <= count < 8 * count.itemsize - 1):
        raise NoForm("ONNX shifts signed integers only by a fixed number of bits")
    return 2**count


#: The same functions, in others that have nodes.
_FORMULAS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((np.log1p, special.log1p), _log1p),
    **dict.fromkeys((np.expm1, special.expm1), _expm1),
    **dict.fromkeys((np.exp2, special.exp2), lambda x: 2**x),
    **dict.fromkeys((np.cbrt, special.cbrt), lambda x: np.sign(x) * np.abs(x) ** (1 / 3)),
    **dict.fromkeys((np.deg2rad, np.radians), lambda x: x * (math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda x: x * (180 / math.pi)),
    **{np.arctan2: _arctan2, np.hypot: _hypot, np.logaddexp: _logaddexp, np.signbit: _is_negative},
    **{np.remainder: _remainder, np.floor_divide: _floor_quotient},
    np.square: lambda x: x * x,
    np.not_equal: lambda a, b: ~(a == b),
    np.isfinite: lambda x: ~(np.isnan(x) | np.isinf(x)),
    np.trunc: lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    np.log2: lambda x: np.log(x) / math.log(2),
    np.log10: lambda x: np.log(x) / math.log(10),
    np.logaddexp2: lambda a, b: np.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2),
    np.fmax: lambda a, b: np.where((a >= b) | np.isnan(b), a, b),
    np.fmin: lambda a, b: np.where((a <= b) | np.isnan(b), a, b),
    np.copysign: lambda a, b: np.where(_is_negative(b), -np.abs(a), np.abs(a)),
    np.heaviside: lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    np.left_shift: lambda a, b: a * _power_of_two(b),
    np.right_shift: lambda a, b: a // _power_of_two(b),
    np.clip: lambda x, low, high: np.minimum(np.maximum(x, low), high),
    special.exp10: lambda x: 10**x,
    special.erfc: lambda x: 1 - special.erf(x),
    special.ndtr: lambda x: (1 + special.erf(x / math.sqrt(2))) / 2,
    special.logit: lambda x: np.log(x / (1 - x)),
    special.log_expit: lambda x: -np.logaddexp(0, -x),
    special.xlogy: lambda a, b: np.where((a == 0) & (b == b), 0, a * np.log(b)),
    special.xlog1py: lambda a, b: np.where((a == 0) & (b == b), 0, a * np.log1p(b)),
    special.entr: lambda x: np.where(x < 0, -np.inf, -special.xlogy(x, x)),
    chain: lambda dy, slope: np.where(dy == 0, 0, dy * slope),
}


def wide(dtype: DType) -> DType:
    """The dtype to compute in. Other engines have few kernels for the narrow ones."""
    if dtype.itemsize < 4:
        return np.dtype(np.float32 if dtype.kind == "f" else np.int32)
    return np.dtype(np.int64) if dtype == np.uint32 else dtype


def _common_dtype(function: Any, operands: Sequence[Any], result: DType) -> DType:
    if function in _LOGIC:
        return np.dtype(bool)
    if result != np.bool_ or not isinstance(function, np.ufunc):
        return result
    found = function.resolve_dtypes((*map(dtype_or_weak, operands), None))[0]
    # An integer compares rightly with an array whose dtype cannot hold it.
    is_widened = found.kind in "iu" and found.itemsize < 8 and int in map(type, operands)
    return np.dtype(np.int64) if is_widened else found


def applied(w: Builder, result: Spec, function: Any, operands: Sequence[Any]) -> Any:
    """Each operand is a `Wire` or a number."""
    dtype = _common_dtype(function, operands, result.dtype)
    if function in _LOGIC or (function in _BITWISE and dtype == np.bool_):
        return w((_LOGIC | _BITWISE)[function], *(w.cast(each, bool) for each in operands))
    if function is np.clip and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        operands = [min(max(x, limits.min), limits.max) if type(x) is int else x for x in operands]
    leading = [w.cast(operands[0], bool)] if function is np.where else []
    # A number is rounded to the narrow dtype first, as NumPy rounds it.
    given = [x if isinstance(x, Wire) else w.cast(x, dtype) for x in operands[len(leading) :]]
    given, dtype = [w.cast(each, wide(dtype)) for each in given], wide(dtype)
    if dtype.kind != "f" and function in (np.isnan, np.isinf, np.isfinite):
        return w.expand(np.array(function is np.isfinite), result.shape)
    if function in _TESTS:
        return w(_TESTS[function], *given)
    name = _named(w, function, [*leading, *given], dtype)
    if name is not None:
        return w.cast(Wire(name, Spec(result.shape, dtype)), result.dtype)
    if function not in _FORMULAS:
        raise NoForm(f"ONNX has no node for {function.__name__}")
    return Rewritten(_FORMULAS[function], [x if isinstance(x, Wire) else x[()] for x in given])


def _named(w: Builder, function: Any, given: Sequence[Any], dtype: DType) -> str | None:
    if dtype.kind != "f" and function in (np.floor, np.ceil, np.trunc, np.rint):
        return w("Identity", *given)
    if dtype.kind != "f" and function in (np.remainder, np.floor_divide, np.fmod):
        return _divided(w, function, *given, dtype=dtype)
    if function is np.clip and not (given[1].ndim or given[2].ndim):
        return w("Clip", *given)
    if function in _BITWISE or function is np.where:
        return w("Where" if function is np.where else f"Bitwise{_BITWISE[function]}", *given)
    if function in _NODES and dtype.kind not in _REFUSED_KINDS.get(function, ""):
        return w(_NODES[function], *given, fmod=1 if function is np.fmod else None)
    return None


def _divided(w: Builder, function: Any, a: Any, b: Any, *, dtype: DType) -> str:
    """NumPy gives 0 for an integer over 0, where other engines stop."""
    is_zero = w("Equal", b, zero := np.zeros((), dtype))
    b = w("Where", is_zero, zero + 1, b)
    if function is np.fmod:
        return w("Sub", a, w("Mul", w("Div", a, b), b))
    rest = w("Mod", a, b)
    return (
        rest
        if function is np.remainder
        else w("Where", is_zero, zero, w("Div", w("Sub", a, rest), b))
    )


@writes(numpy_elementwise)
def _elementwise(w: Builder, result: Spec, *arrays: Wire, function: Any, numbers: Any) -> Any:
    return applied(w, result, function, operands_of(arrays, numbers))


@writes(unary.relu)
def _relu(w: Builder, result: Spec, data: Wire) -> Any:
    return w("Relu", data) if data.dtype.kind == "f" else applied(w, result, np.maximum, [data, 0])


for _row in unary.TABLE.values():
    if _row.ufunc:
        writes(_row.op)(lambda w, result, x, function=_row.ufunc: applied(w, result, function, [x]))
