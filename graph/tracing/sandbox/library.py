"""The values and callables that a traced function may hold as they are, with no copy.

What is neither listed here nor served in `serving` is copied and followed, or is a break.
"""

import builtins
import collections
import copy
import dis
import functools
import math
import re
import sys
from collections.abc import Mapping
from enum import Enum
from types import (
    BuiltinFunctionType,
    CodeType,
    EllipsisType,
    FunctionType,
    GenericAlias,
    MethodDescriptorType,
    MethodType,
    NoneType,
    NotImplementedType,
    SimpleNamespace,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from opswitch.dispatch.operator import Operator
from opswitch.graph.tracing.stand_ins import is_stand_in
from opswitch.runtime import special
from opswitch.runtime.callers import is_installed, package_of

_VALUES = frozenset([
    NoneType, EllipsisType, NotImplementedType, bool, int, float, complex, str, bytes, range,
    GenericAlias, UnionType,
])  # fmt: skip
_BUILTINS = """abs all any ascii bin bool bytearray bytes chr classmethod complex delattr dict
divmod enumerate filter float format frozenset getattr hash hex int issubclass iter list
map max min next object oct ord pow property range repr reversed round set setattr slice
sorted staticmethod str sum super tuple vars zip"""
# These reach their arguments only through special methods, which stand-ins have too.
_TRANSPARENT = [
    *(getattr(builtins, name) for name in _BUILTINS.split()),
    *(collections.OrderedDict, collections.defaultdict, collections.deque, SimpleNamespace),
    *(functools.partial, functools.reduce, copy.copy, copy.deepcopy, *_VALUES, FunctionType),
    *(np.ndarray, np.dtype, np.finfo, np.iinfo, np.errstate),
]
_TRANSPARENT_IDS = frozenset(map(id, _TRANSPARENT))
_TRANSPARENT_MODULES = ("itertools", "operator", "_operator", "_bisect", "_heapq", "cmath")
_TYPING = ("typing", "numpy._typing", "numpy.typing")
_EFFECTS = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "IMPORT_NAME")
# These take stand-ins as they are.
_TRANSFORMS = (
    "opswitch.graph.gradients.transforms",
    "opswitch.graph.gradients.pullback",
    "opswitch.graph.compile.compiled",
)


def _module_of(value: Any) -> str:
    if type(value) is FunctionType:
        return str(value.__globals__.get("__name__"))
    return str(getattr(value, "__module__", None) if callable(value) else type(value).__module__)


def unbound(
    function: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] = {}
) -> tuple[Any, tuple[Any, ...], Mapping[str, Any]]:
    """The same call, of what is behind any partials and bound methods."""
    if type(function) is functools.partial:
        return unbound(function.func, (*function.args, *args), {**function.keywords, **kwargs})
    if type(function) is MethodType:
        return unbound(function.__func__, (function.__self__, *args), kwargs)
    return function, args, kwargs


def is_engines(function: Any) -> bool:
    kind = type(function := unbound(function)[0])
    module = _module_of(function) if kind is FunctionType else kind.__module__
    return package_of(module) == "opswitch" and not is_stand_in(function)


def takes_stand_ins(value: Any) -> bool:
    """Whether it is `vjp`, a compiled function or the like, which follow a function themselves."""
    return (
        _module_of(value) if type(value) is FunctionType else type(value).__module__
    ) in _TRANSFORMS


def holds_state(value: Any) -> bool:
    """Whether a transparent object, if the function made it, belongs to that one call."""
    return type(value) is np.errstate or (
        takes_stand_ins(value) and type(value) is not FunctionType
    )


def is_part_of_the_engine(fn: Any) -> bool:
    """Whether it is a function that the engine traces for itself, such as a file's network."""
    is_public = type(fn) is functools.partial or takes_stand_ins(fn) or isinstance(fn, Operator)
    return is_engines(fn) and not is_public


def is_value(value: Any) -> bool:
    """Whether it cannot change, and any equal one would do in its place."""
    kind: Any = type(value)
    if kind in _VALUES:
        return True
    if issubclass(kind, np.dtype):
        return value.metadata is None
    if issubclass(kind, np.generic):
        return not issubclass(kind, np.void)
    is_frozen = kind.__hash__ not in (None, object.__hash__) and not issubclass(kind, tuple)
    return is_frozen and kind.__module__.startswith(
        ("opswitch.storage.spec", "opswitch.graph.deriv")
    )


def is_transparent(value: Any) -> bool:
    """Whether the function may hold the very object, as it leads to no state and has no effect."""
    kind: Any = type(value)
    if id(value) in _TRANSPARENT_IDS or kind in (np.finfo, np.iinfo, np.errstate, re.Pattern):
        return True
    if issubclass(kind, type):
        if issubclass(value, Enum):
            return not _has_users_code(value) and all(_is_fixed(each.value) for each in value)
        if issubclass(value, BaseException):
            return not _has_users_code(value) and not any(map(_has_users_data, value.__mro__))
        is_data = issubclass(value, np.generic | np.dtype)
        return is_data or value.__module__ in (*_TRANSPARENT_MODULES, *_TRANSFORMS)
    if issubclass(kind, Enum):
        return is_transparent(kind)
    if kind is np.ufunc:
        return getattr(np, value.__name__, None) is value or special.key(value) is not value
    if kind in (MethodDescriptorType, WrapperDescriptorType):
        return is_transparent(value.__objclass__)
    if kind is BuiltinFunctionType:
        owner = value.__self__
        is_of_class = type(owner) is np.ufunc or isinstance(owner, type)
        return is_transparent(owner) if is_of_class else value.__module__ in _TRANSPARENT_MODULES
    is_field = kind.__name__ == "_tuplegetter" and kind.__module__.endswith("collections")
    is_model = takes_stand_ins(value) and not issubclass(kind, functools.partial)
    return is_field or is_model or kind.__module__.startswith(_TYPING)


def _is_fixed(value: Any) -> bool:
    return (
        all(map(_is_fixed, value))
        if type(value) is tuple
        else is_value(value) or type(value) is object
    )


def _has_users_data(kind: type) -> bool:
    path = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_users = kind.__module__ != "builtins" and package_of(kind.__module__) != "opswitch"
    return is_users and not is_installed(path) and any(name[:2] != "__" for name in vars(kind))


def _has_users_code(kind: type) -> bool:
    """Enums and exceptions cannot be copied, so their methods could not be followed."""
    own = [getattr(x, "fget", x) for base in kind.__mro__ for x in vars(base).values()]
    functions = [x for x in (getattr(x, "__func__", x) for x in own) if type(x) is FunctionType]
    users = [x for x in functions if not (is_installed(x.__code__.co_filename) or is_engines(x))]
    return not all(issubclass(kind, Enum) and _reads_only(kind, each) for each in users)


def _reads_only(kind: type, method: FunctionType) -> bool:
    """Whether it stores nothing, and names nothing but its class and Python's pure functions."""
    if method.__closure__ or any(type(each) is CodeType for each in method.__code__.co_consts):
        return False
    steps, known = [*dis.get_instructions(method)], vars(builtins) | method.__globals__
    named = [known.get(each.argval) for each in steps if each.opname == "LOAD_GLOBAL"]
    has_effects = any(x.opname in _EFFECTS for x in steps) or setattr in named
    return not has_effects and all(
        x is kind or x is math or x is isinstance or id(x) in _TRANSPARENT_IDS for x in named
    )


def is_users_module(module: object, path: str, traced_package: str) -> bool:
    """The package of the traced function counts as the user's, even if it is installed."""
    package = package_of(module)
    return package != "opswitch" and (package == traced_package or not is_installed(path))
