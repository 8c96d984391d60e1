"""The generated kernel of a large `ufunc.at` that no graph has made part of a loop."""

import math
from typing import Any

import numpy as np

from opswitch.kernels.llvm.jit.registration import llvm_kernel, too_few
from opswitch.kernels.llvm.loops.kernel import prepare
from opswitch.operators.fused.loop_functions import Scatter
from opswitch.operators.fused.terms import Term, Terms, program_of
from opswitch.operators.primitives.indexing import (
    Key,
    indexes_first_axes,
    numpy_write,
    selected_shape,
)
from opswitch.registry.records import Prepared
from opswitch.storage import Array, Spec

# NumPy takes a millisecond for this many elements of rows, so a few calls repay compiling.
_LARGE = 1 << 17


def _cannot(target: Spec, value: Spec, *indices: Spec, key: Key, function: Any) -> str | None:
    are_integers = all(each.dtype.kind in "iu" for each in indices)
    if not (function and are_integers and indexes_first_axes(key, len(indices))):
        return "takes a ufunc, and arrays of integers for the first axes"
    return "takes no value with more axes" if value.ndim > _rank(target, indices) else None


def _rank(target: Spec, indices: tuple[Spec, ...]) -> int:
    return max(each.ndim for each in indices) + target.ndim - len(indices)


def _small(target: Spec, value: Spec, *indices: Spec, key: Key, **_: Any) -> str | None:
    return too_few(math.prod(selected_shape(target.shape, key, indices)), _LARGE)


@llvm_kernel(numpy_write, unless=_cannot, slower=_small, cost=None)
def _scatter(target: Spec, value: Spec, *indices: Spec, key: Key, function: Any) -> Prepared:
    trailing = target.ndim - len(indices)
    places = [
        Spec(x.shape + (1,) * trailing, x.dtype, strides=x.strides + (0,) * trailing)
        for x in indices
    ]
    table, *operands = (Term(each.dtype, each.shape) for each in (target, *places, value))
    write = table, Terms().scattered(Scatter(function), table, operands)
    inner = prepare(program_of([], [write], [table, *operands])[0], [target, *places, value])

    def run(array: Array, values: Array, *rest: Any) -> None:
        spread = (np.asarray(each)[(..., *[None] * trailing)] for each in rest[:-1])
        inner.run(array, *spread, values, ())

    return Prepared(run, implementation=inner.implementation, code=inner.code)
