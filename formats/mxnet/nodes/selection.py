"""Ranking and indexing. MXNet holds positions in floats, whose fraction is dropped."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from opswitch.formats.mxnet.nodes.arrays import DTypeName, argmax, as_dtype, with_an_axis
from opswitch.formats.mxnet.nodes.table import replaceable
from opswitch.operators.define import checks
from opswitch.operators.define.checks import Positive, with_axis
from opswitch.operators.numpy.operands import arange, grid_of
from opswitch.operators.primitives.elementwise import numpy_full_like
from opswitch.operators.primitives.indexing import ARRAY, numpy_gather
from opswitch.operators.primitives.ordering import top_positions
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Spec, Tensor
from opswitch.storage.spec import require_memory


def _along(data: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """No axis means the flattened array."""
    return (data.reshape(-1), 0) if axis is None else (data, checks.axis("axis", axis, data.ndim))


@replaceable("topk", outputs=lambda attrs: 2 if attrs["ret_typ"] == "both" else 1)
def _topk(
    data: Tensor,
    *,
    axis: int | None = -1,
    k: int = 1,
    ret_typ: Literal["value", "indices", "mask", "both"] = "indices",
    is_ascend: bool = False,
    dtype: DTypeName = "float32",
) -> Tensor:
    """A `k` of 0 or less means all."""
    rows, axis = _along(data, axis)
    length = rows.shape[axis]
    positions = top_positions(rows, k=k if k > 0 else length, axis=axis, largest=not is_ascend)
    if ret_typ == "mask":
        grid = grid_of(positions.shape)
        mask = np.zeros_like(positions, rows.dtype, shape=rows.shape)
        mask[(*grid[:axis], positions, *grid[axis + 1 :])] = 1
        return mask.reshape(data.shape)
    values, indices = np.take_along_axis(rows, positions, axis), as_dtype(positions, dtype)
    return {"value": values, "indices": indices, "both": (values, indices)}[ret_typ]


@replaceable("sort")
def _sort(data: Tensor, *, axis: int | None = -1, is_ascend: bool = True) -> Tensor:
    return _topk(data, axis=axis, k=0, ret_typ="value", is_ascend=is_ascend)


@replaceable("argsort")
def _argsort(
    data: Tensor, *, axis: int | None = -1, is_ascend: bool = True, dtype: DTypeName = "float32"
) -> Tensor:
    return _topk(data, axis=axis, k=0, is_ascend=is_ascend, dtype=dtype)


@replaceable("argmin")
def _argmin(data: Tensor, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    rows, at = _along(data, axis)
    kept = (1,) * data.ndim if axis is None else with_axis(data.shape, at, 1)
    positions = np.argmin(rows, at, keepdims=True)
    positions = positions.reshape(kept if keepdims else with_axis(rows.shape, at))
    return with_an_axis(as_dtype(positions, data.dtype))


@replaceable("pick", "choose_element_0index")
def _pick(
    data: Tensor,
    index: Tensor,
    *,
    axis: int = -1,
    keepdims: bool = False,
    mode: Literal["clip", "wrap"] = "clip",
) -> Tensor:
    axis = checks.axis("axis", axis, data.ndim)
    kept, dropped = with_axis(data.shape, axis, 1), with_axis(data.shape, axis)
    if index.shape not in (kept, dropped):
        raise InvalidValue(f"'index' must have shape {dropped} or {kept}, got {index.shape}")
    whole, length = as_dtype(index, "int64").reshape(kept), data.shape[axis]
    whole = whole % length if mode == "wrap" else np.minimum(np.maximum(whole, 0), length - 1)
    result = np.take_along_axis(data, whole, axis)
    return result if keepdims else with_an_axis(result.reshape(dropped))


@replaceable("batch_take")
def _batch_take(a: Tensor, indices: Tensor) -> Tensor:
    return _pick(a.reshape(indices.size, -1), indices.reshape(-1)).reshape(indices.shape)


@replaceable("gather_nd")
def _gather_nd(data: Tensor, indices: Tensor) -> Tensor:
    """The first axis of `indices` holds the coordinates."""
    checks.rank("indices", indices, 1)
    whole = as_dtype(indices, "int64")
    coordinates = [whole[at, ...] for at in range(min(indices.shape[0], data.ndim + 1))]
    return with_an_axis(numpy_gather(data, *coordinates, key=(*[ARRAY] * len(coordinates), ...)))


@replaceable("scatter_nd")
def _scatter_nd(data: Tensor, indices: Tensor, *, shape: Sequence[Positive]) -> Tensor:
    checks.rank("indices", indices, 2)
    require_memory(Spec(shape, data.dtype))
    whole = as_dtype(indices, "int64")
    result = numpy_full_like(data, shape=shape, dtype=data.dtype, order="C")
    result[tuple(whole[at] for at in range(min(indices.shape[0], len(shape) + 1)))] = data
    return result


@replaceable("argmax_channel")
def _argmax_channel(data: Tensor) -> Tensor:
    return argmax(data, axis=-1)


@replaceable("one_hot")
def _one_hot(
    indices: Tensor,
    *,
    depth: Positive,
    on_value: float = 1.0,
    off_value: float = 0.0,
    dtype: DTypeName = "float32",
) -> Tensor:
    require_memory(Spec((*indices.shape, depth), np.int64))
    is_hot = as_dtype(indices, "int64")[..., None] == arange(depth)
    return as_dtype(np.where(is_hot, on_value, off_value), dtype)
