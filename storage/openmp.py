"""The GNU OpenMP runtime, which oneDNN and MKL share with PyTorch.

`import opswitch` runs this: a child can hang on threads that PyTorch alone started in its parent.
"""

import ctypes
import os
from contextlib import suppress

RUNTIME = "libgomp.so.1"

_OMP_PAUSE_SOFT = 1


def _end_threads() -> None:
    """A forked child would wait for ever on the forking thread's pool, which it does not inherit.

    Parent and child each start a new pool when they next need one.
    """
    # The runtime is not loaded, or older than GCC 9.
    with suppress(OSError, AttributeError):
        ctypes.CDLL(RUNTIME, os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)


os.register_at_fork(before=_end_threads)
