import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from tests.sparse_support import SPARSE, holey
from tests.support import assert_close, normal


@pytest.mark.parametrize(
    ("lhs", "rhs"), [((), (2, 3)), ((3, 1), (2, 1, 4)), ((1, 3), (0, 3)), ((1,), (1, 1))]
)
def test_a_broadcast_operand_sums_its_gradient(lhs, rhs):
    y, pullback = osw.vjp(ops.broadcast_sub, normal(*lhs), normal(*rhs))
    d_lhs, d_rhs = pullback(np.ones_like(y))
    assert_close(d_lhs, np.full(lhs, y.size / max(d_lhs.size, 1)))
    assert_close(d_rhs, np.full(rhs, -y.size / max(d_rhs.size, 1)))


@pytest.mark.parametrize("stype", SPARSE)
@pytest.mark.parametrize("shape", [(6, 5), (5,)])
@pytest.mark.parametrize("op", ["broadcast_mul", "broadcast_div"])
def test_a_dense_operand_beside_a_sparse_one_gets_a_dense_gradient(op, shape, stype):
    sparse, dense, dy = holey(stype, 6, 5), np.exp(normal(*shape)), normal(6, 5)
    expected = osw.vjp(op, osw.to_dense(sparse), dense)[1](dy)
    with osw.config(fallback="error"):
        gradients = osw.vjp(op, sparse, dense)[1](dy)
    assert osw.stype(gradients[1]) == "default"
    for gradient, wanted in zip(gradients, expected, strict=True):
        assert_close(gradient, wanted)


def test_a_row_sparse_gradient_passes_through_arithmetic():
    features, weights, mask = holey("csr", 4, 6), normal(6, 2), normal(6, 1)
    with osw.config(fallback="error"):
        y, pullback = osw.vjp(lambda w: ops.dot(features, 1 - 2 * (w * mask)), weights)
        (gradient,) = pullback(np.ones_like(y))
    assert osw.stype(gradient) == "row_sparse"
    assert_close(gradient, -2 * mask * (features.T @ np.ones((4, 2))))


@pytest.mark.parametrize(
    ("op", "attributes", "passed"),
    [
        ("clip", {"a_min": 0, "a_max": 1}, [0, 1, 1, 0]),
        ("_maximum_scalar", {"scalar": 0}, [0, 1, 1, 1]),
        ("_minimum_scalar", {"scalar": 0}, [1, 1, 0, 0]),
    ],
)
def test_the_gradient_passes_at_a_bound(op, attributes, passed):
    _, pullback = osw.vjp(op, np.array([-1.0, 0, 1, 2]), **attributes)
    assert pullback(np.ones(4))[0].tolist() == passed
