"""The generated kernel of `ufunc.reduceat`. It hands a bad index on to NumPy, which names it."""

import math
from typing import Any

import numpy as np

from opswitch.kernels.llvm.jit.library import llvm
from opswitch.kernels.llvm.jit.registration import Listing, llvm_kernel, too_few
from opswitch.kernels.llvm.jit.variant import Routine
from opswitch.kernels.llvm.sparse.routines import TASK, launch
from opswitch.operators.fused.loop import WORTH_COMPILING
from opswitch.operators.primitives.scans import numpy_reduceat
from opswitch.registry.records import Prepared
from opswitch.storage import Array, Spec


def _cannot(data: Spec, starts: Spec, *, function: Any, axis: int) -> str | None:
    if function not in (np.add, np.multiply, np.maximum, np.minimum):
        return "takes sums, products, maxima and minima"
    if data.dtype not in (np.float32, np.float64, np.int64):
        return f"takes float32, float64 and int64, not {data.dtype}"
    return None if data.size and starts.size else "there is nothing to compute"


def _small(data: Spec, *_: Spec, **__: Any) -> str | None:
    return too_few(data.size, WORTH_COMPILING)


@llvm_kernel(numpy_reduceat, unless=_cannot, slower=_small, cost=None)
def _reduceat(data: Spec, starts: Spec, *, function: Any, axis: int) -> Prepared:
    axis %= data.ndim
    items, width = math.prod(data.shape[:axis]) * starts.size, math.prod(data.shape[axis + 1 :])
    routine = Routine("segments", (function, width == 1), (starts.dtype, data.dtype, data.dtype))
    numbers = data.shape[axis], starts.size, width

    def run(array: Array, indices: Array, out: Array) -> None:
        arrays = *map(np.ascontiguousarray, (indices, array)), out
        launch(routine, arrays, items, data.size // TASK, numbers)

    return Prepared(run, implementation=llvm().code_path, code=Listing(routine))
