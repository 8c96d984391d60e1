import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import ops
from tests.support import BACKENDS, assert_close, one_graph

ONES = np.ones((300, 400), np.float32)


def dropped(x):
    return ops.dropout(x, p=0.25, training=True)


@one_graph
def both_ways(x):
    y, pullback = osw.vjp(dropped, x)
    return y, pullback(np.ones_like(y))[0]


@pytest.fixture(autouse=True)
def _seeded():
    np.random.seed(0)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_share_p_is_dropped_and_the_rest_is_scaled(dtype):
    y = dropped(ONES.astype(dtype))
    assert y.dtype == dtype and np.unique(y).tolist() == [0, dtype(1 / 0.75)]
    assert abs((y == 0).mean() - 0.25) < 0.005


@pytest.mark.parametrize(("p", "factor"), [(0.0, 1), (1.0, 0)])
def test_the_ends_of_the_range_keep_all_or_nothing(p, factor):
    np.testing.assert_array_equal(ops.dropout(ONES, p=p, training=True), ONES * factor)


def test_the_mask_is_shared_along_the_axes():
    y = ops.dropout(ONES, axes=(-2,), training=True)
    assert (y == y[0]).all() and set(y[0]) == {0, 2}


@pytest.mark.parametrize("settings", BACKENDS)
def test_each_compiled_call_has_a_new_mask_which_its_gradient_shares(settings):
    with osw.config(**settings):
        (y, dx), (later, _) = both_ways(ONES), both_ways(ONES)
        np.testing.assert_array_equal(dx, y)
        assert (y != later).mean() > 0.3


def test_an_element_that_is_zero_and_kept_gets_its_gradient():
    _, pullback = osw.vjp(dropped, np.zeros_like(ONES))
    first, again = pullback(ONES), pullback(ONES)
    assert abs(first[0].mean() - 1) < 0.01
    np.testing.assert_array_equal(first, again)


def test_two_calls_on_one_constant_are_neither_folded_nor_merged():
    twice = one_graph(lambda x: (dropped(ONES) + x, dropped(ONES) + x))
    assert len({each.tobytes() for _ in range(2) for each in twice(ONES)}) == 4


def test_the_mask_is_applied_in_a_generated_loop():
    with osw.record() as calls:
        both_ways(ONES)
    assert [(call.op, call.backend) for call in calls] == [("_random", "numpy"), ("_loop", "llvm")]


def test_a_seed_gives_the_same_masks_compiled_or_not():
    def masks(function):
        np.random.seed(7)
        return [function(ONES[:length]) for length in (300, 300, 20, 50)]

    np.testing.assert_equal(masks(one_graph(dropped)), masks(dropped))


def test_a_derived_operator_may_use_it():
    @osw.operator(derive=True)
    def noisy_square(x):
        return dropped(x * x)

    y, pullback = osw.vjp(noisy_square, ONES)
    assert_close(pullback(ONES)[0], 2 * y)
    assert (noisy_square(ONES) != noisy_square(ONES)).any()


def test_a_sparse_input_falls_back():
    with osw.config(fallback="ignore"):
        y, dx = both_ways(csr_array(ONES))
    np.testing.assert_array_equal(osw.to_dense(dx), y)
    with osw.config(fallback="error"), pytest.raises(osw.FallbackError):
        dropped(csr_array(ONES))


def test_integers_are_refused_in_training():
    with pytest.raises(TypeError, match="Dropout: 'data' must have a float dtype"):
        dropped(np.ones(3, int))
