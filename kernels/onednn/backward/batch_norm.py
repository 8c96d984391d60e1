"""The gradients of BatchNorm, which one primitive computes together."""

from typing import Any

import numpy as np

from opswitch.kernels.onednn.batch_norm import channel_layout
from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.kernel import onednn_kernel, slow_implementation
from opswitch.kernels.onednn.operands import read
from opswitch.kernels.onednn.primitive import Descriptor, Primitive
from opswitch.kernels.onednn.statistics import BatchStatistics
from opswitch.operators import checks
from opswitch.operators.backward import backward_batch_norm
from opswitch.operators.normalization import uses_batch_statistics
from opswitch.registry.records import Prepared
from opswitch.storage.errors import Unsupported
from opswitch.storage.layout import Array
from opswitch.storage.magnitude import is_moderate
from opswitch.storage.spec import Spec

_ROLES = (
    *(Arg.DIFF_DST, Arg.SRC, Arg.MEAN, Arg.VARIANCE, Arg.SCALE),
    *(Arg.DIFF_SRC, Arg.DIFF_SCALE, Arg.DIFF_SHIFT),
)


@onednn_kernel(backward_batch_norm)
def _batch_norm(
    out_grad: Spec, data: Spec, gamma: Spec, *moving: Spec | None, eps: float, **attrs: Any
) -> Prepared:
    layout, order = channel_layout(data, attrs["axis"])
    statistics = BatchStatistics(data, order, eps) if uses_batch_statistics(attrs) else None
    flags = C.use_scale | C.use_shift | (0 if statistics else C.use_global_stats)
    forward = Descriptor(
        "batch_normalization_forward", C.forward_training, layout, layout, eps, flags
    )
    descriptor = Descriptor(
        "batch_normalization_backward", C.backward, layout, layout, layout, eps, flags, forward
    )
    primitive = Primitive(descriptor, dict.fromkeys(_ROLES))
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
