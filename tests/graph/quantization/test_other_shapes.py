"""What calibration learns at one shape must be found again in the trace of another."""

import numpy as np
import pytest

import opswitch as osw
from opswitch import Spec, ops
from tests.formats.onnx.models import loaded, steps_of
from tests.graph.quantization.test_quantize import assert_near, operators_of
from tests.support import normal, one_graph

WEIGHT, PLACES = normal(16, 16), normal(1, 200, 16)
# Whether the Expand and the Reshape leave a step, and which, depends on the lengths.
MASKED = """net (float[b, n, 16] x, float[b, n, 1] mask) => (float[b, n, 16] y) {
    whole = Constant <value_ints = [0, -1, 1]> ()
    lengths = Shape(mask)
    spread = Expand(mask, lengths)
    shaped = Reshape(spread, whole)
    masked = Mul(x, shaped)
    y = MatMul(masked, w)
}"""


def with_places(x):
    return ops.fully_connected(np.tanh(x + PLACES), WEIGHT, flatten=False)


def is_int8(model, *inputs):
    return "_int8_FullyConnected" in operators_of(model, *inputs)


@pytest.mark.parametrize(("calibrated", "called"), [(1, 4), (4, 1)])
def test_a_sum_that_broadcasts_at_some_batch_sizes_leaves_its_layer_in_int8(calibrated, called):
    x = normal(4, 200, 16)
    model = osw.quantize(with_places, [x[:calibrated]])
    assert is_int8(model, x[:called])
    assert_near(model(x[:called]), with_places(x[:called]), 0.03)


def test_views_that_only_some_traces_have_leave_a_layer_in_int8():
    x, mask = normal(4, 200, 16), np.ones((4, 200, 1), "float32")
    full = loaded(MASKED, w=WEIGHT)
    model = osw.quantize(full, [(x, mask)])
    for batch, length in ((4, 200), (1, 1), (1, 7), (3, 9), (2, 2)):
        inputs = x[:batch, :length], mask[:batch, :length]
        assert is_int8(model, *inputs)
        assert_near(model(*inputs), full(*inputs), 0.03)


def test_a_layer_whose_input_is_another_function_at_this_shape_stays_float32():
    def layer(x):
        bound = np.maximum if x.shape[0] > 1 else np.minimum
        return ops.fully_connected(bound(x, -x), WEIGHT)

    model = osw.quantize(layer, [normal(64, 16)])
    assert is_int8(model, normal(2, 16))
    assert "was not calibrated" in str(model.plan(normal(1, 16)))


@pytest.mark.parametrize("quantized", [False, True], ids=["float32", "int8"])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_file_with_a_free_batch_gives_the_plan_of_each_batch_size(batch, quantized, tmp_path):
    x = normal(batch, 200, 16)
    model = osw.quantize(with_places, [x[:1]]) if quantized else one_graph(with_places)
    osw.save_onnx(model, tmp_path / "net.onnx", Spec(("batch", 200, 16), "float32"))
    again = osw.load_onnx(tmp_path / "net.onnx")
    assert steps_of(again.plan(x)) == steps_of(model.plan(x))
    assert is_int8(again, x) == quantized
    np.testing.assert_array_equal(again(x), model(x))
