from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opswitch as osw
from opswitch.kernels.onednn.primitive import scratchpad
from opswitch.runtime.pool import aligned_bytes
from opswitch.storage.layout import channels_last, copy_in_order
from tests.support import assert_close, normal

pytestmark = pytest.mark.onednn

LAYERS = [
    ("Convolution", [(3, 20, 9, 8), (24, 20, 3, 3), (24,)], {"pad": 1}),
    ("Convolution", [(2, 3, 17, 16), (16, 3, 7, 7)], {"pad": 3, "stride": 2}),
    ("Convolution", [(2, 32, 8, 8), (48, 32, 1, 1)], {"stride": 2}),
    ("Convolution", [(2, 32, 7, 6), (32, 1, 3, 3)], {"pad": 1, "num_group": 32}),
    ("Convolution", [(2, 8, 15), (6, 4, 3), (6,)], {"dilate": 2, "stride": 3, "num_group": 2}),
    ("Convolution", [(1, 4, 5, 4, 6), (5, 4, 2, 3, 2)], {"stride": (1, 2, 2), "pad": 1}),
    ("Deconvolution", [(2, 8, 4, 5), (8, 3, 3, 3), (6,)], {"stride": 2, "adj": 1, "num_group": 2}),
    ("Deconvolution", [(2, 5, 3, 3), (5, 7, 3, 3)], {"stride": 2, "pad": 2, "dilate": 2}),
    ("Deconvolution", [(2, 5, 6), (5, 7, 4)], {"stride": 2, "target_shape": 11}),
    ("FullyConnected", [(5, 4, 3, 3), (7, 36), (7,)], {}),
    ("FullyConnected", [(2, 3, 40), (33, 40), (33, 1)], {"flatten": False}),
    ("BatchNorm", [(4, 19, 5, 3), *[(19,)] * 4], {"training": True}),
    ("BatchNorm", [(4, 5, 32), *[(32,)] * 4], {"training": True, "axis": -1, "fix_gamma": True}),
    ("BatchNorm", [(4, 19, 5, 3), *[(19,)] * 4], {"eps": 10.0}),
    ("Concat", [(2, 32, 3, 4), (2, 1, 3, 4), (2, 5, 3, 4)], {}),
    ("Concat", [(2, 3, 4), (2, 3, 7)], {"dim": -1}),
    ("Pooling", [(2, 19, 9, 8)], {"kernel": 3, "stride": 2, "pad": 1}),
    ("Pooling", [(2, 3, 5, 6, 7)], {"kernel": 3, "stride": 2, "pooling_convention": "full"}),
    ("Pooling", [(2, 19, 20, 20)], {"global_pool": True}),
    ("Pooling", [(2, 19, 9, 8)], {"kernel": 3, "stride": 2, "pad": 1, "pool_type": "avg"}),
    ("Pooling", [(2, 4, 11)], {"kernel": 2, "stride": 4, "pool_type": "avg"}),
    ("LRN", [(2, 32, 4, 5)], {"nsize": 5, "alpha": 0.8}),
    ("LRN", [(2, 7, 4, 5)], {"nsize": 3, "alpha": 0.8, "beta": 0.6}),
    ("softmax", [(4, 37)], {"temperature": 2.0}),
    ("log_softmax", [(3, 20, 2, 2)], {"axis": 1}),
    *(
        ("Activation", [(2, 5, 3, 3)], {"act_type": k})
        for k in ("relu", "sigmoid", "tanh", "softrelu")
    ),
    *(("LeakyReLU", [(2, 5, 7)], {"act_type": k}) for k in ("leaky", "elu", "selu", "gelu")),
]
each_layer = pytest.mark.parametrize(("op", "shapes", "attrs"), LAYERS)

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels-last": lambda x: copy_in_order(x, channels_last(x.ndim)),
    "fortran": np.asfortranarray,
    "reversed": lambda x: x[..., ::-1].copy()[..., ::-1],
}


def gradients(op, shapes, attrs, settings, arrange=np.asarray, spoil=None):
    """The gradients, and the decision of the backward operator. `spoil` is (position, value)."""
    inputs = [arrange(normal(*shape, seed=at)) for at, shape in enumerate(shapes)]
    dy = arrange(normal(*osw.invoke(op, *(x.copy() for x in inputs), **attrs).shape))
    if spoil:
        target = [dy, *inputs][spoil[0]]
        target[(0,) * target.ndim] = spoil[1]
    with osw.config(**settings), np.errstate(all="ignore"):
        _, pullback = osw.vjp(op, *inputs, **attrs)
        with osw.record() as calls:
            return pullback(dy), calls[0]


