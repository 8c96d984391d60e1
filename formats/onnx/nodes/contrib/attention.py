"""Attention and MultiHeadAttention."""

from typing import Any, Literal

import numpy as np

from opswitch.formats.onnx.nodes.contrib.heads import counting, in_heads, joined, scores_of
from opswitch.formats.onnx.nodes.table import contributed, standard
from opswitch.operators.define import checks
from opswitch.operators.nn.softmax import softmax
from opswitch.storage import Shape, Tensor

_FILTER = -10000.0


def _kept(mask: Tensor, shape: Shape) -> Tensor:
    """Which of the scores, of this shape, a mask in any of its forms keeps."""
    batch, _, count, total = shape
    if mask.ndim == 1:
        places, bounds = counting(total), mask[:, None, None, None]
        if mask.shape[0] == batch:
            return places < bounds
        if mask.shape[0] == 2 * batch:
            return (places < bounds[:batch]) & (places >= bounds[batch:])
        checks.shape("mask", mask, (3 * batch + 2,), "or one or two bounds for each sequence")
        return places < bounds[:batch]
    if mask.ndim == 4:
        return mask[:, :, total - count : total, :total] > 0
    if mask.ndim == 3:
        checks.shape("mask", mask, (batch, count, total), "for these queries and keys")
        return mask[:, None] > 0
    if mask.shape[1:] == (1,):
        # It says the same of every key, and ONNX Runtime takes that for no mask.
        return np.True_
    checks.shape("mask", mask, (batch, total), "for these keys")
    return mask[:, None, None] > 0


def _attended(
    queries: Tensor, keys: Tensor, values: Tensor, past: Any, mask: Tensor, bias: Tensor, *,
    scale: float, unidirectional: int, mask_filter_value: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The result, and the keys and values with those of `past` before them."""
    start = 0 if past is None else past[0].shape[2]
    if past is not None:
        keys, values = np.concatenate([past[0], keys], 2), np.concatenate([past[1], values], 2)
    scores = scores_of(queries, keys, scale)
    number, (count, total) = scores.dtype.type, scores.shape[2:]
    penalty = number(0)
    if mask is not None:
        penalty = np.where(_kept(mask, scores.shape), penalty, number(mask_filter_value))
    if unidirectional:
        # In ONNX Runtime the last query sees every key, even if there are more keys than queries.
        rows, places = counting(count)[:, None], counting(total)
        is_seen = (places - start <= rows) | (rows == rows[-1:])
        penalty = np.where(is_seen, penalty, np.finfo(number).min)
    scores = scores if bias is None else scores + bias
    scores = scores + penalty if unidirectional or mask is not None else scores
    return joined(softmax(scores) @ values), keys, values


def projected_attention(
    projected: Tensor, mask_index: Tensor = None, past: Tensor = None,
    attention_bias: Tensor = None, *, num_heads: int, qkv_hidden_sizes: Any = (),
    unidirectional: int = 0, scale: float = 0.0, mask_filter_value: float = _FILTER,
    outputs: int = 1,
) -> Any:  # fmt: skip
    """Attention's outputs, from the queries, keys and values side by side, with their bias."""
    width = projected.shape[-1]
    sizes = qkv_hidden_sizes or (width // 3,) * 3
    if len(sizes) != 3 or sizes[0] != sizes[1] or sum(sizes) != width:
        raise ValueError(f"{width} features are not queries, keys and values of the sizes {sizes}")
    cuts = slice(sizes[0]), slice(sizes[0], 2 * sizes[0]), slice(2 * sizes[0], None)
    queries, keys, values = (in_heads(projected[..., cut], num_heads) for cut in cuts)
    result, *present = _attended(
        queries, keys, values, past, mask_index, attention_bias, scale=scale,
        unidirectional=unidirectional, mask_filter_value=mask_filter_value,
    )  # fmt: skip
    return result if outputs == 1 else (result, np.stack(present))


@contributed("Attention")
def _attention(
    x: Tensor, weights: Tensor, bias: Tensor = None, mask_index: Tensor = None,
    past: Tensor = None, attention_bias: Tensor = None, past_sequence_length: None = None, *,
    num_heads: int, qkv_hidden_sizes: Any = (), unidirectional: int = 0, scale: float = 0.0,
    mask_filter_value: float = _FILTER, do_rotary: Literal[0] = 0,
    rotary_embedding_dim: Literal[0] = 0, past_present_share_buffer: Literal[0] = 0,
    outputs: int = 1,
) -> Any:  # fmt: skip
    return projected_attention(
        standard("Gemm")(x, weights, bias), mask_index, past, attention_bias, num_heads=num_heads,
        qkv_hidden_sizes=qkv_hidden_sizes, unidirectional=unidirectional, scale=scale,
        mask_filter_value=mask_filter_value, outputs=outputs,
    )  # fmt: skip


def _unpacked(packed: Tensor, count: int) -> list[Tensor]:
    if packed.ndim != 5 or packed.shape[3] != count:
        raise ValueError(f"it lacks keys or values, and the shape {packed.shape} is not packed")
    return [joined(packed[:, :, :, at].transpose(0, 2, 1, 3)) for at in range(count)]


@contributed("MultiHeadAttention")
def _multi_head_attention(
    query: Tensor, key: Tensor = None, value: Tensor = None, bias: Tensor = None,
    key_padding_mask: Tensor = None, attention_bias: Tensor = None, past_key: Tensor = None,
    past_value: Tensor = None, past_sequence_length: None = None, cache_indirection: None = None,
    *, num_heads: int, unidirectional: int = 0, scale: float = 0.0,
    mask_filter_value: float = _FILTER, outputs: Literal[1, 2, 3] = 1,
) -> tuple[Tensor, ...]:  # fmt: skip
    if (past_key is None) != (past_value is None):
        raise ValueError("it needs both of 'past_key' and 'past_value', or neither")
    if key is None:
        query, key, value = _unpacked(query, 3)
    elif value is None:
        key, value = _unpacked(key, 2)
    # Keys and values that come in heads are from an earlier call, and have their bias.
    is_cached, width = key.ndim == 4, query.shape[-1]
    if bias is not None:
        query = query + bias[:width]
        if not is_cached:
            key, value = key + bias[width : 2 * width], value + bias[2 * width :]
    if not is_cached:
        key, value = in_heads(key, num_heads), in_heads(value, num_heads)
    past = None if past_key is None else (past_key, past_value)
    return _attended(
        in_heads(query, num_heads), key, value, past, key_padding_mask, attention_bias,
        scale=scale, unidirectional=unidirectional, mask_filter_value=mask_filter_value,
    )  # fmt: skip
