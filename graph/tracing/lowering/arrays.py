"""Making arrays, and giving them another shape or dtype."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from opswitch.dispatch.hooks import Traced
from opswitch.graph.tracing import trees
from opswitch.graph.tracing.lowering.ragged import length_of
from opswitch.graph.tracing.lowering.subscripts import as_copied
from opswitch.graph.tracing.lowering.table import as_array, lowers, mapped, scalar_if_0d
from opswitch.graph.tracing.scalars import Number, concrete, plain
from opswitch.operators.arrays.reshaping import inferred
from opswitch.operators.define.checks import with_axis
from opswitch.operators.numpy.operands import along
from opswitch.operators.primitives.elementwise import numpy_astype, numpy_full_like
from opswitch.operators.primitives.indexing import WHOLE, numpy_broadcast, numpy_reshape, numpy_view
from opswitch.operators.primitives.joining import numpy_concatenate
from opswitch.operators.primitives.transposing import transpose
from opswitch.runtime.errors import InvalidType, InvalidValue, TracingError
from opswitch.storage import Shape, Tensor
from opswitch.storage.lengths import equal, example, is_free
from opswitch.storage.spec import broadcast_shapes

#: These write a file, or read NumPy's print options.
WITH_EFFECTS = (
    *(np.save, np.savez, np.savez_compressed, np.savetxt),
    *(np.array_repr, np.array_str, np.array2string),
)


def _shape(given: Any) -> Shape:
    return tuple(
        map(length_of, given if type(given) is not Number and np.iterable(given) else [given])
    )


def _order(given: Any, default: str) -> Any:
    return default if given is None else given.upper() if isinstance(given, str) else given


def _is_scalar(value: Any) -> bool:
    return getattr(value, "kind", None) is np.generic


def _like(source: Tensor, result: Tensor) -> Tensor:
    """What a method of a scalar gives is a scalar again, or else a new array."""
    return scalar_if_0d(numpy_astype(result)) if _is_scalar(source) else result


def _blank(value: Any) -> Any:
    if not isinstance(value, Traced):
        return concrete(value)
    return (
        value.dtype.type(0)
        if _is_scalar(value)
        else np.broadcast_to(value.dtype.type(0), value.shape)
    )


def _like_in_rank(value: Any) -> Any:
    """As `_blank`, for a use that is the same for all lengths but 0 and 1."""
    if not isinstance(value, Traced) or _is_scalar(value):
        return _blank(plain(value))
    return np.broadcast_to(value.dtype.type(0), example(value.shape))


def _from_blanks(function: Callable[..., Any], blank: Callable[[Any], Any]) -> None:
    lowers(function)(lambda *args, **kwargs: function(*mapped(blank, args), **kwargs))


def _as_numpy_writes_it(function: Callable[..., Any]) -> None:
    """NumPy's own code for these only calls methods and indexes."""
    lowers(function)(inspect.unwrap(function))


_function: Any
for _function in (
    np.ndim,
    np.result_type,
    np.can_cast,
    np.common_type,
    np.iscomplexobj,
    np.isrealobj,
):
    _from_blanks(_function, _like_in_rank)
for _function in (np.size, np.tril_indices_from, np.triu_indices_from, np.diag_indices_from):
    _from_blanks(_function, _blank)
lowers(np.shape)(lambda a: a.shape if isinstance(a, Traced) else np.shape(mapped(_blank, a)))
for _function in (
    *(np.moveaxis, np.rollaxis, np.flip, np.split, np.hsplit, np.vsplit, np.dsplit),
    *filter(None, [getattr(np, "unstack", None)]),
):
    _as_numpy_writes_it(_function)


@lowers(np.shares_memory, np.may_share_memory, *WITH_EFFECTS)
def _needs_real_arrays(*_: Any, **__: Any) -> None:
    raise TracingError("it calls a NumPy function that needs real arrays")


def _new_like(
    a: Tensor, value: Tensor | None, dtype: Any = None, order: Any = "K", shape: Any = None
) -> Tensor:
    """It holds `value`, or else zeros."""
    dtype = a.dtype if dtype is None else np.dtype(dtype)
    shape = a.shape if shape is None else _shape(shape)
    while value is not None and value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0, ...]
    return numpy_full_like(a, value, shape=shape, dtype=dtype, order=_order(order, "K"))


@lowers(np.full_like)
def _full_like(
    a: Any, fill_value: Any, *, dtype: Any = None, order: Any = "K", shape: Any = None
) -> Tensor:
    a = as_array(a)
    value = as_copied(fill_value, a.dtype if dtype is None else np.dtype(dtype))
    return _new_like(a, value, dtype, order, shape)


