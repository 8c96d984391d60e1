"""A short differential pass on older instruction sets, and with OpenMP teams that shrink."""

import hypothesis
import pytest

from tests import sweeps
from tests.differential.dice import COUNTS
from tests.robustness.processes import run_script

PASS = """
    import hypothesis
    from tests import sweeps
    from tests.differential import calls, graphs, test_calls, test_graphs
    from tests.differential.dice import COUNTS, run_cases

    hypothesis.settings.register_profile(
        "child", max_examples={count}, derandomize={derandomize}, database=None, deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("child")
    sweeps.is_full = {is_full}
    for op in calls.OPERATORS:
        for kernel in op.kernels:
            if kernel.backend == "onednn" or kernel.name in ("mkl_erf", "mkl_sparse_dot"):
                run_cases(test_calls.aimed_call, 0.01 * calls.weight(op), op.name, kernel.name)
    graphs.register_users_operators()
    run_cases(test_graphs.compiled_function, 0.15)
    print(sum(n for label, n in COUNTS.items() if " on onednn" in label), COUNTS.total())
"""


@pytest.mark.sweep(one_in=3)
@pytest.mark.onednn
@pytest.mark.mkl
@pytest.mark.parametrize(
    "variables",
    [
        "ONEDNN_MAX_CPU_ISA=SSE41 MKL_ENABLE_INSTRUCTIONS=SSE4_2",
        "ONEDNN_MAX_CPU_ISA=AVX",
        "OMP_THREAD_LIMIT=1",
        "OMP_THREAD_LIMIT=2 OMP_NUM_THREADS=3 MKL_NUM_THREADS=3",
        "OMP_DYNAMIC=true OMP_NUM_THREADS=3",
        "OMP_MAX_ACTIVE_LEVELS=0",
    ],
)
def test_native_kernels_give_what_the_reference_bodies_give(variables):
    profile = hypothesis.settings()
    count = max(profile.max_examples // 10, sweeps.sized(25, 100))
    script = PASS.format(count=count, derandomize=profile.derandomize, is_full=sweeps.is_full)
    environment = dict(each.split("=") for each in variables.split())
    on_onednn, total = map(int, run_script(script, **environment).split())
    assert on_onednn > total / 3
    COUNTS[f"with {variables}"] = total


@pytest.mark.onednn
@pytest.mark.parametrize("isa", ["SSE41", "AVX"])
def test_a_depthwise_sum_on_an_older_cpu(isa):
    script = """
        import opswitch as osw
        from tests.support import assert_close, normal

        for channels in (58, 64):
            def block(x):
                weight = normal(channels, 1, 3, 3)
                return osw.ops.convolution(x, weight, pad=1, num_group=channels) + x

            x = normal(1, channels, 14, 14)
            assert_close(osw.compile(block)(x), block(x))
        print("done")
    """
    assert run_script(script, ONEDNN_MAX_CPU_ISA=isa).split() == ["done"]
