"""A traced call of a NumPy function, also of one that NumPy would not hand to a stand-in."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.tracing.errors import in_engine
from opswitch.graph.tracing.known import KnownArray, applied, filled, traced_among
from opswitch.graph.tracing.lowering.calls import lowering
from opswitch.graph.tracing.lowering.numbers import is_run_time
from opswitch.graph.tracing.lowering.ragged import is_unknown_integer, length_of
from opswitch.graph.tracing.lowering.table import as_array, leaves_of, mapped
from opswitch.graph.tracing.scalars import Lowered, Number, concrete, plain
from opswitch.graph.tracing.stand_ins import operand
from opswitch.operators.primitives.elementwise import numpy_arange
from opswitch.storage.lengths import is_free

_CONVERT = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray, np.take)
_ASK_FOR_TYPES = (np.ndim, np.shape, np.size, np.iscomplexobj, np.isrealobj)


def numpy_call(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], convert: Callable[[Any], Any]
) -> Any:
    """`convert` gives what the function is to get for an argument, if any of them is traced."""
    call = function
    if function in _ASK_FOR_TYPES:
        args = tuple(map(plain, args))
    if function is np.arange and any(map(is_unknown_integer, args)) and not kwargs:
        return applied(None, _arange, args, {})
    is_new = function in (np.zeros, np.empty, np.ones, np.full) and "like" not in kwargs
    if is_new and (made := in_engine(_new_array, function, *args, **kwargs)) is not None:
        return applied(None, lambda: made, (), {})
    if any(map(is_run_time, leaves_of(args))) and not traced_among(args, kwargs):
        args = in_engine(_with_an_array, function, args)
    traced = traced_among(args, kwargs)
    if function in (np.empty, np.empty_like) and not traced:
        call = functools.partial(_cleared, function)
    elif function in _CONVERT and traced and "like" not in kwargs:
        call = lowering(traced[0], function)
    return applied(function, call, args, kwargs, convert=convert if traced else operand)


def _arange(*ends: Any) -> Any:
    start, stop = ends if len(ends) > 1 else (0, *ends)
    return numpy_arange(length=length_of(np.maximum(stop - start, 0))) + start


def _with_an_array(function: Any, args: Sequence[Any]) -> Any:
    """NumPy hands a call on only if an array is traced, and here only numbers are."""
    known = [each for each in leaves_of(args) if type(each) is KnownArray]
    for each in known[:1] if function not in _CONVERT else ():
        traced = hooks.trace_for(()).constant(each.as_operand())  # type: ignore[union-attr]
        return mapped(lambda x, each=each, traced=traced: traced if x is each else x, args)  # type: ignore[misc]
    if function not in _CONVERT and any(isinstance(x, np.generic) for x in leaves_of(args)):
        return args
    return mapped(lambda x: as_array(x) if type(x) is Number and x.run_time else x, args)


def _cleared(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Whatever an empty array held would become a constant of the graph."""
    made = function(*args, **kwargs)
    if type(made) is np.ndarray and not made.dtype.hasobject:
        return np.zeros_like(made)
    return made


def _new_array(function: Any, /, shape: Any, *args: Any, **kwargs: Any) -> Any:
    """It is traced from the start if its value is, or if a length is free. Otherwise None."""
    names = ["fill_value"] * (function is np.full) + ["dtype", "order"]
    options = {"fill_value": float(function is np.ones), **dict(zip(names, args, strict=False))}
    options |= kwargs
    value = operand(options["fill_value"])
    lengths = shape if isinstance(shape, tuple | list) else [shape]
    value = as_array(value) if is_run_time(value) else value
    is_traced, are_open = (
        isinstance(value, Lowered),
        [is_free(x) or is_unknown_integer(x) for x in lengths],
    )
    if not (is_traced or any(are_open)):
        return None
    lengths = tuple(
        length_of(x) if is_open else int(operand(x))
        for x, is_open in zip(lengths, are_open, strict=True)
    )
    dtype, order = operand(options.get("dtype")), options.get("order", "C")
    if is_traced:
        return np.full_like(value, value, dtype, order, shape=lengths)
    return filled(lengths, as_array(np.array(concrete(value), dtype)), order)
