"""BatchNorm."""

import math
from typing import Any

import numpy as np

from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.kernel import launch, onednn_kernel, slow_implementation
from opswitch.kernels.onednn.memory import MemoryDesc, strided
from opswitch.kernels.onednn.operands import read, written
from opswitch.kernels.onednn.primitive import Descriptor, PostOp, Primitive, post_op_role
from opswitch.kernels.onednn.statistics import BatchStatistics, rows_layout
from opswitch.operators.define import checks
from opswitch.operators.nn.batch_norm import (
    backward_batch_norm,
    batch_norm,
    update_moving,
    uses_batch_statistics,
)
from opswitch.registry.records import Function, Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Array, Order, Spec
from opswitch.storage.magnitude import is_moderate


def channel_layout(data: Spec, axis: int) -> tuple[MemoryDesc, Order]:
    """The data as images with their channels innermost, and the order that makes them so."""
    axis %= data.ndim
    order = (*(other for other in data.order if other != axis), axis)
    *outer, channels = (data.shape[each] for each in order)
    return strided((math.prod(outer[:1]), channels, math.prod(outer[1:]), 1), (0, 2, 3, 1)), order


@onednn_kernel(batch_norm)
def _batch_norm(
    data: Spec, gamma: Spec, beta: Spec, mean: Spec, variance: Spec, **attrs: Any
) -> Prepared:
    layout, order = channel_layout(data, attrs["axis"])
    flags = C.use_global_stats | C.use_shift | (0 if attrs["fix_gamma"] else C.use_scale)
    descriptor = Descriptor(
        "batch_normalization_forward", C.forward_inference, layout, layout, attrs["eps"], flags
    )
    if uses_batch_statistics(attrs):
        return _training(descriptor, data, gamma, beta, order, **attrs)
    operands = {
        Arg.SRC: read(0, data, order),
        Arg.SHIFT: read(2, beta),
        Arg.MEAN: read(3, mean),
        Arg.VARIANCE: read(4, variance),
        Arg.DST: written(order),
    }
    if not attrs["fix_gamma"]:
        operands[Arg.SCALE] = read(1, gamma)
    # This one divides by the deviation before it scales, which can overflow where NumPy does not.
    guarded = (0, 3) if "tbb" in descriptor.implementation else ()
    return launch(descriptor, operands, order, guarded)


def _training(
    normalisation: Descriptor, data: Spec, gamma: Spec, beta: Spec, order: Order, **attrs: Any
) -> Prepared:
    """Measure the batch, then normalise it as inference would with those statistics."""
    statistics = BatchStatistics(data, order, attrs["eps"])
    parameters = {Arg.SHIFT: read(2, beta)} | (
        {} if attrs["fix_gamma"] else {Arg.SCALE: read(1, gamma)}
    )
    roles = [Arg.SRC, Arg.MEAN, Arg.VARIANCE, *parameters, Arg.DST]
    primitive = Primitive(normalisation, dict.fromkeys(roles))

    @checks.quiet
    def run(*arrays: Array) -> None:
        image, _, _, moving_mean, moving_var, out = arrays
        batch = statistics(image)
        learned = [each.convert(arrays[each.source]) for each in parameters.values()]
        primitive(batch.rows, batch.mean, batch.variance, *learned, out.transpose(order))
        update_moving(moving_mean, batch.offset + batch.mean, attrs["momentum"])
        update_moving(moving_var, batch.variance, attrs["momentum"])

    return Prepared(run, implementation=normalisation.implementation, orders=[order])


_ROLES = (
    *(Arg.DIFF_DST, Arg.SRC, Arg.MEAN, Arg.VARIANCE, Arg.SCALE),
    *(Arg.DIFF_SRC, Arg.DIFF_SCALE, Arg.DIFF_SHIFT),
)
# oneDNN adds a channel's terms one by one in float32, so more rows than this go in blocks.
_MOST_ROWS, _BLOCK_ROWS = 1 << 14, 1 << 12


