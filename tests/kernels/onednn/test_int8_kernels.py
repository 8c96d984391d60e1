import itertools
import os
import subprocess
import sys

import numpy as np
import pytest

import opswitch as osw
from opswitch.dispatch.call import plan_for
from opswitch.dispatch.operator import definition_of
from opswitch.graph.tuning.candidates import candidates
from opswitch.operators.fused.int8 import MAX_PRODUCTS, NARROW_WEIGHT, largest_weight
from opswitch.operators.fused.loop_functions import NotFinite
from tests.support import assert_close, normal, reference, run_on

pytestmark = pytest.mark.onednn

BYTES = ["uint8", "int8"]
RESULTS = [*BYTES, "float32"]
GEOMETRIES = {
    "3x3": ((2, 16, 9, 9), (24, 16, 3, 3), {"pad": 1}),
    "1x1": ((1, 64, 7, 7), (80, 64, 1, 1), {"stride": 2}),
    "three channels": ((1, 3, 20, 20), (16, 3, 7, 7), {"stride": 2, "pad": 3}),
    "odd channels": ((3, 5, 6, 7), (7, 5, 2, 3), {"dilate": 2, "pad": 1}),
    "one filter": ((1, 1, 6, 6), (1, 1, 3, 3), {}),
    "depthwise": ((2, 32, 8, 8), (32, 1, 3, 3), {"num_group": 32, "pad": 1}),
    "groups": ((1, 32, 6, 6), (64, 16, 3, 3), {"num_group": 2, "pad": 1}),
    "odd groups": ((1, 15, 6, 6), (9, 5, 3, 3), {"num_group": 3, "pad": 1}),
    "1-d": ((2, 8, 17), (12, 8, 3), {"pad": 1}),
    "3-d": ((1, 8, 4, 5, 5), (8, 8, 2, 3, 3), {"pad": 1}),
}


def integers(dtype, shape, limit=255):
    low, high = max(np.iinfo(dtype).min, -limit), min(np.iinfo(dtype).max, limit)
    return np.random.default_rng(shape).integers(low, high, shape, dtype, endpoint=True)


def vector(count, size):
    return np.linspace(size / 2, size, count, dtype=np.float32)


def parameters(shape):
    weight = osw.constant(integers("int8", shape, largest_weight()))
    return weight, vector(shape[0], 0.01 / np.sqrt(weight[0].size)), 10 * normal(shape[0])


def assert_agrees(op, *inputs, **attrs):
    """An 8-bit result may differ by one where float32 rounds a near tie the other way."""
    actual, expected = run_on("onednn", op, *inputs, **attrs), reference(op, *inputs, **attrs)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype == np.float32:
        assert_close(actual, expected, 1e-5)
    else:
        difference = np.abs(actual.astype(int) - expected)
        assert difference.max() <= 1
        assert np.count_nonzero(difference) <= 1 + difference.size // 50


@pytest.mark.parametrize(("source", "dtype"), list(itertools.product(BYTES, RESULTS)))
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_convolution_agrees_with_the_reference(geometry, source, dtype):
    data, weight, attrs = GEOMETRIES[geometry]
    inputs = integers(source, data), *parameters(weight)
    assert_agrees("_int8_Convolution", *inputs, act="relu", dtype=dtype, **attrs)


@pytest.mark.parametrize(("added", "dtype"), list(itertools.product(RESULTS, RESULTS)))
@pytest.mark.parametrize("geometry", ["3x3", "1x1", "depthwise", "odd groups", "one filter"])
def test_an_addend_of_any_dtype_is_added_and_left_unchanged(geometry, added, dtype):
    data, weight, attrs = GEOMETRIES[geometry]
    inputs = integers("uint8", data), *parameters(weight), vector(weight[0], 0.77), None
    shape = reference("_int8_Convolution", *inputs, **attrs).shape
    addend = 50 * normal(*shape) if added == "float32" else integers(added, shape)
    before = addend.copy()
    assert_agrees(
        "_int8_Convolution", *inputs, addend, act="leaky", alpha=0.3, dtype=dtype, **attrs
    )
    np.testing.assert_array_equal(addend, before)


@pytest.mark.parametrize("geometry", ["3x3", "1x1", "depthwise"])
@pytest.mark.parametrize(
    "act", ["sigmoid", "tanh", "softrelu", "elu", "selu", "gelu", "prelu", "clip"]
)
def test_each_activation_comes_before_the_factor(act, geometry):
    data, weight, attrs = GEOMETRIES[geometry]
    slopes = vector(weight[0], 0.4) if act == "prelu" else None
    inputs = integers("int8", data), *parameters(weight), vector(weight[0], 3), slopes
    assert_agrees("_int8_Convolution", *inputs, act=act, alpha=0.5, beta=6, dtype="int8", **attrs)


