"""Each element-wise entry of the table against the function that it stands for."""

import itertools

import numpy as np
import pytest

import opswitch as osw
from opswitch.operators.define.decompositions import DECOMPOSITIONS
from tests.kernels.llvm.support import function_of
from tests.support import one_graph

osw.ops  # noqa: B018 - fills the table
NAMED = (key for key in DECOMPOSITIONS if not isinstance(key, str) or key.startswith("special."))
UFUNCS = {function_of(key): key for key in NAMED if isinstance(function_of(key), np.ufunc)}
# These entries are for integers, and NumPy's own loops or the standard's nodes take floats.
OF_FLOATS = [
    each
    for each in UFUNCS
    if each.nout == 1 and each not in (np.power, np.fmod, np.left_shift, np.right_shift)
    if each.signature is None
]
SIZES = [0, 1e-30, 1e-9, 1e-3, 0.3, 0.5, 0.999, 1, 1.5, 2, 7.25, 20, 80, 1e4, 1e30, np.inf]


def operands(ufunc, dtype):
    values = [*SIZES, *(-float(each) for each in SIZES), np.nan]
    return [*np.array([*itertools.product(values, repeat=ufunc.nin)], dtype).T.copy()]


def assert_same(found, expected, cancels):
    assert found.dtype == expected.dtype
    limits = np.finfo(expected.dtype if expected.dtype.kind == "f" else float)
    rtol = 1e-5 if limits.bits == 32 else 1e-12
    np.testing.assert_allclose(found, expected, rtol, 2 * limits.eps if cancels else limits.tiny)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("ufunc", OF_FLOATS, ids=lambda ufunc: str(UFUNCS[ufunc]))
def test_a_loop_gives_the_functions_value_at_special_values_and_in_the_tails(ufunc, dtype):
    inputs = operands(ufunc, dtype)
    with np.errstate(all="ignore"), osw.config(prefer="llvm"), osw.record() as ran:
        found = one_graph(lambda *xs: ufunc(*xs))(*inputs)
        # NumPy's own result is a difference of rounded numbers where it is near zero.
        assert_same(found, ufunc(*inputs), cancels=ufunc is np.logaddexp2)
    assert [each.backend for each in ran] == ["llvm"]
