"""Indexing and assignment."""

import operator
from functools import partial
from typing import Any

import numpy as np

from opswitch.dispatch.hooks import Traced
from opswitch.graph.tracing.lowering import unlowered
from opswitch.graph.tracing.lowering.numbers import as_dtype, is_run_time, kinds_of, scalar_of
from opswitch.graph.tracing.lowering.ragged import fitted, in_region, is_unknown_integer, settled
from opswitch.graph.tracing.lowering.table import (
    as_array,
    as_mask,
    leaves_of,
    lowers,
    scalar_if_0d,
    writable,
)
from opswitch.graph.tracing.scalars import Lowered, Number, computed, plain
from opswitch.operators.numpy.operands import grid_of
from opswitch.operators.primitives.elementwise import numpy_astype
from opswitch.operators.primitives.indexing import (
    ARRAY,
    SCALAR,
    Key,
    numpy_gather,
    numpy_reshape,
    numpy_view,
    numpy_write,
    selected_shape,
)
from opswitch.runtime.errors import InvalidType
from opswitch.storage import Shape, Tensor
from opswitch.storage.lengths import as_length, lifted


def _split(shape: Shape, index: Any) -> tuple[Key, list[Tensor]]:
    """An index as a key and the arrays in it."""
    key: list[Any] = []
    arrays = []
    for entry in index if isinstance(index, tuple) else (index,):
        if entry is None or entry is ...:
            key.append(entry)
        elif type(entry) is slice:
            ends = entry.start, entry.stop, entry.step
            key.append(
                tuple([x if x is None or is_unknown_integer(x) else as_length(x) for x in ends])
            )
        elif is_run_time(entry) and all(np.dtype(x).kind in "iu" for x in kinds_of(entry) or ()):
            key.append(SCALAR)
            arrays.append(scalar_of(entry).value)
        elif isinstance(entry, int | np.integer) and type(entry) is not bool:
            key.append(as_length(entry))
        else:
            is_empty = isinstance(entry, list | tuple) and not [*leaves_of(entry)]
            array = as_array(entry, np.intp if is_empty else None)
            is_scalar = getattr(array, "kind", None) is np.generic and array.dtype.kind in "iu"
            key.append(SCALAR if is_scalar else ARRAY)
            arrays.append(array)
    return settled(shape, tuple(key), arrays) if in_region() else (tuple(key), arrays)


def _identity(index: Any) -> tuple[object, ...]:
    """Equal for one index that is given twice, while its parts live."""
    entries = index if isinstance(index, tuple) else (index,)
    parts = [(x.start, x.stop, x.step) if type(x) is slice else (x,) for x in entries]
    return tuple([tuple([x if type(x) is int else (id(x),) for x in each]) for each in parts])


def without_masks(shape: Shape, key: Key, arrays: list[Tensor]) -> tuple[Key, list[Tensor]] | None:
    """With the positions that each mask selects in its place, if those are known."""
    if not any(each.dtype == bool for each in arrays):
        return key, arrays
    selected_shape(shape, key, arrays)
    new_key, new_arrays, rest = list[Any](), list[Tensor](), iter(arrays)
    for entry in key:
        array = next(rest) if type(entry) is str else None
        if array is None or array.dtype != bool:
            new_key.append(entry)
            new_arrays += [] if array is None else [array]
            continue
        mask = array if isinstance(array, np.ndarray) else array.contents(bool)
        if mask is None or not mask.ndim:
            return None
        new_key += [ARRAY] * mask.ndim
        new_arrays += mask.nonzero()
    return tuple(new_key), new_arrays


@lowers(operator.getitem)
def read(array: Tensor, index: Any) -> Any:
    if (known := without_masks(array.shape, *_split(array.shape, index))) is None:
        return NotImplemented
    key, arrays = known
    integers = sum(isinstance(entry, int) or entry == SCALAR for entry in key)
    if ARRAY in key or integers == len(key) == array.ndim:
        result = numpy_gather(array, *arrays, key=key)
        return result if ... in key else scalar_if_0d(result)
    view = numpy_view(numpy_astype(array) if array.kind is np.generic else array, *arrays, key=key)
    if isinstance(view, Traced):
        view.indexed = array, _identity(index), index  # type: ignore[attr-defined]
    return view


def as_stored(value: Any, dtype: np.dtype[Any]) -> Tensor:
    """A value that is to go into an array of `dtype`."""
    if type(value := lifted(value)) is Number:
        is_pythons = type(plain(value)) in (bool, int, float)
        return as_dtype(value, dtype if is_pythons else plain(value).dtype)
    return as_array(value, None if type(value) is complex else dtype)


def copied_integer(value: Any, dtype: np.dtype[Any]) -> Any:
    return np.full((), value, dtype)[()]


def as_copied(value: Any, dtype: np.dtype[Any]) -> Tensor:
    """The same for `copyto`, which casts some numbers that an assignment refuses."""
    if (
        type(plain(value := lifted(value))) in (int, float)
        and dtype.kind in "iu"
        and not is_run_time(value)
    ):
        convert = partial(copied_integer, dtype=dtype)
        value = computed(convert, value) if type(value) is Number else convert(value)
    return as_array(value) if isinstance(value, list | tuple) else as_stored(value, dtype)


