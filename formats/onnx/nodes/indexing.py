"""Nodes that gather, scatter and select."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opswitch.formats.onnx.nodes.table import (
    Int,
    Known,
    broadcast,
    copy_for,
    gathered,
    in_dtype,
    reads,
    same_dtype,
)
from opswitch.operators.numpy.operands import arange, grid_of
from opswitch.operators.primitives.ordering import top_positions
from opswitch.storage import Spec, Tensor
from opswitch.storage.spec import require_memory

_COMBINED = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _checked(indices: Tensor) -> Tensor:
    if indices.dtype.kind not in "iu":
        raise TypeError(f"its indices must be integers, got {indices.dtype}")
    return indices


@reads("Gather")
def _gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis_index(axis, data.ndim)
    if type(_checked(indices)) is np.ndarray and not indices.ndim:
        return data[(*[slice(None)] * axis, int(indices), ...)]
    return gathered(data, indices, axis=axis)


def _element_index(data: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    if indices.ndim != data.ndim:
        raise ValueError(f"its indices must have the rank of its data, got shape {indices.shape}")
    grid = grid_of(indices.shape)
    grid[axis] = _checked(indices)
    return grid


@reads("GatherElements")
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return gathered(data, *_element_index(data, indices, axis))


def _coordinates(indices: Tensor) -> list[Tensor]:
    return [_checked(indices)[..., at] for at in range(indices.shape[-1])]


@reads("GatherND")
def _gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return gathered(data, *grid_of(indices.shape[:-1])[:batch_dims], *_coordinates(indices))


def scattered(data: Tensor, index: Any, updates: Tensor, reduction: str = "none") -> Tensor:
    same_dtype(data, updates)
    result = copy_for(data, updates, *index)
    if reduction == "mean":
        counts = copy_for(broadcast(np.ones((), np.int64), data.shape), *index)
        np.add.at(counts, tuple(index), 1)
        sums, counts = scattered(data, index, updates, "add"), counts.astype(data.dtype)
        return sums / counts if data.dtype.kind == "f" else sums // counts
    if reduction == "none":
        result[tuple(index)] = updates
    else:
        _COMBINED[reduction].at(result, tuple(index), updates)
    return result


@reads("Scatter", "ScatterElements")
def _scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return scattered(data, _element_index(data, indices, axis), updates, reduction)


@reads("ScatterND")
def _scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Any:
    return scattered(data, _coordinates(indices), updates, reduction)


@reads("TensorScatter")
def _tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    grid = grid_of(update.shape)
    if starts is not None:
        grid[axis] = grid[axis] + starts.reshape(-1, *[1] * (update.ndim - 1))
    if {"circular": True, "linear": False}[mode]:
        grid[axis] = grid[axis] % cache.shape[axis]
    return scattered(cache, grid, update)


@reads("ReverseSequence")
def _reverse_sequence(
    data: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    grid = grid_of(data.shape[:2])
    ends, steps = _checked(lengths).reshape(grid[batch_axis].shape), grid[time_axis]
    grid[time_axis] = np.where(steps < ends, ends - 1 - steps, steps)
    return gathered(data, *grid)


@reads("Trilu")
def _triangle(data: Tensor, k: Tensor = None, *, upper: int = 1) -> Tensor:
    rows, columns = grid_of(data.shape[-2:])
    diagonals, edge = columns - rows, 0 if k is None else k.reshape(())
    return np.where(diagonals >= edge if upper else diagonals <= edge, data, data.dtype.type(0))


@reads("OneHot")
def _one_hot(indices: Tensor, depth: Int, values: Tensor, *, axis: int = -1) -> Tensor:
    require_memory(Spec((*indices.shape, depth), np.int64))
    whole = in_dtype(indices, np.int64)[..., None]
    is_hot = np.where(whole < 0, whole + depth, whole) == arange(depth)
    return np.moveaxis(np.where(is_hot, values[1], values[0]), -1, axis)


@reads("TopK")
def _top_k(data: Tensor, k: Int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    positions = top_positions(data, k=k, axis=axis, largest=bool(largest))
    return gather_elements(data, positions, axis=axis), positions


@reads("NonZero")
def _nonzero(data: Known) -> Tensor:
    return np.argwhere(data).T.astype(np.int64)


@reads("Compress")
def _compress(data: Tensor, condition: Known, *, axis: int | None = None) -> Tensor:
    data = data.reshape(-1) if axis is None else data
    return _gather(data, np.flatnonzero(condition), axis=axis or 0)


@reads("Unique")
def _unique(data: Known, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    values, firsts, places, counts = np.unique(data, True, True, True, axis)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    numbers = firsts[order], np.argsort(order)[places.ravel()], counts[order]
    return values.take(order, axis or 0), *(each.astype(np.int64) for each in numbers)
