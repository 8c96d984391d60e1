"""Max and average Pooling."""

import math
from typing import Any

import numpy as np
from attrs import evolve

from opswitch.kernels.onednn.convolution import geometry
from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.gradients import after_forward
from opswitch.kernels.onednn.kernel import launch, onednn_kernel, require_size
from opswitch.kernels.onednn.memory import strided
from opswitch.kernels.onednn.operands import read, written
from opswitch.kernels.onednn.primitive import Descriptor
from opswitch.operators.define import checks
from opswitch.operators.nn.pooling import (
    backward_pooling,
    is_global,
    pooling,
    pooling_window,
    window_sizes,
)
from opswitch.registry.records import Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Array, Spec
from opswitch.storage.layout import channels_last

# oneDNN adds a window's elements one by one in float32, which drifts on larger ones.
_MAX_AVERAGED = 1 << 10


@onednn_kernel(pooling)
def _pooling(
    data: Spec, *, pool_type: str, count_include_pad: bool | None, **attrs: Any
) -> Prepared:
    window, order = pooling_window(data.shape, **attrs), channels_last(data.ndim)
    result = (*data.shape[:2], *window.positions)
    require_size(result)
    stride, dilate, before, after = geometry(window)
    if pool_type == "avg" and math.prod(window.kernel) > _MAX_AVERAGED:
        raise Unsupported(f"its average drifts over more than {_MAX_AVERAGED} elements")
    counts_padding = pool_type == "avg" and count_include_pad is not False and any(before)
    # oneDNN would also count the part of a window that hangs over the padding.
    rescaled = counts_padding and any(np.greater(after, before))
    algorithm = C.pooling_max if pool_type == "max" else C.pooling_avg_exclude_padding
    if counts_padding and not rescaled:
        algorithm = C.pooling_avg_include_padding
    descriptor = Descriptor(
        "pooling_forward", C.forward_inference, algorithm, strided(data.shape, order),
        strided(result, order), stride, window.kernel, dilate, before, after,
    )  # fmt: skip
    operands = {Arg.SRC: read(0, data, order), Arg.DST: written(order)}
    # It drops NaN from a maximum, and the body averages a whole image without overflowing.
    guarded = pool_type == "max" or is_global(window)
    prepared = launch(descriptor, operands, order, (0,) if guarded else ())
    if not rescaled:
        return prepared
    share = window_sizes(window, with_padding=False) / window_sizes(window, with_padding=True)

    @checks.quiet
    def run(image: Array, out: Array) -> None:
        prepared.run(image, out)
        out *= share

    return evolve(prepared, run=run, bind=None)


@onednn_kernel(backward_pooling)
def _backward_pooling(
    out_grad: Spec, data: Spec, *, pool_type: str, count_include_pad: bool | None, **attrs: Any
) -> Prepared:
    window, order = pooling_window(data.shape, **attrs), channels_last(data.ndim)
    stride, dilate, before, after = geometry(window)
    arguments = (
        C.pooling_max if pool_type == "max" else C.pooling_avg_exclude_padding,
        *(strided(data.shape, order), strided(out_grad.shape, order)),
        *(stride, window.kernel, dilate, before, after),
    )
    forward = Descriptor("pooling_forward", C.forward_training, *arguments)
    backward = Descriptor("pooling_backward", *arguments, forward)
    if pool_type == "max":
        return after_forward(forward, backward, out_grad, data, reads_data=False)
    source = read(0, out_grad, order)
    if count_include_pad is not False and any(before):
        # oneDNN's own way to count the padding also counts what hangs over it.
        share = (window_sizes(window, False) / window_sizes(window, True))[..., None]
        in_order = source.convert

        @checks.quiet
        def shared_out(dy: Array) -> Array:
            weighted: Array = np.multiply(in_order(dy), share, order="C")
            return weighted

        source = source._replace(convert=shared_out, lasting=False)
    return launch(backward, {Arg.DIFF_DST: source, Arg.DIFF_SRC: written(order)}, order)
