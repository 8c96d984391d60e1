"""Rotary position embeddings."""

from typing import Literal

import numpy as np

from opswitch.formats.onnx.nodes.contrib.heads import counting, in_heads, joined
from opswitch.formats.onnx.nodes.table import contributed, gathered
from opswitch.operators.define import checks
from opswitch.storage import Tensor


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`x` is in heads. `cos` and `sin` have the axes batch, token and pair."""
    half, signs = cos.shape[2], np.array([-1, 1], x.dtype)
    if 2 * half > x.shape[3]:
        raise ValueError(f"heads of {x.shape[3]} features have no {half} pairs to rotate")
    turned = x[..., : 2 * half]
    cos, sin = cos[:, None], sin[:, None]
    if interleaved:
        pairs = turned.reshape(*x.shape[:3], half, 2)
        pairs = pairs * cos[..., None] + pairs[..., ::-1] * (sin[..., None] * signs)
    else:
        pairs = turned.reshape(*x.shape[:3], 2, half)
        cos, sin = cos[..., None, :], sin[..., None, :]
        pairs = pairs * cos + pairs[..., ::-1, :] * (sin * signs[:, None])
    turned = pairs.reshape(turned.shape)
    return turned if turned.shape == x.shape else np.concatenate([turned, x[..., 2 * half :]], 3)


@contributed("RotaryEmbedding")
def _rotary_embedding(
    x: Tensor, position_ids: Tensor, cos_cache: Tensor, sin_cache: Tensor, *, interleaved: int = 0,
    num_heads: int = 0, rotary_embedding_dim: int = 0, scale: Literal[1] = 1,
    is_packed_batching: Literal[0] = 0,
) -> Tensor:  # fmt: skip
    turned = 2 * cos_cache.shape[1]
    heads = x if x.ndim == 4 else in_heads(x, num_heads or x.shape[-1] // turned)
    checks.implied("rotary_embedding_dim", rotary_embedding_dim or heads.shape[3], turned)
    if position_ids.ndim < 2:
        position_ids = position_ids.reshape(1, 1) + counting(heads.shape[2])
    checks.shape("position_ids", position_ids[0], heads.shape[2:3], "in each row")
    cos, sin = gathered(cos_cache, position_ids), gathered(sin_cache, position_ids)
    result = rotated(heads, cos, sin, interleaved)
    return result if x.ndim == 4 else joined(result)
