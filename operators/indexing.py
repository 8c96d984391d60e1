"""take, and the operators that repeat or reverse elements with it."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np

from opswitch.dispatch.operator import definition_of, operator
from opswitch.operators import checks
from opswitch.operators.checks import Positive, with_axis
from opswitch.operators.composite import composite
from opswitch.operators.reshaping import reshape, with_shape
from opswitch.registry.hints import Must
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidOption, InvalidValue
from opswitch.storage import Array, Shape, Spec, Tensor
from opswitch.storage.row_sparse import sum_repeated_rows
from opswitch.storage.spec import require_memory

Length = Annotated[int, Must("from 0 to 2**31 - 1", lambda n: 0 <= n < 2**31)]
IndexMode = Literal["clip", "wrap", "raise"]


@operator
def take(a: Tensor, indices: Tensor, *, axis: int = 0, mode: IndexMode = "clip") -> Tensor:
    """The slices of `a` at `indices` along `axis`. Float indices lose their fraction.

    An index outside the axis is moved to its nearer end ("clip"), wraps around, or is an error.
    """
    return np.asarray(a.take(_positions(indices, a.shape[axis], mode), axis))


def _positions(indices: Array, length: int, mode: str) -> Array:
    if indices.dtype.kind == "f":
        indices = np.nan_to_num(indices.astype(np.float64)).clip(-(2**62), 2**62)
    whole = np.asarray(indices, np.int64)
    if mode == "raise" and whole.size and not -length <= whole.min() <= whole.max() < length:
        raise InvalidValue(
            f"'indices' must be from {-length} to {length - 1}, got {whole.min()} to {whole.max()}"
        )
    return whole.clip(0, length - 1) if mode == "clip" else whole % length


@take.infer_shape
def _take_shape(a: Spec, indices: Spec, *, axis: int, mode: str) -> Spec:
    checks.numbers(indices=indices)
    shape = with_axis(a.shape, axis, *indices.shape)
    if indices.size and not a.shape[axis]:
        raise InvalidValue(f"'a' must have something to take along axis {axis}, got {a.shape}")
    return Spec(shape, a.dtype)


@take.gradient
def _take_gradient(
    dy: Tensor, y: Tensor, a: Tensor, indices: Tensor, *, axis: int, mode: IndexMode
) -> tuple[Tensor, None]:
    return backward_take(dy, indices, shape=a.shape, axis=axis, mode=mode), None


_INDICES = np.array([[2, 0], [2, -1], [7, 1]])
take.add_samples(Sample((4, 3), _INDICES), Sample((2, 3, 2), _INDICES, axis=1, mode="wrap"))


@operator(name="_backward_take")
def backward_take(
    out_grad: Tensor,
    indices: Tensor,
    *,
    shape: Sequence[int],
    axis: int = 0,
    mode: IndexMode = "clip",
) -> Tensor:
    """Zeros of `shape`, with each slice of `out_grad` added where `take` read it."""
    result = np.zeros(shape, out_grad.dtype)
    if out_grad.size:
        slices = np.moveaxis(out_grad.reshape(with_axis(tuple(shape), axis, -1)), axis, 0)
        sums, places = sum_repeated_rows(slices, _positions(indices, shape[axis], mode).ravel())
        np.moveaxis(result, axis, 0)[places] = sums
    return result


@backward_take.infer_shape
def _backward_take_shape(out_grad: Spec, indices: Spec, *, shape: Shape, **attrs: Any) -> Spec:
    result = Spec(shape, out_grad.dtype)
    checks.shape("out_grad", out_grad, _take_shape(result, indices, **attrs).shape, "as taken")
    return result


backward_take.gradient(lambda dy, y, _, indices, shape, **attrs: (take(dy, indices, **attrs), None))
backward_take.add_samples(Sample((3, 2, 5), _INDICES, shape=(4, 5)))


@composite(Sample((3, 4), axis=1), aliases=["flip"], returns_view=True)
def reverse(data: Tensor, *, axis: int | Sequence[int]) -> Tensor:
    """Reverse the order of the elements along `axis`."""
    for at in checks.listed(axis):
        length = data.shape[checks.axis("axis", at, data.ndim)]
        data = take(data, np.arange(length)[::-1], axis=at)
    return data


def _repeated(data: Tensor, axis: int, times: int, spread: Any) -> Tensor:
    length = data.shape[checks.axis("axis", axis, data.ndim)]
    require_memory(Spec((length * times,), np.int64))
    require_memory(Spec(with_axis(data.shape, axis, length * times), data.dtype))
    return data if times == 1 else take(data, spread(np.arange(length), times), axis=axis)


@composite(Sample((3, 4), repeats=2, axis=1), Sample((2, 2), repeats=3), returns_view=True)
def repeat(data: Tensor, *, repeats: Positive, axis: int | None = None) -> Tensor:
    """Repeat each element along `axis`, or in the flattened array."""
    if axis is None:
        data, axis = reshape(data, shape=-1), 0
    return _repeated(data, axis, repeats, np.repeat)


@composite(Sample((3, 4), reps=(2, 1, 2)), returns_view=True)
def tile(data: Tensor, *, reps: Positive | Sequence[Positive]) -> Tensor:
    """Repeat the whole array `reps` times along its last axes, as `numpy.tile` does."""
    reps = checks.listed(reps)
    data = with_shape(data, (1,) * (len(reps) - data.ndim) + data.shape)
    for axis, times in enumerate(reps, -len(reps)):
        data = _repeated(data, axis, times, np.tile)
    return data


@composite(Sample((3, 1), axis=1, size=4), returns_view=True)
def broadcast_axis(
    data: Tensor, *, axis: int | Sequence[int] = (), size: Length | Sequence[Length] = ()
) -> Tensor:
    """Repeat each of the axes in `axis`, which have length 1, to its length in `size`."""
    axis, size = checks.listed(axis), checks.listed(size)
    if len(axis) != len(size):
        raise InvalidOption(f"attribute 'size' must have an entry for each of {axis}, got {size}")
    for at, length in zip(axis, size, strict=True):
        if (old := data.shape[checks.axis("axis", at, data.ndim)]) not in (1, length):
            raise InvalidOption(f"axis {at} of shape {data.shape} cannot broadcast to {length}")
        data = _repeated(data, at, length if old == 1 else 1, np.repeat)
    return data


@composite(Sample((3, 1), shape=(0, 4)), returns_view=True)
def broadcast_to(data: Tensor, *, shape: Sequence[Length] = ()) -> Tensor:
    """Repeat the axes of length 1 to give `shape`, in which 0 keeps an axis as it is."""
    checks.rank("data", data, len(shape), len(shape), "like attribute 'shape'")
    given = {axis: length for axis, length in enumerate(shape) if length}
    return broadcast_axis(data, axis=list(given), size=list(given.values()))


@composite(Sample((3, 1), (3, 4)), returns_view=True)
def broadcast_like(
    lhs: Tensor,
    rhs: Tensor,
    *,
    lhs_axes: Sequence[int] | None = None,
    rhs_axes: Sequence[int] | None = None,
) -> Tensor:
    """Broadcast `lhs` to the shape of `rhs`, or its `lhs_axes` to the lengths of `rhs_axes`."""
    if not (lhs_axes and rhs_axes):
        return broadcast_axis(lhs, axis=range(lhs.ndim), size=rhs.shape)
    lengths = [rhs.shape[checks.axis("rhs_axes", at, rhs.ndim)] for at in rhs_axes]
    return broadcast_axis(lhs, axis=lhs_axes, size=lengths)


@composite(Sample((3, 4)))
def zeros_like(data: Tensor) -> Tensor:
    """Zeros with the shape and dtype of `data`."""
    require_memory(Spec(data.shape, data.dtype))
    return np.zeros(data.shape, data.dtype)


@composite(Sample((3, 4)))
def ones_like(data: Tensor) -> Tensor:
    """Ones with the shape and dtype of `data`."""
    return np.ones_like(definition_of(zeros_like).body(data))
