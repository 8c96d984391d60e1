"""A network's sigmoid keeps its tail where a later function would magnify the loss."""

import numpy as np
import onnx
import pytest

import opswitch as osw
from opswitch import ops
from tests.formats.onnx.models import on_onnx_runtime


@pytest.mark.peers
@pytest.mark.parametrize(
    "after", [np.sqrt, np.cbrt, lambda x: x**0.1, lambda x: x**-0.5, lambda x: x**-2]
)
def test_a_root_or_a_negative_power_of_a_sigmoid_is_exact(after, tmp_path):
    weight, x = np.eye(2, dtype=np.float32), np.float32([[-30, -20]])

    def network(x):
        return after(ops.activation(ops.fully_connected(x, weight), act_type="sigmoid"))

    osw.save_onnx(osw.compile(network), path := tmp_path / "network.onnx", x)
    (got,) = on_onnx_runtime(onnx.load(path), x)
    np.testing.assert_allclose(got, network(x), rtol=1e-5)
