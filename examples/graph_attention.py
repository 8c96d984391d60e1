"""Train a two-layer graph attention network: `python -m examples.graph_attention`.

The graph is made up. Each node belongs to a community, links mostly within it, and has a few words
as its features. The network learns each node's community from the labels of a tenth of the nodes.
"""

import argparse
import time
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import log_softmax

import opswitch as osw
from opswitch import Tensor

WORDS, WORDS_PER_NODE, COMMUNITIES, HEADS, WIDTH = 64, 6, 8, 4, 8
LEARNING_RATE = 1.0

Layer = tuple[Tensor, Tensor, Tensor]


class Graph(NamedTuple):
    features: Tensor
    sources: Tensor
    targets: Tensor
    labels: Tensor
    labelled: Tensor


@osw.operator(derive=True)
def gather_by_attention(h: Tensor, scores: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """Each node's mean of its neighbours' `h`, weighted by a softmax of its edges' scores."""
    peak = np.full(h.shape[:2], -np.inf, h.dtype)
    np.maximum.at(peak, targets, scores)
    weights = np.exp(scores - peak[targets])
    total = np.zeros_like(peak)
    np.add.at(total, targets, weights)
    out = np.zeros_like(h)
    np.add.at(out, targets, (weights / total[targets])[:, :, None] * h[sources])
    return out


def layer(parameters: Layer, x: Tensor, graph: Graph) -> Tensor:
    weight, of_source, of_target = parameters
    h = (x @ weight).reshape(-1, *of_source.shape)
    scores = (h * of_source).sum(-1)[graph.sources] + (h * of_target).sum(-1)[graph.targets]
    mixed = gather_by_attention(
        h, np.where(scores > 0, scores, 0.2 * scores), graph.sources, graph.targets
    )
    return mixed.reshape(len(h), -1)


def predict(layers: list[Layer], graph: Graph) -> Tensor:
    hidden = layer(layers[0], graph.features, graph)
    return layer(layers[1], np.where(hidden > 0, hidden, np.expm1(np.minimum(hidden, 0))), graph)


def loss(layers: list[Layer], graph: Graph) -> Tensor:
    scores = log_softmax(predict(layers, graph), axis=1)
    return -scores[graph.labelled, graph.labels[graph.labelled]].mean()


@osw.compile
def step(layers: list[Layer], graph: Graph) -> Tensor:
    """Update the layers in place, and return the loss before that."""
    value, gradients = osw.value_and_grad(loss)(layers, graph)
    for parameters, slopes in zip(layers, gradients, strict=True):
        for parameter, slope in zip(parameters, slopes, strict=True):
            parameter -= LEARNING_RATE * slope
    return value


def made_up_graph(nodes: int, edges: int) -> Graph:
    """Node `i` is in community `i % COMMUNITIES`, and has an edge to itself."""
    rng, every = np.random.default_rng(0), np.arange(nodes)
    labels, targets = every % COMMUNITIES, np.append(every, rng.integers(0, nodes, edges - nodes))
    peers = rng.integers(0, nodes // COMMUNITIES, edges) * COMMUNITIES + labels[targets]
    sources = np.where(rng.random(edges) < 0.8, peers, rng.integers(0, nodes, edges))
    sources[:nodes] = every
    words = rng.integers(0, WORDS, (nodes, WORDS_PER_NODE))
    words[:, 0] += labels - words[:, 0] % COMMUNITIES
    parts = np.ones(words.size, np.float32), (every.repeat(WORDS_PER_NODE), words.ravel())
    labelled = rng.choice(nodes, nodes // 10, replace=False)
    return Graph(csr_array(parts, (nodes, WORDS)), sources, targets, labels, labelled)


def new_layers() -> list[Layer]:
    rng = np.random.default_rng(1)

    def drawn(*shape: int) -> Tensor:
        return (0.3 * rng.standard_normal(shape)).astype(np.float32)

    return [
        (drawn(inputs, heads * width), drawn(heads, width), drawn(heads, width))
        for inputs, heads, width in ((WORDS, HEADS, WIDTH), (HEADS * WIDTH, 1, COMMUNITIES))
    ]


def train(layers: list[Layer], graph: Graph, steps: int) -> list[float]:
    with osw.config(fallback="error"):
        return [float(step(layers, graph)) for _ in range(steps)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=20_000)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    if options.nodes < 10 or options.steps < 1:
        parser.error("--nodes must be at least 10, and --steps at least 1")
    graph, layers = made_up_graph(options.nodes, 10 * options.nodes), new_layers()
    (first,), start = train(layers, graph, 1), time.perf_counter()
    last = train(layers, graph, options.steps)[-1]
    each = (time.perf_counter() - start) / options.steps
    accuracy = np.mean(predict(layers, graph).argmax(1) == graph.labels)
    print(f"loss {first:.4f} to {last:.4f}, {accuracy:.0%} right, {each * 1e3:.1f} ms a step")


if __name__ == "__main__":
    main()
