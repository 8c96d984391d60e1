"""Products, normalisations and recurrent layers, on the operators that have native kernels."""

import math
from collections.abc import Callable
from typing import Any, get_args

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opswitch.formats.onnx.nodes.shapes import padded
from opswitch.formats.onnx.nodes.table import dtype_of, in_dtype, reads, same_dtype
from opswitch.operators.arrays.reductions import argmax
from opswitch.operators.define import checks
from opswitch.operators.nn.batch_norm import batch_norm
from opswitch.operators.nn.fully_connected import fully_connected
from opswitch.operators.nn.normalization import instance_norm, layer_norm, lrn
from opswitch.operators.nn.recurrent import USUAL_FUNCTIONS, FunctionName, recurrent
from opswitch.operators.nn.softmax import log_softmax, softmax
from opswitch.operators.numpy.operands import grid_of
from opswitch.operators.primitives.transposing import transpose
from opswitch.storage import Tensor

_EPSILON = float(np.float32(1e-5))
# The defaults of alpha and beta, for the functions of a recurrent layer that take them.
_ALPHAS = {"Affine": 1, "LeakyRelu": 0.01, "ThresholdedRelu": 1, "ScaledTanh": 1, "Elu": 1}
_ALPHAS |= {"HardSigmoid": 0.2}
_BETAS = {"Affine": 0, "ScaledTanh": 1, "HardSigmoid": 0.5}
_SPELLINGS = {name.lower(): name for name in get_args(FunctionName)}


@reads("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    same_dtype(a, b)
    if type(b) is np.ndarray and b.ndim == 2 <= a.ndim and b.dtype.kind == "f":
        return fully_connected(a, transpose(b), flatten=False)
    return np.matmul(a, b)


@reads("Gemm")
def _gemm(
    a: Tensor, b: Tensor, c: Tensor = None, *, alpha: float = 1.0, beta: float = 1.0,
    transA: int = 0, transB: int = 0,
) -> Tensor:  # fmt: skip
    a, weight = a.mT if transA and a.ndim > 1 else a, b if transB else transpose(b)
    c = None if c is None or not beta else c if beta == 1 else beta * c
    if alpha == 1 and c is not None and c.shape[-1:] == weight.shape[:1] == (c.size,):
        bias = in_dtype(c if c.ndim == 1 else c.reshape(-1), a.dtype)
        return fully_connected(a, weight, bias, flatten=False)
    product = fully_connected(a, weight, flatten=False)
    product = product if alpha == 1 else alpha * product
    return in_dtype(product if c is None else product + c, a.dtype)


@reads("Einsum")
def _einsum(*operands: Tensor, equation: str) -> Tensor:
    same_dtype(*operands)
    result = np.einsum(equation.replace(" ", ""), *operands, optimize=len(operands) > 1)
    return in_dtype(result, operands[0].dtype)


reads("Det")(lambda x: np.linalg.det(x))


def _hardmax(x: Tensor, *, axis: int) -> Tensor:
    return (grid_of(x.shape)[axis] == argmax(x, axis=axis, keepdims=True)).astype(x.dtype)


def _along_an_axis(op_type: str, function: Callable[..., Tensor]) -> None:
    reads(op_type, since=13)(lambda x, *, axis=-1: function(x, axis=axis))

    @reads(op_type)
    def over_the_last_axes(x: Tensor, *, axis: int = 1) -> Tensor:
        if (axis := normalize_axis_index(axis, x.ndim)) == x.ndim - 1:
            return function(x, axis=-1)
        rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
        return function(rows, axis=-1).reshape(x.shape)


_along_an_axis("Softmax", softmax)
_along_an_axis("LogSoftmax", log_softmax)
_along_an_axis("Hardmax", _hardmax)


@reads("BatchNormalization")
def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *,
    epsilon: float = _EPSILON, momentum: float = 0.9, training_mode: int = 0, spatial: int = 1,
    outputs: int = 1,
) -> Any:  # fmt: skip
    # Without `spatial`, each element of an example has statistics of its own.
    data = x if spatial and x.ndim > 1 else x.reshape(x.shape[0], math.prod(x.shape[1:]))
    vectors = [
        each if each.ndim == 1 else each.reshape(-1) for each in (scale, bias, mean, variance)
    ]
    if not training_mode and outputs == 1:
        result = batch_norm(data, *vectors, eps=epsilon)
        return result if data is x else result.reshape(x.shape)
    others = (0, *range(2, data.ndim))
    seen, per_channel = (data.mean(others), data.var(others)), (-1, *[1] * (data.ndim - 2))
    inverse_deviation = 1 / np.sqrt(seen[1] + epsilon)
    factor = (vectors[0] * inverse_deviation).reshape(per_channel)
    result = (data - seen[0].reshape(per_channel)) * factor + vectors[1].reshape(per_channel)
    moved = [
        in_dtype(old * momentum + new * (1 - momentum), old.dtype)
        for old, new in zip(vectors[2:], seen, strict=True)
    ]
    # Before opset 14 it also gives what its gradient needs. The "variance" there is ONNX Runtime's.
    statistics = (each.reshape(mean.shape) for each in (*moved, seen[0], inverse_deviation))
    return in_dtype(result, x.dtype).reshape(x.shape), *statistics


