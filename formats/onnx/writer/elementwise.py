"""Element-wise functions as ONNX nodes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opswitch.formats.onnx.writer.builder import (
    Builder,
    NoForm,
    Rewritten,
    Wire,
    element_type,
    writes,
)
from opswitch.operators.define.checks import DType
from opswitch.operators.define.decompositions import decomposition_of
from opswitch.operators.primitives.elementwise import dtype_or_weak, numpy_elementwise, operands_of
from opswitch.runtime import special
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
    **{special.erf: "Erf", np.fmod: "Mod"},
}
_NOT_IN_FLOAT64 = {
    *(np.sinh, np.cosh, np.arcsinh, np.arccosh, np.arctanh, special.erf),
    *(np.tan, np.arctan, np.arcsin, np.arccos),
}
_OF_INTEGERS: dict[Any, Any] = {
    **{np.fmax: np.maximum, np.fmin: np.minimum, np.negative: lambda x: 0 - x},
    **{function: decomposition_of(function) for function in (np.power, np.fmod)},
}


def _quick_ndtr(x: Any) -> Any:
    """Inside a network this is close enough, and engines fuse it. See `uses.py`."""
    return (1 + special.erf(x / math.sqrt(2))) / 2


def wide(dtype: DType) -> DType:
    """The dtype to compute in. Other engines have few kernels for the narrow ones."""
    if dtype.itemsize < 4:
        return np.dtype(np.float32 if dtype.kind == "f" else np.int32)
    return np.dtype(np.int64) if dtype == np.uint32 else dtype


def wrapping(dtype: DType) -> DType:
    """The same for adding, multiplying and moving, which signed integers do bit for bit."""
    return np.dtype(np.int64) if dtype == np.uint64 else wide(dtype)


def _common_dtype(function: Any, operands: Sequence[Any], result: DType) -> DType:
    if result != np.bool_ or not isinstance(function, np.ufunc):
        return result
    return function.resolve_dtypes((*map(dtype_or_weak, operands), None))[0]


def _compared_across_signs(function: np.ufunc, a: Any, b: Any) -> Any:
    """A comparison of signed integers with unsigned ones, which no one dtype holds."""
    is_settled, outcome = (
        (a < 0, function(0, 1)) if a.dtype.kind == "i" else (b < 0, function(1, 0))
    )
    unsigned = function(a.astype(np.uint64), b.astype(np.uint64))
    return unsigned | is_settled if outcome else unsigned & ~is_settled


def _compared_across_dtypes(w: Builder, result: Spec, function: Any, operands: Any) -> Any:
    """NumPy compares integers rightly where no one dtype holds both. None for other operands."""
    dtypes: list[Any] = [x.dtype for x in operands if isinstance(x, Wire | np.generic)]
    if any(each.kind not in "iu" for each in dtypes):
        return None
    if len(dtypes) == 2 and np.result_type(*dtypes).kind == "f":
        return Rewritten(partial(_compared_across_signs, function), operands)
    limits = np.iinfo(dtypes[0] if dtypes else np.int64)
    if any(type(x) is int and not limits.min <= x <= limits.max for x in operands):
        outcome = function(*(x if type(x) is int else dtypes[0].type(0) for x in operands))
        return w.expand(np.array(outcome), result.shape)
    return None


def applied(w: Builder, result: Spec, function: Any, operands: Sequence[Any]) -> Any:
    """Each operand is a `Wire` or a number."""
    if function in _LOGIC or (function in _BITWISE and result.dtype == np.bool_):
        return w((_LOGIC | _BITWISE)[function], *(w.cast(each, bool) for each in operands))
    is_comparison = (function in _TESTS or function is np.not_equal) and len(operands) == 2
    if is_comparison and (found := _compared_across_dtypes(w, result, function, operands)):
        return found
    dtype = _common_dtype(function, operands, result.dtype)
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
    if function is special.expit and w.use.is_gate and dtype == np.float32:
        return w.cast(Wire(w("Sigmoid", *given), Spec(result.shape, dtype)), result.dtype)
    if formula := _preferred_formula(w, function, dtype):
        name = None
    else:
        name = _named(w, function, [*leading, *given], dtype)
        formula = decomposition_of(function)
    if name is not None:
        return w.cast(Wire(name, Spec(result.shape, dtype)), result.dtype)
    if formula is None:
        raise NoForm(f"ONNX has no node for {function.__name__} of {result.dtype}")
    return Rewritten(formula, [x if isinstance(x, Wire) else x[()] for x in given])


def _preferred_formula(w: Builder, function: Any, dtype: DType) -> Callable[..., Any] | None:
    """ONNX Runtime raises integers to a power in floats, and lacks many nodes for float64."""
    if dtype.kind != "f":
        return _OF_INTEGERS.get(function)
    if dtype == np.float64:
        return decomposition_of(function) if function in _NOT_IN_FLOAT64 else None
    return _quick_ndtr if function is special.ndtr and w.use.is_gate else None


def _named(w: Builder, function: Any, given: Sequence[Any], dtype: DType) -> str | None:
    if dtype.kind != "f" and function in (np.floor, np.ceil, np.trunc, np.rint):
        return w("Identity", *given)
    if dtype.kind != "f" and function in (np.remainder, np.floor_divide):
        return _divided(w, function, *given, dtype=dtype)
    if function is np.clip and not any(isinstance(x, Wire) or np.isnan(x) for x in given[1:]):
        return w("Clip", *given)
    if function is np.maximum and dtype.kind == "f" and _is_zero(given[1]):
        return w("Relu", given[0])
    if function is np.where:
        return _chosen(w, *given, dtype=dtype)
    if function in _BITWISE:
        return w(f"Bitwise{_BITWISE[function]}", *given)
    if function in _NODES and (dtype.kind == "f" or function is not np.reciprocal):
        return w(_NODES[function], *given, fmod=1 if function is np.fmod else None)
    return None


def _is_zero(operand: Any) -> bool:
    return not isinstance(operand, Wire) and bool(operand == 0)


def _chosen(w: Builder, condition: Any, a: Any, b: Any, *, dtype: DType) -> str:
    """ONNX Runtime's Where takes no uint64, and turns -0 into 0 in its first choice."""

    def may_be_minus_zero(x: Any) -> bool:
        return isinstance(x, Wire) or bool(x == 0 and np.signbit(x))

    if dtype == np.uint64:
        name = w("Where", condition, w.cast(a, np.int64), w.cast(b, np.int64))
        return w("Cast", name, to=element_type(dtype))
    if dtype.kind != "f" or w.use.is_summed or not may_be_minus_zero(a):
        return w("Where", condition, a, b)
    # ONNX Runtime would remove a Not here, and swap the two choices back.
    opposite, one = w("Xor", condition, np.True_), np.ones((), dtype)
    if not may_be_minus_zero(b):
        return w("Where", opposite, b, a)
    return w("Mul", w("Where", opposite, one, a), w("Where", condition, one, b))


