import itertools
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.registry import backends
from tests.robustness.processes import in_a_fork, run_script
from tests.robustness.workloads import (
    convolve,
    doubled,
    expected,
    images,
    network,
    require_close,
    sparse_product,
    vector_math,
    verify,
    verify_all,
)
from tests.support import one_graph


@pytest.mark.onednn
@pytest.mark.mkl
def test_child_grandchild_and_parent_all_compute_after_a_fork_with_every_thread():
    x, model = images(), one_graph(network)

    def compute(generations):
        verify_all(x)
        verify(network, x, model)
        assert backends.probe("onednn").threads() == threads
        if generations:
            in_a_fork(compute, generations - 1)
            verify_all(x)

    threads = backends.probe("onednn").threads()
    compute(2)


@pytest.mark.onednn
@pytest.mark.mkl
def test_a_thread_may_fork_after_another_has_computed():
    verify_all(images())
    with ThreadPoolExecutor(1) as other:
        other.submit(in_a_fork, verify_all, images()).result()
        other.submit(verify_all, images()).result()
        in_a_fork(verify_all, images())


@pytest.mark.onednn
@pytest.mark.mkl
def test_a_child_computes_after_its_parent_used_only_mkl():
    script = """
    from tests.robustness.processes import in_a_fork
    from tests.robustness.workloads import images, vector_math, verify, verify_all
    verify(vector_math, images(128, 128))
    assert "libdnnl" not in open("/proc/self/maps").read()
    in_a_fork(lambda: verify_all(images()))
    """
    run_script(script, OMP_NUM_THREADS="2")


@pytest.mark.peers
@pytest.mark.onednn
@pytest.mark.mkl
def test_a_child_computes_after_its_parent_used_only_pytorch():
    script = """
    from tests.robustness.processes import in_a_fork
    import opswitch, torch
    torch.ones(1 << 22).exp()

    def compute():
        from tests.robustness.workloads import images, verify_all
        verify_all(images())

    in_a_fork(compute)
    """
    run_script(script, OMP_NUM_THREADS="2")


@pytest.mark.onednn
@pytest.mark.mkl
def test_a_child_forked_during_another_threads_first_native_call_can_make_that_call():
    run_script("""
        import faulthandler, os, threading, time
        import opswitch as osw
        from tests.robustness.workloads import convolve, images, sparse_product, vector_math
        osw.set_config(prefer="mkl")
        x, children = images(), []
        osw.resolve("erf", x), osw.resolve("relu", x)
        for work in (vector_math, sparse_product, convolve):
            (thread := threading.Thread(target=work, args=(x,))).start()
            for _ in range(8):
                if not (child := os.fork()):
                    faulthandler.dump_traceback_later(20, exit=True)
                    work(x)
                    os._exit(0)
                children.append(child)
                time.sleep(0.0005)
            thread.join()
        assert not any(os.waitpid(child, 0)[1] for child in children)
    """)


def test_a_child_forked_while_another_thread_traces_can_use_that_function():
    tracing, forked = threading.Event(), threading.Event()

    twice = osw.operator(lambda x: x + x, name="twice")

    @twice.infer_shape
    def waiting(x):
        if not tracing.is_set():
            tracing.set()
            forked.wait()
        return x

    double = one_graph(twice)
    with ThreadPoolExecutor(1) as other:
        result = other.submit(double, np.ones(1))
        tracing.wait()
        try:
            in_a_fork(lambda: require_close(double(np.ones(1)), 2))
        finally:
            forked.set()
    assert result.result() == 2


@pytest.mark.onednn
@pytest.mark.mkl
def test_a_child_forked_while_other_threads_prepare_and_compute_can_do_the_same_work():
    finished, model, latest = threading.Event(), one_graph(network), {}
    verify_all(images())

    def keep_busy(run):
        for height in itertools.count(3):
            if finished.is_set():
                return
            latest[run] = images(3 + height % 200, 5)
            with osw.config(prefer="mkl"):
                run(latest[run])

    def repeat():
        for run, x in latest.items():
            verify(network if run is model else run, x, run)

    runs = convolve, vector_math, sparse_product, model
    with ThreadPoolExecutor(len(runs)) as others:
        busy = [others.submit(keep_busy, run) for run in runs]
        try:
            for _ in range(10):
                in_a_fork(repeat)
        finally:
            finished.set()
    assert not any(each.exception() for each in busy)


def test_operators_compiled_functions_and_errors_travel_to_and_from_a_spawned_process():
    x = images()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        require_close(pool.submit(one_graph(network), x).result(), expected(network, x))
        require_close(pool.submit(doubled, x).result(), 2 * x)
        require_close(pool.submit(ops.square, x).result(), x * x)
        with pytest.raises(osw.OpswitchError, match="^Convolution: "):
            pool.submit(ops.convolution, x, x[0]).result()


@pytest.mark.onednn
@pytest.mark.mkl
def test_the_exit_is_clean_with_handles_alive_and_daemon_threads_inside_both_libraries():
    printed = run_script("""
        import atexit, itertools, os, threading
        atexit.register(lambda: print(verify_all(images()) or "computed at exit"))
        os.dup2(1, 2)
        import opswitch as osw
        from tests.robustness.workloads import *

        model, started = osw.compile(network), threading.Barrier(6)
        cycle = [model, osw.constant(WEIGHT)]
        cycle.append(cycle)

        def keep_busy(run, inputs):
            with osw.config(prefer="mkl"):
                run(next(inputs))
                started.wait()
                for x in inputs:
                    run(x)

        large = itertools.repeat(images(256, 256))
        jobs = [(run, large) for run in (convolve, vector_math, sparse_product, model)]
        jobs.append((convolve, (images(3 + count % 2000, 3) for count in itertools.count())))
        for job in jobs:
            threading.Thread(target=keep_busy, args=job, daemon=True).start()
        started.wait()
    """)
    assert printed == "computed at exit\n"
