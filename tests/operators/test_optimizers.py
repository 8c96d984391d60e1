import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.dispatch import cache
from tests.support import assert_close, normal, run_on

OPTIONS = {"lr": 0.5, "wd": 0.2, "rescale_grad": 2.0, "clip_gradient": 3.0}


def gradient():
    return osw.RowSparse(np.float32([[1.0], [-4.0]]), [2, 0], (3, 1))


def test_the_gradient_is_rescaled_and_clipped_and_the_decay_is_not():
    weight = np.float32([[10], [10], [10]])
    assert ops.sgd_update(weight, osw.to_dense(gradient()), **OPTIONS) is None
    assert_close(weight, np.array([[10.5], [9], [8]]))


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
@pytest.mark.parametrize(("lazy", "untouched"), [(True, 10), (False, 9)])
def test_a_lazy_update_leaves_other_rows_alone(lazy, untouched, stype):
    weight = ops.cast_storage(np.float32([[10], [10], [10]]), stype=stype)
    run_on("sparse", "sgd_update", weight, gradient(), lazy_update=lazy, **OPTIONS)
    assert_close(weight, np.array([[10.5], [untouched], [8]]))


def test_a_row_sparse_weight_that_lacks_a_row_is_left_unchanged():
    weight = osw.RowSparse([[1.0], [1.0]], [0, 1], (3, 1))
    with pytest.raises(ValueError, match="lacks row 2"):
        ops.sgd_update(weight, gradient(), lr=1.0, wd=0.5, lazy_update=False)
    assert weight.values.tolist() == [[1], [1]]


def test_a_strided_weight_takes_a_wider_gradient():
    block = np.zeros((3, 2), np.float32)
    ops.sgd_update(block[:, 1], osw.RowSparse([1.0, 1.0], [2, 2], (3,)), lr=1.0)
    assert block.tolist() == [[0, 0], [0, 0], [0, -2]]


def test_the_gradient_may_be_the_weight():
    weight = normal(4, 3)
    ops.sgd_update(weight, weight, lr=0.5, wd=0.5)
    assert_close(weight, 0.25 * normal(4, 3))


def test_a_new_learning_rate_makes_no_new_plan():
    weight = np.zeros((3, 1), np.float32)
    ops.sgd_update(weight, gradient(), lr=1.0)
    count = len(cache.plans)
    ops.sgd_update(weight, gradient(), lr=0.25)
    assert len(cache.plans) == count
    assert weight.ravel().tolist() == [5, 0, -1.25]


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (osw.constant(np.zeros((3, 1))), "read-only"),
        (np.zeros((3, 1), int), "'weight' must have a float dtype"),
        (np.zeros((3, 2)), "'grad' must have shape"),
    ],
)
def test_a_weight_that_cannot_be_updated_is_refused(weight, message):
    with pytest.raises(osw.OpswitchError, match=message):
        ops.sgd_update(weight, gradient(), lr=1.0)
