"""Generated kernels for the operators that are one loop."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opswitch.dispatch.settings import current_flags
from opswitch.kernels.llvm.kernel import prepare
from opswitch.kernels.llvm.registration import llvm_kernel
from opswitch.kernels.mkl.functions import VML
from opswitch.kernels.mkl.library import mkl
from opswitch.kernels.mkl.vector_math import loses
from opswitch.operators import binary, reductions, scalar, unary
from opswitch.operators.formulas import FORMULAS, Formula, Symbol, formula
from opswitch.operators.loop_functions import EXACT, TRANSCENDENTAL
from opswitch.operators.pooling import is_global, pooling, pooling_window
from opswitch.registry import backends, table
from opswitch.registry.records import BUILT_IN_PRIORITY, Definition, Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Spec

# Loading llvmlite and compiling take a tenth of a second, which only a large call repays.
_LARGE = 1 << 19
# Where MKL's generic code beats NumPy, there is less to gain.
_LARGE_BESIDE_MKL = 1 << 20

_UNARY: dict[str, Callable[[Any], Any]] = {
    **{each.__name__: each for each in EXACT | TRANSCENDENTAL},
    "abs": np.absolute,
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    # As SciPy computes it, which gives 0 where the exact result is subnormal.
    "sigmoid": lambda x: np.reciprocal(np.exp(-x) + 1),
}

#: Each element-wise operator that has a generated kernel, and what gives its loop.
ELEMENTWISE: dict[Any, Callable[..., Formula]] = {}


def _not_float(data: Spec, *others: Spec | None, **attrs: Any) -> str | None:
    if data.dtype.char not in "fd":
        return f"takes float32 or float64, not {data.dtype}"
    if any(each and each.dtype != data.dtype for each in others):
        return "takes inputs of one dtype"
    if attrs.get("dtype") is not None and attrs["dtype"] != data.dtype:
        return f"reduces in {data.dtype}, not {attrs['dtype']}"
    return None if attrs.get("initial") is None else "takes no initial value"


def _small(data: Spec, least: int = _LARGE, **_: Any) -> str | None:
    return f"compiling does not pay below {least} elements" if data.size < least else None


def _small_or_better_on_mkl(name: str, data: Spec) -> str | None:
    if reason := _small(data):
        return reason
    if name not in VML or backends.why_not("mkl", current_flags()) or loses(VML[name], data):
        return None
    if mkl().tuned:
        return "MKL's code for this CPU is as fast"
    return _small(data, least=_LARGE_BESIDE_MKL)


def _attach(op: Any, make: Callable[..., Formula], **options: Any) -> None:
    def kernel(*specs: Any, **attrs: Any) -> Prepared:
        program, numbers = make(*specs, **attrs)
        return prepare(program, [*filter(None, specs)], numbers)

    llvm_kernel(op, name=f"llvm_{op.name}", unless=_not_float, **options)(kernel)


def _unary(body: Callable[[Any], Any], data: Spec) -> Formula:
    return formula(body, 1, data.dtype)


def _reduction(ufunc: np.ufunc, averages: bool, data: Spec, **attrs: Any) -> Formula:
    axes = reductions.reduced_axes(data.ndim, attrs["axis"], attrs["exclude"])

    def body(x: Any) -> Any:
        total = ufunc.reduce(x)
        return total / reductions.reduced_count(data.shape, axes) if averages else total

    return formula(body, 1, data.dtype, axes, attrs["keepdims"])


def _pooling(data: Spec, *, pool_type: str, **attrs: Any) -> Formula:
    if pool_type != "avg" or not is_global(pooling_window(data.shape, **attrs)):
        raise Unsupported("takes the average of a whole image")
    # The shares are summed, as the sum of the values themselves could overflow.
    share, axes = 1 / math.prod(data.shape[2:]), tuple(range(2, data.ndim))
    return formula(lambda x: np.add.reduce(x * share), 1, data.dtype, axes)


def _arithmetic(op: Definition, /, *specs: Spec, **attrs: Any) -> Formula:
    def body(*inputs: Any) -> Any:
        assert op.elementwise is not None
        function, operands = op.elementwise(*inputs, **attrs)
        return Symbol(specs[0].dtype, function, operands)

    return formula(body, len(specs), specs[0].dtype)


for _name in sorted(_UNARY.keys() & unary.TABLE.keys()):
    _op, _make = unary.TABLE[_name].op, partial(_unary, _UNARY[_name])
    ELEMENTWISE[_op] = _make
    if any(x.function in TRANSCENDENTAL for x in _make(Spec((), "f")).program.instructions):
        # oneDNN's exp and tanh take 1.7 times as long. The other functions wait for memory.
        _attach(
            _op,
            _make,
            priority=BUILT_IN_PRIORITY + 1,
            slower=partial(_small_or_better_on_mkl, _name),
        )
    else:
        _attach(_op, _make, slower=_small)
_attach(reductions.sum, partial(_reduction, np.add, False), slower=_small)
_attach(reductions.mean, partial(_reduction, np.add, True), slower=_small)
_attach(reductions.max, partial(_reduction, np.maximum, False), slower=_small)
_attach(reductions.min, partial(_reduction, np.minimum, False), slower=_small)
for _op, _formula in (*FORMULAS.items(), (pooling, _pooling)):
    _attach(_op, _formula)
for _each in table.built_ins.values():
    if _each.elementwise and _each.body.__module__ in (binary.__name__, scalar.__name__):
        ELEMENTWISE[_each.operator] = partial(_arithmetic, _each)
        _attach(_each.operator, ELEMENTWISE[_each.operator])
