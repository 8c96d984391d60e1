"""Casts and element-wise functions on vectors, with NumPy's results for every value."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from opswitch.kernels.llvm.ir.builder import (
    BIT,
    DOUBLE,
    INT32,
    INT64,
    Builder,
    Value,
    constant,
    like,
    stored_type,
    vector_type,
)
from opswitch.kernels.llvm.ir.math import FUNCTIONS
from opswitch.operators.define.checks import DType
from opswitch.operators.fused.loop_functions import Function, cast, converted_dtypes
from opswitch.operators.primitives.chain import chain
from opswitch.runtime import special

BOOL = np.dtype(bool)


def convert(b: Builder, x: Value, source: DType, target: DType) -> Value:
    """`x.astype(target)`."""
    kind = vector_type(target, x.type.count)
    if kind == x.type:
        return x
    if target.kind == "b":
        return Arithmetic(b, source).compare("!=", x, 0)
    if source.kind == "f" and target.kind == "f":
        return (b.fpext if target.itemsize == 8 else b.fptrunc)(x, kind)
    if source.kind == "f":
        return _truncated(b, x, source, target)
    if target.kind == "f":
        return (b.sitofp if source.kind == "i" else b.uitofp)(x, kind)
    if source.itemsize > target.itemsize:
        return b.trunc(x, kind)
    return (b.sext if source.kind == "i" else b.zext)(x, kind)


def _truncated(b: Builder, x: Value, source: DType, target: DType) -> Value:
    """NumPy converts as x86 does: through int32 or int64, whose minimum stands for any misfit."""
    wide = like(x, INT64 if target.itemsize == 8 or target == np.uint32 else INT32)
    limit, floats = 2 ** (wide.element.width - 1), Arithmetic(b, source)
    lowest = constant(wide, -limit)

    def signed(value: Value) -> Value:
        fits = floats.compare("<", floats.absolute(value), limit)
        return b.select(fits, b.fptosi(value, wide), lowest)

    if target == np.uint64:
        high = b.xor(signed(b.fsub(x, constant(x.type, limit))), lowest)
        return b.select(floats.compare(">=", x, limit), high, signed(x))
    return b.trunc(signed(x), like(x, stored_type(target)))


def apply(b: Builder, function: Function, dtype: DType, operands: Sequence[Value]) -> Value:
    """`function` of operands that have been converted to `dtype`."""
    if function in _EXACT:
        return _EXACT[function](Arithmetic(b, dtype), *operands)
    return FUNCTIONS[special.key(function)](b, *operands)


def instruction(
    b: Builder, function: Function, operands: Sequence[Value], given: tuple[DType, ...],
    dtype: DType, is_last_uniform: bool,
) -> Value:  # fmt: skip
    """An element-wise instruction of a `Loop`, on operands of the `given` dtypes."""
    dtypes = converted_dtypes(function, given, dtype)
    vectors = [convert(b, *each) for each in zip(operands, given, dtypes, strict=True)]
    if function is np.power and is_last_uniform:
        result = _power_by_number(b, *vectors)
    else:
        result = apply(b, function, dtypes[-1], vectors)
    return convert(b, result, BOOL if result.type.element == BIT else dtypes[-1], dtype)


def _power_by_number(b: Builder, x: Value, exponent: Value) -> Value:
    """`x ** exponent` for the same exponent in all lanes. The usual ones take a short cut."""
    one, root = constant(x.type, 1), partial(b.intrinsic, "sqrt", x)
    square = partial(b.fmul, x, x)
    short_cuts: list[tuple[float, Callable[[], Value]]] = [
        (2, square),
        (3, lambda: b.fmul(square(), x)),
        (4, lambda: b.fmul(*[square()] * 2)),
        (0.5, root),
        (-1, lambda: b.fdiv(one, x)),
        (1, lambda: x),
    ]
    number = b.lane(exponent)

    def from_case(at: int) -> list[Value]:
        if at == len(short_cuts):
            return [FUNCTIONS[np.power](b, x, exponent)]
        wanted, emit = short_cuts[at]
        matches = b.fcmp_ordered("==", number, number.type(wanted))
        return b.either(matches, lambda: [emit()], lambda: from_case(at + 1))

    return from_case(0)[0]


class Arithmetic:
    """The exact functions for one dtype."""

    def __init__(self, builder: Builder, dtype: DType) -> None:
        self.b, self.dtype, self.kind = builder, dtype, dtype.kind

    def by_kind(self, x: Value, y: Value, *, floats: str, integers: str, bools: str) -> Value:
        return getattr(self.b, {"f": floats, "b": bools}.get(self.kind, integers))(x, y)

    def add(self, x: Value, y: Value) -> Value:
        return self.by_kind(x, y, floats="fadd", integers="add", bools="or_")

    def subtract(self, x: Value, y: Value) -> Value:
        return self.by_kind(x, y, floats="fsub", integers="sub", bools="xor")

    def multiply(self, x: Value, y: Value) -> Value:
        return self.by_kind(x, y, floats="fmul", integers="mul", bools="and_")

    def negative(self, x: Value) -> Value:
        return self.b.fneg(x) if self.kind == "f" else self.b.sub(constant(x.type, 0), x)

    def invert(self, x: Value) -> Value:
        return self.b.xor(x, constant(x.type, -1))

    def compare(self, relation: str, x: Value, y: Value) -> Value:
        """`y` may be a Python number."""
        b, y = self.b, constant(x.type, y) if isinstance(y, int | float) else y
        if self.kind == "f":
            return (b.fcmp_unordered if relation == "!=" else b.fcmp_ordered)(relation, x, y)
        return (b.icmp_signed if self.kind == "i" else b.icmp_unsigned)(relation, x, y)

    def truth(self, x: Value) -> Value:
        return convert(self.b, x, self.dtype, BOOL)

    def isnan(self, x: Value) -> Value:
        return self.compare("!=", x, x)

    def versus_infinity(self, relation: str, x: Value) -> Value:
        if self.kind != "f":
            return constant(vector_type(BOOL, x.type.count), relation == "<")
        return self.compare(relation, self.absolute(x), np.inf)

    def absolute(self, x: Value) -> Value:
        if self.kind == "i":
            return self.b.select(self.compare("<", x, 0), self.negative(x), x)
        return self.b.intrinsic("fabs", x) if self.kind == "f" else x

    def sign(self, x: Value) -> Value:
        one, zero, select = constant(x.type, 1), constant(x.type, 0), self.b.select
        others = select(self.compare("==", x, 0), zero, x)
        others = select(self.compare("<", x, 0), constant(x.type, -1), others)
        return select(self.compare(">", x, 0), one, others)

    def signbit(self, x: Value) -> Value:
        bits = self.b.bitcast(x, like(x, INT32 if self.dtype.itemsize == 4 else INT64))
        return self.b.icmp_signed("<", bits, constant(bits.type, 0))

    def heaviside(self, x: Value, at_zero: Value) -> Value:
        steps = self.b.select(self.compare("<", x, 0), constant(x.type, 0), self.sign(x))
        return self.b.select(self.compare("==", x, 0), at_zero, steps)

    def rounded(self, how: str, x: Value) -> Value:
        return self.b.intrinsic(how, x) if self.kind == "f" else x

    def extreme(self, relation: str, x: Value, y: Value, keeps_nan: bool = True) -> Value:
        # This is one instruction on x86, and gives `y` if either is NaN.
        chosen = self.b.select(self.compare(relation, x, y), x, y)
        if self.kind != "f":
            return chosen
        return self.b.select(self.isnan(x if keeps_nan else y), x, chosen)

    def clip(self, x: Value, low: Value, high: Value) -> Value:
        return self.extreme("<", high, self.extreme(">", low, x))

    def chain(self, x: Value, y: Value) -> Value:
        return self.b.select(self.compare("==", x, 0), constant(x.type, 0), self.multiply(x, y))

    def shift(self, x: Value, count: Value, left: bool) -> Value:
        b, bits = self.b, 8 * self.dtype.itemsize
        if self.kind == "i" and not left:
            return b.ashr(x, b.intrinsic("umin", count, constant(x.type, bits - 1)))
        fits = b.icmp_unsigned("<", count, constant(x.type, bits))
        return b.select(fits, (b.shl if left else b.lshr)(x, count), constant(x.type, 0))

    def fmod(self, x: Value, y: Value) -> Value:
        return self._float_fmod(x, y) if self.kind == "f" else self._integer_divmod(x, y)[1]

    def divmod(self, x: Value, y: Value) -> tuple[Value, Value]:
        """Python's: the quotient is rounded down, and the remainder has the sign of `y`."""
        b = self.b
        if self.kind == "f":
            rest = self._float_fmod(x, y)
            quotient = b.fdiv(b.fsub(x, rest), y)
        else:
            quotient, rest = self._integer_divmod(x, y)
        signs_differ = b.xor(self.compare("<", rest, 0), self.compare("<", y, 0))
        is_high = b.and_(signs_differ, self.compare("!=", rest, 0))
        quotient = b.select(is_high, self.subtract(quotient, constant(x.type, 1)), quotient)
        rest = b.select(is_high, self.add(rest, y), rest)
        if self.kind != "f":
            return quotient, rest
        ratio, whole = b.fdiv(x, y), b.intrinsic("floor", quotient)
        rounds_up = self.compare(">", b.fsub(quotient, whole), 0.5)
        whole = b.select(rounds_up, b.fadd(whole, constant(x.type, 1)), whole)
        whole = b.select(self.compare("==", y, 0), ratio, b.intrinsic("copysign", whole, ratio))
        return whole, b.intrinsic("copysign", rest, y)

    def _integer_divmod(self, x: Value, y: Value) -> tuple[Value, Value]:
        """C's, but where the CPU would trap: x / 0 gives 0, and the minimum / -1 wraps."""
        b, zero = self.b, constant(x.type, 0)
        by_zero = self.compare("==", y, 0)
        negates = self.compare("==", y, -1) if self.kind == "i" else by_zero
        divisor = b.select(b.or_(by_zero, negates), constant(x.type, 1), y)
        if self.dtype.itemsize == 8:
            quotient = (b.sdiv if self.kind == "i" else b.udiv)(x, divisor)
        else:
            # CPUs divide vectors only of floats, and float64 is exact for 32 bits.
            to, back = (b.sitofp, b.fptosi) if self.kind == "i" else (b.uitofp, b.fptoui)
            quotient = back(b.fdiv(to(x, like(x, DOUBLE)), to(divisor, like(x, DOUBLE))), x.type)
        rest = b.sub(x, b.mul(quotient, divisor))
        return b.select(by_zero, zero, b.select(negates, self.negative(x), quotient)), rest

    def _float_fmod(self, x: Value, y: Value) -> Value:
        """Exact by one fused multiply-add while the quotient is small, and otherwise by libm."""
        b, size, divisor = self.b, self.absolute(x), self.absolute(y)
        quotient = b.intrinsic("trunc", b.fdiv(size, divisor))
        is_small = self.compare("<", quotient, 2.0 ** np.finfo(self.dtype).nmant)
        is_hard = self.invert(b.and_(is_small, self.compare("<", divisor, np.inf)))

        def quickly() -> list[Value]:
            rest = b.intrinsic("fma", b.fneg(quotient), divisor, size)
            # The division may have rounded up to a whole number.
            rest = b.select(self.compare("<", rest, 0), b.fadd(rest, divisor), rest)
            return [b.intrinsic("copysign", rest, x)]

        return b.either(b.not_(b.any(is_hard)), quickly, lambda: [b.frem(x, y)])[0]


