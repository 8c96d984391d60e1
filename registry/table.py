"""The table of operators by name. Every change to it, or to an operator, goes through here."""

import inspect
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import attrs

from opswitch.registry import backends, plugins
from opswitch.registry.records import Definition, Kernel
from opswitch.runtime import locks
from opswitch.runtime.errors import RegistrationError, UnknownOperator, nearest

# Both are by name and by alias. Where both have a name, callers get the user's operator.
_built_ins: dict[str, Definition] = {}
_users: dict[str, Definition] = {}
_by_name = ChainMap(_users, _built_ins)

# Fusion patterns, which `graph` applies.
patterns: list[Any] = []

# Caches of anything derived from the registry clear themselves through this list, and refuse
# entries that were worked out under an earlier generation.
on_change: list[Callable[[], None]] = []
generation = 0
# Counts the changes that can make a function trace differently, such as a replaced operator.
revision = 0

# `scratch` runs around every test, and `copy.copy` of each operator would take milliseconds.
_FIELDS = tuple(attrs.fields_dict(Definition))
_values_of = operator.attrgetter(*_FIELDS)


@contextmanager
def changing(revises: bool = False) -> Iterator[None]:
    global generation, revision
    with locks.tables:
        yield
        generation, revision = generation + 1, revision + revises
        for notify in on_change:
            notify()


def place_of(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


def _is_run_again(old: Any, new: Any) -> bool:
    """Whether both were typed into a notebook or a prompt, other than as two in one cell."""
    first, second = map(inspect.unwrap, (old, new))
    if not all(inspect.isfunction(x) and _is_typed_in(x) for x in (first, second)):
        return False
    is_same_cell = first.__code__.co_filename == second.__code__.co_filename
    return not is_same_cell or place_of(first) == place_of(second)


def _is_typed_in(function: Any) -> bool:
    names = function.__globals__
    is_main = names.get("__name__") == "__main__"
    return bool(is_main and function.__code__.co_filename != names.get("__file__"))


def add(definition: Definition, replace: bool) -> None:
    names = (definition.name, *definition.aliases)
    with changing(revises=any(name in _by_name for name in names)):
        if definition.built_in:
            _built_ins.update(dict.fromkeys(names, definition))
            return
        taken = [name for name in names if name in _users]
        if taken and all(_is_run_again(_users[name].body, definition.body) for name in taken):
            replace = True
        if taken and not replace:
            raise RegistrationError(
                f"the name {taken[0]!r} is registered at {_users[taken[0]].place} and again at "
                f"{definition.place}; choose another name, or pass replace=True"
            )
        replaced = {_by_name.get(name) for name in names if replace}
        inherited = [name for name, old in _by_name.items() if old in replaced]
        _users.update(dict.fromkeys((*inherited, *names), definition))


def add_backend(backend: backends.Backend) -> None:
    with changing():
        backends.by_name[backend.name] = backend


def set_rule(definition: Definition, field: str, rule: Callable[..., Any], replace: bool) -> None:
    has_one = getattr(definition, field) is not None
    with changing(revises=has_one or replace or definition.was_traced or definition.derived):
        old = None if field in definition.derived_rules else getattr(definition, field)
        if old is not None and not (replace or _is_run_again(old, rule)):
            raise RegistrationError(
                f"{definition.name}: the {field.replace('_', ' ')} is registered at "
                f"{place_of(old)} and again at {place_of(rule)}; pass replace=True to replace it"
            )
        setattr(definition, field, rule)
        definition.derived_rules -= {field}


def _is_like(old: Kernel, new: Kernel) -> bool:
    fields = operator.attrgetter("name", "backend", "mode", "stypes", "device")
    return bool(fields(old) == fields(new))


def add_kernel(definition: Definition, kernel: Kernel) -> None:
    with changing(revises=definition.derived):
        kept = [
            old
            for old in definition.kernels
            if not (_is_like(old, kernel) and _is_run_again(old.function, kernel.function))
        ]
        namesakes = sum(old.name.partition("#")[0] == kernel.name for old in kept)
        if namesakes:
            kernel = attrs.evolve(kernel, name=f"{kernel.name}#{namesakes + 1}")
        ranked = sorted((*kept, kernel), key=lambda each: -each.priority)
        definition.kernels = tuple(ranked)


def add_pattern(pattern: Any) -> None:
    with changing():
        patterns.append(pattern)


def find(name: str) -> Definition:
    plugins.load()
    return as_it_stands(name)


def as_it_stands(name: str) -> Definition:
    """Like `find`, without loading plugins."""
    if not isinstance(name, str) or name not in _by_name:
        raise UnknownOperator(f"there is no operator {name!r}.{nearest(name, list(_by_name))}")
    return _by_name[name]


def built_in(name: str) -> Definition | None:
    """What the engine and the file readers mean by the name, even if a user has taken it."""
    return _built_ins.get(name)


def built_ins() -> list[Definition]:
    return list(dict.fromkeys(_built_ins.values()))


def users_own(name: str) -> Definition | None:
    plugins.load()
    return _users.get(name)


def names_taken() -> dict[str, Definition]:
    """The users' operators that have a built-in's name, by that name."""
    plugins.load()
    return {name: op for name, op in sorted(_users.items()) if name in _built_ins}


def names() -> list[str]:
    """Every name and alias."""
    plugins.load()
    return sorted(_by_name)


def definitions() -> list[Definition]:
    plugins.load()
    return sorted(set(_by_name.values()), key=alphabetical)


def alphabetical(op: Definition) -> tuple[str, str]:
    return op.name.lstrip("_").lower(), op.name


def backend_names() -> list[str]:
    used = {kernel.backend for found in definitions() for kernel in found.kernels}
    return [*backends.by_name, *sorted(used.difference(backends.by_name))]


@contextmanager
def scratch() -> Iterator[None]:
    """Undo every registration of the block when it ends."""
    plugins.load()
    with locks.tables:
        started, names_before, patterns_before = generation, dict(_users), list(patterns)
        before = {each: _values_of(each) for each in {*_users.values(), *_built_ins.values()}}
        backends_before = dict(backends.by_name)
    try:
        yield
    finally:
        if generation != started:
            with changing(revises=True):
                backends.by_name.clear()
                backends.by_name.update(backends_before)
                patterns[:] = patterns_before
                _users.clear()
                _users.update(names_before)
                for definition, saved in before.items():
                    for field, value in zip(_FIELDS, saved, strict=True):
                        setattr(definition, field, value)
