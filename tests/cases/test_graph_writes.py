"""A write inside a compiled function reaches every view of the array, as it does outside."""

import numpy as np
import pytest

from opswitch import ops
from tests.support import assert_close, normal, reference


def test_a_layers_result_can_be_the_out_of_an_activation(run):
    x, w, other = normal(1, 3, 5), normal(4, 3, 1), normal(1, 4, 5)

    def block(x, other):
        return ops.activation(other, act_type="tanh", out=ops.convolution(x, w), req="add")

    assert_close(run(block, x, other), reference("Convolution", x, w) + np.tanh(other))


@pytest.mark.parametrize("batch", [1, 2])
def test_a_slice_sees_a_later_write_to_its_array(run, batch):
    def block(x):
        y = ops.batch_norm(x, *np.ones((4, 3), np.float32))
        part = ops.slice_axis(y, axis=-1, begin=0, end=2)
        ops.abs(x, out=y)
        return part + part

    x = normal(batch, 3, 1, 6)
    assert_close(run(block, x), 2 * np.abs(x[..., :2]))
