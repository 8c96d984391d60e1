"""Arrays as a driver sees them, and integers that are known now or only when it runs."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

from opswitch.kernels.llvm.ir import memory
from opswitch.kernels.llvm.ir.builder import BIT, INT64, Builder, Value
from opswitch.kernels.llvm.ir.functions import convert
from opswitch.kernels.llvm.ir.memory import Stream
from opswitch.kernels.llvm.jit.variant import Access
from opswitch.operators.define.checks import DType

#: A Python `int`, or an LLVM value.
Integer: TypeAlias = Value

#: The owner of all the arrays that the driver is given, as any may overlap any other.
OUTSIDE = -1
#: The owner of copies that nothing writes.
PRIVATE = -2


class View(NamedTuple):
    """Strides are in bytes. Views with different owners share no memory."""

    pointer: Value
    dtype: DType
    shape: Sequence[Integer]
    strides: Sequence[Integer]
    owner: int
    is_contiguous: bool = False

    def strides_in(self, rank: int, indexed: int = 0) -> list[Integer]:
        """Along the axes that it broadcasts to, of which its first `indexed` axes are none."""
        own = [0 if is_number(n, 1) else x for n, x in zip(self.shape, self.strides, strict=True)]
        return [0] * (rank - len(own) + indexed) + own[indexed:]

    def _first(self) -> Stream:
        return Stream(Access(0, self.dtype, 0, spans=False, fixed=True), self.pointer, INT64(0))

    def load(self, b: Builder, dtype: DType) -> Value:
        """Its first element."""
        return b.lane(convert(b, memory.load_one(b, self._first(), 1), self.dtype, dtype))

    def store(self, b: Builder, number: Value, dtype: DType) -> None:
        memory.store_one(b, self._first(), convert(b, b.splat(number, 1), dtype, self.dtype))


def value(integer: Integer) -> Value:
    return INT64(integer) if type(integer) is int else integer


def is_number(integer: Integer, number: int) -> bool:
    return type(integer) is int and integer == number


def add(b: Builder, x: Integer, y: Integer) -> Integer:
    if type(x) is type(y) is int:
        return x + y
    return y if is_number(x, 0) else x if is_number(y, 0) else b.add(value(x), value(y))


def multiply(b: Builder, x: Integer, y: Integer) -> Integer:
    if type(x) is type(y) is int:
        return x * y
    if is_number(x, 0) or is_number(y, 0):
        return 0
    return y if is_number(x, 1) else x if is_number(y, 1) else b.mul(value(x), value(y))


def product(b: Builder, factors: Iterable[Integer]) -> Integer:
    return reduce(lambda x, y: multiply(b, x, y), factors, 1)


def all_of(b: Builder, conditions: Iterable[Value]) -> Value:
    return reduce(b.and_, conditions, BIT(1))


def packed_strides(
    b: Builder, shape: Sequence[Integer], itemsize: int, last: int = -1
) -> list[Integer]:
    """In C order, but for the axis `last`, which is the innermost."""
    strides, step = [0] * len(shape), itemsize
    for axis in sorted(range(len(shape)), key=lambda axis: (axis != last, -axis)):
        strides[axis], step = step, multiply(b, step, shape[axis])
    return strides


def moved(b: Builder, view: View, offset: Integer) -> View:
    return view if is_number(offset, 0) else view._replace(pointer=b.offset(view.pointer, offset))


def are_apart(b: Builder, first: View, second: View) -> Value:
    """Whether one ends before the other starts, or they interleave as two columns do."""
    (low, high), (other_low, other_high) = (_extent(b, each) for each in (first, second))
    is_beyond = b.or_(b.icmp_signed("<=", high, other_low), b.icmp_signed("<=", other_high, low))
    if not (first.shape and second.shape) or first.is_contiguous or second.is_contiguous:
        return is_beyond
    return b.either(is_beyond, lambda: [is_beyond], lambda: [_interleave(b, first, second)])[0]


def _interleave(b: Builder, first: View, second: View) -> Value:
    """Whether their rows are equally far apart, and each of one's lies in a gap of the other's."""
    rows = (x._replace(shape=x.shape[1:], strides=x.strides[1:]) for x in (first, second))
    (low, high), (other_low, other_high) = (_extent(b, each) for each in rows)
    stride = value(first.strides[0])
    period = b.intrinsic("smax", b.intrinsic("smax", stride, b.neg(stride)), INT64(1))
    phase = b.urem(b.add(b.srem(b.sub(other_low, low), period), period), period)
    conditions = [
        b.icmp_signed("==", stride, value(second.strides[0])),
        b.icmp_signed("<=", b.sub(high, low), phase),
        b.icmp_signed("<=", b.add(phase, b.sub(other_high, other_low)), period),
    ]
    return all_of(b, conditions)


def _extent(b: Builder, view: View) -> tuple[Value, Value]:
    low = b.ptrtoint(view.pointer, INT64)
    high = b.add(low, INT64(view.dtype.itemsize))
    for length, stride in zip(view.shape, view.strides, strict=True):
        reach = value(multiply(b, add(b, length, -1), stride))
        low = b.add(low, b.intrinsic("smin", reach, INT64(0)))
        high = b.add(high, b.intrinsic("smax", reach, INT64(0)))
    return low, high
