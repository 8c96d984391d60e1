"""`If`, `Loop` and `Scan` as regions, against NumPy."""

import numpy as np
import pytest

import opswitch as osw
from tests.formats.onnx.models import loaded
from tests.support import assert_close, normal


def run_natively(model, *inputs):
    with osw.record() as calls:
        model(*inputs)
    assert [each.backend for each in calls if each.op == "_region"] == ["llvm"]
    assert model.plan(*inputs).rest is None
    return model(*inputs)


def test_an_if_on_a_value_is_one_step():
    model = loaded("""g (float[n] x) => (float[n] y) {
        total = ReduceSum<keepdims = 0>(x)
        zero = Constant<value = float {0}>()
        positive = Greater(total, zero)
        y = If(positive) <
            then_branch = a () => (float[n] z) { z = Exp(x) },
            else_branch = b () => (float[n] z) { z = Identity(x) }
        >
    }""")
    for length in (5, 6, 7):
        x = np.abs(normal(length))
        assert_close(run_natively(model, x), np.exp(x))
        result = run_natively(model, x := -x)
        assert (result == x).all() and not np.shares_memory(result, x)


HALVING = """g (int64 most, bool start, float[n] x) => (float[n] y, int64 last) {
    none = Constant<value = int64 {-1}>()
    y, last = Loop(most, start, x, none) <
        body = b (int64 trip, bool going, float[n] old, int64 before)
            => (bool again, float[n] new, int64 now) {
            half = Constant<value = float {0.5}>()
            new = Mul(old, half)
            largest = ReduceMax<keepdims = 0>(new)
            again = Greater(largest, half)
            now = Identity(trip)
        }
    >
}"""


@pytest.mark.parametrize(
    ("most", "start", "trips"), [(9, True, 4), (2, True, 2), (0, True, 0), (9, False, 0)]
)
def test_a_loop_ends_by_its_count_or_its_condition(most, start, trips):
    x = np.float32([7, 1, 2])
    y, last = run_natively(loaded(HALVING), np.array(most), np.array(start), x)
    assert (y == x / 2**trips).all() and last == trips - 1


def test_a_scan_of_any_length_fills_its_outputs():
    model = loaded("""g (float[3] first, float[3, n] x) => (float[3] last, float[n, 3] all) {
        last, all = Scan(first, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            body = b (float[3] old, float[3] column) => (float[3] new, float[3] row) {
                new = Add(old, column)
                row = Neg(new)
            }
        >
    }""")
    for length in (900, 901, 2, 40):
        x = normal(3, length)
        sums = 1 + np.cumsum(x.T[::-1], 0)
        last, rows = run_natively(model, np.ones(3, "f4"), x)
        assert_close(last, sums[-1])
        assert_close(rows, -sums)


def test_a_counted_loop_stacks_its_rows():
    model = loaded("""g (float[2] x) => (float[2] y, float[1000, 2] all) {
        most = Constant<value = int64 {1000}>()
        start = Constant<value = bool {1}>()
        y, all = Loop(most, start, x) <
            body = b (int64 trip, bool going, float[2] old)
                => (bool again, float[2] new, float[2] row) {
                again = Identity(going)
                step = Cast<to = 1>(trip)
                new = Add(old, step)
                row = Identity(old)
            }
        >
    }""")
    y, rows = run_natively(model, np.float32([0, 1]))
    assert y.tolist() == [499_500, 499_501] and rows[:4, 0].tolist() == [0, 0, 1, 3]
