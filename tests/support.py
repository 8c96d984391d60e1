"""Helpers that many test files share."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import opswitch as osw
from opswitch.storage.casts import cast

# Settings under which each backend gets its turn. A portable test of a backend sets `prefer`.
BACKENDS = [
    pytest.param({}, id="default"),
    pytest.param({"prefer": "onednn"}, id="onednn", marks=pytest.mark.onednn),
    pytest.param({"prefer": "mkl"}, id="mkl", marks=pytest.mark.mkl),
    pytest.param({"prefer": "llvm"}, id="llvm"),
    pytest.param({"onednn": False, "mkl": False, "llvm": False}, id="off"),
]


def one_graph(fn, **options):
    """`compile`, such that a test fails where the function would silently run as written."""
    return osw.compile(fn, fullgraph=True, **options)


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def normal(*shape, dtype=np.float32, seed=None):
    """Standard normal values that depend only on the shape, unless seeded."""
    rng = np.random.default_rng([len(shape), *shape] if seed is None else seed)
    return np.asarray(rng.standard_normal(shape), dtype)


def fenced(array, layout="at the end"):
    """A copy that ends, or starts, at a page which cannot be read or written."""
    held = array.repeat(2, -1) if layout == "stepped" else array
    page = mmap.PAGESIZE
    room = -(-held.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for at in (0, page + room):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + at), page, 0)
    start = page if layout == "at the start" else page + room - held.nbytes
    copy = memory[start : start + held.nbytes].view(array.dtype).reshape(held.shape)
    views = {"stepped": copy[..., 1::2], "reversed": np.flip(copy), "transposed": copy.T}
    copy = views.get(layout, copy)
    copy[...] = array
    return copy


def stored_as(dense, stype):
    return cast(np.array(dense), osw.StorageType(stype))


def assert_close(actual, expected, tolerance=1e-4):
    """Equal shapes, and values within `tolerance` of each and of the largest finite one."""
    actual, expected = osw.to_dense(actual), osw.to_dense(expected)
    assert actual.shape == expected.shape
    largest = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * largest)


def run_on(backend, op, *inputs, **keywords):
    """Call an operator, and assert that `backend` is what ran."""
    with osw.config(prefer=backend), osw.record() as calls:
        result = osw.invoke(op, *inputs, **keywords)
    assert calls[0].backend == backend, str(calls[0])
    return result


def reference(op, *inputs, **keywords):
    with osw.config(onednn=False, mkl=False, fallback="ignore", prefer="numpy"):
        return osw.invoke(op, *inputs, **keywords)


def run_python(source, check=True, **environment):
    """Run a script in a fresh interpreter."""
    # The inherited path may be what leads to the opswitch under test.
    if "PYTHONPATH" in environment and (inherited := os.environ.get("PYTHONPATH")):
        environment["PYTHONPATH"] += os.pathsep + inherited
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
