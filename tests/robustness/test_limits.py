"""Past each limit of docs/limits.md comes a quick refusal, or another kernel's right result."""

import contextlib
import resource
import struct

import numpy as np
import psutil
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import ops
from opswitch.formats.mxnet.reader import attributes, params, symbol
from opswitch.kernels.mkl import vector_math
from opswitch.registry import table
from opswitch.runtime.errors import LimitError
from opswitch.runtime.memory import available_memory
from tests.formats.mxnet.writer import Graph, dense_header, params_bytes, sparse_bytes
from tests.robustness.processes import in_a_fork
from tests.support import BACKENDS, assert_close, normal, one_graph, reference, run_on

GIB = 1 << 30
SIDE = 10**6
HUGE_CSR = csr_array((np.ones(10, np.float32), (range(10), range(10))), shape=(SIDE, SIDE))
HUGE_ROWS = osw.RowSparse(np.ones((1, 1000), np.float32), [3], (10**9, 1000))
HUGE_VIEW = np.broadcast_to(np.float32(1), (SIDE, SIDE))


def capped(function, *arguments):
    """Run `function` with 2 GiB of address space to spare, and 20 seconds of CPU time."""

    def run():
        cap = psutil.Process().memory_info().vms + 2 * GIB
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        function(*arguments)

    in_a_fork(run)


def refused(call, match, error=LimitError):
    with pytest.raises(error, match=match):
        call()


