"""Our int8 files stay in 8 bits without their notes and elsewhere, and so do other tools' here."""

import onnx
import pytest

import opswitch as osw
from opswitch import ops
from tests.formats.onnx.models import on_onnx_runtime
from tests.support import assert_close, normal

X = normal(4, 8, 12, 12)


def block(x):
    """With a clip, a sum, and a filter whose weights are nothing beside its bias."""
    wide, narrow, bias = normal(16, 8, 3, 3) / 4, normal(16, 16, 1, 1) / 4, normal(16)
    wide[3] *= 1e-9
    x = ops.clip(ops.convolution(x, wide, bias, pad=1), a_min=0, a_max=6)
    return ops.convolution(ops.relu(ops.convolution(x, narrow, bias) + x), narrow)


@pytest.fixture
def small(tmp_path):
    model = osw.quantize(osw.compile(block, fullgraph=True), [X])
    osw.save_onnx(model, tmp_path / "small.onnx", X)
    return model


def layers_of(model):
    names = [step.decision.op for step in model.plan(X).steps]
    return [x for x in names if any(kind in x for kind in ("Conv", "Fully", "layer"))]


def assert_three_int8_layers(model):
    assert [name.startswith("_int8") for name in layers_of(model)] == [True] * 3


def test_a_file_without_its_notes_stays_in_int8(small, tmp_path):
    file = onnx.load(tmp_path / "small.onnx")
    del file.metadata_props[:]
    for node in file.graph.node:
        del node.metadata_props[:]
    assert_three_int8_layers(again := osw.load_onnx(file))
    # A value that lies halfway between two steps may round either way.
    assert_close(again(X), small(X), 0.01)
    assert_close(small(X), block(X), 0.03)


@pytest.mark.peers
def test_onnx_runtime_multiplies_each_layer_in_8_bits(small, tmp_path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(tmp_path / "small.onnx", options)
    kinds = [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]
    products = [x for x in kinds if any(kind in x for kind in ("Conv", "MatMul", "Gemm"))]
    assert products == ["QLinearConv", "MatMulIntegerToFloat", "MatMulIntegerToFloat"]


@pytest.mark.peers
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_what_onnx_runtimes_quantizer_writes_runs_in_int8(form, tmp_path):
    from onnxruntime import quantization

    class Batches(list):
        def get_next(self):
            return self.pop() if self else None

    paths = tmp_path / "float32.onnx", tmp_path / "int8.onnx"
    osw.save_onnx(osw.compile(block, fullgraph=True), paths[0], X)
    if form == "dynamic":
        quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType.QUInt8)
    else:
        options = {"quant_format": quantization.QuantFormat[form], "reduce_range": True}
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            *paths, Batches([{"x": X}]), activation_type=unsigned, **options
        )
    model = osw.load_onnx(paths[1])
    assert len(layers := layers_of(model)) >= 3 and all(x.startswith("_int8") for x in layers)
    assert_close(model(X), on_onnx_runtime(paths[1], X)[0], 0.02)
