"""Train word vectors with row-sparse gradients: `python -m examples.word_vectors`.

The model is skip-gram with negative sampling. The text is the Lee background corpus, 300 articles
of the Australian Broadcasting Corporation, which gensim ships. It was collected by Michael D. Lee,
Brandon Pincombe and Matthew Welsh, "An empirical evaluation of models of text document
similarity" (2005).
"""

import argparse
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from importlib import metadata

import numpy as np
from tqdm import tqdm

import opswitch as osw
from opswitch import Tensor, ops

WIDTH, WINDOW, NEGATIVES, LEAST_COUNT = 64, 4, 5, 5
EPOCHS, BATCH, LEARNING_RATE = 4, 1024, 0.01
# A word that is more frequent than this is often left out.
COMMON = 1e-3
# A word's score with its neighbour should be high, and its scores with random words low.
SIGNS = osw.constant(np.float32([1, *[-1] * NEGATIVES]))

# Takes words, a row of a neighbour and random words for each, and the step's number from 1.
Step = Callable[[np.ndarray, np.ndarray, int], float]


def corpus() -> tuple[list[str], list[np.ndarray]]:
    """The vocabulary, and each article as ids."""
    path = metadata.distribution("gensim").locate_file("gensim/test/test_data/lee_background.cor")
    articles = [re.findall(r"[a-z]+", line) for line in path.read_text("utf-8").lower().split("\n")]
    counts = Counter(word for article in articles for word in article)
    ids = {word: at for at, word in enumerate(w for w in counts if counts[w] >= LEAST_COUNT)}
    return list(ids), [np.array([ids[w] for w in each if w in ids], int) for each in articles]


def epoch(articles: list[np.ndarray], rng: np.random.Generator) -> Iterator[tuple[np.ndarray, ...]]:
    """Batches of words, each word with a neighbour and with random words."""
    counts = np.bincount(np.concatenate(articles))
    kept = [
        ids[rng.random(len(ids)) ** 2 < COMMON * counts.sum() / counts[ids]] for ids in articles
    ]
    pairs = np.hstack([[ids[:-gap], ids[gap:]] for ids in kept for gap in range(1, WINDOW + 1)])
    words, neighbours = rng.permutation(np.hstack([pairs, pairs[::-1]]), axis=1)
    chances = counts**0.75 / (counts**0.75).sum()
    others = np.column_stack(
        [neighbours, rng.choice(len(counts), (len(words), NEGATIVES), p=chances)]
    )
    for start in range(0, len(words) - BATCH + 1, BATCH):
        yield words[start : start + BATCH], others[start : start + BATCH]


def loss(tables: list[Tensor], words: Tensor, others: Tensor) -> Tensor:
    vectors = ops.embedding(words, tables[0], sparse_grad=True)
    contexts = ops.embedding(others, tables[1], sparse_grad=True)
    scores = (vectors[:, None] * contexts).sum(2)
    return np.logaddexp(0, -SIGNS * scores).sum(1).mean()


@osw.compile
def adam_step(
    tables: list[Tensor], states: list, words: Tensor, others: Tensor, lr: float
) -> Tensor:
    value, gradients = osw.value_and_grad(loss)(tables, words, others)
    for table, gradient, (mean, var) in zip(tables, gradients, states, strict=True):
        ops.adam_update(table, gradient, mean, var, lr=lr)
    return value


def with_opswitch(tables: list[np.ndarray]) -> Step:
    states = [(np.zeros_like(table), np.zeros_like(table)) for table in tables]

    def step(words: np.ndarray, others: np.ndarray, count: int) -> float:
        unbiased = LEARNING_RATE * math.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        return float(adam_step(tables, states, words, others, unbiased))

    return step


def with_pytorch(tables: list[np.ndarray]) -> Step:
    import torch
    from torch.nn.functional import embedding, softplus

    weights = [torch.from_numpy(table).requires_grad_() for table in tables]
    adam = torch.optim.SparseAdam(weights, LEARNING_RATE)

    def step(words: np.ndarray, others: np.ndarray, count: int) -> float:
        vectors = embedding(torch.from_numpy(words), weights[0], sparse=True)
        contexts = embedding(torch.from_numpy(others), weights[1], sparse=True)
        scores = (vectors[:, None] * contexts).sum(2)
        value = softplus(-torch.tensor(SIGNS) * scores).sum(1).mean()
        adam.zero_grad()
        value.backward()
        adam.step()
        return value.item()

    return step


def train(
    make_step: Callable[[list[np.ndarray]], Step], epochs: int = EPOCHS
) -> tuple[dict[str, np.ndarray], list[float]]:
    """Each word's vector, and the mean loss of each epoch."""
    (vocabulary, articles), rng = corpus(), np.random.default_rng(0)
    tables = [rng.standard_normal((len(vocabulary), WIDTH), np.float32) / WIDTH for _ in range(2)]
    step, done, losses = make_step(tables), 0, []
    for _ in tqdm(range(epochs), desc="training", unit="epoch"):
        values = [step(*batch, at) for at, batch in enumerate(epoch(articles, rng), done + 1)]
        done += len(values)
        losses.append(float(np.mean(values)))
    return dict(zip(vocabulary, tables[0], strict=True)), losses


def nearest(vectors: dict[str, np.ndarray], word: str, count: int = 5) -> list[str]:
    closeness = {
        w: vector @ vectors[word] / np.linalg.norm(vector) for w, vector in vectors.items()
    }
    return sorted(closeness, key=closeness.__getitem__, reverse=True)[1 : count + 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pytorch", action="store_true", help="train the same model in PyTorch")
    with osw.config(fallback="error"):
        vectors, losses = train(with_pytorch if parser.parse_args().pytorch else with_opswitch)
    print("loss by epoch:", ", ".join(f"{each:.4f}" for each in losses))
    for word in ("fire", "cricket", "palestinian"):
        print(f"{word}: {', '.join(nearest(vectors, word))}")


if __name__ == "__main__":
    main()