def _describe(layout: MemoryDesc, eps: float, from_batch: bool) -> Descriptor:
    flags = C.use_scale | C.use_shift | (0 if from_batch else C.use_global_stats)
    forward = Descriptor(
        "batch_normalization_forward", C.forward_training, layout, layout, eps, flags
    )
    return Descriptor(
        "batch_normalization_backward", C.backward, layout, layout, layout, eps, flags, forward
    )


def _in_blocks(count: int, channels: int, eps: float, from_batch: bool) -> Function:
    """Does what the primitive does, with its sums taken over blocks of rows."""
    starts = range(0, count, _BLOCK_ROWS)
    primitives = {
        size: Primitive(_describe(rows_layout(size, channels), eps, False), dict.fromkeys(_ROLES))
        for size in {_BLOCK_ROWS, count - starts[-1]}
    }
    matrix, row = strided((count, channels)), strided((1, channels))
    post_ops = [PostOp("sum", (1.0, 0, C.data_type_undef)), PostOp("binary", (C.binary_add, row))]
    add_line = Primitive(
        Descriptor("binary", C.binary_mul, matrix, row, matrix, post_ops=post_ops),
        {Arg.SRC: matrix, Arg.SRC_1: row, post_op_role(1): row, Arg.DST: matrix},
    )

    def run(*arrays: Array) -> None:
        dy, x, mean, variance, scale, d_data, d_gamma, d_beta = arrays
        dy, x, d_data = (each.reshape(count, channels) for each in (dy, x, d_data))
        sums = np.empty((len(starts), 2, channels), np.float32)
        for start, found in zip(starts, sums, strict=True):
            block = slice(start, start + _BLOCK_ROWS)
            primitive = primitives[len(x[block])]
            primitive(dy[block], x[block], mean, variance, scale, d_data[block], *found)
        d_gamma[:], d_beta[:] = totals = sums.sum(0, np.float64)
        if from_batch:
            # Each element also moves the batch's mean and variance, by an amount linear in it.
            unit = (variance.astype(float) + eps) ** -0.5
            slope, shift = -scale * unit * totals / count * [unit, np.ones(channels)]
            add_line(x, *np.array([slope, shift - slope * mean], np.float32), d_data)

    return run


@onednn_kernel(backward_batch_norm)
def _backward_batch_norm(
    out_grad: Spec, data: Spec, gamma: Spec, *moving: Spec | None, eps: float, **attrs: Any
) -> Prepared:
    layout, order = channel_layout(data, attrs["axis"])
    statistics = BatchStatistics(data, order, eps) if uses_batch_statistics(attrs) else None
    descriptor, count = _describe(layout, eps, bool(statistics)), data.size // gamma.size
    if statistics and count == 2:
        raise Unsupported("with two values in a channel, the gradient's terms cancel to roundings")
    primitive = (
        _in_blocks(count, gamma.size, eps, bool(statistics))
        if count > _MOST_ROWS
        else Primitive(descriptor, dict.fromkeys(_ROLES))
    )
    dy_in_order, x_in_order = (read(0, spec, order).convert for spec in (out_grad, data))

    @checks.quiet
    def run(dy: Array, x: Array, scale: Array, mean: Any, variance: Any, out: Any) -> None:
        if statistics:
            x, _, mean, variance = statistics(x)
        else:
            x, mean, variance = x_in_order(x), mean.copy(), variance.copy()
        scale = np.ones(gamma.shape, np.float32) if attrs["fix_gamma"] else scale.copy()
        d_data = np.empty(data.size, np.float32) if out[0] is None else out[0].transpose(order)
        d_gamma, d_beta = (np.empty_like(scale) if each is None else each for each in out[1:])
        primitive(dy_in_order(dy), x, mean, variance, scale, d_data, d_gamma, d_beta)
        # It sums before it divides by the deviation, so it overflows elsewhere than NumPy does.
        if not is_moderate(d_gamma):
            raise Unsupported("the gradient of 'gamma' holds NaN, infinite or huge values")
        if attrs["fix_gamma"]:
            d_gamma[...] = 0

    name = descriptor.implementation
    return Prepared(
        run,
        implementation=name,
        orders=[order, (0,), (0,)],
        slower=slow_implementation(name),
        needs_moderate=(2,),
        skips_null=True,
    )
