"""softmax and log_softmax."""

import math
from functools import partial

import attrs

from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.kernel import launch, onednn_kernel
from opswitch.kernels.onednn.memory import MemoryDesc, strided
from opswitch.kernels.onednn.operands import Operand, read, written
from opswitch.kernels.onednn.primitive import Descriptor
from opswitch.operators.define import checks
from opswitch.operators.nn.softmax import (
    backward_log_softmax,
    backward_softmax,
    log_softmax,
    softmax,
)
from opswitch.registry.records import Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Array, Order, Spec

# oneDNN sums a row in float32, which drifts on longer ones.
_MAX_ROW = 1 << 18


def rows_along(data: Spec, axis: int) -> tuple[MemoryDesc, Order]:
    """The data as a matrix whose rows run along `axis`, the only form that oneDNN is fast on."""
    axis %= data.ndim
    if data.shape[axis] > _MAX_ROW:
        raise Unsupported(f"its sum drifts over more than {_MAX_ROW} elements")
    order = (*(other for other in data.order if other != axis), axis)
    return strided((math.prod(data.shape[each] for each in order[:-1]), data.shape[axis])), order


def _softmax(algorithm: C, data: Spec, *, axis: int, temperature: float | None) -> Prepared:
    rows, order = rows_along(data, axis)
    source = read(0, data, order)
    if temperature not in (None, 1):
        if not 1e-18 < temperature < 1e18:
            raise Unsupported("takes temperatures from 1e-18 to 1e18")
        in_order = source.convert

        @checks.quiet
        def cooled(array: Array) -> Array:
            # Shifting first keeps the rounding of the division relative to the differences.
            values = in_order(array)
            shifted: Array = values - values.max(-1, keepdims=True)
            shifted /= temperature
            return shifted

        source = Operand(0, cooled, lasting=False)
    descriptor = Descriptor("softmax_forward", C.forward_inference, algorithm, rows, rows, 1)
    return launch(descriptor, {Arg.SRC: source, Arg.DST: written(order)}, order, (0,))


onednn_kernel(softmax)(partial(_softmax, C.softmax_accurate))
onednn_kernel(log_softmax)(partial(_softmax, C.softmax_log))


def _backward_softmax(
    algorithm: C, out_grad: Spec, output: Spec, *, axis: int, temperature: float | None
) -> Prepared:
    rows, order = rows_along(output, axis)
    forward = Descriptor("softmax_forward", C.forward_training, algorithm, rows, rows, 1)
    descriptor = Descriptor("softmax_backward", algorithm, rows, rows, rows, 1, forward)
    operands = {
        Arg.DIFF_DST: read(0, out_grad, order),
        Arg.DST: read(1, output, order),
        Arg.DIFF_SRC: written(order),
    }
    prepared = launch(descriptor, operands, order, needs_moderate=(0, 1))
    if temperature is None:
        return prepared

    @checks.quiet
    def run(dy: Array, y: Array, out: Array) -> None:
        prepared.run(dy, y, out)
        out /= temperature

    return attrs.evolve(prepared, run=run, bind=None)


onednn_kernel(backward_softmax)(partial(_backward_softmax, C.softmax_accurate))
onednn_kernel(backward_log_softmax)(partial(_backward_softmax, C.softmax_log))
