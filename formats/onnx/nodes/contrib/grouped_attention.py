"""GroupQueryAttention, in which several heads of queries share one of keys and values."""

from typing import Any, Literal

import numpy as np

from opswitch.formats.onnx.nodes.contrib.heads import counting, in_heads, joined, scores_of
from opswitch.formats.onnx.nodes.contrib.rotary import rotated
from opswitch.formats.onnx.nodes.shapes import padded
from opswitch.formats.onnx.nodes.table import Int, broadcast, contributed, gathered, in_dtype
from opswitch.operators.nn.softmax import softmax
from opswitch.storage import Tensor
from opswitch.storage.lengths import larger


def _cached(pasts: Any, news: Any, places: Tensor, total: int) -> Any:
    """The keys and the values. Each sequence has its past, the new ones at `places`, and zeros.

    The cache grows to `total` tokens, unless it has room for them.
    """
    batch, heads, room, _ = pasts[0].shape
    slots, margin = counting(larger(room, total)), (0, larger(room, total) - room)
    first, last = places[:, None, :1], places[:, None, -1:]
    is_old, is_used = (slots < first)[..., None], (slots <= last)[..., None]
    rows = counting(batch)[:, None, None], counting(heads)[:, None]
    offsets = np.clip(slots, first, last) - first
    return [
        np.where(
            is_old,
            padded(past, [(0, 0), (0, 0), margin, (0, 0)]),
            np.where(is_used, gathered(new, *rows, offsets), 0),
        )
        for past, new in zip(pasts, news, strict=True)
    ]


def _in_groups(x: Tensor, queries: Tensor, groups: int) -> Tensor:
    """With the heads of each group end to end, as if they were the tokens of one head."""
    _, heads, count, _ = queries.shape
    whole = broadcast(x, (x.shape[0], heads, count, x.shape[3]))
    return whole.reshape(x.shape[0], groups, heads // groups * count, x.shape[3])


def _softmax_with_sink(scores: Tensor, sink: Tensor) -> Tensor:
    """As if each row had one more score, whose weight is dropped."""
    peak = np.maximum(scores.max(-1, keepdims=True), sink)
    powers = np.exp(scores - peak)
    return powers / (powers.sum(-1, keepdims=True) + np.exp(sink - peak))


@contributed("GroupQueryAttention")
def _group_query_attention(
    query: Tensor, key: Tensor, value: Tensor, past_key: Tensor,
    past_value: Tensor, seqlens_k: Tensor, total: Int, cos_cache: Tensor = None,
    sin_cache: Tensor = None, position_ids: Tensor = None, attention_bias: Tensor = None,
    head_sink: Tensor = None, k_scale: None = None, v_scale: None = None,
    q_norm_weight: None = None, k_norm_weight: None = None, query_seqlens: None = None, *,
    num_heads: int, kv_num_heads: int, scale: float = 0.0, softcap: float = 0.0,
    local_window_size: int = -1, do_rotary: int = 0, rotary_interleaved: int = 0,
    smooth_softmax: int = 0, causal: Literal[1] = 1, qk_output: Literal[0] = 0,
    sliding_window_cache: Literal[0] = 0, k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE", kv_cache_bit_width: Literal[0] = 0,
    outputs: Literal[1, 2, 3] = 1,
) -> tuple[Tensor, ...]:  # fmt: skip
    if (key is None, past_key is None) != (value is None, past_value is None):
        raise ValueError("its keys and values must come in pairs")
    if kv_num_heads < 1 or num_heads % kv_num_heads:
        raise ValueError(f"{num_heads} heads cannot be cut into {kv_num_heads} groups")
    if key is None:
        heads = in_heads(query, num_heads + 2 * kv_num_heads)
        queries, keys, values = np.split(heads, [num_heads, num_heads + kv_num_heads], 1)
    else:
        queries = in_heads(query, num_heads)
        keys, values = in_heads(key, kv_num_heads), in_heads(value, kv_num_heads)
    offsets, slots = counting(queries.shape[2]), counting(total)
    # A prompt that is shorter than its batch has padding at its end, and starts at 0 all the same.
    last = in_dtype(seqlens_k, np.int64).reshape(queries.shape[0], 1)
    # Looking the places up refuses those that lie past the total length.
    places = gathered(slots, np.maximum(last - offsets[-1:], 0) + offsets)
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ValueError("with do_rotary it needs 'cos_cache' and 'sin_cache'")
        positions = places
        if position_ids is not None:
            # Of a first prompt, only the first position counts.
            is_first = offsets[-1:] == slots[-1:]
            positions = np.where(is_first, position_ids[:1, :1] + offsets, position_ids)
        cos, sin = gathered(cos_cache, positions), gathered(sin_cache, positions)
        queries, keys = (rotated(x, cos, sin, rotary_interleaved) for x in (queries, keys))
    if past_key is not None:
        keys, values = _cached((past_key, past_value), (keys, values), places, total)

    def grouped(x: Tensor) -> Tensor:
        return _in_groups(x, queries, kv_num_heads)

    scores = scores_of(grouped(queries), keys[:, :, :total], scale)
    if softcap > 0:
        scores = softcap * np.tanh(scores / softcap)
    if attention_bias is not None:
        scores = scores + grouped(attention_bias[..., :total])
    ages = grouped(places[:, None, :, None]) - slots
    is_seen = ages >= 0
    if local_window_size >= 0:
        is_seen = is_seen & (ages < local_window_size)
    scores = np.where(is_seen, scores, -np.inf)
    if head_sink is not None:
        weights = _softmax_with_sink(scores, grouped(head_sink.reshape(1, num_heads, 1, 1)))
    else:
        weights = _softmax_with_sink(scores, 0) if smooth_softmax == 1 else softmax(scores)
    return joined((weights @ values[:, :, :total]).reshape(queries.shape)), keys, values
