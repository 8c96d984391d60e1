"""The values that gradients will read, kept from being overwritten."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import attrs
import numpy as np
from xxhash import xxh3_128_digest

from opswitch.dispatch import hooks
from opswitch.graph.gradients.backward import Entry
from opswitch.graph.gradients.moves import moved_input
from opswitch.graph.tracing.captures import same_contents
from opswitch.graph.tracing.stand_ins import innermost
from opswitch.graph.tracing.values import Value
from opswitch.operators.arrays.dot import dot
from opswitch.operators.arrays.embedding import embedding
from opswitch.operators.arrays.indexing import take
from opswitch.operators.primitives.elementwise import numpy_astype, numpy_full_like
from opswitch.operators.primitives.indexing import numpy_gather
from opswitch.registry.facts import reads_of
from opswitch.runtime.pool import recycled_bytes
from opswitch.storage import DENSE, Array, Tensor
from opswitch.storage.casts import map_buffers
from opswitch.storage.constants import is_constant
from opswitch.storage.layout import address_of, allocator, nearest_order
from opswitch.storage.tensors import buffers, stype

# Their gradients need only the shapes of the first input and of the result.
_MOVES = (numpy_astype, numpy_full_like, numpy_gather)
_LARGE = 1 << 16
# The gradient of each input reads only the other, which spares a pass over a large table.
_BILINEAR = (dot, embedding, take)


@attrs.define
class _Saved:
    """`values[position]`, in the inputs or the outputs of `entry`, is `original` or a copy."""

    entry: Entry
    values: list[Tensor]
    position: int
    original: Tensor
    digest: list[bytes] | None = None

    @property
    def is_copied(self) -> bool:
        return self.values[self.position] is not self.original

    def spoil(self, writer: str) -> None:
        name = "the result"
        if self.values is not self.entry.outputs:
            name = f"input {self.entry.op.schema.input_name(self.position)!r}"
        self.entry.spoiled = self.entry.spoiled or f"{name} was changed in place by {writer}"


class Copies:
    """One copy serves every call that reads the same memory, while that holds the same values."""

    def __init__(self) -> None:
        self._latest: dict[object, Array] = {}

    def of(self, value: Tensor) -> Tensor:
        return map_buffers(value, self._of_dense)

    def _of_dense(self, array: Array) -> Array:
        copy = self._latest.get(key := (address_of(array), array.shape, array.strides))
        if copy is None or not same_contents(copy, array):
            copy = self._latest[key] = _copy(array)
        return copy


def _copy(array: Array) -> Array:
    """A gradient that computes its function again must read the copy in the same memory order."""
    order = nearest_order(array.shape, array.strides, array.itemsize)
    copy = allocator(array.shape, array.dtype, order, recycled_bytes)()
    if copy.flags.fnc and not array.flags.fnc:
        # With a gap after each column, the order "A" still means by rows.
        copy = np.empty((len(array) + 1, *array.shape[1:]), array.dtype, "F")[:-1]
    copy[...] = array
    return copy


class SavedValues:
    """While the function runs, a value is copied before it is written. Later, that is an error.

    Only operators and traced values announce their writes. So an array that plain NumPy code can
    reach is replaced by `copy_of(array)`. Without that function, its digest is compared.
    """

    def __init__(self, copy_of: Callable[[Tensor], Tensor] | None, regions: Sized) -> None:
        """A write inside one of the `regions` that open later is told again as the region's."""
        self.is_recording, self._regions, self._depth = True, regions, len(regions)
        self._copy_of = copy_of
        self._exposed: set[int] = set()
        self._by_owner: dict[object, list[_Saved]] = defaultdict(list)
        hooks.listen_to_writes(self)

    def expose(self, arrays: Iterable[Any]) -> None:
        """The caller holds these, and may write to them unannounced."""
        self._exposed.update(*map(memory_owners, arrays))

    def add(self, entry: Entry, are_traced: Sequence[bool]) -> None:
        op, reads = entry.op, reads_of(entry.op.gradient, entry.attrs)
        entry.inputs = entry.inputs if reads.inputs else [*map(_only_shape, entry.inputs)]
        entry.outputs = entry.outputs if reads.result else [*map(_only_shape, entry.outputs)]
        # What the call itself changes, such as moving statistics, is state and not an operand.
        unread, reads_result = set(op.mutated_positions(entry.attrs)), reads.result
        if entry.views is not None:
            unread.add(1)
        elif op.primitive and (moved := moved_input(entry.attrs)) is not None:
            unread, reads_result = {moved}, False
        elif op.operator in _MOVES or (op.returns_view and op.built_in):
            unread, reads_result = {0}, False
        elif op.operator in _BILINEAR:
            unread, reads_result = {at for at in (0, 1) if not are_traced[1 - at]}, False
        for at in range(len(entry.inputs) if reads.inputs else 0):
            if at not in unread:
                self._save(entry, entry.inputs, at, are_traced[at])
        for at in range(len(entry.outputs) if reads_result else 0):
            self._save(entry, entry.outputs, at, True)

    def add_region(self, entry: Entry) -> None:
        """Before it runs, as its gradient needs what it is about to overwrite."""
        for at in range(len(entry.inputs)):
            self._save(entry, entry.inputs, at, True)

    def _save(self, entry: Entry, values: list[Tensor], at: int, is_traced: bool) -> None:
        if (value := values[at]) is not None:
            saved = _Saved(entry, values, at, value)
            self._by_owner[_owner(innermost(value))].append(saved)
            if not is_traced or self._is_exposed(value):
                self._protect(saved)

    def _is_exposed(self, value: Tensor) -> bool:
        return not self._exposed.isdisjoint(memory_owners(value))

    def _protect(self, saved: _Saved) -> None:
        value = saved.original
        if isinstance(value, Value) or all(map(is_constant, buffers(value))):
            return
        if self._copy_of is None:
            saved.digest = _digest(value)
        elif type(value) is np.ndarray and 0 in value.strides and value.size:
            saved.values[saved.position] = np.broadcast_to(
                self._copy_of(_stored(value)), value.shape
            )
        else:
            saved.values[saved.position] = self._copy_of(value)

    def hand_over(self, results: Iterable[Any]) -> None:
        """The function has returned, and its caller gets these."""
        if self._copy_of is not None:
            self.expose(results)
        for group in self._by_owner.values():
            for saved in group:
                if saved.digest is not None and saved.digest != _digest(saved.original):
                    saved.spoil("NumPy")
                elif self._copy_of and not saved.is_copied and self._is_exposed(saved.original):
                    self._protect(saved)
        self._copy_of = None

    def written(self, array: Tensor, operator: str) -> None:
        if len(self._regions) > self._depth:
            return
        owner, copies = _owner(array), dict[int, tuple[Tensor, Tensor]]()
        for key in list(self._by_owner) if owner is None else (owner, None):
            # Copying all of an owner's at once keeps a loop of writes from searching them again.
            is_hit = self.is_recording and key is not None and key == owner
            for saved in self._by_owner.pop(key, ()):
                value = saved.original
                if not (is_hit or overlap(innermost(value), array)):
                    self._by_owner[key].append(saved)
                elif self.is_recording and saved.is_copied:
                    continue
                elif saved.digest is not None and saved.digest != _digest(value):
                    saved.spoil("NumPy")
                elif self.is_recording and stype(value) is DENSE:
                    if id(value) not in copies:
                        copier = _copy if type(value) is np.ndarray else numpy_astype
                        copies[id(value)] = value, copier(value)
                    saved.values[saved.position] = copies[id(value)][1]
                else:
                    saved.spoil(operator)

    def clear(self) -> None:
        self._by_owner.clear()

    def __iter__(self) -> Iterator[Tensor]:
        return (each.values[each.position] for group in self._by_owner.values() for each in group)