# Each takes an `Arithmetic` and the operands.
_EXACT: dict[Function, Callable[..., Value]] = {
    **dict.fromkeys((cast, np.positive, np.conjugate), lambda _, x: x),
    **dict.fromkeys((np.absolute, np.fabs), Arithmetic.absolute),
    np.add: Arithmetic.add,
    np.subtract: Arithmetic.subtract,
    np.multiply: Arithmetic.multiply,
    np.negative: Arithmetic.negative,
    np.square: lambda a, x: a.multiply(x, x),
    np.divide: lambda a, x, y: a.b.fdiv(x, y),
    np.reciprocal: lambda a, x: a.b.fdiv(constant(x.type, 1), x),
    np.floor_divide: lambda a, x, y: a.divmod(x, y)[0],
    np.remainder: lambda a, x, y: a.divmod(x, y)[1],
    np.fmod: Arithmetic.fmod,
    np.sign: Arithmetic.sign,
    np.signbit: Arithmetic.signbit,
    np.copysign: lambda a, x, y: a.b.intrinsic("copysign", x, y),
    np.heaviside: Arithmetic.heaviside,
    np.floor: lambda a, x: a.rounded("floor", x),
    np.ceil: lambda a, x: a.rounded("ceil", x),
    np.trunc: lambda a, x: a.rounded("trunc", x),
    np.rint: lambda a, x: a.rounded("rint", x),
    np.maximum: lambda a, x, y: a.extreme(">", x, y),
    np.minimum: lambda a, x, y: a.extreme("<", x, y),
    np.fmax: lambda a, x, y: a.extreme(">", x, y, keeps_nan=False),
    np.fmin: lambda a, x, y: a.extreme("<", x, y, keeps_nan=False),
    np.clip: Arithmetic.clip,
    np.where: lambda a, condition, x, y: a.b.select(condition, x, y),
    chain: Arithmetic.chain,
    np.equal: lambda a, x, y: a.compare("==", x, y),
    np.not_equal: lambda a, x, y: a.compare("!=", x, y),
    np.less: lambda a, x, y: a.compare("<", x, y),
    np.less_equal: lambda a, x, y: a.compare("<=", x, y),
    np.greater: lambda a, x, y: a.compare(">", x, y),
    np.greater_equal: lambda a, x, y: a.compare(">=", x, y),
    np.isnan: Arithmetic.isnan,
    np.isinf: lambda a, x: a.versus_infinity("==", x),
    np.isfinite: lambda a, x: a.versus_infinity("<", x),
    np.logical_and: lambda a, x, y: a.b.and_(a.truth(x), a.truth(y)),
    np.logical_or: lambda a, x, y: a.b.or_(a.truth(x), a.truth(y)),
    np.logical_xor: lambda a, x, y: a.b.xor(a.truth(x), a.truth(y)),
    np.logical_not: lambda a, x: a.invert(a.truth(x)),
    np.bitwise_and: lambda a, x, y: a.b.and_(x, y),
    np.bitwise_or: lambda a, x, y: a.b.or_(x, y),
    np.bitwise_xor: lambda a, x, y: a.b.xor(x, y),
    np.invert: Arithmetic.invert,
    np.left_shift: partial(Arithmetic.shift, left=True),
    np.right_shift: partial(Arithmetic.shift, left=False),
}
