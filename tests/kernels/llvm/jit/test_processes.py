"""Generated kernels under other teams, instruction sets and installations."""

import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from tests.support import normal, run_on, run_python
from tests.sweeps import sized

COMPUTE = """
import numpy as np, opswitch as osw
def compute():
    x = np.ones((600, 1000), np.float32)
    with osw.record() as calls:
        assert (osw.ops.sum(x, axis=0) == 600).all()
        np.testing.assert_allclose(osw.ops.tanh(x), np.tanh(x), 1e-6)
    assert [call.backend for call in calls] == ["llvm"] * 2, calls
compute()
"""


@pytest.mark.parametrize(
    "environment",
    [
        {"OMP_NUM_THREADS": "5", "OMP_THREAD_LIMIT": "2", "OMP_DYNAMIC": "true"},
        {"OMP_NUM_THREADS": "5", "OMP_MAX_ACTIVE_LEVELS": "0"},
    ],
    ids=["limited", "no levels"],
)
def test_a_team_of_any_size_does_all_the_work(environment):
    run_python(COMPUTE, **environment)


def test_a_forked_child_computes_and_compiles():
    run_python(
        COMPUTE
        + """
import os
if not (child := os.fork()):
    compute()
    os._exit(int(osw.ops.sin(np.zeros(1 << 20, np.float32)).any()))
assert os.waitpid(child, 0)[1] == 0
compute()
""",
        OMP_NUM_THREADS="3",
    )


def test_threads_share_a_kernel():
    inputs = [normal(600, 1000, seed=seed) for seed in range(4)] * 4
    expected = [run_on("llvm", ops.sum, x, axis=0) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: run_on("llvm", ops.sum, x, axis=0), inputs))
    np.testing.assert_array_equal(results, expected)


def test_it_needs_neither_the_libraries_nor_openmp():
    prologue = """
from opswitch.runtime import openmp
openmp.RUNTIME = "libabsent.so"
from opswitch.kernels import loading
loading._installed = lambda *_: iter(())
"""
    epilogue = """
from opswitch.registry import backends
assert backends.probe("llvm").threads() == 1
assert isinstance(backends.probe("mkl"), backends.Missing)
"""
    run_python(prologue + COMPUTE + epilogue, OPSWITCH_MKL_LIBRARY="", OPSWITCH_ONEDNN_LIBRARY="")


def test_llvmlite_loads_on_the_first_large_call_and_numpy_runs_if_that_fails():
    run_python("""
        import sys, numpy as np, opswitch as osw
        osw.ops.tanh(np.ones(100, np.float32)), osw.ops.sum(np.ones((9, 9)), axis=0)
        large = np.zeros(1 << 20)
        assert osw.resolve("tanh", large).backend == "llvm" and "llvmlite" not in sys.modules
        sys.modules["llvmlite"] = None
        with osw.record() as calls:
            assert not osw.ops.tanh(large).any()
        assert "llvmlite does not work" in calls[0].rejected["llvm_tanh"]
    """)


@pytest.mark.parametrize("limit", ["AVX2", "generic"])
def test_older_instruction_sets_give_the_same_results(limit):
    run_python(
        f"""
        import numpy as np, opswitch as osw
        from tests.kernels.llvm.ir import test_functions
        from tests.kernels.llvm.loops import test_random_loops
        for seed in range({sized(6, 25)}):
            test_random_loops.check(seed)
        test_functions.test_exact_functions_agree_on_every_pair_of_edge_values(np.dtype("f4"))
        code = osw.resolve("tanh", np.ones(1 << 20)).code.assembly()
        assert "zmm" not in code and ("ymm" not in code or {limit!r} == "AVX2")
        """,
        OPSWITCH_LLVM_MAX_ISA=limit,
    )


def test_with_avx512_the_code_uses_its_whole_width():
    decision = osw.resolve("tanh", np.ones(1 << 20))
    if platform.machine() == "x86_64":
        assert ("zmm" in decision.code.assembly()) == (decision.implementation == "AVX-512")
