"""`Sandbox`: what the function gets for each kind of value that it reaches."""

import builtins
import dis
import inspect
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable
from copy import copy
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from opswitch.dispatch.keys import value_key
from opswitch.graph.syntax.source import cells_of
from opswitch.graph.tracing.known import is_real_array
from opswitch.graph.tracing.sandbox import library, serving
from opswitch.graph.tracing.sandbox.classes import (
    allocated,
    can_copy,
    copied_class,
    is_copy,
)
from opswitch.graph.tracing.sandbox.proxies import (
    Foreign,
    Globals,
    Module,
    Proxy,
    Routine,
    foreign_class,
)
from opswitch.graph.tracing.sandbox.script import Equal, Place
from opswitch.graph.tracing.sandbox.state import (
    CONTAINERS,
    UNREAD,
    Mirror,
    Namespace,
    attributes_of,
    base_of,
    items_of,
)
from opswitch.graph.tracing.scalars import Number, is_number
from opswitch.graph.tracing.stand_ins import is_stand_in
from opswitch.registry.records import Definition
from opswitch.runtime.callers import is_installed, package_of
from opswitch.storage.lengths import Length

# For each kind of wrapper, the attributes from which another is made.
WRAPPERS: dict[type, tuple[tuple[str, ...], Callable[..., Any]]] = {
    MethodType: (("__func__", "__self__"), MethodType),
    partial: (("func", "args", "keywords"), lambda f, args, named: partial(f, *args, **named)),
    property: (("fget", "fset", "fdel"), property),
    staticmethod: (("__func__",), staticmethod),
    classmethod: (("__func__",), classmethod),
    slice: (("start", "stop", "step"), slice),
}
# As a decorator, `errstate` sets its state through NumPy's own globals.
_WITH_ERRSTATE: Any = np.errstate()(print).__code__


