"""Formulas of the kind that users write. Each takes the array module, and then its arrays."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

import opswitch as osw

SHAPE = (1024, 1024)
# The shape of each parameter that is not a whole matrix, by its name.
_SHAPES = {"gain": (1024,), "bias": (1024,), "cos": (1024, 512), "sin": (1024, 512)}


def soft_threshold(xp, x):
    return xp.sign(x) * xp.maximum(xp.abs(x) - 0.5, 0)


def gelu_by_tanh(xp, x):
    return 0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def mish(xp, x):
    return x * xp.tanh(xp.log1p(xp.exp(x)))


def swiglu(xp, x, gate):
    return x * gate / (1 + xp.exp(-gate))


def huber(xp, x, target):
    error = xp.abs(x - target)
    return xp.where(error < 1, 0.5 * error**2, error - 0.5)


def snake(xp, x):
    return x + xp.sin(2 * x) ** 2 / 2


def row_softmax(xp, x):
    e = xp.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def rms_norm(xp, x, gain):
    return gain * x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def logsumexp(xp, x):
    top = x.max(axis=-1)
    return top + xp.log(xp.exp(x - top[:, None]).sum(axis=-1))


def row_layer_norm(xp, x, gain, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    return gain * centred / xp.sqrt(x.var(axis=-1, keepdims=True) + 1e-5) + bias


def rotary_embedding(xp, x, cos, sin):
    a, b = xp.split(x, 2, axis=-1)
    return xp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def geglu_on_halves(xp, x):
    half = x.shape[-1] // 2
    return x[:, :half] * gelu_by_tanh(xp, x[:, half:])


def laplacian(xp, x):
    return x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2] - 4 * x[1:-1, 1:-1]


FORMULAS: dict[str, Callable[..., Any]] = {
    formula.__name__: formula
    for formula in (
        *(soft_threshold, gelu_by_tanh, mish, swiglu, huber, snake),
        *(row_softmax, rms_norm, logsumexp, row_layer_norm),
        *(rotary_embedding, geglu_on_halves, laplacian),
    )
}


def _inputs(name: str) -> list[str]:
    return list(inspect.signature(FORMULAS[name]).parameters)[1:]


def arguments(name: str) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(_SHAPES.get(each, SHAPE), np.float32) for each in _inputs(name)]


@cache
def as_operator(name: str) -> Callable[..., Any]:
    """Register a formula as its author would: with one `Tensor` parameter for each array."""
    formula = partial(FORMULAS[name], np)

    def body(*arrays):
        return formula(*arrays)

    body.__name__ = body.__qualname__ = name
    body.__annotations__ = dict.fromkeys([*_inputs(name), "return"], osw.Tensor)
    body.__signature__ = inspect.signature(formula)
    return osw.operator(derive=True)(body)
