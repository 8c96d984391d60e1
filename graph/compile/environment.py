"""The data that a function names, and a copy of the function that sees other data there.

It covers globals, cells, defaults and the attributes of classes, through the user's own helpers,
modules and objects. Both directions take the same walk, so a path names one place in each process.
"""

import pickle
import sys
from contextlib import suppress
from functools import partial
from operator import is_not
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from opswitch.dispatch.keys import fingerprint
from opswitch.graph.syntax.source import codes_in
from opswitch.graph.tracing.arguments import Mode
from opswitch.graph.tracing.sandbox.classes import allocated, can_copy
from opswitch.graph.tracing.sandbox.entering import WRAPPERS
from opswitch.graph.tracing.sandbox.following import package_of_function
from opswitch.graph.tracing.sandbox.library import is_engines, is_users_module, takes_stand_ins
from opswitch.graph.tracing.sandbox.script import Path
from opswitch.graph.tracing.sandbox.state import attributes_of, base_of, items_of
from opswitch.storage.constants import ConstantStore, array_of, handle_of

Data = dict[Path, Any]

_ABSENT: Any = object()
_DISCARD = SimpleNamespace(write=lambda _: None)
_WRAPPERS = (MethodType, property, staticmethod, classmethod)


def data_of(fn: Any) -> Data:
    (walk := _Walk(fn, None, copies_classes=False)).copy_of(fn, ())
    return walk.data


def with_data(fn: Any, data: Data) -> Any:
    """Its objects keep their classes, unless those could read something else here than was sent."""
    walk = _Walk(fn, data, copies_classes=False)
    made = walk.copy_of(fn, ())
    return _Walk(fn, data, copies_classes=True).copy_of(fn, ()) if walk.differs else made