class Sandbox(ABC):
    """`package` is that of the traced function, which counts as the user's even if installed."""

    #: Whether calls that are not followed really run, which makes stores take effect at once.
    is_live: bool
    #: Whether `math`'s functions of changing numbers are part of the graph. ONNX has none of them.
    keeps_math = False

    def __init__(self, package: str) -> None:
        self._package = package
        self._copies: dict[int, tuple[Any, Place]] = {}
        #: By the id of a copy or a stand-in: what it stands for.
        self.places: dict[int, Place] = {}
        self.namespaces: dict[int, Namespace] = {}
        self.mirrors: dict[int, Mirror] = {}
        # Each copied object, with the class and the dict that it must keep.
        self._objects: list[tuple[Any, type, Any]] = []

    def close(self) -> None:
        """Break the cycles, so that traced values do not wait for the collector."""
        for namespace in self.namespaces.values():
            if type(namespace.inside) is Globals:
                own = {name: namespace.inside[name] for name in ("__name__", "__import__")}
                namespace.inside.clear()
                namespace.inside.update(own)
        for each in (self._copies, self.places, self.namespaces, self.mirrors, self._objects):
            each.clear()

    @abstractmethod
    def read(self, value: Any, key: Any, template: str, *operands: Any) -> Place:
        """The place of `value`, which the expression gives. `key` extends the first's path."""

    @abstractmethod
    def require(self, template: str, *operands: Any) -> None:
        """The trace holds only while this expression is true."""

    @abstractmethod
    def run_outside(self, cause: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A call that needs the real world. `cause` says why."""

    @abstractmethod
    def foreign_operand(self, value: Foreign) -> Any: ...

    @abstractmethod
    def attribute(self, value: Any) -> Any:
        """What an operator is to get for an argument."""

    @abstractmethod
    def callback(self, value: Any) -> Any:
        """The same for a NumPy function with traced arguments."""

    @abstractmethod
    def call_library(self, place: Place, /, *args: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def call_cached(self, place: Place, args: Any, kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def call_users_operator(self, op: Definition, call: Callable[[], Any]) -> Any: ...

    @abstractmethod
    def _number(self, place: Place) -> Any: ...

    @abstractmethod
    def _array(self, place: Place) -> Any:
        """Its stand-in, or None if it can have none."""

    @abstractmethod
    def _why_not_copied(self, place: Place) -> str | None:
        """Of a container, a class or an object that could be."""

    def makes_outside(self, kind: type) -> bool:
        """Whether the objects of this class, which has been copied, must be real ones."""
        return hasattr(kind, "__del__") or bool(getattr(kind, "__abstractmethods__", None))

    def array_attribute(self, value: Any) -> Any:
        return value

    def fixed(self, value: Any) -> Any:
        """An object that the engine has handed the function."""
        return self.enter(self.read(value, getattr(value, "__qualname__", None), "{}", value))

    def builtin(self, name: str) -> Any:
        return self.fixed(vars(builtins)[name])

    def enter(self, place: Place) -> Any:
        value = place.value
        if is_number(value):
            return self._number(place)
        if library.is_value(value):
            return self.constant(place)
        if found := self._copies.get(id(value)):
            self.require("{} is {}", place, found[1])
            if namespace := self.namespaces.get(id(found[0])):
                namespace.load_all()
            return found[0]
        if library.is_transparent(value):
            # A method of a ufunc is made anew whenever it is looked up.
            self.require("{0} is {1} or type({0}) is type({1}) and {0} == {1}", place, value)
            if not library.holds_state(value):
                return value
            # An `errstate` can be entered only once.
            is_spent = type(value) is np.errstate and not self.is_live
            return self.note(copy(value) if is_spent else value, place)
        if serve := serving.server_of(value):
            return self._routine(place, serve)
        inside = self._array(place) if self._may_be_array(value) else None
        return self._copy(place) if inside is None else inside

    def _may_be_array(self, value: Any) -> bool:
        return is_real_array(value)

    def constant(self, place: Place) -> Any:
        kind = type(value := place.value)
        if value is None or kind is bool:
            self.require("{} is {}", place, value)
        elif kind in (int, str) or (kind is float and value and value == value):
            self.require("type({0}) is {1} and {0} == {2}", place, kind, value)
        else:
            self.require("{0} is {1} or {2}({0}) == {2}({1})", place, Equal(value), value_key)
        return value

    def note(self, inside: Any, place: Place) -> Any:
        self._copies[id(place.value)], self.places[id(inside)] = (inside, place), place
        return inside

    def _routine(self, place: Place, serve: serving.Serve) -> Routine:
        self.require("{} is {}", place, place.value)
        return self.note(Routine(self, place, serve_call=serve), place)  # type: ignore[no-any-return]

    def foreign(self, place: Place, cause: str | None = None, is_own: bool = False) -> Foreign:
        real = place.value
        if cause is None and callable(real) and hasattr(real, "__name__"):
            cause = f"it calls {real.__name__}, which cannot be traced"
        cause = cause or f"it uses {place.label}, a {type(real).__name__}, which cannot be traced"
        return foreign_class(real)(self, place, is_own=is_own, break_cause=cause)

    def as_own(self, result: Any) -> Any:
        """What a pure function has made."""
        if type(result) in (tuple, list):
            return type(result)(map(self.as_own, result))
        is_inside = is_stand_in(result) or is_copy(result) or type(result) in (Number, Length)
        is_plain = isinstance(result, tuple | dict | slice) or type(result) is FunctionType
        if is_inside or is_plain or library.is_value(result) or library.is_transparent(result):
            return result
        return self.foreign(Place(result), is_own=True)

    def is_library(self, path: str, module: object) -> bool:
        return is_installed(path) and package_of(module) != self._package

    def _copy(self, place: Place) -> Any:
        value = place.value
        kind: Any = type(value)
        is_class = isinstance(value, type)
        self.require(*(("{} is {}", place, value) if is_class else ("type({}) is {}", place, kind)))
        if kind is MethodType and issubclass(type(self._part(place, "__self__")), Proxy):
            return self.note(self.foreign(place), place)
        if kind in (tuple, frozenset) or kind in WRAPPERS or library.takes_stand_ins(value):
            return self._immutable(place)
        if kind is FunctionType:
            module = value.__globals__.get("__name__")
            if package_of(module) == "opswitch":
                return self.note(self.foreign(place), place)
            # A generator may outlive the sandbox, in which its stores would then be lost.
            is_lasting = self.is_live and inspect.isgeneratorfunction(value)
            if is_lasting or self.is_library(value.__code__.co_filename, module):
                return self.note(Routine(self, place, serve_call=type(self).call_library), place)
            return self.function(place)
        if issubclass(kind, ModuleType):
            self.require("{} is {}", place, value)
            attributes = self.read(vars(value), None, "{}.__dict__", place)
            return self.note(Module(self, place, _globals=self._globals(attributes)), place)
        copied = value if is_class else kind
        is_plain = kind in CONTAINERS or kind is SimpleNamespace
        if not (is_plain or (can_copy(copied) and package_of(copied.__module__) != "opswitch")):
            return self.note(self.foreign(place), place)
        if cause := self._why_not_copied(place):
            return self.note(self.foreign(place, cause), place)
        if is_class:
            return self.note(copied_class(self, place), place)
        return self._mutable(place) if is_plain else self._object(place)

    def _part(self, place: Place, name: str) -> Any:
        return self.enter(self.read(getattr(place.value, name), name, "{}." + name, place))

    def _immutable(self, place: Place) -> Any:
        kind = type(place.value)
        if kind not in (tuple, frozenset):
            names, make = WRAPPERS.get(kind, WRAPPERS[partial])
            inside = make(*(self._part(place, name) for name in names))
        else:
            inside = kind(self.items(place))
        if inside is not place.value:
            # Equal ones may be one object in this call and two in the next.
            self._copies[id(inside)], self.places[id(inside)] = (inside, place), place
        return inside

    def items(self, place: Place) -> list[Any]:
        """The copies of `items_of`, and of those of a tuple."""
        value = place.value
        kind = type(value)
        if kind is CellType:
            if not items_of(value):
                self.require("not {}({})", items_of, place)
                return []
            return [self.enter(self.read(value.cell_contents, None, "{}.cell_contents", place))]
        if kind is dict and all(type(key) is str for key in value):
            self.require("tuple({}) == {}", place, Equal(tuple(value)))
            places = [self.read(each, key, "{}[{}]", place, key) for key, each in value.items()]
            return [x for pair in zip(value, map(self.enter, places), strict=True) for x in pair]
        if kind not in (tuple, list):
            listed = items_of if base_of(value) else _as_tuple
            place = self.read(listed(value), None, "{1}({0})", place, listed)
        self.require("len({}) == {}", place, len(place.value))
        keys = range(len(place.value))
        if isinstance(value, dict):
            keys = [x if type(x) in (int, str) else at for at, x in enumerate([0, *place.value])]  # type: ignore[assignment]
        pairs = enumerate(zip(place.value, keys, strict=False))
        return [self.enter(self.read(x, key, "{}[{}]", place, at)) for at, (x, key) in pairs]

    def _mutable(self, place: Place) -> Any:
        kind = type(value := place.value)
        inside: Any = deque(maxlen=value.maxlen) if kind is deque else kind()
        self.note(inside, place)
        if kind is SimpleNamespace:
            attributes = self.read(vars(value), None, "{}.__dict__", place)
            self._mirror(attributes, self.note(vars(inside), attributes)).load()
            return inside
        if kind is deque:
            self.require("{}.maxlen == {}", place, value.maxlen)
        if kind is defaultdict:
            inside.default_factory = self._part(place, "default_factory")
        self._mirror(place, inside).load()
        return inside

    def _mirror(self, place: Place, inside: Any) -> Mirror:
        self.mirrors[id(inside)] = Mirror(self, place, inside)
        return self.mirrors[id(inside)]

    def _object(self, place: Place) -> Any:
        value = place.value
        kind = self.enter(self.read(type(value), "__class__", "type({})", place))
        if is_stand_in(kind):
            return self.note(self.foreign(place), place)
        inside = allocated(kind, self.items(place)) if isinstance(value, tuple) else allocated(kind)
        self.note(inside, place)
        real = attributes_of(value)
        template = "{}.__dict__" if isinstance(real, dict) else "{1}({0})"
        attributes = self.read(real, None, template, place, attributes_of)
        if shared := self._copies.get(id(real)):
            self.require("{} is {}", attributes, shared[1])
            object.__setattr__(inside, "__dict__", shared[0])
        own = object.__getattribute__(inside, "__dict__")
        if not shared:
            self.namespaces[id(own)] = Namespace(self, attributes, self.note(own, attributes))
        self._objects.append((inside, kind, own))
        if base_of(value):
            self._mirror(place, inside).load()
        return inside

    def _globals(self, place: Place) -> Globals:
        self.require("{} is {}", place, place.value)
        # The key is not that of the dict itself, which `globals()` could give.
        if (found := self._copies.get(-id(place.value))) is None:
            inside = Globals(self, place.value)
            self.namespaces[id(inside)] = Namespace(self, place, inside)
            found = self._copies[-id(place.value)] = inside, place
        return found[0]

    def function(self, place: Place) -> FunctionType:
        """A copy with the same code, whose globals and cells are the sandbox's."""
        real = place.value
        if found := self._copies.get(-id(real)):
            return found[0]  # type: ignore[no-any-return]
        inside = self.with_code(place, real.__code__, is_loaded=False)
        self._copies[-id(real)] = inside, place
        if id(real) not in self._copies:
            self.note(inside, place)
        self._load_cells(inside)
        self._mark_copy(inside, real)
        inside.__defaults__ = self._part(place, "__defaults__")
        inside.__kwdefaults__ = self._part(place, "__kwdefaults__")
        if not is_installed(real.__code__.co_filename):
            inside.__dict__ = self._part(place, "__dict__")
        for name in ("__name__", "__qualname__", "__module__", "__doc__"):
            setattr(inside, name, getattr(real, name))
        return inside

    def with_code(self, place: Place, code: CodeType, is_loaded: bool = True) -> FunctionType:
        """`code` as if it stood in the function at `place`, with the cells of the same names."""
        real = place.value
        self.require("{}.__code__ is {}", place, real.__code__)
        namespace = real.__globals__
        if code is not _WITH_ERRSTATE:
            outside = self.read(namespace, "__globals__", "{}.__globals__", place)
            # Globals are no arguments, even those of a function that is one.
            root = "fixed" if place.path[0] == "fixed" else "function"
            path = root, *place.path[1:], namespace.get("__name__"), "__globals__"
            namespace = self._globals(outside._replace(path=path))
        cells = []
        for name in code.co_freevars:
            at = real.__code__.co_freevars.index(name)
            cell = self.read(real.__closure__[at], name, "{}.__closure__[{}]", place, at)
            if found := self._copies.get(id(cell.value)):
                self.require("{} is {}", cell, found[1])
            else:
                self._mirror(cell, self.note(CellType(UNREAD), cell))
            cells.append(self._copies[id(cell.value)][0])
        inside = FunctionType(code, namespace, closure=tuple(cells))
        if is_loaded:
            self._load_cells(inside)
        return inside

    def _mark_copy(self, inside: FunctionType, real: FunctionType) -> None:
        """Only the sandbox of a graph's trace makes regions."""
        return None

    def _load_cells(self, function: FunctionType) -> None:
        for name, cell in cells_of(function).items():
            if name not in _only_stored(function.__code__):
                self.mirrors[id(cell)].load_if_unread()

    def state(self) -> list[Mirror | Namespace]:
        return [*self.namespaces.values(), *self.mirrors.values()]

    def has_rebuilt_an_object(self) -> bool:
        return any(
            type(each) is not kind or object.__getattribute__(each, "__dict__") is not attributes
            for each, kind, attributes in self._objects
        )


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(tuple.__iter__(value) if isinstance(value, tuple) else value)


@lru_cache(maxsize=4096)
def _only_stored(code: CodeType) -> frozenset[str]:
    stored, named = set[str](), set[Any]()
    for each in dis.get_instructions(code) if dis.opmap["STORE_DEREF"] in code.co_code[::2] else ():
        if each.opcode not in dis.hasconst:
            names = each.argval if type(each.argval) is tuple else [each.argval]
            (stored if each.opname == "STORE_DEREF" else named).update(names)
    return frozenset(stored - named)
