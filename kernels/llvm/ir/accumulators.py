"""Running results of reductions, one for each lane."""

from collections.abc import Sequence

import numpy as np

from opswitch.kernels.llvm.ir.builder import Builder, Value, constant, vector_type
from opswitch.kernels.llvm.ir.functions import Arithmetic, apply, convert
from opswitch.operators.define.checks import DType

_DOUBLE = np.dtype(np.float64)


class Accumulator:
    """Its state is one or more vectors. `start` is the state before the first term."""

    def __init__(self, builder: Builder, ufunc: np.ufunc, dtype: DType, lanes: int) -> None:
        self.b, self.ufunc, self.dtype = builder, ufunc, dtype
        self.identity = constant(vector_type(dtype, lanes), _identity(ufunc, dtype))

    def start(self) -> list[Value]:
        return [self.identity]

    def add(self, state: Sequence[Value], term: Value) -> list[Value]:
        return [apply(self.b, self.ufunc, self.dtype, [term, *state])]

    def result(self, state: Sequence[Value]) -> Value:
        return state[0]

    def across_lanes(self, vector: Value) -> Value:
        """The reduction of a vector's lanes, taken in pairs, in every lane."""
        count = lanes = vector.type.count
        while count := count // 2:
            halves = [self.b.pick(vector, range(at, at + count)) for at in (0, count)]
            vector = apply(self.b, self.ufunc, self.dtype, halves)
        return self.b.pick(vector, [0] * lanes)


class WideSum(Accumulator):
    """A sum of float32 in float64."""

    def start(self) -> list[Value]:
        return [constant(vector_type(_DOUBLE, self.identity.type.count), 0)]

    def add(self, state: Sequence[Value], term: Value) -> list[Value]:
        return [self.b.fadd(state[0], convert(self.b, term, self.dtype, _DOUBLE))]

    def result(self, state: Sequence[Value]) -> Value:
        return convert(self.b, state[0], _DOUBLE, self.dtype)


class CompensatedSum(Accumulator):
    """A sum of float64 beside the sum of its rounding errors, by Knuth's two-sum."""

    def start(self) -> list[Value]:
        return [self.identity, self.identity]

    def add(self, state: Sequence[Value], term: Value) -> list[Value]:
        b, (before, errors) = self.b, state
        total = b.fadd(before, term)
        added = b.fsub(total, before)
        error = b.fadd(b.fsub(before, b.fsub(total, added)), b.fsub(term, added))
        return [total, b.fadd(errors, error)]

    def result(self, state: Sequence[Value]) -> Value:
        # The error of an infinite sum is NaN.
        total, errors = state
        is_lost = Arithmetic(self.b, self.dtype).isnan(errors)
        return self.b.select(is_lost, total, self.b.fadd(total, errors))


def accumulator(
    builder: Builder, ufunc: np.ufunc, dtype: DType, lanes: int, is_long: bool
) -> Accumulator:
    if is_long and ufunc is np.add and dtype.kind == "f":
        return (WideSum if dtype.itemsize == 4 else CompensatedSum)(builder, ufunc, dtype, lanes)
    return Accumulator(builder, ufunc, dtype, lanes)


def _identity(ufunc: np.ufunc, dtype: DType) -> float:
    if ufunc.identity is not None:
        return int(ufunc.identity)
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if ufunc is np.maximum else np.iinfo(dtype).max
    lowest, highest = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return lowest if ufunc is np.maximum else highest
