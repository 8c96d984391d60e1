"""Tracing a function so that one graph holds at every value of the named lengths."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from opswitch.graph.tracing.errors import at_line
from opswitch.runtime.errors import TracingError
from opswitch.storage import Spec
from opswitch.storage.symbolic import Guard, SymbolicShapes

T = TypeVar("T")

# The values to trace at, in turn. A model may need its lengths to be small, large, round or equal,
# and one that happens to equal a fixed length is hard to tell from it.
_FIRST_VALUES = ((7, 6), (2, 1), (37, 6), (64, 32), (224, 32), (13, 0), (64, 0), (1024, 256))
_OTHER_VALUES = (*range(34), *(2**power + more for power in range(6, 21) for more in (0, 1)))
# A trace at such a length, as at the limit of an attribute, could fill the memory with constants.
_PAST_ANY_MODEL = 1 << 30


def for_all_lengths(
    leaves: Sequence[Any],
    make: Callable[[list[Any], list[str]], T],
    trace: Callable[[list[Any]], Any],
) -> T:
    """`make(leaves, names)`, with a free length for each name in a Spec.

    Where code has learnt something of a length, `trace` must refuse the other values.
    """
    shapes: list[Any] = [each.shape for each in leaves if isinstance(each, Spec)]
    names: list[Any] = list(dict.fromkeys(x for shape in shapes for x in shape if type(x) is str))

    def at(values: Sequence[Any]) -> list[Any]:
        by_name = dict(zip(names, values, strict=True))
        return [
            Spec([by_name.get(n, n) for n in x.shape], x.dtype, x.stype)
            if isinstance(x, Spec)
            else x
            for x in leaves
        ]

    @cache
    def is_refused(values: tuple[int, ...]) -> bool:
        with suppress(Exception):
            trace(at(values))
            return False
        return True

    if not names:
        return make(list(leaves), names)
    errors: list[Exception] = []
    refusals: list[Exception] = []
    for first, step in _FIRST_VALUES:
        symbolic = SymbolicShapes([first + step * number for number in range(len(names))])
        # A file must also take empty arrays, so nothing may be simplified as if they were not.
        symbolic.atoms = [atom._replace(least=0) for atom in symbolic.atoms]
        try:
            with symbolic.in_use():
                result = make(at(symbolic.lengths), names)
        except Exception as error:
            errors.append(error)
            continue
        if (found := _dependence(symbolic, is_refused)) is None:
            return result
        guard, which, other = found
        refusals.append(
            TracingError(
                f"the length {names[which]!r} cannot be left free. The model does something else "
                f"where it is {other} than where it is {symbolic.values[which]}, or uses it as a "
                "plain integer, as range(), np.arange and a slice of an ordinary array do. Give a "
                "number for it, or use x.shape[i] only in arithmetic and in the shapes and slices "
                f"of traced arrays{at_line(guard.source)}"
            )
        )
        if guard.reason == "result" and len(refusals) > 1:
            break
    raise (refusals or errors)[0]


def _dependence(
    symbolic: SymbolicShapes, is_refused: Callable[[tuple[int, ...]], bool]
) -> tuple[Guard, int, int] | None:
    """A guard that is no mere check of the input, with a length and a value that fail it."""
    # ONNX's nodes take empty arrays without a path of their own.
    for guard in [each for each in symbolic.guards.values() if each.reason != "emptiness"]:
        for at, values in _failures(symbolic, guard):
            if not is_refused(values):
                return guard, at, values[at]
    return None


def _failures(symbolic: SymbolicShapes, guard: Guard) -> Iterator[tuple[int, tuple[int, ...]]]:
    """For each free length, some values that fail the guard: the nearest, and round multiples."""
    own, is_costly = symbolic.values[: len(symbolic.lengths)], guard.reason == "guess"

    def fails(at: int, value: int) -> bool:
        with suppress(ZeroDivisionError):
            return not guard.holds(symbolic.at([*own[:at], value, *own[at + 1 :]]))
        return True

    for at, value in enumerate(own):
        edges = [each for each in guard.edges if each < _PAST_ANY_MODEL]
        near = {*_OTHER_VALUES, *(n + step for n in (value, *edges) for step in (-1, 0, 1))}
        near = {value - 1, value + 1} if is_costly else near
        # Where the engine takes a short cut for the lengths 0 and 1, its general path is right too.
        least = 0 if guard.reason == "result" else 2
        below = sorted((x for x in near if least <= x < value), reverse=True)
        multiples = [value * 2] if is_costly else [value * 2, -(-value // 64) * 128]
        for side in (below, sorted(x for x in near if x > value), *([x] for x in multiples)):
            if (found := next((other for other in side if fails(at, other)), None)) is not None:
                yield at, (*own[:at], found, *own[at + 1 :])
