"""The sandbox of a function that runs on real values, as under `vjp`. It refuses nothing.

It is there so that `np.asarray` and `np.zeros` can take traced values. Before any call that is not
followed the function's stores are made, and after it the copies are brought up to date.
"""

import builtins
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from operator import is_, is_not
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from opswitch.graph.tracing.known import KnownArray, traced_among
from opswitch.graph.tracing.lowering.table import leaves_of
from opswitch.graph.tracing.sandbox import library
from opswitch.graph.tracing.sandbox.classes import allocated, is_copy
from opswitch.graph.tracing.sandbox.entering import Sandbox
from opswitch.graph.tracing.sandbox.leaving import Exporter
from opswitch.graph.tracing.sandbox.proxies import Foreign, is_copied_function
from opswitch.graph.tracing.sandbox.script import Place
from opswitch.graph.tracing.sandbox.state import (
    Mirror,
    Namespace,
    Slots,
    attributes_of,
    base_of,
    items_of,
    refill,
)
from opswitch.graph.tracing.scalars import Number
from opswitch.graph.tracing.stand_ins import is_stand_in, operand
from opswitch.registry.records import Definition
from opswitch.runtime.callers import from_users_line, in_users_code
from opswitch.runtime.scoping import Assigned
from opswitch.storage.lengths import Length

# A longer container is not copied on each call. Its items are reached one by one.
_MOST_ITEMS, _MOST_IN_ALL = 256, 4096
# These look at the frame of their caller, which must be the function's own.
_READ_THEIR_CALLER = ("__build_class__", "breakpoint", "dir", "eval", "exec", "globals", "locals")
_LIST_ITERATOR: type = type(iter([]))

#: Collects the real containers and cells in which traced values may have been stored, by id.
stored_in: ContextVar[dict[int, Any] | None] = ContextVar("opswitch.stored_in", default=None)


