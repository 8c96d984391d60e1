"""Element-wise functions."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from opswitch.graph.tracing.lowering.table import as_array, lowers, scalar_if_0d
from opswitch.graph.tracing.scalars import Number, plain
from opswitch.operators.primitives.elementwise import (
    NUMBER,
    Function,
    apply,
    dtype_or_weak,
    numpy_number,
)
from opswitch.storage import Tensor
from opswitch.storage.lengths import lifted
from opswitch.storage.spec import broadcast_shapes

_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
# What an array's `**` calls for these exponents. The square root differs from a power at -inf.
_POWERS = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal}


def behind_operator(function: Any, args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """The ufunc that `*` or `**` calls for arrays, with its operands."""
    if function is operator.mul:
        return np.multiply, args
    if function is not operator.pow:
        return function, args
    base, exponent = args = args[0], lifted(args[1])
    if type(exponent) is Number and base.dtype == bool:
        # The square of bools has another dtype than their other powers.
        exponent = exponent.bake_in()
        args = base, exponent
    if type(exponent) in (int, float) and exponent in _POWERS and base.kind is not np.generic:
        ufunc, empty = _POWERS[exponent], np.empty(0, base.dtype)
        with suppress(ValueError):
            is_same = (empty**exponent).dtype == ufunc(empty).dtype
            if is_same and (base.dtype.kind in "fc" or ufunc is np.square):
                return ufunc, [base]
    return np.power, args


def _dtype_or_weak(operand: Any) -> Any:
    return dtype_or_weak(plain(operand))


def _operands(function: Function, given: Sequence[Any]) -> list[Any]:
    """Numbers stay numbers, for NumPy itself to promote, unless they change between calls."""
    operands = [lifted(x) if isinstance(x, NUMBER) else as_array(x) for x in given]
    return [
        _changing(function, operands, at) if type(each) is Number else each
        for at, each in enumerate(operands)
    ]


def _changing(function: Function, operands: list[Any], at: int) -> Any:
    """An array without axes, in the dtype to which NumPy would convert the number."""
    number, kinds = operands[at], [*map(_dtype_or_weak, operands)]
    if isinstance(kinds[at], np.dtype):
        return numpy_number(value=number, dtype=kinds[at])
    with suppress(TypeError):
        if isinstance(function, np.ufunc):
            dtype = function.resolve_dtypes((*kinds, None))[at]
            # An integer compares rightly with an array whose dtype cannot hold it.
            is_widened = function in _COMPARISONS and dtype.kind in "iu"
            return numpy_number(value=number, dtype=np.dtype(np.int64) if is_widened else dtype)
        promoted = [plain(x) if isinstance(x, NUMBER) else x.dtype for x in operands]
        dtype = np.result_type(*promoted[function is np.where :])
        if dtype.kind == "f":
            return numpy_number(value=number, dtype=dtype)
    return number.bake_in()


def called(
    ufunc: np.ufunc, *given: Any, dtype: Any = None, where: Any = True, **others: Any
) -> Any:
    if others or ufunc.signature or ufunc.nout > 1:
        return NotImplemented
    if dtype is not None:
        given = tuple(x if isinstance(x, NUMBER) else as_array(x) for x in given)
        kinds, wanted = map(_dtype_or_weak, given), (*[None] * ufunc.nin, np.dtype(dtype))
        try:
            loop = ufunc.resolve_dtypes((*kinds, None), signature=wanted)
        except TypeError:
            # NumPy 2.0 takes some calls that it cannot resolve.
            return NotImplemented
        given = tuple(
            as_array(x, to).astype(to, copy=False) for x, to in zip(given, loop, strict=False)
        )
    result = apply(ufunc, *_operands(ufunc, given))
    # NumPy leaves the other elements uninitialised, so any value will do.
    return scalar_if_0d(
        result if where is True else apply(np.where, as_array(where), result, result.dtype.type(0))
    )


def wrote_directly(out: Tensor, ufunc: np.ufunc, given: Sequence[Any]) -> bool:
    """Compute into `out`, if the result has its shape and dtype."""
    operands = _operands(ufunc, given)
    shapes = [each.shape for each in operands if not isinstance(each, NUMBER)]
    try:
        dtype = ufunc.resolve_dtypes((*map(_dtype_or_weak, operands), None))[-1]
        fits = bool(shapes) and (dtype, broadcast_shapes(*shapes)) == (out.dtype, out.shape)
    except (TypeError, ValueError):
        return False
    if fits:
        apply(ufunc, *operands, out=out)
    return fits


@lowers(np.where)
def _where(condition: Any, if_true: Any, if_false: Any) -> Tensor:
    return apply(np.where, *_operands(np.where, (as_array(condition), if_true, if_false)))


@lowers(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if low is not None and high is not None:
        return scalar_if_0d(apply(np.clip, *_operands(np.clip, (as_array(a), low, high))))
    if as_array(a).dtype.kind != "f" or (low is None and high is None):
        return NotImplemented
    return np.minimum(a, high) if low is None else np.maximum(a, low)


@lowers(np.nan_to_num)
def _nan_to_num(x: Any, copy: Any = True, *args: Any, **options: Any) -> Any:
    if copy:
        return NotImplemented
    if x.kind is np.generic:
        return np.nan_to_num(x, True, *args, **options)
    x[...] = np.nan_to_num(x, True, *args, **options)
    return x


lowers("clip")(lambda a, min=None, max=None: np.clip(a, min, max))
lowers(np.divmod)(lambda a, b: (np.floor_divide(a, b), np.remainder(a, b)))


@lowers("ufunc.outer")
def _outer(ufunc: np.ufunc, a: Any, b: Any, *, dtype: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    return ufunc(a[(..., *[None] * b.ndim)], b, **({} if dtype is None else {"dtype": dtype}))


@lowers(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    choices = [*choicelist, default]
    if len(condlist) != len(choicelist) or any(as_array(x).dtype != bool for x in condlist):
        return NotImplemented
    dtype = np.result_type(
        *(plain(x) if isinstance(x, NUMBER) else as_array(x).dtype for x in choices)
    )
    if dtype.kind != "f":
        return NotImplemented
    result = as_array(default, dtype).astype(dtype)
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = np.where(condition, choice, result)
    return result
