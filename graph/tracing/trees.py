"""Arguments and results as a flat list of leaves, through containers and objects' attributes.

optree opens the containers. It has to be told of each class beforehand and builds bottom up, so
objects, which may refer to each other, are numbered here and their attributes flattened in turn.
"""

import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from enum import Enum
from functools import lru_cache, partial
from types import BuiltinFunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import optree

from opswitch.runtime.callers import package_of

_NAMESPACE = "opswitch"
# optree sorts a dict's keys by default. This switches that off, for our namespace only.
(_settings := ExitStack()).enter_context(optree.dict_insertion_ordered(True, namespace=_NAMESPACE))

_register: Any = partial(optree.register_pytree_node, namespace=_NAMESPACE)
_register(set, lambda items: (list(items), None), lambda _, items: set(items))
_register(MethodType, lambda m: ([m.__self__], m.__func__), lambda fn, self: MethodType(fn, *self))
_register(
    partial,
    lambda call: ([call.func, call.args, call.keywords], None),
    lambda _, parts: partial(parts[0], *parts[1], **parts[2]),
)

_MUTABLE = frozenset([list, dict, set, OrderedDict, defaultdict, deque])
_PLAIN_BASES = (object.__new__, dict.__new__, list.__new__, SimpleNamespace.__new__)
# Their objects, such as loggers and locks, are not data.
_LIBRARIES = {*sys.stdlib_module_names, "opswitch", "numpy", "scipy", "torch"}
_LIBRARIES -= {"argparse", "collections", "types"}


class Structure(NamedTuple):
    """`specs` are of the tree and then of each object's contents.

    `links` are the places among their leaves that hold an object, by its number, or a `_Held`.
    """

    specs: tuple[optree.PyTreeSpec, ...]
    classes: tuple[type, ...]
    links: tuple[tuple[int, "int | _Held"], ...]


class _Held:
    """An attribute that is no input of a graph, such as labels or a table, and has no hash."""

    def __init__(self, value: object) -> None:
        self.value = value


def _must_be_held(attribute: Any) -> bool:
    kind = type(attribute)
    if issubclass(kind, np.ndarray):
        return attribute.dtype.kind not in "biufc" or issubclass(kind, np.ma.MaskedArray)
    is_tensor = hasattr(kind, "__dlpack__") or package_of(kind.__module__) in ("opswitch", "scipy")
    return kind.__hash__ is None and not is_tensor


def is_record(value: object) -> bool:
    """Whether its attributes and items are all that there is to this object."""
    kind: Any = type(value)
    return _is_record_class(kind)


@lru_cache(maxsize=1024)
def _is_record_class(kind: Any) -> bool:
    return (
        _allocator(kind) in _PLAIN_BASES
        and package_of(kind.__module__) not in _LIBRARIES
        and not issubclass(kind, Enum)
        and not any(hasattr(kind, name) for name in ("__del__", "__array__", "__dlpack__"))
    )


@lru_cache(maxsize=1024)
def _allocator(kind: Any) -> Any:
    """The `__new__` of the nearest built-in class, which needs no arguments."""
    return next(x.__new__ for x in kind.__mro__ if type(x.__new__) is BuiltinFunctionType)


def _is_token(value: object) -> bool:
    """An object that holds nothing may be there to be compared by identity, so it is not copied."""
    kind: Any = type(value)
    return is_record(value) and kind.__eq__ is object.__eq__ and not any(contents(value))


def contents(container: Any) -> Any:
    """A shallow copy of what a mutable container or an object holds."""
    if type(container) in _MUTABLE:
        return dict(container) if isinstance(container, dict) else list(container)
    # A sandbox's copy of an object reads its attributes only when they are asked for.
    getattr(container, "__dict__", None)
    state = object.__getstate__(container)
    named, slots = state if isinstance(state, tuple) else (state, None)
    if isinstance(container, dict) and named and vars(container) is container:
        named = {"__dict__": container}
    items = next((kind(container) for kind in (dict, list) if isinstance(container, kind)), ())
    return {**(named or {}), **(slots or {})}, items


