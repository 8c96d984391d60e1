"""Reductions, and the statistics and norms that are made of them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opswitch.graph.tracing.lowering.table import as_array, as_mask, lowers, scalar_if_0d
from opswitch.graph.tracing.scalars import Lowered, concrete
from opswitch.operators.arrays import reductions
from opswitch.operators.define.decompositions import DECOMPOSITIONS
from opswitch.operators.primitives.reduction import numpy_reduce
from opswitch.storage import Tensor

# No `initial` was given. None would mean to start from the first element.
_IDENTITY: Any = object()
_REDUCED_BY: dict[Any, Any] = {
    **{np.sum: np.add, np.prod: np.multiply, np.any: np.logical_or, np.all: np.logical_and},
    **{np.max: np.maximum, np.amax: np.maximum, np.min: np.minimum, np.amin: np.minimum},
}


def _axes(array: Tensor, axis: Any) -> tuple[int, ...] | None:
    """None where only NumPy knows: some functions take an axis of an array that has none."""
    if axis is None:
        return tuple(range(array.ndim))
    if isinstance(axis, list) or (not array.ndim and axis != ()):
        return None
    return tuple(sorted(normalize_axis_tuple(concrete(axis), array.ndim)))


@lowers("ufunc.reduce")
def _reduce(
    ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, *, keepdims: bool = False,
    initial: Any = _IDENTITY, where: Any = True,
) -> Any:  # fmt: skip
    array = as_array(array)
    axes = () if not array.ndim and axis in (0, -1) else _axes(array, axis)
    if ufunc not in _REDUCED_BY.values() or axes is None or isinstance(initial, Lowered | None):
        return NotImplemented
    initial = None if initial is _IDENTITY else concrete(initial)
    if where is not True:
        neutral = initial if ufunc.identity is None else ufunc.identity
        # An initial value that stands in for the masked elements must pass through no other dtype.
        is_cast = ufunc.identity is None and dtype is not None
        if neutral is None or array.dtype.kind != "f" or is_cast:
            return NotImplemented
        mask = np.broadcast_to(as_mask(where), array.shape)
        array = np.where(mask, array, array.dtype.type(neutral))
    options = {"keepdims": bool(keepdims), "dtype": dtype, "initial": initial}
    return scalar_if_0d(numpy_reduce(array, function=ufunc, axes=axes, **options))


def _as_reduction(function: Callable[..., Any], ufunc: np.ufunc) -> None:
    @lowers(function)
    def lowering(
        a: Any, *, axis: Any = None, dtype: Any = None, keepdims: bool = False,
        initial: Any = _IDENTITY, where: Any = True,
    ) -> Any:  # fmt: skip
        dtype = bool if function in (np.any, np.all) else dtype
        return _reduce(ufunc, a, axis, dtype, keepdims=keepdims, initial=initial, where=where)


for _function, _ufunc in _REDUCED_BY.items():
    _as_reduction(_function, _ufunc)


def _of_floats(function: Callable[..., Any], lowering: Callable[..., Any], *names: str) -> None:
    """For floats, and the options in `names`. NumPy's own rules for the rest are left to it."""

    @lowers(function)
    def guarded(a: Any, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
        axes = _axes(a := as_array(a), axis)
        if options.get("dtype") is not None and np.dtype(options["dtype"]).kind == "f":
            a = a.astype(options["dtype"], copy=False) if a.dtype.kind == "f" else a
        if options.get("dtype") is None or a.dtype == options["dtype"]:
            options.pop("dtype", None)
        if a.dtype.char not in "fd" or axes is None or not options.keys() <= {*names}:
            return NotImplemented
        if {"ddof", "correction"} <= options.keys() and options["ddof"] != 0:
            return NotImplemented
        numbers = {name: x if name == "ord" else concrete(x) for name, x in options.items()}
        return lowering(a, axes, keepdims=bool(keepdims), **numbers)


def _mean(a: Tensor, axes: Any, keepdims: bool) -> Tensor:
    return scalar_if_0d(reductions.mean(a, axis=axes, keepdims=keepdims))


def _root(squares: Tensor) -> Tensor:
    """`where` gives a norm of zero the gradient zero, in place of NaN."""
    return np.sqrt(np.where(squares == 0, 0, squares))


def _vector_norm(a: Tensor, axes: Any, keepdims: bool, *, ord: Any = 2) -> Any:
    ord = 2 if ord is None else ord
    if ord == 2 and a.ndim == len(axes) == 1 and not keepdims:
        return _root(a @ a)
    if ord == 2:
        return _root((a * a).sum(axes, keepdims=keepdims))
    if not a.size or ord == 0 or isinstance(ord, str | Lowered):
        return NotImplemented
    if ord in (1, math.inf, -math.inf):
        reduce = np.sum if ord == 1 else np.max if ord > 0 else np.min
        return reduce(np.abs(a), axes, keepdims=keepdims)
    return (np.abs(a) ** float(ord)).sum(axes, keepdims=keepdims) ** (1 / float(ord))


_of_floats(np.mean, _mean)
_of_floats(np.linalg.vector_norm, _vector_norm, "ord")
for _function in (np.nansum, np.nanmean, np.ptp):
    _of_floats(_function, DECOMPOSITIONS[_function])
for _function in (np.var, np.std):
    _of_floats(_function, DECOMPOSITIONS[_function], "ddof", "correction")


@lowers(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = _axes(x := as_array(x), axis)
    if x.dtype.char not in "fd" or axes is None:
        return NotImplemented
    if (ord is None and (axis is None or len(axes) in (1, 2))) or (ord == "fro" and len(axes) == 2):
        return _vector_norm(x, axes, keepdims)
    return _vector_norm(x, axes, keepdims, ord=ord) if len(axes) == 1 else NotImplemented


@lowers(np.linalg.matrix_norm)
def _matrix_norm(x: Any, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return _norm(x, ord, (-2, -1), keepdims)
