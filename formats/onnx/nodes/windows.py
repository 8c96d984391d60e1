"""Convolution and pooling."""

import itertools
import math
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from opswitch.formats.onnx.nodes.indexing import scattered
from opswitch.formats.onnx.nodes.shapes import padded
from opswitch.formats.onnx.nodes.table import Ints, broadcast, copy_for, reads
from opswitch.operators.define import checks
from opswitch.operators.define.windows import extent, per_axis
from opswitch.operators.fused.int8 import int8_pooling
from opswitch.operators.nn.convolution import convolution, deconvolution
from opswitch.operators.nn.pooling import pooling
from opswitch.operators.numpy.operands import along, arange
from opswitch.runtime.errors import LimitError
from opswitch.storage import Shape, Tensor
from opswitch.storage.lengths import larger

# A window that no operator takes is traced one kernel element at a time.
_MOST_TAPS = 4096


class Axis(NamedTuple):
    """A kernel that slides along one spatial axis, and its number of `positions`."""

    length: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    positions: int

    @property
    def reach(self) -> int:
        """How far the last position reaches past the end."""
        span = (self.positions - 1) * self.stride + extent(self.kernel, self.dilation)
        return span - self.before - self.length


def _steps(count: int, strides: Any, dilations: Any, pads: Any) -> Iterator[tuple[int, ...]]:
    if min((*strides, *dilations), default=1) < 1:
        raise ValueError(f"strides and dilations must be 1 or more, got {strides} and {dilations}")
    pads = per_axis("pads", pads, 2 * count, 0)
    steps = per_axis("strides", strides, count, 1), per_axis("dilations", dilations, count, 1)
    return zip(*steps, pads[:count], pads[count:], strict=True)


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    halves = total // 2, total - total // 2
    return halves if auto_pad == "SAME_UPPER" else halves[::-1]


def _is_same(auto_pad: str) -> bool:
    return {"NOTSET": False, "": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}[
        auto_pad
    ]


def window(
    image: Shape, kernel_shape: Shape, strides: Any = (), dilations: Any = (), pads: Any = (),
    auto_pad: str = "NOTSET", ceil_mode: int = 0,
) -> list[Axis]:  # fmt: skip
    axes, steps = [], _steps(len(image), strides, dilations, () if auto_pad == "VALID" else pads)
    for length, kernel, (stride, gap, before, after) in zip(
        image, kernel_shape, steps, strict=True
    ):
        span = extent(kernel, gap)
        if _is_same(auto_pad):
            total = (length - 1) // stride * stride + span - length
            before, after = _halves(larger(total, 0), auto_pad)
        count = (length + before + after - span + (stride - 1) * bool(ceil_mode)) // stride + 1
        if ceil_mode and (count - 1) * stride >= length + before:
            count -= 1
        if count < 1 or kernel < 1 or before < 0 or after < 0:
            raise ValueError(f"a kernel of {kernel_shape} must fit in {image} with its padding")
        axes.append(Axis(length, kernel, stride, gap, before, after, count))
    return axes


def _fields(axes: list[Axis], **names: str) -> dict[str, Any]:
    return {name: [getattr(axis, field) for axis in axes] for name, field in names.items()}


def _spatially(x: Tensor, margins: Any, *how: Any) -> Tensor:
    return padded(x, [(0, 0), (0, 0), *margins], *how)


def _is_even(axis: Axis, round_up: bool = False) -> bool:
    """Whether it has the same positions with the same padding at both ends."""
    room = axis.length + 2 * axis.before - extent(axis.kernel, axis.dilation)
    return bool(
        room >= 0 and (room + (axis.stride - 1) * round_up) // axis.stride + 1 == axis.positions
    )


def placed(
    x: Tensor, w: Tensor, zero: Tensor = None, *, group: int = 1, kernel_shape: Any = (),
    **given: Any,
) -> tuple[Tensor, dict[str, Any]]:  # fmt: skip
    """The data and the attributes for a convolution. Uneven padding is added here, as `zero`."""
    checks.implied("kernel_shape", kernel_shape or None, w.shape[2:])
    axes = window(x.shape[2:], w.shape[2:], **given)
    if not all(type(axis.before) is int and axis.before == axis.after for axis in axes):
        margins = [(axis.before, axis.after) for axis in axes]
        # 8-bit integers wrap around, there and back.
        x = _spatially(x, margins) if zero is None else _spatially(x - zero, margins) + zero
        axes = [axis._replace(before=0) for axis in axes]
    return x, _fields(axes, stride="stride", dilate="dilation", pad="before") | {"num_group": group}


