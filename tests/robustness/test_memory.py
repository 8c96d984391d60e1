import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.dispatch import cache
from opswitch.graph.execution import arenas
from opswitch.graph.tracing.function import MAX_SIGNATURES
from opswitch.storage import constants
from tests.robustness import growth
from tests.robustness.processes import run_script
from tests.robustness.workloads import images, network, verify
from tests.support import one_graph


@pytest.mark.onednn
@pytest.mark.mkl
def test_memory_levels_off_over_many_shapes_and_calls():
    script = "from tests.robustness.growth import quick; quick()"
    run_script(script, ONEDNN_PRIMITIVE_CACHE_CAPACITY="8", OMP_NUM_THREADS="1")


@pytest.mark.slow
@pytest.mark.onednn
@pytest.mark.mkl
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", ["convolve", "vector_math", "sparse_product", "compiled"])
def test_memory_levels_off_over_ten_thousand_shapes_and_a_million_calls(name):
    growth.full(name)


def test_the_plan_cache_is_bounded_in_count():
    osw.set_config(cache_size=5)
    for size in range(20):
        ops.abs(np.ones(size))
    assert len(cache.plans) == 5


def test_the_plan_cache_is_bounded_in_bytes():
    @osw.operator
    def heavy(x):
        return x

    @heavy.fcompute(prepared=True)
    def prepare(x):
        return osw.Prepared(lambda x, out: np.copyto(out, x), nbytes=cache.MAX_BYTES // 3)

    for size in range(10):
        heavy(np.ones(size))
    assert len(cache.plans) == 3


def test_a_constant_keeps_only_its_latest_packed_forms():
    constant = osw.constant(np.ones(4))
    forms = [weakref.ref(constants.derived(constant, key, np.copy)) for key in range(20)]
    assert sum(form() is not None for form in forms) == constants.MAX_FORMS


def test_a_compiled_function_keeps_only_its_latest_signatures():
    model = one_graph(lambda x: x + np.arange(len(x)))
    for size in range(2 * MAX_SIGNATURES):
        model(np.ones(size))
    assert len(model._runner.programs.built) == len(model._function.recordings) == MAX_SIGNATURES


@pytest.mark.full
def test_ten_thousand_lengths_leave_no_objects_and_no_memory_behind(allocated):
    model, x = one_graph(lambda x: np.tanh(x * 2 + x.sum())), np.ones(40_000) / 1e5
    with osw.config(prefer="llvm"):
        for size in range(30_000, 30_010):
            model(x[:size])
        objects, before = len(gc.get_objects()), allocated()
        for size in range(30_000, 20_000, -1):
            model(x[:size])
        assert allocated() - before < 1 << 19
        assert len(gc.get_objects()) - objects < 50
        assert [each.decision.backend for each in model.plan(x).steps] == ["llvm"]


def test_all_lengths_share_one_arena_and_a_huge_one_is_not_kept_for_small_calls(monkeypatch):
    model = one_graph(lambda x: ops.sum(ops.abs(x)))

    @ops.abs.fcompute(prepared=True)
    def into_the_arena(x):
        return np.abs

    def held_after(*sizes):
        assert [model(np.ones(size, "f4")) for size in sizes] == list(sizes)
        (arena,) = model._runner.programs._arenas.idle
        return len(arena.memory)

    assert held_after(1024, 4096, 2000, 1024, 4000) == 4 * 4096
    monkeypatch.setattr(arenas, "MAX_ARENA_BYTES", 4 * 4096)
    assert held_after(1024) == 4 * 1024


@pytest.fixture
def allocated():
    """The bytes that Python and NumPy hold, with no help from the cycle collector."""
    gc.collect()
    gc.disable()
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    gc.enable()


@pytest.mark.onednn
@pytest.mark.parametrize("compiled", [False, True], ids=["constant", "model"])
def test_dropping_a_constant_or_a_model_frees_its_copies_at_once(compiled, request):
    x, weight = np.ones((1, 256, 4, 4), np.float32), np.ones((256, 256, 3, 3), np.float32)

    def use():
        kept = osw.constant(weight) if not compiled else weight
        run = lambda x: ops.relu(ops.convolution(ops.relu(x), kept))  # noqa: E731
        run = one_graph(run) if compiled else run
        with osw.config(prefer="onednn"):
            assert (run(x) == 256 * 9).all()
        return run

    use()
    allocated = request.getfixturevalue("allocated")
    run = use()
    assert allocated() > weight.nbytes
    del run
    assert allocated() < weight.nbytes / 10


@pytest.mark.onednn
def test_no_plan_or_model_keeps_a_callers_arrays():
    x, model = images(), one_graph(network)
    verify(network, x)
    verify(network, x, model)
    references = weakref.ref(x), weakref.ref(model(x))
    del x
    assert [each() for each in references] == [None, None]
