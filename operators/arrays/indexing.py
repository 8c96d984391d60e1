"""take, and its gradient."""

import math
from typing import Literal

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators.arrays.embedding import backward_embedding
from opswitch.operators.define import checks
from opswitch.operators.define.checks import with_axis
from opswitch.operators.primitives.elementwise import densified
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Shape, Spec, Tensor

IndexMode = Literal["clip", "wrap", "raise"]


@operator
def take(a: Tensor, indices: Tensor, *, axis: int = 0, mode: IndexMode = "clip") -> Tensor:
    """The slices of `a` at `indices` along `axis`. Float indices lose their fraction.

    An index outside the axis is moved to its nearer end ("clip"), wraps around, or is an error.
    """
    length, whole = a.shape[axis], _whole(np.asarray(indices))
    if mode == "raise" and whole.size and not -length <= whole.min() <= whole.max() < length:
        raise InvalidValue(
            f"'indices' must be from {-length} to {length - 1}, got {whole.min()} to {whole.max()}"
        )
    return np.asarray(a.take(_inside(whole, length, mode), axis))


def _whole(indices: Tensor) -> Tensor:
    if indices.dtype.kind == "f":
        indices = np.where(indices == indices, indices, 0).astype(float).clip(-(2**62), 2**62)
    return indices.astype(np.int64, copy=False)


def _inside(positions: Tensor, length: int, mode: str) -> Tensor:
    return (
        np.minimum(np.maximum(positions, 0), length - 1) if mode == "clip" else positions % length
    )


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
    positions = _inside(_whole(densified(indices)), a.shape[axis], mode)
    return put_back(densified(dy), positions, a.shape, axis % a.ndim), None


def put_back(slices: Tensor, positions: Tensor, shape: Shape, axis: int) -> Tensor:
    """Zeros of `shape`, with each slice added at the position along `axis` where it was taken."""
    others = with_axis(shape, axis)
    rows = np.moveaxis(slices.reshape(with_axis(shape, axis, positions.size)), axis, 0)
    sums = backward_embedding(
        rows.reshape(positions.size, math.prod(others)),
        positions.reshape(positions.size),
        input_dim=shape[axis],
    )
    return np.moveaxis(sums.reshape(shape[axis], *others), 0, axis)


_INDICES = np.array([[2, 0], [2, -1], [7, 1]])
take.add_samples(Sample((4, 3), _INDICES), Sample((2, 3, 2), _INDICES, axis=1, mode="wrap"))
