"""Reductions, gathers, writes and the contract of a prepared kernel."""

import math
import mmap
import pickle
import weakref

import numpy as np
import pytest

import opswitch as osw
from opswitch.kernels.llvm.jit import compiler, linker, machine
from opswitch.kernels.llvm.loops.kernel import prepare
from opswitch.operators.fused.loop import Loop, Reduce, cast, gather, loop
from opswitch.runtime.errors import DispatchError, Unsupported
from opswitch.storage.tensors import spec_of
from tests.kernels.llvm.support import F4, F8, assert_agrees, generated, interpreted, single
from tests.support import normal, run_python


def softmax(axis, dtype=F4):
    steps = [(Reduce(np.maximum), [0]), (np.subtract, [0, 1]), (np.exp, [2]), (Reduce(np.add), [3])]
    steps += [(np.divide, [3, 4]), (np.log, [4]), (np.add, [6, 1])]
    return Loop(1, [(*each, dtype) for each in steps], [5, 7], axes=[axis])


def prepared(program, *inputs):
    return prepare(program, list(map(spec_of, inputs)))


ADD = single(np.add, 2, F8)
ADD_IN_PLACE = Loop(2, [(np.add, [0, 1], F8)], writes=[(0, 2)])


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((40, 300), 1),
        ((9, 5000), 1),
        ((500, 3), 1),
        ((30, 2100), 0),
        ((2, 70_001), 1),
        ((700, 200), 0),
    ],
)
def test_later_instructions_use_a_reduction(shape, axis):
    assert_agrees(softmax(axis), normal(*shape))


