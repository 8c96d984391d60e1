"""The values in which an operator tells the graph's passes about itself."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

from opswitch.storage import Array, Spec, Tensor

F = TypeVar("F", bound=Callable[..., Any])


class Bound(float):
    """No element of an input is larger than this in magnitude. An absent input has the bound 0.

    `constant` is the array, if it is known at compile time.
    """

    spec: Spec | None
    constant: Tensor

    def __new__(cls, limit: float, spec: Spec | None = None, constant: Tensor = None) -> Self:
        bound = super().__new__(cls, limit)
        bound.spec, bound.constant = spec, constant
        return bound


class Int8(NamedTuple):
    """An array in 8 bits: the integer n in channel c of `values` stands for `n * steps[c]`.

    `values` is traced, and is int8 or uint8. Its channels lie along axis 1.
    """

    values: Tensor
    steps: Array


def largest_input(*bounds: float, **_: object) -> float:
    """The bound rule of an operator that only moves or selects elements."""
    return max(bounds)


class Reads(NamedTuple):
    """Whether a gradient reads the values of the call's inputs, and those of its result."""

    inputs: bool = True
    result: bool = True


def reading(reads: Reads | Callable[[Mapping[str, Any]], Reads]) -> Callable[[F], F]:
    """Marks a gradient, so that arrays of which it needs only the shapes are not kept for it."""

    def mark(rule: F) -> F:
        vars(rule)["opswitch_reads"] = reads
        return rule

    return mark


def reads_of(rule: object, attributes: Mapping[str, Any]) -> Reads:
    found = getattr(rule, "opswitch_reads", Reads())
    return found(attributes) if callable(found) else found
