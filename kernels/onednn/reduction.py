"""sum, mean, max, min and prod over the axes that are trailing in memory."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.kernel import onednn_kernel, smaller_than
from opswitch.kernels.onednn.library import onednn
from opswitch.kernels.onednn.memory import strided
from opswitch.kernels.onednn.primitive import Descriptor, Primitive
from opswitch.operators.arrays import reductions
from opswitch.operators.define.axes import reduced_axes, reduced_count
from opswitch.registry.records import Prepared
from opswitch.runtime.cpu import cpu_name
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Array, Spec

# Each of at least 8 vector lanes adds up its share of a row in float32. Longer rows would drift
# past 1e-5, so they go in blocks, which float64 adds up.
_LONGEST_BLOCK = 2048
_SHORTEST_BLOCK = 100
# A length that no block divides costs one execution per row, which only long rows repay.
_ROW_BY_ROW_FROM = 1 << 18
# The maximum and minimum take a second pass, to find NaN. On long rows NumPy's one pass is as fast.
_TWO_PASSES_UP_TO = 512
_SHORTEST_PRODUCT = 128
_SLOW_ROWS = "on this CPU, oneDNN's cost for each row makes NumPy faster"


class _Rows(NamedTuple):
    """`compute(matrix, results)` reduces each row of a C-contiguous matrix."""

    compute: Callable[[Array, Array], None]
    implementation: str
    slower: str | None = None
    needs_moderate: tuple[int, ...] = ()


def _primitive(algorithm: C, rows: int, length: int) -> _Rows:
    source, target = strided((rows, length)), strided((rows, 1))
    descriptor = Descriptor("reduction", algorithm, source, target, 0.0, 0.0)
    name = descriptor.implementation
    if "ref" in name:
        raise Unsupported(f"oneDNN has only its slow {name} implementation")
    return _Rows(Primitive(descriptor, {Arg.SRC: source, Arg.DST: target}), name)


def _is_slow_per_row() -> bool:
    """On AMD, the AVX2 code of oneDNN's reduction takes 75 ns to finish each row."""
    return onednn().code_path.startswith("AVX2") and "AMD" in cpu_name()


def _short_sums(averages: bool, rows: int, length: int) -> _Rows:
    """Where the reduction is slow, a product with ones is up to thirty times as fast."""
    if not _is_slow_per_row():
        return _primitive(C.reduction_mean if averages else C.reduction_sum, rows, length)
    layouts = strided((1, length)), strided((length, rows), (1, 0)), None, strided((1, rows))
    descriptor = Descriptor("matmul", *layouts)
    # The other implementations add up a row in one lane, which drifts.
    while not descriptor.implementation.startswith("gemm"):
        if not descriptor.advance():
            raise Unsupported("oneDNN has no gemm for these shapes")
    product = Primitive(descriptor, dict.fromkeys((Arg.SRC, Arg.WEIGHTS, Arg.DST)))
    ones = np.ones(length, np.float32)

    def compute(matrix: Array, results: Array) -> None:
        product(ones, matrix, results)
        if averages:
            with np.errstate(under="ignore"):
                results /= length

    return _Rows(compute, descriptor.implementation)


def _sums(averages: bool, rows: int, length: int) -> _Rows:
    if length <= _LONGEST_BLOCK:
        return _short_sums(averages, rows, length)
    dividing = (size for size in range(_LONGEST_BLOCK, _SHORTEST_BLOCK, -1) if length % size == 0)
    block = next(dividing, _LONGEST_BLOCK)
    count, spare = divmod(length, block)
    blocks = _short_sums(False, count if spare else rows * count, block)

    def compute(matrix: Array, results: Array) -> None:
        sums = np.empty((rows, count + bool(spare)), np.float32)
        if spare:
            for row, row_sums in zip(matrix, sums, strict=True):
                blocks.compute(row, row_sums)
            sums[:, -1] = np.add.reduce(matrix[:, -spare:], 1)
        else:
            blocks.compute(matrix, sums)
        results[:] = np.add.reduce(sums, 1, np.float64)
        if averages:
            results /= length

    slow = spare and length < _ROW_BY_ROW_FROM
    reason = f"NumPy is faster on rows of {length}, which do not split into equal blocks"
    return _Rows(compute, blocks.implementation, reason if slow else None)


