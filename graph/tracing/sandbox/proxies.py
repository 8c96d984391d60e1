"""What stands in for the things that are not copied: modules, libraries' functions and the rest."""

import builtins
import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from opswitch.graph.tracing.known import applied, traced_among
from opswitch.graph.tracing.sandbox.classes import plain_class, real_class
from opswitch.graph.tracing.sandbox.script import Place
from opswitch.graph.tracing.stand_ins import CONVERSIONS, OPERATORS, StandIn, is_stand_in
from opswitch.runtime.callers import in_users_code

if TYPE_CHECKING:
    from opswitch.graph.tracing.sandbox.entering import Sandbox

_BOUND_ON_ACCESS = (FunctionType, type(functools.cache(print)))


class Proxy(StandIn):
    """It has no `__dict__`, in which a store could be lost."""

    __slots__ = ("_place", "_sandbox", "stands_for")
    stands_for: Any
    _sandbox: "Sandbox"
    _place: Place

    def __init__(self, sandbox: "Sandbox", place: Place, **more: Any) -> None:
        fields = {"stands_for": place.value, "_sandbox": sandbox, "_place": place, **more}
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return repr(self.stands_for)

    def plain_class(self) -> type:
        return type(self.stands_for)

    def __instancecheck__(self, instance: Any) -> bool:
        return issubclass(plain_class(instance), self.stands_for)

    def __subclasscheck__(self, kind: Any) -> bool:
        return issubclass(
            kind.stands_for if is_stand_in(kind) else real_class(kind), self.stands_for
        )

    def __deepcopy__(self, memo: object = None) -> Any:
        return self

    __copy__ = __deepcopy__


class _Union(tuple[Any, ...]):
    """`A | B` of classes, as `isinstance` takes it."""

    def __or__(self, other: Any) -> "_Union":
        return _Union([*self, type(None) if other is None else other])

    __ror__ = __or__


class Routine(Proxy):
    """A function or class of a library. `serve` knows what a call of it means to a trace."""

    __slots__ = ("serve_call",)
    serve_call: Callable[..., Any]

    def __or__(self, other: Any) -> Any:
        return _Union([self]) | other

    __ror__ = __or__

    def as_operand(self) -> Any:
        return self.stands_for

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.serve_call(self._sandbox, self._place, *args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_bound = instance is not None and type(self.stands_for) in _BOUND_ON_ACCESS
        return MethodType(self, instance) if is_bound else self

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.stands_for, name)
        return found if type(found) is str else self._sandbox.foreign(Place(found))


class Foreign(Proxy):
    """An object or a function about which nothing is known. Any use of it runs outside.

    If it `is_own`, the function has made it from known values, and using it has no other effect.
    """

    __slots__ = ("break_cause", "is_own")
    is_own: bool
    break_cause: str

    def as_operand(self) -> Any:
        return self.stands_for if self.is_own else self._sandbox.foreign_operand(self)

    def run_with(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_own and not traced_among(args, kwargs):
            return self._sandbox.as_own(applied(None, function, args, kwargs))
        return self._sandbox.run_outside(self.break_cause, function, *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run_with(operator.call, self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and (not in_users_code.get() or name.startswith("__array")):
            raise AttributeError(name)
        return self.run_with(getattr, self, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.as_operand(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return self.run_with(getattr(ufunc, method), *inputs, **kwargs)

    def __deepcopy__(self, memo: object = None) -> Any:
        return self.run_with(copy.deepcopy, self)

    def __copy__(self, memo: object = None) -> Any:
        return self.run_with(copy.copy, self)


def _special(name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: getattr(type(self), name)(self, *args, **kwargs)


def _define(name: str, function: Callable[..., Any]) -> None:
    setattr(
        Foreign,
        name,
        lambda self, /, *args, **kwargs: self.run_with(function, self, *args, **kwargs),
    )


_SPECIAL = "__enter__ __exit__ __get__ __set__ __delete__"
for _name, _function in {
    **OPERATORS,
    **CONVERSIONS,
    **{f"__{each.__name__}__": each for each in (iter, next, reversed, setattr, delattr)},
    **{name: _special(name) for name in _SPECIAL.split()},
}.items():
    _define(_name, _function)


class _ForeignSequence(Foreign):
    __slots__ = ()


class _ForeignMapping(Foreign):
    __slots__ = ()


def foreign_class(real: Any) -> type[Foreign]:
    """A `match` statement knows a sequence or a mapping by its class alone."""
    if issubclass(type(real), Mapping):
        return _ForeignMapping
    is_text = issubclass(type(real), str | bytes | bytearray)
    return _ForeignSequence if issubclass(type(real), Sequence) and not is_text else Foreign


Sequence.register(_ForeignSequence)
Mapping.register(_ForeignMapping)


class Globals(dict[str, Any]):
    """A module's globals, and the builtins behind them, as a copied function sees them."""

    def __init__(self, sandbox: "Sandbox", real: dict[str, Any]) -> None:
        super().__init__(__name__=real.get("__name__"), __builtins__=self, __import__=self._import)
        self.sandbox, self.stands_for = sandbox, real

    def __missing__(self, name: str) -> Any:
        if (namespace := self.sandbox.namespaces.get(id(self))) is None:
            return self.stands_for[name] if name in self.stands_for else vars(builtins)[name]
        namespace.load(name)
        return self[name] if name in self else self.sandbox.builtin(name)

    def get(self, name: str, default: Any = None, /) -> Any:
        if namespace := self.sandbox.namespaces.get(id(self)):
            namespace.load(name)
        return super().get(name, default)

    def _import(
        self, name: str, _: Any = None, __: Any = None, names: Any = (), level: int = 0
    ) -> Any:
        module = builtins.__import__(name, self.stands_for, None, names, level)
        # Compiled code that imports passes a list, and takes the module from `sys.modules`.
        return module if type(names) is list else self.sandbox.fixed(module)


class Module(Proxy):
    __slots__ = ("_globals",)
    _globals: Globals

    def as_operand(self) -> ModuleType:
        return self.stands_for  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        sandbox, place = self._sandbox, self._place
        if (namespace := sandbox.namespaces.get(id(self._globals))) is None:
            return getattr(self.stands_for, name)
        if name == "__dict__":
            return self._globals
        # Asking may import a submodule, which is then among the module's globals.
        if (
            name not in vars(self.stands_for)
            and hasattr(self.stands_for, name)
            and name not in vars(self.stands_for)
        ):
            found = getattr(self.stands_for, name)
            return sandbox.enter(sandbox.read(found, name, "getattr({}, {})", place, name))
        namespace.load(name)
        if name not in self._globals:
            raise AttributeError(f"module {self.stands_for.__name__!r} has no attribute {name!r}")
        return self._globals[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self._globals[name] = value


def is_copied_function(value: Any) -> bool:
    """Whether it runs in a sandbox: it is a copy, or a copy has made it."""
    return type(value) is FunctionType and type(value.__globals__) is Globals
