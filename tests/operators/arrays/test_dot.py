import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from tests.support import assert_close, normal


@pytest.mark.parametrize(
    ("op", "lhs", "rhs", "message"),
    [
        ("dot", (2, 3), (4, 2), "'rhs' must have length 3"),
        ("dot", (), (3,), "'lhs' must have at least 1 dimensions"),
        ("batch_dot", (2, 3), (3, 2), "'lhs' must have at least 3 dimensions"),
        ("batch_dot", (2, 3, 4), (1, 4, 2), "with the batch axes of 'lhs'"),
        ("batch_dot", (2, 3, 4), (2, 3, 4), "'rhs' must have length 4"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(op, lhs, rhs, message):
    with pytest.raises(ValueError, match=message):
        osw.invoke(op, normal(*lhs), normal(*rhs))


def test_a_sum_over_no_elements_is_zero():
    assert_close(ops.dot(normal(2, 3, 0), normal(0, 4)), np.zeros((2, 3, 4)))
    assert_close(ops.batch_dot(normal(2, 3, 0), normal(2, 0, 4)), np.zeros((2, 3, 4)))


def test_empty_operands_have_zero_gradients():
    product, pullback = osw.vjp(ops.dot, normal(2, 0, 3), normal(3, 4))
    d_lhs, d_rhs = pullback(product)
    assert d_lhs.shape == (2, 0, 3)
    assert_close(d_rhs, np.zeros((3, 4)))


def test_float16_is_summed_in_float32():
    ones = np.ones(4096, np.float16)
    product = ops.dot(ones, ones)
    assert (product.dtype, product.tolist()) == (np.float16, [4096])


@pytest.mark.parametrize("stype", ["csr", "row_sparse"])
def test_dense_operands_may_give_a_sparse_result(stype):
    product = ops.dot(np.eye(3), np.diag([1.0, 0, 2]), forward_stype=stype)
    assert osw.stype(product) == stype
    assert_close(product, np.diag([1.0, 0, 2]))
