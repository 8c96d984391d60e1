"""The path of each NumPy call that has a traced argument."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.tracing.lowering import (  # noqa: F401 - each fills the table
    arrays,
    expansions,
    matmul,
    matrices,
    ragged,
    reductions,
    scans,
    subscripts,
    ufuncs,
    unlowered,
)
from opswitch.graph.tracing.lowering.parameters import by_rule, with_out_by_name
from opswitch.graph.tracing.lowering.table import (
    LOWERINGS,
    as_mask,
    leaves_of,
    mapped,
    mapped_call,
    writable,
)
from opswitch.graph.tracing.scalars import Lowered
from opswitch.runtime.errors import InvalidType, TracingError


def lowering(value: hooks.Traced, function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: lowered(value, function, args, kwargs)


def lowered(value: hooks.Traced, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`value` is the argument that NumPy has handed the call to."""
    leaves = [*leaves_of((args, *kwargs.values()))]
    if not any(isinstance(leaf, Lowered) for leaf in leaves):
        return arrays.created_like(value, function, *args, **kwargs)
    if any(type(leaf) is unlowered.Deferred for leaf in leaves):
        return unlowered.with_deferred(function, args, kwargs)
    if any(issubclass(type(leaf), np.dtype) and leaf.metadata for leaf in leaves):
        raise TracingError("it gives an array a dtype with metadata")
    args, kwargs = with_out_by_name(function, args, kwargs)
    out = kwargs.pop("out", None)
    if any(map(matrices.is_matrix, leaves)):
        return matrices.lowered(function, *args, out=out, **kwargs)
    if any(type(leaf) is np.ndarray for leaf in leaves):
        trace = hooks.trace_for(leaves) or value.recorder

        def kept(leaf: Any) -> Any:
            return trace.kept(leaf) if type(leaf) is np.ndarray else leaf

        args, kwargs = mapped_call(kept, args, kwargs)
    function, args = ufuncs.behind_operator(function, args)
    if out is None or out is ...:
        result = _result(function, args, kwargs)
        return result if out is None else mapped(arrays.as_ndarray, result)
    targets = out if isinstance(out, tuple) else (out,)
    found = _into([x if x is None else writable(x) for x in targets], function, args, kwargs)
    if function is np.dot and not out.ndim:
        return out[()]
    return found[0] if len(found) == 1 else tuple(found)


def _result(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = _lowered_by_rule(function, args, kwargs)
    if result is NotImplemented and ragged.in_region():
        result = expansions.expanded(function, args, kwargs)
    return unlowered.as_one_step(function, args, kwargs) if result is NotImplemented else result


def _lowered_by_rule(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    rule = LOWERINGS.get(function)
    # These calls are the most frequent, and have nothing to match.
    if rule is subscripts.read or rule is subscripts.assign:
        return rule(*args)
    if rule is None and type(function) is np.ufunc:
        if not kwargs:
            return ufuncs.called(function, *args)
        rule, args = ufuncs.called, (function, *args)
    elif isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        rule, args = LOWERINGS.get(f"ufunc.{function.__name__}"), (owner, *args)
    return by_rule(rule, function, args, kwargs) if rule else NotImplemented


def _into(targets: list[Any], function: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Computing and then storing keeps fusion and gradients, where that is all that `out` means."""
    is_ufunc = type(function) is np.ufunc and not function.signature
    is_plain = is_ufunc and not kwargs and len(targets) == 1
    if is_plain and ufuncs.wrote_directly(targets[0], function, args):
        return targets
    is_elementwise = is_ufunc or ufuncs.is_made_of_one(function)
    if function in (np.concatenate, np.stack) and kwargs.get("dtype") is not None:
        raise InvalidType(f"{function.__name__} takes either out= or dtype=, and got both")
    if "where" not in kwargs:
        result = _result(function, args, kwargs)
    elif (result := _lowered_by_rule(function, args, kwargs)) is NotImplemented:
        return unlowered.with_out(targets, function, args, kwargs)
    pairs = list(zip(targets, result if len(targets) > 1 else [result], strict=True))
    written = [(target, each) for target, each in pairs if target is not None]
    casting = kwargs.get("casting", "same_kind")
    casts = is_elementwise or function in (np.matmul, np.concatenate)
    for target, each in written:
        can_cast = np.can_cast(each.dtype, target.dtype, casting if casts else "no")
        if is_elementwise and not can_cast:
            raise InvalidType(
                f"a result of {each.dtype} cannot be written to an array of {target.dtype}"
            )
        if each.ndim > target.ndim:
            raise TracingError(
                f"out= must have the result's shape, {each.shape}, got {target.shape}"
            )
        broadcasts = is_elementwise and len(targets) == 1
        if not can_cast or not (broadcasts or each.shape == target.shape):
            # A reduction, for one, then accumulates in the dtype of `out`.
            return unlowered.with_out(targets, function, args, kwargs)
    mask = kwargs.get("where", True) if is_elementwise else True
    if len(written) > 1 and isinstance(mask, Lowered):
        mask = as_mask(mask).copy()  # It may be a view of the first target.
    for target, each in written:
        subscripts.copy_to(target, each, "unsafe", mask)
    return [each if target is None else target for target, each in pairs]
