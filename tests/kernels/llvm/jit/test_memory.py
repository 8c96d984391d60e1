"""Generated kernels on small stacks, and in a crowded address space."""

import platform
import re
from functools import reduce

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.kernels.llvm.jit import linker
from opswitch.operators.fused.loop import Loop, Reduce, loop
from tests.kernels.llvm.support import F8, assert_agrees
from tests.support import assert_close, normal, one_graph, reference, run_python

pytestmark = pytest.mark.skipif(
    platform.system() != "Linux", reason="uses Linux's threads and maps"
)


def column_reductions(x):
    return sum(np.sum(x * factor, axis=0) for factor in range(2, 10))


def saved_rows(x):
    costly = [np.exp(x), np.sin(x), np.tanh(x), np.cos(x)]
    return sum(each / (1 + abs(each).sum(axis=1, keepdims=True)) for each in costly)


def long_chain(x):
    return reduce(lambda total, _: total * x + x, range(300), x)


def attention(q, k, v):
    return ops.softmax(q @ k.swapaxes(-1, -2) / 8, axis=-1) @ v


def layers(image, weight, filters):
    image = np.tanh(ops.convolution(image, weight, kernel=(3, 3), pad=(1, 1), num_filter=64))
    return ops.convolution(image, filters, kernel=(7, 7), num_filter=64, num_group=64)


def check_every_kind():
    x, tokens = np.tanh(normal(600, 2000, dtype=F8)), normal(4, 128, 64)
    cases = [
        (column_reductions, x),
        (saved_rows, x),
        (long_chain, x[:50] / 2),
        (attention, tokens, tokens, tokens),
        (layers, normal(1, 64, 28, 28), normal(64, 64, 3, 3) / 24, normal(64, 1, 7, 7)),
    ]
    for function, *arguments in cases:
        with osw.config(prefer="llvm"), osw.record() as calls:
            result = one_graph(function)(*arguments)
        assert "llvm" in {call.backend for call in calls}, function
        with osw.config(onednn=False, mkl=False, llvm=False, fallback="ignore"):
            assert_close(result, function(*arguments))


def test_kernels_compile_and_run_on_small_stacks():
    run_python(
        """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        from tests.kernels.llvm.jit.test_memory import check_every_kind
        threading.stack_size(256 << 10)
        ThreadPoolExecutor(1).submit(check_every_kind).result()
        """,
        OMP_STACKSIZE="32K",
        OMP_NUM_THREADS="3",
    )


def frame_bytes(program, *inputs):
    with osw.config(prefer="llvm"):
        decision = osw.resolve(loop, *inputs, program=program)
    assert decision.backend == "llvm"
    return max(map(int, re.findall(r"subq\s+\$(\d+), %rsp", decision.code.assembly())))


def sums_of_powers(count):
    """Each power of the input is summed along the columns."""
    powers = [(np.multiply, [0, at], F8) for at in range(count)]
    sums = [(Reduce(np.add), [1 + at], F8) for at in range(count)]
    return Loop(1, powers + sums, range(1 + count, 1 + 2 * count), axes=[0])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
def test_column_reductions_add_no_buffers_to_the_frame():
    x = np.tanh(normal(40, 2000, dtype=F8))
    assert frame_bytes(sums_of_powers(24), x) < 8 << 10
    assert_agrees(sums_of_powers(24), x)


def test_a_loop_that_would_spill_too_many_values_runs_on_numpy():
    count, x = 300, np.ones(1 << 16)
    multiples = [(np.add, [0, at], F8) for at in range(count)]
    backwards = [(np.add, [count + at, count - at], F8) for at in range(count)]
    program = Loop(1, multiples + backwards, [2 * count])
    with osw.record() as calls:
        result = loop(x, program=program)
    assert "256 values at once" in calls[0].rejected["llvm_loop"]
    np.testing.assert_array_equal(result, reference(loop, x, program=program))


@pytest.mark.parametrize("is_own", sorted({linker.WORKS_HERE, False}), ids="own linker: {}".format)
def test_code_finds_its_constants_when_free_pages_lie_gigabytes_apart(is_own):
    run_python(f"""
        import ctypes, mmap, numpy as np, opswitch as osw
        from opswitch.kernels.llvm.jit import linker
        from tests.support import run_on
        linker.WORKS_HERE = {is_own}

        def address(block):
            return ctypes.addressof(ctypes.c_char.from_buffer(block))

        x = np.linspace(0, 1, 100)
        run_on("llvm", osw.ops.exp, x)
        held, pages = mmap.mmap(-1, 3 << 30, prot=0), []
        edge = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE)
        for name in ("tanh", "sin", "log1p", "cos"):
            # The system fills the highest gap first. Only one page stays free above the block.
            while address(page := mmap.mmap(-1, mmap.PAGESIZE)) > address(edge):
                pages.append(page)
            pages.pop(0).close()
            result = run_on("llvm", getattr(osw.ops, name), x)
            np.testing.assert_allclose(result, getattr(np, name)(x), 1e-12)
    """)
