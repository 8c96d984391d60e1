"""The private copies that a compiled function keeps of the arrays it closes over."""

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from opswitch.storage.casts import constant
from opswitch.storage.constants import is_constant
from opswitch.storage.kinds import Device
from opswitch.storage.tensors import Tensor, buffers, device_of


def identity(array: Any) -> tuple[object, Hashable]:
    """The object that owns the array's memory, and a key that equal views of it share."""
    if not isinstance(array, np.ndarray):
        return array, id(array)
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    return owner, (id(owner), array.ctypes.data, array.shape, array.strides, array.dtype)


def same_contents(first: Tensor, second: Tensor) -> bool:
    return all(
        np.array_equal(one, other, equal_nan=one.dtype.kind == "f")
        for one, other in zip(buffers(first), buffers(second), strict=True)
    )


class Captures:
    """Copies each array once, for all signatures. A copy is forgotten with its original."""

    def __init__(self) -> None:
        self._copies: dict[Hashable, tuple[object, Tensor]] = {}

    def __contains__(self, array: Any) -> bool:
        return identity(array)[1] in self._copies

    def copy_of(self, array: Any) -> Tensor:
        if is_constant(array) or device_of(array) is not Device.CPU:
            return array
        owner, key = identity(array)
        if key not in self._copies:
            if not type(owner).__weakrefoffset__:
                return constant(array)
            # Through a weak reference, so that dropping the function frees the copies at once.
            myself = weakref.ref(self)

            def forget(_: object) -> None:
                if (captures := myself()) is not None:
                    captures._copies.pop(key, None)

            self._copies[key] = weakref.ref(owner, forget), constant(array)
        return self._copies[key][1]
