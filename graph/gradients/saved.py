"""The values that gradients will read, kept from being overwritten."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.gradients.backward import Entry
from opswitch.graph.tracing.values import Value
from opswitch.operators.primitives.elementwise import numpy_astype, numpy_full_like
from opswitch.operators.primitives.indexing import numpy_gather
from opswitch.registry.facts import reads_of
from opswitch.storage import DENSE, Tensor
from opswitch.storage.tensors import buffers, stype

# Their gradients need only the shapes of the first input and of the result.
_MOVES = (numpy_astype, numpy_full_like, numpy_gather)
_LARGE = 1 << 16


class _Saved(NamedTuple):
    """`values[position]`, in the inputs or the outputs of `entry`."""

    entry: Entry
    values: list[Tensor]
    position: int

    @property
    def name(self) -> str:
        if self.values is self.entry.outputs:
            return "the result"
        return f"input {self.entry.op.schema.input_name(self.position)!r}"


class SavedValues:
    """While the function runs, a value is copied before it is written. Later, that is an error."""

    def __init__(self) -> None:
        self.is_recording = True
        self._by_owner: dict[object, list[_Saved]] = defaultdict(list)
        hooks.listen_to_writes(self)

    def add(self, entry: Entry) -> None:
        op, reads = entry.op, reads_of(entry.op.gradient, entry.attrs)
        entry.inputs = entry.inputs if reads.inputs else [*map(_only_shape, entry.inputs)]
        entry.outputs = entry.outputs if reads.result else [*map(_only_shape, entry.outputs)]
        # What the call itself changes, such as moving statistics, is state and not an operand.
        unread, outputs = set(op.mutated_positions(entry.attrs)), entry.outputs
        if entry.views is not None:
            unread.add(1)
        elif op.operator in _MOVES or (op.returns_view and op.built_in):
            unread, outputs = {0}, []
        inputs = [
            _Saved(entry, entry.inputs, at) for at in range(len(entry.inputs)) if at not in unread
        ]
        for saved in (*inputs, *(_Saved(entry, outputs, at) for at in range(len(outputs)))):
            if (value := saved.values[saved.position]) is not None:
                self._by_owner[_owner(innermost(value))].append(saved)

    def written(self, array: Tensor, operator: str) -> None:
        owner, copies = _owner(array), dict[int, tuple[Tensor, Tensor]]()
        for key in list(self._by_owner) if owner is None else (owner, None):
            # Copying all of an owner's at once keeps a loop of writes from searching them again.
            is_hit = self.is_recording and key is not None and key == owner
            for saved in self._by_owner.pop(key, ()):
                value = saved.values[saved.position]
                if not (is_hit or overlap(innermost(value), array)):
                    self._by_owner[key].append(saved)
                elif self.is_recording and stype(value) is DENSE:
                    if id(value) not in copies:
                        copies[id(value)] = value, numpy_astype(value)
                    saved.values[saved.position] = copies[id(value)][1]
                else:
                    saved.entry.spoiled = (
                        saved.entry.spoiled or f"{saved.name} was changed in place by {operator}"
                    )

    def clear(self) -> None:
        self._by_owner.clear()

    def __iter__(self) -> Iterator[Tensor]:
        return (each.values[each.position] for group in self._by_owner.values() for each in group)


def _only_shape(value: Tensor) -> Tensor:
    """For a large array, whose memory is then free once the function has dropped it."""
    is_large = type(value) is np.ndarray and value.dtype.kind == "f" and value.size >= _LARGE
    return np.broadcast_to(value.dtype.type(0), value.shape) if is_large else value


def innermost(value: Tensor) -> Tensor:
    """What a value stands for, through any number of tapes."""
    while "primal" in getattr(value, "__dict__", ()):
        value = value.primal
    return value


def _owner(value: Tensor) -> object:
    """A key that all views of the value's memory share, or None if there is no such key."""
    if isinstance(value, Value):
        return value.owner
    while type(getattr(value, "base", None)) is np.ndarray:
        value = value.base
    return id(value) if type(value) is np.ndarray and value.base is None else None


def overlap(first: Tensor, second: Tensor) -> bool:
    if isinstance(first, Value) or isinstance(second, Value):
        return _owner(first) is _owner(second)
    if type(first) is type(second) is np.ndarray:
        # The second test tells apart views that interleave, such as two columns of a matrix.
        return np.may_share_memory(first, second) and np.shares_memory(first, second)
    parts = buffers(first)
    return first is second or any(overlap(part, x) for part in parts for x in buffers(second)[:1])
