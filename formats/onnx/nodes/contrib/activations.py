"""The forms of GELU."""

from opswitch.formats.onnx.nodes.table import contributed, standard
from opswitch.storage import Tensor


@contributed("Gelu")
def _gelu(x: Tensor) -> Tensor:
    return standard("Gelu")(x)


@contributed("BiasGelu")
def _bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return _gelu(x + bias)


@contributed("FastGelu")
def _fast_gelu(x: Tensor, bias: Tensor = None) -> Tensor:
    return standard("Gelu")(x if bias is None else x + bias, approximate="tanh")


@contributed("QuickGelu")
def _quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * standard("Sigmoid")(x if alpha == 1 else alpha * x)
