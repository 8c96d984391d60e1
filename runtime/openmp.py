"""The OpenMP runtime, which oneDNN and MKL share with PyTorch.

`import opswitch` runs this: a child can hang on threads that PyTorch alone started in its parent.
"""

import ctypes
import os
import threading
from contextlib import suppress

from opswitch.runtime.locks import register_at_fork

RUNTIME = "libgomp.so.1"
UNLIMITED = 2**31 - 1

_OMP_PAUSE_SOFT = 1

# The thread that forked this process, if it left a pool behind that could not be ended.
_without_a_pool: int | None = None
_ended_every_pool = True


class Team:
    """The threads that a library's parallel regions get.

    oneDNN and MKL divide their work by the count that they ask for. A region that gets fewer
    threads skips work or hangs, so they must never ask for more than they are sure to get.
    """

    def __init__(self, runtime: ctypes.PyDLL) -> None:
        self._runtime = runtime
        self._limit: int = runtime.omp_get_thread_limit()

    def address_of(self, function: str) -> int:
        """For generated code, which calls the runtime itself. 0 if it has no such function."""
        return ctypes.cast(getattr(self._runtime, function, 0), ctypes.c_void_p).value or 0

    def most(self) -> int:
        """The most threads that a region started by this thread is sure to get."""
        runtime = self._runtime
        # Each of these settings belongs to the calling thread, and anyone may have changed it.
        if runtime.omp_get_dynamic():
            runtime.omp_set_dynamic(0)
        if runtime.omp_in_parallel() or not runtime.omp_get_max_active_levels():
            return 1
        return 1 if threading.get_ident() == _without_a_pool else self._limit

    def size(self) -> int:
        """This thread's count of OpenMP threads, lowered first if a region would get fewer."""
        count: int = self._runtime.omp_get_max_threads()
        if count > (most := self.most()):
            self._runtime.omp_set_num_threads(count := most)
        return count


class _SymbolInfo(ctypes.Structure):
    _fields_ = [("file", ctypes.c_char_p), ("others", ctypes.c_void_p * 3)]


def _runtime_in(path: str | None) -> ctypes.PyDLL | None:
    """The runtime that a loaded library links to or, for None, the one in the global scope."""
    with suppress(OSError, AttributeError):
        symbol, info = ctypes.CDLL(path, os.RTLD_NOLOAD).omp_get_max_threads, _SymbolInfo()
        ctypes.CDLL(None).dladdr(symbol, ctypes.byref(info))
        # Its functions return at once, so they keep the GIL.
        return ctypes.PyDLL(os.fsdecode(info.file), os.RTLD_NOLOAD)
    return None


def team_of(path: str) -> Team | None:
    """The team of a library that has just loaded.

    A runtime in the global scope, such as the copy that PyTorch 2.6 brings, takes the place of
    the one that the library links to.
    """
    runtime = _runtime_in(None) or _runtime_in(path)
    return Team(runtime) if runtime else None


def _end_pools() -> None:
    """A forked child would wait for ever on the forking thread's pool, which it does not inherit.

    Parent and child each start a new pool when they next need one.
    """
    global _ended_every_pool
    _ended_every_pool = True
    for runtime in filter(None, (_runtime_in(None), _runtime_in(RUNTIME))):
        if hasattr(runtime, "omp_pause_resource_all"):
            runtime.omp_pause_resource_all(_OMP_PAUSE_SOFT)
        else:
            _ended_every_pool = False  # It is older than GCC 9.


def _note_lost_pool() -> None:
    global _without_a_pool
    _without_a_pool = None if _ended_every_pool else threading.get_ident()


register_at_fork(before=_end_pools, after_in_child=_note_lost_pool)
