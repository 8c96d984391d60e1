"""The path of each NumPy call that has a traced argument."""

import inspect
from functools import cache
from typing import Any

import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.tracing.lowering import (  # noqa: F401 - each fills the table
    arrays,
    matrices,
    products,
    reductions,
    steps,
    subscripts,
    ufuncs,
)
from opswitch.graph.tracing.lowering.table import LOWERINGS, leaves_of, mapped, writable
from opswitch.graph.tracing.scalars import Lowered
from opswitch.runtime.errors import InvalidType, TracingError

_signature = cache(inspect.signature)


def lowered(value: hooks.Traced, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`value` is the argument that NumPy has handed the call to."""
    leaves = [*leaves_of((args, *kwargs.values()))]
    if not any(isinstance(leaf, Lowered) for leaf in leaves):
        return arrays.created_like(value, function, *args, **kwargs)
    if any(type(leaf) is steps.Deferred for leaf in leaves):
        return steps.with_deferred(function, args, kwargs)
    if any(map(matrices.is_matrix, leaves)):
        return matrices.lowered(function, *args, **kwargs)
    out = kwargs.pop("out", None)
    if any(type(leaf) is np.ndarray for leaf in leaves):
        trace = hooks.trace_for(leaves) or value.recorder

        def kept(leaf: Any) -> Any:
            return trace.kept(leaf) if type(leaf) is np.ndarray else leaf

        args, kwargs = mapped(kept, args), {k: mapped(kept, v) for k, v in kwargs.items()}
    function, args = ufuncs.behind_operator(function, args)
    if out is None:
        return _result(function, args, kwargs)
    if isinstance(out, tuple) and len(out) > 1:
        raise TracingError(f"{function.__name__} cannot take out=; assign its results instead")
    return _into(writable(out[0] if isinstance(out, tuple) else out), function, args, kwargs)


def _result(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if type(function) is np.ufunc and function not in LOWERINGS:
        result = ufuncs.called(function, *args, **kwargs)
        return steps.as_one_step(function, args, kwargs) if result is NotImplemented else result
    lowering, given = LOWERINGS.get(function), args
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        lowering, given = LOWERINGS.get(f"ufunc.{function.__name__}"), (owner, *args)
    result = (
        lowering(*given, **kwargs)
        if lowering and _fits(lowering, given, kwargs)
        else NotImplemented
    )
    return steps.as_one_step(function, args, kwargs) if result is NotImplemented else result


def _fits(lowering: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if lowering is subscripts.read or lowering is subscripts.assign:
        return True
    try:
        _signature(lowering).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _into(out: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    is_elementwise = type(function) is np.ufunc and not function.signature
    if is_elementwise and not kwargs and ufuncs.wrote_directly(out, function, args):
        return out
    mask = kwargs.pop("where", True) if is_elementwise else True
    result = _result(function, args, kwargs)
    casts = type(function) is np.ufunc or function in (np.clip, "clip", np.concatenate)
    if not casts and result.dtype != out.dtype:
        # A reduction then accumulates in the dtype of `out`.
        steps.as_one_write(_with_out, (out, function, *args), kwargs)
        return out
    if not np.can_cast(result.dtype, out.dtype, kwargs.get("casting", "same_kind")):
        raise InvalidType(
            f"a result of {result.dtype} cannot be written to an array of {out.dtype}"
        )
    if result.ndim > out.ndim or (result.shape != out.shape and not (is_elementwise or casts)):
        raise TracingError(f"out= must have the result's shape, {result.shape}, got {out.shape}")
    subscripts.copy_to(out, result, "unsafe", mask)
    return out


def _with_out(out: Any, function: Any, /, *args: Any, **kwargs: Any) -> None:
    function(*args, **kwargs, out=out)