class LiveSandbox(Sandbox):
    is_live = True

    def __init__(self, package: str) -> None:
        super().__init__(package)
        self.exported, self._items = _Exporter(self), 0

    def close(self) -> None:
        super().close()
        self.exported.forget()

    def read(self, value: Any, key: Any, template: str, *operands: Any) -> Place:
        return Place(value)

    def require(self, template: str, *operands: Any) -> None:
        return None

    def enter(self, place: Place) -> Any:
        value = place.value
        is_inside = is_stand_in(value) or is_copy(value) or type(value) in (Number, Length)
        if is_inside or is_copied_function(value):
            return value
        # `except` and `raise` need the real ones.
        if issubclass(value if isinstance(value, type) else type(value), BaseException):
            return value
        if library.takes_stand_ins(value):
            return self.foreign(place)
        return super().enter(place)

    def builtin(self, name: str) -> Any:
        return vars(builtins)[name] if name in _READ_THEIR_CALLER else super().builtin(name)

    def _number(self, place: Place) -> Any:
        return place.value

    def _array(self, place: Place) -> Any:
        return self.note(KnownArray(place.value, is_own=False), place)

    def _why_not_copied(self, place: Place) -> str | None:
        value = place.value
        if base := base_of(value):
            if (length := base.__len__(value)) > _MOST_ITEMS or self._items + length > _MOST_IN_ALL:
                return "it is long"
            self._items += length
        if not isinstance(value, type) and _is_of_a_library(self, type(value)):
            return "it is a library's"
        return None

    def makes_outside(self, kind: type) -> bool:
        return super().makes_outside(kind) or _is_of_a_library(self, kind)

    def store(self) -> None:
        """Make the function's stores. That may add state, which has no changes yet."""
        with Assigned(in_users_code, False):
            for each in self.state():
                if each.has_changed:
                    each.store(self.exported)
                    each.settle()
                    _note_store(each.place.value)

    def _around(self, call: Callable[[], Any]) -> Any:
        self.store()
        try:
            return call()
        finally:
            for each in self.state():
                each.refresh()

    def run_outside(self, cause: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        for each in leaves_of((args, *kwargs.values())):
            if type(each) is KnownArray:
                each.disown()
        with Assigned(in_users_code, False):
            given = [*map(self.exported, args)]
            named = {name: self.exported(each) for name, each in kwargs.items()}
        if traced_among(args, kwargs):
            receiver = getattr(given[0], "__self__", given[0]) if given else None
            _note_store(receiver if base_of(receiver) else getattr(receiver, "__dict__", None))
        call = partial(from_users_line(function), *given, **named)
        is_inert = args and all(map(_is_inert, (*args, *kwargs.values())))
        is_inert = is_inert and issubclass(type(args[0]), Foreign)
        return self.enter(Place(call() if is_inert else self._around(call)))

    def foreign_operand(self, value: Foreign) -> Any:
        return value.stands_for

    def attribute(self, value: Any) -> Any:
        with Assigned(in_users_code, False):
            return operand(value) if is_stand_in(value) else self.exported(value)

    callback = attribute

    def call_library(self, place: Place, /, *args: Any, **kwargs: Any) -> Any:
        if type(place.value) is FunctionType and traced_among(args, kwargs):
            return self.function(place)(*args, **kwargs)
        return self.run_outside("", place.value, *args, **kwargs)

    def call_cached(self, place: Place, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.run_outside("", place.value, *args, **kwargs)

    def call_users_operator(self, op: Definition, call: Callable[[], Any]) -> Any:
        return self._around(call)

    def pair(self, inside: Any, real: Any) -> None:
        """From now on, an object that the function made is a copy of the one that it gave out."""
        self.note(inside, place := Place(real))
        if is_copy(inside) and (own := object.__getattribute__(inside, "__dict__")) is not inside:
            self.namespaces[id(own)] = Namespace(self, Place(attributes_of(real)), own)
            _note_store(self.namespaces[id(own)].place.value)
        if type(inside) is SimpleNamespace:
            inside, place = vars(inside), Place(vars(real))
        if type(inside) is CellType or base_of(inside):
            self.mirrors[id(inside)] = Mirror(self, place, inside)
            _note_store(place.value)


def _note_store(container: Any) -> None:
    if (found := stored_in.get()) is not None:
        found[id(container)] = container


def replace_stored(container: Any, convert: Callable[[Any], Any]) -> None:
    """Convert the items of one from `stored_in`, and those of the tuples among them."""

    def converted(item: Any) -> Any:
        if not isinstance(item, tuple):
            return convert(item)
        parts = [*map(converted, item)]
        return item if all(map(is_, parts, item)) else allocated(type(item), parts)

    if isinstance(container, dict | Slots):
        for key, item in list(container.items()):
            if (new := converted(item)) is not item:
                kind: Any = base_of(container) or Slots
                kind.__setitem__(container, key, new)
    elif type(container) is CellType or base_of(container):
        items = items_of(container)
        if any(map(is_not, made := [*map(converted, items)], items)):
            refill(container, *made)


def _is_inert(value: Any) -> bool:
    """Whether a call on nothing but such values can reach none of the user's objects and code."""
    if not issubclass(type(value), Foreign):
        return type(value) is KnownArray or library.is_value(value)
    real = value.stands_for
    kind = type(real.__self__ if type(real) in (MethodType, BuiltinFunctionType) else real)
    return kind is _LIST_ITERATOR or kind.__module__.startswith("numpy.random")


def _is_of_a_library(sandbox: Sandbox, kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return sandbox.is_library(getattr(module, "__file__", None) or "", kind.__module__) and (
        kind is not SimpleNamespace and kind.__module__ != "collections"
    )


class _Exporter(Exporter):
    sandbox: LiveSandbox

    def __init__(self, sandbox: LiveSandbox) -> None:
        super().__init__(sandbox)
        self._depth = 0

    def forget(self) -> None:
        self._made.clear()

    def __call__(self, value: Any) -> Any:
        self._depth += 1
        try:
            return super().__call__(value)
        finally:
            self._depth -= 1
            while not self._depth and self._made:
                self.sandbox.pair(*self._made.popitem()[1])

    def array(self, value: Any) -> Any:
        if type(value) is KnownArray and not is_stand_in(value.as_operand()):
            self.sandbox.note(value, Place(value.as_operand()))
        return operand(value)

    def unknown(self, value: Any) -> Any:
        if issubclass(type(value), Foreign):
            return value.stands_for
        return map(self, value) if issubclass(type(value), Iterator) else value
