"""Generated kernels for the operators that only move elements, at any strides."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import itemgetter, mul
from typing import Any

import numpy as np

from opswitch.dispatch.operator import definition_of
from opswitch.kernels.llvm.jit.registration import llvm_kernel, of_launches
from opswitch.kernels.llvm.loops.jobs import filling
from opswitch.kernels.llvm.loops.kernel import why_not
from opswitch.operators.arrays.concat import concat
from opswitch.operators.arrays.indexing import take
from opswitch.operators.arrays.reshaping import flatten, reshape
from opswitch.operators.arrays.slicing import pad
from opswitch.operators.fused.loop import Loop, gather
from opswitch.operators.fused.loop_functions import cast
from opswitch.operators.fused.terms import formula
from opswitch.operators.primitives.joining import concat_shape
from opswitch.operators.primitives.located import Located
from opswitch.operators.vision.interpolation import resize, sampled_axes
from opswitch.registry.records import Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Array, Shape, Spec
from opswitch.storage.lengths import example
from opswitch.storage.spec import spec_in_order
from opswitch.storage.tensors import spec_of

# From a call's arrays, of which the output is the last, to those of one loop.
Views = Callable[[Sequence[Any]], list[Any]]

_COPY = Loop(1, (), [0])
_MOST_PARTS = 64
_MANY_PIXELS, _LONGEST_RESIZED = 1 << 17, 1 << 20


def _filling(specs: Sequence[Spec], parts: Sequence[Views], program: Loop = _COPY) -> Prepared:
    """Each part gives the program's inputs, and then the part of the output that they fill."""
    if len(parts) > _MOST_PARTS:
        raise Unsupported(f"takes up to {_MOST_PARTS} parts")
    stand_ins, launches = [*map(Located, specs)], []
    for views in parts:
        *inputs, target = own = [
            x.spec if type(x) is Located else spec_of(x) for x in views(stand_ins)
        ]
        if reason := why_not(*inputs, program=program) if target.size else None:
            raise Unsupported(reason)
        if target.size:
            launches.append((filling(program, own), views))
    if not launches:
        raise Unsupported("there is nothing to compute")
    return of_launches(specs, launches)


def _along(axis: int, *bounds: int | None) -> tuple[slice, ...]:
    return *[slice(None)] * axis, slice(*bounds)


@llvm_kernel(concat)
def _concat(*data: Spec, dim: int, num_args: int | None) -> Prepared:
    result = concat_shape(*data, dim=dim, num_args=num_args)
    if any(each.dtype != result.dtype for each in data):
        raise Unsupported("takes inputs of one dtype")
    axis, order = dim % result.ndim, max(data, key=lambda spec: example(spec.size)).order
    ends = itertools.pairwise(itertools.accumulate((x.shape[axis] for x in data), initial=0))

    def part(at: int, place: Any, arrays: Sequence[Array]) -> list[Array]:
        return [arrays[at], arrays[-1][place]]

    parts = [partial(part, at, _along(axis, *each)) for at, each in enumerate(ends)]
    return _filling([*data, spec_in_order(result, order)], parts)


def _is_view(data: Spec, shape: Shape) -> bool:
    """Whether each place at which the strides break is also one between the new axes."""
    axes = [pair for pair in zip(data.shape, data.strides, strict=True) if pair[0] != 1]
    borders = set(itertools.accumulate(shape, mul))
    sizes = itertools.accumulate(map(itemgetter(0), axes), mul)
    pairs = zip(sizes, itertools.pairwise(axes), strict=False)
    return all(size in borders or outer[1] == math.prod(inner) for size, (outer, inner) in pairs)


def _reshape(rule: Any, data: Spec, **attrs: Any) -> Prepared:
    if _is_view(data, (result := rule(data, **attrs)).shape):
        raise Unsupported("the result is a view")
    return _filling([data, result], [lambda arrays: [arrays[0], arrays[1].reshape(data.shape)]])


for _op in (reshape, flatten):
    llvm_kernel(_op)(partial(_reshape, definition_of(_op).shape_rule))


@llvm_kernel(take)
def _take(a: Spec, indices: Spec, *, axis: int, mode: str) -> Prepared:
    """Its result stays in place, so the layers that read an embedding can be bound to it."""
    if axis % a.ndim or mode != "clip":
        raise Unsupported("takes the first axis, and clips")
    ends, added = [np.zeros(()), np.array(a.shape[0] - 1.0)], (..., *[None] * (a.ndim - 1))
    # NaN counts as 0, and float64 holds every position.
    clipped = [(np.fmax, [1, 2], np.float64), (np.fmin, [4, 3], np.float64), (cast, [5], np.int64)]
    result = Spec((*indices.shape, *a.shape[1:]), a.dtype)
    return _filling(
        [a, indices, spec_in_order(result, tuple(range(result.ndim)))],
        [lambda arrays: [arrays[0], arrays[1][added], *ends, arrays[2]]],
        Loop(4, [*clipped, (gather, [0, 6], a.dtype)], [7]),
    )


