"""Walking the trees of TreeEnsemble, TreeEnsembleRegressor and TreeEnsembleClassifier.

All rows go down all trees in step, by gathers from flat tables. A leaf leads to itself, so the walk
may go on until the last row has arrived.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from opswitch.formats.onnx.nodes.control import scanned
from opswitch.formats.onnx.nodes.regions import as_region
from opswitch.formats.onnx.nodes.table import broadcast, gathered, in_dtype
from opswitch.formats.onnx.nodes.values import Blocked
from opswitch.operators.numpy.operands import arange
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Array, Spec, Tensor
from opswitch.storage.casts import constant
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
_COLUMNS = ("treeids", "nodeids", "modes", "featureids", "truenodeids", "falsenodeids")
# The levels that a walk descends before it looks whether all rows have arrived.
_LEVELS = 2
# A batch with more pairs of a row and a tree than the first goes in blocks of the second.
_MOST_PAIRS, _PAIRS_IN_A_BLOCK = 1 << 22, 1 << 17


class Forest:
    """`given` are a node's attributes. `kind` starts the names of those that score the leaves.

    A *place* is a node's number, with the feature that the node tests in the bits below. That
    spares the walk a gather. The leaves have the lowest numbers.
    """

    def __init__(
        self, given: Mapping[str, Any], kind: str, width: int, aggregate: str = "SUM"
    ) -> None:
        def numbers(name: str) -> Array:
            return np.array(given.get(f"{name}_as_tensor", given.get(name, ())), np.float64)

        trees, edges = np.array(given["nodes_treeids"]), numbers("nodes_values")
        outcomes = {mode: at for at, mode in enumerate(_OUTCOMES)}
        modes = np.array([outcomes[mode] for mode in given["nodes_modes"]])
        if any(len(given[f"nodes_{name}"]) != len(edges) for name in _COLUMNS) or not len(edges):
            raise InvalidValue("its attributes must each have an entry for every node")
        is_branch = modes != outcomes["LEAF"]
        find = partial(_positions, trees, np.array(given["nodes_nodeids"]))
        children = np.tile(np.arange(len(trees)), (2, 1))
        for row, side in zip(children, ("false", "true"), strict=True):
            ids = np.array(given[f"nodes_{side}nodeids"])
            row[is_branch] = find(trees[is_branch], ids[is_branch])
        roots = np.array(given.get("tree_roots") or np.unique(trees, return_index=True)[1])
        self._depth = _depth(children, is_branch, roots)

        features = np.array(given["nodes_featureids"]) * is_branch
        self._features = int(features.min()), int(features.max())
        order = np.argsort(is_branch, kind="stable")
        self._bits, self._leaf_count = self._features[1].bit_length(), int((~is_branch).sum())
        places = np.argsort(order) << self._bits | features
        places = places.astype(np.int32 if len(trees) << self._bits < 2**29 else np.int64)
        holds = np.array([*_OUTCOMES.values()], bool)[modes]
        holds[np.isnan(edges), 0] = holds[np.isnan(edges), 3]
        holds[:, 3] |= np.array(given.get("nodes_missing_value_tracks_true") or 0, bool)
        following = places[np.where(holds.T, children[1], children[0]).T]
        self._next, self._roots = constant(following[order].ravel()), constant(places[roots, None])
        self._edges = _narrowed(edges[order])

        scored = find(np.array(given[f"{kind}_treeids"]), np.array(given[f"{kind}_nodeids"]))
        columns = np.array(given[f"{kind}_ids"])
        self.weights, self.scored = numbers(f"{kind}_weights"), np.unique(columns)
        if not 0 <= self.scored[0] <= self.scored[-1] < width:
            raise InvalidValue(f"'{kind}_ids' must be from 0 to {width - 1}, got {self.scored}")
        self.base = numbers("base_values")
        self._combine, self._neutral = _AGGREGATES[aggregate]
        self._divisor = len(roots) if aggregate == "AVERAGE" else 1
        require_memory(Spec((len(trees), width), np.float64))
        table = np.full((len(trees), width), self._neutral, np.float64)
        self._combine.at(table, (scored, columns), self.weights)
        self._table = _narrowed(table[~is_branch])

    def scores(self, x: Tensor) -> Tensor:
        (count, features), trees = x.shape, len(self._roots)
        if self._features[0] < 0 or self._features[1] >= features:
            raise InvalidValue(
                "its trees test the features from {} to {}, and a row has {}".format(
                    *self._features, features
                )
            )
        if count * trees > _MOST_PAIRS:
            size = max(_PAIRS_IN_A_BLOCK // trees, 1)

            def block(number: Tensor) -> list[Tensor]:
                return [self._walked(x, np.minimum(number * size + arange(size), count - 1))]

            with suppress(Blocked):
                (blocks,) = scanned(block, (count + size - 1) // size, ())
                return blocks.reshape(-1, blocks.shape[2])[:count]
        return self._walked(x, arange(count))

    def _walked(self, x: Tensor, rows: Tensor) -> Tensor:
        def descended(places: Tensor, levels: int) -> Tensor:
            for _ in range(levels):
                nodes = places >> self._bits
                values = gathered(x, rows, places & (1 << self._bits) - 1)
                edges, number = gathered(self._edges, nodes), nodes.dtype.type
                ordered = np.where(values > edges, number(2), (values == edges).astype(number))
                outcomes = np.where(values != values, number(3), ordered)
                places = gathered(self._next, 4 * nodes + outcomes)
            return places

        def one_pass(fork: Any, places: Tensor) -> Any:
            if fork(places.max() >= self._leaf_count << self._bits):
                return True, [descended(places, _LEVELS)]
            return False, [self._totals(places, x.dtype)]

        first = broadcast(self._roots, (len(self._roots), rows.shape[0]))
        if rows.shape[0] != 0:
            with suppress(Blocked):
                return as_region(one_pass, [first], self._depth // _LEVELS + 1)[0]
        return self._totals(descended(first, self._depth), x.dtype)

    def _totals(self, places: Tensor, dtype: Any) -> Tensor:
        """In float64, where equal votes give equal sums in any order."""
        scores = in_dtype(gathered(self._table, places >> self._bits), np.float64)
        total = self._combine.reduce(scores, 0)
        total = np.where(total == self._neutral, 0, total) / self._divisor
        return in_dtype(total + self.base if self.base.size else total, dtype)


def _positions(trees: Array, nodes: Array, wanted_trees: Array, wanted_nodes: Array) -> Array:
    """Where the wanted nodes are listed. Complex numbers sort as pairs do."""
    listed, wanted = trees + 1j * nodes, wanted_trees + 1j * wanted_nodes
    order = np.argsort(listed, kind="stable")
    found: Array = order[np.searchsorted(listed[order], wanted) % len(order)]
    if len(absent := np.flatnonzero(listed[found] != wanted)):
        raise InvalidValue(f"tree {wanted_trees[absent[0]]} has no node {wanted_nodes[absent[0]]}")
    return found


def _depth(children: Array, is_branch: Array, roots: Array) -> int:
    """A path without a cycle is no longer than the count of the branches that have been reached."""
    if not 0 <= roots.min() <= roots.max() < len(is_branch):
        raise InvalidValue(f"'tree_roots' must be among its nodes, got {roots}")
    level, depth, is_reached, reached = np.unique(roots), 0, np.zeros_like(is_branch), 0
    while len(level := level[is_branch[level]]):
        depth, reached = depth + 1, reached + int((~is_reached[level]).sum())
        if depth > reached:
            raise InvalidValue("the branches of a tree form a cycle")
        is_reached[level] = True
        level = np.unique(children[:, level])
    return depth


def _narrowed(table: Array) -> Tensor:
    """In float32, if that loses nothing."""
    narrow = table.astype(np.float32)
    return constant(narrow if np.array_equal(narrow, table, equal_nan=True) else table)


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
