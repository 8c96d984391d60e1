import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from tests.support import assert_close, normal


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32])
def test_each_row_is_standardized_then_scaled_and_shifted(dtype):
    inputs = (np.array(each, dtype) for each in ([[1, 5], [700, 100]], [2, 3], [10, 20]))
    result = ops.layer_norm(*inputs, eps=0)
    assert result.dtype == (np.float64 if dtype is np.int32 else dtype)
    assert_close(result, np.array([[8, 23], [12, 17]]))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_an_empty_array_stays_empty(shape):
    assert ops.layer_norm(normal(*shape), normal(shape[1]), normal(shape[1])).shape == shape


def test_a_gamma_of_another_length_is_refused():
    with pytest.raises(osw.OpswitchError, match=r"LayerNorm: 'gamma' must have shape \(2,\)"):
        ops.layer_norm(normal(2, 3), normal(3), normal(2), axis=0)
