"""Keys by which caches know arrays and attributes."""

import copy
import io
import itertools
import pickle
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from types import BuiltinFunctionType
from typing import Any, TypeVar

import numpy as np

from opswitch.storage import Spec, Tensor
from opswitch.storage.constants import ConstantStore
from opswitch.storage.csr import has_many_values
from opswitch.storage.lengths import Length
from opswitch.storage.tensors import spec_of

T = TypeVar("T")

_serial_numbers = itertools.count(-1, -1)


def tensor_key(tensor: Tensor) -> tuple[object, object, object, object]:
    """What a plan may depend on. `entry.py` writes the first two cases inline."""
    if type(tensor) is np.ndarray:
        base: object = tensor.base
        return tensor.shape, tensor.strides, tensor.dtype, type(base) is ConstantStore
    if tensor is None:
        return None, None, None, None
    if isinstance(tensor, Spec) or hasattr(tensor, "__dlpack_device__"):
        return (spec := spec_of(tensor)), spec.many_values, None, None
    return tensor.shape, has_many_values(tensor), tensor.dtype, type(tensor)


def tensor_keys(tensors: Iterable[Tensor]) -> list[object]:
    """Their keys end to end: one flat tuple hashes and compares sooner than nested ones."""
    return [part for tensor in tensors for part in tensor_key(tensor)]


def value_key(value: Any) -> object:
    """A key that tells 1 from 1.0 from True and 0.0 from -0.0, however deep in `value` they lie.

    A plain NaN equals itself. The key can be hashed if `value` can, or is a list or an array.
    One of the engine's own attribute classes gives its key through `as_key`.
    """
    kind: Any = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is tuple or kind is list:
        return (kind, *map(value_key, value))
    if kind is Length:
        return value.shapes, value.terms
    if kind is float:
        return kind, value if value and value == value else repr(value)
    if kind is bool or kind.__eq__ is object.__eq__ or isinstance(value, np.dtype | Enum):
        return kind, value
    if "as_key" in vars(kind):
        return value.as_key()
    if kind is np.ndarray or isinstance(value, np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    return fingerprint(value) if isinstance(value, np.ndarray) else (value, fingerprint(value))


class _Fingerprinter(pickle.Pickler):
    """Pickles contents. Whatever is compared by identity, such as a function, is only noted."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.noted: list[object] = []

    def persistent_id(self, value: object) -> int | None:
        kind: Any = type(value)
        if kind.__eq__ is object.__eq__ or isinstance(value, type | BuiltinFunctionType):
            self.noted.append(value)
            return len(self.noted)
        return None


def fingerprint(value: object) -> tuple[object, tuple[object, ...]]:
    """What `value` holds now: its contents, and the objects in it that count by identity."""
    pickler = _Fingerprinter(file := io.BytesIO())
    try:
        pickler.dump(value)
    except Exception:
        # Its contents cannot be compared, so it equals no other value.
        return next(_serial_numbers) if isinstance(value, tuple) else id(value), ()
    return file.getvalue(), tuple(pickler.noted)


def snapshot(value: T) -> T:
    """`value` as it is now, whatever changes it later. What compares by identity is shared."""
    kind: Any = type(value)
    if kind in (int, float, bool, str, Length) or value is None or kind.__eq__ is object.__eq__:
        return value
    if kind is tuple:
        return tuple(map(snapshot, value))  # type: ignore[call-overload, return-value]
    pickler = _Fingerprinter(io.BytesIO())
    with suppress(Exception):
        pickler.dump(value)
        return copy.deepcopy(value, {id(each): each for each in pickler.noted})
    return value
