"""The private copies that graphs keep of ordinary arrays, and the test of what an array holds."""

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
from xxhash import xxh3_128

from opswitch.storage import Array, Device, Tensor
from opswitch.storage.casts import constant
from opswitch.storage.constants import derived, is_constant
from opswitch.storage.layout import nearest_order
from opswitch.storage.tensors import as_tensor, buffers, device_of


class Captures:
    """Equal arrays share one copy, and so its packed forms, for as long as any graph holds it."""

    def __init__(self) -> None:
        self._copies: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()

    def copy_of(self, array: Any) -> Tensor:
        if is_constant(array) or device_of(array) is not Device.CPU:
            return array
        key = digest(array := as_tensor(array))
        if (copy := self._copies.get(key)) is None:
            copy = self._copies[key] = constant(array)
        return copy


def digest(tensor: Tensor) -> Hashable:
    """Equal for tensors with the same bits in the same layout. It reads each byte once."""
    return tensor.shape, *(derived(each, "digest", _digest) for each in buffers(tensor))


def _digest(array: Array) -> Hashable:
    order = nearest_order(array.shape, array.strides, array.itemsize)
    in_memory = np.ascontiguousarray(array.transpose(order)).reshape(-1).view(np.uint8)
    return array.dtype.str, order, xxh3_128(in_memory.data).intdigest()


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
