"""The gradient of a sparse array, kept as the function that would compute it.

It is usually dense, and may be far too large to form. The step that made the sparse array mostly
needs it only at the stored places, and then it is computed there alone.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from opswitch.operators.arrays.binary import elemwise_add
from opswitch.operators.primitives.structure import from_parts, sparsifiers
from opswitch.runtime.errors import Unsupported
from opswitch.storage import CSR, Tensor
from opswitch.storage.tensors import stype


class Postponed(NamedTuple):
    """`function(*operands)`, which gives a list. Each operand is an array or None."""

    function: Callable[..., list[Tensor]]
    operands: Sequence[Tensor]

    @staticmethod
    def of(function: Callable[..., list[Tensor]], arguments: Sequence[Any]) -> "Postponed":
        """Any argument may be postponed itself, and stands for its one result."""
        parts = [x if type(x) is Postponed else Postponed(_listed, [x]) for x in arguments]
        inner = [(each.function, len(each.operands)) for each in parts]
        operands = [operand for each in parts for operand in each.operands]
        return Postponed(_Composed(function, inner), operands)

    def formed(self) -> list[Tensor]:
        return self.function(*self.operands)

    def sampled(self) -> list[Tensor]:
        """The same, from the stored values alone if that can be done."""
        with suppress(Unsupported):
            return sparsifiers[0](self.function, self.operands)
        return self.formed()


class _Composed:
    def __init__(self, outer: Any, inner: Sequence[tuple[Any, int]]) -> None:
        self._outer, self._inner = outer, inner

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        arguments, start = [], 0
        for function, count in self._inner:
            arguments += function(*operands[start : (start := start + count)])
        results: list[Tensor] = self._outer(*arguments)
        return results


def _listed(*values: Any) -> list[Any]:
    return list(values)


def formed(gradient: Any) -> Tensor:
    return gradient.formed()[0] if type(gradient) is Postponed else gradient


def added(first: Any, second: Any) -> Any:
    if Postponed in (type(first), type(second)):
        return Postponed.of(lambda a, b: [elemwise_add(a, b)], [first, second])
    return elemwise_add(first, second)


def in_structure(gradient: Postponed, values: Tensor, *parts: Tensor, **attrs: Any) -> Tensor:
    """Its elements at the places of a CSR array that was made from these parts."""
    marks = from_parts(np.ones_like(values), *parts, **attrs)
    return Postponed.of(_masked, [marks, gradient]).sampled()[0]


def _masked(marks: Tensor, gradient: Tensor) -> list[Tensor]:
    """Where it has to be formed after all, no mask is needed."""
    if stype(marks) is CSR:
        return [gradient]
    return [np.where(marks != 0, gradient, 0)]
