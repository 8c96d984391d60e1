"""Arguments and results as a flat list of leaves, through containers and objects' attributes.

optree opens the containers. It has to be told of each class beforehand and builds bottom up, so
objects, which may refer to each other, are numbered here and their attributes flattened in turn.
"""

import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import optree

from opswitch.dispatch.keys import value_key

_NAMESPACE = "opswitch"
# optree would sort a dict's keys. This holds for our namespace alone, and for good.
(_settings := ExitStack()).enter_context(optree.dict_insertion_ordered(True, namespace=_NAMESPACE))

_MUTABLE = frozenset([list, dict, OrderedDict, defaultdict, deque])
_PLAIN_BASES = (object.__new__, dict.__new__, list.__new__, SimpleNamespace.__new__)
# Their objects, such as loggers and locks, are not data.
_LIBRARIES = {*sys.stdlib_module_names, "opswitch", "numpy", "scipy", "torch"}
_LIBRARIES -= {"argparse", "collections", "types"}


class Structure(NamedTuple):
    """`specs` are of the tree and then of each object's contents. `links` lead to the objects."""

    specs: tuple[optree.PyTreeSpec, ...]
    classes: tuple[type, ...]
    links: tuple[tuple[int, int], ...]
    # To optree the keys 1, 1.0 and True are one.
    odd_keys: tuple[object, ...]


def is_record(value: object) -> bool:
    """Whether its attributes and items are all that there is to this object."""
    kind: Any = type(value)
    return _is_record_class(kind)


@lru_cache(maxsize=1024)
def _is_record_class(kind: Any) -> bool:
    return (
        kind.__new__ in _PLAIN_BASES
        and kind.__module__.partition(".")[0] not in _LIBRARIES
        and not any(hasattr(kind, name) for name in ("__del__", "__array__", "__dlpack__"))
    )


def contents(container: Any) -> Any:
    """A shallow copy of what a mutable container or an object holds."""
    if type(container) in _MUTABLE:
        return dict(container) if isinstance(container, dict) else list(container)
    state = object.__getstate__(container)
    named, slots = state if isinstance(state, tuple) else (state, None)
    items = next((kind(container) for kind in (dict, list) if isinstance(container, kind)), ())
    return {**(named or {}), **(slots or {})}, items


def refill(container: Any, new: Any) -> None:
    """Make `new` the `contents` of a container or an object."""
    if type(container) not in _MUTABLE:
        attributes, new = new
        for name in contents(container)[0].keys() - attributes.keys():
            object.__delattr__(container, name)
        for name, value in attributes.items():
            is_slot = hasattr(getattr(type(container), name, None), "__objclass__")
            if is_slot or not hasattr(container, "__dict__"):
                object.__setattr__(container, name, value)
            else:
                vars(container)[name] = value
    if new != ():
        base: Any = next(kind for kind in type(container).__mro__ if kind in _MUTABLE)
        base.clear(container)
        (base.update if isinstance(new, dict) else base.extend)(container, new)


def flatten(
    tree: Any, stop: Callable[[Any], bool] | None = None, mutable: list[Any] | None = None
) -> tuple[list[Any], Structure]:
    """`stop` makes a leaf of a container. Those that can be changed are appended to `mutable`."""
    odd_keys: list[object] = []
    closed: set[int] = set()

    def is_leaf(node: Any) -> bool:
        if stop and stop(node):
            closed.add(id(node))
            return True
        if type(node) in _MUTABLE:
            if mutable is not None and node is not state and node is not items:
                mutable.append(node)
            if isinstance(node, dict):
                odd_keys.extend([value_key(key) for key in node if type(key) is not str])
        return False

    leaves, specs, links, numbers = list[Any](), [], list[tuple[int, int]](), dict[int, int]()
    objects, state, items = [tree], None, None
    for number, each in enumerate(objects):
        if number:
            state, items = each = contents(each)
        found, spec = optree.tree_flatten(each, is_leaf, none_is_leaf=True, namespace=_NAMESPACE)
        specs.append(spec)
        for leaf in found:
            if is_record(leaf) and id(leaf) not in closed and any(contents(leaf)):
                if id(leaf) not in numbers:
                    numbers[id(leaf)] = len(numbers)
                    objects.append(leaf)
                links.append((len(leaves) + len(links), numbers[id(leaf)]))
            else:
                leaves.append(leaf)
    if mutable is not None:
        mutable += objects[1:]
    classes = tuple(map(type, objects[1:]))
    return leaves, Structure(tuple(specs), classes, tuple(links), tuple(odd_keys))


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    if not structure.classes:
        return structure.specs[0].unflatten(leaves)
    objects: list[Any] = [kind.__new__(kind) for kind in structure.classes]  # type: ignore[call-overload]
    rest = list(leaves)
    for position, number in structure.links:
        rest.insert(position, objects[number])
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
    above = {-1: ""}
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


def _is_same(new: Any, old: Any) -> bool:
    if type(new) is tuple:
        return all(map(_is_same, new, old))
    if type(new) is dict:
        return list(new) == list(old) and all(new[key] is old[key] for key in new)
    return len(new) == len(old) and all(a is b for a, b in zip(new, old, strict=True))