def assert_all_close(found, expected):
    for mine, other in zip(found, expected, strict=True):
        assert_close(mine, other)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("op", "shapes", "attrs"),
    [
        ("Convolution", [(4, 3, 300, 300), (12, 3, 3, 3)], {"pad": 1, "stride": 2}),
        ("Convolution", [(4, 20, 120, 120), (12, 20, 3, 3)], {"pad": 1}),
        ("Deconvolution", [(4, 8, 64, 64), (8, 16, 2, 2)], {"stride": 2}),
    ],
)
def test_images_large_enough_for_a_blocked_layout_give_the_same_gradients(
    op, shapes, attrs, layout
):
    found, decision = gradients(op, shapes, attrs, {}, LAYOUTS[layout])
    assert decision.backend == "onednn"
    assert_all_close(found, gradients(op, shapes, attrs, {"prefer": "numpy"})[0])


@pytest.mark.parametrize("channels", [2, 4, 12, 17, 136])
@pytest.mark.parametrize("op", ["Convolution", "Deconvolution"])
def test_a_strided_1x1_layer_stays_within_its_scratchpad(op, channels, monkeypatch):
    margins = []

    def with_margin(size):
        memory = aligned_bytes(size + (4 << 20))
        memory[size:] = 0xA5
        margins.append(memory[size:])
        return memory

    monkeypatch.setattr(scratchpad, "array", with_margin)
    layer = op, [(2, channels, 96, 96), (16, channels, 1, 1)], {"stride": 2}
    if op == "Deconvolution":
        layer = op, [(2, 16, 48, 48), (16, channels, 1, 1)], {"stride": 2, "adj": 1}
    found, decision = gradients(*layer, {"prefer": "onednn"})
    assert decision.backend == "onednn"
    assert margins and all((margin == 0xA5).all() for margin in margins)
    assert_all_close(found, gradients(*layer, {"prefer": "numpy"})[0])


@pytest.mark.sweep
@pytest.mark.parametrize("layout", LAYOUTS)
@each_layer
def test_onednn_gives_the_reference_gradients_in_any_layout(op, shapes, attrs, layout):
    found, decision = gradients(op, shapes, attrs, {"prefer": "onednn"}, LAYOUTS[layout])
    assert (decision.op, decision.backend) == (f"_backward_{op}", "onednn")
    assert_all_close(found, gradients(op, shapes, attrs, {"onednn": False})[0])


@pytest.mark.sweep
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@each_layer
def test_special_values_give_the_reference_gradients(op, shapes, attrs, value):
    for position in range(1 + min(len(shapes), 2)):
        found, expected = (
            gradients(op, shapes, attrs, settings, spoil=(position, value))[0]
            for settings in ({"prefer": "onednn"}, {"onednn": False})
        )
        assert_all_close(found, expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@each_layer
def test_other_dtypes_run_on_numpy_and_keep_their_dtype(op, shapes, attrs, dtype):
    found, decision = gradients(op, shapes, attrs, {}, lambda x: x.astype(dtype))
    assert decision.backend == "numpy"
    assert {each.dtype for each in found} == {np.dtype(dtype)}


def test_threads_get_the_single_threaded_gradients():
    def every_layer(_=None):
        return [g for layer in LAYERS for g in gradients(*layer, {"prefer": "onednn"})[0]]

    expected = every_layer()
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(every_layer, range(3)):
            assert_all_close(found, expected)


def test_gradients_of_images_stay_channels_last():
    for layer in LAYERS[0], LAYERS[11], LAYERS[16], LAYERS[25]:
        found, _ = gradients(*layer, {"prefer": "onednn"}, LAYOUTS["channels-last"])
        assert found[0].transpose(0, 2, 3, 1).flags.c_contiguous


@pytest.mark.parametrize("nsize", [1, 7])
def test_lrn_windows_that_onednn_gets_wrong_run_on_numpy(nsize):
    layer = "LRN", [(1, 17, 2, 2)], {"nsize": nsize, "alpha": 0.7}
    found, decision = gradients(*layer, {"prefer": "onednn"})
    assert decision.backend == "numpy"
    assert_all_close(found, gradients(*layer, {"onednn": False})[0])
