import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import opswitch as osw
from opswitch import Tensor, ops
from opswitch.graph.execution import frames
from opswitch.runtime import native
from opswitch.runtime.errors import NativeError
from tests.support import assert_close, normal, one_graph

pytestmark = pytest.mark.onednn

W = osw.constant(normal(16, 16, 3, 3) / 12)
X = normal(2, 16, 12, 12)


def tower(x, depth=6):
    x = ops.clip(ops.convolution(x, W, pad=1), a_min=0, a_max=6)
    for _ in range(depth):
        x = ops.convolution(ops.clip(ops.convolution(x, W, pad=1), a_min=0, a_max=6), W, pad=1) + x
    return ops.convolution(x, W, pad=1)


def expected(fn, x=X):
    with osw.config(prefer="numpy"):
        return fn(x)


def python_calls(fast, x=X):
    fast(x)
    events, before = [], sys.getprofile()
    # A collection would run finalizers and Hypothesis's callback, which are Python calls too.
    gc.disable()
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        fast(x)
    finally:
        sys.setprofile(before)
        gc.enable()
    return events.count("call")


def test_no_python_runs_between_neighbouring_steps():
    short, long = one_graph(lambda x: tower(x, 2)), one_graph(lambda x: tower(x, 12))
    assert python_calls(long) == python_calls(short)
    assert {step.decision.backend for step in long.plan(X).steps} == {"onednn"}
    assert_close(long(X), expected(lambda x: tower(x, 12)))


def test_steps_that_write_much_stay_apart_so_that_ctrl_c_is_heard(monkeypatch):
    whole = python_calls(one_graph(tower))
    monkeypatch.setattr(frames, "MOST_WRITTEN_BYTES", 3 * X.nbytes)
    parted = one_graph(tower)
    assert python_calls(parted) > whole
    assert_close(parted(X), expected(tower))


def test_a_watched_call_still_reports_each_step_and_gives_the_same_bits():
    fast = one_graph(tower)
    merged = fast(X)
    with osw.record() as calls:
        np.testing.assert_array_equal(fast(X), merged)
    assert len(calls) == 14


def test_another_kernel_between_two_merged_calls_runs_in_its_turn():
    @osw.operator
    def halve(x: Tensor) -> Tensor:
        return x / 2

    def both(x):
        return tower(halve(tower(x, 2)), 2)

    assert_close(one_graph(both)(X), expected(both))


def test_nan_that_arises_midway_is_found_between_merged_steps():
    poison = np.float32([np.nan, *[0] * 15])

    def poisoned(x):
        x = ops.convolution(ops.convolution(x, W, pad=1), W, poison, pad=1)
        return ops.convolution(ops.pooling(x, kernel=2, pool_type="max"), W, pad=1)

    assert np.isnan(one_graph(poisoned)(X)).all()


def test_a_merged_call_follows_its_frame_to_other_threads_and_thread_counts():
    fast, wanted = one_graph(tower), expected(tower)

    def limited(count):
        with threadpool_limits(count, "openmp"):
            return fast(X)

    for count in (2, 1, 5, 2):
        with ThreadPoolExecutor(1) as pool:
            assert_close(pool.submit(limited, count).result(), wanted)
        assert_close(fast(X), wanted)


def test_a_failure_inside_a_merged_call_names_its_operators_and_does_no_harm(
    monkeypatch,
):
    fast, real = one_graph(tower), native.starmap
    monkeypatch.setattr(native, "starmap", lambda *given: [5 for _ in real(*given)])
    with pytest.raises(NativeError, match=r"Convolution.*status 5"):
        fast(X)
    monkeypatch.undo()
    assert_close(fast(X), expected(tower))
