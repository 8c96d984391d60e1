"""cast_storage, _sparse_retain and Concat."""

import itertools

import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import ops
from tests.sparse_support import SPARSE, agrees_with_dense, holey
from tests.support import normal


@pytest.mark.parametrize(("source", "target"), list(itertools.product(osw.StorageType, repeat=2)))
def test_cast_storage_always_copies(source, target):
    backend = "numpy" if source == target == "default" else "sparse"
    agrees_with_dense(
        "cast_storage", holey(source, 6, 5), stype=target, gives=target, backend=backend
    )


@pytest.mark.parametrize("stype", SPARSE)
def test_an_explicit_cast_is_exempt_from_the_byte_limit(stype):
    with osw.config(max_fallback_bytes=8, fallback="error"):
        assert ops.cast_storage(holey(stype, 6, 5), stype="default").shape == (6, 5)


def test_cast_storage_names_the_storage_types():
    with pytest.raises(osw.OpswitchError, match=r"cast_storage.*'row_sparse', got 'coo'"):
        ops.cast_storage(normal(2, 2), stype="coo")


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
@pytest.mark.parametrize("indices", [[], [3], [8, 0, 3, 3, 1], [2.0, 4.0], list(range(9))])
def test_retain_takes_rows_in_any_order_and_as_floats(stype, indices):
    data = holey(stype, 9, 2, 3)
    agrees_with_dense("_sparse_retain", data, np.array(indices), gives="row_sparse")


@pytest.mark.parametrize("indices", [[-1], [9], [0.5], [np.nan], [np.inf], [[1]], [True]])
def test_retain_refuses_what_is_not_a_row(indices):
    with pytest.raises(osw.OpswitchError, match="_sparse_retain: 'indices' must"):
        ops.sparse_retain(holey("row_sparse", 9, 2), np.array(indices))


@pytest.mark.parametrize("dim", [0, -2])
def test_concat_stacks_csr_rows_of_any_dtype(dim):
    wide = holey("csr", 3, 5, dtype=np.float64, seed=2)
    wide.indices, wide.indptr = wide.indices.astype(np.int64), wide.indptr.astype(np.int64)
    parts = [holey("csr", 4, 5), csr_array((0, 5)), wide, csr_array((2, 5)), holey("csr", 6, 5)]
    agrees_with_dense("Concat", *parts, dim=dim, gives="csr")
    agrees_with_dense("Concat", parts[0], dim=dim, gives="csr")
