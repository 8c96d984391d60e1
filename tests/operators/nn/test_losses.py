import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import opswitch as osw
from opswitch import ops
from tests.support import BACKENDS, assert_close, normal, one_graph

with_gradient = osw.value_and_grad(ops.softmax_cross_entropy)
BOTH = pytest.mark.parametrize("run", [with_gradient, one_graph(with_gradient)])


def test_it_is_a_sum_in_an_array_of_one_element_as_in_mxnet():
    found = ops.softmax_cross_entropy(np.float32([[1, 2, 3], [11, 7, 5]]), np.float32([2, 0]))
    assert found.dtype == np.float32
    assert_close(found, np.array([0.4281871]), 1e-6)


@BOTH
@pytest.mark.parametrize("settings", BACKENDS)
@pytest.mark.parametrize("scale", [1, 1e4, 1e30])
def test_no_score_is_too_large_and_a_class_may_be_ruled_out(scale, settings, run):
    scores, labels = normal(300, 100) * np.float32(scale), np.arange(300) % 99
    scores[:, 99] = -np.inf
    with osw.config(**settings):
        value, gradient = run(scores, labels)
    exact = scores.astype(float)
    assert_close(value, -log_softmax(exact, 1)[range(300), labels].sum(keepdims=True), 1e-5)
    assert_close(gradient, softmax(exact, 1) - np.eye(100)[labels], 1e-5)


@BOTH
@pytest.mark.parametrize("bad", [3, -1, np.nan])
def test_a_label_that_is_no_class_is_an_error(bad, run):
    with pytest.raises(ValueError, match=rf"'label' must hold ids from 0 to 2, got {bad} at \[1\]"):
        run(normal(2, 3), np.array([0, bad]))


def test_one_hot_labels_are_refused():
    with pytest.raises(ValueError, match=r"'label' must have shape \(2,\), one class for each row"):
        ops.softmax_cross_entropy(normal(2, 3), np.eye(2, 3))
