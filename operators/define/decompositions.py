"""The one table of how a function, or an operator, is made of simpler NumPy functions.

Tracing, gradients, loops and the ONNX writer each expand from it what they have no rule for. An
entry takes the function's own arguments, as arrays or as traced ones, with any lengths. It gives
the function's value, to rounding, for every dtype and for NaN, infinities, signed zeros, integer
limits and tails. It raises `TypeError` for a call that it cannot answer. No arithmetic shows the
sign of a NaN, so every NaN counts as positive.
"""

from collections.abc import Callable
from typing import Any

from opswitch.dispatch.operator import F
from opswitch.runtime import special

#: By function, by operator, by `special.key`, or by a name such as "ufunc.reduce".
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
_OF_FINITE_FLOATS: dict[Any, Callable[..., Any]] = {}


def decomposes(*functions: Any, finite_floats: bool = False) -> Callable[[F], F]:
    """With `finite_floats` the entry holds only for those, which is enough for a gradient."""

    def register(decomposition: F) -> F:
        entries = _OF_FINITE_FLOATS if finite_floats else DECOMPOSITIONS
        entries.update(dict.fromkeys(filter(None, functions), decomposition))
        return decomposition

    return register


def decomposition_of(function: Any, finite_floats: bool = False) -> Callable[..., Any] | None:
    key = special.key(function)
    return (finite_floats and _OF_FINITE_FLOATS.get(key)) or DECOMPOSITIONS.get(key)
