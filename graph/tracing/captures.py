"""The private copies that a compiled function keeps of the arrays it closes over."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from opswitch.storage import Array, Device, Tensor
from opswitch.storage.casts import constant
from opswitch.storage.constants import is_constant
from opswitch.storage.tensors import as_tensor, buffers, device_of

_SAMPLE_SIZE = 16


class _Captured(NamedTuple):
    """Neither keeps the original alive. Each gives None once its array is gone."""

    original: Callable[[], Tensor]
    copy: Callable[[], Tensor]


class Captures:
    """Copies each array once, for all signatures, unless the function itself changes it."""

    def __init__(self) -> None:
        self._captured: dict[Hashable, _Captured] = {}
        self._refilled: set[Hashable] = set()
        # Arrays that the function makes anew in each trace share a copy while they are equal.
        self._by_sample: weakref.WeakValueDictionary[Hashable, Tensor]
        self._by_sample = weakref.WeakValueDictionary()
        self._at_start: dict[Hashable, Tensor] = {}
        self._sampled: Counter[Hashable] = Counter()
        self._used: set[Hashable] = set()

    def start_trace(self) -> None:
        """Note what each array holds now. A change after this is the function's own."""
        self.end_trace()
        for key, captured in list(self._captured.items()):
            if (original := captured.original()) is not None:
                copy, now = captured.copy(), as_tensor(original)
                self._at_start[key] = copy if same_contents(copy, now) else constant(now)

    def end_trace(self) -> None:
        self._at_start, self._sampled, self._used = {}, Counter(), set()
        self._captured = {
            key: each
            for key, each in self._captured.items()
            if each.original() is not None and each.copy() is not None
        }
        self._refilled &= self._captured.keys()

    def copy_of(self, array: Any) -> Tensor:
        if is_constant(array) or device_of(array) is not Device.CPU:
            return array
        (owner, key), now = _identity(array), as_tensor(array)
        known = self._captured.get(key)
        if known and known.original() is not None and (copy := known.copy()) is not None:
            if key not in self._refilled and same_contents(self._at_start[key], now):
                if key not in self._used:
                    self._used.add(key)
                    self._next_key(copy)
                return copy
            self._refilled.add(key)
            return self._shared_copy(now)
        copy = self._shared_copy(now)
        if type(owner).__weakrefoffset__:
            # A part of an array, of which there can be thousands, lasts only as long as a trace.
            is_part = isinstance(array, np.ndarray) and array.nbytes != owner.nbytes
            kept = weakref.ref(copy) if is_part else lambda: copy
            self._captured[key], self._at_start[key] = _Captured(_weakly(array, owner), kept), copy
            self._used.add(key)
            self._refilled.discard(key)
        return copy

    def _next_key(self, array: Tensor) -> Hashable:
        """Equal arrays of one trace are counted apart, since they may differ in another process."""
        values = buffers(array)[0]
        sample = array.shape, array.dtype, values.flat[:: values.size // _SAMPLE_SIZE | 1].tobytes()
        self._sampled[sample] += 1
        return sample, self._sampled[sample]

    def _shared_copy(self, array: Tensor) -> Tensor:
        copy = self._by_sample.get(key := self._next_key(array))
        if not same_contents(copy, array):
            copy = self._by_sample[key] = constant(array)
        return copy


def _identity(array: Any) -> tuple[Any, Hashable]:
    """The object that owns the array's memory, and a key that equal views of it share."""
    if not isinstance(array, np.ndarray):
        return array, id(array)
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    return owner, (id(owner), array.ctypes.data, array.shape, array.strides, array.dtype)


def _weakly(array: Any, owner: Any) -> Callable[[], Tensor]:
    """A weak reference to a view, which holds for as long as the memory under it does."""
    alive = weakref.ref(owner)
    if array is owner:
        return alive
    interface = array.__array_interface__

    def view() -> Tensor:
        holder = SimpleNamespace(__array_interface__=interface, owner=alive())
        return None if holder.owner is None else np.asarray(holder)

    return view


def same_contents(first: Tensor, second: Tensor) -> bool:
    """Bit for bit, so that NaN equals itself and the two zeros differ."""
    if type(first) is not type(second) or (first.shape, first.dtype) != (
        second.shape,
        second.dtype,
    ):
        return False
    return all(map(np.array_equal, map(_bits, buffers(first)), map(_bits, buffers(second))))


def _bits(array: Array) -> Array:
    return array.view(f"{'u' if array.itemsize <= 8 else 'V'}{array.itemsize}")
