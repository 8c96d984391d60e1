"""Equal float32 terms, whose roundings all go one way if they are added one by one."""

import numpy as np
import pytest
from scipy.sparse import coo_array, csr_array

import opswitch as osw
from opswitch import ops
from tests.support import BACKENDS, assert_close, normal, reference, run_on

N, TENTH = 1 << 18, float(np.float32(0.1))


def tenths(*shape):
    return np.full(shape, 0.1, np.float32)


def ones(*shape):
    return np.ones(shape, np.float32)


def gradient(fn, x, dy):
    return osw.vjp(fn, x)[1](dy)[0]


ZEROS = np.zeros(N, int)
# Each gives the sum of N tenths.
SUMS = {
    "sum of columns": lambda: ops.sum(tenths(N, 2), axis=0),
    "sum of shorter columns": lambda: ops.sum(tenths(N // 32, 2), axis=0) * 32,
    "csr sum": lambda: ops.sum(csr_array(tenths(N, 2)), axis=0),
    "csr mean": lambda: ops.mean(csr_array(tenths(N, 2)), axis=0) * N,
    "csr l1 norm": lambda: ops.norm(csr_array(tenths(N, 2)), axis=0, ord=1),
    "csr l2 norm": lambda: ops.norm(csr_array(tenths(N, 2)), axis=0) * N**0.5,
    "csr times a vector": lambda: ops.dot(csr_array(tenths(2, N)), ones(N)),
    "csr times a matrix": lambda: ops.dot(csr_array(tenths(2, N)), ones(N, 3)),
    "transposed csr": lambda: ops.dot(csr_array(tenths(N, 2)), ones(N, 16), transpose_a=True),
    "dense times csr": lambda: ops.dot(ones(2, N), csr_array(tenths(N, 2))),
    "repeated entries": lambda: ops.sum(coo_array((tenths(N), (ZEROS, ZEROS)), (2, 2))),
    "repeated csr entries": lambda: ops.sum(csr_array((tenths(N), ZEROS, [0, N]), (1, 2))),
    "two vectors": lambda: ops.dot(tenths(N), ones(N)),
    "vector times matrix": lambda: ops.dot(tenths(N), ones(N, 4)),
    "one row of a layer": lambda: ops.fully_connected(tenths(1, N), ones(4, N)),
    "packed weights": lambda: ops.fully_connected(tenths(1, N), osw.constant(ones(4, N))),
    "gradient of take": lambda: gradient(lambda x: ops.take(x, ZEROS), ones(1, 2), tenths(N, 2)),
    "gradient of a broadcast": lambda: gradient(lambda x: x + ones(N, 2), ones(2), tenths(N, 2)),
    "global average": lambda: (
        ops.pooling(tenths(1, 2, 128, 128), global_pool=True, pool_type="avg") * N
    ),
    "wide average": lambda: ops.pooling(tenths(1, 2, 65, 65), kernel=64, pool_type="avg") * N,
    "add_n": lambda: ops.add_n(*[tenths(2)] * 4096) * (N // 4096),
    "sparse add_n": lambda: ops.add_n(*[csr_array(tenths(1, 2))] * 2048) * (N // 2048),
}


@pytest.mark.parametrize("settings", BACKENDS)
@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_does_not_drift(name, settings):
    with osw.config(fallback="ignore", **settings):
        result = osw.to_dense(SUMS[name]())
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, N * TENTH, rtol=1e-5)


@pytest.mark.parametrize("width", [2, 31, 32, 64, 128])
def test_one_long_column_among_short_ones_is_found(width):
    rows = 1 << 14
    columns = np.arange(rows * width).reshape(rows, width) + 1
    columns[:, 0] = 0
    matrix = csr_array((tenths(columns.size), columns.ravel(), np.arange(rows + 1) * width))
    np.testing.assert_allclose(run_on("sparse", "sum", matrix, axis=0)[0], rows * TENTH, 1e-6)


@pytest.mark.parametrize("backend", ["sparse", "llvm", pytest.param("mkl", marks=pytest.mark.mkl)])
def test_long_and_short_rows_of_one_matrix_each_get_their_own_products(backend):
    lengths = np.array([0, 5000, 3, 0, 256, 257, 1025, 0])
    dense = normal(8, 5000) * (np.arange(5000) < lengths[:, None])
    other = normal(5000, 3)
    assert_close(run_on(backend, "dot", csr_array(dense), other), dense.astype(float) @ other, 1e-5)


@pytest.mark.onednn
def test_a_weights_gradient_drifts_no_more_with_a_larger_batch():
    inputs = tenths(1024, 4, 16, 16), ones(1024, 4, 18, 18), ones(4, 4, 3, 3)
    np.testing.assert_allclose(
        run_on("onednn", "_backward_Convolution", *inputs)[1], N * TENTH, 2e-4
    )


@pytest.mark.onednn
@pytest.mark.parametrize("training", [True, False])
def test_the_gradients_of_batch_norm_over_many_rows(training):
    data, gamma = normal(N + 5, 3) + 2, normal(3)
    inputs = tenths(*data.shape) + data * [0, 1, -1], data, gamma, normal(3), ones(3)
    inputs = [each.astype(np.float32) for each in inputs]
    found = run_on("onednn", "_backward_BatchNorm", *inputs, training=training)
    wanted = reference("_backward_BatchNorm", *inputs, training=training)
    for each, expected in zip(found, wanted, strict=True):
        assert_close(each, expected, 5e-5)