def stored_scalar(value: Any, dtype: np.dtype[Any]) -> Tensor:
    stored = np.empty((), dtype)
    stored[()] = value[()]
    return stored


def _checked(value: Any, dtype: np.dtype[Any]) -> Any:
    """NumPy refuses a scalar that a signed integer cannot hold, though it casts an array."""
    is_scalar = isinstance(plain(value), np.generic) or getattr(value, "kind", None) is np.generic
    if not is_scalar or dtype.kind != "i" or np.can_cast(plain(value).dtype, dtype):
        return value
    if isinstance(array := as_stored(value, dtype), Traced):
        return unlowered.as_one_step(stored_scalar, (array, dtype), {})
    return stored_scalar(array, dtype)


@lowers(operator.setitem)
def assign(array: Tensor, index: Any, value: Any) -> None:
    # `a[i] += b` ends by assigning the view that it has just changed to itself.
    origin = getattr(value, "indexed", None) or (None, None)
    if origin[0] is array and origin[1] == _identity(index):
        return
    key, arrays = _split(array.shape, index)
    value = value if ARRAY in key else _checked(value, array.dtype)
    _write(writable(array), as_stored(value, array.dtype), arrays, key)


def _write(
    target: Tensor, value: Tensor, arrays: list[Tensor], key: Key, function: Any = None
) -> None:
    if in_region() and value.ndim and not any(each.dtype == bool for each in arrays):
        value = fitted(value, selected_shape(target.shape, key, arrays))
    numpy_write(target, value, *arrays, key=key, function=function)


@lowers("ufunc.at")
def _at(ufunc: np.ufunc, array: Any, index: Any, value: Any = None) -> None:
    if value is None:
        unlowered.as_one_write(ufunc.at, (array, index), {})
    else:
        combine_at(ufunc, writable(array), index, value)


def combine_at(ufunc: np.ufunc, array: Tensor, index: Any, value: Any) -> None:
    key, arrays = _split(array.shape, index)
    _write(array, as_array(value), arrays, key, ufunc)


@lowers(np.copyto)
def copy_to(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    is_array = isinstance(src, Lowered | np.ndarray | list | tuple | range)
    example = np.empty(0, as_array(src).dtype) if is_array else plain(src)
    try:
        np.copyto(np.empty(0, writable(dst).dtype), example, casting)
    except TypeError as error:
        raise InvalidType(str(error)) from None
    if where is not True:
        src = as_copied(src, dst.dtype)
        if not np.can_cast(src.dtype, dst.dtype):
            # A cast warns of a NaN, even of one that is left out.
            src = np.where(as_mask(where), src, src.dtype.type(0))
        src = np.where(as_mask(where), src.astype(dst.dtype, copy=False), dst)
    _write(dst, as_copied(src, dst.dtype), [], (...,))


@lowers("fill")
def _fill(array: Tensor, value: Any) -> None:
    # A scalar has the method too, and fills a copy of itself.
    if array.kind is not np.generic:
        assign(array, ..., value)


@lowers("sort")
def _sort(array: Tensor, axis: int = -1, kind: Any = None, **options: Any) -> None:
    assign(array, ..., np.sort(array, operator.index(axis), kind, **options))


@lowers(np.fill_diagonal)
def _fill_diagonal(a: Tensor, val: Any, wrap: bool = False) -> None:
    shape = writable(a).shape
    if wrap or len(shape) != 2 or np.shape(plain(val)) not in ((), (min(shape),)):
        return unlowered.as_one_write(np.fill_diagonal, (a, val, wrap), {})
    return assign(a, (np.arange(min(shape)),) * 2, val)


@lowers(np.putmask)
def _putmask(a: Tensor, mask: Any, values: Any) -> None:
    if np.shape(mask) != a.shape or np.shape(plain(values)) not in ((), a.shape):
        return unlowered.as_one_write(np.putmask, (a, mask, values), {})
    casting = "safe" if hasattr(values, "flat") and np.ndim(values) else "unsafe"
    return copy_to(a, values, casting, as_array(mask).astype(bool, copy=False))


@lowers(np.take)
def _take(a: Any, indices: Any, axis: int | None = None) -> Any:
    a, indices = as_array(a), as_array(indices)
    if indices.dtype.kind != "i" or not (indices.ndim and a.ndim) or axis not in (None, 0):
        return NotImplemented
    taken = numpy_gather(a.reshape(-1) if axis is None else a, indices, key=(ARRAY,))
    # Indexing keeps the layout of the array, and `take` gives C order.
    return taken if taken.ndim == 1 else numpy_reshape(taken, shape=taken.shape, contiguous=True)


@lowers(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    if axis is None or arr.ndim != indices.ndim or indices.dtype.kind not in "iu":
        return NotImplemented
    grid, axis = grid_of(arr.shape), range(arr.ndim)[axis]
    grid[axis] = indices
    return numpy_gather(arr, *grid, key=(ARRAY,) * arr.ndim)


def _in_place(function: Any) -> None:
    lowers(function)(lambda *args, **kwargs: unlowered.as_one_write(function, args, kwargs))


for _function in (np.put, np.place, np.put_along_axis, "partition"):
    _in_place(_function)
