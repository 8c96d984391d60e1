"""Running results of reductions and scans, one for each lane."""

from collections.abc import Sequence

import numpy as np

from opswitch.kernels.llvm.ir.builder import (
    INT32,
    INT64,
    Builder,
    Value,
    constant,
    integers,
    like,
    vector_type,
)
from opswitch.kernels.llvm.ir.functions import Arithmetic, apply, convert
from opswitch.operators.define.checks import DType
from opswitch.operators.fused.loop_functions import neutral

_DOUBLE = np.dtype(np.float64)
_UNROLLED = 4


class Accumulator:
    """Its state is one or more vectors. `start` is the state before the first term."""

    def __init__(self, builder: Builder, ufunc: np.ufunc, dtype: DType, lanes: int) -> None:
        self.b, self.ufunc, self.dtype = builder, ufunc, dtype
        # NumPy's sums start from a positive zero.
        start = 0 if ufunc is np.add else neutral(ufunc, dtype)
        self.identity = constant(vector_type(dtype, lanes), start)

    def start(self) -> list[Value]:
        return [self.identity]

    def add(self, state: Sequence[Value], term: Value) -> list[Value]:
        return [apply(self.b, self.ufunc, self.dtype, [term, *state])]

    def result(self, state: Sequence[Value]) -> Value:
        return state[0]

    def total(self, state: Sequence[Value]) -> Value:
        """The result of all the lanes together, in every lane."""
        return self.across_lanes(self.result(state))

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


class FirstExtreme(Accumulator):
    """Its state is the extreme, the count of terms before that, and the count of all terms."""

    def start(self) -> list[Value]:
        return [self.identity, *[constant(like(self.identity, INT32), 0)] * 2]

    def add(self, state: Sequence[Value], term: Value) -> list[Value]:
        b, (best, place, count), own = self.b, state, Arithmetic(self.b, self.dtype)
        wins = own.compare(">" if self.ufunc is np.maximum else "<", term, best)
        if self.dtype.kind == "f":
            wins = b.or_(wins, b.and_(own.isnan(term), b.not_(own.isnan(best))))
        following = b.add(count, constant(count.type, 1))
        return [b.select(wins, term, best), b.select(wins, count, place), following]

    def result(self, state: Sequence[Value]) -> Value:
        return self.b.zext(state[1], like(state[1], INT64))

    def total(self, state: Sequence[Value]) -> Value:
        b, (best, windows, _), own = self.b, state, Arithmetic(self.b, self.dtype)
        lanes, is_best = best.type.count, own.compare("==", best, self.across_lanes(best))
        is_best = b.or_(is_best, own.isnan(best)) if self.dtype.kind == "f" else is_best
        places = b.add(b.mul(windows, constant(windows.type, lanes)), integers(range(lanes)))
        places = b.select(is_best, places, constant(places.type, -1))
        return b.splat(
            b.zext(b.intrinsic("vector.reduce.umin", places, result=INT32), INT64), lanes
        )


class Scan(Accumulator):
    """Its state is the latest result."""

    def start(self) -> list[Value]:
        return [constant(self.identity.type, neutral(self.ufunc, self.dtype))]

    def along_lanes(self, before: Value, terms: Value) -> Value:
        """Each lane's result, given that of the lane before the first."""
        b, lanes = self.b, terms.type.count
        if self.dtype.kind == "f" and self.ufunc in (np.add, np.multiply):
            return self._one_by_one(b.pick(before, [0]), terms)
        for shift in (1 << bit for bit in range(lanes.bit_length() - 1)):
            choice = [lane - shift if lane >= shift else lanes for lane in range(lanes)]
            earlier = b.shuffle_vector(terms, self.identity, like(terms, INT32)(choice))
            terms = apply(b, self.ufunc, self.dtype, [earlier, terms])
        return apply(b, self.ufunc, self.dtype, [before, terms])

    def _one_by_one(self, before: Value, terms: Value) -> Value:
        """Any other order would round otherwise than NumPy does, and the difference would grow."""
        b, slot, latest = self.b, self.b.slot(terms.type), self.b.variable(before)
        b.store(terms, slot)
        with b.counting(INT64(0), INT64(terms.type.count), _UNROLLED) as first:
            for lane in range(min(_UNROLLED, terms.type.count)):
                place = b.offset(slot, b.add(first, INT64(lane)), terms.type.element)
                term = b.load(place, typ=before.type, align=1)
                latest.set(apply(b, self.ufunc, self.dtype, [latest.get(), term]))
                b.store(latest.get(), place, align=1)
        return b.load(slot, typ=terms.type)


def accumulator(
    builder: Builder, ufunc: np.ufunc, dtype: DType, lanes: int, is_long: bool
) -> Accumulator:
    if is_long and ufunc is np.add and dtype.kind == "f":
        return (WideSum if dtype.itemsize == 4 else CompensatedSum)(builder, ufunc, dtype, lanes)
    return Accumulator(builder, ufunc, dtype, lanes)
