import itertools

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from tests.support import assert_close, normal, reference

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NUMPY = {name: getattr(np, name) for name in ("sum", "mean", "max", "min", "prod")}
NUMPY["norm"] = lambda x, axis, **keep: np.sqrt(np.sum(np.square(x, dtype=float), axis, **keep))
each_op = pytest.mark.parametrize("op", NUMPY)


def gradient(function, x):
    y, pullback = osw.vjp(function, np.float32(x))
    return pullback(np.ones_like(y))[0].tolist()


@each_op
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8, bool])
def test_values_and_dtypes_follow_numpy(op, dtype):
    x = (normal(2, 3, 4) * 1.5).astype(dtype)
    for axis, keepdims in itertools.product([None, 0, -1, (2, 0), ()], [False, True]):
        result = osw.invoke(op, x, axis=axis, keepdims=keepdims)
        assert type(result) is np.ndarray
        assert not np.shares_memory(result, x)
        assert result.dtype == getattr(np, op, np.mean)(x).dtype
        expected = np.asarray(NUMPY[op](x, axis, keepdims=keepdims))
        assert_close(result.astype(float), expected.astype(float), 5e-3)


@each_op
def test_exclude_reduces_the_other_axes(op):
    x = normal(2, 3, 4)
    for axis, others in [(1, (0, 2)), ((0, -1), 1), ((), None), (None, None), ((0, 1, 2), ())]:
        assert_close(osw.invoke(op, x, axis=axis, exclude=True), np.asarray(NUMPY[op](x, others)))


@each_op
def test_a_0d_array_reduces_to_itself(op):
    result = osw.invoke(op, np.array(3, np.float32))
    assert (result.shape, result) == ((), 3)


@pytest.mark.parametrize(("op", "value"), [("sum", 0), ("prod", 1), ("norm", 0), ("mean", np.nan)])
def test_reducing_nothing_gives_the_identity(op, value):
    np.testing.assert_array_equal(osw.invoke(op, normal(2, 0), axis=1), [value] * 2)
    assert osw.invoke(op, normal(0, 3), axis=1).shape == (0,)


def test_dtype_and_initial_follow_numpy():
    x = np.int8([100, 100])
    assert ops.sum(x, dtype="int8") == -56
    assert ops.sum(x, initial=5) == 205
    assert ops.mean(x, dtype=np.float32).dtype == np.float32
    assert ops.max(x[:0], initial=7) == 7
    assert ops.sum(np.float32([1]), initial=0.5).dtype == np.float32


@pytest.mark.parametrize(
    ("op", "x", "attributes", "message"),
    [
        ("sum", normal(2, 3), {"axis": 2}, "'axis' must be from -2 to 1"),
        ("sum", normal(2, 3), {"axis": (1, -1)}, "at most once"),
        ("max", normal(2, 0), {"axis": 1}, "unless 'initial' is given"),
        ("max", np.int8([1]), {"initial": 1000}, "'initial' must fit in int8"),
        ("min", np.int8([1]), {"initial": np.inf}, "'initial' must fit in int8"),
        ("norm", normal(3), {"ord": 3}, "'ord'"),
        ("mean", np.ones(2, complex), {}, "complex128"),
    ],
)
def test_bad_input_is_refused_with_its_cause(op, x, attributes, message):
    with pytest.raises(osw.OpswitchError, match=f"{op}: .*{message}"):
        osw.invoke(op, x, **attributes)


@pytest.mark.parametrize("op", ["sum", "mean", "norm"])
@pytest.mark.parametrize(
    ("view", "axis"),
    [
        (lambda x: x, -1),
        (lambda x: x, None),
        (np.asfortranarray, -1),
        (lambda x: x.T, 0),
        (lambda x: x[:, ::-3], -1),
        (lambda x: x.reshape(-1, 3)[:, :2], None),
        (lambda x: x.reshape(7, -1, 3).transpose(2, 0, 1), (1, 2)),
        (lambda x: np.broadcast_to(x[:, :1], x.shape), -1),
    ],
)
def test_long_float32_sums_over_trailing_axes_do_not_drift_in_any_layout(op, view, axis):
    x = view(np.full((3, 700_007), 0.1, np.float32) * np.float32([[1], [2], [3]]))
    exact = NUMPY[op](x.astype(np.float64), axis)
    np.testing.assert_allclose(reference(op, x, axis=axis), exact, rtol=1e-5)


@pytest.mark.parametrize("axis", [0, (0, 2)])
def test_very_long_sums_over_other_axes_do_not_drift_as_in_numpy(axis):
    x = np.full((300_001, 3, 2), 0.1, np.float32)
    np.testing.assert_allclose(ops.sum(x, axis=axis), x.sum(axis, np.float64), rtol=1e-4)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_norms_are_right_where_the_squares_leave_the_range(axis):
    x = np.float32([[3e30, 4e30, 0], [3e-30, 4e-30, 1e-35], [0, 0, 0], [3, 4, 0]])
    np.testing.assert_allclose(ops.norm(x, axis=axis), NUMPY["norm"](x, axis), rtol=1e-6)


def test_every_tie_for_an_extreme_gets_the_whole_gradient():
    assert gradient(ops.max, [1, 3, 3]) == [0, 1, 1]
    assert gradient(lambda x: ops.min(x, initial=0), [1, 3]) == [0, 0]


def test_the_gradient_of_a_product_is_right_at_zeros():
    rows = [[2, 3, 4], [2, 0, 4], [0, 0, 4]]
    assert gradient(lambda x: ops.prod(x, axis=1), rows) == [[12, 8, 6], [0, 8, 0], [0, 0, 0]]


@pytest.mark.parametrize("ord", [1, 2])
def test_the_gradient_of_a_zero_norm_is_zero(ord):
    assert gradient(lambda x: ops.norm(x, ord=ord), [0, 0]) == [0, 0]


@pytest.mark.parametrize("op", ["sum", "mean", "prod", "norm"])
def test_the_gradient_of_an_empty_array_is_empty(op):
    assert gradient(lambda x: osw.invoke(op, x, axis=1), np.zeros((2, 0))) == [[], []]
