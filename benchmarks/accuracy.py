"""The error of each native kernel against float64: `python -m benchmarks.accuracy`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import opswitch as osw
from opswitch import ops
from opswitch.operators.arrays import unary
from opswitch.runtime.cpu import cpu_name

_rng = np.random.default_rng(0)
_COUNT = 1 << 18


def _normal(*shape: int) -> np.ndarray:
    return _rng.standard_normal(shape, np.float32)


def _results(backend: str, work: Callable[..., Any], *arrays: Any) -> tuple[Any, Any] | None:
    """What `backend` gives and what NumPy gives in float64, or None if another backend ran."""
    with osw.config(prefer=backend), osw.record() as calls:
        found = work(*(each.copy() for each in arrays))
    if calls[-1].backend != backend:
        return None
    with osw.config(prefer="numpy"):
        return found, work(*(each.astype(np.float64) for each in arrays))


def _ulps(backend: str, work: Callable[..., Any], x: np.ndarray) -> float | None:
    if (results := _results(backend, work, x)) is None:
        return None
    found, exact = results
    return float((np.abs(found - exact) / np.spacing(np.abs(exact).astype(np.float32))).max())


def _of_largest(backend: str, work: Callable[..., Any], *arrays: Any) -> str:
    if (results := _results(backend, work, *arrays)) is None:
        return "-"
    pairs = zip(*results, strict=True) if isinstance(results[0], tuple) else [results]
    return f"{max(np.abs(found - exact).max() / np.abs(exact).max() for found, exact in pairs):.0e}"


def _element_wise() -> Iterator[str]:
    for name, row in unary.TABLE.items():
        low, high = max(row.domain[0], -10), min(row.domain[1], 10)
        x = _rng.uniform(low + 1e-3, high - 1e-3, _COUNT).astype(np.float32)
        errors = [_ulps(backend, row.op, x) for backend in ("mkl", "onednn", "llvm", "numpy")]
        yield " | ".join([name, *("-" if each is None else f"{each:.1f}" for each in errors)])


def _layers() -> dict[str, tuple[Any, ...]]:
    x, rows, channel = _normal(2, 64, 28, 28), _normal(256, 1024), _normal(64)
    filters, statistics = _normal(64, 64, 3, 3), (channel, channel, channel, np.abs(channel) + 1)
    return {
        "Convolution": (partial(ops.convolution, pad=1), x, filters),
        "Deconvolution": (partial(ops.deconvolution, stride=2), x, filters),
        "FullyConnected": (ops.fully_connected, rows, _normal(128, 1024)),
        "dot": (ops.dot, rows, _normal(1024, 128)),
        "batch_dot": (ops.batch_dot, _normal(4, 64, 256), _normal(4, 256, 64)),
        "Pooling, max": (partial(ops.pooling, kernel=3), x),
        "Pooling, avg": (partial(ops.pooling, kernel=3, pool_type="avg"), x),
        "BatchNorm": (ops.batch_norm, x, *statistics),
        "BatchNorm, training": (partial(ops.batch_norm, training=True), x, *statistics),
        "LayerNorm": (ops.layer_norm, rows, _normal(1024), _normal(1024)),
        "LRN": (partial(ops.lrn, nsize=5), x),
        **{name: (getattr(ops, name), rows) for name in ("softmax", "log_softmax")},
        **{name: (partial(getattr(ops, name), axis=1), rows) for name in ("sum", "mean", "max")},
        "prod": (partial(ops.prod, axis=1), 1 + rows / 100),
        **{
            kind: (partial(ops.activation, act_type=kind), 3 * x)
            for kind in ("relu", "sigmoid", "tanh", "softrelu")
        },
        **{
            kind: (partial(ops.leaky_relu, act_type=kind), 3 * x)
            for kind in ("leaky", "elu", "selu", "gelu")
        },
    }


def _pullback(work: Callable[..., Any], *arrays: Any) -> Any:
    y, pullback = osw.vjp(work, *arrays)
    dy = np.cos(np.arange(y.size)).astype(np.float32).reshape(y.shape)
    return tuple(each for each in pullback(dy.astype(y.dtype)) if each is not None and each.any())


def main() -> None:
    print(f"{cpu_name()}\n\nLargest error in ulp | MKL | oneDNN | LLVM | NumPy")
    print(*_element_wise(), sep="\n")
    print("\nLargest error over largest result | oneDNN | NumPy | oneDNN's gradients")
    for name, (work, *arrays) in _layers().items():
        errors = [_of_largest(backend, work, *arrays) for backend in ("onednn", "numpy")]
        print(name, *errors, _of_largest("onednn", partial(_pullback, work), *arrays), sep=" | ")
    matrix = ops.cast_storage(_normal(256, 1024) * (_rng.random((256, 1024)) < 0.1), stype="csr")
    print("\nCSR times dense on MKL |", _of_largest("mkl", ops.dot, matrix, _normal(1024, 64)))


if __name__ == "__main__":
    with osw.config(fallback="ignore", disk_cache=False):
        main()
