"""The gradients of Activation and LeakyReLU."""

from collections.abc import Sequence

import attrs

from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.kernel import launch, onednn_kernel
from opswitch.kernels.onednn.memory import strided
from opswitch.kernels.onednn.operands import read, written
from opswitch.kernels.onednn.primitive import Descriptor
from opswitch.operators import checks
from opswitch.operators.activation import SELU_ALPHA, SELU_SCALE, fixed_slope
from opswitch.operators.backward import backward_activation, backward_leaky_relu
from opswitch.registry.records import Prepared
from opswitch.storage.layout import Array
from opswitch.storage.spec import Spec

_FROM_OUTPUT = {
    "relu": C.eltwise_relu_use_dst_for_bwd,
    "sigmoid": C.eltwise_logistic_use_dst_for_bwd,
    "tanh": C.eltwise_tanh_use_dst_for_bwd,
}
_FROM_DATA = {
    "softrelu": C.eltwise_soft_relu,
    "leaky": C.eltwise_relu,
    "rrelu": C.eltwise_relu,
    "elu": C.eltwise_elu,
    "selu": C.eltwise_elu,
    "gelu": C.eltwise_gelu_erf,
}


def _derivative(kind: str, specs: Sequence[Spec], known: int, alpha: float = 0.0) -> Prepared:
    """`known` is the position of the input from which the derivative follows."""
    algorithm, role = (
        (_FROM_OUTPUT[kind], Arg.DST) if kind in _FROM_OUTPUT else (_FROM_DATA[kind], Arg.SRC)
    )
    # The forward pass's layout is the one that the next gradient wants.
    flat, order = strided((specs[known].size,)), specs[known].order
    forward = Descriptor("eltwise_forward", C.forward_training, algorithm, flat, flat, alpha, 0)
    descriptor = Descriptor("eltwise_backward", algorithm, flat, flat, flat, alpha, 0, forward)
    operands = {
        Arg.DIFF_DST: read(0, specs[0], order),
        role: read(known, specs[known], order),
        Arg.DIFF_SRC: written(order),
    }
    return launch(descriptor, operands, order, (known,) if role is Arg.SRC else ())


@onednn_kernel(backward_activation)
def _activation(out_grad: Spec, output: Spec, data: Spec | None, *, act_type: str) -> Prepared:
    if act_type in _FROM_OUTPUT:
        return _derivative(act_type, (out_grad, output), known=1)
    assert data is not None
    return _derivative(act_type, (out_grad, output, data), known=2, alpha=1.0)


@onednn_kernel(backward_leaky_relu)
def _leaky_relu(
    out_grad: Spec, data: Spec, gamma: None, *, act_type: str, **slopes: float
) -> Prepared:
    alpha = SELU_ALPHA if act_type == "selu" else fixed_slope(act_type, **slopes)
    prepared = _derivative(act_type, (out_grad, data), 1, 0.0 if act_type == "gelu" else alpha)

    @checks.quiet
    def run(dy: Array, x: Array, _: None, out: tuple[Array]) -> None:
        (result,) = out
        prepared.run(dy, x, result)
        if act_type == "selu":
            result *= SELU_SCALE

    return attrs.evolve(prepared, run=run, bind=None)
