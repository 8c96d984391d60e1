"""Ctrl-C, placed wherever Python can deliver it: on entering a function, and after a C call."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.dispatch import cache, hooks, settings
from opswitch.runtime import locks
from opswitch.runtime.locks import Once
from tests.robustness.processes import run_script
from tests.robustness.workloads import convolve, expected, images, network, require_close
from tests.support import one_graph

# An interrupt inside a finalizer is reported and dropped, by Python itself.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

# The quick tests interrupt only code that keeps state or opens a scope, and what that code calls.
STATEFUL = (
    *("/cache.py", "/captures.py", "/constants.py", "/hooks.py", "/scoping.py", "/settings.py"),
    *("/table.py", "/contextlib.py"),
)
EXTENTS = [
    pytest.param(STATEFUL, id="stateful"),
    pytest.param(".py", id="everywhere", marks=pytest.mark.slow),
]


def interrupt_each_place(start, files, check):
    """Run `start()()` again and again, with an interrupt each time at a place that has had none."""
    visited = set()

    def interrupt(frame, event, _):
        file = frame.f_code.co_filename
        # An interrupt inside `np.errstate` itself leaves it in force, in any program.
        if event in ("call", "c_return") and file.endswith(files) and "_ufunc_config" not in file:
            caller = frame.f_back
            place = frame.f_code, frame.f_lasti, caller.f_code, caller.f_lasti
            if place not in visited:
                visited.add(place)
                raise KeyboardInterrupt

    while True:
        work, count, kept = start(), len(visited), None
        sys.setprofile(interrupt)
        try:
            work()
        except KeyboardInterrupt as error:
            kept = error
        finally:
            sys.setprofile(None)
        if len(visited) == count:
            return count
        # An interactive session keeps the last exception, and with it every frame, for a while.
        require_nothing_left_behind()
        check(work)
        del kept
        require_nothing_left_behind()


def require_nothing_left_behind():
    assert hooks.watch.get() is None
    assert not settings.scope.get().overrides
    assert np.geterr()["invalid"] == "warn"
    assert not locks.tables._is_owned() and not locks.native()._is_owned()
    assert cache._held_bytes == sum(map(cache._weight, cache.plans.values()))


@pytest.mark.parametrize("files", EXTENTS)
def test_an_interrupted_eager_call_can_be_repeated(files):
    x = images(4, 4)
    wanted = expected(convolve, x)
    osw.set_config(cache_size=1)

    def start():
        ops.abs(x)
        cache.clear()
        ops.abs(x)
        return lambda: convolve(x)

    assert interrupt_each_place(start, files, lambda work: require_close(work(), wanted)) > 10


@pytest.mark.parametrize("files", EXTENTS)
@pytest.mark.parametrize("warm", [False, True], ids=["building", "running"])
def test_an_interrupted_compiled_call_can_be_repeated(files, warm):
    x, weight = images(4, 4), images(1, 1)

    def small(x):
        return ops.relu(ops.convolution(x, ops.abs(weight)))

    function = small if files is STATEFUL else network
    wanted = expected(function, x)

    def start():
        model = one_graph(function)
        if warm:
            model(x)
        return lambda: model(x)

    assert interrupt_each_place(start, files, lambda work: require_close(work(), wanted)) > 0


@pytest.mark.parametrize("files", EXTENTS)
def test_an_interrupted_gradient_can_be_repeated(files):
    x = np.arange(3.0)

    def start():
        return lambda: osw.vjp(ops.square, x)[1](np.ones(3))[0]

    assert interrupt_each_place(start, files, lambda work: require_close(work(), 2 * x)) > 0


def test_a_library_whose_loading_was_interrupted_loads_on_the_next_call():
    outcomes = iter([KeyboardInterrupt(), "library"])

    def load():
        if isinstance(outcome := next(outcomes), BaseException):
            raise outcome
        return outcome

    once = Once(load)
    with pytest.raises(KeyboardInterrupt):
        once()
    with ThreadPoolExecutor(1) as other:
        assert other.submit(once).result() == once() == "library"


@pytest.mark.onednn
@pytest.mark.mkl
def test_the_real_libraries_load_after_an_interrupt_at_every_step():
    run_script("""
        import functools, sys
        from tests.robustness.workloads import images, verify_all
        from opswitch.kernels.mkl import library as mkl
        from opswitch.kernels.onednn import library as onednn
        visited = set()
        # Parsing the declarations again for each attempt would take seconds.
        onednn.ffi.cdef, mkl.ffi.cdef = map(functools.cache, (onednn.ffi.cdef, mkl.ffi.cdef))

        def interrupt(frame, event, _):
            caller = frame.f_back or frame
            place = caller.f_code, caller.f_lineno
            ours = caller.f_code.co_name in ("_load", "_open", "_share_gnu_openmp")
            if event == "call" and ours and place not in visited:
                visited.add(place)
                raise KeyboardInterrupt

        for load in (onednn.onednn, mkl.mkl):
            while True:
                try:
                    sys.setprofile(interrupt)
                    load()
                    break
                except KeyboardInterrupt:
                    pass
            sys.setprofile(None)
        assert len(visited) > 8
        verify_all(images())
    """)


def test_a_real_sigint_ends_a_long_run_and_leaves_the_model_usable():
    x, model = images(), one_graph(network)
    wanted = expected(network, x)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for delay in (0.002, 0.005, 0.02):
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                threading.Timer(delay, signal.raise_signal, [signal.SIGINT]).start()
                for _ in range(20_000):
                    model(x)
            require_nothing_left_behind()
            require_close(model(x), wanted)
    finally:
        signal.signal(signal.SIGINT, previous)
