import itertools
import json

import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import Tensor, ops, profiling
from opswitch.dispatch import hooks
from tests.support import one_graph

X = np.ones((4, 8), np.float32)


@pytest.fixture
def ticking(monkeypatch):
    """A clock that moves on by a second whenever it is read."""
    monkeypatch.setattr(profiling, "perf_counter_ns", itertools.count(step=10**9).__next__)


def test_rows_count_calls_and_densified_bytes_by_operator_mode_and_backend():
    with osw.config(mkl=False), osw.profile() as profile:
        ops.cos(X), ops.cos(csr_array(X)), ops.cos(csr_array(X))
    ops.cos(X)
    assert {(*row[:4], row.densified_bytes) for row in profile.rows} == {
        ("cos", "FCompute", "numpy", 1, 0),
        ("cos", "Fallback", "numpy", 2, 2 * X.nbytes),
    }
    assert "256 B" in next(line for line in str(profile).splitlines() if "Fallback" in line)


def test_self_time_leaves_out_nested_calls(ticking):
    @osw.operator
    def outer(x: Tensor) -> Tensor:
        return ops.sign(ops.sign(x))

    with osw.profile() as profile:
        ops.sign(X), outer(X)
    times = {row.op: (row.seconds, row.self_seconds) for row in profile.rows}
    assert times == {"outer": (5, 3), "sign": (3, 3)}


def test_a_call_that_raises_leaves_the_others_right(ticking):
    @osw.operator
    def failing(x: Tensor) -> Tensor:
        raise ZeroDivisionError

    with osw.profile() as profile:
        with pytest.raises(ZeroDivisionError):
            failing(X)
        ops.sign(X)
    assert [(row.op, row.self_seconds) for row in profile.rows] == [("sign", 1)]


def test_the_chrome_trace_has_a_complete_event_per_call(ticking, tmp_path):
    odd = osw.operator(lambda x: x + 1, name='a"</script>\\')
    with osw.profile() as profile:
        odd(X)
    returned = profile.chrome_trace(tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text()) == returned
    (event,) = returned["traceEvents"]
    assert (event["name"], event["ph"], event["ts"], event["dur"]) == (odd.name, "X", 1e6, 1e6)
    assert event["args"]["inputs"] == ["float32[4, 8]"]


def test_the_steps_of_a_compiled_function_are_counted():
    compiled = one_graph(lambda x: ops.sign(ops.sin(ops.sign(x))))
    compiled(X)
    with osw.profile() as profile:
        compiled(X)
    assert {row.op: row.calls for row in profile.rows} == {"sign": 2, "sin": 1}


def test_nothing_watches_once_the_block_has_ended():
    with osw.profile() as profile:
        assert hooks.watch.get() is not None
    assert hooks.watch.get() is None
    assert profile.rows == [] and str(profile).startswith("operator")