@reads("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = _EPSILON) -> Tensor:
    return instance_norm(x, scale, bias, eps=epsilon)


@reads("LayerNormalization")
def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor = None, *, axis: int = -1, epsilon: float = _EPSILON,
    stash_type: int = 1, outputs: int = 1,
) -> Any:  # fmt: skip
    axes = tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))
    bias = np.zeros(scale.shape, scale.dtype) if bias is None else bias
    if outputs == 1 and scale.shape == bias.shape == x.shape[axes[0] :]:
        if len(axes) == 1:
            return layer_norm(x, scale, bias, eps=epsilon)
        rows = x.reshape(*x.shape[: axes[0]], scale.size)
        return layer_norm(rows, scale.reshape(-1), bias.reshape(-1), eps=epsilon).reshape(x.shape)
    centred = x - (mean := x.mean(axes, keepdims=True))
    factor = 1 / np.sqrt(np.square(centred).mean(axes, keepdims=True) + epsilon)
    statistics = (in_dtype(each, dtype_of(stash_type)) for each in (mean, factor))
    return centred * factor * scale + bias, *statistics


@reads("LpNormalization")
def _lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norms = np.linalg.vector_norm(x, axis=axis, keepdims=True, ord=p)
    return np.where(norms == 0, 0, x / norms)


@reads("LRN")
def _lrn(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    if x.ndim == 4 and size % 2:
        return lrn(x, nsize=size, alpha=alpha, beta=beta, knorm=bias)
    before, after = (min(reach, x.shape[1]) for reach in ((size - 1) // 2, size // 2))
    squares = padded(x * x, [(0, 0), (before, after), *[(0, 0)] * (x.ndim - 2)])
    total = sum(squares[:, at : at + x.shape[1]] for at in range(before + after + 1))
    return x * (bias + alpha / size * total) ** -beta


def _recurrent_layer(cell: Any) -> None:
    @reads(cell)
    def rule(
        x: Tensor, weight: Tensor, recurrence: Tensor, *others: Tensor, hidden_size: int = 0,
        direction: Any = "forward", layout: int = 0, clip: float | None = None,
        activations: Any = (), activation_alpha: Any = (), activation_beta: Any = (),
        linear_before_reset: int = 0, input_forget: int = 0,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        checks.implied("hidden_size", hidden_size or None, recurrence.shape[-1])
        rest = [*others, *[None] * (5 - len(others))]
        if layout:
            x, *rest[2:4] = (v if v is None else np.swapaxes(v, 0, 1) for v in (x, *rest[2:4]))
        usual = USUAL_FUNCTIONS[cell] * weight.shape[0]
        names, alphas, betas = (
            tuple(_SPELLINGS.get(name.lower(), name) for name in activations[: len(usual)]),
            iter(activation_alpha),
            iter(activation_beta),
        )
        functions: Any = [
            (
                name,
                next(alphas, _ALPHAS[name]) if name in _ALPHAS else 0,
                next(betas, _BETAS[name]) if name in _BETAS else 0,
            )
            for name in (() if names == usual else names)
        ]
        states, *finals = recurrent(
            x, weight, recurrence, *rest, cell=cell, direction=direction, activations=functions,
            clip=clip, linear_before_reset=bool(linear_before_reset),
            input_forget=bool(input_forget),
        )  # fmt: skip
        if layout:
            return states.transpose(2, 0, 1, 3), *(np.swapaxes(each, 0, 1) for each in finals)
        return states, *finals


for _cell in USUAL_FUNCTIONS:
    _recurrent_layer(_cell)
