"""Walking the trees of TreeEnsemble, TreeEnsembleRegressor and TreeEnsembleClassifier."""

from collections.abc import Mapping
from functools import reduce
from itertools import takewhile
from typing import Any

import numpy as np

from opswitch.operators.primitives.calls import NumPyCall, Operand, numpy_call
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Array, Spec, Tensor
from opswitch.storage.spec import require_memory

# Whether each kind of branch holds for a value below its threshold, at it, above it, and for NaN.
_OUTCOMES = {
    "BRANCH_LEQ": (1, 1, 0, 0), "BRANCH_LT": (1, 0, 0, 0), "BRANCH_GTE": (0, 1, 1, 0),
    "BRANCH_GT": (0, 0, 1, 0), "BRANCH_EQ": (0, 1, 0, 0), "BRANCH_NEQ": (1, 0, 1, 1),
    "LEAF": (0, 0, 0, 0),
}  # fmt: skip
# The kinds of branch as TreeEnsemble numbers them. The last tests for one of several values.
_NUMBERED = (*list(_OUTCOMES)[:6], "BRANCH_MEMBER")
# How the trees' scores combine, and what a leaf counts as where it has no score.
_AGGREGATES = {
    "SUM": (np.add, 0), "AVERAGE": (np.add, 0), "MIN": (np.minimum, np.inf),
    "MAX": (np.maximum, -np.inf),
}  # fmt: skip


class Forest:
    """`given` are a node's attributes. `kind` starts the names of those that score the leaves."""

    def __init__(
        self, given: Mapping[str, Any], kind: str, width: int, aggregate: str = "SUM"
    ) -> None:
        def numbers(name: str) -> Array:
            return np.array(given.get(f"{name}_as_tensor", given.get(name, ())), np.float64)

        trees = given["nodes_treeids"]
        places = {x: at for at, x in enumerate(zip(trees, given["nodes_nodeids"], strict=True))}
        self._is_branch = np.array(given["nodes_modes"]) != "LEAF"
        children = [
            [
                places[tree, child] if is_branch else 0
                for tree, child, is_branch in zip(trees, given[name], self._is_branch, strict=True)
            ]
            for name in ("nodes_falsenodeids", "nodes_truenodeids")
        ]
        holds = np.array([_OUTCOMES[mode] for mode in given["nodes_modes"]], bool)
        holds[:, 3] |= np.array(given.get("nodes_missing_value_tracks_true") or 0, bool)
        self._next = np.where(holds.T, children[1], children[0])
        self._roots = given.get("tree_roots") or np.unique(trees, return_index=True)[1]
        self._features = np.array(given["nodes_featureids"])
        self._thresholds = numbers("nodes_values")
        leaves = zip(given[f"{kind}_treeids"], given[f"{kind}_nodeids"], strict=True)
        cells = np.array([places[leaf] for leaf in leaves]), np.array(given[f"{kind}_ids"])
        self.weights, self.scored = numbers(f"{kind}_weights"), np.unique(cells[1])
        self.base, self._width = numbers("base_values"), width
        self._combine, self._neutral = _AGGREGATES[aggregate]
        self._divisor = len(self._roots) if aggregate == "AVERAGE" else 1
        require_memory(Spec((len(trees), width), np.float64))
        self._table = np.full((len(trees), width), self._neutral, np.float64)
        self._combine.at(self._table, cells, self.weights)

    def scores(self, x: Tensor) -> Tensor:
        call = NumPyCall(self._evaluated, (Operand(0),), {})
        return numpy_call(x, calls=[call], results=[Spec((x.shape[0], self._width), x.dtype)])[0]

    def _leaves(self, x: Array, root: int) -> Array:
        nodes, rows = np.full(len(x), root), np.arange(len(x))
        for _ in self._features:
            if not len(rows := rows[self._is_branch[nodes[rows]]]):
                return nodes
            at = nodes[rows]
            values, edges = x[rows, self._features[at]], self._thresholds[at]
            outcomes = np.where(np.isnan(values), 3, 1 * (values >= edges) + (values > edges))
            nodes[rows] = self._next[outcomes, at]
        raise InvalidValue("the branches of a tree form a cycle")

    def _evaluated(self, x: Array) -> Array:
        total = reduce(self._combine, (self._table[self._leaves(x, root)] for root in self._roots))
        total = np.where(total == self._neutral, 0, total) / self._divisor
        return (total + self.base if self.base.size else total).astype(x.dtype)


def in_older_form(given: Mapping[str, Any]) -> dict[str, Any]:
    """TreeEnsemble's attributes, with the branches and then the leaves numbered as one tree."""
    count, leaves = len(given["nodes_featureids"]), len(given["leaf_targetids"])
    children = (
        np.add(given[f"nodes_{side}nodeids"], count * np.array(given[f"nodes_{side}leafs"]))
        for side in ("true", "false")
    )
    nodes = [
        *zip(
            [_NUMBERED[mode] for mode in given["nodes_modes"]], given["nodes_featureids"],
            given["nodes_splits"], given.get("nodes_missing_value_tracks_true") or [0] * count,
            *children, strict=True,
        ),
        *[("LEAF", 0, 0, 0, 0, 0)] * leaves,
    ]  # fmt: skip
    members = iter(given.get("membership_values", ()))
    for at, (mode, feature, _, missing, true, false) in enumerate(nodes[:count]):
        if mode == "BRANCH_MEMBER":
            # A NaN ends each set, which becomes a chain of tests for one value.
            for value in takewhile(lambda x: x == x, members):
                nodes.append(("BRANCH_EQ", feature, value, 0, true, false))
                false = len(nodes) - 1
            nodes[at] = "BRANCH_EQ", feature, np.nan, missing, true, false
    names = "modes", "featureids", "values", "missing_value_tracks_true"
    columns = zip((*names, "truenodeids", "falsenodeids"), zip(*nodes, strict=True), strict=True)
    return {f"nodes_{name}": column for name, column in columns} | {
        "tree_roots": given["tree_roots"],
        "nodes_treeids": [0] * len(nodes),
        "nodes_nodeids": range(len(nodes)),
        "target_treeids": [0] * leaves,
        "target_nodeids": range(count, count + leaves),
        "target_ids": given["leaf_targetids"],
        "target_weights": given["leaf_weights"],
    }
