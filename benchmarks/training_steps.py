"""Whole training steps, each for opswitch and its peers: a factorization and a perceptron.

A step returns the arrays that it has updated.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional

import opswitch as osw
from opswitch import ops

Step = Callable[[], list[Any]]

FACTORS, RATINGS, ADAM_RATE = 64, 4096, 0.01
SGD_RATE = 0.01

one_graph = partial(osw.compile, fullgraph=True)


def _tables(rows: int) -> list[np.ndarray]:
    tables = np.random.default_rng(0).random((2, rows, FACTORS), np.float32)
    tables -= 0.5
    return list(tables)


def _ratings(rows: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Users, items and ratings. The batches together touch far more rows than a cache holds."""
    rng = np.random.default_rng(1)
    users, items = rng.integers(rows, size=(2, 256, RATINGS))
    return itertools.cycle(zip(users, items, rng.random(users.shape, np.float32), strict=True))


def _squared_error(tables: list, users: Any, items: Any, ratings: Any) -> Any:
    left = ops.embedding(users, tables[0], sparse_grad=True)
    right = ops.embedding(items, tables[1], sparse_grad=True)
    return np.mean(((left * right).sum(1) - ratings) ** 2)


def our_factorization(rows: int) -> Step:
    tables, batches, counts = _tables(rows), _ratings(rows), itertools.count(1)
    states = [[np.zeros_like(table) for _ in range(2)] for table in tables]

    @one_graph
    def update(tables: list, states: list, batch: tuple, lr: float) -> Any:
        value, gradients = osw.value_and_grad(_squared_error)(tables, *batch)
        for table, gradient, state in zip(tables, gradients, states, strict=True):
            ops.adam_update(table, gradient, *state, lr=lr)
        return value

    def step() -> list[Any]:
        count = next(counts)
        unbiased = ADAM_RATE * math.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        update(tables, states, next(batches), unbiased)
        return tables

    return step


def torch_factorization(rows: int) -> Step:
    tables, batches = _tables(rows), _ratings(rows)
    weights = [torch.from_numpy(table).requires_grad_() for table in tables]
    adam = torch.optim.SparseAdam(weights, ADAM_RATE)

    def step() -> list[Any]:
        users, items, ratings = map(torch.from_numpy, next(batches))
        left = functional.embedding(users, weights[0], sparse=True)
        right = functional.embedding(items, weights[1], sparse=True)
        adam.zero_grad()
        functional.mse_loss((left * right).sum(1), ratings).backward()
        adam.step()
        return tables

    return step


def _perceptron(
    layers: Sequence[int], batch: int
) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """The weights and biases in turn, a batch, and its labels."""
    rng, parameters = np.random.default_rng(0), []
    for inputs, outputs in itertools.pairwise(layers):
        parameters.append(rng.standard_normal((inputs, outputs), np.float32) / math.sqrt(inputs))
        parameters.append(np.zeros(outputs, np.float32))
    images = rng.standard_normal((batch, layers[0]), np.float32)
    return parameters, images, rng.integers(layers[-1], size=batch)


def _cross_entropy(parameters: list, x: Any, labels: Any, xp: Any = np) -> Any:
    for weight, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
        x = xp.maximum(x @ weight + bias, 0)
    scores = x @ parameters[-2] + parameters[-1]
    scores = scores - scores.max(1, keepdims=True)
    return xp.mean(xp.log(xp.exp(scores).sum(1)) - scores[xp.arange(len(x)), labels])


def our_perceptron(layers: Sequence[int], batch: int) -> Step:
    @one_graph
    def update(parameters: list, x: Any, labels: Any) -> Any:
        value, gradients = osw.value_and_grad(_cross_entropy)(parameters, x, labels)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter -= SGD_RATE * gradient
        return value

    problem = _perceptron(layers, batch)

    def step() -> list[Any]:
        update(*problem)
        return problem[0]

    return step


def jax_perceptron(layers: Sequence[int], batch: int) -> Step:
    def update(parameters: list, x: Any, labels: Any) -> Any:
        value, gradients = jax.value_and_grad(_cross_entropy)(parameters, x, labels, jax.numpy)
        return value, [p - SGD_RATE * g for p, g in zip(parameters, gradients, strict=True)]

    (parameters, *examples), jitted = (
        jax.device_put(_perceptron(layers, batch)),
        jax.jit(update, donate_argnums=0),
    )

    def step() -> list[Any]:
        parameters[:] = jax.block_until_ready(jitted(parameters, *examples))[1]
        return parameters

    return step


def torch_perceptron(layers: Sequence[int], batch: int) -> Step:
    arrays, *examples = _perceptron(layers, batch)
    parameters = [torch.from_numpy(each).requires_grad_() for each in arrays]
    (images, labels), sgd = map(torch.from_numpy, examples), torch.optim.SGD(parameters, SGD_RATE)

    def step() -> list[Any]:
        x = images
        for weight, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
            x = torch.addmm(bias, x, weight).relu_()
        sgd.zero_grad()
        functional.cross_entropy(torch.addmm(parameters[-1], x, parameters[-2]), labels).backward()
        sgd.step()
        return arrays

    return step