def refill(container: Any, new: Any) -> None:
    """Make `new` the `contents` of a container or an object."""
    if type(container) not in _MUTABLE:
        attributes, new = new
        for name in contents(container)[0].keys() - attributes.keys() - {"__dict__"}:
            object.__delattr__(container, name)
        for name, value in attributes.items():
            is_slot = hasattr(getattr(type(container), name, None), "__objclass__")
            if is_slot or name == "__dict__":
                object.__setattr__(container, name, value)
            else:
                vars(container)[name] = value
    if new != ():
        base: Any = next(kind for kind in type(container).__mro__ if kind in _MUTABLE)
        base.clear(container)
        (base.extend if hasattr(base, "extend") else base.update)(container, new)


def flatten(
    tree: Any, stop: Callable[[Any], bool] | None = None, mutable: list[Any] | None = None
) -> tuple[list[Any], Structure]:
    """`stop` makes a leaf of a container. Those that can be changed are appended to `mutable`."""
    closed: set[int] = set()

    def is_leaf(node: Any) -> bool:
        if stop and stop(node):
            closed.add(id(node))
            return True
        is_contents = node is state or node is items
        if mutable is not None and type(node) in _MUTABLE and not is_contents:
            mutable.append(node)
        return False

    leaves, specs, links, numbers = list[Any](), [], list[tuple[int, Any]](), dict[int, int]()
    objects, state, items = [tree], None, None
    for number, each in enumerate(objects):
        if number:
            state, items = each = contents(each)
        found, spec = optree.tree_flatten(each, is_leaf, none_is_leaf=True, namespace=_NAMESPACE)
        specs.append(spec)
        for leaf in found:
            if id(leaf) in closed:
                leaves.append(leaf)
            elif is_record(leaf) and not _is_token(leaf):
                if id(leaf) not in numbers:
                    numbers[id(leaf)] = len(numbers)
                    objects.append(leaf)
                links.append((len(leaves) + len(links), numbers[id(leaf)]))
            elif number and _must_be_held(leaf):
                links.append((len(leaves) + len(links), _Held(leaf)))
            else:
                leaves.append(leaf)
    if mutable is not None:
        mutable += [*objects[1:], *{id(x): x for x in leaves if _is_token(x)}.values()]
    classes = tuple(map(type, objects[1:]))
    return leaves, Structure(tuple(specs), classes, tuple(links))


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    if not structure.classes:
        return structure.specs[0].unflatten(leaves)
    objects: list[Any] = [_allocator(kind)(kind) for kind in structure.classes]
    rest = list(leaves)
    for position, link in structure.links:
        rest.insert(position, link.value if isinstance(link, _Held) else objects[link])
    remaining = iter(rest)
    tree, *parts = [
        spec.unflatten([next(remaining) for _ in range(spec.num_leaves)])
        for spec in structure.specs
    ]
    for each, part in zip(objects, parts, strict=True):
        refill(each, part)
    return tree


def paths(structure: Structure) -> list[str]:
    """For each leaf, the positions and keys that lead to it, whatever the order of the keys."""
    links, found, position = dict(structure.links), [], 0
    above: dict[object, str] = {-1: ""}
    for number, spec in enumerate(structure.specs, -1):
        for steps in spec.paths():
            path = above[number] + "".join(f"[{step!r}]" for step in steps)
            if position in links:
                above.setdefault(links[position], path)
            else:
                found.append(path)
            position += 1
    return found


def mutable_parts(tree: Any) -> list[Any]:
    """The containers and objects in `tree` that can be changed, in an order that copies share."""
    found: list[Any] = []
    flatten(tree, mutable=found)
    return found


class Changes:
    """Finds out which of these containers and objects a function changes."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts, self._before = parts, [*map(contents, parts)]

    def found(self) -> dict[int, Any]:
        """The new contents, by the number of the part."""
        now = enumerate(map(contents, self.parts))
        return {at: new for at, new in now if not _is_same(new, self._before[at])}

    def undo(self) -> None:
        for at in self.found():
            refill(self.parts[at], self._before[at])


def _is_same(new: Any, old: Any) -> bool:
    if type(new) is tuple:
        return all(map(_is_same, new, old))
    if type(new) is dict:
        return list(new) == list(old) and all(new[key] is old[key] for key in new)
    return len(new) == len(old) and all(a is b for a, b in zip(new, old, strict=True))
