import gc
import itertools
import weakref

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.dispatch.operator import definition_of
from opswitch.kernels.onednn import operands
from opswitch.storage import layout
from tests.support import assert_close, normal, reference, run_on

pytestmark = pytest.mark.onednn

SERVED = [
    *("Activation", "LeakyReLU", "BatchNorm", "Concat", "Convolution", "Deconvolution"),
    *("FullyConnected", "LRN", "Pooling", "softmax", "log_softmax", "elemwise_add"),
    *("_fused_Convolution", "_fused_FullyConnected"),
]


def channels_last(array):
    return layout.copy_in_order(array, layout.channels_last(array.ndim))


@pytest.mark.parametrize("op", SERVED)
@pytest.mark.parametrize("arrange", [np.copy, np.asfortranarray, channels_last, osw.constant])
def test_each_sample_runs_on_onednn_and_agrees_with_the_reference(op, arrange):
    for sample in definition_of(op).samples:
        inputs = sample.arrays(np.random.default_rng(0))
        if osw.resolve(op, *inputs, **sample.attrs).mode != "FComputeEx":
            continue
        if {osw.stype(x) for x in inputs} != {"default"} or sample.attrs.get("training"):
            continue
        arranged = [None if x is None else arrange(x) for x in inputs]
        expected = reference(op, *inputs, **sample.attrs)
        assert_close(run_on("onednn", op, *arranged, **sample.attrs), expected, 1e-5)


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32"])
def test_other_dtypes_go_to_the_reference_with_a_reason(dtype):
    x, w = np.ones((1, 2, 3), dtype), np.ones((4, 2, 2), dtype)
    decision = osw.resolve("Convolution", x, w)
    assert (decision.mode, decision.backend) == ("FComputeEx", "numpy")
    assert dtype in decision.rejected["onednn_convolution"]
    np.testing.assert_array_equal(ops.convolution(x, w), np.full((1, 4, 2), 4, dtype), strict=True)


@pytest.fixture
def conversions(monkeypatch):
    """The layout copies and weight packings that kernels make, once they are prepared."""
    made = []
    real_reorder, real_copy = operands.reorder, layout.copy_in_order

    def reorder(source, target):
        primitive = real_reorder(source, target)
        return lambda *arrays: (made.append("reorder"), primitive(*arrays))

    monkeypatch.setattr(operands, "reorder", reorder)
    monkeypatch.setattr(layout, "copy_in_order", lambda *a: made.append("copy") or real_copy(*a))
    osw.operator(lambda x: x, name="clears_the_plan_cache")
    return made


def test_a_chain_with_constant_weights_copies_and_packs_nothing(conversions):
    w, up, ones = map(osw.constant, (normal(32, 32, 3, 3), normal(64, 8, 2, 2), np.ones(32, "f4")))

    def chain(x):
        y = ops.batch_norm(ops.convolution(x, w, pad=1), ones, ones, ones, ones)
        y = ops.activation(ops.elemwise_add(y, x), act_type="relu")
        y = ops.leaky_relu(ops.lrn(ops.pooling(y, kernel=2), nsize=5), ones, act_type="prelu")
        return ops.softmax(ops.deconvolution(ops.concat(y, y), up, stride=2), axis=1)

    x = channels_last(normal(2, 32, 12, 12))
    with osw.config(prefer="onednn"), osw.record() as calls:
        chain(x)
        assert conversions
        conversions.clear()
        chain(x)
    assert conversions == []
    assert {call.backend for call in calls} == {"onednn"}


def test_ordinary_weights_and_views_of_constants_are_never_cached():
    x, w = normal(1, 16, 6, 6), normal(16, 16, 3, 3)
    frozen = osw.constant(w)
    before = run_on("onednn", "Convolution", x, w)
    w *= 2
    assert_close(run_on("onednn", "Convolution", x, w), 2 * before)
    assert_close(run_on("onednn", "Convolution", x, frozen), before)
    assert_close(run_on("onednn", "Convolution", x, frozen[::-1]), before[:, ::-1])
    with pytest.raises(ValueError, match="WRITEABLE"):
        frozen.flags.writeable = True


@pytest.mark.parametrize("shape", [(3, 17, 5), (2, 8, 17, 4), (1, 4, 3, 5, 2)])
def test_prelu_takes_each_channels_own_slope_in_any_layout(shape):
    x, slopes = normal(*shape), normal(shape[1])
    expected = reference("LeakyReLU", x, slopes, act_type="prelu")
    for order in itertools.permutations(range(x.ndim)):
        y = run_on("onednn", "LeakyReLU", layout.copy_in_order(x, order), slopes, act_type="prelu")
        np.testing.assert_array_equal(y, expected)


def test_a_dropped_constant_frees_its_packed_forms_at_once():
    weight = osw.constant(normal(16, 16, 3, 3))
    run_on("onednn", "Convolution", normal(1, 16, 6, 6), weight, pad=1)
    packed = [weakref.ref(f) for f in weight.base.forms.values() if isinstance(f, np.ndarray)]
    assert packed
    gc.disable()
    try:
        del weight
        assert [form() for form in packed] == [None] * len(packed)
    finally:
        gc.enable()


@pytest.mark.parametrize("arrange", [np.copy, osw.constant])
def test_subnormal_weights_reach_onednn_as_zeros(arrange):
    weight = np.full((16, 16, 1, 1), 1e-40, np.float32)
    assert not run_on("onednn", "Convolution", np.ones((1, 16, 2, 2), "f4"), arrange(weight)).any()
    assert weight.all()
