"""The Array API namespace of traced arrays, and the calls of SciPy that go through it.

With `SCIPY_ARRAY_API=1`, SciPy has a second way through many functions, for *lazy* arrays. It never
looks at a value, so it is one graph. SciPy takes it for an array that is not NumPy's and that fails
to give a bool. It therefore runs outside the sandbox, in which stand-ins pass for ndarrays.
"""

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np

from opswitch.graph.tracing.errors import in_engine, tentative
from opswitch.graph.tracing.known import KnownArray, traced_among
from opswitch.graph.tracing.lowering.table import leaves_of, mapped
from opswitch.graph.tracing.numpy_calls import numpy_call
from opswitch.graph.tracing.scalars import concrete
from opswitch.graph.tracing.stand_ins import lazy_arguments, operand
from opswitch.operators.primitives.control import require
from opswitch.runtime import special
from opswitch.runtime.callers import package_of
from opswitch.runtime.scoping import Assigned
from opswitch.storage.lengths import example

# These ask only for dtypes and shapes.
_AS_THEY_ARE = "finfo iinfo isdtype can_cast result_type broadcast_shapes __array_namespace_info__"
_EXTENSIONS = ("linalg", "fft")
_PLAIN = (np.ndarray, np.generic, np.dtype, int, float, complex, str, NoneType)
# Without this mark a function may run and be wrong: `f_oneway` then ignores its axis.
_WORKS_UNDER_JIT = re.compile(r"^ *JAX +✅", re.MULTILINE)


class _Namespace(ModuleType):
    """NumPy 2 follows the standard, so this has its names. Their new arrays are stand-ins."""

    def __init__(self, name: str, module: ModuleType) -> None:
        super().__init__(name)
        self._module = module

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._module, name)
        if name in _EXTENSIONS:
            found = _Namespace(f"{self.__name__}.{name}", found)
        elif name in _AS_THEY_ARE.split():
            found = partial(_on_dtypes, found)
        elif callable(found) and not isinstance(found, type):
            found = _Function(found)
        setattr(self, name, found)
        return found


class _Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") in (None, "cpu"):
            kwargs.pop("device", None)
        result = numpy_call(self.__wrapped__, args, kwargs, operand)
        if not lazy_arguments.get():
            return result
        # `mapped` would make a plain tuple of a named one.
        return (
            result._make(map(_lazy, result))
            if hasattr(type(result), "_make")
            else mapped(_lazy, result)
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


def _on_dtypes(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*(x.dtype if traced_among([x], {}) else operand(x) for x in args), **kwargs)


def _lazy(value: Any) -> Any:
    """An ndarray or a NumPy scalar among traced arrays would be of another library to SciPy."""
    array = operand(value)
    if type(array) is np.ndarray or issubclass(type(array), np.generic):
        own = KnownArray(np.array(array))
        in_engine(own.make_traced, lazy_arguments.get())
        return own.as_operand()
    return array


def _sorted(function: Any, x: Any, /, *, descending: bool = False, **options: Any) -> Any:
    """The standard's sorts are stable unless they are told otherwise, and may descend."""
    options = options if "kind" in options else {"stable": True, **options}
    if not descending:
        return function(x, **options)
    axis = options.get("axis", -1)
    found = np.flip(function(np.flip(x, axis), **options), axis)
    return found if function is np.sort else x.shape[axis] - 1 - found


def _isnan(x: Any, /) -> Any:
    """SciPy 1.18 branches on whether a sample's maximum is NaN, even for a lazy array."""
    if lazy_arguments.get() and traced_among([x], {}) and not x.ndim:
        in_engine(_require_no_nan, [operand(x)])
        return KnownArray(np.array(False))
    return _Function(np.isnan)(x)


class _Special:
    """SciPy looks here before it converts the arguments of a special function to ndarrays."""

    def __getattr__(self, name: str) -> Any:
        return _Function(getattr(special, name))


namespace = _Namespace("opswitch.array_api", np)
vars(namespace).update(
    special=_Special(),
    isnan=_isnan,
    sort=_Function(partial(_sorted, np.sort)),
    argsort=_Function(partial(_sorted, np.argsort)),
)


def takes_lazy_arrays(function: Any) -> bool:
    """A table in its docstring says so. SciPy wraps its ufuncs only if the switch is on."""
    if type(function) is not FunctionType or package_of(function.__module__) != "scipy":
        return False
    is_on = inspect.isfunction(getattr(sys.modules.get("scipy.special"), "erf", None))
    return is_on and bool(_WORKS_UNDER_JIT.search(function.__doc__ or ""))


def lazily(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """NotImplemented if it needs a value, or gets an object whose use might have an effect."""
    leaves = leaves_of((args, *kwargs.values()))
    if not all(isinstance(x, _PLAIN) or traced_among([x], {}) for x in leaves):
        return NotImplemented
    traced = traced_among(args, kwargs)
    # SciPy's two ways give results of different shapes for some empty arrays.
    if any(0 in example(each.spec.shape) for each in traced):
        return NotImplemented
    with Assigned(lazy_arguments, tuple(traced)), tentative():
        try:
            given, named = mapped(_argument, (args, [*kwargs.values()]))
            options = dict(zip(kwargs, named, strict=True))
            if "nan_policy" in inspect.signature(function).parameters:
                in_engine(_require_no_nan, traced_among(given, options))
                if options.get("nan_policy") in ("propagate", "omit", "raise"):
                    del options["nan_policy"]
            return function(*given, **options)
        except Exception:
            return NotImplemented


def _require_no_nan(arrays: Sequence[Any]) -> None:
    """SciPy applies its policy only to an array that it can read, so the graph gives up on NaN."""
    for each in arrays:
        if each.dtype.kind in "fc":
            require(~np.isnan(each).any())


def _argument(value: Any) -> Any:
    return _lazy(value) if type(value) is KnownArray else concrete(operand(value))
