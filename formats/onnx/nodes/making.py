"""Nodes that make arrays, random ones included."""

import math
from typing import Any

import numpy as np

from opswitch.formats.onnx.nodes.table import (
    Ints,
    Known,
    Shaped,
    broadcast,
    dtype_of,
    in_dtype,
    reads,
)
from opswitch.formats.onnx.nodes.values import Lengths, integer, known
from opswitch.operators.numpy.operands import arange, grid_of
from opswitch.operators.primitives.randomness import random
from opswitch.storage import Spec, Tensor
from opswitch.storage.lengths import larger
from opswitch.storage.spec import require_memory


@reads("ConstantOfShape")
def _filled(shape: Ints, *, value: Any = None) -> Tensor:
    return broadcast(np.zeros((), np.float32) if value is None else value.reshape(()), shape)


@reads("Range")
def _range(start: Shaped, limit: Shaped, delta: Shaped, *, stash_type: int = 1) -> Tensor:
    given, dtype = (start, limit, delta), start.dtype
    if dtype.kind == "f" and not (type(limit) is Lengths and _are_whole(start, delta)):
        first, end, step = (known(each).item() for each in given)
        count = max(math.ceil((end - first) / step), 0)
    else:
        first, end, step = map(integer, given)
        count = larger(-((first - end) // step), 0)
    require_memory(Spec((count,), np.int64))
    positions = arange(count) if step == 1 else arange(count) * step
    return in_dtype(positions if first == 0 else positions + first, dtype)


def _are_whole(*given: Any) -> bool:
    return all(type(each) is Lengths or known(each).item() % 1 == 0 for each in given)


@reads("EyeLike")
def _eye_like(like: Shaped, *, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = grid_of(like.shape)
    return (rows + k == columns).astype(dtype_of(dtype) if dtype else like.dtype)


# The reader has turned each `seed` into a generator, which its node keeps between calls.


@reads("RandomNormal", folds=False)
def _normal(
    *, shape: Any, dtype: Any = 1, mean: float = 0.0, scale: float = 1.0, seed: Any = None
) -> Tensor:
    values = random(shape=shape, distribution="normal", source=seed) * scale + mean
    return values.astype(dtype_of(dtype) if type(dtype) is int else dtype)


@reads("RandomUniform", folds=False)
def _uniform(
    *, shape: Any, dtype: Any = 1, low: float = 0.0, high: float = 1.0, seed: Any = None
) -> Tensor:
    values = random(shape=shape, distribution="uniform", source=seed) * (high - low) + low
    return values.astype(dtype_of(dtype) if type(dtype) is int else dtype)


def _like(op_type: str, draw: Any) -> None:
    @reads(op_type, folds=False)
    def rule(like: Shaped, *, dtype: int = 0, **attributes: Any) -> Tensor:
        return draw(shape=like.shape, dtype=dtype or like.dtype, **attributes)


_like("RandomNormalLike", _normal)
_like("RandomUniformLike", _uniform)


@reads("Bernoulli", folds=False)
def _bernoulli(chances: Tensor, *, dtype: int = 0, seed: Any = None) -> Tensor:
    draws = random(shape=chances.shape, distribution="uniform", source=seed)
    return (draws < chances).astype(dtype_of(dtype) if dtype else chances.dtype)


@reads("Multinomial", folds=False)
def _multinomial(logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: Any = None) -> Any:
    edges = np.cumsum(np.exp(logits - logits.max(1, keepdims=True)), 1)[:, None]
    draws = random(shape=(logits.shape[0], sample_size, 1), distribution="uniform", source=seed)
    return (edges[..., :-1] <= draws * edges[..., -1:]).sum(2).astype(dtype_of(dtype))


@reads("Dropout", folds=False)
def _first_dropout(data: Tensor, *, ratio: float = 0.5, outputs: int = 1) -> Any:
    """It never trains, and its mask has the data's dtype."""
    return data if outputs == 1 else (data, broadcast(np.ones((), data.dtype), data.shape))


@reads("Dropout", since=10, folds=False)
def _dropout(
    data: Tensor, ratio: Known = None, training: Known = None, *, seed: Any = None, outputs: int = 1
) -> Any:
    share = 0.5 if ratio is None else float(np.ravel(ratio)[0])
    if not (training and share):
        return data if outputs == 1 else (data, broadcast(np.ones((), bool), data.shape))
    is_kept = random(shape=data.shape, distribution="uniform", source=seed) >= share
    return data * is_kept / (1 - share), is_kept
