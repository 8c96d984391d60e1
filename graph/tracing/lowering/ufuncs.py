"""Element-wise functions."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from opswitch.graph.tracing.lowering.numbers import as_dtype, kinds_of, operand_dtypes
from opswitch.graph.tracing.lowering.ragged import fitted_together, in_region
from opswitch.graph.tracing.lowering.subscripts import as_stored
from opswitch.graph.tracing.lowering.table import as_array, as_mask, lowers, scalar_if_0d
from opswitch.graph.tracing.scalars import Number, computed, is_unbounded, plain
from opswitch.graph.tracing.stand_ins import COMPARISONS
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

_COMPARISONS = tuple(COMPARISONS.values())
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
    operands = [
        _changing(function, operands, at) if type(each) is Number else each
        for at, each in enumerate(operands)
    ]
    return fitted_together(operands) if in_region() else operands


def _changing(function: Function, operands: list[Any], at: int) -> Any:
    """An array without axes, in the dtype to which NumPy would convert the number."""
    number, kinds = operands[at], [*map(_dtype_or_weak, operands)]
    if len(kinds_of(number) or ()) > 1:
        # `where` and `clip` promote their values as `maximum` does.
        all_kinds = [kinds_of(x) or [x.dtype] for x in operands]
        if isinstance(function, np.ufunc):
            return as_dtype(number, operand_dtypes(function, all_kinds)[at])
        other = all_kinds[0 if function is np.clip else 3 - at]
        return as_dtype(number, operand_dtypes(np.maximum, [all_kinds[at], other])[-1])
    if isinstance(kinds[at], np.dtype):
        return as_dtype(number, kinds[at])
    with suppress(TypeError):
        if isinstance(function, np.ufunc):
            dtype = function.resolve_dtypes((*kinds, None))[at]
            # An integer compares rightly with an array whose dtype cannot hold it.
            is_widened = function in _COMPARISONS and dtype.kind in "iu"
            return as_dtype(number, np.dtype(np.int64) if is_widened else dtype)
        promoted = [plain(x) if isinstance(x, NUMBER) else x.dtype for x in operands]
        dtype = np.result_type(*promoted[function is np.where :])
        if dtype.kind == "f" or number.run_time:
            return as_dtype(number, dtype)
    return number.bake_in()


def is_made_of_one(function: Any) -> bool:
    """Whether it is one call of a ufunc, whose `out` and `where` it passes on."""
    is_method = isinstance(getattr(function, "__self__", None), np.ufunc)
    return function is np.clip or (is_method and function.__name__ == "outer")


def called(ufunc: np.ufunc, *given: Any, dtype: Any = None, where: Any = True) -> Any:
    if ufunc.signature or ufunc.nout > 1:
        return NotImplemented
    if dtype is not None:
        given = tuple(x if isinstance(x, NUMBER) else as_array(x) for x in given)
        kinds, wanted = map(_dtype_or_weak, given), (*[None] * ufunc.nin, np.dtype(dtype))
        try:
            loop = ufunc.resolve_dtypes((*kinds, None), signature=wanted)
        except TypeError:
            # NumPy 2.0 takes some calls that it cannot resolve.
            return NotImplemented
        if ufunc not in _COMPARISONS:
            given = tuple(
                as_stored(x, to).astype(to, copy=False) for x, to in zip(given, loop, strict=False)
            )
    if where is not True:
        return _where_set(as_mask(where), ufunc, given)
    if _compares_with_any_integer(ufunc, given):
        return scalar_if_0d(_compared(ufunc, given))
    return scalar_if_0d(apply(ufunc, *_operands(ufunc, given)))


def _where_set(mask: Tensor, ufunc: np.ufunc, given: Sequence[Any]) -> Any:
    """NumPy computes nothing outside the mask, so no element there may raise or warn.

    It also leaves the result uninitialised there, so any value will do.
    """
    if ufunc in _COMPARISONS:
        return scalar_if_0d(apply(np.logical_and, mask, called(ufunc, *given)))
    operands = _operands(ufunc, given)
    for harmless in (1, 0.5):
        tried = [x if isinstance(x, NUMBER) else x.dtype.type(harmless) for x in operands]
        try:
            with np.errstate(all="raise"):
                zero = np.zeros_like(ufunc(*tried))[()]
        except (ArithmeticError, TypeError, ValueError):
            continue
        operands = [
            x if isinstance(x, NUMBER) else apply(np.where, mask, x, other)
            for x, other in zip(operands, tried, strict=True)
        ]
        return scalar_if_0d(apply(np.where, mask, apply(ufunc, *operands), zero))
    return NotImplemented


def _compares_with_any_integer(ufunc: np.ufunc, given: Sequence[Any]) -> bool:
    if ufunc not in _COMPARISONS or sum(map(is_unbounded, given)) != 1:
        return False
    return all(is_unbounded(x) or as_array(plain(x)).dtype.kind in "iu" for x in given)


def _compared(ufunc: np.ufunc, given: Sequence[Any]) -> Tensor:
    """An integer that the array's dtype cannot hold compares alike with all its elements."""
    at = int(is_unbounded(given[1]))
    number, array = given[at], as_array(given[1 - at])
    nearest = computed(partial(nearest_of_dtype, dtype=array.dtype), number)
    side = computed(partial(side_of_dtype, dtype=array.dtype), number)
    nearest, side = (numpy_number(value=x, dtype=plain(x).dtype) for x in (nearest, side))
    within, beyond = ((array, nearest), (0, side)) if at else ((nearest, array), (side, 0))
    return apply(np.where, side == 0, apply(ufunc, *within), apply(ufunc, *beyond))


