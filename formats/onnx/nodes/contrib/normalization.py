"""Layer normalisation with the sums before it, and its form without the mean."""

from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opswitch.formats.onnx.nodes.contrib.heads import counting
from opswitch.formats.onnx.nodes.table import (
    contributed,
    dtype_of,
    gathered,
    in_dtype,
    replaces,
    standard,
)
from opswitch.operators.define import checks
from opswitch.storage import Tensor

_EPSILON = 1e-12


# ONNX Runtime keeps this one in the standard's domain.
@replaces("SimplifiedLayerNormalization")
def _simplified(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    axes = tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))
    factor = 1 / np.sqrt(np.square(x).mean(axes, keepdims=True) + epsilon)
    return in_dtype(x * factor * scale, scale.dtype), in_dtype(factor, dtype_of(stash_type))


def _with_skip(x: Tensor, skip: Tensor, bias: Tensor) -> Tensor:
    """The bias comes first, so that it joins the product that made `x`."""
    return (x if bias is None else x + bias) + skip


@contributed("SkipLayerNormalization")
def _skip_layer_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, beta: Tensor = None, bias: Tensor = None, *,
    epsilon: float = _EPSILON, outputs: int = 1,
) -> Any:  # fmt: skip
    total = _with_skip(x, skip, bias)
    results = standard("LayerNormalization")(total, gamma, beta, epsilon=epsilon, outputs=outputs)
    return results if outputs == 1 else (*results, total)


@contributed("SkipSimplifiedLayerNormalization")
def _skip_simplified(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor = None, *, epsilon: float = _EPSILON
) -> tuple[Tensor, ...]:
    total = _with_skip(x, skip, bias)
    result, factor = _simplified(total, gamma, epsilon=epsilon)
    return result, np.zeros_like(factor), factor, total


def normalized_embeddings(
    words: Tensor, positions: Tensor, segments: Tensor, gamma: Tensor, beta: Tensor,
    mask: Tensor = None, *, epsilon: float = _EPSILON,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """EmbedLayerNormalization's outputs, from the rows of its tables. `segments` may be None."""
    checks.rank("the words' embeddings", words, 3, 3, "batch, tokens, features")
    total = words + positions if segments is None else words + positions + segments
    checks.shape("mask", mask, words.shape[:2], "like the tokens")
    counts = np.zeros_like(words[:, 0, 0], np.int32) if mask is None else (mask == 1).sum(1)
    result = standard("LayerNormalization")(total, gamma, beta, epsilon=epsilon)
    return result, in_dtype(counts, np.int32), total


@contributed("EmbedLayerNormalization")
def _embed_layer_norm(
    input_ids: Tensor, segment_ids: Tensor, word_embedding: Tensor,
    position_embedding: Tensor, segment_embedding: Tensor, gamma: Tensor, beta: Tensor,
    mask: Tensor = None, position_ids: Tensor = None, *, epsilon: float = _EPSILON,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Tensor, ...]:  # fmt: skip
    if (segment_ids is None) != (segment_embedding is None):
        raise ValueError("it needs both of 'segment_ids' and 'segment_embedding', or neither")
    words = gathered(word_embedding, input_ids)
    if position_ids is None:
        position_ids = counting(input_ids.shape[-1])[None]
    positions = gathered(position_embedding, position_ids)
    segments = None if segment_ids is None else gathered(segment_embedding, segment_ids)
    return normalized_embeddings(words, positions, segments, gamma, beta, mask, epsilon=epsilon)
