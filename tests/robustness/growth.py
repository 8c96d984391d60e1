"""Measuring the growth of a process over distinct shapes and over repeated calls."""

import gc

import numpy as np
import psutil

import opswitch as osw
from opswitch import ops
from opswitch.kernels.onednn import retention
from tests.robustness import workloads
from tests.support import one_graph

MIB = 1 << 20
WORKS = {
    "convolve": workloads.convolve,
    "vector_math": workloads.vector_math,
    "sparse_product": workloads.sparse_product,
    "compiled": one_graph(lambda x: ops.erf(ops.relu(workloads.convolve(x)))),
}


def shaped(number):
    return np.ones((1 + number // 625, 16, 2 + number % 25, 2 + number // 25 % 25), np.float32)


def require_level(what, work, inputs, count, allowance):
    """Over the second half of `count` calls, the process grows by less than `allowance` bytes."""
    sizes = []
    with osw.config(prefer="mkl"):
        for half in (range(0), range(count // 2), range(count // 2, count)):
            for number in half:
                work(inputs(number))
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss)
    report = f"{what}: " + ", then ".join(f"{size / MIB:.1f} MiB" for size in sizes)
    print(report)
    assert sizes[2] - sizes[1] < allowance, report


def quick():
    """With every cache made small, for a fresh process. A leaked primitive takes over 30 KiB."""
    osw.set_config(cache_size=8)
    retention.MAX_RETAINED = 8
    x = shaped(0)
    for name, work in WORKS.items():
        require_level(f"{name}, shapes", work, lambda number: shaped(160 - number), 160, MIB)
        require_level(f"{name}, calls", work, lambda _: x, 2000, MIB // 4)
    workloads.verify(workloads.network, workloads.images(), one_graph(workloads.network))


def full(name):
    x = shaped(0)
    # The largest come first, so that the arrays themselves do not look like growth.
    require_level(f"{name}, shapes", WORKS[name], lambda n: shaped(9999 - n), 10_000, 32 * MIB)
    require_level(f"{name}, calls", WORKS[name], lambda _: x, 1_000_000, MIB)
