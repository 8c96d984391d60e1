"""The int8 steps around the layers: quantizing and pooling."""

from typing import Any

from opswitch.kernels.onednn.convolution import geometry
from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.kernel import launch, onednn_kernel, requiring_below
from opswitch.kernels.onednn.memory import strided
from opswitch.kernels.onednn.operands import read, written
from opswitch.kernels.onednn.post_ops import PostOps
from opswitch.kernels.onednn.primitive import Descriptor
from opswitch.operators.fused.int8 import int8_pooling, int8_quantize
from opswitch.operators.nn.pooling import pooling_window
from opswitch.registry.records import Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Spec
from opswitch.storage.layout import channels_last, row_major

# Pooling's AVX2 code saturates by way of 16 signed bits, so a larger product would give 0.
_LARGEST_FACTOR = 2**15 / 256


def any_dtype(*_: Spec | None, **__: Any) -> None:
    """The shape rules have checked the dtypes already."""


@onednn_kernel(int8_quantize, unless=any_dtype)
def _quantize(data: Spec, factor: Spec, *, dtype: str, axis: int) -> Prepared:
    if data.ndim > 5:
        raise Unsupported("takes up to 5 dimensions")
    # Only what a convolution reads has a factor for each channel.
    order = channels_last(data.ndim) if factor.size > 1 and axis == 1 else row_major(data.ndim)
    source, target = strided(data.shape, data.order), strided(data.shape, order, dtype)
    mask = 1 << axis % data.ndim if factor.size > 1 else 0
    operands = {
        Arg.SRC: read(0, data, data.order)._replace(desc=source),
        Arg.ATTR_SCALES | Arg.SRC: read(1, factor)._replace(desc=strided(factor.shape)),
        Arg.DST: written(order)._replace(desc=target),
    }
    descriptor = Descriptor("reorder", source, target, scale_masks={Arg.SRC: mask})
    return launch(descriptor, operands, order, needs_moderate=(0, 1))


@onednn_kernel(int8_pooling, unless=any_dtype)
def _pooling(
    data: Spec, factor: Spec | None, *, pool_type: str, count_include_pad: bool | None, **attrs: Any
) -> Prepared:
    window, order = pooling_window(data.shape, **attrs), channels_last(data.ndim)
    result = (*data.shape[:2], *window.positions)
    stride, dilate, before, after = geometry(window)
    algorithm = C.pooling_max if pool_type == "max" else C.pooling_avg_exclude_padding
    if pool_type == "avg" and count_include_pad is not False and any(before):
        if any(reach > margin for reach, margin in zip(after, before, strict=True)):
            raise Unsupported("it would count the part of a window that hangs over the padding")
        algorithm = C.pooling_avg_include_padding
    steps = PostOps(result)
    if factor:
        steps.multiply(1, factor)
    descriptor = Descriptor(
        "pooling_forward", C.forward_inference, algorithm, strided(data.shape, order, data.dtype),
        strided(result, order, data.dtype), stride, window.kernel, dilate, before, after,
        post_ops=steps.chain,
    )  # fmt: skip
    operands = {Arg.SRC: read(0, data, order), Arg.DST: written(order), **steps.operands}
    prepared = launch(descriptor, operands, order)
    return requiring_below(prepared, 1, _LARGEST_FACTOR, "factor") if factor else prepared
