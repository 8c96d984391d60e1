"""Branches, loops and shapes that depend on the values of the inputs."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opswitch as osw
from tests.formats.onnx.models import loaded
from tests.support import assert_close, normal, one_graph

BRANCH = """g (float[n, 3] x) => (float[n, 3] y) {
    total = ReduceSum <keepdims = 0> (x)
    is_positive = Greater(total, zero)
    chosen = If (is_positive) <
        then_branch = t () => (float[n, 3] r) { r = MatMul(x, w) },
        else_branch = e () => (float[n, 3] s) { s = Exp(x) }
    >
    y = Tanh(chosen)
}"""
W = normal(3, 3)

HALVING = """g (float[n] x) => (float[n] y, float[trips] peaks) {
    y, peaks = Loop (, yes, x) <body = b (int64 trip, bool going, float[n] v)
        => (bool more, float[n] half, float peak) {
        half = Div(v, two)
        peak = ReduceMax <keepdims = 0> (half)
        more = Greater(peak, one)
    }>
}"""

SELECTION = """g (float[n, 64] x, float[n] scores) => (float[m, 8, 2] y) {
    is_kept = Greater(scores, zero)
    found = NonZero(is_kept)
    rows = Squeeze(found, first)
    kept = Gather(x, rows)
    product = MatMul(kept, w)
    rest = Shape <start = 1> (x)
    eight = Div(rest, eights)
    count = Shape(rows)
    two = Constant <value_ints = [2]> ()
    shape = Concat <axis = 0> (count, eight, two)
    y = Reshape <allowzero = 1> (product, shape)
}"""


def branch():
    return loaded(BRANCH, zero=np.float32(0), w=W)


def branched(x):
    return np.tanh(x @ W if x.sum() > 0 else np.exp(x))


@pytest.mark.parametrize("rows", [2, 5000])
def test_a_branch_follows_each_calls_values(rows):
    model, x = branch(), np.abs(normal(rows, 3))
    for each in (x, -x, x, -x):
        assert_close(model(each), branched(each))


def test_the_plan_says_where_it_ends_and_a_record_shows_the_rest():
    model, x = branch(), np.abs(normal(5000, 3))
    plan = model.plan(x)
    assert "(If)" in plan.rest and plan.rest == plan.to_dict()["rest"]
    assert "(If)" in str(plan) and "(If)" in plan._repr_html_()
    model(x)
    with osw.record() as calls:
        model(x)
    assert [call.op for call in calls][-2:] == ["FullyConnected", "Activation"]


def test_a_branch_on_a_shape_is_taken_into_the_graph():
    text = """g (float[n] x) => (float[n] y) {
        size = Size(x) is_one = Equal(size, one)
        y = If (is_one) <then_branch = t () => (float[n] r) { r = Neg(x) },
                         else_branch = e () => (float[n] s) { s = Abs(x) }>
    }"""
    model = loaded(text, one=np.int64(1))
    assert [model(x).tolist() for x in ([2, -3], [2], [-1, 1, 5], [4])] == [
        [2, 3],
        [-2],
        [1, 1, 5],
        [-4],
    ]
    assert model.plan(normal(2)).rest is None


def test_a_loop_runs_until_its_condition_fails():
    model = loaded(HALVING, yes=True, one=np.float32(1), two=np.float32(2))
    assert [each.tolist() for each in model([8, 1])] == [[1, 0.125], [4, 2, 1]]
    assert [each.tolist() for each in model([1, 2])] == [[0.5, 1], [1]]


@pytest.mark.parametrize("length", [0, 3, 3000])
def test_a_scan_is_unrolled_if_it_is_short_and_else_a_loop(length):
    text = """g (float[2] start, float[n, 2] x) => (float[2] total, float[n, 2] sums) {
        total, sums = Scan (start, x) <num_scan_inputs = 1, body = b (float[2] s, float[2] v)
            => (float[2] t, float[2] u) {
            t = Add(s, v) u = Identity(t)
        }>
    }"""
    model, x = loaded(text), np.ones((length, 2), "f")
    total, sums = model([0, 1], x)
    assert total.tolist() == [length, length + 1]
    np.testing.assert_array_equal(sums, x.cumsum(0) + np.float32([0, 1]), strict=True)
    plan = model.plan(normal(2), x)
    assert plan.rest is None
    assert ("_region" in [step.decision.op for step in plan.steps]) == (length == 3000)


@pytest.mark.parametrize("rows", [4, 500])
def test_a_selection_may_have_any_length(rows):
    w, x = normal(64, 16), normal(rows, 64)
    model = loaded(SELECTION, zero=np.float32(0), first=[0], eights=[8], w=w)
    for scores in (normal(rows, seed=1), normal(rows, seed=2), -np.ones(rows, "f")):
        assert_close(model(x, scores), (x[scores > 0] @ w).reshape(-1, 8, 2))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("wrap", [lambda fn: fn, one_graph], ids=["plain", "compiled"])
def test_a_gradient_passes_through_the_branch_that_was_taken(sign, wrap):
    model, x = branch(), sign * np.abs(normal(4, 3))
    model(x)
    found = wrap(osw.value_and_grad(lambda x: model(x).sum()))(x)[1]
    assert_close(found, osw.value_and_grad(lambda x: branched(x).sum())(x)[1])


def test_inside_a_compiled_function_the_file_must_declare_the_shapes():
    model, x = branch(), np.abs(normal(4, 3))
    doubled = one_graph(lambda x: 2 * model(x))
    for each in (x, -x):
        assert_close(doubled(each), 2 * branched(each))
    loop = loaded(HALVING, yes=True, one=np.float32(1), two=np.float32(2))
    with pytest.raises(osw.OpswitchError, match="depend on values.*call it outside"):
        one_graph(lambda x: loop(x))(normal(2))


def test_it_can_be_pickled_and_called_from_threads():
    model, x = branch(), np.abs(normal(3000, 3))
    model(x)
    copy, inputs = pickle.loads(pickle.dumps(model)), [x, -x, x[:9], -x[:9]] * 4
    with ThreadPoolExecutor(4) as pool:
        for result, each in zip(pool.map(copy, inputs), inputs, strict=True):
            assert_close(result, branched(each))


RATES = """g (float[n] x, int64 rate) => (float[n] y) {
    is_high = Equal(rate, high)
    y = If (is_high) <
        then_branch = a () => (float[n] up) { up = Exp(x) },
        else_branch = b () => (float[n] down) { down = Neg(x) }
    >
}"""


def test_a_branch_that_a_flag_chooses_is_planned_whole_and_saved_with_the_other(tmp_path):
    model, x = loaded(RATES, high=np.int64(16000)), np.float32([1, 2])
    plans = [model.plan(x, rate) for rate in (16000, 8000)]
    assert [(plan.steps[0].ops, plan.rest) for plan in plans] == [
        (("exp",), None),
        (("negative",), None),
    ]
    osw.save_onnx(model, tmp_path / "rates.onnx", x, np.array(16000))
    for each in (model, osw.load_onnx(tmp_path / "rates.onnx")):
        np.testing.assert_allclose(each(x, 16000), np.exp(x))
        np.testing.assert_array_equal([each(x, rate) for rate in (8000, 1)], [-x, -x])
