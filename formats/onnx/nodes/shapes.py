"""Nodes that give elements another shape or order."""

import math
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from opswitch.formats.onnx.nodes.table import (
    Ints,
    Shaped,
    broadcast,
    gathered,
    reads,
    same_dtype,
)
from opswitch.formats.onnx.nodes.values import array_of
from opswitch.operators.arrays.slicing import pad
from opswitch.operators.numpy.operands import along
from opswitch.storage import Spec, Tensor
from opswitch.storage.lengths import equal
from opswitch.storage.spec import broadcast_shapes, require_memory

# Exporters write an open end of a slice as the largest int32 or int64.
_FAR = 2**31 - 1


@reads("Identity")
def _identity(x: Shaped) -> Any:
    return x


@reads("Shape")
def _shape(data: Shaped, *, start: int = 0, end: int | None = None) -> Any:
    lengths = data.shape[start:end]
    return array_of(lengths, (len(lengths),))


@reads("Size")
def _size(data: Shaped) -> Any:
    return array_of([math.prod(data.shape)], ())


@reads("Reshape")
def _reshape(data: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    if any(length < -1 for length in shape):
        raise ValueError(f"a length cannot be under -1, got {shape}")
    copied = [] if allowzero else [at for at, length in enumerate(shape) if not length]
    lengths = [data.shape[at] if at in copied else length for at, length in enumerate(shape)]
    if copied and not data.size:
        # Function bodies leave a length open beside a copied batch, which may be empty.
        rest = math.prod(length for at, length in enumerate(data.shape) if at not in copied)
        lengths = [rest // abs(math.prod(filter(None, shape))) if n == -1 else n for n in lengths]
    return data.reshape(lengths)


@reads("Flatten")
def _flatten(data: Tensor, *, axis: int = 1) -> Tensor:
    normalize_axis_index(axis - (axis == data.ndim > 0), data.ndim or 1)
    return data.reshape(math.prod(data.shape[:axis]), math.prod(data.shape[axis:]))


@reads("Squeeze")
def _squeeze(data: Tensor, axes: Ints = None) -> Tensor:
    return np.squeeze(data, axes or None)


@reads("Unsqueeze")
def _unsqueeze(data: Tensor, axes: Ints) -> Tensor:
    return np.expand_dims(data, axes)


@reads("Transpose")
def _transpose(data: Tensor, *, perm: Any = None) -> Tensor:
    return np.transpose(data, perm or None)


@reads("Expand")
def _expand(data: Tensor, shape: Ints) -> Tensor:
    return broadcast(data, broadcast_shapes(data.shape, shape))


@reads("Tile")
def tile(data: Tensor, repeats: Ints) -> Tensor:
    pairs = list(zip(repeats, data.shape, strict=True))
    spaced = data.reshape([n for length in data.shape for n in (1, length)])
    tiled = broadcast(spaced, [n for pair in pairs for n in pair])
    return tiled.reshape([*map(math.prod, pairs)]) if any(n != 1 for n in repeats) else data


@reads("Concat")
def _concat(*parts: Tensor, axis: int) -> Tensor:
    same_dtype(*parts)
    # PyTorch joins an empty vector to an array of any rank.
    kept = [each for each in parts if each.shape != (0,)] or parts[:1]
    return np.concatenate(kept, axis) if len(kept) > 1 else kept[0]


def split_along(data: Tensor, lengths: Any, axis: int) -> list[Tensor]:
    if sum(lengths) != data.shape[axis] or any(length < 0 for length in lengths):
        raise ValueError(f"{lengths} do not add up to axis {axis} of the shape {data.shape}")
    return [along(data, axis, slice(*ends)) for ends in pairwise(accumulate(lengths, initial=0))]


@reads("Split")
def _split(
    data: Tensor, split: Ints = None, *, axis: int = 0, num_outputs: int = 0, outputs: int = 1
) -> tuple[Tensor, ...]:
    count, length = num_outputs or outputs, data.shape[axis]
    if count != outputs:
        raise ValueError(f"num_outputs is {count}, and it lists {outputs}")
    each = (length + count - 1) // count
    return tuple(
        split_along(data, split or [*[each] * (count - 1), length - each * (count - 1)], axis)
    )


@reads("Slice")
def _slice(data: Tensor, starts: Ints, ends: Ints, axes: Ints = None, steps: Ints = None) -> Tensor:
    axes = normalize_axis_tuple(range(len(starts)) if axes is None else axes, data.ndim)
    key = [slice(None)] * data.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(starts), strict=True):
        if step < 0 and start < -data.shape[axis]:
            start = 0
        is_open = type(end) is int and end * (1 if step > 0 else -1) >= _FAR
        key[axis] = slice(start, None if is_open else end, step)
    return data[(*key, ...)]


@reads("Pad")
def _pad(
    data: Tensor,
    pads: Ints,
    constant_value: Tensor = None,
    axes: Ints = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Tensor:
    axes = normalize_axis_tuple(range(data.ndim) if axes is None else axes, data.ndim)
    margins = [(0, 0)] * data.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        margins[axis], length = (before, after), data.shape[axis]
        if before < 0 or after < 0:
            # A negative width cuts into the data, and then into the other end's padding.
            data = along(data, axis, slice(max(-before, 0), max(length + min(after, 0), 0)))
            added = length + before + after - data.shape[axis]
            margins[axis] = (0, added) if before < 0 else (added, 0)
    if constant_value is None or not constant_value.size:
        return padded(data, margins, mode, value)
    fill = constant_value.reshape(())
    if type(fill) is np.ndarray and data.dtype.itemsize <= 4:
        return padded(data, margins, mode, float(fill))
    return padded(data, margins, mode, fill)


def padded(data: Tensor, margins: Any, mode: Any = "constant", value: Any = 0.0) -> Tensor:
    widths = [width for pair in margins for width in pair]
    if all(equal(width, 0) for width in widths):
        return data
    require_memory(Spec([n + sum(x) for n, x in zip(data.shape, margins, strict=True)], data.dtype))
    if mode == "wrap":
        for axis, (length, pair) in enumerate(zip(data.shape, margins, strict=True)):
            if any(pair):
                data = gathered(data, np.pad(np.arange(length), pair, mode), axis=axis)
        return data
    if mode != "constant" or type(value) is float:
        fill = value if mode == "constant" else 0.0
        return pad(data, mode=mode, pad_width=widths, constant_value=fill)
    is_inside = padded(broadcast(np.ones((), bool), data.shape), margins)
    return np.where(is_inside, padded(data, margins), value)


@reads("DepthToSpace")
def _depth_to_space(data: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, rows, columns), size = data.shape, blocksize
    depth = channels // size**2
    if {"DCR": True, "CRD": False}[mode]:
        blocks = data.reshape(batch, size, size, depth, rows, columns).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = data.reshape(batch, depth, size, size, rows, columns).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, rows * size, columns * size)


@reads("SpaceToDepth")
def _space_to_depth(data: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, rows, columns), size = data.shape, blocksize
    blocks = data.reshape(batch, channels, rows // size, size, columns // size, size)
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    return blocks.transpose(order).reshape(batch, channels * size**2, rows // size, columns // size)
