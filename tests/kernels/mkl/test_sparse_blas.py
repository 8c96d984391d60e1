from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from tests.sparse_support import agrees_with_dense, holey
from tests.support import assert_close, normal, run_on, run_python

pytestmark = pytest.mark.mkl


@pytest.mark.parametrize("rest", [(), (1,), (3,), (64,), (2, 5)])
@pytest.mark.parametrize("index", [np.int32, np.int64])
@pytest.mark.parametrize("dtypes", ["ff", "dd", "fd", "df", "?f", "fe"])
def test_csr_times_dense_runs_on_mkl(dtypes, index, rest):
    matrix = holey("csr", 30, 20, dtype=dtypes[0])
    matrix.indices, matrix.indptr = matrix.indices.astype(index), matrix.indptr.astype(index)
    agrees_with_dense("dot", matrix, normal(20, *rest, dtype=dtypes[1]), backend="mkl")
    flipped = normal(*rest, 20, dtype=dtypes[1])
    agrees_with_dense("dot", matrix, flipped, transpose_b=True, backend="mkl")


@pytest.mark.parametrize("height", [2, 30])
def test_the_dense_operand_may_lie_any_way(height):
    unaligned = np.ndarray((40, 6), np.float32, bytearray(961), 1)
    unaligned[...] = normal(40, 6)
    views = normal(6, 40).T, normal(80, 6)[::-2], np.broadcast_to(normal(6), (40, 6)), unaligned
    for dense in (*views, osw.constant(normal(40, 6)), normal(40, 6).astype(">f4")):
        matrix = holey("csr", height, 40, seed=4)
        assert_close(run_on("mkl", "dot", osw.constant(matrix), dense), matrix @ dense.astype("f"))


@pytest.mark.parametrize("columns", [1, 8])
@pytest.mark.parametrize("matrix", [holey("csr", 30, 20), csr_array((30, 20), dtype=np.float32)])
def test_empty_rows_overwrite_what_out_held(matrix, columns):
    out, dense = np.full((30, columns), np.nan, np.float32), normal(20, columns)
    run_on("mkl", "dot", matrix, dense, out=out)
    assert_close(out, matrix @ dense)


@pytest.mark.parametrize("columns", [1, 8])
def test_nan_and_infinity_reach_only_the_rows_that_read_them(columns):
    matrix, dense = holey("csr", 30, 20), normal(20, columns)
    dense[0], dense[7] = np.nan, np.inf
    assert_close(run_on("mkl", "dot", matrix, dense), matrix @ dense)


def test_the_dense_operand_may_be_out():
    matrix, dense = holey("csr", 20, 20), normal(20, 8)
    assert_close(run_on("mkl", "dot", matrix, dense, out=dense), matrix @ normal(20, 8))


def test_mkl_takes_large_products_and_says_why_not_others():
    matrix, dense = osw.Spec((20_000, 20_000), "f", "csr"), osw.Spec((20_000, 64), "f")
    assert osw.resolve("dot", matrix, dense).backend == "mkl"
    small = osw.resolve("dot", holey("csr", 4, 5), normal(5, 3))
    assert small.backend == "sparse" and "SciPy is faster" in small.rejected["mkl_sparse_dot"]
    transposed = osw.resolve("dot", matrix, dense, transpose_a=True)
    assert (
        transposed.backend == "sparse" and "untransposed" in transposed.rejected["mkl_sparse_dot"]
    )


def test_threads_get_the_single_threaded_result():
    matrices, dense = [holey("csr", 200, 100, seed=seed) for seed in range(16)], normal(100, 32)
    with ThreadPoolExecutor(4) as pool:
        products = list(pool.map(lambda each: run_on("mkl", "dot", each, dense), matrices))
    for matrix, product in zip(matrices, products, strict=True):
        assert_close(product, matrix @ dense)


def test_32_bit_indices_are_right_on_the_64_bit_interface_layer():
    source = """
        import numpy as np, scipy.sparse, opswitch as osw
        matrix = scipy.sparse.csr_array(np.tri(50))
        assert matrix.indices.dtype == np.int32
        with osw.config(prefer="mkl"), osw.record() as calls:
            product = osw.ops.dot(matrix, np.ones((50, 4)))
        assert calls[0].backend == "mkl" and (product.T == np.arange(1, 51)).all()
    """
    run_python(source, MKL_INTERFACE_LAYER="ILP64")