@lowers(np.zeros_like, np.empty_like)
def _zeros_like(a: Any, *, dtype: Any = None, order: Any = "K", shape: Any = None) -> Tensor:
    return _new_like(as_array(a), None, dtype, order, shape)


@lowers(np.ones_like)
def _ones_like(a: Any, *, dtype: Any = None, order: Any = "K", shape: Any = None) -> Tensor:
    return _full_like(a, 1, dtype=dtype, order=order, shape=shape)


def created_like(like: Tensor, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    """For `numpy.zeros(shape, like=x)` and its kin."""
    made = function(*concrete(args), **concrete(kwargs))
    order = "F" if np.isfortran(made) else "C"
    value = None if function in (np.zeros, np.empty) else made
    return _new_like(like, value, made.dtype, order, made.shape)


def as_ndarray(a: Any) -> Tensor:
    return numpy_astype(a) if _is_scalar(a) else as_array(a)


@lowers(np.array)
def _array(
    a: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: int = 0
) -> Tensor:
    array, order = as_ndarray(a), _order(order, "K")
    copy = {"IF_NEEDED": None, "NEVER": False}.get(getattr(copy, "name", ""), copy)
    dtype = array.dtype if dtype is None else np.dtype(dtype)
    if dtype != array.dtype or (copy and array is a):
        array = _astype(array, dtype, order=order)
    elif order in "CF" and array.ndim:
        array = _contiguous(array) if order == "C" else _contiguous(array.T).T
    if copy is False and array is not a:
        raise TracingError("copy=False cannot be traced where the layout or the dtype may change")
    return array[(*[None] * (ndmin - array.ndim), ...)] if ndmin > array.ndim else array


def _contiguous(a: Tensor) -> Tensor:
    return numpy_reshape(a, shape=a.shape, contiguous=True)


@lowers(np.asarray, np.asanyarray)
def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Tensor:
    return _array(a, dtype, copy=copy, order=order)


lowers(np.ascontiguousarray)(lambda a, dtype=None: _array(a, dtype, copy=None, order="C", ndmin=1))
lowers(np.asfortranarray)(lambda a, dtype=None: _array(a, dtype, copy=None, order="F", ndmin=1))


@lowers("astype")
def _astype(
    a: Tensor, dtype: Any, *, order: Any = "K", casting: Any = "unsafe", copy: bool = True
) -> Tensor:
    if casting == "same_value":
        return NotImplemented
    order = _order(order, "K")
    if not np.can_cast(a.dtype, dtype := np.dtype(dtype), casting):
        raise InvalidType(f"{a.dtype} cannot be cast to {dtype} by the rule {casting!r}")
    if not copy and dtype == a.dtype:
        return a if order == "K" else NotImplemented
    result = numpy_astype(a, dtype=dtype, order=order)
    return scalar_if_0d(result) if _is_scalar(a) else result


lowers(np.astype)(lambda x, dtype, *, copy=True: _astype(x, dtype, copy=copy))
lowers(np.copy)(lambda a, order="K": numpy_astype(as_array(a), order=_order(order, "K")))
lowers("copy")(lambda a, order="C": _astype(a, a.dtype, order=_order(order, "C")))
lowers(np.real)(lambda val: as_array(val) if as_array(val).dtype.kind != "c" else NotImplemented)


@lowers("view")
def _view(a: Tensor, dtype: Any = np.ndarray) -> Tensor:
    if dtype is np.matrix:
        matrix = _viewed(np.atleast_2d(a))
        matrix.kind = np.matrix
        return matrix
    return _viewed(a) if dtype is np.ndarray else NotImplemented


def _viewed(a: Tensor) -> Tensor:
    return _like(a, numpy_view(a, key=(...,)))


@lowers(np.reshape)
def _reshape(a: Tensor, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Tensor:
    if (order := _order(order, "C")) == "F":
        return a.T.reshape(_shape(shape)[::-1], **({} if copy is None else {"copy": copy})).T
    if order != "C" or copy is False:
        return NotImplemented
    try:
        np.empty(example(a.shape), []).reshape(example(_shape(shape)))
    except ValueError as error:
        raise InvalidValue(str(error)) from None
    shape = inferred([-1 if length < 0 else length for length in _shape(shape)], a.size)
    a = a.copy() if copy else a
    if [n for n in a.shape if n != 1] != [n for n in shape if n != 1]:
        return _like(a, numpy_reshape(a, shape=shape))
    if shape == a.shape:
        return _viewed(a)
    # Only axes of length 1 come or go, which any layout allows.
    return _like(a, numpy_view(a, key=_regrouping(a.shape, shape)))


def _regrouping(old: Shape, new: Shape) -> tuple[Any, ...]:
    """The key that drops and adds axes of length 1, and as few as it can."""
    key, left = list[Any](), list(old)
    for length in new:
        while left and left[0] == 1 != length:
            key.append(left.pop(0) - 1)
        key.append(WHOLE if left and left[0] == length else None)
        del left[: key[-1] is WHOLE]
    return (*key, *[0] * len(left), ...)


@lowers("reshape")
def _reshape_method(a: Tensor, *shape: Any, order: Any = "C", copy: bool | None = None) -> Tensor:
    return _reshape(a, shape[0] if len(shape) == 1 else shape, order, copy=copy)


@lowers(np.ravel)
def _ravel(a: Tensor, order: Any = "C") -> Tensor:
    if (order := _order(order, "C")) not in ("C", "F"):
        return NotImplemented
    return _like(a, numpy_reshape(a.T if order == "F" else a, shape=(a.size,), contiguous=True))


@lowers("flatten")
def _flatten(a: Tensor, order: Any = "C") -> Tensor:
    if (order := _order(order, "C")) not in ("C", "F"):
        return NotImplemented
    return _ravel(numpy_astype(a, order=order), order)


@lowers(np.transpose)
def _transpose(a: Tensor, axes: Any = None) -> Tensor:
    return _like(a, transpose(a, axes=None if axes is None else _shape(axes)))


@lowers("transpose")
def _transpose_method(a: Tensor, *axes: Any) -> Tensor:
    return _transpose(a, axes[0] if len(axes) == 1 else axes or None)


@lowers(np.swapaxes)
def _swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    first, second = (normalize_axis_index(each, a.ndim) for each in (axis1, axis2))
    swapped = {first: second, second: first}
    return _transpose(a, [swapped.get(axis, axis) for axis in range(a.ndim)])


lowers(np.matrix_transpose, np.linalg.matrix_transpose)(lambda x: _swapaxes(x, -1, -2))


@lowers(np.expand_dims)
def _expand_dims(a: Tensor, axis: Any) -> Tensor:
    rest, places = iter(a.shape), np.expand_dims(np.empty((0,) * a.ndim), concrete(axis)).shape
    return _reshape(as_ndarray(a), [1 if is_new else next(rest) for is_new in places])


@lowers(np.squeeze)
def _squeeze(a: Tensor, axis: Any = None) -> Tensor:
    np.squeeze(_like_in_rank(a), axis := concrete(axis))
    axes = range(a.ndim) if axis is None or not a.ndim else normalize_axis_tuple(axis, a.ndim)
    return _reshape(a, [n for at, n in enumerate(a.shape) if at not in axes or not equal(n, 1)])


def _at_least(function: Callable[..., Any]) -> None:
    @lowers(function)
    def lowering(*arrays: Any) -> Any:
        found = [as_ndarray(each) for each in arrays]
        shapes = [function(np.empty((0,) * each.ndim)).shape for each in found]
        found = [
            x if x.ndim == len(shape) else np.expand_dims(x, tuple(np.flatnonzero(shape)))
            for x, shape in zip(found, shapes, strict=True)
        ]
        return found[0] if len(found) == 1 else tuple(found)


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    _at_least(_function)


@lowers(np.broadcast_to)
def _broadcast_to(array: Tensor, shape: Any) -> Tensor:
    return numpy_broadcast(array, shape=_shape(shape))


@lowers(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Tensor, ...]:
    arrays = [as_ndarray(each) for each in args]
    shape = broadcast_shapes(*(each.shape for each in arrays))
    return tuple(x if x.shape == shape else np.broadcast_to(x, shape) for x in arrays)


@lowers(np.meshgrid)
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    shapes = np.meshgrid(*map(_blank, map(as_array, xi)), sparse=True, indexing=indexing)  # type: ignore[call-overload]
    grids = [as_ndarray(x).reshape(each.shape) for x, each in zip(xi, shapes, strict=True)]
    container: Any = type(np.meshgrid(0, copy=copy, sparse=sparse))
    return container(
        x.copy() if copy else x for x in (grids if sparse else _broadcast_arrays(*grids))
    )


@lowers(np.concatenate)
def _concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Any:
    if axis is None and not all(hasattr(x, "dtype") for x in arrays):
        return NotImplemented
    parts = [as_array(each).ravel() if axis is None else as_array(each) for each in arrays]
    if dtype is not None:
        parts = [each.astype(dtype, casting="same_kind", copy=False) for each in parts]
    return numpy_concatenate(*parts, axis=axis or 0)


@lowers(np.stack)
def _stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Tensor:
    parts = [np.expand_dims(as_array(each), operator.index(axis)) for each in arrays]
    return _concatenate(parts, axis, dtype=dtype)


@lowers(np.hstack)
def _hstack(tup: Any) -> Tensor:
    parts = [np.atleast_1d(as_array(each)) for each in tup]
    return _concatenate(parts, int(parts[0].ndim > 1))


lowers(np.vstack)(lambda tup: _concatenate([np.atleast_2d(as_array(each)) for each in tup], 0))
lowers(np.dstack)(lambda tup: _concatenate([np.atleast_3d(as_array(each)) for each in tup], 2))


@lowers(np.column_stack)
def _column_stack(tup: Any) -> Tensor:
    return _concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(as_array, tup)], 1)


