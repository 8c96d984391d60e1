"""Generated kernels for the operators that are one loop."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opswitch.dispatch.operator import Operator, definition_of
from opswitch.dispatch.settings import current_flags
from opswitch.kernels.llvm.jit.registration import llvm_kernel, too_few
from opswitch.kernels.llvm.loops.kernel import prepare
from opswitch.kernels.mkl.functions import VML
from opswitch.kernels.mkl.library import mkl
from opswitch.kernels.mkl.vector_math import loses
from opswitch.operators.arrays import binary, reductions, scalar, unary
from opswitch.operators.define.axes import reduced_axes, reduced_count
from opswitch.operators.define.decompositions import DECOMPOSITIONS, decomposition_of
from opswitch.operators.fused.loop_functions import EXACT, TRANSCENDENTAL
from opswitch.operators.fused.terms import Formula, formula
from opswitch.operators.nn.activation import activation, leaky_relu
from opswitch.operators.nn.normalization import layer_norm
from opswitch.operators.nn.pooling import is_global, pooling, pooling_window
from opswitch.operators.nn.softmax import log_softmax, softmax
from opswitch.operators.primitives.elementwise import operands_of
from opswitch.registry import backends
from opswitch.registry.records import BUILT_IN_PRIORITY, Prepared
from opswitch.storage import Spec

# Loading llvmlite and compiling take a tenth of a second, which only a large call repays.
_LARGE = 1 << 19
# Where MKL's generic code beats NumPy, there is less to gain.
_LARGE_BESIDE_MKL = 1 << 20


def _not_float(data: Spec, *others: Spec | None, **attrs: Any) -> str | None:
    if data.dtype.char not in "fd":
        return f"takes float32 or float64, not {data.dtype}"
    if any(each and each.dtype != data.dtype for each in others):
        return "takes inputs of one dtype"
    if attrs.get("dtype") is not None and attrs["dtype"] != data.dtype:
        return f"reduces in {data.dtype}, not {attrs['dtype']}"
    return None if attrs.get("initial") is None else "takes no initial value"


def _small(data: Spec, **_: Any) -> str | None:
    return too_few(data.size, _LARGE)


def _small_or_better_on_mkl(name: str, data: Spec) -> str | None:
    if reason := _small(data):
        return reason
    if name not in VML or backends.why_not("mkl", current_flags()) or loses(VML[name], data):
        return None
    if mkl().tuned:
        return "MKL's code for this CPU is as fast"
    return too_few(data.size, _LARGE_BESIDE_MKL)


def attach(op: Any, make: Callable[..., Formula], **options: Any) -> None:
    def kernel(*specs: Any, **attrs: Any) -> Prepared:
        program, numbers = make(*specs, **attrs)
        return prepare(program, [*filter(None, specs)], numbers)

    llvm_kernel(op, **{"name": f"llvm_{op.name}", "unless": _not_float, **options})(kernel)


def elementwise_formula(row: Operator[..., Any], /, *specs: Spec, **attrs: Any) -> Formula:
    as_primitive: Any = definition_of(row).as_primitive
    function, numbers = map(as_primitive(*specs, **attrs).attrs.get, ("function", "numbers"))
    # `sigmoid` is 0 where SciPy's is, although the exact result is subnormal there.
    if row is unary.sigmoid or not (isinstance(function, np.ufunc) or function is np.clip):
        function = decomposition_of(function)
    scalars = [Spec((), each.dtype) for each in specs]
    return formula(lambda *inputs: function(*operands_of(inputs, numbers)), *scalars)


def _reduction(ufunc: np.ufunc, averages: bool, data: Spec, **attrs: Any) -> Formula:
    axes = reduced_axes(data.ndim, attrs["axis"], attrs["exclude"])

    def body(x: Any) -> Any:
        total = ufunc.reduce(x, axes)
        return total / reduced_count(data.shape, axes) if averages else total

    return formula(body, data, keepdims=attrs["keepdims"])


def _decomposed(op: Operator[..., Any], /, *specs: Spec | None, **attrs: Any) -> Formula:
    return formula(partial(DECOMPOSITIONS[op], **attrs), *filter(None, specs))


#: The operators of `unary.TABLE` that have a generated kernel.
UNARY = {
    name: row
    for name, row in unary.TABLE.items()
    if row.key in EXACT | TRANSCENDENTAL or name in ("reciprocal", "relu", "rsqrt")
}

for _name, _row in UNARY.items():
    _make = partial(elementwise_formula, _row.op)
    if _row.key in TRANSCENDENTAL or _name == "rsqrt":
        # oneDNN's exp and tanh take 1.7 times as long. The other functions wait for memory.
        _slower = partial(_small_or_better_on_mkl, _name)
        attach(_row.op, _make, priority=BUILT_IN_PRIORITY + 1, slower=_slower)
    else:
        attach(_row.op, _make, slower=_small)
for _op in (*binary.OF_TWO, *scalar.SHIFTS, *scalar.MAY_KEEP_ZERO, scalar.rdiv_scalar):
    attach(_op, partial(elementwise_formula, _op))
attach(reductions.sum, partial(_reduction, np.add, False), slower=_small)
attach(reductions.mean, partial(_reduction, np.add, True), slower=_small)
attach(reductions.max, partial(_reduction, np.maximum, False), slower=_small)
attach(reductions.min, partial(_reduction, np.minimum, False), slower=_small)


def _pooling(data: Spec, *, pool_type: str, **attrs: Any) -> Formula:
    # The shares are summed, as the sum of the values themselves could overflow.
    share, axes = 1 / math.prod(data.shape[2:]), tuple(range(2, data.ndim))
    return formula(lambda x: np.add.reduce(x * share, axes), data)


def _not_an_average(data: Spec, *, pool_type: str, **attrs: Any) -> str | None:
    is_whole = pool_type == "avg" and is_global(pooling_window(data.shape, **attrs))
    return _not_float(data) if is_whole else "takes the average of a whole image"


attach(pooling, _pooling, unless=_not_an_average)
for _op in (activation, leaky_relu, softmax, log_softmax, layer_norm):
    attach(_op, partial(_decomposed, _op))
