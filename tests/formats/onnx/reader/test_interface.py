import pickle

import numpy as np
import pytest
from onnx import helper

import opswitch as osw
from tests.formats.onnx.models import parsed
from tests.support import assert_close, normal


@pytest.fixture
def layer():
    text = "g (float[batch, 4] x) => (float[batch, ?] y) { h = MatMul(x, w) y = Relu(h) }"
    model = parsed(text, w=normal(4, 3))
    model.producer_name = "us"
    helper.set_model_props(model, {"labels": "a,b,c"})
    return model


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_a_model_loads_from_its_bytes(layer, kind):
    model, x = osw.load_onnx(kind(contents := layer.SerializeToString())), normal(2, 4)
    assert_close(model(x), np.maximum(x @ normal(4, 3), 0))
    for wrong in (contents[:-9], b"", b"model.onnx"):
        with pytest.raises(osw.OpswitchError, match="no ONNX model"):
            osw.load_onnx(kind(wrong))


def test_a_model_and_its_copies_show_what_the_file_declares(layer):
    model = osw.load_onnx(layer)
    small = osw.quantize(model, [normal(8, 4)])
    for each in (model, small, *pickle.loads(pickle.dumps([model, small]))):
        ((x,), (y,)), metadata = (each.inputs, each.outputs), each.metadata
        assert (x.name, x.dtype, x.shape, y.shape) == ("x", "f4", ("batch", 4), ("batch", None))
        assert (metadata.producer, metadata.properties) == ("us", {"labels": "a,b,c"})
        assert metadata.opsets[""] == 21
    assert repr(model.outputs) == "(<'y': float32[batch, any]>,)"


def test_what_is_not_declared_is_none(layer):
    assert repr(osw.load_onnx(layer, outputs="h").outputs) == "(<'h': unknown>,)"
    plain = osw.compile(lambda x: x)
    assert (plain.inputs, plain.outputs, plain.metadata) == ((), (), None)
