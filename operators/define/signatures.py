"""Sharing a signature between operators.

An annotation cannot spell parameter names, so for type checkers and editors `like` lends a
factory's operators those of a prototype. At run time it changes nothing.
"""

import inspect
from collections.abc import Callable
from typing import Any, Generic, ParamSpec

from opswitch.dispatch.operator import F, Operator, definition_of
from opswitch.storage import Tensor

P = ParamSpec("P")
Row = ParamSpec("Row")


class like(Generic[P]):
    """Decorates a factory whose operators have the parameters of `prototype`."""

    def __init__(self, prototype: Callable[P, Tensor]) -> None: ...

    def __call__(
        self, factory: Callable[Row, Operator[Any, Any]]
    ) -> Callable[Row, Operator[P, Tensor]]:
        return factory

    def twice(
        self, factory: Callable[Row, tuple[Operator[Any, Any], Operator[Any, Any]]]
    ) -> Callable[Row, tuple[Operator[P, Tensor], Operator[P, Tensor]]]:
        return factory


@like
def unary(data: Tensor) -> Tensor: ...


@like
def binary(lhs: Tensor, rhs: Tensor) -> Tensor: ...


@like
def scalar(data: Tensor, *, scalar: float) -> Tensor: ...


def attributes_of(other: Callable[..., Any]) -> Callable[[F], F]:
    """Make the function's `**attrs` stand for the attributes of another function or operator."""
    source = definition_of(other).body if isinstance(other, Operator) else other

    def lend(function: F) -> F:
        *own, _ = inspect.signature(function).parameters.values()
        lent = [
            each
            for name, each in inspect.signature(source).parameters.items()
            if each.kind is each.KEYWORD_ONLY and name not in [mine.name for mine in own]
        ]
        inputs = [each for each in own if each.kind is not each.KEYWORD_ONLY]
        vars(function)["__signature__"] = inspect.Signature([*inputs, *lent, *own[len(inputs) :]])
        return function

    return lend
