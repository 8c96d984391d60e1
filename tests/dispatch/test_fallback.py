import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import ops
from tests.support import assert_close, one_graph, run_python, stored_as

DENSE = np.float32([[0, 1, 0], [2, 0, 0]])
SPARSE = csr_array(DENSE)
HUGE = csr_array((np.ones(10, "f4"), (np.arange(10), np.arange(10))), shape=(10**6, 10**6))


def test_the_warning_says_what_where_how_much_and_how_to_stop_it(caplog):
    result, line = ops.exp(SPARSE), inspect.currentframe().f_lineno
    assert_close(result, np.exp(DENSE))
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("opswitch.fallback", "WARNING")
    for part in ("exp", "csr", "CPU", "24 bytes", f"{__file__}:{line}", "ignore", "'error'"):
        assert part in record.message


def test_it_speaks_once_per_operator_and_storage_types_until_rearmed(caplog):
    for _ in range(3):
        ops.exp(SPARSE), ops.exp(SPARSE[:1]), ops.cos(SPARSE)
        ops.exp(stored_as(DENSE, "row_sparse"))
    assert len(caplog.records) == 3
    osw.reset_warnings()
    ops.exp(SPARSE)
    assert len(caplog.records) == 4


def test_it_speaks_once_from_many_threads(caplog):
    start = threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: (start.wait(), ops.exp(SPARSE)), range(8)))
    assert len(caplog.records) == 1


def test_dry_runs_and_ignore_spend_no_warning(caplog):
    osw.resolve("exp", SPARSE)
    one_graph(ops.exp).plan(SPARSE)
    with osw.config(fallback="ignore"):
        ops.exp(SPARSE)
    assert not caplog.records
    ops.exp(SPARSE)
    assert len(caplog.records) == 1


@pytest.mark.onednn
def test_the_onednn_flag_alone_densifies_nothing_and_brings_one_hint():
    script = """
        import numpy as np
        from opswitch import ops
        for _ in range(2):
            ops.softmax(np.ones(3, "f4")), ops.activation(np.ones(3, "f4"), act_type="relu")
    """
    lines = run_python(script, MXNET_MKLDNN_ENABLED="0").stderr.splitlines()
    assert len(lines) == 3
    assert not any("densif" in line for line in lines)
    assert sum("MXNET_MKLDNN_ENABLED=1" in line for line in lines) == 1


def test_the_hint_names_the_setting_that_turned_onednn_off(caplog):
    with osw.config(onednn=False):
        ops.exp(SPARSE)
    assert "config(onednn=True)" in caplog.messages[1]
    assert "MXNET" not in caplog.text


@pytest.mark.onednn
def test_error_refuses_only_what_would_densify():
    out = np.zeros((2, 3), np.float32)
    with osw.config(fallback="error", onednn=False, max_fallback_bytes=0):
        with osw.record() as calls:
            ops.softmax(DENSE)
        assert (calls[0].mode, calls[0].densified_bytes) == ("Fallback", 0)
        with pytest.raises(osw.FallbackError, match="exp: .*fallback='error'"):
            ops.exp(SPARSE, out=out)
    assert not out.any()


def test_a_huge_fallback_is_refused_by_default_and_a_small_one_by_the_setting():
    with pytest.raises(osw.FallbackError, match="exp: .*3.6 TiB.*max_fallback_bytes"):
        ops.exp(HUGE)
    with osw.config(max_fallback_bytes=23, fallback="ignore"), pytest.raises(osw.FallbackError):
        ops.exp(SPARSE)
    with osw.config(max_fallback_bytes=24):
        assert_close(ops.exp(SPARSE), np.exp(DENSE))


def test_the_limit_covers_a_dense_result_of_sparse_inputs_but_not_a_cast():
    with osw.config(max_fallback_bytes=8):
        with pytest.raises(osw.FallbackError, match="the dense result"):
            ops.plus_scalar(SPARSE, scalar=1.0)
        assert_close(ops.cast_storage(SPARSE, stype="default"), DENSE)
