"""The irregular operators, rewritten for JAX, Numba, PyTorch and SciPy.

Each peer is a function from the inputs to the work to time, which has them in its own arrays.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numba
import numpy as np
import torch
from scipy.sparse import csr_array

Peer = Callable[..., Callable[[], Any]]


def _jax(function: Callable[..., Any]) -> Peer:
    def peer(*inputs: Any, **attributes: Any) -> Callable[[], Any]:
        jitted, placed = jax.jit(partial(function, **attributes)), jax.device_put(inputs)
        return lambda: jax.block_until_ready(jitted(*placed))

    return peer


def _torch(function: Callable[..., Any]) -> Peer:
    return lambda *inputs, **given: partial(function, *map(torch.from_numpy, inputs), **given)


def _plain(function: Callable[..., Any]) -> Peer:
    return lambda *inputs, **attributes: partial(function, *inputs, **attributes)


def _numba(function: Callable[..., Any]) -> Peer:
    return _plain(numba.njit(function))


def _numba_on_values(function: Callable[..., Any]) -> Peer:
    """In parallel. The result has indices of its own, as ours has."""
    jitted = numba.njit(function, parallel=True, fastmath=True)

    def run(s: csr_array, *others: Any) -> csr_array:
        values = jitted(s.data, s.indices, s.indptr, *others)
        return csr_array((values, s.indices.copy(), s.indptr.copy()), s.shape)

    return _plain(run)


def _numba_sum(values: Any, ids: Any, count: int) -> Any:
    out = np.zeros((count, values.shape[1]), values.dtype)
    for row in range(len(ids)):
        for column in range(values.shape[1]):
            out[ids[row], column] += values[row, column]
    return out


def _numba_max(values: Any, ids: Any, count: int) -> Any:
    out = np.full((count, values.shape[1]), -np.inf, values.dtype)
    for row in range(len(ids)):
        for column in range(values.shape[1]):
            out[ids[row], column] = max(out[ids[row], column], values[row, column])
    return out


def _jax_softmax(scores: Any, targets: Any, count: int) -> Any:
    weights = jnp.exp(scores - jax.ops.segment_max(scores, targets, count)[targets])
    return weights / jax.ops.segment_sum(weights, targets, count)[targets]


def _jax_gradient(a: Any, b: Any, rows: Any, columns: Any, dy: Any) -> Any:
    y, pullback = jax.vjp(lambda a, b: (a[rows] * b[columns]).sum(1), a, b)
    return y, *pullback(dy)


def _torch_gradient(a: Any, b: Any, rows: Any, columns: Any, dy: Any) -> Any:
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    y = (a.index_select(0, rows) * b.index_select(0, columns)).sum(1)
    return y.detach(), *torch.autograd.grad(y, (a, b), dy)


def _numba_bm25(data: Any, indices: Any, indptr: Any, idf: Any, lengths: Any) -> Any:
    out, mean = np.empty_like(data), lengths.mean()
    for row in numba.prange(len(indptr) - 1):
        norm = np.float32(1.5 * (0.25 + 0.75 * lengths[row, 0] / mean))
        for at in range(indptr[row], indptr[row + 1]):
            out[at] = idf[0, indices[at]] * data[at] * np.float32(2.5) / (data[at] + norm)
    return out


def _numba_sampled(data: Any, indices: Any, indptr: Any, a: Any, b: Any) -> Any:
    out = np.empty_like(data)
    for row in numba.prange(len(indptr) - 1):
        for at in range(indptr[row], indptr[row + 1]):
            total = np.float32(0)
            for k in range(a.shape[1]):
                total += a[row, k] * b[indices[at], k]
            out[at] = data[at] * total
    return out


def _numba_unit(data: Any, indices: Any, indptr: Any) -> Any:
    out = np.empty_like(data)
    for row in numba.prange(len(indptr) - 1):
        total = np.float32(0)
        for at in range(indptr[row], indptr[row + 1]):
            total += data[at] * data[at]
        for at in range(indptr[row], indptr[row + 1]):
            out[at] = data[at] / max(np.sqrt(total), np.float32(1e-12))
    return out


def _numba_histogram(x: Any) -> Any:
    counts = np.zeros(256, np.int64)
    for value in x:
        if -4 <= value <= 4:
            counts[min(int((value + 4) * 32), 255)] += 1
    return counts


def _numba_counts(ids: Any, weights: Any, count: int) -> Any:
    out = np.zeros(count)
    for at in range(len(ids)):
        out[ids[at]] += weights[at] * weights[at]
    return out


def _numba_ragged(values: Any, starts: Any) -> Any:
    out = np.zeros((len(starts), values.shape[1]), values.dtype)
    for at in range(len(starts)):
        stop = starts[at + 1] if at + 1 < len(starts) else len(values)
        for row in range(starts[at], max(stop, starts[at] + 1)):
            for column in range(values.shape[1]):
                out[at, column] += values[row, column]
    return out


def _numba_drawdown(returns: Any) -> Any:
    wealth, peak, worst = 0.0, -np.inf, 0.0
    for each in returns:
        wealth += each
        peak = max(peak, wealth)
        worst = max(worst, peak - wealth)
    return worst


def _jax_halves(x: Any, cos: Any, sin: Any) -> Any:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _jax_pairs(x: Any, cos: Any, sin: Any) -> Any:
    even, odd = x[..., 0::2], x[..., 1::2]
    return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], axis=-1).reshape(x.shape)


@numba.njit(parallel=True, fastmath=True)
def _numba_nearest(points: Any, centres: Any) -> Any:
    out = np.empty(len(points), np.int64)
    for point in numba.prange(len(points)):
        least = np.float32(1e30)
        for centre in range(len(centres)):
            distance = np.float32(0)
            for k in range(points.shape[1]):
                distance += (points[point, k] - centres[centre, k]) ** 2
            if distance < least:
                least, out[point] = distance, centre
    return out


def _jax_scan(decay: Any, drive: Any, readout: Any) -> Any:
    def step(state: Any, given: Any) -> Any:
        state = given[0] * state + given[1]
        return state, (state * given[2]).sum(-1)

    return jax.lax.scan(step, jnp.zeros_like(drive[0]), (decay, drive, readout))[1]


def _torch_sum(values: Any, ids: Any, count: int) -> Any:
    return values.new_zeros(count, values.shape[1]).index_add_(0, ids, values).numpy()


def _scipy_convolution(h: Any, weights: Any, sources: Any, targets: Any) -> Any:
    return csr_array((weights, (targets, sources)), (len(h), len(h))) @ h


PEERS: dict[str, dict[str, Peer]] = {
    "segment_sum": {
        "JAX": _jax(lambda values, ids, count: jax.ops.segment_sum(values, ids, count)),
        "Numba": _numba(_numba_sum),
        "PyTorch": _torch(_torch_sum),
    },
    "segment_max": {
        "JAX": _jax(lambda values, ids, count: jax.ops.segment_max(values, ids, count)),
        "Numba": _numba(_numba_max),
    },
    "edge_softmax": {"JAX": _jax(_jax_softmax)},
    "edge_scores": {"JAX": _jax(_jax_gradient), "PyTorch": _torch(_torch_gradient)},
    "graph_convolution": {
        "JAX": _jax(lambda h, w, s, t: jax.ops.segment_sum(w[:, None] * h[s], t, len(h))),
        "SciPy": _plain(_scipy_convolution),
    },
    "weighted_counts": {"Numba": _numba(_numba_counts)},
    "ragged_sums": {"Numba": _numba(_numba_ragged)},
    "bm25": {"Numba": _numba_on_values(_numba_bm25)},
    "sampled_product": {"Numba": _numba_on_values(_numba_sampled)},
    "unit_rows": {"Numba": _numba_on_values(_numba_unit)},
    "histogram": {"Numba": _numba(_numba_histogram)},
    "max_drawdown": {"Numba": _numba(_numba_drawdown)},
    "rotary_halves": {"JAX": _jax(_jax_halves)},
    "rotary_pairs": {"JAX": _jax(_jax_pairs)},
    "nearest_centre": {"Numba": _plain(_numba_nearest)},
    "selective_scan": {"JAX": _jax(_jax_scan)},
}
