"""Scans, positions of extremes and segments in generated kernels, against NumPy."""

import numpy as np
import pytest

import opswitch as osw
from tests.graph.passes.test_scatters import RANDOM, generated, values
from tests.kernels.llvm.support import assert_identical
from tests.support import assert_close, fenced, normal, one_graph

DTYPES = [np.dtype(code) for code in "?bIlfd"]
SHAPES = [((333,), 0), ((5, 70), 1), ((70, 21), 0), ((3, 4, 18), 1), ((40, 2), -1)]


@pytest.mark.sweep
@np.errstate(all="ignore")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("ufunc", [np.add, np.multiply, np.maximum, np.minimum])
def test_a_scan_along_any_axis(ufunc, dtype):
    for shape, axis in SHAPES[:3]:
        x, step = values(shape, dtype), f"{ufunc.__name__}.accumulate"
        found = generated(lambda x, axis=axis: ufunc.accumulate(x, axis), fenced(x), step=step)
        np.testing.assert_array_equal(found, ufunc.accumulate(x, axis), strict=True)


@pytest.mark.parametrize(("shape", "axis"), [*SHAPES, ((200_000,), 0), ((3000, 1100), 0)])
def test_a_running_sum_has_numpys_bits(shape, axis):
    x = normal(*shape)
    x.flat[0] = -0.0
    for layout in ("at the end", "reversed", "stepped"):
        found = generated(lambda x: x.cumsum(axis), fenced(x, layout), step="add.accumulate")
        assert_identical(found, x.cumsum(axis))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: (np.maximum.accumulate(c := x.cumsum(a), a) - c).max(a),
        lambda x, a: (c := np.exp(x).cumsum(a)) / c.max(a, keepdims=True),
        lambda x, a: (x - x.mean(a, keepdims=True)).cumsum(a),
        lambda x, a: x.cumsum(a).argmax(a),
        lambda x, a: x.cumsum(a).cumsum(1 - a),
        lambda x, a: np.broadcast_to(x[0, 0], x.shape).cumsum(a) + x,
        lambda x, a: np.cumsum(x > 0) + a,
    ],
)
def test_scans_among_reductions(function, axis):
    x = normal(37, 45, dtype="f8")
    found = generated(lambda x: function(x, axis), x, step="add.accumulate")
    assert_close(found, function(x, axis), 1e-12)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("function", [np.argmax, np.argmin])
def test_the_first_extreme_or_the_first_nan(function, dtype):
    for shape, axis in [*SHAPES[:3], ((6, 7), None)]:
        lowest = np.full(shape, -np.inf if dtype.kind == "f" else 0, dtype)
        for x in (values(shape, dtype), lowest, -lowest if dtype.kind == "f" else ~lowest):
            found = generated(lambda x, a=axis: function(x, a), fenced(x), step=function.__name__)
            assert_identical(np.asarray(found), np.asarray(function(x, axis)))


def test_one_program_serves_other_lengths_down_to_one():
    def function(x):
        return x.cumsum(1) * 2, (x * x).argmin(1, keepdims=True)

    compiled = one_graph(function)
    with osw.config(prefer="llvm"):
        for shape in ((40, 50), (41, 60), (42, 70), (43, 2), (44, 1), (1, 90)):
            for found, expected in zip(compiled(x := normal(*shape)), function(x), strict=True):
                assert_identical(found, expected)


@np.errstate(all="ignore")
@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
@pytest.mark.parametrize("ufunc", [np.add, np.maximum])
@pytest.mark.parametrize("starts", [[0, 3, 3, 4, 30], [9, 2, 35, 35, 0]])
def test_segments_that_are_empty_or_overlap(starts, ufunc, dtype):
    for shape, axis in (((40,), 0), ((40, 19), 0), ((3, 40), 1), ((2, 40, 3), 1)):
        x, step = values(shape, dtype), f"{ufunc.__name__}.reduceat"
        inputs = fenced(x), fenced(np.int32(starts))
        found = generated(lambda x, at, a=axis: ufunc.reduceat(x, at, a), *inputs, step=step)
        np.testing.assert_array_equal(found, ufunc.reduceat(x, starts, axis), strict=True)


@pytest.mark.parametrize("start", [-1, 40])
def test_a_segment_out_of_range_is_numpys_error(start):
    with osw.config(prefer="llvm"), pytest.raises(IndexError, match=f"index {start} out-of-bounds"):
        one_graph(np.add.reduceat)(fenced(RANDOM.random(40)), np.array([0, start, 5]))