@reads("Conv")
def conv(x: Tensor, w: Tensor, b: Tensor = None, **given: Any) -> Tensor:
    x, geometry = placed(x, w, None, **given)
    return convolution(x, w, b, **geometry)


@reads("ConvTranspose")
def _conv_transpose(
    x: Tensor, w: Tensor, b: Tensor = None, *, group: int = 1, kernel_shape: Any = (),
    strides: Any = (), dilations: Any = (), pads: Any = (), auto_pad: str = "NOTSET",
    output_padding: Any = (), output_shape: Any = (),
) -> Tensor:  # fmt: skip
    checks.implied("kernel_shape", kernel_shape or None, w.shape[2:])
    count, cuts = x.ndim - 2, []
    extras = per_axis("output_padding", output_padding, count, 0)
    steps = list(_steps(count, strides, dilations, () if auto_pad == "VALID" else pads))
    for at, (stride, gap, before, after) in enumerate(steps):
        whole = (x.shape[2 + at] - 1) * stride + extent(w.shape[2 + at], gap) + extras[at]
        if output_shape or _is_same(auto_pad):
            excess = whole - (
                output_shape[at - count] if output_shape else x.shape[2 + at] * stride
            )
            before, after = _halves(excess, auto_pad) if excess >= 0 else (0, excess)
        cuts.append((before, after - extras[at]))
    geometry: Any = {"stride": strides, "dilate": dilations, "num_group": group}
    adjusted = [before - after for before, after in cuts]
    if all(0 <= adj < step[0] for adj, step in zip(adjusted, steps, strict=True)):
        return deconvolution(x, w, b, pad=[cut[0] for cut in cuts], adj=adjusted, **geometry)
    result = deconvolution(x, w, **geometry)
    result = _spatially(result, [(0, larger(-after, 0)) for _, after in cuts])
    for axis, (before, after) in enumerate(cuts, 2):
        result = along(result, axis, slice(before, result.shape[axis] - larger(after, 0)))
    return result if b is None else result + b.reshape(-1, *[1] * count)


def taps(axes: list[Axis]) -> list[tuple[Any, ...]]:
    """For each kernel element, the index of what it reads in a padded image."""
    if math.prod(axis.kernel for axis in axes) > _MOST_TAPS:
        raise LimitError(f"a window of this kind may have at most {_MOST_TAPS} elements")
    slices = [
        [
            slice(start, start + (axis.positions - 1) * axis.stride + 1, axis.stride)
            for start in range(0, axis.kernel * axis.dilation, axis.dilation)
        ]
        for axis in axes
    ]
    return [(..., *each) for each in itertools.product(*slices)]


def _covered(x: Tensor, axes: list[Axis], *how: Any) -> Tensor:
    return _spatially(x, [(axis.before, larger(axis.reach, 0)) for axis in axes], *how)


def _pooled(x: Tensor, axes: list[Axis], pool_type: Any, **options: Any) -> Tensor | None:
    """By `Pooling`, if that has these windows."""
    if len(axes) <= 3 and all(axis.dilation == 1 and axis.before < axis.kernel for axis in axes):
        for convention in ("valid", "full"):
            if all(_is_even(axis, convention == "full") for axis in axes):
                options |= _fields(axes, kernel="kernel", stride="stride", pad="before")
                options["pooling_convention"] = convention
                is_bytes = x.dtype in (np.int8, np.uint8) and pool_type == "max"
                return (int8_pooling if is_bytes else pooling)(x, pool_type=pool_type, **options)
    return None


def _unpadded(axes: list[Axis]) -> list[Axis]:
    return [x._replace(length=x.length + x.before + larger(x.reach, 0), before=0) for x in axes]


def _sums(x: Tensor, axes: list[Axis]) -> Tensor:
    covered = _covered(x, axes)
    result = _pooled(covered, _unpadded(axes), "sum")
    return reduce(np.add, [covered[tap] for tap in taps(axes)]) if result is None else result


