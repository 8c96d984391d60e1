"""Operators that give the same elements another shape."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opswitch.operators.define import checks
from opswitch.operators.define.registration import built_in, call_of, composite
from opswitch.operators.primitives.indexing import numpy_reshape
from opswitch.registry.facts import Int8, largest_input
from opswitch.registry.records import Call
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidOption, Unsupported
from opswitch.storage import Array, Shape, Spec, Tensor
from opswitch.storage.lengths import equal

_KEEP, _INFER, _REST, _MERGE, _SPLIT = 0, -1, -2, -3, -4


def _flatten_primitive(data: Spec) -> Call:
    return call_of(numpy_reshape, shape=_flatten_shape(data).shape)


@built_in(name="Flatten", returns_view=True, may_copy=True, as_primitive=_flatten_primitive)
def flatten(data: Tensor) -> Tensor:
    """Merge every axis but the first. The result is a view where the layout allows."""
    return data.reshape(data.shape[0], math.prod(data.shape[1:]))


@flatten.infer_shape
def _flatten_shape(data: Spec) -> Spec:
    checks.rank("data", data, 1)
    return Spec((data.shape[0], math.prod(data.shape[1:])), data.dtype)


flatten.add_samples(Sample((2, 3, 4)), Sample((5,)))


def _reshape_primitive(data: Spec, **attrs: Any) -> Call:
    return call_of(numpy_reshape, shape=_new_shape(data.shape, **attrs))


@built_in(name="Reshape", returns_view=True, may_copy=True, as_primitive=_reshape_primitive)
def reshape(data: Tensor, *, shape: int | Sequence[int], reverse: bool = False) -> Tensor:
    """Give the elements a new shape. The result is a view where the layout allows.

    In `shape`, 0 keeps an axis, -1 is inferred, -2 keeps all remaining axes, -3 merges two, and -4
    splits one into the next two entries. `reverse` matches the codes from the right.
    """
    return data.reshape(_new_shape(data.shape, shape, reverse))


@reshape.infer_shape
def _reshape_shape(data: Spec, *, shape: int | Sequence[int], reverse: bool) -> Spec:
    return Spec(_new_shape(data.shape, shape, reverse), data.dtype)


reshape.add_samples(Sample((2, 3, 4), shape=(0, -1)), Sample((6, 4), shape=(-4, 2, -1, -2)))


def _in_int8(op: Callable[..., Tensor], _: Array | None, data: Int8, **attrs: Any) -> Int8:
    values = op(data.values, **attrs)
    before, after = data.values.shape, values.shape
    if len(before) < 2 or (after[:2] != before[:2] and after[:-1] != before[:1]):
        raise Unsupported("it moves values between channels")
    return Int8(values, data.steps.repeat(after[1] // before[1]))


for _op in (flatten, reshape):
    _op.infer_bound(largest_input)
    _op.int8_form(partial(_in_int8, _op))
    _op.gradient(lambda dy, y, data, **_: (numpy_reshape(dy, shape=data.shape),))


def _new_shape(old: Shape, shape: int | Sequence[int], reverse: bool) -> Shape:
    codes = (shape,) if isinstance(shape, int) else tuple(shape)
    step = -1 if reverse else 1
    try:
        return inferred(_decoded(list(old[::step]), list(codes[::step])), math.prod(old))[::step]
    except (IndexError, ValueError):
        raise InvalidOption(
            f"attribute 'shape' must describe the {math.prod(old)} elements of 'data', of shape "
            f"{old}, in lengths and the codes 0 to -4 with at most one -1, got {codes}"
        ) from None


def _decoded(axes: list[int], codes: list[int]) -> list[int]:
    lengths: list[int] = []
    while codes:
        code = codes.pop(0)
        if code == _KEEP:
            lengths.append(axes.pop(0))
        elif code == _REST:
            lengths, axes = lengths + axes, []
        elif code == _MERGE:
            lengths.append(axes.pop(0) * axes.pop(0))
        elif code == _SPLIT:
            lengths += inferred([codes.pop(0), codes.pop(0)], axes.pop(0))
        else:
            lengths, axes = [*lengths, code], axes[1:]
    return lengths


def inferred(lengths: list[int], size: int) -> Shape:
    """With the length that gives `size` elements in the place of a -1."""
    if lengths.count(_INFER) > 1 or any(length < _INFER for length in lengths):
        raise ValueError
    known = math.prod(length for length in lengths if length != _INFER)
    missing = size // known if known else 0
    filled = tuple(missing if length == _INFER else length for length in lengths)
    if math.prod(filled) != size:
        raise ValueError
    return filled


def with_shape(array: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape by lengths alone: to `reshape`, a 0 means "keep this axis"."""
    if tuple(shape) == array.shape:
        return array
    return (numpy_reshape if 0 in shape else reshape)(array, shape=shape)


@composite(Sample((2, 6), (3, 4)), returns_view=True)
def reshape_like(
    lhs: Tensor,
    rhs: Tensor,
    *,
    lhs_begin: int | None = None,
    lhs_end: int | None = None,
    rhs_begin: int | None = None,
    rhs_end: int | None = None,
) -> Tensor:
    """`lhs` with the shape of `rhs`, or with a range of its axes reshaped to a range of those."""
    before = lhs.shape[: lhs_begin or 0]
    after = () if lhs_end is None else lhs.shape[lhs_end:]
    return with_shape(lhs, (*before, *rhs.shape[rhs_begin:rhs_end], *after))


@composite(Sample((3, 4), axis=1), returns_view=True)
def expand_dims(data: Tensor, *, axis: int) -> Tensor:
    """Insert an axis of length 1 at `axis`."""
    at = checks.axis("axis", axis, data.ndim + 1)
    return with_shape(data, (*data.shape[:at], 1, *data.shape[at:]))


@composite(Sample((3, 1, 4)), Sample((1, 3, 1), axis=-1), returns_view=True)
def squeeze(data: Tensor, *, axis: int | Sequence[int] | None = None) -> Tensor:
    """Drop the axes in `axis`, or else every axis of length 1."""
    asked = range(data.ndim) if axis is None else checks.listed(axis)
    named = {checks.axis("axis", at, data.ndim) for at in asked}
    dropped = {at for at in sorted(named) if equal(data.shape[at], 1)}
    if axis is not None and dropped != named:
        raise InvalidOption(f"attribute 'axis' must name lengths of 1 in {data.shape}, got {axis}")
    return with_shape(data, [n for at, n in enumerate(data.shape) if at not in dropped])
