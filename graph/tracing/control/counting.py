"""What a `for` runs over, as a count of items and the item at each position."""

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

import attrs
import numpy as np

from opswitch.graph.tracing.errors import in_engine
from opswitch.graph.tracing.known import KnownArray
from opswitch.graph.tracing.lowering import numbers
from opswitch.graph.tracing.lowering.numbers import INDEX_BITS, is_run_time
from opswitch.graph.tracing.scalars import Number, computed, plain
from opswitch.graph.tracing.values import Value
from opswitch.operators.primitives.control import require
from opswitch.storage.lengths import Length


class Counted(NamedTuple):
    """`anew` gives the iterable itself. One without a `count` can only be run through again."""

    anew: Callable[[], Iterable[Any]]
    count: Any = None
    item: Callable[[Any], Any] = operator.pos


def counted(value: Any) -> Counted | None:
    kind = type(value)
    if kind is Counted:
        return value  # type: ignore[no-any-return]
    if kind is range:
        return _range(value.start, value.stop, value.step)
    if kind is list or kind is tuple:
        return Counted(lambda: value)
    is_array = kind is KnownArray or issubclass(kind, Value)
    if (
        is_array
        and value.plain_class() is np.ndarray
        and value.ndim
        and value.dtype.kind in "biufc"
    ):
        return Counted(lambda: value, value.shape[0], value.__getitem__)
    return None


def counting(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call of `range`, `enumerate`, `zip` or `reversed`, or of whatever else has that name."""

    def real() -> Any:
        return function(*[x.anew() if type(x) is Counted else x for x in args], **kwargs)

    if (
        function is range
        and 0 < len(args) < 4
        and not kwargs
        and all(map(numbers.is_integer, args))
    ):
        start, stop, step = (0, *args, 1)[:3] if len(args) == 1 else (*args, 1)[:3]
        is_fixed = not (is_run_time(step) or isinstance(step, Value)) and step != 0
        return _range(start, stop, operator.index(step))._replace(anew=real) if is_fixed else real()
    parts: list[Any] = [*map(counted, args[: 1 if function is enumerate else None])]
    if not (parts and all(parts) and any(function is each for each in (enumerate, zip, reversed))):
        return real()
    if any(each.count is None for each in parts) or any(type(x) is list for x in args):
        return Counted(real)
    first = parts[0]
    if function is enumerate and kwargs.keys() <= {"start"} and len(args) + len(kwargs) < 3:
        start = (*args[1:], *kwargs.values(), 0)[0]
        if type(start) is int:
            return Counted(real, first.count, lambda at: (at + start, first.item(at)))
    # Other iterators cannot be reversed.
    is_sequence = type(args[0]) is not Counted or first.item.__name__ == "in_range"
    if function is reversed and len(args) == 1 and not kwargs and is_sequence:
        return Counted(real, first.count, lambda at: first.item(first.count - 1 - at))
    counts = [each.count for each in parts]
    if function is zip and kwargs.keys() <= {"strict"}:
        are_known = not any(map(is_run_time, counts))
        if not kwargs.get("strict") or (are_known and all(x == counts[0] for x in counts)):
            count = min(counts) if are_known else reduce(_smaller, counts)
            return Counted(real, count, lambda at: tuple([each.item(at) for each in parts]))
    return real()


def _smaller(first: Any, second: Any) -> Any:
    return in_engine(numbers.chosen, numbers.calculated(operator.lt, second, first), second, first)


def _as_python(value: Any) -> Any:
    if is_run_time(value) or isinstance(value, Value):
        return numbers.calculated(int, value)
    if type(plain(value)) is int:
        return value
    return computed(int, value) if type(value) is Number else int(value)


def as_index(value: Any) -> Any:
    """The same integer, with so few bits that arithmetic with it seldom needs a check."""
    if type(value) is int or type(value) is Length:
        return value

    def checked() -> Any:
        scalar = numbers.scalar_of(value)
        if scalar.bits > INDEX_BITS:
            require(abs(scalar.value >> 1) < 1 << (INDEX_BITS - 1))
        return numbers.number_of(attrs.evolve(scalar, bits=min(scalar.bits, INDEX_BITS)))

    return in_engine(checked)


def _range(start: Any, stop: Any, step: int) -> Counted:
    given, start, stop = (start, stop, step), _as_python(start), _as_python(stop)
    span = stop - start if step > 0 else start - stop

    def in_range(position: Any) -> Any:
        moved = position if step == 1 else position * step
        return moved if type(start) is int and not start else as_index(start) + moved

    count = span if abs(step) == 1 else (span + (abs(step) - 1)) // abs(step)
    return Counted(lambda: range(*given), count, in_range)
