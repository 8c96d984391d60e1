"""The table of operators by name. Every change to it, or to an operator, goes through here."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import attrs

from opswitch.registry import backends, plugins
from opswitch.registry.records import Definition, Kernel
from opswitch.storage import locks
from opswitch.storage.errors import RegistrationError, UnknownOperator, nearest

_by_name: dict[str, Definition] = {}

# Fusion patterns, which `graph` defines and applies.
patterns: list[Any] = []

# Caches of anything derived from the registry clear themselves through this list, and refuse
# entries that were worked out under an earlier generation.
on_change: list[Callable[[], None]] = []
generation = 0


@contextmanager
def changing() -> Iterator[None]:
    global generation
    with locks.tables:
        yield
        generation += 1
        for notify in on_change:
            notify()


def place_of(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


def add(definition: Definition, replace: bool) -> None:
    names = (definition.name, *definition.aliases)
    with changing():
        for name in names:
            if name in _by_name and not replace:
                raise RegistrationError(
                    f"the name {name!r} is registered at {_by_name[name].place} and again at "
                    f"{definition.place}; choose another name, or pass replace=True"
                )
        replaced = {_by_name[name] for name in names if name in _by_name}
        inherited = [name for name, old in _by_name.items() if old in replaced]
        _by_name.update(dict.fromkeys((*inherited, *names), definition))


def set_rule(definition: Definition, field: str, rule: Callable[..., Any], replace: bool) -> None:
    with changing():
        if (old := getattr(definition, field)) is not None and not replace:
            raise RegistrationError(
                f"{definition.name}: the {field.replace('_', ' ')} is registered at "
                f"{place_of(old)} and again at {place_of(rule)}; pass replace=True to replace it"
            )
        setattr(definition, field, rule)


def add_kernel(definition: Definition, kernel: Kernel) -> None:
    with changing():
        namesakes = sum(old.name.partition("#")[0] == kernel.name for old in definition.kernels)
        if namesakes:
            kernel = attrs.evolve(kernel, name=f"{kernel.name}#{namesakes + 1}")
        ranked = sorted((*definition.kernels, kernel), key=lambda each: -each.priority)
        definition.kernels = tuple(ranked)


def add_pattern(pattern: Any) -> None:
    with changing():
        patterns.append(pattern)


def find(name: str) -> Definition:
    plugins.load()
    if not isinstance(name, str) or name not in _by_name:
        raise UnknownOperator(f"there is no operator {name!r}.{nearest(name, list(_by_name))}")
    return _by_name[name]


def names() -> list[str]:
    """Every name and alias."""
    plugins.load()
    return sorted(_by_name)


def definitions() -> list[Definition]:
    plugins.load()
    return sorted(set(_by_name.values()), key=lambda found: found.name.lstrip("_").lower())


def backend_names() -> list[str]:
    extensions = {kernel.backend for found in definitions() for kernel in found.kernels}
    return [*backends.BUILT_IN, *sorted(extensions.difference(backends.BUILT_IN))]


@contextmanager
def scratch() -> Iterator[None]:
    """Undo every registration of the block when it ends."""
    plugins.load()
    with locks.tables:
        started, names_before, patterns_before = generation, dict(_by_name), list(patterns)
        before = {definition: copy.copy(definition) for definition in set(_by_name.values())}
    try:
        yield
    finally:
        if generation != started:
            with changing():
                patterns[:] = patterns_before
                _by_name.clear()
                _by_name.update(names_before)
                for definition, saved in before.items():
                    for field in attrs.fields(Definition):
                        setattr(definition, field.name, getattr(saved, field.name))