@lowers(np.append)
def _append(arr: Any, values: Any, axis: int | None = None) -> Tensor:
    return _concatenate([as_array(arr), as_array(values)], axis)


@lowers(np.array_split)
def _array_split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """NumPy's own goes through two transposes, which a gradient would have to undo."""
    parts = np.array_split(np.arange(ary.shape[axis]), concrete(indices_or_sections))
    return [along(ary, axis, slice(x[0], x[-1] + 1) if len(x) else slice(0)) for x in parts]


@lowers(np.roll)
def _roll(a: Tensor, shift: Any, axis: Any = None) -> Any:
    if not isinstance(shift, int) or not (isinstance(axis, int) or (axis is None and a.ndim == 1)):
        return NotImplemented
    axis = normalize_axis_index(axis or 0, a.ndim)
    cut = -operator.index(shift) % (a.shape[axis] or 1)
    if cut and a.shape[axis] == 2:
        # Two parts of length 1 would not tell `concatenate` where this axis lies in memory.
        return numpy_astype(along(a, axis, slice(None, None, -1)))
    return _concatenate([along(a, axis, slice(cut, None)), along(a, axis, slice(cut))], axis)


@lowers(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, **ends: Any) -> Any:
    a, prepend, append = as_array(a), ends.get("prepend"), ends.get("append")
    if a.dtype == bool or n < 1 or not a.ndim or any(each is None for each in ends.values()):
        return NotImplemented
    edge = with_axis(a.shape, normalize_axis_index(axis, a.ndim), int(bool(a.shape[axis])))
    parts = [as_array(each) for each in (prepend, a, append) if each is not None]
    if len(parts) > 1:
        a = _concatenate([x if x.ndim else np.broadcast_to(x, edge) for x in parts], axis)
    for _ in range(n):
        a = along(a, axis, slice(1, None)) - along(a, axis, slice(-1))
    return a


