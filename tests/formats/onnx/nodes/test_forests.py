import numpy as np
import pytest

import opswitch as osw
from opswitch.formats.onnx.nodes import forests
from tests.formats.onnx.models import of_one_node, run_node


def ladders(depth, trees=1):
    """Each tree counts how many of 0, 1, 2... the second feature exceeds, up to `depth`."""
    rungs, leaves = [*range(depth)], [*range(depth, 2 * depth + 1)]
    tree = {
        "nodes_nodeids": rungs + leaves,
        "nodes_modes": ["BRANCH_LEQ"] * depth + ["LEAF"] * len(leaves),
        "nodes_featureids": [1] * (2 * depth + 1),
        "nodes_values": [*map(float, rungs + leaves)],
        "nodes_truenodeids": leaves[:-1] + [0] * len(leaves),
        "nodes_falsenodeids": [*rungs[1:], leaves[-1]] + [0] * len(leaves),
        "target_nodeids": leaves,
        "target_ids": [0] * len(leaves),
        "target_weights": [*map(float, range(len(leaves)))],
    }
    return {name: values * trees for name, values in tree.items()} | {
        "nodes_treeids": np.repeat(range(trees), 2 * depth + 1).tolist(),
        "target_treeids": np.repeat(range(trees), len(leaves)).tolist(),
        "n_targets": 1,
    }


def rows(count):
    return np.arange(2 * count, dtype=np.float32).reshape(count, 2)


def forest(depth, trees=1):
    return osw.load_onnx(of_one_node("TreeEnsembleRegressor", rows(1), **ladders(depth, trees)))


def regions_of(model, x):
    return [s.decision.backend for s in model.plan(x).steps if s.decision.op == "_region"]


def test_a_deep_forest_is_one_native_step_for_all_counts_of_rows():
    model = forest(2000, trees=3)
    for count in (1500, 1400, 1501, 2000):
        x = rows(count)
        np.testing.assert_array_equal(model(x), 3 * np.minimum(x[:, 1:], 2000))
    assert model.trace_count == 2 and regions_of(model, x) == ["llvm"]


def test_a_large_batch_goes_in_blocks(monkeypatch):
    monkeypatch.setattr(forests, "_MOST_PAIRS", 1000)
    monkeypatch.setattr(forests, "_PAIRS_IN_A_BLOCK", 640)
    model = forest(9, trees=10)
    for count in (130, 128, 1001):
        x = rows(count)[::-1]
        np.testing.assert_array_equal(model(x), 10 * np.minimum(x[:, 1:], 9))
    assert regions_of(model, x) == ["llvm"]


def test_a_forest_runs_without_generated_code():
    with osw.config(llvm=False):
        assert forest(4)(rows(3)).tolist() == [[1], [3], [4]]


def test_a_forest_is_saved(tmp_path):
    osw.save_onnx(forest(4), tmp_path / "forest.onnx")
    assert osw.load_onnx(tmp_path / "forest.onnx")(rows(3)).tolist() == [[1], [3], [4]]


@pytest.mark.parametrize(
    ("change", "clue"),
    [
        ({"nodes_falsenodeids": [1, 0, 0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [2, 7, 0, 0, 0]}, "tree 0 has no node 7"),
        ({"target_treeids": [0, 0, 4]}, "tree 4 has no node 4"),
        ({"target_ids": [0, -1, 0]}, "'target_ids' must be from 0 to 0"),
        ({"nodes_featureids": [0, 2, 0, 0, 0]}, "from 0 to 2, and a row has 2"),
        ({"nodes_featureids": [0, -1, 0, 0, 0]}, "from -1 to 0"),
        ({"nodes_values": [0.0]}, "an entry for every node"),
        ({"nodes_truenodeids": [2]}, "an entry for every node"),
        ({"nodes_modes": ["BRANCH"] * 5}, "cannot be 'BRANCH'"),
    ],
)
def test_a_malformed_forest_is_refused(change, clue):
    with pytest.raises(osw.OpswitchError, match=clue):
        run_node("TreeEnsembleRegressor", rows(2), **ladders(2) | change)