class _Walk:
    """It collects `data` or, given what was `sent`, makes copies that hold that."""

    def __init__(self, fn: Any, sent: Data | None, copies_classes: bool) -> None:
        self.data, self.differs = Data(), False
        self._package, self._sent = package_of_function(fn), sent
        self._copies_classes = copies_classes
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._seen: set[tuple[int, str]] = set()

    def _is_users(self, module: object, path: str | None) -> bool:
        return is_users_module(module, path or "<frozen", self._package)

    def copy_of(self, value: Any, path: Path, names: tuple[str, ...] = ()) -> Any:
        """`names` are those that the function which reached it mentions."""
        kind: Any = type(value)
        if kind in _WRAPPERS:
            parts, make = WRAPPERS[kind]
            return make(*(self.copy_of(getattr(value, x), (*path, x)) for x in parts))
        if kind is partial:
            given = [self.copy_of(x, (*path, at)) for at, x in enumerate((value.func, *value.args))]
            named = {name: self.copy_of(x, (*path, name)) for name, x in value.keywords.items()}
            made = partial(given[0], *given[1:], **named)
            vars(made).update(vars(value))
            return made
        if kind is FunctionType:
            is_users = self._is_users(value.__globals__.get("__name__"), value.__code__.co_filename)
            return self._function(value, path) if is_users else value
        if kind is ModuleType and self._is_users(value.__name__, vars(value).get("__file__")):
            return self._module(vars(value), names)
        if _mode_of(value) in (Mode.PARTIAL, Mode.WHOLE):
            return self.copy_of(value.__wrapped__, path)
        if kind in (list, tuple, dict):
            return self._container(value, path)
        self._visit(value)
        return value

    def _container(self, value: Any, path: Path) -> Any:
        """A copy if it holds one of the user's helpers, and otherwise itself."""
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value
            own = value if type(value) is dict else dict(enumerate(value))
            items = [self.copy_of(x, (*path, at)) for at, x in enumerate(own.values())]
            for key in own if type(value) is dict else ():
                self._visit(key)
            if any(map(is_not, items, own.values())):
                made = zip(own, items, strict=True) if type(value) is dict else items
                self._copies[id(value)] = value, type(value)(made)
        return self._copies[id(value)][1]

    def _entry(self, own: Any, path: Path, names: tuple[str, ...] = ()) -> Any:
        if self._sent is None:
            if own is not _ABSENT and _can_send(own):
                self.data.setdefault(path, _sendable(own))
        elif (sent := self._sent.get(path, _ABSENT)) is not _ABSENT:
            self.differs = self.differs or fingerprint(sent)[0] != fingerprint(_sendable(own))[0]
            own = array_of(sent) if type(sent) is ConstantStore else sent
        elif not (callable(own) or type(own) in (*_WRAPPERS, ModuleType)):
            return own  # It is the receiver's own, and must keep its class.
        return self.copy_of(own, path, names)

    def _module(self, namespace: dict[str, Any], names: tuple[str, ...]) -> ModuleType:
        if id(namespace) not in self._copies:
            self._copies[id(namespace)] = namespace, ModuleType("")
            vars(self._copies[id(namespace)][1]).update(namespace)
        made: ModuleType = self._copies[id(namespace)][1]
        for name in names:
            if (id(namespace), name) not in self._seen and not name.startswith("__"):
                self._seen.add((id(namespace), name))
                path = namespace.get("__name__"), name
                if (found := self._entry(namespace.get(name, _ABSENT), path, names)) is not _ABSENT:
                    vars(made)[name] = found
        return made

    def _function(self, fn: FunctionType, path: Path) -> Any:
        if id(fn) in self._copies:
            return self._copies[id(fn)][1]
        names = tuple(dict.fromkeys(x for code in codes_in(fn.__code__) for x in code.co_names))
        cells = fn.__closure__ or ()
        new = [(at, cell) for at, cell in enumerate(cells) if id(cell) not in self._copies]
        self._copies |= {id(cell): (cell, CellType()) for _, cell in new}
        closure = tuple(self._copies[id(cell)][1] for cell in cells)
        made = FunctionType(fn.__code__, vars(self._module(fn.__globals__, ())), closure=closure)
        self._copies[id(fn)] = fn, made
        for name in ("__name__", "__qualname__", "__module__", "__doc__", "__dict__"):
            setattr(made, name, getattr(fn, name))
        for name in ("__defaults__", "__kwdefaults__"):
            setattr(made, name, getattr(fn, name) and self._entry(getattr(fn, name), (*path, name)))
        for at, cell in new:
            found = self._entry(next(iter(items_of(cell)), _ABSENT), (*path, at), names)
            if found is not _ABSENT:
                closure[at].cell_contents = found
        self._module(fn.__globals__, names)
        return made

    def _is_users_class(self, kind: type) -> bool:
        path = getattr(sys.modules.get(kind.__module__), "__file__", None)
        return can_copy(kind) and self._is_users(kind.__module__, path)

    def _visit(self, value: Any) -> None:
        """Goes through the objects in a value, and gives each the copy of its class."""
        is_object = self._is_users_class(type(value))
        if id(value) in self._copies or not (is_object or base_of(value) or type(value) is tuple):
            return
        self._copies[id(value)] = value, value
        inside = [*(items_of(value) if base_of(value) else value if type(value) is tuple else ())]
        if is_object:
            inside += attributes_of(value).values()
            kind = self._class(type(value))
            if self._copies_classes:
                object.__setattr__(value, "__class__", kind)
        for each in inside:
            self._visit(each)

    def _class(self, kind: type) -> type:
        """A subclass in which each attribute stands again, so that `isinstance` holds."""
        if id(kind) in self._copies:
            return self._copies[id(kind)][1]  # type: ignore[no-any-return]
        original, made = vars(kind).get("__sent_as__", kind), kind
        bases = [
            self._class(x) for x in kind.__bases__ if x is not original and self._is_users_class(x)
        ]
        if self._copies_classes:
            namespace = {"__slots__": (), "__sent_as__": original, "__reduce_ex__": _as_sent}
            namespace |= {name: getattr(kind, name) for name in ("__module__", "__qualname__")}
            made = type(kind)(kind.__name__, (*bases, kind), namespace)
        self._copies[id(kind)] = kind, made
        for name, own in vars(kind).items():
            is_code = type(own) in (FunctionType, *_WRAPPERS)
            is_data = not (name.startswith(("__", "_abc")) or hasattr(type(own), "__get__"))
            if not (is_code or is_data) or name == "__reduce_ex__":
                continue
            found = self._entry(own, (kind.__module__, kind.__qualname__, name))
            if self._copies_classes:
                setattr(made, name, found)
                self._point_super(found, made if bases else kind)
        return made

    def _point_super(self, method: Any, kind: type) -> None:
        """`super()` goes through the copies, and from the last of them past the originals."""
        function = getattr(method, "__func__", getattr(method, "fget", method))
        names = getattr(getattr(function, "__code__", None), "co_freevars", ())
        if "__class__" in names:
            function.__closure__[names.index("__class__")].cell_contents = kind


def _as_sent(self: Any, protocol: int) -> tuple[Any, ...]:
    return allocated, (type(self).__sent_as__,), *object.__reduce_ex__(self, 2)[2:]


def _mode_of(value: Any) -> Mode | None:
    """That of a compiled function."""
    function = vars(value).get("_function") if takes_stand_ins(value) else None
    return getattr(function, "mode", None)


def _sendable(value: Any) -> Any:
    return handle_of(value) if type(value) is np.ndarray else value


def _can_send(value: Any) -> bool:
    """The receiver has its own code, and its own of whatever cannot be pickled."""
    if isinstance(value, type | ModuleType | FunctionType | np.ufunc | type(np.sum)):
        return False
    if callable(value) and is_engines(value):
        return _mode_of(value) is Mode.OWNING
    with suppress(Exception):
        pickle.dump(value, _DISCARD, pickle.HIGHEST_PROTOCOL)
        return True
    return False
