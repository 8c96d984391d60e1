"""OpenMP teams that are smaller than the thread count, and runtimes that others bring."""

import ctypes
from pathlib import Path

import pytest

from tests.robustness.processes import run_script

pytestmark = [pytest.mark.onednn, pytest.mark.mkl]

WORK = """
    import ctypes, threading
    import numpy as np
    from scipy.sparse import csr_array
    import opswitch as osw
    from opswitch import ops
    from tests.robustness.workloads import images, verify_all

    def ones(*shape):
        return np.ones(shape, np.float32)

    layer = osw.compile(lambda x: ops.fully_connected(x, ones(512, 2048)))

    def work():
        with osw.config(prefer="onednn"), osw.record() as calls:
            assert (ops.fully_connected(ones(256, 2048), ones(512, 2048)) == 2048).all()
            assert (layer(ones(256, 2048)) == 2048).all()
            x, one = ones(8, 16, 32, 32), ones(16)
            assert (ops.batch_norm(x, one, one, one, one, eps=0) == 1).all()
            dy = ones(8, 16, 30, 30)
            assert (ops.backward_convolution(dy, x, ones(16, 16, 3, 3))[1] == 7200).all()
        with osw.config(prefer="mkl"), osw.record() as products:
            assert (ops.dot(csr_array(ones(512, 256)), ones(256, 64)) == 256).all()
        assert {call.backend for call in calls} == {"onednn"} and products[0].backend == "mkl"
        assert (layer(ones(256, 2048)) == 2048).all()
        verify_all(images(64, 64))
        print("done")
"""


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize(
    "variables",
    [
        "OMP_THREAD_LIMIT=1",
        "OMP_THREAD_LIMIT=1 MKL_NUM_THREADS=2 MKL_DYNAMIC=false",
        "OMP_THREAD_LIMIT=2 OMP_NUM_THREADS=4",
        "OMP_DYNAMIC=true OMP_NUM_THREADS=4",
        "OMP_MAX_ACTIVE_LEVELS=0",
    ],
)
def test_a_variable_that_shrinks_the_team_changes_no_result_on_any_thread(variables):
    script = f"""{WORK}
    work()
    threading.Thread(target=work).start()
    """
    environment = dict(each.split("=") for each in variables.split())
    assert run_script(script, **environment).split() == ["done", "done"]


def test_a_team_may_shrink_between_calls_or_be_inside_a_parallel_region():
    script = f"""{WORK}
    work()
    gomp = ctypes.CDLL("libgomp.so.1")
    region = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: gomp.omp_get_thread_num() or work())
    gomp.GOMP_parallel(region, None, 2, 0)
    gomp.omp_set_dynamic(1)
    gomp.omp_set_num_threads(4)
    work()
    gomp.omp_set_max_active_levels(0)
    work()
    """
    assert run_script(script).split() == ["done"] * 4


def copy_of_the_runtime(folder, can_pause):
    """Under another name, as a wheel brings it. One from before GCC 9 cannot end its threads."""
    ctypes.CDLL("libgomp.so.1")
    maps = Path("/proc/self/maps").read_text().split()
    code = Path(next(word for word in maps if "/libgomp.so" in word)).read_bytes()
    code = code.replace(b"libgomp.so.1\0", b"libgomq.so.1\0")
    if not can_pause:
        code = code.replace(b"omp_pause_resource_all\0", b"omp_pause_resource_alt\0")
    (path := folder / "libgomq.so.1").write_bytes(code)
    return path


@pytest.mark.parametrize("can_pause", [True, False])
def test_a_child_finishes_when_another_runtime_is_in_the_global_scope(tmp_path, can_pause):
    script = f"""
    import ctypes, os
    ctypes.CDLL({str(copy_of_the_runtime(tmp_path, can_pause))!r}, os.RTLD_GLOBAL)
    from tests.robustness.processes import in_a_fork
    from tests.robustness.workloads import images, verify_all
    for _ in range(2):
        verify_all(images(64, 64))
        in_a_fork(verify_all, images(64, 64))
    print("done")
    """
    assert run_script(script).split() == ["done"]


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("layer", ["TBB", "tbb", "INTEL", "SEQUENTIAL"])
def test_mkl_works_on_the_threading_layer_that_the_user_chose(layer):
    script = """
    from tests.robustness.workloads import images, sparse_product, vector_math, verify
    for work in (vector_math, sparse_product):
        verify(work, images(64, 64))
    print("done")
    """
    assert run_script(script, MKL_THREADING_LAYER=layer).split() == ["done"]
