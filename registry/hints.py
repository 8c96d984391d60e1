"""From an attribute's type hint to the function that checks and normalises its values."""

import collections.abc
import copy
import enum
import numbers
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import attrs
import numpy as np

from opswitch.runtime.errors import RegistrationError
from opswitch.storage.lengths import as_length
from opswitch.storage.spec import numeric_dtype

T = TypeVar("T")

_RUNTIME = "opswitch.Runtime"

#: `lr: Runtime[float]` is passed on each call. It stays out of the plan's key and of rules.
Runtime: TypeAlias = Annotated[T, _RUNTIME]


@attrs.frozen
class Must:
    """Narrows a hint: `Annotated[int, Must("odd", lambda n: n % 2 == 1)]`."""

    be: str
    test: Callable[[Any], bool]


@attrs.frozen
class Checker:
    """`convert` raises TypeError or ValueError for anything that `accepts` does not describe."""

    accepts: str
    convert: Callable[[Any], Any]


def is_runtime(hint: Any) -> bool:
    return typing.get_origin(hint) is Annotated and _RUNTIME in hint.__metadata__


def checker_for(hint: Any) -> Checker:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any or hint is object:
        return Checker("any value", _detached)
    if origin is Annotated:
        return _narrowed(checker_for(arguments[0]), [m for m in arguments if isinstance(m, Must)])
    if origin is Literal:
        return _one_of({choice: choice for choice in arguments})
    if origin in (typing.Union, types.UnionType):
        return _any_of([checker_for(argument) for argument in arguments])
    kind = origin or hint or type(None)
    if kind in (tuple, list, collections.abc.Sequence):
        return _sequence(kind, arguments)
    if kind in _SCALARS:
        return _SCALARS[kind]
    if not isinstance(kind, type):
        raise RegistrationError(f"cannot check values against the type hint {hint!r}")
    if issubclass(kind, enum.Enum):
        return _one_of({member.value: member for member in kind} | {m: m for m in kind})
    return _instance(f"a {kind.__name__}", kind, _detached)


def _detached(value: Any) -> Any:
    # A plan is found by the contents of these, so it must not see later changes to them.
    return copy.deepcopy(value) if isinstance(value, list | np.ndarray) else value


def _instance(accepts: str, kinds: Any, build: Callable[[Any], Any]) -> Checker:
    def convert(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value[()]
        is_number = build in (as_length, float)
        if not isinstance(value, kinds) or (isinstance(value, bool) and is_number):
            raise TypeError
        return build(value)

    return Checker(accepts, convert)


_SCALARS: dict[Any, Checker] = {
    type(None): _instance("None", type(None), lambda value: None),
    bool: _instance("True or False", bool | np.bool_, bool),
    int: _instance("an integer", numbers.Integral, as_length),
    float: _instance("a number", numbers.Real, float),
    str: _instance("a string", str, str),
    np.dtype: _instance("a NumPy dtype", np.dtype | type | str, numeric_dtype),
}


def _narrowed(base: Checker, conditions: list[Must]) -> Checker:
    def convert(value: Any) -> Any:
        converted = base.convert(value)
        if not all(condition.test(converted) for condition in conditions):
            raise ValueError
        return converted

    return Checker(base.accepts + "".join(f" ({must.be})" for must in conditions), convert)


def _one_of(choices: dict[Any, Any]) -> Checker:
    def convert(value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        for spelling, choice in choices.items():
            # True == 1 == 1.0, but only one of them is the choice.
            same_kind = type(value) is type(spelling) or isinstance(value, str)
            if value is choice or (same_kind and value == spelling):
                return choice
        raise ValueError

    return Checker(f"one of {', '.join(map(repr, choices))}", convert)


def _any_of(options: list[Checker]) -> Checker:
    # `float` takes integers too, so it goes last and `float | int` keeps them whole.
    ordered = sorted(options, key=lambda option: option is _SCALARS[float])

    def convert(value: Any) -> Any:
        for option in ordered[:-1]:
            try:
                return option.convert(value)
            except (TypeError, ValueError):
                continue
        return ordered[-1].convert(value)

    return Checker(" or ".join(option.accepts for option in options), convert)


def _sequence(kind: type, arguments: tuple[Any, ...]) -> Checker:
    fixed = kind is tuple and bool(arguments) and arguments[-1] is not Ellipsis
    items = [checker_for(hint) for hint in (arguments if fixed else arguments[:1] or (Any,))]

    def convert(values: Any) -> tuple[Any, ...]:
        if not isinstance(values, tuple | list | range | np.ndarray):
            raise TypeError
        checkers = items if fixed else items * len(values)
        return tuple(item.convert(value) for item, value in zip(checkers, values, strict=True))

    listed = ", ".join(item.accepts for item in items)
    return Checker(f"a tuple ({listed})" if fixed else f"a tuple with each item {listed}", convert)