def _digest(value: Tensor) -> list[bytes]:
    return [
        xxh3_128_digest(_stored(part).ravel("K").view(np.uint8).data) for part in buffers(value)
    ]


def _stored(array: Array) -> Array:
    """Without the repeats of a broadcast array."""
    return array[..., *(slice(None if step else 1) for step in array.strides)]


def _only_shape(value: Tensor) -> Tensor:
    """For a large array, whose memory is then free once the function has dropped it."""
    is_large = type(value) is np.ndarray and value.dtype.kind == "f" and value.size >= _LARGE
    return np.broadcast_to(value.dtype.type(0), value.shape) if is_large else value


def _owner(value: Tensor) -> object:
    """A key that all views of the value's memory share, or None if there is no such key."""
    if isinstance(value, Value):
        return value.owner
    while type(getattr(value, "base", None)) is np.ndarray:
        value = value.base
    return id(value) if type(value) is np.ndarray and value.base is None else None


def memory_owners(value: Any) -> set[int]:
    """The identities of whatever owns the value's memory."""
    value = innermost(value)
    if isinstance(value, Value):
        return {id(value.owner)}
    owners = {id(value)}
    # An operator gets a sparse array of another format as a copy.
    parts: Sequence[Any] = buffers(value) if getattr(value, "format", "csr") == "csr" else ()
    for part in parts:
        while getattr(part, "base", None) is not None:
            part = part.base
        owners.add(id(part))
    return owners


def overlap(first: Tensor, second: Tensor) -> bool:
    if isinstance(first, Value) or isinstance(second, Value):
        return _owner(first) is _owner(second)
    if type(first) is type(second) is np.ndarray:
        # The second test tells apart views that interleave, such as two columns of a matrix.
        return np.may_share_memory(first, second) and np.shares_memory(first, second)
    parts = buffers(first)
    return first is second or any(overlap(part, x) for part in parts for x in buffers(second)[:1])