def nearest_of_dtype(number: int, dtype: np.dtype[Any]) -> Any:
    limits = np.iinfo(dtype)
    return dtype.type(min(max(number, limits.min), limits.max))


def side_of_dtype(number: int, dtype: np.dtype[Any]) -> np.int8:
    """1 above the dtype's range, -1 below it, and 0 within."""
    limits = np.iinfo(dtype)
    return np.int8((number > limits.max) - (number < limits.min))


def wrote_directly(out: Tensor, ufunc: np.ufunc, given: Sequence[Any]) -> bool:
    """Compute into `out`, if the result has its shape and dtype."""
    if _compares_with_any_integer(ufunc, given):
        return False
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
def _clip(a: Any, *bounds: Any, where: Any = True, **named: Any) -> Any:
    """It neither warns nor raises, so the elements outside `where` may be computed too."""
    if named.keys() == {"a_min", "a_max"}:
        bounds = named["a_min"], named["a_max"]
    elif named.keys() <= {"min", "max"} and not bounds:
        bounds = named.get("min"), named.get("max")
    elif named:
        return NotImplemented
    a, (low, high) = as_array(a), bounds
    if where is not True:
        a = np.where(as_mask(where), a, a.dtype.type(0))
    if low is not None and high is not None:
        return scalar_if_0d(apply(np.clip, *_operands(np.clip, (a, low, high))))
    if a.dtype.kind != "f" or (low is None and high is None):
        return NotImplemented
    return np.minimum(a, high) if low is None else np.maximum(a, low)


@lowers(np.nan_to_num)
def _nan_to_num(x: Any, copy: Any = True, **options: Any) -> Any:
    if copy:
        return NotImplemented
    if getattr(x, "kind", np.generic) is np.generic:
        return np.nan_to_num(x, **options)
    x[...] = np.nan_to_num(x, **options)
    return x if x.ndim else x[()]


@lowers(np.divmod)
def _divmod(a: Any, b: Any, *, where: Any = True) -> Any:
    parts = tuple(called(each, a, b, where=where) for each in (np.floor_divide, np.remainder))
    return NotImplemented if any(each is NotImplemented for each in parts) else parts


@lowers("ufunc.outer")
def _outer(ufunc: np.ufunc, a: Any, b: Any, *, dtype: Any = None, where: Any = True) -> Any:
    a, b = as_array(a), as_array(b)
    spread = a[(..., *[None] * b.ndim)]
    if ufunc.nout > 1 and dtype is None and where is True:
        return ufunc(spread, b)
    return called(ufunc, spread, b, dtype=dtype, where=where)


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
    largest = max(map(as_array, condlist), key=np.ndim)
    if largest.ndim > 1 and not result.ndim:
        # NumPy's result is in C order, and that order wins where the layouts of operands differ.
        result = np.full_like(largest, result, dtype, "C")
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = np.where(condition, choice, result)
    return result
