"""The graph attention example in PyTorch, from the same weights."""

from collections.abc import Callable

import torch
from torch.nn import functional

from examples.graph_attention import LEARNING_RATE, Graph, Layer
from opswitch import to_dense


def stepper(layers: list[Layer], graph: Graph) -> Callable[[], float]:
    """A function that makes one step on a copy of the layers, and returns the loss before it."""
    parameters = [[torch.tensor(x, requires_grad=True) for x in layer] for layer in layers]
    features, sources, targets, labels, labelled = (torch.tensor(to_dense(x)) for x in graph)
    optimizer = torch.optim.SGD([x for layer in parameters for x in layer], LEARNING_RATE)

    def layer(x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        weight, of_source, of_target = weights
        h = (x @ weight).reshape(-1, *of_source.shape)
        scores = (h * of_source).sum(-1).index_select(0, sources)
        scores = functional.leaky_relu(
            scores + (h * of_target).sum(-1).index_select(0, targets), 0.2
        )
        empty, places = h.new_zeros(h.shape[:2]), targets[:, None].expand_as(scores)
        peak = empty.scatter_reduce(0, places, scores.detach(), "amax", include_self=False)
        shares = (scores - peak.index_select(0, targets)).exp()
        shares = shares / empty.index_add(0, targets, shares).index_select(0, targets)
        messages = shares[:, :, None] * h.index_select(0, sources)
        return torch.zeros_like(h).index_add(0, targets, messages).flatten(1)

    def step() -> float:
        optimizer.zero_grad()
        scores = layer(functional.elu(layer(features, *parameters[0])), *parameters[1])
        value = functional.cross_entropy(scores[labelled], labels[labelled])
        value.backward()
        optimizer.step()
        return value.item()

    return step
