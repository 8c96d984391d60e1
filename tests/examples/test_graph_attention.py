import numpy as np
import pytest

import opswitch as osw
from examples import graph_attention as example
from tests.support import assert_close

GRAPH = example.made_up_graph(2000, 20_000)


def test_it_learns_the_communities_in_one_graph_with_generated_scatters():
    layers = example.new_layers()
    losses = example.train(layers, GRAPH, 80)
    assert losses[-1] < losses[0] / 4
    assert np.mean(example.predict(layers, GRAPH).argmax(1) == GRAPH.labels) > 0.75
    with osw.config(fallback="error"), osw.record() as calls:
        example.step(layers, GRAPH)
    assert not example.step.plan(layers, GRAPH).breaks
    assert {call.backend for call in calls if call.op == "_loop"} == {"llvm"}


@pytest.mark.peers
def test_it_reaches_pytorchs_loss():
    from benchmarks.torch_attention import stepper

    theirs = stepper(layers := example.new_layers(), GRAPH)
    ours = example.train(layers, GRAPH, 40)
    assert_close(np.array(ours), np.array([theirs() for _ in ours]), 1e-3)
