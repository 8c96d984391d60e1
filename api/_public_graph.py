"""The public names that trace and compile."""

from opswitch.graph.calibration.quantize import quantize
from opswitch.graph.compiled import Compiled, compile
from opswitch.graph.gradients.transforms import value_and_grad, vjp

__all__ = ["Compiled", "compile", "quantize", "value_and_grad", "vjp"]