@pytest.mark.parametrize("dtype", [F4, F8], ids=str)
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((2_000_003,), [0]), ((500_000, 3), [0]), ((8, 250_000), [1]), ((20_000, 70), [0])],
)
def test_long_sums_are_as_accurate_as_pairwise_ones(shape, axes, dtype):
    x = np.full(shape, 0.1, dtype)
    (sums,) = generated(single(Reduce(np.add), 1, dtype, axes=axes), x)
    exact = float(x.flat[0]) * math.prod(shape[axis] for axis in axes)
    np.testing.assert_allclose(sums, exact, 4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("ufunc", [np.add, np.maximum, np.minimum, np.multiply])
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_keep_nan_and_infinities(ufunc, axis):
    x = np.ones((1100, 1100))
    x[3, 7], x[20, 1099], x[1099, 40], x[50, 60], x[50, 70] = (
        np.nan,
        np.inf,
        np.nan,
        -np.inf,
        np.inf,
    )
    x[200, :], x[:, 300] = -np.inf, np.inf
    assert_agrees(single(Reduce(ufunc), 1, F8, axes=[axis]), x)


@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize("bad", [10, -11, 2**62, -(2**63)])
def test_an_index_out_of_range_is_an_error(bad, by_rows):
    table, ids = (
        (normal(10, 40), np.zeros((70, 1), int)) if by_rows else (normal(10), np.zeros(70, int))
    )
    ids[::3] = -10
    assert_agrees(single(gather, 2, F4), table, ids)
    ids[-1] = bad
    for run in (generated, interpreted):
        with pytest.raises(IndexError):
            run(single(gather, 2, F4), table, ids)


def test_lanes_past_the_end_give_no_index_error():
    program = Loop(3, [(np.subtract, [1, 2], int), (gather, [0, 3], F4)], [4])
    assert_agrees(program, normal(5), np.arange(100, 105), np.array(100))


def test_an_index_error_leaves_the_target_unchanged():
    target, ids = np.ones(100), np.arange(100)
    with pytest.raises(IndexError):
        generated(Loop(3, [(gather, [1, 2], F8)], writes=[(0, 3)]), target, np.zeros(99), ids)
    assert (target == 1).all()


@pytest.mark.parametrize("directly", [False, True], ids=["by the operator", "by run"])
@pytest.mark.parametrize(
    "views",
    [
        lambda u: (u[1:], u[:-1]),
        lambda u: (u[:, :-1], u[:, 1:]),
        lambda u: (u, u),
        lambda u: (u, u.T),
        lambda u: (u, u[::-1, ::-1]),
        lambda u: (u, u[5]),
        lambda u: (u, u[5, 5, ...]),
        lambda u: (u[:, ::2], u[:, 1::2]),
    ],
)
def test_any_input_may_overlap_a_target(views, directly):
    ours, theirs = normal(300, 300, dtype=F8), normal(300, 300, dtype=F8)
    if directly:
        prepared(ADD_IN_PLACE, *views(ours)).run(*views(ours), ())
    else:
        generated(ADD_IN_PLACE, *views(ours))
    target, other = views(theirs)
    target += other.copy()
    np.testing.assert_array_equal(ours, theirs)


def test_two_targets_can_trade_values():
    x, y = np.zeros(100), np.ones(100)
    generated(Loop(2, [], writes=[(0, 1), (1, 0)]), x, y)
    assert (x == 1).all() and (y == 0).all()


def test_a_reduction_sees_a_target_as_it_was():
    steps = [(np.subtract, [0, 1], F8), (Reduce(np.maximum), [2], F8)]
    program = Loop(2, steps, [3], writes=[(0, 1)], axes=[0, 1], keepdims=False)
    grid, new = normal(402, 402, dtype=F8), normal(400, 400, dtype=F8)
    expected = (grid[1:-1, 1:-1] - new).max()
    assert generated(program, grid[1:-1, 1:-1], new) == (expected,)
    np.testing.assert_array_equal(grid[1:-1, 1:-1], new)


def test_outputs_may_be_views():
    x, y, whole = np.full((6, 5), 2.0), np.ones(5), np.zeros((6, 12))
    prepared(ADD, x, y).run(x, y, whole[:, 2:7])
    assert (whole[:, 2:7] == 3).all() and whole.sum() == 90


def test_an_output_can_overwrite_the_input_that_the_kernel_names():
    program, x = softmax(1), normal(20, 50)
    program = Loop(1, program.instructions, [5], axes=[1])
    kernel, (expected,) = prepared(program, x), generated(program, x)
    assert kernel.overwrites == 0
    kernel.run(x, x)
    np.testing.assert_array_equal(x, expected)


def test_a_kernel_takes_numpy_scalars_and_refuses_other_shapes_and_read_only_outputs():
    x, out = np.ones(9), np.empty(9)
    kernel = prepared(ADD, x, np.array(1.0))
    kernel.run(x, np.float64(2), out)
    assert (out == 3).all()
    with pytest.raises(DispatchError, match="prepared for"):
        kernel.run(x[:5], np.array(1.0), out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        kernel.run(x, np.array(1.0), out)


def test_no_element_outside_an_array_is_touched():
    run_python(f"""
        import ctypes, mmap, numpy as np, opswitch as osw
        from opswitch.operators.fused.loop import Loop, loop
        page = {mmap.PAGESIZE}
        memory = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
        for at in (0, 2 * page):
            assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + at), page, 0)
        osw.ops, osw.set_config(prefer="llvm")
        for dtype in ("u1", "f4"):
            whole = memory[page : 2 * page].view(dtype)
            for step in (1, -1, 3, -2, 7):
                for view in (whole[::step][:37], whole[::-step][:37][::-1]):
                    with osw.record() as calls:
                        loop(view, program=Loop(1, [(np.add, [0, 0], dtype)], writes=[(0, 1)]))
                    assert calls[0].backend == "llvm"
    """)


def test_new_lengths_offsets_and_numbers_need_no_compilation():
    def run(length):
        u = normal(length, length + 7, dtype=F8)
        assert_agrees(ADD, u[length % 3 :, 2:-1], np.array(length / 7))

    run(200)
    before = machine.compiled.cache_info().misses
    for length in range(201, 700, 53):
        run(length)
    assert machine.compiled.cache_info().misses == before


def test_the_code_of_a_dropped_kernel_is_freed(monkeypatch):
    loaded, load = [], machine.Machine.__init__

    def watched(self, code):
        load(self, code)
        loaded.append(weakref.ref(self._memory))

    monkeypatch.setattr(machine.Machine, "__init__", watched)
    machine.compiled.cache_clear()
    kernel = prepared(single(np.subtract, 2, np.int16), *[x := np.ones(3, np.int16)] * 2)
    kernel.run(x, x, x.copy())
    machine.compiled.cache_clear()
    (memory,) = loaded
    assert memory() is not None
    del kernel
    assert memory() is None


def test_llvm_loads_and_frees_the_code_where_our_linker_does_not_work(monkeypatch):
    closed = []
    monkeypatch.setattr(linker, "WORKS_HERE", False)
    machine.compiled.cache_clear()
    monkeypatch.setattr(compiler, "_retired", closed)
    kernel = prepared(single(np.subtract, 2, np.int16), *[x := np.ones(3, np.int16)] * 2)
    kernel.run(x, x, x.copy())
    machine.compiled.cache_clear()
    before = list(closed)
    kernel.run(x, x, x.copy())
    del kernel
    (engine,) = [each for each in closed if each not in before]
    assert_agrees(single(np.tanh, 1, F8), normal(99, dtype=F8))
    assert engine.closed


def test_a_decision_shows_the_code_also_after_pickling():
    with osw.config(prefer="llvm"):
        decision = osw.resolve(loop, np.ones(99), np.ones(99), program=ADD)
    assert decision.backend == "llvm" and "fadd <" in decision.code.ir()
    assert "add" in pickle.loads(pickle.dumps(decision)).code.assembly()


def test_small_loops_and_what_cannot_be_generated_run_on_numpy():
    small, large = np.ones(16), np.ones(1 << 16)
    assert "too small" in osw.resolve(loop, small, small, program=ADD).rejected["llvm_loop"]
    assert osw.resolve(loop, large, large, program=ADD).backend == "llvm"
    decision = osw.resolve(loop, large, program=single(np.cbrt, 1, F8))
    assert decision.backend == "numpy" and "cbrt" in decision.rejected["llvm_loop"]
    with pytest.raises(Unsupported, match="float16"):
        prepared(single(cast, 1, np.float16), large)
