"""The copies of things that can be changed, and how their changes get back to the originals."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from operator import delitem, is_, setitem
from types import CellType, MemberDescriptorType
from typing import TYPE_CHECKING, Any

from opswitch.graph.tracing.sandbox.script import Equal, Place

if TYPE_CHECKING:
    from opswitch.graph.tracing.sandbox.entering import Sandbox
    from opswitch.graph.tracing.sandbox.leaving import Exporter

CONTAINERS = (OrderedDict, defaultdict, dict, list, set, deque)
#: What a copy holds for a value that the function overwrites without reading it.
UNREAD: Any = object()


def base_of(container: Any) -> Any:
    """The built-in class that holds its items, whose methods no subclass can replace."""
    return next((each for each in CONTAINERS if issubclass(type(container), each)), None)


def items_of(container: Any) -> list[Any]:
    """For a dict, its keys and values in turn. A cell has one item or none."""
    if type(container) is CellType:
        with suppress(ValueError):
            return [container.cell_contents]
        return []
    base = base_of(container)
    is_dict = issubclass(base, dict)
    return list(chain(*base.items(container)) if is_dict else base.__iter__(container))


def refill(container: Any, *items: Any) -> None:
    if type(container) is CellType:
        if items:
            container.cell_contents = items[0]
        elif items_of(container):
            del container.cell_contents
        return
    base = base_of(container)
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items)


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


class Mirror:
    """A container or a cell, which is copied whole."""

    def __init__(self, sandbox: "Sandbox", place: Place, inside: Any) -> None:
        self._sandbox, self.place, self.inside = sandbox, place, inside
        self._before, self._outside = items_of(inside), items_of(place.value)

    def load(self) -> None:
        self._outside = items_of(self.place.value)
        refill(self.inside, *self._sandbox.items(self.place))
        self._before = items_of(self.inside)

    def loaded(self) -> list[Any]:
        return self._before

    def load_if_unread(self) -> None:
        if _are_same(items_of(self.inside), [UNREAD]):
            self.inside.cell_contents = None  # A function in it may lead back to this cell.
            self.load()

    @property
    def has_changed(self) -> bool:
        return not _are_same(items_of(self.inside), self._before)

    @property
    def has_grown(self) -> bool:
        is_sequence = base_of(self.inside) in (list, deque)
        return is_sequence and len(items_of(self.inside)) != len(self._before)

    def store(self, out: "Exporter") -> None:
        now, before, base = items_of(self.inside), self._before, base_of(self.inside)
        target, is_dict = out.original(self.place), base and issubclass(base, dict)
        # Another function may be iterating over a dict whose keys stay.
        if is_dict and _are_same(now[: len(before) : 2], before[::2]):
            for at in range(1, len(now), 2):
                if at > len(before) or now[at] is not before[at]:
                    out.store(base.__setitem__, target, out(now[at - 1]), out(now[at]))
        else:
            out.store(refill, target, *map(out, now))

    def settle(self) -> None:
        """Note that the original holds what the copy does."""
        self._before, self._outside = items_of(self.inside), items_of(self.place.value)

    def refresh(self) -> None:
        """Take over what other code has done to the original."""
        if not _are_same(items_of(self.place.value), self._outside):
            self.load()


class Namespace:
    """A module's globals or an object's attributes, which are copied one by one when read."""

    def __init__(self, sandbox: "Sandbox", place: Place, inside: dict[str, Any]) -> None:
        self._sandbox, self.place, self.inside = sandbox, place, inside
        self._before, self._outside = dict(inside), dict[str, Any]()
        self._asked, self._is_whole = set(inside), False

    def load(self, name: str) -> None:
        if name in self._asked:
            return
        self._asked.add(name)
        sandbox, real = self._sandbox, self.place.value
        if name not in real:
            sandbox.require("{} not in {}", name, self.place)
            return
        self._outside[name] = real[name]
        place = sandbox.read(real[name], name, "{}[{}]", self.place, name)
        if name in self.inside:
            self._before[name] = UNREAD
        else:
            self.inside[name] = self._before[name] = sandbox.enter(place)

    def loaded(self) -> dict[str, Any]:
        return {name: each for name, each in self._before.items() if each is not UNREAD}

    def load_beneath(self, name: str) -> None:
        """Learn what the original has where the function has stored without reading."""
        if name not in self._asked:
            stored = self.inside.pop(name)
            self.load(name)
            self.inside[name] = stored

    def load_all(self) -> None:
        if not self._is_whole:
            self._is_whole, names = True, tuple(self.place.value)
            self._sandbox.require("tuple({}) == {}", self.place, Equal(names))
            for name in names:
                self.load(name)
            in_order = {x: self.inside[x] for x in names if x in self.inside} | self.inside
            self.inside.clear()
            self.inside.update(in_order)

    def _changes(self) -> tuple[dict[str, Any], set[str]]:
        # A warning notes in the globals of its line that it has been given.
        written = {
            name: value
            for name, value in self.inside.items()
            if self._before.get(name, UNREAD) is not value and name != "__warningregistry__"
        }
        return written, self._before.keys() - self.inside.keys()

    @property
    def has_changed(self) -> bool:
        return any(self._changes())

    has_grown = False

    def store(self, out: "Exporter") -> None:
        (written, deleted), target = self._changes(), out.original(self.place)
        for name in sorted(deleted):
            out.store(delitem, target, name)
        for name, value in written.items():
            out.store(setitem, target, name, out(value))

    def settle(self) -> None:
        real, written = self.place.value, self._changes()[0]
        self._before = dict(self.inside)
        self._asked.update(written)
        self._outside = {x: real[x] for x in (*self._outside, *written) if x in real}

    def refresh(self) -> None:
        real, outside = self.place.value, self._outside
        stale = [x for x in self._asked if real.get(x, UNREAD) is not outside.get(x, UNREAD)]
        for name in stale:
            if name in outside or name not in self.inside:
                self._asked.remove(name)
                for each in (self.inside, self._before, outside):
                    each.pop(name, None)
        if self._is_whole and self.inside.keys() != real.keys():
            self._is_whole = False
            self.load_all()


@lru_cache(maxsize=1024)
def slots_of(kind: type) -> dict[str, Any]:
    return {
        name: each
        for base in reversed(kind.__mro__)
        for name, each in vars(base).items()
        if type(each) is MemberDescriptorType and name != "__dict__"
    }


class Slots(MutableMapping[str, Any]):
    """The attributes of an object that has slots, as its `__dict__` would hold them."""

    def __init__(self, owner: object) -> None:
        self._owner, self._slots = owner, slots_of(type(owner))  # type: ignore[arg-type]
        self._others = vars(owner) if type(owner).__dictoffset__ else {}

    def __getitem__(self, name: str) -> Any:
        try:
            return (
                self._slots[name].__get__(self._owner)
                if name in self._slots
                else self._others[name]
            )
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._slots or not type(self._owner).__dictoffset__:
            object.__setattr__(self._owner, name, value)
        else:
            self._others[name] = value

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in (*self._others, *self._slots) if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def attributes_of(owner: object) -> Any:
    has_slots = slots_of(type(owner)) or not type(owner).__dictoffset__  # type: ignore[arg-type]
    return Slots(owner) if has_slots else vars(owner)
