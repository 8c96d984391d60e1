"""`Exporter`: the real value for what the function holds in the sandbox."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from opswitch.graph.syntax.marking import unmarked
from opswitch.graph.tracing import array_api
from opswitch.graph.tracing.known import KnownArray, is_real_array
from opswitch.graph.tracing.sandbox import library
from opswitch.graph.tracing.sandbox.classes import CopiedClass, allocated, is_copy, real_class
from opswitch.graph.tracing.sandbox.entering import WRAPPERS, Sandbox
from opswitch.graph.tracing.sandbox.proxies import Foreign, Proxy, is_copied_function
from opswitch.graph.tracing.sandbox.script import Place
from opswitch.graph.tracing.sandbox.state import (
    CONTAINERS,
    attributes_of,
    base_of,
    items_of,
    refill,
)
from opswitch.graph.tracing.scalars import Lowered, Number
from opswitch.storage.lengths import Length


class Exporter(ABC):
    """By default it makes the values now. A subclass may write down how to make them instead."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self._made: dict[int, tuple[Any, Any]] = {}

    def make(self, function: Callable[..., Any], *operands: Any) -> Any:
        return function(*operands)

    def store(self, function: Callable[..., Any], *operands: Any) -> None:
        """A change to something outside."""
        function(*operands)

    def original(self, place: Place) -> Any:
        return place.value

    def number(self, value: Any) -> Any:
        return value

    @abstractmethod
    def array(self, value: Any) -> Any: ...

    @abstractmethod
    def unknown(self, value: Any) -> Any:
        """For an object that cannot be made again, such as a generator."""

    def outside(self, value: Any) -> Place | None:
        return self.sandbox.places.get(id(value))

    def made(self, inside: Any, real: Any) -> Any:
        self._made[id(inside)] = inside, real
        return real

    def __call__(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is Number or kind is Length:
            return self.number(value)
        if library.is_value(value):
            return value
        if value is array_api.namespace:
            return np
        if found := self._made.get(id(value)):
            return found[1]
        if kind is KnownArray or issubclass(kind, Lowered) or is_real_array(value):
            return self.array(value)
        if place := self.outside(value):
            return self.original(place)
        if kind is CopiedClass or (issubclass(kind, Proxy) and not issubclass(kind, Foreign)):
            return value.__original__ if kind is CopiedClass else value.stands_for
        if kind is frozenset or kind is tuple:
            return self.make(_packed, kind, *map(self, value))
        if kind in WRAPPERS:
            names, make = WRAPPERS[kind]
            return self.make(make, *(self(getattr(value, name)) for name in names))
        if is_copied_function(value):
            return self._function(value)
        if kind in (*CONTAINERS, SimpleNamespace, CellType) or is_copy(value) or _is_named(kind):
            return self._object(value)
        return (
            value
            if not issubclass(kind, Foreign)
            and library.is_transparent(value)
            and not library.holds_state(value)
            else self.unknown(value)
        )

    def _object(self, value: Any) -> Any:
        kind: Any = real_class(type(value))
        if issubclass(kind, tuple):
            items = self.make(_packed, tuple, *map(self, tuple.__iter__(value)))
            real = self.make(allocated, kind, items)
        elif kind is deque:
            real = self.make(deque, (), value.maxlen)
        elif kind is defaultdict:
            real = self.make(kind, self(value.default_factory))
        else:
            real = self.make(allocated, kind) if is_copy(value) else self.make(kind)
        self.made(value, real)
        # SciPy's results are named tuples with further attributes.
        if is_copy(value) or hasattr(value, "__dict__"):
            if vars(value) is value:
                self.make(object.__setattr__, real, "__dict__", real)
            elif attributes := vars(value):
                self.make(_set_attributes, real, tuple(attributes), *map(self, attributes.values()))
        if kind is CellType or base_of(value):
            self.make(refill, real, *map(self, items_of(value)))
        return real

    def _function(self, value: FunctionType) -> Any:
        cells = value.__closure__ or ()
        # The function may be in one of its own cells, so new ones are filled afterwards.
        new = [x for x in cells if not (self.outside(x) or id(x) in self._made)]
        for cell in new:
            self.made(cell, self.make(CellType))
        namespace: Any = value.__globals__
        parts = (
            unmarked(value.__code__),
            namespace.stands_for,
            value.__name__,
            self(value.__defaults__),
            self(cells),
        )
        real = self.made(value, self.make(FunctionType, *parts))
        for name in (
            "__kwdefaults__",
            "__qualname__",
            "__module__",
            "__doc__",
            "__annotations__",
            "__dict__",
        ):
            self.make(setattr, real, name, self(getattr(value, name)))
        for cell in new:
            self.make(refill, self(cell), *map(self, items_of(cell)))
        return real


def _is_named(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _packed(kind: Callable[[Any], Any], *items: Any) -> Any:
    return kind(items)


def _set_attributes(owner: object, names: tuple[str, ...], *values: Any) -> None:
    attributes_of(owner).update(zip(names, values, strict=True))
