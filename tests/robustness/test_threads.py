import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import opswitch as osw
from opswitch import ops
from opswitch.dispatch.settings import current_flags
from opswitch.registry import backends
from tests.robustness.processes import run_script
from tests.robustness.workloads import (
    BACKEND_OF,
    convolve,
    expected,
    images,
    network,
    require_close,
    vector_math,
    verify,
    verify_all,
)
from tests.support import one_graph

THREADS = 8
native = [pytest.mark.onednn, pytest.mark.mkl]
WORKS = [pytest.param(work, marks=native) for work in BACKEND_OF]


def together(function, count=THREADS):
    start = threading.Barrier(count)

    def run(number):
        start.wait()
        return function(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("work", WORKS)
def test_what_an_ended_thread_warmed_gives_many_threads_the_single_threaded_bits(work, compiled):
    run = one_graph(work) if compiled else work
    inputs = [images() + number for number in range(THREADS)]
    osw.set_config(prefer=BACKEND_OF[work])
    together(lambda _: verify(work, inputs[0], run), count=1)
    alone = [run(x) for x in inputs]
    results = together(lambda number: [run(inputs[number]) for _ in range(10)])
    for wanted, several in zip(alone, results, strict=True):
        assert all(np.array_equal(result, wanted) for result in several)


def test_eight_threads_agree_while_another_registers_operators_and_changes_its_settings():
    model, finished = one_graph(network), threading.Event()
    inputs = [images(8 + number % 3) for number in range(THREADS)]
    wanted = [[expected(work, x) for work in (convolve, vector_math, network)] for x in inputs]
    usual = current_flags()

    def meddle():
        for count in itertools.count():
            with osw.config(onednn=False, mkl=False, fallback="error", cache_size=count % 3):
                negate = osw.operator(lambda x: -x, name=f"meddling_{count}")
                assert negate(np.ones(1)) == -1
            if finished.wait(0.002):
                return

    def compute(number):
        for _ in range(4):
            for run, right in zip((convolve, vector_math, model), wanted[number], strict=True):
                require_close(run(inputs[number]), right)
                assert current_flags() is usual

    with ThreadPoolExecutor(1) as pool:
        meddling = pool.submit(meddle)
        try:
            together(compute)
        finally:
            finished.set()
        meddling.result()


def test_a_kernel_registered_while_a_graph_is_being_built_serves_the_next_call():
    @osw.operator
    def early(x):
        return x

    @osw.operator
    def late(x):
        return x

    def register_once(x):
        if len(pending) == 1:
            together(lambda _: early.fcompute(backend="mine")(pending.pop()), count=1)

    pending = [lambda x: x + 1]
    late.fcompute(lambda x: x.copy(), unless=register_once)
    model, x = one_graph(lambda x: late(early(x))), np.zeros(1)
    model(x)
    assert model(x) == 1


def test_settings_and_records_stay_with_their_thread():
    inside = threading.Barrier(THREADS)

    def run(number):
        with osw.config(cache_size=100 + number), osw.record() as calls:
            inside.wait()
            ops.abs(np.ones(number))
            inside.wait()
            return current_flags().cache_size, [call.inputs[0].shape for call in calls]

    assert together(run) == [(100 + number, [(number,)]) for number in range(THREADS)]


def test_settings_and_records_stay_with_their_asyncio_task():
    async def run(number):
        with osw.config(cache_size=100 + number), osw.record() as calls:
            await asyncio.sleep(0)
            await asyncio.to_thread(ops.abs, np.ones(number))
            return current_flags().cache_size, [call.inputs[0].shape for call in calls]

    async def gather():
        return await asyncio.gather(*map(run, range(THREADS)))

    assert asyncio.run(gather()) == [(100 + number, [(number,)]) for number in range(THREADS)]


def test_one_threads_trace_does_not_capture_the_calls_of_another():
    seen, twice = [], osw.operator(lambda x: x + x, name="twice")

    @twice.infer_shape
    def during_the_trace(x):
        seen.extend(together(lambda _: ops.abs(np.array([-2.0])), count=1))
        return x

    assert one_graph(twice)(np.ones(1)) == 2
    assert type(seen[0]) is np.ndarray and seen[0] == 2


@pytest.mark.onednn
@pytest.mark.mkl
@pytest.mark.parametrize("counts", [(1, 5, 2), (5, 1, 2)])
def test_the_thread_count_may_change_between_calls_and_under_a_compiled_graph(counts):
    x, model = images(), one_graph(network)
    verify_all(x[:1, :, :2, :2])
    for count in counts:
        with threadpool_limits(count, "openmp"):
            assert backends.probe("onednn").threads() == count
            verify_all(x)
            verify(network, x, model)
            with osw.config(prefer="onednn"):
                gradient = osw.vjp(ops.convolution, x, x[:, :, :3, :3])[1]
                sums = gradient(np.ones((2, 2, 22, 22), np.float32))[1]
            require_close(sums[0, :, 0, 0], x[:, :, :22, :22].sum((0, 2, 3)))


@pytest.mark.onednn
@pytest.mark.mkl
def test_threadpoolctl_reaches_both_libraries_before_they_load_and_in_the_thread_that_sets_it():
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from threadpoolctl import threadpool_limits
        from opswitch.registry.backends import probe
        from tests.robustness.workloads import images, verify_all

        def counts():
            verify_all(images())
            return probe("onednn").threads(), probe("mkl").threads()

        with threadpool_limits(1):
            assert counts() == (1, 1)
        assert counts()[0] == 3
        with threadpool_limits(1):
            assert counts() == (1, 1)
            with ThreadPoolExecutor(1) as unlimited:
                assert unlimited.submit(counts).result()[0] == 3
        with ThreadPoolExecutor(1, initializer=threadpool_limits, initargs=(1,)) as limited:
            assert limited.submit(counts).result() == (1, 1)
    """
    run_script(script, OMP_NUM_THREADS="3")


@pytest.mark.onednn
@pytest.mark.mkl
def test_eight_threads_may_make_the_first_call_of_a_process_at_once():
    run_script("""
        from concurrent.futures import ThreadPoolExecutor

        def first_call(number):
            import opswitch as osw
            osw.ops
            from tests.robustness.workloads import BACKEND_OF, images, verify
            verify(list(BACKEND_OF)[number % 4], images())

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(first_call, range(8)))
    """)
