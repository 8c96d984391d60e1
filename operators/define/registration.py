"""Registering built-in operators, with their samples and the facts that passes ask for."""

from collections.abc import Callable
from typing import Any, Protocol, Unpack, cast

from opswitch.dispatch.operator import Operator, OperatorOptions, P, definition_of, unlisted
from opswitch.registry import table
from opswitch.registry.records import Call, Facts
from opswitch.registry.samples import Sample
from opswitch.storage import Tensor


class Options(OperatorOptions, Facts, total=False):
    """The keywords of `built_in`."""


class Register(Protocol):
    def __call__(self, body: Callable[P, Tensor], /) -> Operator[P, Tensor]: ...


def built_in(*samples: Sample, **options: Unpack[Options]) -> Register:
    """Like `operator`, for one that has samples or `Facts`."""
    facts: Any = {name: value for name, value in options.items() if name in Facts.__annotations__}

    def register(body: Callable[P, Tensor]) -> Operator[P, Tensor]:
        op = unlisted(body, options, **facts)
        table.add(definition_of(op), replace=False)
        op.add_samples(*samples)
        return cast("Operator[P, Tensor]", op)

    return register


def primitive(*samples: Sample, **options: Unpack[Options]) -> Register:
    """For one of the few operators in which traced NumPy code is recorded."""
    options["primitive"] = True
    return built_in(*samples, **options)


def composite(*samples: Sample, **options: Unpack[Options]) -> Register:
    """For an operator that is a few calls of others. A trace records those calls in its place."""
    options["derive"], options["inlined"] = True, lambda inputs, attrs: True
    return built_in(*samples, **options)


def call_of(op: Operator[..., Any], /, **attributes: Any) -> Call:
    """With the defaults filled in. Nothing is checked."""
    definition = definition_of(op)
    defaults = {name: each.default for name, each in definition.schema.attributes.items()}
    return Call(definition, defaults | attributes)