@llvm_kernel(pad)
def _pad(data: Spec, *, mode: str, pad_width: Shape, constant_value: float) -> Prepared:
    """The data goes in the middle, and then each axis in turn gets its two margins."""
    margins = list(zip(pad_width[::2], pad_width[1::2], data.shape, strict=True))
    if data.dtype.kind != "f" or not data.size or not data.ndim:
        raise Unsupported("takes floats, with axes and elements")
    if mode == "reflect" and any(max(before, after) >= n for before, after, n in margins):
        raise Unsupported("reflects only once")
    with np.errstate(over="ignore"):
        value = np.array(constant_value, data.dtype)
    inner: list[Any] = [slice(before, before + length) for before, _, length in margins]

    def margin(axis: int, is_after: bool, arrays: Sequence[Array]) -> list[Array]:
        before, _, length = margins[axis]
        rows = np.moveaxis(arrays[1][(..., *inner[axis + 1 :])], axis, 0)
        rows, count = (rows[::-1], len(rows) - before - length) if is_after else (rows, before)
        sources = {"edge": rows[count : count + 1], "reflect": rows[2 * count : count : -1]}
        return [sources.get(mode, value), rows[:count]]

    sides = itertools.product(range(data.ndim), (False, True))
    parts: list[Views] = [lambda arrays: [arrays[0], arrays[1][*inner]]]
    parts += [partial(margin, axis, side) for axis, side in sides if margins[axis][side]]
    return _filling(
        [data, spec_in_order(Spec([*map(sum, margins)], data.dtype), data.order)], parts
    )


def _few_pixels(data: Spec, *, sizes: Shape, mode: str, **_: Any) -> str | None:
    is_large = mode != "nearest" and math.prod(sizes) >= _MANY_PIXELS
    return None if is_large else f"compiling pays from {_MANY_PIXELS} interpolated values"


@llvm_kernel(resize, slower=_few_pixels)
def _resize(data: Spec, *, sizes: Shape, extrapolation_value: float, **attrs: Any) -> Prepared:
    """One loop, which gathers each tap from the data with its resized axes first."""
    # The tables of taps are made here, before anything has checked that the result fits in memory.
    if any(old != new > _LONGEST_RESIZED for old, new in zip(data.shape, sizes, strict=True)):
        raise Unsupported(f"resizes an axis to at most {_LONGEST_RESIZED} samples")
    axes = [*sampled_axes(data.shape, sizes, **attrs, dtype=data.dtype)] if math.prod(sizes) else []
    taps = math.prod(len(each.taps) for each in axes)
    if data.dtype.kind != "f" or not axes or taps > 16 or any(x.outside.any() for x in axes):
        raise Unsupported("takes floats, and up to 16 taps that lie inside the data")
    moved = [each.axis for each in axes]
    order = [*moved, *(axis for axis in range(data.ndim) if axis not in moved)]
    rows = [
        [
            np.ascontiguousarray(row, dtype).reshape(-1, *[1] * (data.ndim - 1 - at))
            for values, dtype in ((each.taps, np.int64), (each.weights, data.dtype))
            for row in values
        ]
        for at, each in enumerate(axes)
    ]

    def sampled(table: Any, given: list[Any], indices: tuple[Any, ...] = ()) -> Any:
        """The last axis is summed last, as in the body."""
        if len(indices) == len(axes):
            return table.gathered(*indices)
        own, count = given[-1 - len(indices)], len(axes[-1 - len(indices)].taps)
        terms = [sampled(table, given, (index, *indices)) for index in own[:count]]
        return reduce(np.add, map(np.multiply, terms, own[count:])) if own[count:] else terms[0]

    def body(table: Any, *inputs: Any) -> Any:
        rest = iter(inputs)
        return sampled(table, [[next(rest) for _ in each] for each in rows])

    constants = [row for each in rows for row in each]
    dtypes = [data.dtype, *(each.dtype for each in constants)]
    return _filling(
        [data, spec_in_order(Spec(sizes, data.dtype), data.order)],
        [lambda arrays: [arrays[0].transpose(order), *constants, arrays[1].transpose(order)]],
        formula(body, *(Spec((), dtype) for dtype in dtypes)).program,
    )
