import subprocess

import pytest

from tests.support import run_python

CALLS = """
    import numpy as np, opswitch as osw
    x = np.ones((1, 4, 4), "float32")
    with osw.config(prefer="mkl"):
        decisions = osw.resolve("Convolution", x, x), osw.resolve("log", x)
        assert osw.ops.convolution(x, x).item() == 16 and not osw.ops.log(x).any()
    print(*decisions, sep="\\n")
"""


def test_importing_loads_neither_library():
    run_python("""
        from opswitch import ops
        mapped = open("/proc/self/maps").read()
        assert "libdnnl" not in mapped and "libmkl" not in mapped
    """)


def test_without_the_libraries_results_are_right_and_resolve_says_why():
    hide = """
    import opswitch.kernels.loading
    opswitch.kernels.loading._installed = lambda *_: iter(())
    """
    printed = run_python(hide + CALLS).stdout
    assert "onednn_convolution: oneDNN is not installed (pip install onednn-cpu-gomp)" in printed
    assert "mkl_log: MKL is not installed" in printed
    assert printed.count("FCompute\n") == 2


@pytest.mark.sweep
@pytest.mark.parametrize("variable", ["OPSWITCH_ONEDNN_LIBRARY", "OPSWITCH_MKL_LIBRARY"])
@pytest.mark.parametrize("path", ["/no/such/library.so", "libm.so.6"])
def test_a_bad_explicit_path_is_an_error_that_names_the_variable(variable, path):
    failed = run_python(CALLS, check=False, **{variable: path})
    assert f"{variable}={path}" in failed.stderr.splitlines()[-1]


@pytest.mark.onednn
def test_the_sycl_build_is_recognised_before_anything_else_is_called(tmp_path):
    source = tmp_path / "sycl.c"
    source.write_text("""
        struct { int major, minor, patch; const char *hash; unsigned cpu, gpu; }
            version = {3, 13, 0, "", 512, 512};
        void *dnnl_version(void) { return &version; }
    """)
    library = tmp_path / "libdnnl.so.3"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    failed = run_python(CALLS, check=False, OPSWITCH_ONEDNN_LIBRARY=str(library))
    assert "3.13.0 is the SYCL build" in failed.stderr


@pytest.mark.onednn
@pytest.mark.mkl
def test_both_libraries_share_one_openmp_runtime_and_leave_the_environment_alone():
    check = """
    import os, re
    runtimes = set(re.findall(r"\\S*lib[gi]?omp\\S*", open("/proc/self/maps").read()))
    assert len(runtimes) == 1, runtimes
    assert dict(os.environ) == before
    """
    run_python("\n    import os; before = dict(os.environ)" + CALLS + check)


def test_without_the_kernels_folder_every_recorded_value_still_holds():
    run_python("""
        import sys
        sys.modules["opswitch.kernels"] = None
        import opswitch as osw
        from tests.conformance.rows import array, attributes_of, inputs_of, read_rows
        from tests.support import assert_close

        with osw.config(fallback="ignore"), osw.record() as calls:
            for row in read_rows("values.jsonl"):
                result = osw.to_dense(osw.invoke(row["op"], *inputs_of(row), **attributes_of(row)))
                assert_close(result.ravel(), array(row["outputs"][0]["key"]).ravel())
        # A derived sparse path runs the body, on the stored values.
        derived = {call.op for call in calls if call.backend != "numpy"}
        assert all(name.endswith(("_scalar", "clip")) for name in derived), derived
    """)
