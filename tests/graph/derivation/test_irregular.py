"""Scatters, scans and the like as derived operators: what runs, and what they give."""

import numpy as np
import pytest

import opswitch as osw
from opswitch.testing import assert_dispatch, check_op
from tests.formats.onnx.writer.test_saving import engine, saved  # noqa: F401
from tests.graph.derivation.irregular import ORDERS, calls
from tests.support import assert_close, normal

SMALL, LARGE = calls(0.004), calls(0.4)
DENSE = [name for name, call in SMALL.items() if osw.stype(call.inputs[0]) == "default"]


@pytest.mark.parametrize("name", DENSE)
def test_each_is_generated_whole(name):
    body, inputs, attributes = call = LARGE[name]
    with osw.record() as ran:
        found = call.operator()(*inputs, **attributes)
    assert ran[0].backend == "llvm" and ran[0].steps, str(ran[0])
    expected = body(*inputs, **attributes)
    assert found.dtype == expected.dtype
    assert_close(found, expected, 1e-5)


@pytest.mark.parametrize("order", ORDERS[1:])
def test_sorted_indices_and_hubs(order):
    for call in [*calls(0.4, order).values()][:3]:
        assert_dispatch(op := call.operator(), *call.inputs, backend="llvm", **call.attributes)
        expected = call.body(*call.inputs, **call.attributes)
        assert_close(op(*call.inputs, **call.attributes), expected)


@pytest.mark.sweep(one_in=3)
@pytest.mark.parametrize("name", SMALL)
def test_check_op_passes(name):
    check_op(SMALL[name].operator(), *SMALL[name].inputs, attrs=SMALL[name].attributes)


@pytest.mark.parametrize("name", sorted({*DENSE} - {"ragged_sums"}))
def test_each_is_saved_as_onnx(name, engine, tmp_path):  # noqa: F811
    op, (body, inputs, attributes) = SMALL[name].operator(), SMALL[name]
    saved(osw.compile(lambda *x: op(*x, **attributes)), path := tmp_path / "op.onnx", *inputs)
    assert_close(engine(path, *inputs)[0], np.asarray(body(*inputs, **attributes)))


def test_an_index_out_of_range_is_numpys_error_and_leaves_out_alone():
    (values, ids), count = LARGE["segment_sum"].inputs, LARGE["segment_sum"].attributes["count"]
    op, ids, out = LARGE["segment_sum"].operator(), ids.copy(), np.ones((count, 32), "f4")
    ids[-1] = count
    with pytest.raises(IndexError, match=f"index {count} is out of bounds"):
        op(values, ids, count=count, out=out)
    assert (out == 1).all()


def test_a_count_past_its_least_length_is_the_bodys():
    (ids, weights), count = (call := LARGE["weighted_counts"]).inputs, call.attributes["count"] - 5
    found = call.operator()(ids, weights, count=count)
    assert_close(found, call.body(ids, weights, count=count))


def test_a_decision_names_the_step_that_computes_on_numpy():
    op = osw.operator(derive=True, name="ranked")(lambda x: np.tanh(np.sort(np.exp(x) + 1)) * 2)
    decision = osw.resolve(op, x := normal(200_000))
    assert [step.backend for step in decision.steps] == ["llvm", "numpy", "llvm"]
    assert decision.backend == "numpy" and decision.steps[1].op.startswith("sort")
    with pytest.raises(AssertionError, match=r"sort \(.*\) computes on NumPy"):
        assert_dispatch(op, x, backend="llvm")
    assert_close(op(x), np.tanh(np.sort(np.exp(x) + 1)) * 2)


def test_check_op_can_be_told_that_there_is_no_gradient():
    op = osw.operator(derive=True, name="middle")(lambda x: np.quantile(x, 0.3, axis=0))
    with pytest.raises(AssertionError, match="no gradient"):
        check_op(op, normal(5, 3))
    check_op(op, normal(5, 3), gradient=False)


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1", "?"])
def test_two_results_that_are_stored_at_every_other_place(dtype):
    def pairs(x):
        return np.stack([(x * x).astype(dtype), (x > 1).astype(dtype)], axis=-1)

    def halves(x, first, second):
        first[:, ::2], second[:, 1::2] = x * x, x > 1

    x = abs(normal(1000, 101))
    assert_dispatch(op := osw.operator(pairs, derive=True), x, backend="llvm")
    np.testing.assert_array_equal(op(x), pairs(x))
    found, expected = np.ones((2, 2, 1000, 202), dtype)
    with osw.record() as calls:
        osw.compile(halves, fullgraph=True)(x, *found)
    halves(x, *expected)
    assert "llvm" in {call.backend for call in calls}
    np.testing.assert_array_equal(found, expected)


def test_a_lone_step_after_a_scatter_is_generated_too():
    def segment_mean(values, ids):
        total = np.zeros((20_000, values.shape[1]), values.dtype)
        np.add.at(total, ids, values)
        return total / np.maximum(np.bincount(ids, minlength=20_000), 1)[:, None]

    values, ids = normal(100_000, 32), np.arange(100_000) % 19_000
    assert_dispatch(op := osw.operator(segment_mean, derive=True), values, ids, backend="llvm")
    assert_close(op(values, ids), segment_mean(values, ids))
