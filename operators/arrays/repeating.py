"""The operators that repeat or reverse elements. None needs a length as a number."""

from collections.abc import Sequence
from operator import mul
from typing import Annotated

import numpy as np

from opswitch.operators.arrays.reshaping import expand_dims
from opswitch.operators.define import checks
from opswitch.operators.define.checks import Positive, with_axis
from opswitch.operators.define.registration import composite
from opswitch.operators.primitives.elementwise import numpy_astype, numpy_full_like
from opswitch.operators.primitives.indexing import numpy_broadcast, numpy_reshape, numpy_view
from opswitch.registry.hints import Must
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidOption
from opswitch.storage import Spec, Tensor
from opswitch.storage.spec import require_memory

Length = Annotated[int, Must("from 0 to 2**31 - 1", lambda n: 0 <= n < 2**31)]


@composite(Sample((3, 4), axis=1), aliases=["flip"])
def reverse(data: Tensor, *, axis: int | Sequence[int]) -> Tensor:
    """Reverse the order of the elements along `axis`."""
    axes = [checks.axis("axis", at, data.ndim) for at in checks.listed(axis)]
    key = [(None, None, -1 if at in axes else None) for at in range(data.ndim)]
    return numpy_astype(numpy_view(data, key=[*key, ...]), order="C")


def _spread(data: Tensor, axes: Sequence[int], lengths: Sequence[int]) -> Tensor:
    if len(axes) != len(lengths):
        raise InvalidOption(f"there must be a size for each of the axes {(*axes,)}, got {lengths}")
    shape = list(data.shape)
    for at, length in zip(axes, lengths, strict=True):
        if shape[checks.axis("axis", at, data.ndim)] not in (length, 1):
            raise InvalidOption(f"axis {at} of shape {data.shape} cannot broadcast to {length}")
        shape[at] = length
    require_memory(Spec(shape, data.dtype))
    return numpy_astype(numpy_broadcast(data, shape=shape), order="C")


@composite(Sample((3, 4), repeats=2, axis=1), Sample((2, 2), repeats=3))
def repeat(data: Tensor, *, repeats: Positive, axis: int | None = None) -> Tensor:
    """Repeat each element along `axis`, or in the flattened array."""
    data, axis = (numpy_reshape(data, shape=[data.size]), 0) if axis is None else (data, axis)
    axis = checks.axis("axis", axis, data.ndim)
    spread = _spread(expand_dims(data, axis=axis + 1), [axis + 1], [repeats])
    return spread.reshape(with_axis(data.shape, axis, data.shape[axis] * repeats))


@composite(Sample((3, 4), reps=(2, 1, 2)))
def tile(data: Tensor, *, reps: Positive | Sequence[Positive]) -> Tensor:
    """Repeat the whole array `reps` times along its last axes, as `numpy.tile` does."""
    ndim = max(data.ndim, len(reps := checks.listed(reps)))
    counts, shape = ((*[1] * (ndim - len(each)), *each) for each in (reps, data.shape))
    pairs = numpy_reshape(data, shape=[each for length in shape for each in (1, length)])
    return _spread(pairs, range(0, 2 * ndim, 2), counts).reshape([*map(mul, counts, shape)])


@composite(Sample((3, 1), axis=1, size=4))
def broadcast_axis(
    data: Tensor, *, axis: int | Sequence[int] = (), size: Length | Sequence[Length] = ()
) -> Tensor:
    """Repeat each of the axes in `axis`, which have length 1, to its length in `size`."""
    return _spread(data, checks.listed(axis), size if isinstance(size, Sequence) else (size,))


@composite(Sample((3, 1), shape=(0, 4)))
def broadcast_to(data: Tensor, *, shape: Sequence[Length] = ()) -> Tensor:
    """Repeat the axes of length 1 to give `shape`, in which 0 keeps an axis as it is."""
    checks.rank("data", data, len(shape), len(shape), "like attribute 'shape'")
    given = {axis: length for axis, length in enumerate(shape) if length}
    return _spread(data, list(given), list(given.values()))


@composite(Sample((3, 1), (3, 4)))
def broadcast_like(
    lhs: Tensor,
    rhs: Tensor,
    *,
    lhs_axes: Sequence[int] | None = None,
    rhs_axes: Sequence[int] | None = None,
) -> Tensor:
    """Broadcast `lhs` to the shape of `rhs`, or its `lhs_axes` to the lengths of `rhs_axes`."""
    if not (lhs_axes and rhs_axes):
        lhs_axes, rhs_axes = range(lhs.ndim), range(rhs.ndim)
    lengths = [rhs.shape[checks.axis("rhs_axes", at, rhs.ndim)] for at in rhs_axes]
    return _spread(lhs, lhs_axes, lengths)


def _filled_like(data: Tensor, value: int) -> Tensor:
    """It does not read `data`, which can then be fused away."""
    filler = np.full((), value, data.dtype)
    return numpy_full_like(filler, filler, shape=data.shape, dtype=data.dtype, order="C")


@composite(Sample((3, 4)))
def zeros_like(data: Tensor) -> Tensor:
    """Zeros with the shape and dtype of `data`."""
    return _filled_like(data, 0)


@composite(Sample((3, 4)))
def ones_like(data: Tensor) -> Tensor:
    """Ones with the shape and dtype of `data`."""
    return _filled_like(data, 1)
