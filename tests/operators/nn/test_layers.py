from functools import partial

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.dispatch.operator import definition_of
from tests.support import assert_close, normal, one_graph, run_on, stored_as

IMAGES = normal(2, 3, 4, 5)
NAMES = """argmax broadcast_maximum broadcast_minimum broadcast_power cast crop dropout pad take
l2_normalization slice_channel softmax_activation softmax_output up_sampling"""
SAMPLES = [
    pytest.param(op, sample, id=f"{name}-{position}")
    for name in NAMES.split()
    for op in [getattr(ops, name)]
    for position, sample in enumerate(definition_of(op).samples)
    if all(getattr(each, "stype", "default") == "default" for each in sample.inputs)
]


@pytest.mark.parametrize(("op", "sample"), SAMPLES)
def test_layout_changes_no_result_and_the_shape_rule_agrees(op, sample):
    inputs = sample.arrays(np.random.default_rng(0))
    expected = op(*inputs, **sample.attrs)
    turned = [np.asfortranarray(each[::-1])[::-1] for each in inputs]
    for result in (
        op(*turned, **sample.attrs),
        one_graph(partial(op, **sample.attrs))(*turned),
    ):
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(("op", "sample"), [each for each in SAMPLES if "argmax" not in each.id])
def test_the_gradient_agrees_with_finite_differences(op, sample):
    rng = np.random.default_rng(0)
    inputs = sample.arrays(rng, np.float64)
    result, pullback = osw.vjp(op, *inputs, **sample.attrs)
    dy = rng.random(np.shape(result))
    for position, gradient in enumerate(pullback(tuple(dy) if isinstance(result, tuple) else dy)):
        if gradient is not None:
            step = 1e-6 * rng.random(gradient.shape)
            ends = [
                op(
                    *(x + way * step if at == position else x for at, x in enumerate(inputs)),
                    **sample.attrs,
                )
                for way in (1, -1)
            ]
            slope = np.vdot(np.subtract(*ends), dy) / 2
            assert np.vdot(gradient, step) == pytest.approx(slope, rel=1e-5, abs=1e-13)


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (ops.l2_normalization, (0, 3, 4, 5)),
        (ops.softmax_output, (0, 3, 4, 5)),
        (lambda x: ops.up_sampling(x, scale=2, sample_type="nearest"), (0, 3, 8, 10)),
        (
            lambda x: ops.up_sampling(x, normal(3, 1, 4, 4), scale=2, sample_type="bilinear"),
            (0, 3, 8, 10),
        ),
        (lambda x: ops.pad(x, mode="reflect", pad_width=(0, 0, 0, 0, 1, 1, 0, 0)), (0, 3, 6, 5)),
        (lambda x: ops.crop(x, h_w=2), (0, 3, 2, 2)),
        (lambda x: ops.slice_channel(x, num_outputs=3)[1], (0, 1, 4, 5)),
        (lambda x: ops.take(x, np.zeros((0, 2))), (0, 2, 3, 4, 5)),
    ],
)
def test_an_empty_batch_gives_an_empty_result_and_gradient(call, shape):
    result, pullback = osw.vjp(call, IMAGES[:0])
    assert result.shape == shape
    assert pullback(result)[0].shape == IMAGES[:0].shape


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.crop(IMAGES), "Crop: attribute 'h_w'"),
        (lambda: ops.crop(IMAGES, h_w=3, offset=2), "must lie within"),
        (lambda: ops.crop(IMAGES, h_w=5, center_crop=True), "must lie within"),
        (lambda: ops.slice_channel(IMAGES, num_outputs=2), "must divide"),
        (lambda: ops.slice_channel(IMAGES, num_outputs=1, squeeze_axis=True), "must equal"),
        (lambda: ops.pad(IMAGES, mode="edge", pad_width=(1, 1)), "8 entries"),
        (lambda: ops.pad(np.ones(0), mode="edge", pad_width=(1, 1)), "elements to repeat"),
        (lambda: ops.take(IMAGES, np.array([2]), mode="raise"), "from -2 to 1"),
        (lambda: ops.take(IMAGES[:0], np.array([0])), "something to take"),
        (lambda: ops.up_sampling(IMAGES, scale=2, sample_type="bilinear"), "and a weight"),
        (
            lambda: ops.up_sampling(IMAGES, IMAGES[..., :3], scale=2, sample_type="nearest"),
            "factor",
        ),
        (lambda: ops.l2_normalization(normal(2, 3), mode="spatial"), "at least 3 dimensions"),
        (lambda: ops.softmax_activation(normal(3), mode="channel"), "at least 2 dimensions"),
        (lambda: ops.dropout(IMAGES, mode="always"), "'training'"),
        (lambda: ops.argmax(IMAGES[:0], axis=0), "must have a value"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(osw.OpswitchError, match=message):
        call()


def test_dropout_gives_a_copy():
    result = ops.dropout(IMAGES, p=0.9)
    np.testing.assert_array_equal(result, IMAGES)
    assert not np.shares_memory(result, IMAGES)


def test_l2_normalization_survives_squares_that_overflow_float32():
    assert_close(ops.l2_normalization(np.float32([[3e30, 4e30]])), np.array([[0.6, 0.8]]))


def test_take_clips_indices_that_are_not_finite():
    assert ops.take(np.arange(3), np.float16([np.nan, np.inf, -np.inf])).tolist() == [0, 2, 0]


@pytest.mark.parametrize("stype", ["csr", "row_sparse"])
def test_cast_keeps_a_sparse_array_sparse(stype):
    result = run_on("sparse", "Cast", stored_as(np.eye(3) * 2.5, stype), dtype="int32")
    assert osw.stype(result) == stype
    np.testing.assert_array_equal(osw.to_dense(result), np.eye(3, dtype="i4") * 2, strict=True)


# For equal scores. From MXNet 1.9.1, but for the last row, which is from its documentation.
@pytest.mark.parametrize(
    ("shape", "label", "attrs", "expected"),
    [
        ((2, 2), [0, 1], {"grad_scale": 2}, [-1, 1, 1, -1]),
        ((2, 2), [0, 1], {"normalization": "batch", "smooth_alpha": 0.1}, [-0.2, 0.2, 0.2, -0.2]),
        ((2, 2), [0, -1], {"use_ignore": True, "normalization": "valid"}, [-0.5, 0.5, 0, 0]),
        ((1, 2), [[0.2, 0.8]], {}, [0.3, -0.3]),
        ((1, 2, 2), [[0, 1]], {"multi_output": True}, [-0.25, 0.25, 0.25, -0.25]),
        ((1, 2), [0], {"out_grad": True}, [-1.5, 1.5]),
    ],
)
def test_softmax_output_with_a_label_has_the_gradient_of_the_loss(shape, label, attrs, expected):
    _, pullback = osw.vjp(lambda x: ops.softmax_output(x, np.array(label), **attrs), np.ones(shape))
    assert_close(pullback(np.full(shape, 3.0))[0], np.reshape(expected, shape))
