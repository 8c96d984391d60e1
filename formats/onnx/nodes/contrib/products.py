"""Products and convolutions with the nodes around them folded in."""

from typing import Any, Literal

import numpy as np

from opswitch.formats.onnx.nodes.table import contributed, standard
from opswitch.storage import Tensor

Activation = Literal[
    "", "Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Selu", "Sigmoid",
    "Softplus", "Softsign", "Tanh", "ThresholdedRelu",
]  # fmt: skip

_WITHOUT_RULES: dict[str, Any] = {
    "": lambda x: x,
    "Clip": lambda x, alpha, beta: np.clip(x, alpha, beta),
    "Selu": lambda x, alpha, gamma: gamma * standard("Elu")(x, alpha=alpha),
    "ThresholdedRelu": lambda x, alpha: np.where(x > alpha, x, 0),
}


def _activated(x: Tensor, activation: str, **parameters: float | None) -> Tensor:
    function = _WITHOUT_RULES.get(activation) or standard(activation)
    return function(x, **{name: each for name, each in parameters.items() if each is not None})


def _arranged(x: Tensor, moves_batch: int, is_transposed: int) -> Tensor:
    x = np.moveaxis(x, 0, -2) if moves_batch else x
    return x.mT if is_transposed and x.ndim > 1 else x


@contributed("FusedMatMul")
def _fused_matmul(
    a: Tensor, b: Tensor, *, alpha: float = 1.0, transA: int = 0, transB: int = 0,
    transBatchA: int = 0, transBatchB: int = 0,
) -> Tensor:  # fmt: skip
    a, b = _arranged(a, transBatchA, transA), _arranged(b, transBatchB, transB)
    product = standard("MatMul")(a, b)
    return product if alpha == 1 else alpha * product


@contributed("FusedGemm")
def _fused_gemm(
    a: Tensor, b: Tensor, c: Tensor = None, *, alpha: float = 1.0, beta: float = 1.0,
    transA: int = 0, transB: int = 0, activation: Activation = "",
    activation_alpha: float | None = None, activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Tensor:  # fmt: skip
    y = standard("Gemm")(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(
        y, activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma
    )


@contributed("FusedConv")
def _fused_conv(
    x: Tensor, w: Tensor, b: Tensor = None, z: Tensor = None, *, activation: Activation = "",
    activation_params: Any = (), auto_pad: str = "NOTSET", dilations: Any = (), group: int = 1,
    kernel_shape: Any = (), pads: Any = (), strides: Any = (),
) -> Tensor:  # fmt: skip
    y = standard("Conv")(
        x, w, b, auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape,
        pads=pads, strides=strides,
    )  # fmt: skip
    parameters = dict(zip(("alpha", "beta"), activation_params, strict=False))
    return _activated(y if z is None else y + z, activation, **parameters)