def _widths(pad_width: Any, ndim: int) -> Any:
    """A pair for each axis. A free length stays free."""
    leaves, structure = trees.flatten(pad_width)
    if not any(map(is_free, leaves)) or any(map(np.ndim, example(leaves))):
        return np.broadcast_to(concrete(pad_width), (ndim, 2)).tolist()
    given = [each if is_free(each) else concrete(each) for each in leaves]
    places = np.broadcast_to(trees.unflatten(structure, range(len(leaves))), (ndim, 2))
    return [[given[at] for at in pair] for pair in places]


@lowers(np.pad)
def _pad(array: Tensor, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if not array.ndim:
        return numpy_astype(array)
    if mode != "constant" or np.ndim(_blank(constant_values)) or isinstance(pad_width, dict):
        return NotImplemented
    widths = _widths(pad_width, array.ndim)
    if np.asarray(example(widths)).dtype.kind != "i" or any(n < 0 for x in widths for n in x):
        return NotImplemented
    spans = list(zip(widths, array.shape, strict=True))
    shape = [before + length + after for (before, after), length in spans]
    if not isinstance(constant_values, Traced) and array.dtype.kind != "f":
        # Only NumPy knows which numbers it converts here, and which it refuses.
        edge = np.pad(np.zeros(1, array.dtype), 1, constant_values=concrete(constant_values))
        constant_values = edge[0]
    result = _new_like(array, as_copied(constant_values, array.dtype), order="A", shape=shape)
    result[tuple(slice(before, before + length) for (before, _), length in spans)] = array
    return result
