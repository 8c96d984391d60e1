"""Generated products: layers, attention and recurrent layers, in the tiles of every CPU."""

import attrs
import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import opswitch as osw
from opswitch.dispatch import cache
from opswitch.dispatch.call import plan_for
from opswitch.dispatch.operator import definition_of
from opswitch.graph.tuning.candidates import candidates
from opswitch.kernels.llvm.matmul import tiling
from opswitch.operators.fused.terms import formula
from opswitch.storage.layout import channels_last, copy_in_order
from tests.support import assert_close, integers, normal, reference, run_on

SINGLE = np.dtype("f4")


@pytest.fixture(params=[16, 32, 64], ids=lambda size: f"{size}-byte registers")
def any_cpu(request, monkeypatch):
    """LLVM splits vectors that are wider than this CPU's, so the other tiles run here too."""
    pretended = attrs.evolve(tiling.llvm(), register_bytes=request.param)
    monkeypatch.setattr(tiling, "llvm", lambda: pretended)
    cache.clear()
    yield
    cache.clear()


def check(op, *inputs, **attributes):
    precise = [x if x is None or x.dtype.kind != "f" else x.astype("f8") for x in inputs]
    results, expected = (
        run_on("llvm", op, *inputs, **attributes),
        reference(op, *precise, **attributes),
    )
    for pair in (
        zip(results, expected, strict=True) if type(results) is tuple else [(results, expected)]
    ):
        assert_close(*pair, 3e-6)


@pytest.mark.parametrize("rows", [1, 5, 97, 200])
def test_a_dense_layer_is_right_at_the_edges_of_its_blocks(any_cpu, rows):
    for features, hidden in ((1, 1), (385, 24), (33, 65), (800, 200)):
        check("FullyConnected", normal(rows, features), normal(hidden, features), normal(hidden))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("image", "filters", "attributes"),
    [
        ((2, 3, 23, 19), (16, 3, 7, 7), {"stride": 2, "pad": 3}),
        ((1, 400, 5, 4), (20, 400, 3, 3), {"pad": 1}),
        ((2, 37, 9, 12), (37, 1, 5, 5), {"pad": 2, "num_group": 37}),
        ((1, 210, 4, 30), (210, 1, 3, 3), {"pad": 1, "stride": (2, 1), "num_group": 210}),
        ((1, 8, 9, 8), (8, 1, 7, 7), {"stride": 2, "pad": (3, 0), "num_group": 8}),
        ((3, 19, 11), (19, 1, 4), {"stride": 2, "dilate": 2, "num_group": 19}),
        ((2, 12, 40), (18, 4, 5), {"dilate": 3, "pad": 20, "num_group": 3}),
    ],
)
def test_a_convolution_takes_either_layout(any_cpu, image, filters, attributes):
    x = normal(*image)
    for data in (x, copy_in_order(x, channels_last(x.ndim))):
        check("Convolution", data, normal(*filters), normal(filters[0]), **attributes)


@pytest.mark.parametrize(
    ("image", "filters", "attributes"),
    [
        ((2, 6, 5, 4), (6, 10, 2, 2), {"stride": 2}),
        ((1, 8, 11), (8, 3, 16), {"stride": 8, "pad": 4, "num_group": 2}),
        ((2, 9, 4, 3), (9, 1, 4, 3), {"stride": 2, "pad": 1, "num_group": 9}),
        ((1, 4, 3, 5), (4, 5, 3, 4), {"stride": (2, 3), "pad": 1, "adj": (1, 2)}),
    ],
)
def test_a_deconvolution_is_a_convolution_for_each_phase(any_cpu, image, filters, attributes):
    x = normal(*image)
    for data in (x, copy_in_order(x, channels_last(x.ndim))):
        check("Deconvolution", data, normal(*filters), **attributes)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["winograd_2x2", "winograd_4x4"])
@pytest.mark.parametrize(
    ("image", "filters", "pad"),
    [((3, 19, 13, 22), 70, 1), ((1, 260, 3, 7), 24, (0, 1)), ((2, 1, 1, 2), 1, (1, 4))],
)
def test_winograd_is_right_at_the_edges_of_its_patches_and_blocks(
    any_cpu, name, image, filters, pad
):
    x, weight = normal(*image), osw.constant(normal(filters, image[1], 3, 3))
    addend, attributes = reference("Convolution", x, weight, pad=pad), {"pad": pad, "act": "relu"}
    for data in (x, copy_in_order(x, channels_last(4))):
        inputs = [data, weight, normal(filters), addend, None]
        with osw.config(prefer="llvm"):
            plan = plan_for(definition_of("_fused_Convolution"), inputs, attributes)
        tuned = candidates(plan)[f"llvm_fused_convolution: {name}"]()
        (result,), decision = tuned.execute(inputs)
        assert decision.implementation == name
        precise = [each.astype("f8") for each in inputs[:4]]
        assert_close(result, reference("_fused_Convolution", *precise, **attributes), 3e-6)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("source", "dtype", "act"),
    [("uint8", "uint8", "relu"), ("int8", "int8", None), ("uint8", "float32", "prelu")],
)
def test_an_int8_convolution_is_exact(any_cpu, source, dtype, act):
    # With powers of two as factors, float32 rounds nothing.
    x, weight = integers(source, 2, 38, 7, 10), integers("int8", 21, 38, 3, 3)
    scale, half = np.full(21, 2.0**-10, "f4"), np.full(21, 0.5, "f4")
    others = scale, 6 * half, half, half if act == "prelu" else None, integers("int8", 2, 21, 7, 10)
    for data in (x, copy_in_order(x, channels_last(4))):
        call, attributes = ("_int8_Convolution", data, weight, *others), {"pad": 1, "act": act}
        np.testing.assert_array_equal(
            run_on("llvm", *call, **attributes, dtype=dtype),
            reference(*call, **attributes, dtype=dtype),
            strict=True,
        )