@pytest.mark.parametrize(("source", "dtype"), list(itertools.product(BYTES, RESULTS)))
@pytest.mark.parametrize(
    ("shape", "features", "flatten"),
    [((1, 300), 300, True), ((5, 3, 4), 12, True), ((2, 3, 7), 7, False), ((9,), 9, False)],
)
def test_fully_connected_agrees_with_the_reference(shape, features, flatten, source, dtype):
    inputs = integers(source, shape), *parameters((10, features)), vector(10, 0.9)
    assert_agrees("_int8_FullyConnected", *inputs, flatten=flatten, dtype=dtype)


@pytest.mark.parametrize("source", BYTES)
@pytest.mark.parametrize("pool_type", ["max", "avg"])
@pytest.mark.parametrize("channels", [3, 80])
@pytest.mark.parametrize(
    "attrs",
    [
        {"kernel": 3, "stride": 2, "pad": 1},
        {"kernel": 3, "pad": 1, "count_include_pad": False},
        {"kernel": 2, "stride": 2, "pooling_convention": "full"},
        {"global_pool": True},
    ],
)
def test_pooling_agrees_with_the_reference(attrs, channels, pool_type, source):
    factor = vector(channels, 2.137) if pool_type == "avg" else None
    data = integers(source, (2, channels, 7, 9))
    assert_agrees("_int8_Pooling", data, factor, pool_type=pool_type, **attrs)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("shape", [(2, 3, 40, 40), (4, 20), (2, 5, 3), (7,), (1, 1, 3, 3)])
@pytest.mark.parametrize("view", [np.asarray, np.asfortranarray, np.flip])
def test_quantize_agrees_with_the_reference(shape, dtype, view):
    data = view(normal(*shape))
    data[(0,) * data.ndim], data[(-1,) * data.ndim] = 1e15, -1e15
    for count in {1, *shape[1:2]}:
        assert_agrees("_int8_quantize", data, vector(count, 90), dtype=dtype)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_quantize_refuses_what_is_not_finite(value):
    with osw.config(prefer="onednn"), pytest.raises(NotFinite, match="NaN or an infinity"):
        osw.invoke("_int8_quantize", np.float32([[1, value]]), vector(1, 1), dtype="int8")


@pytest.mark.parametrize("level", [NARROW_WEIGHT, -NARROW_WEIGHT, 127, -128])
@pytest.mark.parametrize("value", [np.uint8(255), np.int8(127), np.int8(-128)])
def test_the_largest_products_are_summed_exactly(value, level):
    data, weight = np.full((1, 32, 5, 5), value), np.full((16, 32, 3, 3), level, np.int8)
    scale, bias = np.ones(16, np.float32), np.zeros(16, np.float32)
    with osw.record() as calls:
        result = osw.invoke("_int8_Convolution", data, osw.constant(weight), scale, bias)
    np.testing.assert_array_equal(result, np.full((1, 16, 3, 3), 288 * int(value) * level))
    fits = abs(level) == NARROW_WEIGHT or largest_weight() > NARROW_WEIGHT
    assert calls[0].backend == ("onednn" if fits else "numpy")


