import itertools

import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from tests.support import assert_close, normal, reference, run_on, stored_as

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

each_stype = pytest.mark.parametrize("stype", ["csr", "row_sparse"])
each_call = pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("sum", {}),
        ("sum", {"initial": 2, "dtype": "float64"}),
        ("sum", {"dtype": "float16"}),
        ("sum", {"dtype": "int32"}),
        ("mean", {}),
        ("mean", {"exclude": True, "dtype": "float32"}),
        ("norm", {}),
        ("norm", {"ord": 1}),
    ],
)


def with_empty_lines(dtype):
    dense = (normal(7, 6) * 40).astype(dtype)
    dense[[0, 3, 6]] = dense[:, [0, 5]] = 0
    return dense


def assert_as_dense(op, dense, stype, **attributes):
    for axis, keepdims in itertools.product([None, 0, -1, (1, 0), ()], [False, True]):
        options = {"axis": axis, "keepdims": keepdims, **attributes}
        result = run_on("sparse", op, stored_as(dense, stype), **options)
        expected = reference(op, dense, **options)
        assert (type(result), result.dtype) == (np.ndarray, expected.dtype)
        assert_close(result, expected, 2e-3 if result.dtype == np.float16 else 1e-5)


@each_stype
@each_call
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, bool])
def test_results_are_those_of_the_dense_array(op, attributes, stype, dtype):
    assert_as_dense(op, with_empty_lines(dtype), stype, **attributes)


@each_stype
@pytest.mark.parametrize("op", ["sum", "mean", "norm"])
@pytest.mark.parametrize("shape", [(3, 4), (0, 4), (3, 0)])
def test_arrays_with_nothing_stored_reduce_like_zeros(op, stype, shape):
    assert_as_dense(op, np.zeros(shape, np.float32), stype)


@each_stype
@pytest.mark.parametrize("op", ["sum", "mean", "norm"])
def test_nan_and_infinity_propagate(op, stype):
    dense = with_empty_lines(np.float32)
    dense[1, 1:3], dense[4, 3] = (np.inf, np.nan), -np.inf
    assert_as_dense(op, dense, stype)


@each_stype
@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_norms_are_right_where_the_squares_leave_the_range(stype, axis, scale):
    dense = with_empty_lines(np.float32) * scale
    result = run_on("sparse", "norm", stored_as(dense, stype), axis=axis)
    np.testing.assert_allclose(result, np.linalg.norm(dense.astype(float), axis=axis), rtol=1e-5)


@pytest.mark.parametrize("longest", [200, 50_000])
def test_row_sums_do_not_drift_among_many_short_rows(longest):
    indptr = np.append(np.arange(3000), 2999 + longest)
    columns = np.append(np.zeros(2999, int), np.arange(longest))
    matrix = csr_array((np.full(len(columns), 0.1, np.float32), columns, indptr))
    result = run_on("sparse", "sum", matrix, axis=1)
    np.testing.assert_allclose(result, 0.1 * np.diff(indptr), rtol=1e-5)


def test_repeated_indices_are_summed_before_they_are_squared():
    matrix = csr_array(([1.0, 4.0, 2.0], [1, 0, 1], [0, 3]), shape=(1, 2))
    assert run_on("sparse", "norm", matrix) == 5


@pytest.mark.parametrize(("op", "whole"), [("sum", 7), ("mean", 7e-12), ("norm", 5)])
def test_arrays_far_too_large_to_densify_are_reduced(op, whole):
    size = 10**6
    values = np.zeros((1, size))
    values[0, [5, -1]] = 3, 4
    row_sparse = osw.RowSparse(values, [9], (size, size))
    matrix = csr_array(([3.0, 4.0], ([9, 9], [5, size - 1])), shape=(size, size))
    with osw.config(fallback="error"):
        for data in (row_sparse, matrix):
            assert run_on("sparse", op, data) == pytest.approx(whole, rel=1e-9, abs=0)
            assert np.flatnonzero(run_on("sparse", op, data, axis=0)).tolist() == [5, size - 1]
            assert np.flatnonzero(run_on("sparse", op, data, axis=1)).tolist() == [9]
            with pytest.raises(osw.FallbackError):
                osw.invoke(op, data, axis=())
