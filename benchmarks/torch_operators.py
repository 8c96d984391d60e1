"""The formulas and the irregular operators, step for step in PyTorch's own functions."""

import torch

from benchmarks import formulas


def soft_threshold(x):
    return x.sign() * (x.abs() - 0.5).clamp(min=0)


def row_softmax(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


def logsumexp(x):
    top = x.amax(-1)
    return top + (x - top[:, None]).exp().sum(-1).log()


def row_layer_norm(x, gain, bias):
    centred = x - x.mean(-1, keepdim=True)
    return gain * centred / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt() + bias


def rotary_halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def rotary_pairs(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape)


def segment_sum(values, ids, *, count):
    return values.new_zeros(count, values.shape[1]).index_add(0, ids, values)


def segment_max(values, ids, *, count):
    lowest = values.new_full((count, values.shape[1]), -torch.inf)
    return lowest.scatter_reduce(0, ids[:, None].expand_as(values), values, "amax")


def edge_softmax(scores, targets, *, count):
    peak = scores.new_full((count,), -torch.inf).scatter_reduce(0, targets, scores, "amax")
    weights = (scores - peak[targets]).exp()
    return weights / scores.new_zeros(count).index_add(0, targets, weights)[targets]


def edge_scores(a, b, rows, columns):
    return (a.index_select(0, rows) * b.index_select(0, columns)).sum(1)


def graph_convolution(h, weights, sources, targets):
    messages = weights[:, None] * h.index_select(0, sources)
    return torch.zeros_like(h).index_add(0, targets, messages)


def weighted_counts(ids, weights, *, count):
    squares = (weights * weights).double()
    return squares.new_zeros(count).index_add(0, ids, squares)


def max_drawdown(returns):
    wealth = returns.cumsum(0)
    return (wealth.cummax(0).values - wealth).max()


IRREGULAR = {
    each.__name__: each
    for each in (
        *(segment_sum, segment_max, edge_softmax, edge_scores, graph_convolution),
        *(weighted_counts, max_drawdown, rotary_halves, rotary_pairs),
    )
}
_REWRITTEN = {x.__name__: x for x in (soft_threshold, row_softmax, logsumexp, row_layer_norm)}
_REWRITTEN["rotary_embedding"] = rotary_halves


def formula(name):
    return _REWRITTEN.get(name) or (lambda *tensors: formulas.FORMULAS[name](torch, *tensors))
