"""Layers on arrays full of special values, against the NumPy body on the same arrays."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import opswitch as osw
from benchmarks.timing import Result, race
from opswitch import ops

# After a product, the threads of NumPy's BLAS spin for about this long and hold up oneDNN's.
_BLAS_SPIN = 0.15
_race = partial(race, tolerance=None, rounds=3, burst=0.004)


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _with_numpy(work: Callable[..., object], *arrays: np.ndarray) -> object:
    with osw.config(prefer="numpy"):
        return work(*arrays)


def _block(weight: np.ndarray) -> Callable[..., object]:
    weight = osw.constant(weight)
    statistics = [osw.constant(np.ones(len(weight), np.float32))] * 4

    def block(x: osw.Tensor) -> osw.Tensor:
        y = ops.batch_norm(ops.convolution(x, weight, pad=1), *statistics)
        return ops.activation(y + x, act_type="relu")

    return osw.compile(block, fullgraph=True)


def run() -> Iterator[Result]:
    shape, channel = (2, 64, 56, 56), np.ones(64, np.float32)
    filters, units = _normal(64, 64, 3, 3) / 24, _normal(64, 56) / 8
    products = {
        "Convolution": lambda x: ops.convolution(x, filters, pad=1),
        "Compiled convolution, BatchNorm, sum and relu": _block(filters),
        "FullyConnected": lambda x: ops.fully_connected(x, units, flatten=False),
    }
    layers = {
        "Max pooling": partial(ops.pooling, kernel=3, stride=2),
        "Average pooling": partial(ops.pooling, kernel=3, stride=2, pool_type="avg"),
        "BatchNorm": lambda x: ops.batch_norm(x, channel, channel, channel, channel),
        "LRN": partial(ops.lrn, nsize=5),
        "softmax": ops.softmax,
        "sum": partial(ops.sum, axis=-1),
        "max": partial(ops.max, axis=-1),
        "elemwise_add": lambda x: ops.elemwise_add(x, x),
    }
    fills = {"NaN and infinities": [np.nan, np.inf, -np.inf], "subnormals": [1e-40, -1e-42]}
    with np.errstate(all="ignore"):
        for what, values in fills.items():
            x = np.random.default_rng(0).choice(np.array(values, np.float32), shape)
            for name, work in (layers | products).items():
                peers = {"NumPy": partial(_with_numpy, work, x)}
                rest = _BLAS_SPIN if name in products else 0
                yield _race(f"{name} of {what}", partial(work, x), peers, rest=rest)
            time.sleep(_BLAS_SPIN)

    x, rows, matrix = _normal(*shape), _normal(64, 1024), _normal(1024, 1024)
    with_weights: dict[str, tuple[Callable[[np.ndarray], Callable[[], object]], np.ndarray]] = {
        "Convolution": (lambda w: partial(ops.convolution, x, w, pad=1), filters),
        "The compiled block": (lambda w: partial(_block(w), x), filters),
        "FullyConnected": (lambda w: partial(ops.fully_connected, rows, w), matrix),
    }
    for name, (work_with, weight) in with_weights.items():
        usual = {"ordinary weights": work_with(weight)}
        yield _race(f"{name} with subnormal weights", work_with(weight * 1e-39), usual)
