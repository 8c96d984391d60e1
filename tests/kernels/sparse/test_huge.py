"""No sparse kernel allocates anything of the dense size, or of the length of a long axis."""

import tracemalloc

import numpy as np
import pytest
from scipy.sparse import csr_array, eye_array

import opswitch as osw
from opswitch import ops
from opswitch.operators.arrays.unary import TABLE
from opswitch.storage.tensors import buffers
from tests.support import run_on

LONG, HEIGHT = 10**12, 1000
PLACES = [0, 7, LONG - 1]

CSR = csr_array(([0.25, 0.5, 0.75], ([0, 5, 5], PLACES)), shape=(HEIGHT, LONG))
ROWS = osw.RowSparse([[0.25, 0], [0.5, 0], [0.75, 0]], PLACES, (LONG, 2))


def twos(*shape):
    return np.broadcast_to(2.0, shape)


def total_of(work):
    """The sum of the result's values, found with little memory and no fallback."""
    work()
    tracemalloc.start()
    try:
        with osw.config(fallback="error"):
            result = work()
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    return buffers(result)[0].sum()


@pytest.mark.parametrize("x", [CSR, ROWS], ids=osw.stype)
@pytest.mark.parametrize("name", [name for name, row in TABLE.items() if row.keeps_zero])
def test_unary_functions_stay_small(name, x):
    expected = osw.invoke(name, np.array([0.25, 0.5, 0.75])).sum()
    assert total_of(lambda: osw.invoke(name, x)) == pytest.approx(expected)


@pytest.mark.parametrize("x", [CSR, ROWS], ids=osw.stype)
@pytest.mark.parametrize(
    ("work", "total"),
    [
        (lambda x: ops.mul_scalar(x, scalar=2), 3),
        (lambda x: ops.plus_scalar(x, scalar=0), 1.5),
        (lambda x: ops.clip(x, a_min=0, a_max=0.5), 1.25),
        (lambda x: ops.elemwise_add(x, x), 3),
        (lambda x: ops.broadcast_sub(x, x), 0),
        (lambda x: ops.elemwise_mul(x, x), 0.875),
        (lambda x: ops.elemwise_mul(twos(*x.shape), x), 3),
        (lambda x: ops.elemwise_div(x, twos(*x.shape)), 0.75),
        (lambda x: ops.broadcast_mul(x, twos(x.shape[1])), 3),
        (lambda x: ops.broadcast_div(x, twos(x.shape[0], 1)), 0.75),
        (lambda x: ops.add_n(x, x, x), 4.5),
        (lambda x: ops.cast_storage(x, stype=osw.stype(x)), 1.5),
    ],
)
def test_arithmetic_stays_small(work, total, x):
    assert total_of(lambda: work(x)) == total


@pytest.mark.parametrize(
    ("work", "total"),
    [
        (lambda: ops.concat(CSR, CSR, dim=0), 3),
        (lambda: ops.sparse_retain(ROWS, np.array([LONG - 1, 3])), 0.75),
        (lambda: ops.dot(CSR, twos(LONG, 4)), 12),
        (lambda: ops.dot(CSR, twos(LONG)), 3),
        (lambda: ops.dot(CSR, ROWS), 0.875),
        (lambda: ops.dot(CSR, twos(HEIGHT, 2), transpose_a=True), 6),
        (lambda: ops.dot(CSR, osw.RowSparse([2.0], [5], (HEIGHT,)), transpose_a=True), 2.5),
        (lambda: ops.dot(twos(2, HEIGHT), CSR), 6),
        (lambda: ops.dot(twos(2, LONG), CSR, transpose_b=True), 6),
        (lambda: ops.dot(twos(2, LONG), ROWS), 6),
    ],
)
@pytest.mark.parametrize("mkl", [True, False])
def test_products_and_moves_stay_small(work, total, mkl):
    with osw.config(mkl=mkl):
        assert total_of(work) == total


def test_fully_connected_does_not_densify_its_weights():
    weight = osw.RowSparse(np.ones((1, 20_000)), [3], (50_000, 20_000))
    assert total_of(lambda: ops.fully_connected(twos(1, 20_000), weight)) == 40_000


def test_casts_between_sparse_types_skip_the_dense_form():
    matrix = csr_array(([1.0, 2.0], ([0, 9], [3, 5])), shape=(40_000, 20_000))
    rows = ops.cast_storage(matrix, stype="row_sparse")
    assert total_of(lambda: ops.cast_storage(matrix, stype="row_sparse")) == 3
    assert total_of(lambda: ops.cast_storage(rows, stype="csr")) == 3


def test_row_sparse_weights_are_updated_in_place():
    weight = osw.RowSparse(np.zeros((3, 2)), PLACES, ROWS.shape)
    assert total_of(lambda: ops.sgd_update(weight, ROWS, lr=1.0) or weight) == -3


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("other", [(6000, 1), (1, 6000), (1, 1)])
def test_a_broadcast_product_takes_memory_of_the_order_of_its_result(other, swapped):
    operands = eye_array(6000, format="csr"), csr_array(np.full(other, 2.0))
    tracemalloc.start()
    product = run_on("sparse", "broadcast_mul", *operands[:: -1 if swapped else 1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (product != 2 * operands[0]).nnz == 0 and peak < 2 << 20


def test_a_broadcast_product_of_rows_stores_only_the_rows_of_both():
    rows = osw.RowSparse(np.ones((1, 3)), [7], (10**12, 3))
    product = run_on("sparse", "broadcast_mul", osw.RowSparse([[1.0, 2, 3]], [0], (1, 3)), rows)
    assert (product.indices.tolist(), product.values.tolist()) == ([7], [[1, 2, 3]])


def test_a_broadcast_sum_that_no_memory_holds_is_refused():
    row = osw.RowSparse(np.ones((1, 3)), [0], (1, 3))
    with pytest.raises(osw.OpswitchError, match="the limit is"):
        osw.invoke("broadcast_add", row, osw.RowSparse(np.ones((1, 3)), [7], (10**12, 3)))
