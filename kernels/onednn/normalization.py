"""LRN and LayerNorm."""

import math

from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.gradients import after_forward
from opswitch.kernels.onednn.kernel import launch, onednn_kernel, requiring_below
from opswitch.kernels.onednn.memory import strided
from opswitch.kernels.onednn.operands import read, written
from opswitch.kernels.onednn.primitive import Descriptor
from opswitch.kernels.onednn.softmax import rows_along
from opswitch.operators.nn.normalization import backward_lrn, layer_norm, lrn
from opswitch.registry.records import Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Spec
from opswitch.storage.layout import channels_last
from opswitch.storage.magnitude import MODERATE

_LARGEST_DIVISOR = 1e12


def _require_tame(alpha: float, knorm: float) -> None:
    if not (0 <= alpha <= 1e6 and 1e-6 <= knorm <= 1e6):
        raise Unsupported("takes alpha from 0 to 1e6 and knorm from 1e-6 to 1e6")


def _on_tame_data(prepared: Prepared, position: int, alpha: float) -> Prepared:
    """oneDNN cubes the divisor on the way to its power of 0.75, which overflows from 7e12."""
    limit = min(MODERATE, math.sqrt(_LARGEST_DIVISOR / alpha)) if alpha else MODERATE
    return requiring_below(prepared, position, limit, "data")


@onednn_kernel(lrn)
def _lrn(data: Spec, *, nsize: int, alpha: float, beta: float, knorm: float) -> Prepared:
    _require_tame(alpha, knorm)
    order = channels_last(4)
    layout = strided(data.shape, order)
    descriptor = Descriptor(
        "lrn_forward", C.forward_inference, C.lrn_across_channels, layout, layout,
        nsize, alpha, beta, knorm,
    )  # fmt: skip
    operands = {Arg.SRC: read(0, data, order), Arg.DST: written(order)}
    return _on_tame_data(launch(descriptor, operands, order), 0, alpha)


@onednn_kernel(backward_lrn)
def _backward_lrn(
    out_grad: Spec, data: Spec, *, nsize: int, alpha: float, beta: float, knorm: float
) -> Prepared:
    _require_tame(alpha, knorm)
    # oneDNN's AVX-512 code crashes at 1, and is wrong from 7 unless 16 divides the channels.
    if nsize not in (3, 5):
        raise Unsupported(f"takes a window of 3 or 5 channels, not {nsize}")
    layout, across = strided(data.shape, channels_last(4)), C.lrn_across_channels
    arguments = layout, layout, nsize, alpha, beta, knorm
    forward = Descriptor("lrn_forward", C.forward_training, across, *arguments)
    backward = Descriptor("lrn_backward", across, layout, *arguments, forward)
    prepared = after_forward(forward, backward, out_grad, data, reads_data=True)
    return _on_tame_data(prepared, 1, alpha)


# oneDNN sums a row in float32. The drift of the mean shifts every result, so it counts for more
# here than in softmax.
_MAX_ROW = 1 << 14


@onednn_kernel(layer_norm)
def _layer_norm(data: Spec, gamma: Spec, beta: Spec, *, axis: int, eps: float) -> Prepared:
    if data.shape[axis] > _MAX_ROW:
        raise Unsupported(f"its mean drifts over more than {_MAX_ROW} elements")
    rows, order = rows_along(data, axis)
    flags = C.use_scale | C.use_shift
    descriptor = Descriptor(
        "layer_normalization_forward", C.forward_inference, rows, rows, None, eps, flags
    )
    operands = {
        Arg.SRC: read(0, data, order),
        Arg.SCALE: read(1, gamma),
        Arg.SHIFT: read(2, beta),
        Arg.DST: written(order),
    }
    return launch(descriptor, operands, order)
