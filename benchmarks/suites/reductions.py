"""Reductions of dense arrays against NumPy, and of sparse ones against SciPy."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from benchmarks.timing import Result, race
from opswitch import ops

BRIEF = {"rounds": 7, "burst": 0.004}


def _numpy_norm(x: np.ndarray, axis: tuple[int, ...] | int) -> np.ndarray:
    return np.linalg.vector_norm(x, axis=axis)


PEERS = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min, "prod": np.prod}
PEERS["norm"] = _numpy_norm


def _dense() -> Iterator[Result]:
    # Values near 1 keep the products within range.
    x = np.random.default_rng(0).normal(1, 0.01, (64, 256, 256)).astype(np.float32)

    def against_numpy(name: str, axis: tuple[int, ...] | int) -> Result:
        ours, theirs = partial(getattr(ops, name), x, axis=axis), partial(PEERS[name], x, axis=axis)
        work = f"`{name}` of (64, 256, 256) float32 over axis {axis}"
        return race(work, ours, {"NumPy": theirs}, **BRIEF)

    for name in PEERS:
        yield against_numpy(name, -1)
    yield against_numpy("sum", 0)
    for name in PEERS:
        axes = [axis for axis in (0, 1, (0, 1), (0, 2)) if (name, axis) != ("sum", 0)]
        others = (against_numpy(name, axis) for axis in axes)
        yield max(others, key=lambda result: result.ratio)


def _sparse(stored: int) -> Iterator[Result]:
    rng = np.random.default_rng(0)
    positions = rng.integers(20_000, size=(2, stored), dtype=np.int32)
    matrix = scipy.sparse.csr_array((rng.random(stored, np.float32), positions), (20_000, 20_000))
    peers = {"sum": matrix.sum, "mean": matrix.mean}
    peers["norm"] = partial(scipy.sparse.linalg.norm, matrix)
    for name, peer in peers.items():
        for axis in (None, 0, 1):
            yield race(
                f"`{name}` of CSR with {stored:,} values over axis {axis}",
                partial(getattr(ops, name), matrix, axis=axis),
                {"SciPy": partial(peer, axis=axis)},
                **BRIEF,
            )


def _layer_norm() -> Result:
    x = np.random.default_rng(0).standard_normal((512, 768), np.float32)
    gamma, beta = x[0], x[1]

    def plain() -> np.ndarray:
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + 1e-5) * gamma + beta

    ours = partial(ops.layer_norm, x, gamma, beta)
    return race("LayerNorm of (512, 768) float32", ours, {"NumPy": plain}, **BRIEF)


def run() -> Iterator[Result]:
    yield from _dense()
    yield _layer_norm()
    yield from _sparse(400_000)
    yield from _sparse(4_000_000)
