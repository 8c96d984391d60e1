"""One trace for many lengths."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.graph.tuning import tuner
from tests.support import assert_close, normal, one_graph

W = normal(8, 8)
TABLE = osw.constant(normal(100, 8))


def traces_of(fn, calls):
    """How often it is traced for these calls, each of which must give the plain call's result."""
    compiled = one_graph(fn)
    for shapes in calls:
        arrays = [normal(*shape, seed=at) for at, shape in enumerate(shapes)]
        assert_close(compiled(*arrays), np.asarray(fn(*arrays)))
    return compiled.trace_count


def centred(x):
    return np.tanh(x @ W - x.mean(0)).reshape(-1, 2, 4)[1:] / x.shape[0] ** 0.5


def test_the_second_length_brings_the_last_trace():
    assert traces_of(centred, [[(n, 8)] for n in (5, 9, 3, 40, 9, 100, 8)]) == 2


def test_a_stack_of_constant_matrices_leaves_the_batch_free():
    stack = normal(3, 2, 8)
    assert traces_of(lambda x: stack @ x, [[(n, 3, 8, 4)] for n in (5, 9, 6, 7)]) == 2


def test_large_lengths_after_small_ones_get_a_trace_with_loops():
    assert traces_of(centred, [[(n, 8)] for n in (5, 9, 3000, 4000, 20, 5000)]) == 3
    compiled = one_graph(centred)
    plans = [compiled.plan(osw.Spec((n, 8), "f4")) for n in (5, 9, 30_000)]
    assert ["llvm" in {x.decision.backend for x in plan.steps} for plan in plans] == [
        False,
        False,
        True,
    ]


def test_lengths_of_zero_and_one_are_never_free():
    def shifted(x):
        return np.squeeze(x + x[:1])

    assert traces_of(shifted, [[(n, 8)] for n in (5, 9, 1, 0, 7)]) == 4


def test_lengths_that_were_equal_may_part():
    calls = [[(a, 8), (b, 8)] for a, b in ((3, 3), (5, 5), (6, 6), (4, 7), (9, 2), (7, 7))]
    assert traces_of(lambda x, y: x @ y.T, calls) == 3


def test_a_branch_on_a_length_gets_a_trace_for_each_side():
    def branching(x):
        return x * 2 if x.shape[0] > 10 else x - 1

    assert traces_of(branching, [[(n, 8)] for n in (3, 4, 20, 5, 30, 10, 11)]) == 3


def test_a_length_that_is_needed_as_a_number_is_fixed_and_the_others_stay_free():
    def weighted(x):
        return x * (1, 2, 4, 8, 16, 32, 64, 128)[x.shape[1]]

    calls = [[(batch, n, 8)] for n in (3, 5, 7) for batch in (10, 20, 30, 40)]
    assert traces_of(weighted, calls) == 4


def test_a_length_that_slices_a_constant_stays_free():
    calls = [[(batch, n, 8)] for n in (3, 5, 7, 9) for batch in (10, 20, 30, 40)]
    assert traces_of(lambda x: x + TABLE[: x.shape[1]], calls) == 3


def test_a_result_that_is_a_length_is_this_calls():
    compiled = one_graph(lambda x: (x.shape, x.size // 2, x + 1))
    for n in (3, 4, 9):
        shape, half, _ = compiled(np.ones((n, 2)))
        assert (shape, half, type(half), type(shape[0])) == ((n, 2), n, int, int)


def test_a_wrong_length_names_the_users_line_and_spoils_nothing():
    compiled = one_graph(lambda x, y: x + y)
    for n in (3, 4):
        compiled(np.ones(n), np.ones(n))
    with pytest.raises(osw.OpswitchError, match=r"(?s)do not broadcast.*test_symbolic\.py"):
        compiled(np.ones(5), np.ones(6))
    np.testing.assert_array_equal(compiled(np.ones(7), np.ones(7)), np.full(7, 2.0))
    assert compiled.trace_count == 4  # The wrong call took two.


def test_code_that_takes_only_real_integers_still_works():
    def strict(x):
        assert not bytes(x.shape[0]).strip(b"\0") and x.shape[0].__class__.__sizeof__(x.shape[0])
        return x * 2

    assert traces_of(strict, [[(n,)] for n in (3, 4, 5, 6)]) == 5


def test_a_length_hidden_in_an_attribute_is_fixed():
    @osw.operator
    def scaled(x: osw.Tensor, *, options: object) -> osw.Tensor:
        return x * options.stop

    traces_of(lambda x: scaled(x, options=slice(x.shape[0])), [[(n,)] for n in (3, 4, 5, 6)])


def branching_weights(x):
    return x @ (W if x.shape[0] < 5 else TABLE[:8])


def test_a_pickle_holds_the_arrays_that_only_a_family_has_read(monkeypatch):
    compiled, x = one_graph(branching_weights), normal(9, 8)
    compiled(x[:3])
    expected, sent = compiled(x), pickle.dumps(compiled)
    monkeypatch.setitem(globals(), "TABLE", np.zeros_like(TABLE))
    assert_close(pickle.loads(sent)(x[:7]), expected[:7])


def test_threads_with_different_lengths_share_a_function():
    compiled, inputs = one_graph(centred), [normal(n, 8) for n in range(600, 640)] * 3
    with ThreadPoolExecutor(4) as pool:
        for result, x in zip(pool.map(compiled, inputs), inputs, strict=True):
            assert_close(result, centred(x))


def test_tuning_times_a_step_again_only_for_a_length_of_another_magnitude(monkeypatch):
    timed, real = [], tuner.fastest
    monkeypatch.setattr(tuner, "fastest", lambda *given: timed.append(1) or real(*given))
    compiled = one_graph(lambda x: ops.fully_connected(x, W), tune=True)
    for n in (16, 20, 31, 25, 64, 100):
        assert_close(compiled(normal(n, 8)), normal(n, 8) @ W.T)
    assert len(timed) == 2


@pytest.mark.parametrize("is_own", [False, True])
def test_a_write_goes_through_a_reshape_at_the_lengths_where_that_is_a_view(is_own):
    def fn(z):
        z = z * 2 if is_own else z
        z.T.reshape(-1, 2, 4)[:1] = 0.5
        return z + 1

    compiled = one_graph(fn)
    for rows in (16, 17, 9, 5, 70, 8, 4, 3, 7):
        ours, theirs = (normal(rows, 8, seed=rows) for _ in range(2))
        with osw.config(prefer="llvm"):
            assert np.array_equal(compiled(ours), fn(theirs))
        assert np.array_equal(ours, theirs)
    assert compiled.trace_count < 5
