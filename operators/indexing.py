"""take, and its gradient."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators import checks
from opswitch.operators.checks import with_axis
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Array, Shape, Spec, Tensor
from opswitch.storage.row_sparse import sum_repeated_rows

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
