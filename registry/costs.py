"""What a call has to do, and what a kernel estimates that it takes, in microseconds.

The estimates only rank the kernels for a step of a graph. They follow from shapes alone, so the
choice never depends on timing or on what is cached. The figures are those of two AMD Zen 5 cores.
"""

from typing import NamedTuple

#: Of one pass over an element. Memory bounds it, so threads gain nothing over NumPy.
PER_ELEMENT = 2e-4
#: Of a float32 multiplication in a native layer, and of fetching a byte of its weights.
PER_PRODUCT, PER_WEIGHT_BYTE = 1e-5, 8e-5


class Work(NamedTuple):
    """elements: those of its largest array, or of a loop's shape.
    steps: the element-wise functions of each element.
    products: the multiplications of a layer or a matrix product.
    weights: the bytes of a layer's weights, if they are constants that a kernel can pack.
    is_cold: the graph has more weights than a cache holds.
    """

    elements: int
    steps: int = 1
    products: int = 0
    weights: int = 0
    is_cold: bool = False


class Cost(NamedTuple):
    """run: that of each call.
    per_shape: that of preparing it again for other lengths.
    compiling: that of generating its code, which serves all lengths and all equal calls.
    in_python: it cannot be bound, so it ends a run of native calls.
    """

    run: float
    per_shape: float = 0
    compiling: float = 0
    in_python: bool = False


def on_numpy(work: Work) -> Cost:
    """The estimate of an operator's body. BLAS packs the weights anew for each call."""
    if work.products:
        run = 1.4 * PER_PRODUCT * work.products + PER_WEIGHT_BYTE * work.weights
        return Cost(run, in_python=True)
    return Cost(PER_ELEMENT * work.elements * work.steps, in_python=True)
