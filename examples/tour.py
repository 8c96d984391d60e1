"""A short tour that needs no network: a derived operator, each mode, and the one warning."""

import inspect
import logging
import statistics
import sys
import timeit
from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array, eye_array

import opswitch as osw
from opswitch import Tensor, ops


def soft_threshold(x: Tensor, *, level: float = 0.5) -> Tensor:
    return np.sign(x) * np.maximum(np.abs(x) - level, 0)


shrink = osw.operator(soft_threshold, derive=True)


@osw.operator(name="tour_shrink")
def underived(x: Tensor, *, level: float = 0.5) -> Tensor:
    return soft_threshold(x, level=level)


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def milliseconds(work: Callable[[], object]) -> float:
    return 1e3 * statistics.median(timeit.repeat(work, number=1, repeat=31))


def three_lines() -> None:
    heading("Three lines of NumPy")
    print(f"{inspect.getsource(soft_threshold)}shrink = osw.operator(soft_threshold, derive=True)")

    heading("They have a gradient")
    x = np.float32([-2, 0, 0.25, 3])
    _, gradient = osw.value_and_grad(lambda x: shrink(x).sum())(x)
    print(f"x = {x}\nshrink(x) = {shrink(x)}\ngradient = {gradient}")

    heading("They keep sparse input sparse")
    print(osw.resolve(shrink, identity := eye_array(1_000_000, format="csr")))
    print(f"{shrink(identity).nnz:,} stored values")

    heading("They get a generated kernel")
    x = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
    np.testing.assert_array_equal(shrink(x), soft_threshold(x))
    print(osw.resolve(shrink, x))
    theirs, ours = milliseconds(lambda: soft_threshold(x)), milliseconds(lambda: shrink(x))
    print(f"NumPy {theirs:.2f} ms, opswitch {ours:.2f} ms: {theirs / ours:.1f} times the speed")


def main() -> None:
    logging.basicConfig(stream=sys.stdout, format="%(levelname)s %(name)s: %(message)s")
    three_lines()
    dense = np.float32([[-2, 0, 0.25], [0, 3, 0]])
    sparse = csr_array(dense)

    heading("FCompute: the same operator without derive=True")
    print(underived(dense, level=1.0))
    print(osw.resolve(underived, dense, level=1.0))

    heading("FComputeEx: a convolution on oneDNN, and a square that stays sparse")
    images, filters = np.ones((1, 16, 8, 8), "float32"), np.ones((32, 16, 3, 3), "float32")
    with osw.record() as calls:
        ops.convolution(images, filters, pad=1)
        ops.square(sparse)
    print(*calls[:2], sep="\n")

    heading("Fallback: without derive=True there is no sparse kernel. Three calls, one warning")
    for _ in range(3):
        underived(sparse)
    print(osw.resolve(underived, sparse))


if __name__ == "__main__":
    main()
