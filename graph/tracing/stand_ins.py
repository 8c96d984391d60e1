"""The base of all that a traced function holds in place of a real object."""

import operator
from collections.abc import Callable
from contextvars import ContextVar
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from opswitch.runtime.callers import in_users_code

#: The ufuncs behind Python's operators, by the names that their special methods have.
BINARY: dict[str, np.ufunc] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "matmul": np.matmul},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
}
COMPARISONS: dict[str, np.ufunc] = {
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal},
}
UNARY: dict[str, np.ufunc] = {
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}
_OTHERS = ("getitem", "setitem", "delitem", "contains", "index")

#: While a library treats stand-ins as lazy arrays, the traced arguments of its call.
lazy_arguments: ContextVar[tuple[Any, ...]] = ContextVar("opswitch.lazy_arguments", default=())


class StandIn:
    __slots__ = ()

    def plain_class(self) -> type:
        """The class of what the plain call would have here."""
        raise NotImplementedError

    def as_operand(self) -> Any:
        """What NumPy or an operator is to get for it."""
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance` answer as in the plain call, but not to the engine."""
        return self.plain_class() if in_users_code.get() else type(self)


def is_stand_in(value: object) -> bool:
    return issubclass(type(value), StandIn)


def operand(value: Any) -> Any:
    return value.as_operand() if is_stand_in(value) else value


def innermost(value: Any) -> Any:
    """What a value stands for, through any number of tapes."""
    while "primal" in getattr(value, "__dict__", ()):
        value = value.primal
    return value


def array_namespace(api_version: str | None) -> ModuleType:
    """It is imported late, as it is built on the stand-ins. NumPy says which versions there are."""
    np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]
    return import_module("opswitch.graph.tracing.array_api").namespace  # type: ignore[no-any-return]


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: function(other, self)


#: Python's operators, by the names of their special methods.
OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        f"__{x}__": getattr(operator, f"__{x}__") for x in (*BINARY, *COMPARISONS, *UNARY, *_OTHERS)
    },
    **{f"__i{x}__": getattr(operator, f"__i{x}__") for x in BINARY},
    **{f"__r{x}__": _reflected(getattr(operator, f"__{x}__")) for x in BINARY},
    **{"__divmod__": divmod, "__rdivmod__": _reflected(divmod), "__round__": round},
}
#: The special methods that must give one of Python's own values.
CONVERSIONS: dict[str, Callable[..., Any]] = {
    f"__{each.__name__}__": each
    for each in (bool, int, float, complex, str, repr, format, hash, len, bytes)
}
