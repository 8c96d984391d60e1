"""Broken sparse input is refused on every call, and untidy input is ordinary."""

import numpy as np
import pytest
from scipy import sparse

import opswitch as osw
from opswitch import ops
from opswitch.storage.tensors import as_tensor
from tests.support import assert_close

DENSE = np.array([[1.0, 0, 2, 0], [0, 0, 0, 0], [0, 3, 0, 4]])
CALLS = [osw.to_dense, osw.constant, ops.negative, lambda x: ops.dot(x, np.ones((4, 1024)))]


def assert_refused(array, message):
    for call in CALLS:
        with pytest.raises(osw.OpswitchError, match=message):
            call(array)


@pytest.mark.parametrize("index", [np.int32, np.int64])
@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("indptr", [0, 2, 4], "indptr must have shape"),
        ("indptr", [0, 2, 2, 4, 4], "indptr must have shape"),
        ("indptr", [0, 3, 2, 4], "never fall"),
        ("indptr", [1, 2, 2, 4], "start at 0"),
        ("indptr", [0, -1, 2, 4], "never fall"),
        ("indptr", [0, 2, 2, 5], "end within"),
        ("indices", [0, 2, 1, 4], r"must lie in \[0, 4\)"),
        ("indices", [0, -2, 1, 3], r"must lie in \[0, 4\)"),
        ("indices", [0, 2, 1], "of one length"),
        ("data", [1, 2, 3], "of one length"),
        ("data", [[1, 2], [3, 4]], "1-D"),
    ],
)
def test_csr_that_was_broken_after_a_good_call_is_refused(part, value, message, index):
    matrix = sparse.csr_array(DENSE)
    matrix.indices, matrix.indptr = matrix.indices.astype(index), matrix.indptr.astype(index)
    assert matrix.has_canonical_format
    for call in CALLS:
        call(matrix)
    setattr(matrix, part, np.array(value, getattr(matrix, part).dtype))
    assert_refused(matrix, message)


@pytest.mark.parametrize(
    ("part", "dtype"), [("indices", float), ("indptr", float), ("data", object)]
)
def test_csr_parts_of_the_wrong_kind_are_refused(part, dtype):
    matrix = sparse.csr_array(DENSE)
    setattr(matrix, part, getattr(matrix, part).astype(dtype))
    assert_refused(matrix, "must be")


@pytest.mark.parametrize(
    ("values", "indices", "message"),
    [
        (np.ones((2, 4)), [0, 3], r"must lie in \[0, 3\)"),
        (np.ones((2, 4)), [-1, 0], r"must lie in \[0, 3\)"),
        (np.ones((3, 4)), [0, 7, 1], r"must lie in \[0, 3\)"),
        (np.ones((2, 4)), np.uint64([0, 2**63]), r"must lie in \[0, 3\)"),
        (np.ones((2, 4)), [0], "one row per index"),
        (np.ones((2, 3)), [0, 1], "one row per index"),
        (np.ones((2, 4)), [0.0, 1.0], "must be integers"),
        (np.ones((2, 4)), [[0], [1]], "1 axis"),
        (np.full((2, 4), "a"), [0, 1], "dtype must be"),
    ],
)
def test_broken_row_sparse_is_refused_when_made_and_when_used(values, indices, message):
    with pytest.raises(osw.OpswitchError, match=message):
        osw.RowSparse(values, indices, (3, 4))
    rows = osw.RowSparse(np.ones((1, 4)), [0], (3, 4))
    rows.values, rows.indices = values, np.asarray(indices)
    assert_refused(rows, message)


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
def test_every_scipy_format_counts_as_csr(form, kind):
    given = getattr(sparse, f"{form}_{kind}")(DENSE)
    result = ops.elemwise_mul(given, given)
    assert (osw.stype(given), type(result)) == ("csr", sparse.csr_array)
    assert_close(result, DENSE**2)


@pytest.mark.parametrize("value", [-1, 99])
@pytest.mark.parametrize(
    ("form", "part"),
    [
        ("csc", "indices"),
        ("csc", "indptr"),
        ("coo", "row"),
        ("coo", "col"),
        ("bsr", "indices"),
        ("bsr", "indptr"),
    ],
)
def test_other_formats_are_checked_before_scipy_converts_them(form, part, value):
    given = sparse.csr_array(DENSE).asformat(form)
    getattr(given, part)[1] = value
    assert_refused(given, "must|broken")


@pytest.mark.parametrize("columns", [[0, 99], [0], [0, 1, 2]])
def test_a_list_of_lists_is_checked_too(columns):
    given = sparse.lil_array(DENSE)
    given.rows[0] = columns
    assert_refused(given, "must|broken")


def test_unsorted_indices_behind_a_stale_flag_are_tidied_in_a_copy():
    matrix = sparse.csr_array(DENSE)
    assert matrix.has_canonical_format
    matrix.indices[:] = [2, 0, 1, 1]
    tidy = as_tensor(matrix)
    assert (tidy.indices.tolist(), tidy.data.tolist()) == ([0, 2, 1], [2, 1, 7])
    assert matrix.indices.tolist() == [2, 0, 1, 1]


def test_strided_narrow_swapped_and_overlong_parts_are_ordinary():
    matrix = sparse.csr_array(DENSE)
    matrix.data = np.array([1, 0, 2, 0, 3, 0, 4, 0, 9, 0], ">f8")[::2]
    matrix.indices, matrix.indptr = np.uint8([0, 2, 1, 3, 200]), np.array([0, 2, 2, 4], ">i4")
    assert_close(ops.negative(matrix), -DENSE)
    rows = osw.RowSparse(DENSE[::-2].astype(">f8"), np.uint8([2, 0]), (3, 4))
    assert_close(ops.negative(rows), -DENSE)


def test_canonical_input_is_not_copied():
    for tensor in (sparse.csr_array(DENSE), osw.RowSparse(DENSE[::2], [0, 2], (3, 4))):
        assert as_tensor(tensor) is tensor
