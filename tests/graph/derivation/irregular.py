"""Irregular operators as their authors write them, in plain NumPy, with inputs of any size."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

import opswitch as osw


def segment_sum(values, ids, *, count):
    out = np.zeros((count, values.shape[1]), values.dtype)
    np.add.at(out, ids, values)
    return out


def segment_max(values, ids, *, count):
    out = np.full((count, values.shape[1]), -np.inf, values.dtype)
    np.maximum.at(out, ids, values)
    return out


def edge_softmax(scores, targets, *, count):
    peak = np.full(count, -np.inf, scores.dtype)
    np.maximum.at(peak, targets, scores)
    weights = np.exp(scores - peak[targets])
    total = np.zeros(count, scores.dtype)
    np.add.at(total, targets, weights)
    return weights / total[targets]


def edge_scores(a, b, rows, columns):
    return (a[rows] * b[columns]).sum(1)


def graph_convolution(h, weights, sources, targets):
    out = np.zeros_like(h)
    np.add.at(out, targets, weights[:, None] * h[sources])
    return out


def bm25(counts, idf, lengths, *, k=1.5, b=0.75):
    return idf * counts * (k + 1) / (counts + k * (1 - b + b * lengths / lengths.mean()))


def sampled_product(s, a, b):
    return s * (a @ b.T)


def unit_rows(s):
    return s / np.maximum(np.sqrt((s * s).sum(1, keepdims=True)), 1e-12)


def histogram(x, *, bins=256):
    return np.histogram(x, bins, (-4.0, 4.0))[0]


def weighted_counts(ids, weights, *, count):
    return np.bincount(ids, weights * weights, minlength=count)


def ragged_sums(values, starts):
    return np.add.reduceat(values, starts, axis=0)


def max_drawdown(returns):
    wealth = np.cumsum(returns)
    return (np.maximum.accumulate(wealth) - wealth).max()


def rotary_halves(x, cos, sin):
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def rotary_pairs(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return np.stack([even * cos - odd * sin, odd * cos + even * sin], axis=-1).reshape(x.shape)


def nearest_centre(points, centres):
    return ((points[:, None, :] - centres[None, :, :]) ** 2).sum(-1).argmin(1)


def selective_scan(decay, drive, readout):
    state, out = np.zeros_like(drive[0]), np.empty(drive.shape[:2], drive.dtype)
    for t in range(len(drive)):
        state = decay[t] * state + drive[t]
        out[t] = (state * readout[t]).sum(-1)
    return out


class Call(NamedTuple):
    body: object
    inputs: tuple
    attributes: dict = {}  # noqa: RUF012

    def operator(self):
        return osw.operator(derive=True, name=f"test_{self.body.__name__}", replace=True)(self.body)


ORDERS = ("shuffled", "sorted", "hubs")


def node_numbers(rng, edges, nodes, order):
    """With hubs, ten nodes have four fifths of the edges."""
    ids = rng.integers(0, nodes, edges)
    if order == "hubs":
        ids = np.where(rng.random(edges) < 0.8, rng.choice(nodes, 10)[ids % 10], ids)
    return np.sort(ids) if order == "sorted" else ids


def counts_matrix(rng, side, stored):
    places = rng.integers(0, side, (2, stored)).astype(np.int32)
    return csr_array((rng.integers(1, 5, stored).astype("f4"), tuple(places)), (side, side))


def calls(scale=1.0, order="shuffled"):
    """By name. At a scale of 1 a graph has 20,000 nodes and 200,000 edges."""
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    nodes, edges, side, long = (int(n * scale) for n in (20_000, 200_000, 10_000, 1_000_000))
    targets, sources = node_numbers(rng, edges, nodes, order), rng.integers(0, nodes, edges)
    s, count, tokens = counts_matrix(rng, side, long), {"count": nodes}, int(512 * scale)
    angles, h, rows = normal(tokens, 32), normal(nodes, 32), normal(edges, 32)
    turned = normal(4, 8, tokens, 64), np.cos(angles), np.sin(angles)
    steps = normal(tokens, 64, 16)
    made = [
        Call(segment_sum, (rows, targets), count),
        Call(segment_max, (rows, targets), count),
        Call(edge_softmax, (normal(edges), targets), count),
        Call(edge_scores, (h, normal(nodes, 32), targets, sources)),
        Call(graph_convolution, (h, normal(edges), sources, targets)),
        Call(weighted_counts, (targets, normal(edges)), count),
        Call(
            ragged_sums, (rows, np.searchsorted(np.sort(targets), np.arange(0, targets.max(), 2)))
        ),
        Call(bm25, (s, np.abs(normal(1, side)), 1 + np.abs(normal(side, 1)))),
        Call(sampled_product, (s, normal(side, 32), normal(side, 32))),
        Call(unit_rows, (s,)),
        Call(histogram, (normal(long),)),
        Call(max_drawdown, (normal(long).astype(float),)),
        Call(rotary_halves, turned),
        Call(rotary_pairs, turned),
        Call(nearest_centre, (normal(nodes, 16), normal(64, 16))),
        Call(selective_scan, (np.exp(-np.abs(steps)), normal(*steps.shape), normal(tokens, 16))),
    ]
    return {each.body.__name__: each for each in made}
