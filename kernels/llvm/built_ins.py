"""Generated kernels for the unary operators and the reductions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opswitch.dispatch.operator import Operator
from opswitch.dispatch.settings import current_flags
from opswitch.kernels.llvm.kernel import prepare
from opswitch.kernels.mkl.functions import VML
from opswitch.kernels.mkl.library import mkl
from opswitch.kernels.mkl.vector_math import loses
from opswitch.operators import reductions, unary
from opswitch.operators.loop import Loop, Reduce
from opswitch.operators.loop_functions import EXACT, TRANSCENDENTAL, Function
from opswitch.operators.summation import Axes
from opswitch.registry import backends
from opswitch.registry.records import BUILT_IN_PRIORITY, Objection, Prepared
from opswitch.storage import Spec

# Loading llvmlite and compiling take a tenth of a second, which only a large call repays.
_LARGE = 1 << 19
# Where MKL's generic code beats NumPy, there is less to gain.
_LARGE_BESIDE_MKL = 1 << 20

# Each instruction's function and operands, with the numbers that follow the one input.
Formula = tuple[list[tuple[Function, list[int]]], list[float]]

_FORMULAS: dict[str, Formula] = {
    **{each.__name__: ([(each, [0])], []) for each in EXACT | TRANSCENDENTAL},
    "abs": ([(np.absolute, [0])], []),
    "relu": ([(np.maximum, [0, 1])], [0]),
    "rsqrt": ([(np.sqrt, [0]), (np.reciprocal, [1])], []),
    # As SciPy computes it, which gives 0 where the exact result is subnormal.
    "sigmoid": ([(np.negative, [0]), (np.exp, [2]), (np.add, [3, 1]), (np.reciprocal, [4])], [1]),
}


def _not_float(data: Spec, **attrs: Any) -> str | None:
    if data.dtype.char not in "fd":
        return f"takes float32 or float64, not {data.dtype}"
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


def _prepare(formula: Formula, data: Spec, axes: Axes = (), keepdims: bool = True) -> Prepared:
    steps, numbers = formula
    instructions = [(function, operands, data.dtype) for function, operands in steps]
    last = len(numbers) + len(steps)
    program = Loop(1 + len(numbers), instructions, [last], axes=axes, keepdims=keepdims)
    return prepare(program, [data], [np.array(number, data.dtype) for number in numbers])


def _reduction(ufunc: np.ufunc, data: Spec, averages: bool = False, **attrs: Any) -> Prepared:
    axes = reductions.reduced_axes(data.ndim, attrs["axis"], attrs["exclude"])
    formula: Formula = [(Reduce(ufunc), [0])], []
    if averages:
        formula = [*formula[0], (np.divide, [2, 1])], [reductions.reduced_count(data.shape, axes)]
    return _prepare(formula, data, axes, attrs["keepdims"])


def _attach(
    op: Operator[..., Any],
    kernel: Callable[..., Prepared],
    priority: float = BUILT_IN_PRIORITY - 2,
    slower: Objection = _small,
) -> None:
    """By default it takes only the calls that oneDNN and MKL have declined."""
    op.fcompute(
        kernel,
        name=f"llvm_{op.name}",
        backend="llvm",
        priority=priority,
        prepared=True,
        unless=_not_float,
        slower=slower,
    )


for _name in sorted(_FORMULAS.keys() & unary.TABLE.keys()):
    _op, _kernel = unary.TABLE[_name].op, partial(_prepare, _FORMULAS[_name])
    if any(function in TRANSCENDENTAL for function, _ in _FORMULAS[_name][0]):
        # oneDNN's exp and tanh take 1.7 times as long. The other functions wait for memory.
        _attach(_op, _kernel, BUILT_IN_PRIORITY + 1, partial(_small_or_better_on_mkl, _name))
    else:
        _attach(_op, _kernel)
_attach(reductions.sum, partial(_reduction, np.add))
_attach(reductions.max, partial(_reduction, np.maximum))
_attach(reductions.min, partial(_reduction, np.minimum))
_attach(reductions.mean, partial(_reduction, np.add, averages=True))
