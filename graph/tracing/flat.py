"""What stands in for `array.flat`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opswitch.graph.tracing.lowering.table import as_array
from opswitch.graph.tracing.scalars import Lowered, concrete, plain
from opswitch.graph.tracing.stand_ins import operand
from opswitch.operators.primitives.indexing import ARRAY, numpy_gather
from opswitch.runtime.errors import InvalidValue


class Flat:
    """The elements in C order, whatever the layout. Reading copies, and writing repeats values."""

    def __init__(self, array: Any) -> None:
        self.base = array
        self._array = array if array.ndim else array[None]

    def __getitem__(self, index: Any) -> Any:
        if _is_traced_mask(index := _only_entry(index)):
            return self.copy()[index]
        return self._array[np.unravel_index(self._positions(index), self._array.shape)]

    def __setitem__(self, index: Any, value: Any) -> None:
        array = self._array
        if isinstance(value, Flat):
            value = value.copy()
        if not _is_traced_mask(index := _only_entry(index)):
            self._store(self._positions(index), value)
        elif np.ndim(plain(value)):
            np.place(array, index, self._converted(value))
        else:
            array[index.reshape(array.shape)] = value

    def _store(self, positions: Any, value: Any) -> None:
        shape = np.shape(plain(value))
        if shape and not np.ndim(positions):
            raise InvalidValue(f"one element of .flat cannot take an array of shape {shape}")
        if 0 in shape:
            return
        if shape and shape != positions.shape:
            value = np.resize(self._converted(value), positions.shape)
        self._array[np.unravel_index(positions, self._array.shape)] = value

    def _converted(self, value: Any) -> Any:
        dtype = self._array.dtype
        return as_array(value, dtype).astype(dtype, copy=False)

    def _positions(self, index: Any) -> Any:
        size = self._array.size
        if isinstance(index, Lowered):
            return numpy_gather(np.arange(size), index, key=(ARRAY,))
        if type(index) is slice:
            return np.arange(*index.indices(size))
        return range(size)[index] if type(index) is int else np.arange(size).flat[index]

    def copy(self) -> Any:
        return self._array.flatten()

    def __len__(self) -> int:
        return int(self._array.size)

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))


def _only_entry(index: Any) -> Any:
    return concrete(operand(index[0] if type(index) is tuple and len(index) == 1 else index))


def _is_traced_mask(index: Any) -> bool:
    return isinstance(index, Lowered) and as_array(index).dtype == bool


def _comparison(name: str) -> Any:
    return lambda self, other: getattr(self.copy(), name)(other)


for _name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
    setattr(Flat, _name, _comparison(_name))
