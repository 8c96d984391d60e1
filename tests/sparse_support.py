"""Helpers for the tests of sparse kernels."""

import numpy as np

import opswitch as osw
from opswitch.storage.casts import map_buffers
from opswitch.storage.tensors import as_tensor, buffers, may_overlap
from tests.support import assert_close, normal, reference, run_on, stored_as

SPARSE = ("csr", "row_sparse")


def holey(stype, *shape, dtype=np.float32, seed=0):
    """A random array in which some rows, and some other elements, are zero."""
    rng = np.random.default_rng(seed)
    values = np.asarray(3 * normal(*shape, seed=seed)).astype(dtype)
    values[rng.random(shape) < 0.3] = 0
    values[rng.random(shape[0]) < 0.3] = 0
    return stored_as(values, stype)


def agrees_with_dense(op, *inputs, gives=None, backend="sparse", **attributes):
    """Assert that a sparse kernel gives the dense answer, in a canonical array of its own."""
    before = [map_buffers(each, np.copy) for each in inputs]
    with osw.config(fallback="error"):
        result = run_on(backend, op, *inputs, **attributes)
    expected = reference(op, *map(osw.to_dense, inputs), **attributes)
    assert result.dtype == expected.dtype
    assert_close(result, expected, 1e-2 if result.dtype == np.float16 else 1e-4)
    assert gives in (None, osw.stype(result))
    for canonical, part in zip(buffers(as_tensor(result)), buffers(result), strict=True):
        np.testing.assert_array_equal(part, canonical)
        assert part.flags.writeable
    for given, copy in zip(inputs, before, strict=True):
        assert not may_overlap(result, given)
        for part, earlier in zip(buffers(given), buffers(copy), strict=True):
            np.testing.assert_array_equal(part, earlier)
    return result
