"""Quantized files run in integers, or on packed weights, and give what their nodes define."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import opswitch as osw
from tests.formats.onnx.nodes.quantized_models import (
    Network,
    fed,
    floats,
    integers,
    of_node,
    scales,
)
from tests.support import assert_close


def layers_of(model, **feed):
    with osw.config(prefer="llvm"), osw.record() as calls:
        result = model(**feed)
    steps = [x for x in calls if any(kind in x.op for kind in ("layer", "Conv", "Fully", "dot"))]
    return result, {(step.op, step.backend) for step in steps}


def run(network):
    """Our result, the reference's, and what ran the products."""
    model = network.model()
    found, layers = layers_of(osw.load_onnx(model), **network.feed)
    return found, ReferenceEvaluator(model).run(None, network.feed)[0], layers


def in_int8(layers):
    return layers and all(op.startswith("_int8") and backend == "llvm" for op, backend in layers)


@pytest.mark.parametrize("data", ["u1", "i1"])
@pytest.mark.parametrize("weights", ["u1", "i1"])
@pytest.mark.parametrize("zeros", [None, (), (24,)])
def test_matmul_integer_is_exact_with_any_zero_points(data, weights, zeros):
    a, b = fed(integers(data, 2, 7, 301)), integers(weights, 301, 24)
    points = [] if zeros is None else [fed(integers(data)), integers(weights, *zeros)]
    found, expected, layers = run(of_node("MatMulInteger", a, b, *points))
    np.testing.assert_array_equal(found, expected, strict=True)
    assert in_int8(layers)


