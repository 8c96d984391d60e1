import itertools

import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch.storage.casts import add_into, cast
from opswitch.storage.tensors import as_tensor
from tests.sparse_support import SPARSE, holey
from tests.support import stored_as

PAIRS = list(itertools.product(osw.StorageType, repeat=2))
MATRICES = [
    *(holey("default", 6, 5, dtype=dtype) for dtype in "fdi?F"),
    holey("default", 5, 12).T[::-2],
    np.array([[0, np.nan], [0, 0], [-np.inf, 5e-324]]),
    *map(np.zeros, [(3, 2), (0, 2), (3, 0)]),
]


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_every_cast_keeps_the_values_and_is_canonical(source, target):
    for dense in MATRICES:
        result = cast(cast(dense, source), target)
        assert (osw.stype(result), result.dtype) == (target, dense.dtype)
        assert as_tensor(result) is result
        np.testing.assert_array_equal(osw.to_dense(result), dense, strict=True)


@pytest.mark.parametrize("source", ["default", "csr"])
def test_only_rows_that_hold_something_are_stored(source):
    rows = cast(stored_as([[0, 0], [0, 3], [0, 0]], source), osw.StorageType.ROW_SPARSE)
    assert rows.indices.tolist() == [1]


@pytest.mark.parametrize(
    ("dense", "stype", "message"),
    [
        (np.ones(3), "csr", "2 axes"),
        (np.ones((2, 2, 2)), "csr", "2 axes"),
        (np.ones(()), "row_sparse", "at least 1 axis"),
        (np.ones((2, 2), np.float16), "csr", "float16"),
    ],
)
def test_what_a_storage_type_cannot_hold_is_refused(dense, stype, message):
    with pytest.raises(osw.OpswitchError, match=message):
        osw.ops.cast_storage(dense, stype=stype)


@pytest.mark.parametrize(
    "huge", [csr_array((10**6, 10**6)), osw.RowSparse(np.ones((1, 2)), [0], (10**13, 2))]
)
def test_densifying_past_the_memory_is_refused(huge):
    with pytest.raises(MemoryError, match="TiB"):
        osw.to_dense(huge)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("stype", SPARSE)
def test_adding_into_dense_leaves_other_entries_alone(stype, order):
    dense = np.full((3, 2), -0.0, order=order)
    add_into(dense, stored_as([[0, 0], [1, 2.0], [0, 0]], stype))
    assert dense[1].tolist() == [1, 2]
    assert np.signbit(dense[::2]).all()
