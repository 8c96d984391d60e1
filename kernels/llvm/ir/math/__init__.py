"""Elementary functions as inline LLVM IR, on vectors of float32 or float64 of any length.

`FUNCTIONS[np.exp](builder, x)` emits the exponential of `x` and returns it. A function may append
basic blocks, and leaves the builder at the end of the last. Results are within 4 ulp, with NumPy's
special values. On a CPU with fused multiply-add, nothing calls the C library.
"""

from collections.abc import Callable

import numpy as np

from opswitch.kernels.llvm.ir.math import exponential, logarithm, power, sigmoidal, trigonometric
from opswitch.kernels.llvm.ir.math.vector import Builder, Floats, Value


def _emitter(function: Callable[..., Floats]) -> Callable[..., Value]:
    def emit(builder: Builder, *operands: Value) -> Value:
        return function(*(Floats(builder, operand) for operand in operands)).value

    return emit


#: By `special.key`.
FUNCTIONS: dict[object, Callable[..., Value]] = {
    np.exp: _emitter(exponential.exp),
    np.exp2: _emitter(exponential.exp2),
    np.expm1: _emitter(exponential.expm1),
    np.sinh: _emitter(exponential.sinh),
    np.cosh: _emitter(exponential.cosh),
    np.tanh: _emitter(exponential.tanh),
    np.log: _emitter(logarithm.log),
    np.log2: _emitter(logarithm.log2),
    np.log10: _emitter(logarithm.log10),
    np.log1p: _emitter(logarithm.log1p),
    np.logaddexp: _emitter(logarithm.logaddexp),
    np.power: _emitter(power.power),
    np.sqrt: _emitter(Floats.sqrt),
    np.hypot: _emitter(power.hypot),
    np.sin: _emitter(trigonometric.sin),
    np.cos: _emitter(trigonometric.cos),
    np.tan: _emitter(trigonometric.tan),
    np.arcsin: _emitter(trigonometric.arcsin),
    np.arccos: _emitter(trigonometric.arccos),
    np.arctan: _emitter(trigonometric.arctan),
    np.arctan2: _emitter(trigonometric.arctan2),
    "special.expit": _emitter(sigmoidal.expit),
    "special.erf": _emitter(sigmoidal.erf),
    "special.erfc": _emitter(sigmoidal.erfc),
    "special.ndtr": _emitter(sigmoidal.ndtr),
}
exp_of_nonpositive = _emitter(exponential.exp_nonpositive)
