"""Logistic regression on hashed text, with a million columns and nothing densified.

Each batch is CSR, the gradient of the weights is row-sparse, and the update touches only the rows
that the batch used. A step therefore takes as long with ten million columns as with ten thousand.

    python examples/logistic_regression.py [--columns N] [--steps N]
"""

import argparse
import time
from collections.abc import Iterable, Iterator

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit

import opswitch as osw
from opswitch import Tensor, ops

VOCABULARY, WORDS_PER_TEXT, BATCH_SIZE = 50_000, 40, 256
LEARNING_RATE = 2.0

Batch = tuple[Tensor, Tensor]


def batches(columns: int, count: int, seed: int = 0) -> Iterator[Batch]:
    """Made-up texts as hashed word counts, labelled 0 or 1 by the sentiment of their words."""
    language = np.random.default_rng(0)
    sentiment = language.standard_normal(VOCABULARY)
    column_of = language.integers(0, 2**62, VOCABULARY) % columns
    frequency = 1 / np.arange(10, VOCABULARY + 10)
    rng = np.random.default_rng([1, seed])
    texts = rng.choice(
        VOCABULARY, (count, BATCH_SIZE, WORDS_PER_TEXT), p=frequency / frequency.sum()
    )
    for words in texts:
        starts = np.arange(BATCH_SIZE + 1) * WORDS_PER_TEXT
        parts = np.ones(words.size, np.float32), column_of[words].ravel(), starts
        labels = sentiment[words].sum(axis=1, keepdims=True) > 0
        features = csr_array(parts, shape=(BATCH_SIZE, columns))
        features.sum_duplicates()  # Otherwise each call would tidy a copy.
        yield features, labels.astype(np.float32)


def loss(weights: Tensor, features: Tensor, labels: Tensor) -> Tensor:
    scores = ops.dot(features, weights)
    softplus = ops.activation(scores, act_type="softrelu")
    return ops.mean(ops.elemwise_sub(softplus, ops.elemwise_mul(labels, scores)))


def train(weights: Tensor, data: Iterable[Batch]) -> list[float]:
    """Update `weights` in place, and return the loss of each step."""
    loss_and_gradient = osw.value_and_grad(loss)
    losses = []
    with osw.config(fallback="error"):
        for features, labels in data:
            value, gradient = loss_and_gradient(weights, features, labels)
            ops.sgd_update(weights, gradient, lr=LEARNING_RATE)
            losses.append(float(value))
    return losses


def train_with_scipy(weights: Tensor, data: Iterable[Batch]) -> list[float]:
    """The same by hand. Its gradient is dense, so its steps grow with the number of columns."""
    losses = []
    for features, labels in data:
        scores = features @ weights
        losses.append(float(np.mean(np.logaddexp(0, scores) - labels * scores)))
        weights -= LEARNING_RATE * (features.T @ ((expit(scores) - labels) / len(labels)))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--columns", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    if min(options.columns, options.steps) < 1:
        parser.error("--columns and --steps must be at least 1")
    data = list(batches(options.columns, options.steps))
    features, labels = next(batches(options.columns, 1, seed=1))
    for name, trainer in (("opswitch", train), ("SciPy", train_with_scipy)):
        weights = np.zeros((options.columns, 1), np.float32)
        trainer(weights.copy(), data[:1])  # Loads the libraries before the clock starts.
        start = time.perf_counter()
        losses = trainer(weights, data)
        each = (time.perf_counter() - start) / options.steps
        accuracy = np.mean((features @ weights > 0) == labels)
        print(
            f"{name:>8}: loss {losses[0]:.4f} to {losses[-1]:.4f}, "
            f"{accuracy:.0%} right on new texts, {each * 1e3:.2f} ms a step"
        )


if __name__ == "__main__":
    main()