PAST_A_LIMIT = {
    "rank of an input": (lambda: ops.relu(np.ones([1] * 33)), "33 axes; the limit is 32"),
    "rank of a result": (lambda: ops.reshape(np.ones(1), shape=[1] * 33), "the limit is 32"),
    "length": (lambda: osw.Spec((2**63,), "int8"), r"2\*\*63 - 1"),
    "result": (lambda: ops.exp(HUGE_VIEW), "3.6 TiB; the limit is"),
    "broadcast": (lambda: ops.broadcast_add(HUGE_VIEW[:1], HUGE_VIEW[:, :1]), "3.6 TiB"),
    "padding": (lambda: ops.convolution(*[normal(1, 1, 1, 1)] * 2, pad=(SIDE, SIDE)), "TiB"),
    "graph": (lambda: one_graph(lambda x: ops.dot(ops.exp(x), x[0]))(HUGE_VIEW), "3.6 TiB"),
    "constant": (lambda: osw.constant(HUGE_VIEW), "3.6 TiB"),
    "cast of csr": (lambda: osw.to_dense(HUGE_CSR), "3.6 TiB"),
    "cast of rows": (lambda: ops.cast_storage(HUGE_ROWS, stype="default"), "3.6 TiB"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_call_past_a_limit_is_refused(case):
    capped(refused, *PAST_A_LIMIT[case])


def test_the_address_space_limit_counts_as_the_memory_available():
    def check():
        assert available_memory() <= resource.getrlimit(resource.RLIMIT_AS)[0]
        refused(lambda: ops.exp(np.broadcast_to(1.0, available_memory() // 8 + 1)), "the limit")

    capped(check)


@pytest.mark.parametrize("policy", ["warn", "ignore"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_huge_sparse_matrix_into_a_dense_only_operator_is_refused(compiled, policy):
    @osw.operator
    def dense_only(x):
        return x + 1

    def check():
        for op in (ops.softmax, ops.exp, dense_only):
            for huge in (HUGE_CSR, HUGE_ROWS):
                with pytest.raises(osw.FallbackError, match="3.6 TiB.*max_fallback_bytes"):
                    (one_graph(op) if compiled else op)(huge)

    osw.set_config(fallback=policy)
    capped(check)


def test_no_operator_runs_out_of_memory_on_a_huge_sparse_matrix():
    def check():
        for op in table.definitions():
            for sample in op.samples[:2]:
                for huge in (HUGE_CSR, HUGE_ROWS):
                    inputs = [None if each is None else huge for each in sample.inputs]
                    with contextlib.suppress(osw.OpswitchError):
                        osw.invoke(op.name, *inputs, **sample.attrs)

    osw.set_config(fallback="ignore")
    capped(check)


@pytest.mark.sweep
@pytest.mark.parametrize("settings", BACKENDS)
@pytest.mark.parametrize("rank", [7, 13, 32])
def test_ranks_past_onednns_own_limits_give_the_reference_result(rank, settings):
    x = normal(2, 3, *[1] * (rank - 4), 4, 5)
    calls = [(name, [x], {}) for name in ("relu", "exp", "tanh", "softmax", "log_softmax")]
    calls += [(name, [x], {"axis": -1}) for name in ("sum", "max", "norm")]
    calls += [(name, [x, x], {}) for name in ("elemwise_add", "broadcast_mul", "Concat")]
    calls += [("BatchNorm", [x, *[np.ones(3, np.float32)] * 4], {})]
    calls += [("LayerNorm", [x, normal(5), normal(5)], {})]
    calls += [("FullyConnected", [x, normal(2, 5)], {"flatten": False})]
    calls += [("batch_dot", [x, x], {"transpose_b": True})]
    osw.set_config(fallback="ignore", **settings)
    for name, inputs, attrs in calls:
        assert_close(osw.invoke(name, *inputs, **attrs), reference(name, *inputs, **attrs))


def test_sparse_indices_past_32_bits_keep_their_value():
    def check():
        far = 2**33 + 5
        matrix = csr_array(([-2.0], [far], [0, 1]), shape=(1, 2**34))
        rows = osw.RowSparse(np.array([[-2.0]]), [far], (2**34, 1))
        for array in (matrix, rows):
            result = ops.abs(ops.elemwise_add(array, array))
            assert result.indices.tolist() == [far] and ops.sum(result) == 4

    capped(check)


def zeros_file(size):
    def write(path):
        with path.open("wb") as file:
            file.truncate(size)

    return write


def params_file(content, padding=0):
    return lambda path: path.write_bytes(content + bytes(padding))


def symbol_file(text):
    return lambda path: path.write_text(text)


def long_attribute(path):
    graph = Graph().add("Reshape", "shaped", "data", shape="1" * (attributes.MAX_LENGTH + 1))
    graph.save(path.parent).rename(path)


_MANY = params.MAX_ARRAYS + 1
FILES_PAST_A_LIMIT = {
    "params bytes": zeros_file(params.MAX_FILE_BYTES + 1),
    "params arrays": params_file(struct.pack("<QQQ", 0x112, 0, _MANY), 4 * _MANY),
    "params name": params_file(params_bytes({"n" * (params.MAX_NAME_BYTES + 1): np.ones(1)})),
    "params elements": params_file(params_bytes([dense_header((0, 2**62, 2**62))])),
    "params rows": params_file(params_bytes([sparse_bytes((2**30, 2), np.ones(0), [], [])])),
    "symbol bytes": zeros_file(symbol.MAX_FILE_BYTES + 1),
    "symbol nodes": symbol_file('{"nodes": [' + "{}," * symbol.MAX_NODES + "{}]}"),
    "symbol nesting": symbol_file("[" * (symbol.MAX_NESTING + 1)),
    "symbol attribute": long_attribute,
}


@pytest.mark.parametrize("case", FILES_PAST_A_LIMIT)
def test_a_checkpoint_past_a_limit_is_refused(case, tmp_path):
    path, load = tmp_path / "file", osw.load_params if "params" in case else osw.load_mxnet
    FILES_PAST_A_LIMIT[case](path)
    capped(refused, lambda: load(path), "the limit")
    path.unlink()


@pytest.mark.onednn
@pytest.mark.parametrize("length", [2**29, 2**31, 2**32 + 1])
def test_onednn_declines_two_gibibytes_or_more(length):
    with osw.config(prefer="onednn"):
        decision = osw.resolve("exp", osw.Spec((length,), "float32"))
    assert "2 GiB or larger" in decision.rejected["onednn_exp"]


@pytest.mark.mkl
def test_mkl_takes_an_array_that_is_too_long_for_one_call_in_pieces(monkeypatch):
    monkeypatch.setattr(vector_math, "LONGEST_CALL", 1000)
    x = normal(7, 11, 50).transpose(2, 0, 1)
    assert_close(run_on("mkl", "exp", x), np.exp(x), 1e-6)


@pytest.mark.slow
@pytest.mark.mkl
def test_mkls_sparse_product_reaches_the_end_of_a_result_past_32_bits():
    rows = 2**21 + 1
    matrix = csr_array((np.float32([2, 3]), ([0, rows - 1], [0, 0])), shape=(rows, 1))
    result = run_on("mkl", "dot", matrix, np.ones((1, 1024), np.float32))
    assert (result[0] == 2).all() and (result[-1] == 3).all() and not result[1:-1].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "length"),
    [
        ("numpy", 2**31),
        pytest.param("mkl", 2**31 + 3, marks=pytest.mark.mkl),
        pytest.param("onednn", 2**29 - 1, marks=pytest.mark.onednn),
    ],
)
def test_exp_of_the_longest_arrays_is_e_everywhere(backend, length):
    x = np.ones(length, np.float32)
    run_on(backend, "exp", x, out=x)
    np.testing.assert_allclose([x.min(), x.max()], np.e, rtol=1e-6)