@reads("MaxPool")
def _max_pool(x: Tensor, *, storage_order: int = 0, outputs: int = 1, **given: Any) -> Any:
    axes = window(x.shape[2:], **given)
    result = _pooled(x, axes, "max")
    if result is None and all(max(a.before, a.after) < a.kernel and a.dilation == 1 for a in axes):
        # Repeating the edge changes no maximum, and native kernels decline infinities.
        result = _pooled(_covered(x, axes, "edge"), _unpadded(axes), "max")
    if result is not None and outputs == 1:
        return result
    covered = _covered(
        x, axes, "constant", float(np.iinfo(x.dtype).min) if x.dtype.kind in "iu" else -np.inf
    )
    result = reduce(np.maximum, [covered[tap] for tap in taps(axes)]) if result is None else result
    if outputs == 1:
        return result
    order = (0, 1, *range(2, x.ndim)[:: -1 if storage_order else 1])
    numbers = arange(x.size).reshape([x.shape[axis] for axis in order]).transpose(order)
    numbers, found = _covered(numbers, axes, "constant", -1.0), np.array(-1, np.int64)
    for tap in reversed(taps(axes)):
        is_taken = (covered[tap] == result) | (covered[tap] != covered[tap])
        found = np.where(is_taken & (numbers[tap] >= 0), numbers[tap], found)
    return result, found


@reads("AveragePool")
def _average_pool(x: Tensor, *, count_include_pad: int = 0, **given: Any) -> Tensor:
    axes = window(x.shape[2:], **given)
    if not count_include_pad or all(axis.before == axis.after for axis in axes):
        result = _pooled(x, axes, "avg", count_include_pad=bool(count_include_pad))
        if result is not None:
            return result
    counted = axes
    if count_include_pad:
        counted = [a._replace(length=a.length + a.before + a.after, before=0) for a in axes]
    # What hangs over the padding does not count in PyTorch, which has no dilated averages. It does
    # in the standard's own tests of those.
    if count_include_pad and any(axis.dilation > 1 for axis in axes):
        counted = _unpadded(axes)
    ones = broadcast(np.ones((), np.float32), (1, 1, *(axis.length for axis in counted)))
    counts = np.maximum(_sums(ones, counted), 1)
    return _sums(x, axes) / counts


@reads("LpPool")
def _lp_pool(x: Tensor, *, p: int = 2, **given: Any) -> Tensor:
    sums = _sums(np.abs(x) ** p, window(x.shape[2:], **given))
    return sums ** (1 / p)


def _global(op_type: str, pool_type: Any, function: Any) -> None:
    @reads(op_type)
    def rule(x: Tensor) -> Tensor:
        if 3 <= x.ndim <= 5:
            return pooling(x, pool_type=pool_type, global_pool=True)
        return function(x, tuple(range(2, x.ndim)), keepdims=True)


_global("GlobalAveragePool", "avg", np.mean)
_global("GlobalMaxPool", "max", np.max)


@reads("GlobalLpPool")
def _global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    sums = (np.abs(x) ** p).sum(tuple(range(2, x.ndim)), keepdims=True)
    return sums ** (1 / p)


@reads("MaxUnpool")
def _max_unpool(
    x: Tensor, indices: Tensor, output_shape: Ints = None, *, kernel_shape: Any, strides: Any = (),
    pads: Any = (),
) -> Tensor:  # fmt: skip
    steps = zip(x.shape[2:], kernel_shape, _steps(x.ndim - 2, strides, (), pads), strict=True)
    image = [(n - 1) * step[0] + kernel - sum(step[2:]) for n, kernel, step in steps]
    shape = output_shape or (*x.shape[:2], *image)
    zeros = broadcast(np.zeros((), x.dtype), (math.prod(shape),))
    return scattered(zeros, [indices.reshape(-1)], x.reshape(-1)).reshape(shape)


@reads("Col2Im")
def _col_to_image(columns: Tensor, image_shape: Ints, block_shape: Ints, **given: Any) -> Tensor:
    axes = window(image_shape, block_shape, **given)
    blocks = columns.reshape(
        columns.shape[0], -1, math.prod(block_shape), *(a.positions for a in axes)
    )
    shape = (*blocks.shape[:2], *(a.before + a.length + a.after for a in axes))
    image = copy_for(broadcast(np.zeros((), columns.dtype), shape), columns)
    for at, tap in enumerate(taps(axes)):
        image[tap] += blocks[:, :, at]
    return image[(..., *(slice(a.before, a.before + a.length) for a in axes))]
