"""Scatters, scans and sparse values as `derive=True` operators, and a graph network's step."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import opswitch as osw
from benchmarks import torch_attention
from benchmarks.irregular_peers import PEERS
from benchmarks.timing import Figure, Result, geometric_mean, race, require_agreement
from examples import graph_attention
from tests.graph.derivation.irregular import ORDERS, Call, calls

BRIEF: dict[str, Any] = {"rounds": 9, "burst": 0.02, "rest": 0.02}
ON_EDGES = ("segment_sum", "segment_max", "edge_softmax", "edge_scores", "graph_convolution")
SMALLEST_TIMED = 100e-6


def _with_gradient(op: Callable[..., Any], a: Any, b: Any, rows: Any, columns: Any, dy: Any) -> Any:
    y, pullback = osw.vjp(lambda a, b: op(a, b, rows, columns), a, b)
    return y, *pullback(dy)


def _against_peers(name: str, call: Call, order: str) -> Result:
    ours, inputs, work = call.operator(), call.inputs, f"`{name}`"
    if name == "edge_scores":
        inputs, work = (*inputs, ours(*inputs)), f"{work} and its gradient"
        ours = osw.compile(partial(_with_gradient, ours), fullgraph=True)
    peers = {who: peer(*inputs, **call.attributes) for who, peer in PEERS[name].items()}
    work += f", {order}" * (name in ON_EDGES)
    return race(work, partial(ours, *inputs, **call.attributes), peers, **BRIEF)


def _against_bodies() -> Result:
    """A body is written for dense arrays, and runs on SciPy's only by luck."""
    rows = []
    for scale in (0.01, 0.03, 0.1, 0.3, 1):
        for name, call in calls(scale).items():
            if osw.stype(call.inputs[0]) == "default":
                ours, body = (
                    partial(each, *call.inputs, **call.attributes)
                    for each in (call.operator(), call.body)
                )
                work = (
                    f"The worst against its own body, from 100 µs: `{name}` at {scale} of its size"
                )
                rows.append(race(work, ours, {"NumPy": body}, rounds=7))
    return max((x for x in rows if x.theirs >= SMALLEST_TIMED), key=lambda row: row.ratio)


def _graph_attention() -> Result:
    graph = graph_attention.made_up_graph(20_000, 200_000)
    graph, layers = graph._replace(features=graph.features.toarray()), graph_attention.new_layers()
    theirs = torch_attention.stepper(layers, graph)
    losses = graph_attention.train(layers, graph, 20), [theirs() for _ in range(20)]
    require_agreement("graph attention", *map(np.array, losses))
    work = "A step of a graph attention network, 20,000 nodes and 200,000 edges"
    ours = partial(graph_attention.step, layers, graph)
    return race(work, ours, {"PyTorch": theirs}, tolerance=None, **BRIEF)


def run() -> Iterator[Result | Figure]:
    rows = []
    for order in ORDERS:
        for name, call in calls(order=order).items():
            if name in ON_EDGES or order == ORDERS[0]:
                rows.append(_against_peers(name, call, order))
                yield rows[-1]
    yield geometric_mean(f"These {len(rows)} irregular operators, geometric mean", rows)
    yield _against_bodies()
    yield _graph_attention()