def test_an_int8_convolution_takes_as_many_channels_as_32_bits_hold():
    def largest_sum(channels):
        x, weight = (
            np.full((1, channels, 4, 4), 255, "u1"),
            np.full((1, channels, 3, 3), -128, "i1"),
        )
        with osw.config(prefer="llvm"), osw.record() as calls:
            result = osw.invoke("_int8_Convolution", x, weight, np.ones(1, "f4"), np.zeros(1, "f4"))
        assert_close(result, np.full((1, 1, 2, 2), -255 * 128 * 9 * channels, "f4"), 1e-7)
        return calls[0].backend, "winograd" in str(calls[0].implementation)

    assert largest_sum(1826) == ("llvm", not tiling.has_vnni())
    assert largest_sum(1828) == largest_sum(7310) == ("llvm", False)
    assert largest_sum(7311) == ("numpy", False)


def softmax_with(mask_count):
    def body(scores, *masks):
        x = sum(masks, scores)
        powers = np.exp(x - np.maximum.reduce(x, 3, keepdims=True))
        return powers / np.add.reduce(powers, 3, keepdims=True)

    return formula(body, *[osw.Spec((2, 2, 2, 2), SINGLE)] * (1 + mask_count)).program


@pytest.mark.parametrize(("queries", "keys", "depth"), [(1, 300, 64), (37, 5, 7), (130, 131, 32)])
def test_attention_takes_heads_as_strides_and_masks_of_any_shape(any_cpu, queries, keys, depth):
    q = normal(2, queries, 3, depth).transpose(0, 2, 1, 3) / np.float32(depth**0.5)
    k, v = (normal(2, keys, 3, depth, seed=seed).transpose(0, 2, 1, 3) for seed in (0, 1))
    masks = normal(2, 1, 1, keys), normal(queries, keys)
    result = run_on("llvm", "_attention", q, k.mT, v, *masks, program=softmax_with(2))
    assert_close(result, osw.ops.softmax(q.astype("f8") @ k.mT + sum(masks)) @ v, 3e-6)


@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
def test_a_recurrent_layer_takes_all_its_inputs(any_cpu, cell):
    rows, is_lstm = {"LSTM": 4, "GRU": 3, "RNN": 1}[cell] * 19, cell == "LSTM"
    layer = normal(2, rows, 7) / 3, normal(2, rows, 19) / 4, normal(2, 2 * rows)
    others = [normal(2, 3, 19, seed=1), normal(2, 57)] if is_lstm else []
    inputs = normal(6, 3, 7), *layer, np.array([6, 0, 2]), normal(2, 3, 19), *others
    check("_recurrent", *inputs, cell=cell, direction="bidirectional")


@pytest.mark.parametrize("batch", [1, 2])
def test_a_recurrent_layer_gives_a_small_batch_the_bits_that_it_has_in_a_large_one(any_cpu, batch):
    data, layer = normal(2, 5, 7), (normal(1, 210, 7) / 3, normal(1, 210, 70) / 8, normal(1, 420))
    few, many = (
        run_on("llvm", "_recurrent", x, *layer, cell="GRU") for x in (data[:, :batch], data)
    )
    np.testing.assert_array_equal(few[0], many[0][:, :, :batch])


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_number_of_threads():
    x, w = normal(300, 500), osw.constant(normal(100, 500))
    whole = run_on("llvm", "FullyConnected", x, w)
    np.testing.assert_array_equal(run_on("llvm", "FullyConnected", x[7:8], w), whole[7:8])
    for count in (1, 3):
        with threadpool_limits(count, "openmp"):
            np.testing.assert_array_equal(run_on("llvm", "FullyConnected", x, w), whole)


def test_all_lengths_share_the_packed_weights_and_the_code():
    w = osw.constant(normal(48, 20))
    with osw.config(prefer="llvm"):
        listings = {osw.resolve("FullyConnected", normal(n, 20), w).code for n in range(2, 30)}
        for rows in range(1, 30):
            osw.ops.fully_connected(normal(rows, 20), w)
    assert len(listings) == len(w.base.forms) == 1


def test_infinite_weights_meet_no_padding():
    x, w = np.ones((1, 2, 3, 3), "f4"), np.ones((2, 2, 3, 3), "f4")
    w[0, 0, 0, 0] = np.inf
    with osw.config(prefer="llvm"):
        np.testing.assert_array_equal(
            osw.ops.convolution(x, w, pad=1), reference("Convolution", x, w, pad=1)
        )


def test_a_layer_is_generated_only_where_it_is_preferred():
    with osw.config(onednn=False):
        decision = osw.resolve("FullyConnected", normal(512, 512), osw.constant(normal(512, 512)))
    assert decision.backend == "numpy"
    assert "only in a graph" in decision.rejected["llvm_fully_connected"]


@pytest.mark.parametrize("shape", [(7,), (7, 19), (7, 2, 3)])
def test_take_clips_indices_of_any_kind(any_cpu, shape):
    floats = np.float32([[6.9, -1.5, np.nan], [np.inf, -np.inf, 1e30]])
    for indices in (floats, np.array([2**62, -(2**62), 3]), np.uint8([255, 2]), np.array(4)):
        table = normal(*shape[::-1]).T
        result = run_on("llvm", "take", table, indices)
        np.testing.assert_array_equal(result, reference("take", table, indices), strict=True)
