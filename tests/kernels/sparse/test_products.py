"""dot and FullyConnected with sparse operands."""

import itertools

import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import ops
from tests.sparse_support import agrees_with_dense, holey
from tests.support import assert_close, normal

D, C, R = "default", "csr", "row_sparse"
SERVED = [
    (left, right, {"transpose_a": a, "transpose_b": b})
    for left, right in ((C, D), (C, R), (D, C), (D, R))
    for a, b in itertools.product((False, True), repeat=2)
    if (left, right, b) != (C, R, True)
]


def operands(left, right, transposes, sizes=(6, 7, 5), dtypes="ff"):
    rows, inner, columns = sizes
    first = (inner, rows) if transposes["transpose_a"] else (rows, inner)
    second = (columns, inner) if transposes["transpose_b"] else (inner, columns)
    return holey(left, *first, dtype=dtypes[0]), holey(right, *second, dtype=dtypes[1], seed=1)


@pytest.mark.parametrize("forward_stype", [None, D, C, R])
@pytest.mark.parametrize(("left", "right", "transposes"), SERVED)
def test_every_served_pair_gives_any_storage_type(left, right, transposes, forward_stype):
    for sizes in ((6, 7, 5), (1, 1, 1), (0, 3, 2), (3, 0, 2), (3, 2, 0)):
        lhs, rhs = operands(left, right, transposes, sizes)
        agrees_with_dense(
            "dot", lhs, rhs, gives=forward_stype, forward_stype=forward_stype, **transposes
        )


@pytest.mark.parametrize("dtypes", ["df", "fd", "if", "ii", "??", "?f"])
@pytest.mark.parametrize(("left", "right", "transposes"), SERVED)
def test_products_promote_as_numpy_does(left, right, transposes, dtypes):
    agrees_with_dense("dot", *operands(left, right, transposes, dtypes=dtypes), **transposes)


@pytest.mark.parametrize("rest", [(), (2, 3)])
@pytest.mark.parametrize(("left", "right", "transposes"), SERVED)
def test_operands_that_are_not_csr_may_have_any_rank(left, right, transposes, rest):
    lhs, rhs = operands(left, right, transposes)
    if left != C:
        lhs = holey(left, *((7, *rest) if transposes["transpose_a"] else (*rest, 7)))
    if right != C:
        rhs = holey(right, *((*rest, 7) if transposes["transpose_b"] else (7, *rest)))
    for forward_stype in (D, R):
        agrees_with_dense("dot", lhs, rhs, forward_stype=forward_stype, **transposes)


def test_a_vector_times_csr_says_how_to_get_a_dense_result():
    with pytest.raises(ValueError, match="forward_stype='default'"):
        ops.dot(normal(6), holey(C, 6, 5))


@pytest.mark.parametrize("width", [3, 40, 4000])
def test_the_transposed_product_stores_only_the_used_columns(width):
    matrix = csr_array(([1.0, 2.0, 3.0], [0, width - 1, width - 1], [0, 2, 3]), shape=(2, width))
    result = agrees_with_dense("dot", matrix, normal(2, 4), transpose_a=True, gives=R)
    assert result.indices.tolist() == [0, width - 1]


def test_a_column_that_first_shows_late_is_kept():
    indices = np.append(np.zeros(100_000, int), 1)
    matrix = csr_array((np.ones(len(indices)), indices, np.arange(len(indices) + 1)))
    product = ops.dot(matrix, np.ones(len(indices)), transpose_a=True)
    assert product.values.tolist() == [100_000, 1]


def test_float64_ones_times_csr_ones():
    product = ops.dot(np.ones((2, 2)), csr_array(np.ones((2, 1), np.float32)))
    assert product.toarray().tolist() == [[2], [2]]


@pytest.mark.parametrize("transpose_a", [False, True])
def test_an_all_zero_operand_zeroes_out(transpose_a):
    out = np.full((4, 3), np.nan, np.float32)
    ops.dot(csr_array((4, 4), dtype=np.float32), normal(4, 3), transpose_a=transpose_a, out=out)
    assert not out.any()


@pytest.mark.parametrize("stype", [D, R])
def test_a_row_sparse_product_accumulates(stype):
    matrix, dense = holey(C, 6, 7), normal(6, 3)
    out = ops.cast_storage(np.zeros((7, 3), np.float32), stype=stype)
    for _ in range(3):
        ops.dot(matrix, dense, transpose_a=True, out=out, req="add")
    assert_close(out, 3 * (matrix.T @ dense))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32])
@pytest.mark.parametrize(
    ("shape", "flatten"), [((3, 2, 2), True), ((3, 2, 4), False), ((4,), False), ((0, 4), True)]
)
def test_fully_connected_takes_row_sparse_parameters(shape, flatten, dtype):
    data = holey(D, *shape, dtype=dtype)
    for weight, bias in ((R, None), (R, D), (R, R), (D, R)):
        for bias_shape in ((9,), (9, 1)):
            parameters = [holey(weight, 9, 4, dtype=dtype)]
            parameters += [holey(bias, *bias_shape, dtype=dtype, seed=1)] if bias else []
            agrees_with_dense("FullyConnected", data, *parameters, flatten=flatten, gives=D)


@pytest.mark.parametrize("shape", [(7,), (7, 3), (7, 2, 3)])
def test_the_gradient_of_weights_stays_row_sparse_through_an_update(shape):
    first, second, weights = holey(C, 4, 7), holey(C, 4, 7, seed=1), normal(*shape)
    dy = normal(4, *shape[1:])
    expected = np.tensordot((first + second).toarray().T, dy, 1)
    with osw.config(fallback="error"):
        _, pullback = osw.vjp(lambda w: ops.dot(first, w) + ops.dot(second, w), weights)
        (gradient,) = pullback(dy)
        assert osw.stype(gradient) == R
        assert_close(gradient, expected)
        ops.sgd_update(weights, gradient, lr=0.5)
    assert_close(weights, normal(*shape) - 0.5 * expected)
