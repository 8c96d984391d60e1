import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from tests.support import normal


@pytest.mark.parametrize(
    ("call", "plain"),
    [
        (ops.transpose, np.transpose),
        (lambda x: ops.transpose(x, axes=()), np.transpose),
        (lambda x: ops.transpose(x, axes=[1, -1, 0]), lambda x: x.transpose(1, 2, 0)),
        (lambda x: ops.slice_axis(x, axis=-1, begin=-3, end=None), lambda x: x[..., -3:]),
        (lambda x: ops.slice_axis(x, axis=1, begin=1, end=-1), lambda x: x[:, 1:-1]),
    ],
)
def test_results_are_views_whose_gradients_return_each_element_to_its_place(call, plain):
    x = normal(2, 3, 4)
    np.testing.assert_array_equal(call(x), plain(x), strict=True)
    assert np.shares_memory(call(x), x)
    y, pullback = osw.vjp(call, x)
    expected = np.zeros_like(x)
    plain(expected)[...] = y
    np.testing.assert_array_equal(pullback(y)[0], expected, strict=True)


def test_a_transpose_may_be_written_over_its_input():
    x = normal(5, 5)
    expected = x.T.copy()
    np.testing.assert_array_equal(ops.transpose(x, out=x), expected)


@pytest.mark.parametrize(("begin", "end"), [(0, 5), (3, 1), (-5, 2), (5, None)])
def test_a_slice_outside_its_axis_is_refused(begin, end):
    with pytest.raises(osw.OpswitchError, match="slice_axis: .*of length 4"):
        ops.slice_axis(normal(4), axis=0, begin=begin, end=end)


@pytest.mark.parametrize("axes", [(0,), (0, 0), (0, 2)])
def test_axes_that_are_no_permutation_are_refused(axes):
    with pytest.raises(osw.OpswitchError, match="transpose: attribute 'axes'"):
        ops.transpose(normal(2, 3), axes=axes)


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 3, 0)])
def test_the_gradient_of_flatten_has_the_shape_of_its_input(shape):
    x = normal(*shape)
    y, pullback = osw.vjp(ops.flatten, x)
    np.testing.assert_array_equal(pullback(y)[0], x, strict=True)
