"""BatchNorm."""

import math
from typing import Any

from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.kernel import launch, onednn_kernel
from opswitch.kernels.onednn.memory import MemoryDesc, strided
from opswitch.kernels.onednn.operands import read, written
from opswitch.kernels.onednn.primitive import Descriptor
from opswitch.operators.normalization import batch_norm, uses_batch_statistics
from opswitch.registry.records import Prepared
from opswitch.storage.errors import Unsupported
from opswitch.storage.layout import Order
from opswitch.storage.spec import Spec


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
    if uses_batch_statistics(attrs):
        raise Unsupported("does not compute batch statistics")
    layout, order = channel_layout(data, attrs["axis"])
    flags = C.use_global_stats | C.use_shift | (0 if attrs["fix_gamma"] else C.use_scale)
    descriptor = Descriptor(
        "batch_normalization_forward", C.forward_inference, layout, layout, attrs["eps"], flags
    )
    operands = {
        Arg.SRC: read(0, data, order),
        Arg.SHIFT: read(2, beta),
        Arg.MEAN: read(3, mean),
        Arg.VARIANCE: read(4, variance),
        Arg.DST: written(order),
    }
    if not attrs["fix_gamma"]:
        operands[Arg.SCALE] = read(1, gamma)
    return launch(descriptor, operands, order)
