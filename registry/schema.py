"""An operator's signature is its schema: positional parameters are tensors, the rest attributes."""

import inspect
import reprlib
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

import attrs

from opswitch.registry.hints import Checker, checker_for, is_runtime
from opswitch.runtime.errors import InvalidOption, InvalidType, RegistrationError, nearest

RESERVED = ("out", "req")


@attrs.frozen
class Attribute:
    name: str
    checker: Checker
    default: Any
    runtime: bool

    @property
    def required(self) -> bool:
        return self.default is Parameter.empty

    @property
    def example(self) -> Any:
        """A value for when the real one is not known. Not 0 or 1, as `1 / (1 - p)` is common."""
        for value in (0.375, 3, True):
            with suppress(InvalidOption):
                return self.check(value)
        if self.required:
            raise InvalidOption(
                f"the shapes cannot be found without attribute {self.name!r}, which is a Runtime "
                "one and no number. Give it a default, or make it an ordinary attribute or an input"
            )
        return self.default

    def check(self, value: Any) -> Any:
        try:
            return self.checker.convert(value)
        except (TypeError, ValueError, OverflowError):
            choices = self.checker.accepts.split("'")[1::2] if isinstance(value, str) else ()
            raise InvalidOption(
                f"attribute {self.name!r} must be {self.checker.accepts}, "
                f"got {reprlib.repr(value)}.{nearest(value, choices)}"
            ) from None


class Schema:
    """The inputs and attributes that a function's signature declares."""

    def __init__(self, body: Callable[..., Any]) -> None:
        self.signature = inspect.signature(body)
        self.inputs: list[str] = []
        self.optional: set[str] = set()
        self.variadic: str | None = None
        self.attributes: dict[str, Attribute] = {}
        for parameter in self.signature.parameters.values():
            self._declare(parameter, getattr(inspect.unwrap(body), "__globals__", {}))
        self.runtime = tuple(name for name, found in self.attributes.items() if found.runtime)

    def _declare(self, parameter: Parameter, namespace: dict[str, Any]) -> None:
        name = parameter.name
        if name in RESERVED:
            raise RegistrationError(f"a parameter cannot be named {name!r}: the engine supplies it")
        if parameter.kind is Parameter.VAR_KEYWORD:
            raise RegistrationError(f"**{name} is not allowed: list each attribute after a `*`")
        if parameter.kind is Parameter.KEYWORD_ONLY:
            hint = _hint(parameter, namespace)
            attribute = Attribute(name, checker_for(hint), parameter.default, is_runtime(hint))
            if not attribute.required and attribute.default is not None:
                attribute.check(attribute.default)
            self.attributes[name] = attribute
        elif parameter.kind is Parameter.VAR_POSITIONAL:
            self.variadic = name
        elif parameter.default is None or parameter.default is Parameter.empty:
            self.inputs.append(name)
            spelt = str(parameter.annotation)
            if parameter.default is None or "None" in spelt or "Optional[" in spelt:
                self.optional.add(name)
        else:
            raise RegistrationError(
                f"{name!r} is positional, so it is a tensor and cannot default to "
                f"{parameter.default!r}; put a `*` before it to make it an attribute"
            )

    def input_name(self, position: int) -> str:
        if position < len(self.inputs):
            return self.inputs[position]
        return f"{self.variadic}[{position - len(self.inputs)}]"

    def input_position(self, name: str) -> int:
        """The inverse of `input_name`."""
        if self.variadic and name.startswith(f"{self.variadic}["):
            return len(self.inputs) + int(name[len(self.variadic) + 1 : -1])
        return self.inputs.index(name)

    def bind(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Sort a call's arguments into one entry per input (None if absent) and the attributes."""
        if len(arguments) > len(self.inputs) and not self.variadic:
            raise InvalidType(
                f"takes at most {len(self.inputs)} inputs ({', '.join(self.inputs)}), "
                f"got {len(arguments)}; attributes are passed by keyword"
            )
        attributes = dict(keywords)
        rest = [attributes.pop(name, None) for name in self.inputs[len(arguments) :]]
        inputs = (*arguments, *rest)
        for position, value in enumerate(inputs):
            if value is None and self.input_name(position) not in self.optional:
                raise InvalidType(f"input {self.input_name(position)!r} is required: pass an array")
        return inputs, attributes

    def static_attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute but the `Runtime` ones, checked, with the defaults filled in."""
        for name in given:
            if name not in self.attributes:
                raise InvalidType(
                    f"there is no attribute {name!r}; the attributes are: "
                    f"{', '.join(self.attributes) or 'none'}.{nearest(name, self.attributes)}"
                )
        values = {}
        for name, attribute in self.attributes.items():
            if attribute.runtime:
                continue
            if attribute.required and name not in given:
                raise _missing(attribute)
            value = given.get(name, attribute.default)
            is_absent = value is None and attribute.default is None
            values[name] = None if is_absent else attribute.check(value)
        return values

    def runtime_attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        values = {}
        for name in self.runtime:
            attribute = self.attributes[name]
            if attribute.required and name not in given:
                raise _missing(attribute)
            values[name] = attribute.check(given[name]) if name in given else attribute.default
        return values


def _missing(attribute: Attribute) -> InvalidType:
    return InvalidType(f"attribute {attribute.name!r} is required: {attribute.checker.accepts}")


def _hint(parameter: Parameter, namespace: dict[str, Any]) -> Any:
    if parameter.annotation is Parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        return typing.get_type_hints(holder, namespace, include_extras=True)["hint"]
    except NameError as error:
        raise RegistrationError(
            f"cannot read the type hint of {parameter.name!r}: {error}; import it at module level"
        ) from None
