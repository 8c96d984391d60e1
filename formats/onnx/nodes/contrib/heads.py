"""What the attention nodes share. Arrays in heads have the axes batch, head, token and feature."""

import math

import numpy as np

from opswitch.formats.onnx.nodes.table import broadcast
from opswitch.storage import Tensor
from opswitch.storage.lengths import is_free


def counting(length: int) -> Tensor:
    """`arange`. Of a free length that is a step in Python, which would end a run of native ones."""
    ones = broadcast(np.ones((), np.int64), (length,))
    return np.cumsum(ones) - 1 if is_free(length) else np.arange(length)


def in_heads(x: Tensor, count: int) -> Tensor:
    if x.ndim != 3 or count < 1 or x.shape[2] % count:
        raise ValueError(f"an array of shape {x.shape} cannot be cut into {count} heads")
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).transpose(0, 2, 1, 3)


def joined(x: Tensor) -> Tensor:
    batch, count, tokens, features = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, tokens, count * features)


def scores_of(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    """A scale of 0 stands for the usual one."""
    return queries @ keys.mT * (scale or 1 / math.sqrt(queries.shape[-1]))
