"""A short tour that needs no network: an operator, a call in each mode, and the one warning."""

import logging
import sys

import numpy as np
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import Tensor, ops


@osw.operator(name="tour_shrink")
def shrink(x: Tensor, *, level: float = 0.5) -> Tensor:
    return np.sign(x) * np.maximum(np.abs(x) - level, 0)


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def main() -> None:
    logging.basicConfig(stream=sys.stdout, format="%(levelname)s %(name)s: %(message)s")
    dense = np.float32([[-2, 0, 0.25], [0, 3, 0]])
    sparse = csr_array(dense)

    heading("FCompute: an operator of three lines")
    print(shrink(dense, level=1.0))
    print(osw.resolve(shrink, dense, level=1.0))

    heading("FComputeEx: a convolution on oneDNN, and a square that stays sparse")
    images, filters = np.ones((1, 16, 8, 8), "float32"), np.ones((32, 16, 3, 3), "float32")
    with osw.record() as calls:
        ops.convolution(images, filters, pad=1)
        ops.square(sparse)
    print(*calls[:2], sep="\n")

    heading("Fallback: the new operator has no sparse kernel. Three calls, one warning")
    for _ in range(3):
        shrink(sparse)
    print(osw.resolve(shrink, sparse))


if __name__ == "__main__":
    main()
