"""Quantized nodes beside ONNX Runtime. Weights have 7 bits, which it sums exactly on any CPU."""

import ml_dtypes
import numpy as np
import pytest

import opswitch as osw
from tests.formats.onnx.models import as_tuple, on_onnx_runtime
from tests.formats.onnx.nodes.quantized_models import fed, floats, integers, of_node, scales
from tests.support import assert_close

pytestmark = pytest.mark.peers


def both(op, *inputs, **attributes):
    network = of_node(op, *inputs, **attributes)
    with osw.config(fallback="error"):
        ours = as_tuple(osw.load_onnx(network.model())(**network.feed))
    return zip(ours, on_onnx_runtime(network.model(), *network.feed.values()), strict=True)


def assert_same(op, *inputs, **attributes):
    for ours, theirs in both(op, *inputs, **attributes):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def assert_near(op, *inputs, tolerance=1e-5, **attributes):
    for ours, theirs in both(op, *inputs, **attributes):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, tolerance)


def data(dtype, *shape):
    """With its scale and zero point."""
    return fed(integers(dtype, *shape)), scales(), integers(dtype, largest=100)


def weights(*shape, count=()):
    return integers("i1", *shape, largest=63), scales(*count, size=0.004), np.zeros(count, "i1")


def result(dtype, size=0.05):
    return scales(size=size), integers(dtype, largest=100)


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_products_are_exact(dtype):
    x, bias = data(dtype, 2, 8, 20, 20), integers("i4", 16, largest=9000)
    filters = weights(16, 8, 3, 3, count=[16])
    assert_same("QLinearConv", *x, *filters, *result(dtype), bias, pads=[1, 1, 1, 0])
    assert_same(
        "ms.QLinearConv", *data(dtype, 2, 9, 9, 8), *filters, *result(dtype), channels_last=1
    )
    a, b = data(dtype, 30, 50), weights(50, 16, count=[16])
    assert_same("QLinearMatMul", *a, *b, *result(dtype))
    assert_same("ms.QGemm", *a, *b, bias, *result(dtype), alpha=0.5)
    assert_same("ms.QGemm", *data(dtype, 50, 9), *weights(16, 50), bias, transA=1, transB=1)


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize(
    ("name", "size", "attributes"),
    [
        ("Sigmoid", 0.004, {}),
        ("LeakyRelu", 0.02, {"alpha": 0.2}),
        ("GlobalAveragePool", 0.02, {}),
        ("GlobalAveragePool", 0.02, {"channels_last": 1}),
        ("AveragePool", 0.02, {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2]}),
        ("AveragePool", 0.02, {"kernel_shape": [2, 3], "channels_last": 1}),
    ],
)
def test_a_node_of_one_quantized_input_is_exact(dtype, name, size, attributes):
    assert_same(f"ms.QLinear{name}", *data(dtype, 2, 5, 7, 6), *result(dtype, size), **attributes)


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_nodes_of_several_quantized_inputs_are_exact(dtype):
    a, b = data(dtype, 3, 40), data(dtype, 3, 40)
    for name in ("Add", "Mul"):
        assert_same(f"ms.QLinear{name}", *a, *data(dtype, 40), *result(dtype))
    assert_same("ms.QLinearConcat", *result(dtype), *a, *b, axis=1)
    assert_same("ms.QLinearWhere", fed(floats(3, 40) > 0), *a, *b, *result(dtype))
    assert_same("ms.NhwcMaxPool", data(dtype, 1, 6, 6, 4)[0], kernel_shape=[2, 2])
    for opset in (11, 13):
        stored = np.float32(1 / 256), np.array(np.iinfo(dtype).min, dtype)
        assert_same("ms.QLinearSoftmax", *data(dtype, 2, 3, 5), *stored, opset=opset, axis=1)


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2"])
def test_its_own_quantize_and_dequantize_are_exact(dtype):
    assert_same("ms.QuantizeLinear", fed(floats(4, 6)), scales(6), integers(dtype, 6), axis=1)
    assert_same("ms.DequantizeLinear", *data(dtype, 4, 6))


