"""Rough costs in cycles, which choose a loop's vector axis, its width and its use of threads."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opswitch.kernels.llvm.jit.library import llvm
from opswitch.operators.define.checks import DType
from opswitch.operators.fused.loop import Instruction, Reduce
from opswitch.operators.fused.loop_functions import gather, is_transcendental
from opswitch.storage.lengths import Length, example

# Up to this step, loading whole vectors and picking from them beats loading each element.
_LONGEST_STEP = 4
_COSTLY = {gather, np.floor_divide, np.fmod, np.remainder}

# Of one vector's instruction, costly function and access to memory.
_INSTRUCTION, _FUNCTION, _ACCESS = 0.5, 12, 3
# Of loading or storing one element by itself.
_ELEMENT = 2.5
# Of starting along the vector axis, and of combining a vector's lanes.
_START, _COMBINE = 6, 12
# The time to compile grows with the count of registers that each instruction fills.
_LARGEST_BODY = 250


class Traffic(NamedTuple):
    """An array's dtype, and how many times it is accessed for each element of the loop."""

    dtype: DType
    times: float
    is_table: bool = False


def step_of(stride: int | Length, itemsize: int) -> int | None:
    """The stride in elements, if it is small enough to be part of a kernel's code."""
    if type(stride) is Length:
        return None
    assert isinstance(stride, int)
    step, rest = divmod(stride, itemsize)
    return step if not rest and abs(step) <= _LONGEST_STEP else None


class Cycles:
    """Of a loop's `work` on its arrays. Each method takes the arrays' strides along one axis."""

    def __init__(self, work: Sequence[Instruction], traffic: Sequence[Traffic]) -> None:
        dtypes = [each.dtype for each in work] + [each.dtype for each in traffic]
        floats = [each.itemsize for each in dtypes if each.kind == "f"]
        size = min(floats) if floats else max(each.itemsize for each in dtypes)
        self._register = llvm().register_bytes // size
        self._traffic = traffic
        self._reductions = sum(isinstance(each.function, Reduce) for each in work)
        self._body = 1 + sum(
            _FUNCTION if function in _COSTLY or is_transcendental(function) else _INSTRUCTION
            for function, _, _ in work
        )

    def _accesses(self, strides: Sequence[int]) -> float:
        total = 0.0
        for stride, (dtype, times, is_table) in zip(strides, self._traffic, strict=True):
            # Along an axis that is none of a table's own, it is the indices that move.
            step = None if is_table and stride == 0 else step_of(stride, dtype.itemsize)
            total += times * (_ELEMENT * self._register if step is None else _ACCESS * abs(step))
        return total

    def per_element(self, length: int, strides: Sequence[int], reduced: bool) -> float:
        """With this as the vector axis."""
        length = int(example(length))
        vectors: float = math.ceil(length / self._register) * (self._body + self._accesses(strides))
        return (vectors + _START + len(strides) + reduced * _COMBINE * self._reductions) / length

    def lanes(self, length: int, strides: Sequence[int]) -> int:
        """Up to four registers' worth, whose chains of dependent instructions then overlap."""
        size = self._body + self._accesses(strides) / _ACCESS
        steps = {step_of(a, b.dtype.itemsize) for a, b in zip(strides, self._traffic, strict=True)}
        # More lanes than a register has bytes gain nothing.
        most = llvm().register_bytes
        for count in () if None in steps else (4, 2) if steps <= {-1, 0, 1} else (2,):
            lanes = count * self._register
            if lanes <= min(example(length) // count, most) and size * count <= _LARGEST_BODY:
                return lanes
        return self._register
