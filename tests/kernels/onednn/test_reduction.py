import itertools

import numpy as np
import pytest

import opswitch as osw
from opswitch.dispatch import cache
from opswitch.kernels.onednn import reduction
from tests.support import assert_close, normal, reference, run_on

pytestmark = [pytest.mark.onednn, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

each_op = pytest.mark.parametrize("op", ["sum", "mean", "max", "min", "prod"])


@pytest.fixture(params=[False, True], ids=["reduction", "gemm"])
def slow_per_row(request, monkeypatch):
    """Both ways to sum, whatever this CPU is."""
    monkeypatch.setattr(reduction, "_is_slow_per_row", lambda: request.param)
    cache.clear()
    yield request.param
    cache.clear()


def preferring_onednn(op, x, **attributes):
    with osw.config(prefer="onednn"), osw.record() as calls:
        return osw.invoke(op, x, **attributes), calls[0]


@pytest.mark.sweep
@each_op
@pytest.mark.parametrize("keepdims", [False, True])
def test_axes_that_are_trailing_in_memory_run_on_onednn(op, keepdims, slow_per_row):
    x = 1 + normal(3, 4, 1, 19) / 8
    for order, count in itertools.product(itertools.permutations(range(4)), (1, 3, 4)):
        view, axis = x.transpose(order), [order.index(at) for at in range(4 - count, 4)]
        result = run_on("onednn", op, view, axis=axis, keepdims=keepdims)
        assert_close(result, getattr(np, op)(view, tuple(axis), keepdims=keepdims), 1e-5)


@each_op
@pytest.mark.parametrize(("step", "axis"), [(1, 0), (1, 1), (1, (0, 2)), (2, 2)])
def test_other_axes_are_declined_with_the_reason(op, step, axis):
    x = normal(3, 4, 10)[..., ::step]
    result, decision = preferring_onednn(op, x, axis=axis)
    assert decision.backend == "numpy"
    assert "trailing in memory" in decision.rejected[f"onednn_{op}"]
    assert_close(result, getattr(np, op)(x, axis))


@pytest.mark.parametrize("op", ["sum", "mean"])
@pytest.mark.parametrize("shape", [(3, 2048), (3, 2049), (5, 30_011), (2, 1_000_003), (1, 10**7)])
def test_long_sums_do_not_drift(op, shape, slow_per_row):
    x = np.full(shape, 0.1, np.float32) * np.arange(1, shape[0] + 1, dtype=np.float32)[:, None]
    exact = getattr(np, op)(x, -1, np.float64)
    np.testing.assert_allclose(run_on("onednn", op, x, axis=-1), exact, rtol=1e-5)


@each_op
@pytest.mark.parametrize("length", [3, 37, 4096, 4099])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 0])
def test_special_values_come_out_as_in_numpy(op, length, value, slow_per_row):
    x = 1 + normal(4, length) / 100
    x[0, 0], x[1, -1], x[2] = value, value, value
    result, decision = preferring_onednn(op, x, axis=1)
    stays = op in ("sum", "mean") or (value == 0 and op != "prod")
    assert decision.backend == ("onednn" if stays else "numpy")
    assert_close(result, getattr(np, op)(x, 1))


@pytest.mark.parametrize(("op", "length"), [("max", 256), ("min", 256), ("prod", 16)])
def test_where_each_row_is_costly_only_sums_stay_on_onednn(op, length, slow_per_row):
    x = osw.Spec((1 << 14, length), "float32")
    otherwise = "numpy" if op == "prod" else "llvm"
    assert osw.resolve(op, x, axis=1).backend == (otherwise if slow_per_row else "onednn")
    summed = osw.resolve("sum", x, axis=1)
    assert (summed.backend, "gemm" in summed.implementation) == ("onednn", slow_per_row)


def test_a_product_that_leaves_the_range_only_in_one_lane_is_right():
    x = np.tile(np.float32([1e-10, 1e10]), (2, 128))
    assert_close(preferring_onednn("prod", x, axis=1)[0], x.prod(1))


@pytest.mark.parametrize("length", range(2, 35))
def test_the_padding_of_a_short_vector_is_not_a_maximum_or_minimum(length):
    x = 1 + np.abs(normal(3, length))
    np.testing.assert_array_equal(run_on("onednn", "min", x, axis=1), x.min(1))
    np.testing.assert_array_equal(run_on("onednn", "max", -x, axis=1), (-x).max(1))


@pytest.mark.parametrize("op", ["sum", "max", "min", "prod"])
def test_initial_takes_part(op):
    x = normal(20, 3)
    assert_close(run_on("onednn", op, x, axis=1, initial=0.5), getattr(np, op)(x, 1, initial=0.5))


def test_another_dtype_is_left_to_the_reference():
    result, decision = preferring_onednn("sum", normal(5, 6), dtype="float64")
    assert (decision.backend, result.dtype) == ("numpy", np.float64)


def test_an_unaligned_input_adds_into_a_view_of_itself():
    x = np.frombuffer(bytearray(b"\0" + normal(6, 8).tobytes()), np.float32, offset=1).reshape(6, 8)
    expected = x[:, 0] + x.sum(1)
    assert_close(run_on("onednn", "sum", x, axis=1, out=x[:, 0], req="add"), expected)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("shape", [(4, 1, 33), (20, 17, 16)])
def test_layer_norm_matches_the_reference_on_any_axis(shape, axis):
    inputs = normal(*shape) + 5, normal(shape[axis]), normal(shape[axis], seed=1)
    result = run_on("onednn", "LayerNorm", *inputs, axis=axis)
    assert_close(result, reference("LayerNorm", *inputs, axis=axis))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30, 1e-40])
def test_layer_norm_of_special_values_matches_the_reference(value):
    inputs = normal(3, 21), normal(21), normal(21, seed=1)
    inputs[0][1, 4] = value
    assert_close(run_on("onednn", "LayerNorm", *inputs), reference("LayerNorm", *inputs))
