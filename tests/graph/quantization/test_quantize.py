import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.graph.quantization.scales import Observed
from opswitch.graph.quantization.weights import Limit, rounded
from opswitch.graph.tracing.tracer import labelled
from tests.support import assert_close, normal, one_graph, run_python, stored_as

GRAPHS = Path(__file__).parents[2] / "conformance" / "data" / "graphs"
STEM, INNER, HEAD = normal(16, 3, 3, 3) / 5, normal(16, 16, 3, 3) / 12, normal(10, 16) / 4
STATISTICS = 1 + normal(16, seed=1) / 5, normal(16, seed=2) / 5, normal(16, seed=3) / 5
BATCHES = [normal(4, 3, 16, 16, seed=seed) for seed in range(4)]
UNSEEN = normal(2, 3, 16, 16, seed=9)


def network(images):
    x = ops.convolution(images, STEM, pad=1)
    x = ops.relu(ops.batch_norm(x, *STATISTICS, np.ones(16, np.float32)))
    x = ops.pooling(x, kernel=2, stride=2)
    x = ops.relu(ops.convolution(x, INNER, pad=1) + x)
    x = ops.pooling(x, pool_type="avg", global_pool=True)
    return ops.fully_connected(ops.flatten(x), HEAD, normal(10))


def assert_near(actual, expected, tolerance=0.04):
    """The error's root mean square, as a share of the result's."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def operators_of(model, *inputs):
    return [step.decision.op for step in model.plan(*inputs).steps]


def notes_of(model, *inputs):
    return " | ".join(step.note or "" for step in model.plan(*inputs).steps)


@pytest.fixture
def small():
    return osw.quantize(one_graph(network), BATCHES)


def test_activations_stay_in_int8_through_pooling_sums_and_flatten(small):
    steps = small.plan(UNSEEN).steps
    assert [step.outputs[0].dtype.name for step in steps] == ["int8", *["uint8"] * 5, "float32"]
    assert steps[3].ops == ("Convolution", "elemwise_add", "relu")
    assert isinstance(small, osw.Compiled)
    assert_near(small(UNSEEN), network(UNSEEN))


@pytest.mark.onednn
def test_every_int8_step_runs_on_onednn(small):
    with osw.record() as calls:
        small(UNSEEN)
    assert [call.backend for call in calls if call.op.startswith("_int8")] == ["onednn"] * 6


@pytest.mark.parametrize("shape", [(1, 3, 16, 16), (7, 3, 20, 14), (0, 3, 16, 16)])
def test_other_batch_and_image_sizes_work(small, shape):
    assert_near(small(normal(*shape)), network(normal(*shape)))
    assert operators_of(small, normal(*shape)).count("_int8_Convolution") == (2 if shape[0] else 0)


def test_any_layout_of_the_input_gives_the_same_result(small):
    for view in (np.asfortranarray(UNSEEN), UNSEEN.repeat(2, 3)[..., ::2], UNSEEN.astype(">f4")):
        np.testing.assert_array_equal(small(view), small(UNSEEN))


def test_the_answer_is_the_same_with_onednn_off(small):
    with osw.config(onednn=False, fallback="ignore"):
        plain = small(UNSEEN)
    assert_near(plain, small(UNSEEN), 0.005)


@pytest.mark.parametrize("flag", ["conv_opt", "fuse_conv_bn", "fuse_conv_act", "fuse_conv_sum"])
def test_ranges_stay_with_their_values_when_fusion_changes(small, flag):
    with osw.config(**{flag: False}):
        assert operators_of(small, UNSEEN).count("_int8_Convolution") == 2
        assert_near(small(UNSEEN), network(UNSEEN))


def test_ranges_stay_with_their_values_when_names_repeat_or_shift():
    def branching(x):
        if x.shape[0] == 1:
            x = ops.convolution(x, np.eye(3, dtype=np.float32).reshape(3, 3, 1, 1))
        with labelled(name="same"):
            return ops.convolution(ops.convolution(x, STEM * 1000), INNER)

    model = osw.quantize(branching, BATCHES)
    for x in (UNSEEN, UNSEEN[:1]):
        assert operators_of(model, x).count("_int8_Convolution") == 2
        assert_near(model(x), branching(x))
    assert "its input was not calibrated" in notes_of(model, UNSEEN[:1])


def test_the_original_is_unchanged():
    model = one_graph(network)
    before, plan, batches = model(UNSEEN), str(model.plan(UNSEEN)), np.copy(BATCHES)
    osw.quantize(model, list(batches))(UNSEEN)
    np.testing.assert_array_equal(model(UNSEEN), before)
    np.testing.assert_array_equal(batches, BATCHES)
    assert str(model.plan(UNSEEN)) == plan


def test_a_pickle_carries_the_calibration_and_the_exclusions():
    model = osw.quantize(network, BATCHES, exclude=["fully_connected0"])
    copy = pickle.loads(pickle.dumps(model))
    assert operators_of(copy, UNSEEN) == operators_of(model, UNSEEN)
    np.testing.assert_array_equal(copy(UNSEEN), model(UNSEEN))


def test_threads_get_the_single_threaded_result(small):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(small, BATCHES * 8))
    np.testing.assert_array_equal(results, [small(x) for x in BATCHES * 8])


def test_a_batch_may_be_a_tuple_or_a_dict_from_any_iterable():
    def two(x, y):
        return ops.convolution(x, STEM) + ops.convolution(y, 2 * STEM)

    by_position = osw.quantize(two, ((x, 5 * x) for x in BATCHES))
    by_name = osw.quantize(two, iter([{"y": 5 * x, "x": x} for x in BATCHES]))
    np.testing.assert_array_equal(by_name(UNSEEN, y=UNSEEN), by_position(UNSEEN, UNSEEN))
    assert_near(by_name(UNSEEN, 5 * UNSEEN), two(UNSEEN, 5 * UNSEEN))


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "'batches' is empty"),
        ([UNSEEN[:0]], "batch 0: it must not be empty"),
        ([UNSEEN, UNSEEN * np.nan], "batch 1: its values must be finite"),
        ([{"images": UNSEEN * np.inf}], "must be finite"),
        ([None], "must be an array"),
        ([UNSEEN[:, :2]], "batch 0: Convolution: 'data' must have 3 channels"),
        ([{"picture": UNSEEN}], "images"),
        (UNSEEN, r"such as \[x\]"),
        (None, "must be an iterable"),
    ],
)
def test_bad_calibration_data_is_a_clear_error(batches, message):
    with pytest.raises(osw.OpswitchError, match=message):
        osw.quantize(network, batches)


@pytest.mark.parametrize("exclude", [["convolution0"], "convolution0", ["batch_norm0"]])
def test_an_excluded_layer_stays_float32_and_says_so(exclude):
    model = osw.quantize(network, BATCHES, exclude=exclude)
    first = model.plan(UNSEEN).steps[0]
    assert (first.decision.op, first.note) == (
        "_fused_Convolution",
        "stays float32: it is excluded",
    )
    assert operators_of(model, UNSEEN).count("_int8_Convolution") == 1
    assert_near(model(UNSEEN), network(UNSEEN))


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(ValueError, match=r"'convolutoin1'. Did you mean 'convolution1'"):
        osw.quantize(network, BATCHES, exclude=["convolutoin1"])


@pytest.mark.parametrize("on", [True, False])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_input_that_is_not_finite_gets_the_float32_answer(small, value, on):
    x = UNSEEN.copy()
    x[0, 0, 0, 0] = value
    with osw.config(onednn=on, fallback="ignore"), np.errstate(all="ignore"):
        assert_close(small(x), network(x))
        assert_near(small(UNSEEN), network(UNSEEN))


def test_nan_is_an_error_where_running_again_would_repeat_a_write():
    def counting(x, calls):
        ops.elemwise_add(calls, np.ones(1, np.float32), out=calls)
        return ops.convolution(x, STEM)

    model, calls = osw.quantize(counting, [(UNSEEN, np.zeros(1, "f"))]), np.zeros(1, "f")
    with pytest.raises(ValueError, match="cannot hold NaN"):
        model(UNSEEN * np.nan, calls)
    assert calls[0] == 1


@pytest.mark.parametrize("on", [True, False])
def test_values_out_of_range_saturate(on):
    identity = np.eye(4, dtype=np.float32)
    model = osw.quantize(lambda x: ops.fully_connected(x, identity), [identity])
    with osw.config(onednn=on, fallback="ignore"):
        for large in (3, 1e12, 3e38):
            assert_close(model(np.float32([[large, -large, 1, 0]])), np.float32([[1, 0, 1, 0]]))


def test_a_clip_is_not_fused_after_a_sum():
    def clipped(x):
        y = ops.convolution(x, STEM)
        return ops.convolution(
            ops.clip(ops.convolution(y, INNER, pad=1) + y, a_min=0, a_max=2), INNER
        )

    model = osw.quantize(clipped, BATCHES)
    assert ("Convolution", "elemwise_add") in [step.ops for step in model.plan(UNSEEN).steps]
    assert "stops before clip" in notes_of(model, UNSEEN)
    assert_near(model(UNSEEN), clipped(UNSEEN))


def test_concat_joins_channels_of_different_ranges_in_int8():
    head = np.concatenate([INNER, INNER / 100], 1)

    def joined(x):
        branches = (ops.relu(ops.convolution(x, STEM * gain)) for gain in (1, -100))
        return ops.convolution(ops.concat(*branches), head)

    model = osw.quantize(joined, BATCHES)
    assert [step.outputs[0].dtype for step in model.plan(UNSEEN).steps][1:4] == [np.uint8] * 3
    assert_near(model(UNSEEN), joined(UNSEEN))


def test_features_on_the_last_axis_work_at_any_sequence_length():
    def tokens(x):
        hidden = ops.relu(ops.fully_connected(x, HEAD, flatten=False))
        return ops.fully_connected(hidden, HEAD.T, flatten=False)

    batch = normal(8, 10, 16)
    model = osw.quantize(tokens, [batch])
    for x in (batch[:2], batch[:3, :7], batch[0, :9]):
        assert operators_of(model, x).count("_int8_FullyConnected") == 2
        assert_near(model(x), tokens(x))


@pytest.mark.parametrize(
    ("fn", "batch", "reason"),
    [
        (ops.convolution, (UNSEEN, STEM), "its 'weight' input is not a constant"),
        (lambda x: ops.convolution(x, STEM), (0 * UNSEEN,), "its input was all zero"),
        (lambda x: ops.convolution(x, STEM * np.nan), (UNSEEN,), "holds NaN"),
        (lambda x: ops.convolution(ops.log(x), STEM), (UNSEEN,), "its input reached nan"),
        (lambda x: ops.convolution(x, STEM.astype(float)), (UNSEEN.astype(float),), "not float64"),
        (lambda x: ops.fully_connected(x, HEAD), (stored_as(HEAD, "csr"),), "not csr"),
        (ops.softmax, (HEAD,), "stays float32: it has no int8 form"),
    ],
)
def test_what_int8_cannot_do_stays_as_it_was_with_the_reason(fn, batch, reason):
    with osw.config(fallback="ignore"), np.errstate(all="ignore"):
        model = osw.quantize(lambda *inputs: fn(*inputs), [batch])
        assert reason in notes_of(model, *batch)
        assert_close(model(*batch), fn(*batch))


def test_each_filter_has_a_scale_of_its_own():
    weight = STEM * np.logspace(-8, 7, 16, dtype=np.float32).reshape(16, 1, 1, 1)
    weight[3] = 0
    actual = osw.quantize(lambda x: ops.convolution(x, weight), BATCHES)(UNSEEN)
    for mine, exact in zip(actual[0], ops.convolution(UNSEEN, weight)[0], strict=True):
        assert_near(mine, exact)


@pytest.mark.parametrize("largest", [63, 127])
def test_rounding_errors_cancel_over_each_kernel(largest):
    twos = Observed(*np.full((4, 16), 2.0), samples=1)
    weight, scale, drift = rounded(INNER, 1, np.ones(16), twos, Limit(largest))
    errors = weight - INNER / scale.reshape(16, 1, 1, 1)
    assert np.abs(weight).max() == largest
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum((2, 3))).max() < 0.501
    assert_close(drift, 2 * errors.sum((1, 2, 3)) * scale)


@pytest.mark.parametrize("largest", [63, 127])
def test_channels_that_vary_together_make_up_for_each_others_rounding(largest):
    weight, mixing = normal(32, 64), 30 * normal(4, 64, seed=1)
    unrelated = Observed(*np.zeros((4, 64)), samples=10**4)
    errors = []
    for seen in (unrelated, unrelated._replace(covariance=mixing.T @ mixing)):
        whole, scale, _ = rounded(weight.copy(), 1, np.ones(64), seen, Limit(largest))
        assert np.abs(whole).max() <= largest
        errors.append(np.linalg.norm((whole * scale[:, None] - weight) @ mixing.T))
    assert errors[1] < errors[0] / 2


@pytest.mark.parametrize("with_covariance", [False, True])
@pytest.mark.parametrize("shape", [(64, 64), (64, 64, 3, 3)])
def test_paired_weights_round_finer_than_7_bits_and_no_pair_can_saturate(shape, with_covariance):
    weight, mixing = normal(*shape), 30 * normal(48, 64, seed=1)
    seen = Observed(*np.zeros((4, 64)), 10**4, mixing.T @ mixing if with_covariance else None)
    narrow, paired = (
        rounded(weight, 1, np.ones(64), seen, limit) for limit in (Limit(63), Limit(127, True))
    )
    whole = paired.weight.astype(int)
    for sign in (1, -1):
        sums = np.maximum(sign * whole[:, ::2], 0) + np.maximum(sign * whole[:, 1::2], 0)
        assert sums.max() == 127
    assert np.median(paired.scale / narrow.scale) < 0.75


@pytest.mark.parametrize(
    ("lead", "side", "stays"), [(100, 32, True), (1, 32, False), (100, 4, False)]
)
def test_a_layer_stays_float32_only_if_it_is_cheap_and_its_input_coarse(lead, side, stays):
    stem = STEM * np.float32([lead, *[1] * 15]).reshape(16, 1, 1, 1)

    def classifier(x):
        x = ops.relu(ops.convolution(x, stem, pad=1))
        return ops.fully_connected(ops.pooling(x, pool_type="avg", global_pool=True), HEAD)

    x = normal(4, 3, side, side)
    model = osw.quantize(classifier, [x])
    assert ("stays float32: it is cheap" in notes_of(model, x)) == stays
    assert ("_int8_FullyConnected" in operators_of(model, x)) != stays
    assert "_int8_Convolution" in operators_of(model, x)


@pytest.mark.onednn
@pytest.mark.parametrize("isa", ["ALL", "AVX2", "AVX512_CORE"])
def test_large_products_do_not_saturate_and_a_large_bias_survives(isa):
    source = """
        import numpy as np, opswitch as osw
        from opswitch import ops

        def check(op, x, weight, bias=None):
            model = osw.quantize(lambda x: op(x, weight, bias), [x])
            with osw.record() as calls:
                np.testing.assert_allclose(model(x), op(x, weight, bias), rtol=1e-4)
            assert calls[1].op.startswith("_int8") and calls[1].backend == "onednn", calls[1]

        random = np.random.default_rng(0).random
        for op, shape in ((ops.convolution, (16, 32, 3, 3)), (ops.fully_connected, (16, 288))):
            for level in (255, -255):
                check(op, np.full((2, 32, 3, 3), level, "f"), np.full(shape, 127, "f"))
            check(op, random((2, 32, 3, 3), "f"), 1e-6 * random(shape, "f"), np.ones(16, "f"))
    """
    assert run_python(source, ONEDNN_MAX_CPU_ISA=isa).returncode == 0


@pytest.mark.parametrize("name", sorted(path.stem for path in GRAPHS.glob("*.npz")))
def test_checkpoints_stay_near_float32(name):
    model = osw.load_mxnet(GRAPHS / f"{name}-symbol.json", GRAPHS / f"{name}-0000.params")
    with np.load(GRAPHS / f"{name}.npz") as arrays:
        inputs = {key: arrays[key] for key in model.input_names}
    with osw.config(fallback="ignore"):
        results = osw.quantize(model, [inputs])(**inputs), model(**inputs)
    for actual, expected in zip(
        *(r if isinstance(r, tuple) else [r] for r in results), strict=True
    ):
        assert_near(actual, expected, 0.06)


def test_a_tuned_model_gives_a_tuned_int8_model(small):
    tuned = osw.quantize(one_graph(network, tune=True), BATCHES)
    assert operators_of(tuned, UNSEEN) == operators_of(small, UNSEEN)
    assert_near(tuned(UNSEEN), small(UNSEEN), 0.005)


def test_inside_compile_it_stays_int8_and_still_answers_nan_in_float32(small):
    outer = one_graph(lambda x: -small(x * 1))
    assert operators_of(outer, UNSEEN)[1:-1] == operators_of(small, UNSEEN)
    assert outer.plan(UNSEEN).steps[4].ops == ("Convolution", "elemwise_add", "relu")
    np.testing.assert_array_equal(outer(UNSEEN), -small(UNSEEN))
    spoiled = UNSEEN * np.float32([np.nan, 1]).reshape(2, 1, 1, 1)
    assert_close(outer(spoiled), -network(spoiled))


def test_under_vjp_it_is_the_float32_function(small):
    dy = normal(2, 10)
    assert_close(osw.vjp(small, UNSEEN)[1](dy)[0], osw.vjp(network, UNSEEN)[1](dy)[0])


@pytest.mark.parametrize("in_order", [sorted, list])
def test_the_order_of_a_dicts_keys_changes_nothing(in_order):
    def towers(images):
        stems = {name: ops.relu(ops.convolution(images[name], STEM)) for name in in_order(images)}
        return {name: ops.convolution(x, INNER) for name, x in stems.items()}

    model = osw.quantize(towers, [({"near": x, "far": 100 * x},) for x in BATCHES])
    first, second = model({"near": UNSEEN, "far": UNSEEN}), model({"far": UNSEEN, "near": UNSEEN})
    for name in first:
        np.testing.assert_array_equal(first[name], second[name])
    assert_near(second["near"], towers({"near": UNSEEN})["near"])