def _divided(w: Builder, function: Any, a: Any, b: Any, *, dtype: DType) -> str:
    """Other engines stop at an integer over 0, and at the least one over -1."""
    zero, one = np.zeros((), dtype), np.ones((), dtype)

    def as_number(flags: str) -> str:
        return w("Cast", flags, to=element_type(dtype))

    divisor, is_unsafe = b, None
    if isinstance(b, Wire) or int(b) in (0, -1):
        is_unsafe = w("Equal", b, zero)
        is_unsafe = w("Or", is_unsafe, w("Equal", b, -one)) if dtype.kind == "i" else is_unsafe
        divisor = w("Add", b, w("Mul", as_number(is_unsafe), w("Sub", one, b)))
    rest = w("Mod", a, divisor)
    if function is np.remainder:
        return rest
    quotient = w("Div", a, divisor)
    if dtype.kind == "i":
        is_negative = w("Xor", w("Less", a, zero), w("Less", divisor, zero))
        was_rounded_up = w("And", is_negative, w("Not", w("Equal", rest, zero)))
        quotient = w("Sub", quotient, as_number(was_rounded_up))
    if is_unsafe is None:
        return quotient
    # For a divisor of 0 or -1, NumPy's integer quotient equals the product.
    return w("Mul", quotient, w("Add", one, w("Mul", as_number(is_unsafe), w("Sub", b, one))))


@writes(numpy_elementwise)
def _elementwise(w: Builder, result: Spec, *arrays: Wire, function: Any, numbers: Any) -> Any:
    return applied(w, result, function, operands_of(arrays, numbers))