def _extremes(algorithm: C, rows: int, length: int) -> _Rows:
    sums, extremes = (_primitive(each, rows, length) for each in (C.reduction_sum, algorithm))

    def compute(matrix: Array, results: Array) -> None:
        # oneDNN drops NaN, and starts from the largest finite number. A sum shows both cases.
        probe = np.empty(rows, np.float32)
        sums.compute(matrix, probe)
        if not np.isfinite(probe).all():
            raise Unsupported("'data' holds NaN, infinite or huge values")
        extremes.compute(matrix, results)

    reason = f"NumPy is as fast on rows longer than {_TWO_PASSES_UP_TO}"
    slower = reason if length > _TWO_PASSES_UP_TO else _SLOW_ROWS if _is_slow_per_row() else None
    return _Rows(compute, extremes.implementation, slower)


def _products(rows: int, length: int) -> _Rows:
    products, limits = _primitive(C.reduction_mul, rows, length), np.finfo(np.float32)

    def compute(matrix: Array, results: Array) -> None:
        found = np.empty(rows, np.float32)
        products.compute(matrix, found)
        sizes = np.abs(found)
        # It multiplies in another order than NumPy, so it may leave the range where NumPy does not.
        if not (sizes.min() >= limits.smallest_normal and sizes.max() <= limits.max):
            raise Unsupported("a product is zero, subnormal, infinite or NaN")
        results[:] = found

    slow = length < _SHORTEST_PRODUCT and _is_slow_per_row()
    return _Rows(compute, products.implementation, _SLOW_ROWS if slow else None, (0,))


def _reduction(
    reducer: Callable[[int, int], _Rows], with_initial: np.ufunc, data: Spec, **attrs: Any
) -> Prepared:
    if attrs.get("dtype") is not None and attrs["dtype"] != np.float32:
        raise Unsupported(f"reduces in float32, not {attrs['dtype']}")
    axes, order = reduced_axes(data.ndim, attrs["axis"], attrs["exclude"]), data.order
    length = reduced_count(data.shape, axes)
    if length == 1:
        raise Unsupported("there is nothing to reduce")
    is_reduced = [axis in axes for axis in order if data.shape[axis] > 1]
    if not data.is_contiguous(order) or is_reduced != sorted(is_reduced):
        raise Unsupported(
            "oneDNN is fast only over the axes that are trailing in memory, with no gaps; "
            "elsewhere it has only its slow ref implementation"
        )
    kept = [axis for axis in range(data.ndim) if attrs["keepdims"] or axis not in axes]
    result_order = tuple(kept.index(axis) for axis in order if axis in kept)
    rows, initial = reducer(data.size // length, length), attrs.get("initial")

    def run(array: Array, out: Array) -> None:
        matrix = array.transpose(order).reshape(-1, length)
        results = out.transpose(result_order).reshape(-1)
        rows.compute(matrix if matrix.flags.aligned else matrix.copy(), results)
        if initial is not None:
            with_initial(results, initial, out=results)

    return Prepared(
        run,
        implementation=rows.implementation,
        orders=[result_order],
        slower=rows.slower,
        needs_moderate=rows.needs_moderate,
    )


for _op, _reducer, _with_initial in (
    (reductions.sum, partial(_sums, False), np.add),
    (reductions.mean, partial(_sums, True), np.add),
    (reductions.max, partial(_extremes, C.reduction_max), np.maximum),
    (reductions.min, partial(_extremes, C.reduction_min), np.minimum),
    (reductions.prod, _products, np.multiply),
):
    onednn_kernel(_op, slower=smaller_than(1 << 17))(partial(_reduction, _reducer, _with_initial))