@pytest.mark.parametrize(
    ("filters", "attributes"),
    [
        ((8, 6, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((8, 3, 3, 2), {"pads": [0, 1, 2, 0], "group": 2, "strides": [2, 1]}),
        ((6, 1, 3, 3), {"auto_pad": "SAME_UPPER", "group": 6, "strides": [2, 2]}),
    ],
)
def test_conv_integer_pads_with_the_zero_point(filters, attributes):
    x, w = fed(integers("u1", 2, 6, 8, 10)), integers("u1", *filters)
    network = of_node("ConvInteger", x, w, fed(np.uint8(77)), np.uint8(101), **attributes)
    found, expected, layers = run(network)
    np.testing.assert_array_equal(found, expected, strict=True)
    assert in_int8(layers)


def through_8_bits(n, x, scale, zero):
    return n("DequantizeLinear", n("QuantizeLinear", x, scale, zero), scale, zero)


def weights_in_8_bits(n, *shape, axis=0):
    values, zeros = integers("i1", *shape), np.zeros(shape[axis], "i1")
    return n("DequantizeLinear", values, scales(shape[axis], size=0.001), zeros, axis=axis)


def residual_network(dtype):
    n, lowest = Network(), np.array(np.iinfo(dtype).min, dtype)
    x = through_8_bits(n, fed(floats(2, 3, 20, 20)), scales(), lowest + 120)
    x = n("Conv", x, weights_in_8_bits(n, 16, 3, 3, 3), floats(16) / 4, pads=[1] * 4)
    x = n("MaxPool", through_8_bits(n, x, step := scales(), lowest), kernel_shape=[2, 2])
    x = through_8_bits(n, x, step, lowest)
    y = n("Conv", x, weights_in_8_bits(n, 16, 16, 3, 3), pads=[1] * 4)
    x = through_8_bits(n, n("Add", through_8_bits(n, y, scales(), lowest + 99), x), step, lowest)
    n("Gemm", n("Flatten", x), weights_in_8_bits(n, 5, 16 * 19 * 19), floats(5), transB=1)
    return n


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_a_qdq_network_keeps_its_values_in_8_bits_from_layer_to_layer(dtype):
    found, expected, layers = run(network := residual_network(dtype))
    # A sum that lies halfway between two steps may round either way.
    assert_close(found, expected, 2e-3)
    assert in_int8(layers)
    steps = osw.load_onnx(network.model()).plan(**network.feed).steps
    assert {x.dtype.itemsize for step in steps[:-1] for x in step.outputs} <= {1}


def test_a_qdq_network_gives_the_same_without_generated_code_and_after_saving(tmp_path):
    network = residual_network("i1")
    model = osw.load_onnx(network.model())
    expected = model(**network.feed)
    with osw.config(llvm=False):
        assert_close(model(**network.feed), expected, 1e-6)
    osw.save_onnx(model, tmp_path / "again.onnx", **network.feed)
    for again in (osw.load_onnx(tmp_path / "again.onnx"), pickle.loads(pickle.dumps(model))):
        found, layers = layers_of(again, **network.feed)
        assert_close(found, expected, 1e-6)
        assert in_int8(layers)
    on_reference = ReferenceEvaluator(str(tmp_path / "again.onnx")).run(None, network.feed)
    assert_close(on_reference[0], expected, 2e-3)


def test_a_dequantized_value_can_still_be_asked_for():
    n = Network()
    x = through_8_bits(n, fed(given := floats(4, 8)), np.float32(0.5), np.int8(3))
    n("MatMul", x, weights_in_8_bits(n, 8, 2, axis=1))
    found = osw.load_onnx(n.model(), outputs=x)(given)
    np.testing.assert_array_equal(found, np.rint(given * 2) / 2)


def test_scales_along_the_sum_are_computed_in_floats():
    n = Network()
    x = n("DequantizeLinear", fed(integers("u1", 4, 8)), scales(8), integers("u1", 8))
    n("MatMul", x, weights_in_8_bits(n, 8, 5, axis=0))
    found, expected, layers = run(n)
    assert_close(found, expected, 1e-5)
    assert layers and not any("int8" in op for op, _ in layers)


def test_a_negative_scale_turns_the_maximum_round():
    n = Network()
    x = n("DequantizeLinear", fed(integers("u1", 1, 2, 4, 4)), np.float32(-1), np.uint8(9))
    n("MaxPool", x, kernel_shape=[2, 2])
    np.testing.assert_array_equal(*run(n)[:2])


def test_dynamic_quantization_serves_every_length_with_one_program():
    n = Network()
    x, scale, zero = n("DynamicQuantizeLinear", fed(floats(1, 9, 96)), outputs=3)
    sums = n("MatMulInteger", x, integers("i1", 96, 128), zero)
    n("Mul", n("Cast", sums, to=1), n("Mul", scale, scales(128)))
    model, reference = osw.load_onnx(n.model()), ReferenceEvaluator(n.model())
    for length in range(9, 30, 3):
        found, layers = layers_of(model, v0=(x := floats(1, length, 96)))
        assert_close(found, reference.run(None, {"v0": x})[0], 1e-6)
        assert in_int8(layers)
    assert model.trace_count == 2


def only_weights(dtype, block, has_zeros, transposed=False, features=96):
    """`block` is 0 for one scale in each column, and None for one in all."""
    n, limits = Network(), ml_dtypes.iinfo(dtype)
    shape = () if block is None else (-(-features // block), 40) if block else (40,)
    values, zeros = (
        np.random.default_rng(1).integers(limits.min, limits.max + 1, each).astype(dtype)
        for each in ((features, 40), shape)
    )
    fields = [x.T if transposed else x for x in (values, scales(*shape), zeros)][: 2 + has_zeros]
    axis = int(bool(block) == transposed)
    weight = n("DequantizeLinear", *fields, axis=axis, block_size=block or 0)
    x = fed(floats(5, features))
    n("Gemm", x, weight, floats(40), transB=1) if transposed else n("MatMul", x, weight)
    return n


def is_packed(network):
    with osw.config(prefer="llvm"):
        steps = osw.load_onnx(network.model()).plan(**network.feed).steps
    return any("_packed_FullyConnected" in x.ops and x.decision.backend == "llvm" for x in steps)


@pytest.mark.sweep(turns=2)
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize(("block", "has_zeros"), [(32, 0), (64, 1), (0, 1), (None, 0)])
@pytest.mark.parametrize("transposed", [False, True])
def test_quantized_weights_of_float_data_stay_packed(dtype, block, has_zeros, transposed):
    network = only_weights(dtype, block, has_zeros, transposed)
    assert_close(*run(network)[:2], 3e-6)
    assert is_packed(network)


def test_weights_that_fill_no_whole_words_are_multiplied_as_floats():
    network = only_weights(ml_dtypes.int4, 32, True, features=99)
    assert_close(*run(network)[:2], 3e-6)
    assert not is_packed(network)


def test_a_gradient_passes_through_packed_weights():
    model = osw.load_onnx(only_weights(ml_dtypes.int4, 32, True).model())
    weights, slope = model(np.eye(96, dtype="f4")), floats(3, 40)
    (gradient,) = osw.vjp(model, floats(3, 96))[1](slope)
    assert_close(gradient, slope @ weights.T, 1e-5)


def test_a_model_with_packed_weights_is_saved_with_them_packed(tmp_path):
    network = only_weights(ml_dtypes.int4, 32, True)
    model, path = osw.load_onnx(network.model()), tmp_path / "again.onnx"
    osw.save_onnx(model, path, **network.feed)
    expected = model(**network.feed)
    assert_close(ReferenceEvaluator(str(path)).run(None, network.feed)[0], expected, 3e-6)
    np.testing.assert_array_equal(osw.load_onnx(path)(**network.feed), expected)
    assert path.stat().st_size < 4 * 96 * 40 / 2


def test_blocks_that_are_named_in_their_own_order_change_nothing():
    inputs = fed(floats(3, 64)), integers("u1", 20, 2, 16), scales(20, 2), integers("u1", 20)
    networks = (
        of_node("ms.MatMulNBits", *inputs, order, K=64, N=20, block_size=32)
        for order in (None, np.arange(64, dtype="i4") // 32)
    )
    assert_close(*(osw.load_onnx(each.model())(**each.feed) for each in networks), 3e-6)


def test_a_scale_that_a_call_replaces_is_not_taken_for_its_initializer():
    n, zero = Network(), np.uint8(0)
    x = n("DequantizeLinear", fed(np.uint8([8, 100])), np.float32(0.5), zero)
    n("QuantizeLinear", x, np.float32(0.5), zero)
    model = n.model()
    model.graph.input.append(helper.make_tensor_value_info("v3", TensorProto.FLOAT, []))
    assert osw.load_onnx(model)(**n.feed, v3=np.float32(2)).tolist() == [2, 25]


def test_weights_that_are_an_input_are_read_as_they_are_now():
    n, x, weight = Network(), floats(2, 32), integers("i1", 32, 8)
    n("MatMul", fed(x), n("DequantizeLinear", fed(weight), np.float32(0.5)))
    model = osw.load_onnx(n.model())
    for _ in range(2):
        weight[:] = integers("i1", 32, 8)
        assert_close(osw.vjp(lambda x: model(v2=x, v0=weight), x)[0], x @ weight / 2)


def test_float16_saturates_at_the_ends_of_16_bits():
    inputs = fed(np.float16([4e4, -4e4, 1])), np.float16(0.5), np.int16(0)
    model = (network := of_node("QuantizeLinear", *inputs, precision=10)).model()
    model.opset_import[0].version = 23
    assert osw.load_onnx(model)(**network.feed).tolist() == [32767, -32768, 2]


def test_scales_that_are_an_input_get_their_gradient():
    x, steps = floats(3, 32), scales(20, 1)
    inputs = fed(x), integers("u1", 20, 1, 16), fed(steps)
    model = osw.load_onnx(of_node("ms.MatMulNBits", *inputs, K=32, N=20, block_size=32).model())
    y, pullback = osw.vjp(lambda given: model(x, given), steps)
    assert_close(pullback(np.ones_like(y))[0], y.sum(0)[:, None] / steps)
