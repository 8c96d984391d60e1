"""Operators whose bodies are written in operator calls."""

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from tests.support import assert_close, normal, one_graph

X = normal(2, 1, 3)


@pytest.mark.parametrize(
    ("ours", "numpys"),
    [
        (ops.squeeze, np.squeeze),
        (lambda x: ops.expand_dims(x, axis=-1), lambda x: x[..., None]),
        (lambda x: ops.stack(x, -x, axis=1), lambda x: np.stack([x, -x], 1)),
        (lambda x: ops.tile(x, reps=(2, 1, 3, 2)), lambda x: np.tile(x, (2, 1, 3, 2))),
        (lambda x: ops.repeat(x, repeats=2, axis=0), lambda x: x.repeat(2, 0)),
        (lambda x: ops.flip(x, axis=(0, 2)), lambda x: np.flip(x, (0, 2))),
        (lambda x: ops.swapaxes(x, dim1=0, dim2=2), lambda x: x.swapaxes(0, 2)),
        (lambda x: ops.broadcast_axis(x, axis=1, size=4), lambda x: x.repeat(4, 1)),
        (lambda x: ops.slice(x, begin=(None,), end=(None,), step=(-1,)), lambda x: x[::-1]),
        (ops.ones_like, np.ones_like),
    ],
)
def test_each_gives_what_numpy_gives_also_compiled(ours, numpys):
    for run in (ours, one_graph(ours)):
        np.testing.assert_array_equal(run(X), numpys(X), strict=True)


def test_a_graph_gets_its_parts_unless_someone_has_given_it_a_kernel():
    fast = one_graph(ops.softsign)
    assert [step.ops for step in fast.plan(X).steps] == [("Activation",)]
    ops.softsign.fcompute(lambda data: data / (1 + abs(data)), backend="mine")
    assert [step.decision.backend for step in fast.plan(X).steps] == ["mine"]
    assert_close(osw.vjp(ops.softsign, X)[1](np.ones_like(X))[0], (1 + abs(X)) ** -2)


def test_its_shape_rule_needs_no_data():
    with pytest.raises(osw.OpswitchError, match="squeeze: attribute 'axis' must name lengths of 1"):
        osw.resolve("squeeze", osw.Spec((10**12, 1), "float32"), axis=0)
