"""The check that a gradient, which runs its function again, reads what the call has read."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from opswitch.dispatch.keys import value_key
from opswitch.graph.tracing.arguments import is_array
from opswitch.graph.tracing.captures import digest
from opswitch.graph.tracing.sandbox.guards import Reader
from opswitch.runtime import locks
from opswitch.runtime.caches import Bounded
from opswitch.runtime.errors import InvalidValue
from opswitch.storage.tensors import as_tensor

_MOST_STAMPS = 1 << 14
_CHANGED = (
    "the function reads a global, an attribute or an array that has changed since its call, so "
    "its gradient would be wrong; pass that value as an argument"
)


class Outside(NamedTuple):
    """`state` is a digest of the arrays and numbers that `form` reads, or None if it fails."""

    form: Reader
    function: Callable[..., Any]
    state: object

    @classmethod
    def now(cls, form: Reader, function: Callable[..., Any]) -> "Outside":
        leaves = form.read_outside(function)
        if leaves is None:
            return cls(form, function, None)
        state = [digest(as_tensor(x)) if is_array(x) else value_key(x) for x in leaves]
        return cls(form, function, tuple(state))

    def require_unchanged(self) -> None:
        if self.now(self.form, self.function).state != self.state:
            raise InvalidValue(_CHANGED)


_unused = itertools.count(1)
_stamps: Bounded[Outside, int] = Bounded(_MOST_STAMPS)
_stamped: Bounded[int, Outside] = Bounded(_MOST_STAMPS)


def stamp_of(outside: Outside | None) -> int:
    """A number for it, since a graph of PyTorch's hands only tensors to its backward pass."""
    if outside is None:
        return 0
    with locks.tables:
        stamp = _stamps.find(outside) or next(_unused)
        _stamps[outside], _stamped[stamp] = stamp, outside
    return stamp


def require_unchanged_since(stamp: int) -> None:
    if not stamp:
        return
    if (outside := _stamped.find(stamp)) is None:
        raise InvalidValue(_CHANGED)
    outside.require_unchanged()
