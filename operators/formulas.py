"""Operators as the programs of loops, so that a kernel can be generated and a loop take them in."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from opswitch.dispatch.operator import Operator
from opswitch.operators.activation import activation, fixed_slope, leaky_relu
from opswitch.operators.checks import DType
from opswitch.operators.loop import Loop, Reduce
from opswitch.operators.normalization import layer_norm
from opswitch.operators.softmax import log_softmax, softmax
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Shape, Spec

_SUM, _LARGEST = Reduce(np.add), Reduce(np.maximum)


class Formula(NamedTuple):
    """The program takes the operator's inputs, and then the numbers."""

    program: Loop
    numbers: Sequence[Any] = ()


class _Value:
    """Records the calls on it. Any other operand is a number."""

    def __init__(self, function: Any = None, *operands: Any) -> None:
        self.function, self.operands = function, operands

    def __array_ufunc__(self, ufunc: np.ufunc, _: str, *operands: Any) -> "_Value":
        return _Value(ufunc, *operands)


def formula(
    body: Callable[..., Any], count: int, dtype: DType, axes: Shape = (), keepdims: bool = True
) -> Formula:
    """`body` takes `count` inputs, and combines them with ufuncs and `call`, all in `dtype`."""
    inputs = [_Value() for _ in range(count)]
    numbers: list[Any] = []
    steps: dict[_Value, list[Any]] = {}

    def visit(value: Any) -> Any:
        if type(value) is not _Value:
            numbers.append(value)
            inputs.append(value := _Value())
        elif value.function and value not in steps:
            steps[value] = [*map(visit, value.operands)]
        return value

    result = visit(body(*inputs))
    at = {value: number for number, value in enumerate((*inputs, *steps))}
    instructions = [(x.function, [at[each] for each in steps[x]], dtype) for x in steps]
    program = Loop(len(inputs), instructions, [at[result]], axes=axes, keepdims=keepdims)
    return Formula(program, numbers)


call: Callable[..., Any] = _Value


def _leaky(x: Any, slope: Any, *_: Any) -> Any:
    return call(np.where, np.greater(x, 0), x, np.multiply(x, slope))


def _elu(x: Any, slope: float, *_: Any) -> Any:
    return call(np.where, np.greater(x, 0), x, np.multiply(np.expm1(np.minimum(x, 0)), slope))


#: Each takes the argument, and then the slope or the two ends of the range.
ACTIVATIONS: dict[str | None, Callable[..., Any]] = {
    None: lambda x, *_: x,
    "relu": lambda x, *_: np.maximum(x, 0),
    "clip": partial(call, np.clip),
    "sigmoid": lambda x, *_: special.expit(x),
    "tanh": lambda x, *_: np.tanh(x),
    "softrelu": lambda x, *_: np.logaddexp(x, 0),
    "elu": _elu,
    # The floor turns -inf * 0 into the limit, 0.
    "gelu": lambda x, *_: np.multiply(np.maximum(x, -1e30), special.ndtr(x)),
    **dict.fromkeys(("leaky", "prelu", "rrelu"), _leaky),
}


def activation_of(kind: str | None) -> Callable[..., Any]:
    if kind not in ACTIVATIONS:
        raise Unsupported(f"has no {kind}")
    return ACTIVATIONS[kind]


def _activation(
    data: Spec, gamma: Spec | None = None, *, act_type: str, **slopes: float
) -> Formula:
    if gamma is not None:
        raise Unsupported("takes no slopes")
    slope = fixed_slope(act_type, **slopes) if slopes else 0
    return formula(lambda x: activation_of(act_type)(x, slope), 1, data.dtype)


def _softmax(finish: Callable[..., Any]) -> Callable[..., Formula]:
    def make(data: Spec, *, axis: int, temperature: float | None) -> Formula:
        def body(x: Any) -> Any:
            shifted = np.subtract(x, call(_LARGEST, x))
            shifted = shifted if temperature is None else np.divide(shifted, temperature)
            return finish(shifted, powers := np.exp(shifted), call(_SUM, powers))

        return formula(body, 1, data.dtype, (axis % data.ndim,))

    return make


def _layer_norm(data: Spec, *_: Spec, axis: int, eps: float) -> Formula:
    if axis % data.ndim != data.ndim - 1:
        raise Unsupported("takes the last axis")

    def body(x: Any, gamma: Any, beta: Any) -> Any:
        centred = np.subtract(x, np.divide(call(_SUM, x), data.shape[-1]))
        variance = np.divide(call(_SUM, np.square(centred)), data.shape[-1])
        scale = np.reciprocal(np.sqrt(np.add(variance, eps)))
        return np.add(np.multiply(np.multiply(centred, scale), gamma), beta)

    return formula(body, 3, data.dtype, (data.ndim - 1,))


#: Each takes Specs of floats and the attributes, or raises `Unsupported`.
FORMULAS: dict[Operator[..., Any], Callable[..., Formula]] = {
    activation: _activation,
    leaky_relu: _activation,
    softmax: _softmax(lambda shifted, powers, total: np.divide(powers, total)),
    log_softmax: _softmax(lambda shifted, powers, total: np.subtract(shifted, np.log(total))),
    layer_norm: _layer_norm,
}
