"""Operators that read or change a shape, written so that a trace can leave its lengths free."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise, zip_longest
from operator import mul
from typing import Annotated, Any

import numpy as np

from opswitch.formats.mxnet.arrays import Axes, DTypeName, as_dtype
from opswitch.graph.tracing.lowering.arrays import along
from opswitch.graph.tracing.lowering.subscripts import arange, as_stored
from opswitch.operators import checks
from opswitch.operators.checks import Finite, Positive, with_axis
from opswitch.operators.concat import slice_channel
from opswitch.operators.indexing import Length
from opswitch.operators.primitives.elementwise import numpy_astype, numpy_full_like
from opswitch.operators.primitives.indexing import numpy_broadcast, numpy_view
from opswitch.operators.reshaping import expand_dims, squeeze
from opswitch.operators.signatures import attributes_of
from opswitch.operators.slicing import strided_slice
from opswitch.registry.hints import Must
from opswitch.registry.records import Attrs, Function
from opswitch.runtime.errors import InvalidOption
from opswitch.storage import Spec, Tensor
from opswitch.storage.lengths import lengths_in
from opswitch.storage.spec import require_memory

_INT64 = np.dtype(np.int64)


def _filled_like(value: int, data: Tensor) -> Tensor:
    """It does not read `data`, which can then be fused away."""
    filler = np.full((), value, data.dtype)
    return numpy_full_like(filler, filler, shape=data.shape, dtype=data.dtype, order="C")


def _broadcast_axis(
    data: Tensor, *, axis: Sequence[int] = (), size: Sequence[Length] = ()
) -> Tensor:
    if len(axis) != len(size):
        raise InvalidOption(f"attribute 'size' must have an entry for each of {axis}, got {size}")
    shape = list(data.shape)
    for at, length in zip(axis, size, strict=True):
        shape[checks.axis("axis", at, data.ndim)] = length
    require_memory(Spec(shape, data.dtype))
    return numpy_astype(numpy_broadcast(data, shape=shape), order="C")


def _broadcast_to(data: Tensor, *, shape: Sequence[Length] = ()) -> Tensor:
    checks.rank("data", data, len(shape), len(shape), "like attribute 'shape'")
    given = {axis: length for axis, length in enumerate(shape) if length}
    return _broadcast_axis(data, axis=list(given), size=list(given.values()))


def _broadcast_like(
    lhs: Tensor, rhs: Tensor, *, lhs_axes: Axes = None, rhs_axes: Axes = None
) -> Tensor:
    if not (lhs_axes and rhs_axes):
        return _broadcast_axis(lhs, axis=range(lhs.ndim), size=rhs.shape)
    lengths = [rhs.shape[checks.axis("rhs_axes", at, rhs.ndim)] for at in rhs_axes]
    return _broadcast_axis(lhs, axis=lhs_axes, size=lengths)


def _reverse(data: Tensor, *, axis: Sequence[int]) -> Tensor:
    axes = [checks.axis("axis", at, data.ndim) for at in axis]
    key = [(None, None, -1 if at in axes else None) for at in range(data.ndim)]
    return numpy_astype(numpy_view(data, key=key), order="C")


def _repeat(data: Tensor, *, repeats: Positive, axis: int | None = None) -> Tensor:
    data, axis = (data.reshape(-1), 0) if axis is None else (data, axis)
    axis = checks.axis("axis", axis, data.ndim)
    spread = _broadcast_axis(expand_dims(data, axis=axis + 1), axis=[axis + 1], size=[repeats])
    return spread.reshape(with_axis(data.shape, axis, data.shape[axis] * repeats))


def _tile(data: Tensor, *, reps: Sequence[Positive]) -> Tensor:
    ndim = max(data.ndim, len(reps))
    counts, shape = ((*[1] * ndim, *each)[-ndim:] for each in (reps, data.shape))
    pairs = data.reshape([each for length in shape for each in (1, length)])
    spread = _broadcast_axis(pairs, axis=range(0, 2 * ndim, 2), size=counts)
    return spread.reshape([*map(mul, counts, shape)])


@attributes_of(strided_slice)
def _slice(data: Tensor, **attrs: Any) -> Tensor:
    begin, end, step = attrs["begin"], attrs["end"], attrs["step"]
    if not lengths_in(data.shape):
        return strided_slice(data, **attrs)
    # The operator checks the attributes.
    strided_slice(np.empty((0,) * data.ndim), **attrs)
    return numpy_view(data, key=list(zip_longest(begin, end, step)))


def _eye(*, N: Positive, M: Length = 0, k: int = 0, dtype: DTypeName = "float32") -> Tensor:
    require_memory(Spec((N, M or N), np.float64))
    return as_dtype(np.eye(N, M or N, k), dtype)


def _linspace(
    *,
    start: Finite,
    stop: Finite,
    num: Positive,
    endpoint: bool = True,
    dtype: DTypeName = "float32",
) -> Tensor:
    require_memory(Spec((num,), np.float64))
    return as_dtype(np.linspace(start, stop, num, endpoint), dtype)


def _shape_array(data: Tensor) -> Tensor:
    checks.rank("data", data, 1)
    return np.stack([as_stored(length, _INT64) for length in data.shape])


def _size_array(data: Tensor) -> Tensor:
    return as_stored(data.size, _INT64)[None]


def arange_like(
    data: Tensor,
    *,
    start: Finite = 0.0,
    step: Finite = 1.0,
    repeat: Positive = 1,
    axis: int | None = None,
) -> Tensor:
    shape = data.shape if axis is None else (data.shape[checks.axis("axis", axis, data.ndim)],)
    counts = arange(math.prod(shape)).reshape(shape)
    if data.dtype.kind != "f":
        start, step = math.trunc(start), math.trunc(step)
    return as_dtype((counts if repeat == 1 else counts // repeat) * step + start, data.dtype)


def _split(
    data: Tensor,
    *,
    indices: Sequence[int] = (),
    axis: int = 1,
    squeeze_axis: bool = False,
    sections: Annotated[int, Must("from 0 to 2**16", lambda n: 0 <= n <= 2**16)] = 0,
) -> Tensor:
    """`indices` are where the parts start, so the first is 0."""
    if sections:
        return slice_channel(data, num_outputs=sections, axis=axis, squeeze_axis=squeeze_axis)
    checks.axis("axis", axis, data.ndim)
    parts = [along(data, axis, slice(*ends)) for ends in pairwise((*indices, None))]
    return tuple(squeeze(each, axis=axis) if squeeze_axis else each for each in parts)


#: The operators of these names need every length as a number.
WITH_FREE_LENGTHS: dict[str, Function] = {
    "broadcast_axis": _broadcast_axis,
    "broadcast_like": _broadcast_like,
    "broadcast_to": _broadcast_to,
    "ones_like": partial(_filled_like, 1),
    "repeat": _repeat,
    "reverse": _reverse,
    "slice": _slice,
    "tile": _tile,
    "zeros_like": partial(_filled_like, 0),
}
TRANSLATIONS: dict[str, Function] = {
    "_contrib_arange_like": arange_like,
    "_eye": _eye,
    "_linspace": _linspace,
    "_split_v2": _split,
    "shape_array": _shape_array,
    "size_array": _size_array,
}
SPELLINGS: dict[str, str] = {}
OUTPUT_COUNTS: dict[str, Callable[[Attrs], int]] = {
    "_split_v2": lambda attrs: attrs["sections"] or len(attrs["indices"])
}
