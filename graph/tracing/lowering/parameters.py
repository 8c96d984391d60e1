"""Matching a call's arguments to NumPy's parameters by name, so that a rule can drop none.

A rule handles the parameters that it names. If a call sets any other, NumPy runs the call.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from inspect import Parameter, Signature, signature
from typing import Any

import numpy as np

# Methods, and the functions whose signatures NumPy 2.0 does not tell.
_WRITTEN_OUT: dict[Any, Callable[..., None]] = {
    "astype": lambda a, dtype, order="K", casting="unsafe", subok=True, copy=True: None,
    "compress": lambda a, condition, axis=None, out=None: None,
    np.dot: lambda a, b, out=None: None,
    np.concatenate: lambda arrays, /, axis=0, out=None, *, dtype=None, casting="same_kind": None,
    np.empty_like: np.zeros_like,
}
# Ufuncs, their methods and `clip` take these besides what their signatures show.
_UFUNC_DEFAULTS = {"where": True, "casting": "same_kind", "order": "K", "dtype": None}
# NumPy's marker for an argument that was left out.
_UNSET = signature(np.sum).parameters["initial"].default
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_of_rule = lru_cache(maxsize=None)(signature)


@lru_cache(maxsize=1024)
def _of_numpy(function: Any) -> Signature | None:
    """None for a ufunc or its method too: NumPy hands over all but their operands by name."""
    if function not in _WRITTEN_OUT and type(function) is not type(np.sum):
        return None
    try:
        return signature(_WRITTEN_OUT.get(function, function))
    except ValueError:
        return None


def with_out_by_name(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """The same call, with `out` and all that follows it as keywords."""
    if (known := _of_numpy(function)) is None or "out" not in known.parameters:
        return args, kwargs
    names = [name for name, each in known.parameters.items() if each.kind in _BY_POSITION]
    if "out" not in names or len(args) > len(names):
        return args, kwargs
    at = names.index("out")
    return args[:at], dict(**dict(zip(names[at:], args[at:], strict=False)), **kwargs)


def by_rule(
    rule: Callable[..., Any], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """What `rule` makes of a call of `function`, or NotImplemented if it lacks a parameter."""
    own, defaults = _of_rule(rule), _UFUNC_DEFAULTS
    try:
        if (known := _of_numpy(function)) is not None:
            args, kwargs = _with_options_by_name(known, args, kwargs)
            defaults = defaults | {name: each.default for name, each in known.parameters.items()}
        elif not isinstance(getattr(function, "__self__", function), np.ufunc):
            defaults = {}
        kwargs = {
            name: value
            for name, value in kwargs.items()
            if value is not _UNSET and (name in own.parameters or _matters(name, value, defaults))
        }
        own.bind(*args, **kwargs)
    except TypeError:
        return NotImplemented
    return rule(*args, **kwargs)


def _with_options_by_name(known: Signature, args: Any, kwargs: dict[str, Any]) -> Arguments:
    required, options = list[Any](), dict[str, Any]()
    for name, value in known.bind(*args, **kwargs).arguments.items():
        parameter = known.parameters[name]
        if parameter.kind is Parameter.VAR_POSITIONAL:
            required += value
        elif parameter.kind is Parameter.VAR_KEYWORD:
            options |= value
        elif parameter.kind is Parameter.POSITIONAL_ONLY or parameter.default is Parameter.empty:
            required.append(value)
        else:
            options[name] = value
    return tuple(required), options


def _matters(name: str, value: Any, defaults: Mapping[str, Any]) -> bool:
    """No subclass of ndarray reaches a rule, and no array on another device."""
    default = "cpu" if name == "device" and value is not None else defaults.get(name, _UNSET)
    is_default = type(value) is type(default) and value == default
    return not (is_default or (name == "subok" and type(value) is bool))