def paired_weights(shape):
    """Each pair of channels 2k and 2k + 1 reaches 127, and any other two may reach 254."""
    rng = np.random.default_rng(shape)
    first = rng.choice([0, 63, 127], (shape[0], shape[1] // 2, *shape[2:]))
    weight = np.stack([first, 127 - first], 2).reshape(shape).astype(np.int8)
    weight[::2] *= -1
    return osw.constant(weight)


@pytest.mark.parametrize(
    ("op", "data", "weight", "attrs"),
    [
        *(("_int8_Convolution", *GEOMETRIES[name]) for name in ("3x3", "1x1", "1-d", "3-d")),
        ("_int8_Convolution", (1, 4, 20, 20), (16, 4, 7, 7), {"stride": 2, "pad": 3}),
        ("_int8_Convolution", (2, 12, 9, 9), (5, 12, 2, 3), {"dilate": 2}),
        ("_int8_Convolution", (1, 516, 3, 3), (70, 516, 1, 1), {}),
        ("_int8_FullyConnected", (1, 300), (10, 300), {}),
        ("_int8_FullyConnected", (33, 3, 4), (10, 12), {}),
    ],
)
def test_weights_that_share_8_bits_in_pairs_are_exact_in_every_implementation(
    op, data, weight, attrs
):
    ones = np.ones(weight[0], np.float32)
    inputs = np.full(data, 255, np.uint8), paired_weights(weight), ones, 0 * ones
    expected = reference(op, *inputs, **attrs)
    np.testing.assert_array_equal(run_on("onednn", op, *inputs, **attrs), expected)
    padded = [*inputs, *[None] * (len(definition_of(op).schema.inputs) - len(inputs))]
    for name, make in candidates(plan_for(definition_of(op), padded, attrs)).items():
        (result,), decision = make().execute(padded)
        assert decision.backend == name.partition("_")[0]
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("dtype", "channels", "groups"), [("int8", 16, 1), ("uint8", 6, 1), ("uint8", 16, 2)]
)
def test_where_the_pairs_are_not_known_weights_keep_to_7_bits(dtype, channels, groups):
    ones, data = np.ones(16, np.float32), np.full((1, channels * groups, 5, 5), 127, dtype)
    inputs = data, paired_weights((16, channels, 3, 3)), ones, 0 * ones
    with osw.record() as calls:
        result = osw.invoke("_int8_Convolution", *inputs, num_group=groups)
    np.testing.assert_array_equal(result, reference("_int8_Convolution", *inputs, num_group=groups))
    assert calls[0].backend == ("onednn" if largest_weight() > NARROW_WEIGHT else "numpy")


@pytest.mark.parametrize(("groups", "filters"), [(19, 19), (4, 132), (4, 192)])
def test_groups_that_some_implementations_get_wrong_come_out_right(groups, filters):
    inputs = (
        integers("int8", (2, groups, 7, 6)),
        *parameters((filters, 1, 3, 2)),
        vector(filters, 1),
    )
    actual = osw.invoke("_int8_Convolution", *inputs, num_group=groups)
    assert_close(actual, reference("_int8_Convolution", *inputs, num_group=groups), 1e-5)


@pytest.mark.parametrize("kernel", [(8,), (2, 4), (2, 2, 2)])
@pytest.mark.parametrize("groups", [8, 32])
def test_a_depthwise_layer_of_eight_taps_takes_signed_inputs(groups, kernel):
    inputs = integers("int8", (1, groups, *[9] * len(kernel))), *parameters((groups, 1, *kernel))
    actual = osw.invoke("_int8_Convolution", *inputs, num_group=groups)
    assert_close(actual, reference("_int8_Convolution", *inputs, num_group=groups), 1e-5)


@pytest.mark.parametrize("source", BYTES)
@pytest.mark.parametrize("weight", [(8, 8, 1, 1), (17, 64, 1, 1), (16, 32, 3, 3)])
def test_no_candidate_for_tuning_gives_other_values(weight, source):
    inputs = [integers(source, (2, weight[1], 8, 8)), *parameters(weight), None, None, None]
    expected = reference("_int8_Convolution", *inputs)
    plan = plan_for(definition_of("_int8_Convolution"), inputs, {})
    assert plan.decision.backend == "onednn"
    for each in plan, *(make() for make in candidates(plan).values()):
        assert_close(each.execute(inputs)[0][0], expected, 1e-5)


def test_a_sum_that_could_overflow_32_bits_goes_to_the_reference():
    count = 3 * MAX_PRODUCTS
    inputs = np.full((1, count), 255, np.uint8), np.full((1, count), 63, np.int8)
    with osw.record() as calls:
        result = osw.invoke("_int8_FullyConnected", *inputs, vector(1, 2), vector(1, 0))
    assert calls[0].backend == "numpy"
    assert_close(result, np.float32([[255 * 63 * count]]))


def test_weights_that_are_overwritten_give_the_new_result():
    data, (weight, *rest) = integers("int8", (1, 8, 5, 5)), parameters((8, 8, 3, 3))
    weight = weight.copy()
    assert_agrees("_int8_Convolution", data, weight, *rest)
    weight[...] = -weight
    assert_agrees("_int8_Convolution", data, weight, *rest)


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("isa", ["AVX2", "AVX512_CORE"])
def test_all_of_this_holds_without_vnni(isa, request):
    others = [__file__, "-q", "-p", "no:cacheprovider", "-k", f"not {request.node.originalname}"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *others],
        env={**os.environ, "ONEDNN_MAX_CPU_ISA": isa},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("factors", [[1, 2, 170, 300], [1, 1e5, 1e8, 1e12]])
def test_pooling_saturates_with_a_factor_that_overflows_16_or_32_bits(factors):
    images, factor = np.full((1, 4, 2, 2), 200, np.uint8), np.float32(factors)
    with osw.config(prefer="onednn"), osw.record() as calls:
        result = osw.invoke("_int8_Pooling", images, factor, kernel=2, pool_type="avg")
    assert result.ravel().tolist() == [200, 255, 255, 255]
    assert "huge" in calls[0].rejected["onednn_int8_pooling"]
