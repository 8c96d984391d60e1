"""Constants: read-only arrays that can carry what kernels derive from them."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from opswitch.runtime.caches import Bounded
from opswitch.storage import layout
from opswitch.storage.layout import Array
from opswitch.storage.spec import Spec, require_memory

T = TypeVar("T")

# Kernels want another packing for each batch or image size; few of them differ.
MAX_FORMS = 8


class ConstantStore:
    """Owns the memory of one constant, and the forms derived from it.

    The constant is a plain ndarray whose `base` is this object. The `base` of a view of it is the
    constant, so views and copies are ordinary arrays. NumPy refuses to make it writable again,
    because the store exposes no writable buffer.
    """

    __slots__ = ("__array_interface__", "_memory", "forms")

    def __init__(self, memory: Array) -> None:
        self._memory = memory
        self.forms: Bounded[Hashable, Any] = Bounded(MAX_FORMS)
        self.__array_interface__ = {
            **memory.__array_interface__,
            "data": (memory.ctypes.data, True),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored_store, (self._memory,)


def _restored_store(memory: Array) -> object:
    return dense_constant(memory).base


def handle_of(array: Any) -> Any:
    """What identifies a constant, and keeps it one through a pickle."""
    return array.base if is_constant(array) else array


def array_of(handle: Any) -> Any:
    return np.asarray(handle) if type(handle) is ConstantStore else handle


def dense_constant(array: Array) -> Array:
    if is_constant(array):
        return array
    order = layout.nearest_order(array.shape, array.strides, array.itemsize)
    if _cannot_change(array) and array.flags.aligned and array.transpose(order).flags.c_contiguous:
        return np.asarray(ConstantStore(array))
    require_memory(Spec(array.shape, array.dtype))
    return np.asarray(ConstantStore(layout.copy_in_order(array, order)))


def _cannot_change(array: Array) -> bool:
    """Whether it is all of a constant or of some bytes, as a transposed or a parsed weight is."""
    whole: Any = array.base
    if type(getattr(whole, "base", None)) is bytes:
        whole = whole.base
    is_frozen = type(whole) is bytes or is_constant(whole)
    return is_frozen and not array.flags.writeable and array.nbytes == memoryview(whole).nbytes


def is_constant(array: object) -> bool:
    return type(getattr(array, "base", None)) is ConstantStore


def derived(array: Array, key: Hashable, make: Callable[[Array], T]) -> T:
    """`make(array)`, remembered under `key` for as long as `array` lives if it is a constant."""
    store: object = array.base
    if type(store) is not ConstantStore:
        return make(array)
    form: T | None = store.forms.find(key)
    if form is None:
        form = store.forms[key] = make(array)
    return form


def forget_derived(array: object) -> None:
    if type(store := getattr(array, "base", None)) is ConstantStore:
        store.forms = Bounded(MAX_FORMS)
