"""All the state that a statement can reach, so that its changes can be found and undone."""

from collections import deque
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CellType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from opswitch.graph.tracing.captures import same_contents
from opswitch.graph.tracing.known import KnownArray, is_real_array
from opswitch.graph.tracing.sandbox import library
from opswitch.graph.tracing.sandbox.classes import is_copy
from opswitch.graph.tracing.sandbox.entering import WRAPPERS, Sandbox
from opswitch.graph.tracing.sandbox.proxies import Foreign, Proxy, is_copied_function
from opswitch.graph.tracing.sandbox.state import UNREAD, base_of, items_of, refill
from opswitch.graph.tracing.scalars import Number
from opswitch.graph.tracing.values import Value
from opswitch.storage.casts import map_buffers
from opswitch.storage.lengths import Length
from opswitch.storage.tensors import buffers

#: What a variable has that is not bound, and a container at a key that it lacks.
MISSING: Any = object()

Entries = dict[Any, Any]


class Unrollable(Exception):
    """Why a statement cannot be a region. If it `may_settle`, a later pass of a loop might be."""

    def __init__(self, cause: str, may_settle: bool = False) -> None:
        super().__init__(cause)
        self.may_settle = may_settle


class Binding(NamedTuple):
    """A variable, an attribute or an item: the id of its container, and its key there."""

    container: int
    key: Any


def _entries(container: Any, items: list[Any] | None = None) -> Entries:
    items = items_of(container) if items is None else items
    is_dict = isinstance(container, dict)
    return dict(zip(items[::2], items[1::2], strict=True) if is_dict else enumerate(items))


class Snapshot:
    """`held` has every object that it found, by id."""

    def __init__(self, sandbox: Sandbox, cells: Iterable[CellType]) -> None:
        self._sandbox = sandbox
        self.held: dict[int, Any] = {}
        self._containers: dict[int, tuple[Any, Entries]] = {}
        self._arrays: list[tuple[KnownArray, dict[str, Any], Any]] = []
        self._loaded = {number: {*each.loaded()} for number, each in sandbox.namespaces.items()}
        self.add([*cells, *(each.inside for each in sandbox.state())])

    def add(self, values: Iterable[Any]) -> None:
        pending = list(values)
        while pending:
            if id(value := pending.pop()) not in self.held:
                self.held[id(value)] = value
                pending += self._parts(value)

    def _parts(self, value: Any) -> Iterator[Any]:
        kind: Any = type(value)
        if kind in (Number, Length) or issubclass(kind, Value | type) or library.is_value(value):
            return
        if kind is KnownArray:
            array = value.as_operand()
            is_at_risk = value.base_array is None and value.is_own and is_real_array(array)
            copy = map_buffers(array, lambda x: x.copy("K")) if is_at_risk else None
            self._arrays.append((value, dict(vars(value)), copy))
            yield value.base_array
        elif issubclass(kind, Proxy) and not (issubclass(kind, Foreign) and value.is_own):
            return
        elif kind in WRAPPERS or kind is BuiltinFunctionType:
            names = (
                WRAPPERS[kind][0]
                if kind in WRAPPERS
                else ["__self__"] * (not library.is_transparent(value))
            )
            yield from (getattr(value, name) for name in names)
        elif kind is FunctionType:
            if is_copied_function(value):
                yield from (
                    value.__closure__,
                    value.__defaults__,
                    value.__kwdefaults__,
                    vars(value),
                )
        elif (
            kind is CellType
            or base_of(value)
            or issubclass(kind, tuple | frozenset)
            or is_copy(value)
            or kind is SimpleNamespace
        ):
            yield from self._contents(value)
        elif library.is_transparent(value) or value is UNREAD:
            yield getattr(value, "__dict__", {}).get("__wrapped__")
        else:
            name = value.plain_class() if issubclass(kind, Foreign) else kind
            raise Unrollable(f"it may change a {name.__name__}")

    def _contents(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if is_copy(value) or kind is SimpleNamespace:
            yield object.__getattribute__(value, "__dict__")
        if issubclass(kind, tuple | frozenset):
            yield from tuple.__iter__(value) if issubclass(kind, tuple) else value
        elif kind is CellType or base_of(value):
            self._containers[id(value)] = value, _entries(value)
            yield from items_of(value)

    def before(self, binding: Binding) -> Any:
        return self._containers[binding.container][1].get(binding.key, MISSING)

    def assign(self, binding: Binding, value: Any) -> None:
        container = self._containers[binding.container][0]
        if type(container) is CellType:
            refill(container, *[value] * (value is not MISSING))
        elif value is not MISSING:
            base_of(container).__setitem__(container, binding.key, value)

    def undo(self) -> tuple[dict[Binding, Any], list[KnownArray]]:
        """Put everything back. It gives what has changed: values, and arrays that were known."""
        self._take_in_loads()
        changes: dict[Any, Any] = {}
        for number, (container, before) in self._containers.items():
            now = _entries(container)
            keys = [
                key for key in now | before if now.get(key, MISSING) is not before.get(key, MISSING)
            ]
            if (
                keys
                and type(container) is not CellType
                and not self._only_assigns(container, now, before)
            ):
                self._refill(container, before)
                name = type(container).__name__
                raise Unrollable(f"it changes what a {name} holds", isinstance(container, dict))
            changes |= {Binding(number, key): now.get(key, MISSING) for key in keys}
            if keys:
                self._refill(container, before)
        return changes, [known for known, *state in self._arrays if _restored(known, *state)]

    def _only_assigns(self, container: Any, now: Entries, before: Entries) -> bool:
        return now.keys() == before.keys() and base_of(container) not in (set, deque)

    def _refill(self, container: Any, entries: Entries) -> None:
        pairs = (each for pair in entries.items() for each in pair)
        refill(container, *(pairs if isinstance(container, dict) else entries.values()))

    def _take_in_loads(self) -> None:
        """What the sandbox has read from outside in the meantime was there all along."""
        for number, namespace in [*self._sandbox.namespaces.items()]:
            inside, before = self._containers.setdefault(number, (namespace.inside, {}))
            for name in inside.keys() - before.keys():
                namespace.load_beneath(name)
            known = self._loaded.get(number, set())
            before |= {
                k: v for k, v in namespace.loaded().items() if k not in known and k not in before
            }
            self.held |= {id(each): each for each in before.values()}
        for number, mirror in self._sandbox.mirrors.items():
            inside, before = self._containers.setdefault(number, (mirror.inside, {0: UNREAD}))
            if before.get(0) is UNREAD:
                before.clear()
                before |= _entries(inside, mirror.loaded())
                self.held |= {id(each): each for each in before.values()}


def _restored(known: KnownArray, fields: dict[str, Any], copy: Any) -> bool:
    """Whether it had changed."""
    array = fields["array"]
    has_changed = known.base_array is None and known.array is not array
    vars(known).update(fields)
    if copy is not None and not same_contents(array, copy):
        for target, source in zip(buffers(array), buffers(copy), strict=True):
            target[...] = source
        return True
    return has_changed