def test_products_that_give_floats():
    (a, a_scale, a_zero), (b, *others) = data("u1", 2, 9, 40), weights(40, 24, count=[24])
    assert_near("ms.DynamicQuantizeMatMul", fed(floats(2, 9, 40)), b, *others, floats(24))
    assert_near("ms.MatMulIntegerToFloat", a, b, a_scale, others[0], a_zero, others[1], floats(24))
    mask = fed(np.int32([9, 4]))
    inputs = a, b, floats(24), a_scale, others[0], mask, a_zero, others[1]
    assert_near("ms.QAttention", *inputs, num_heads=2)


def test_quantized_embeddings():
    tables = [integers("u1", *shape) for shape in ((50, 8), (12, 8), (2, 8), (8,), (8,))]
    ids, ones = fed(integers("u1", 2, 6, largest=49).astype("i4")), fed(np.ones((2, 6), "i4"))
    others = [*(scales() for _ in tables), *(integers("u1") for _ in tables)]
    assert_near("ms.QEmbedLayerNormalization", ids, ones, *tables, ones, *others, outputs=2)


@pytest.mark.parametrize("count", [(2,), (2, 64)])
def test_a_quantized_lstm_differs_by_the_rounding_of_its_state(count):
    (w, *of_w), (r, *of_r) = weights(2, 10, 64, count=count), weights(2, 16, 64, count=count)
    inputs = fed(floats(7, 3, 10)), w, r, floats(2, 128) / 4, *[None] * 4, *of_w, *of_r
    options = {"hidden_size": 16, "direction": "bidirectional", "outputs": 3}
    assert_near("ms.DynamicQuantizeLSTM", *inputs, tolerance=1 / 255, **options)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("features", [96, 100, 99])
@pytest.mark.parametrize("zeros", [None, "packed"])
def test_matmul_of_few_bits(bits, features, zeros):
    blocks = -(-features // 32)
    zeros = zeros and integers("u1", 20 * -(-blocks * bits // 8))
    weight = integers("u1", 20, blocks, 4 * bits)
    inputs = fed(floats(2, 3, features)), weight, scales(20 * blocks), zeros, None, floats(20)
    assert_near("ms.MatMulNBits", *inputs, K=features, N=20, bits=bits, block_size=32)


def test_matmul_of_few_bits_with_float_zeros_with_reordered_blocks_and_in_float16():
    a, b, steps, size = floats(3, 64), integers("u1", 20, 2, 16), scales(20, 2), {"K": 64, "N": 20}
    order = np.random.default_rng(0).permutation(64).astype("i4") // 32
    # With reordered blocks, ONNX Runtime 1.32 takes no notice of zero points.
    for others in ([7 + floats(20, 2)], [None, order]):
        assert_near("ms.MatMulNBits", fed(a), b, steps, *others, block_size=32, **size)
    halves = fed(a.astype("f2")), b, steps.astype("f2")
    assert_near("ms.MatMulNBits", *halves, block_size=32, tolerance=1e-3, **size)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
def test_rows_are_gathered_before_they_are_dequantized(dtype, has_zeros):
    per_item = 2 if dtype is np.uint8 else 1
    table, zeros = (integers("u1", 9, n // per_item).astype(dtype) for n in (64, 4))
    inputs = table, fed(np.array([[3, -1, 0]])), scales(9, 4), *[zeros] * has_zeros
    assert_same("ms.GatherBlockQuantized", *inputs, block_size=16)


def test_a_saved_product_of_full_bytes_is_exact_there_too(tmp_path):
    network = of_node("MatMulInteger", fed(integers("u1", 4, 64)), integers("u1", 64, 16))
    model = osw.load_onnx(network.model())
    osw.save_onnx(model, tmp_path / "again.onnx", **network.feed)
    (found,) = on_onnx_runtime(tmp_path / "again.onnx", *network.feed.values())
    np.testing.assert_array_equal(found, model(**network.feed), strict=True)
