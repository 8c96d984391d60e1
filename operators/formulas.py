"""Operators as the programs of loops, so that a kernel can be generated and a loop take them in."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from opswitch.dispatch.operator import Operator
from opswitch.operators.activation import activation, fixed_slope, leaky_relu
from opswitch.operators.checks import DType
from opswitch.operators.loop import Loop, Reduce
from opswitch.operators.nonlinearities import NONLINEARITIES
from opswitch.operators.normalization import layer_norm
from opswitch.operators.softmax import log_softmax, softmax
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Shape, Spec
from opswitch.storage.lengths import is_free


class Formula(NamedTuple):
    """The program takes the inputs, and then the numbers: arrays without axes, or free lengths."""

    program: Loop
    numbers: Sequence[Any]


class Symbol(NDArrayOperatorsMixin):
    """Stands for an array of floats, and records the element-wise functions of it."""

    def __init__(self, dtype: DType, function: Any = None, operands: Sequence[Any] = ()) -> None:
        self.dtype, self.function, self.operands = dtype, function, operands

    def call(self, function: Any, *others: Any) -> "Symbol":
        return Symbol(self.dtype, function, (self, *others))

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **_: Any) -> "Symbol":
        return Symbol(self.dtype, Reduce(ufunc) if method == "reduce" else ufunc, operands)

    def __array_function__(self, function: Any, _: Any, operands: Any, __: Any) -> "Symbol":
        return Symbol(self.dtype, function, operands)


def formula(
    body: Callable[..., Any], count: int, dtype: DType, axes: Shape = (), keepdims: bool = True
) -> Formula:
    """`body` takes `count` symbols, and gives one or a tuple. `ufunc.reduce` is along `axes`."""
    inputs, numbers = [Symbol(dtype) for _ in range(count)], []
    steps: dict[int, tuple[Symbol, list[Symbol]]] = {}

    def visit(value: Any) -> Symbol:
        if type(value) is not Symbol:
            with np.errstate(over="ignore"):
                numbers.append(value if is_free(value) else np.array(value, dtype))
            inputs.append(Symbol(dtype))
            return inputs[-1]
        if value.function and id(value) not in steps:
            steps[id(value)] = value, [*map(visit, value.operands)]
        return value

    results = body(*inputs)
    results = [*map(visit, results if type(results) is tuple else [results])]
    at = {key: number for number, key in enumerate((*map(id, inputs), *steps))}
    instructions = [
        (
            each.function,
            [at[id(x)] for x in operands],
            bool if each.function in _COMPARISONS else dtype,
        )
        for each, operands in steps.values()
    ]
    outputs = [at[id(each)] for each in results]
    return Formula(Loop(len(inputs), instructions, outputs, axes=axes, keepdims=keepdims), numbers)


_COMPARISONS = np.greater, np.greater_equal, np.less, np.less_equal


def _activation(
    data: Spec, gamma: Spec | None = None, *, act_type: str, **slopes: float
) -> Formula:
    if gamma is not None:
        raise Unsupported("takes no slopes")
    slope = fixed_slope(act_type, **slopes) if slopes else 0
    return formula(lambda x: NONLINEARITIES[act_type].function(x, slope), 1, data.dtype)


def _softmax(finish: Callable[..., Any]) -> Callable[..., Formula]:
    def make(data: Spec, *, axis: int, temperature: float | None) -> Formula:
        def body(x: Any) -> Any:
            shifted = x - np.maximum.reduce(x)
            shifted = shifted if temperature is None else shifted / temperature
            return finish(shifted, powers := np.exp(shifted), np.add.reduce(powers))

        return formula(body, 1, data.dtype, (axis % data.ndim,))

    return make


def _layer_norm(data: Spec, *_: Spec, axis: int, eps: float) -> Formula:
    if axis % data.ndim != data.ndim - 1:
        raise Unsupported("takes the last axis")

    def body(x: Any, gamma: Any, beta: Any) -> Any:
        centred = x - np.add.reduce(x).call(np.divide, data.shape[-1])
        variance = np.add.reduce(np.square(centred)).call(np.divide, data.shape[-1])
        return centred * np.reciprocal(np.sqrt(variance + eps)) * gamma + beta

    return formula(body, 3, data.dtype, (data.ndim - 1,))


#: Each takes Specs of floats and the attributes, or raises `Unsupported`.
FORMULAS: dict[Operator[..., Any], Callable[..., Formula]] = {
    activation: _activation,
    leaky_relu: _activation,
    softmax: _softmax(lambda shifted, powers, total: powers / total),
    log_softmax: _softmax(lambda shifted, powers, total: shifted - np.log(total)),
    layer_norm: _layer_norm,
}
