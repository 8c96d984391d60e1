"""IR values with Python's operators, so that emitting a formula reads like the formula."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from llvmlite import ir

# llvmlite has no type annotations.
Builder: TypeAlias = Any
Type: TypeAlias = Any
Value: TypeAlias = Any


class Lanes:
    """A vector or a scalar, and the builder that its operations append to."""

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder = builder
        self.value = value

    @property
    def element(self) -> Type:
        return getattr(self.value.type, "element", self.value.type)

    def shaped(self, element: Type) -> Type:
        """The type with as many lanes as this value, each an `element`."""
        if isinstance(self.value.type, ir.VectorType):
            return ir.VectorType(element, self.value.type.count)
        return element

    def like(self, other: Self | float) -> Self:
        """`other`, with a Python number repeated in every lane."""
        if isinstance(other, Lanes):
            return other
        constant = ir.Constant(self.element, other)
        if isinstance(self.value.type, ir.VectorType):
            # Given a vector type, llvmlite spells out every lane, which is slow to print and parse.
            constant = ir.FormattedConstant(self.element, f"splat ({constant})")
            constant.type = self.value.type
        return type(self)(self.builder, constant)

    def where(self, mask: Integers, replacement: Self | float) -> Self:
        """This value, with `replacement` in the lanes where `mask` holds."""
        chosen = self.builder.select(mask.value, self.like(replacement).value, self.value)
        return type(self)(self.builder, chosen)

    def _instruction(self, name: str, *others: Self | float) -> Self:
        operands = (self.like(other).value for other in others)
        return type(self)(self.builder, getattr(self.builder, name)(self.value, *operands))


class Integers(Lanes):
    """Integers that wrap around. Those of one bit are masks."""

    def __add__(self, other: Integers | int) -> Integers:
        return self._instruction("add", other)

    def __sub__(self, other: Integers | int) -> Integers:
        return self._instruction("sub", other)

    def __mul__(self, other: Integers | int) -> Integers:
        return self._instruction("mul", other)

    def __and__(self, other: Integers | int) -> Integers:
        return self._instruction("and_", other)

    def __or__(self, other: Integers | int) -> Integers:
        return self._instruction("or_", other)

    def __xor__(self, other: Integers | int) -> Integers:
        return self._instruction("xor", other)

    def __invert__(self) -> Integers:
        return self ^ -1

    def __lshift__(self, other: Integers | int) -> Integers:
        return self._instruction("shl", other)

    def __rshift__(self, other: Integers | int) -> Integers:
        """Shift zeros in, since AVX2 has no signed shift of 64 bits."""
        return self._instruction("lshr", other)

    def compare(self, relation: str, other: int) -> Integers:
        mask = self.builder.icmp_signed(relation, self.value, self.like(other).value)
        return Integers(self.builder, mask)

    def resize(self, width: int) -> Integers:
        """Drop the high bits, or add zeros above them."""
        cast = self.builder.trunc if width < self.element.width else self.builder.zext
        return Integers(self.builder, cast(self.value, self.shaped(ir.IntType(width))))

    def as_floats(self) -> Floats:
        """The floats that have these bits."""
        element = ir.FloatType() if self.element.width == 32 else ir.DoubleType()
        return Floats(self.builder, self.builder.bitcast(self.value, self.shaped(element)))


class Floats(Lanes):
    """Floats of 32 or 64 bits, with IEEE arithmetic. Every comparison with NaN is false."""

    @property
    def width(self) -> int:
        return 32 if isinstance(self.element, ir.FloatType) else 64

    @property
    def info(self) -> np.finfo[Any]:
        return np.finfo(f"float{self.width}")

    @property
    def bias(self) -> int:
        """What the exponent field holds for 1.0."""
        return self.info.maxexp - 1

    @property
    def bits(self) -> Integers:
        integers = self.shaped(ir.IntType(self.width))
        return Integers(self.builder, self.builder.bitcast(self.value, integers))

    @property
    def sign(self) -> Integers:
        """The sign bit alone, in its place."""
        return self.bits & (1 << self.width - 1)

    def __add__(self, other: Floats | float) -> Floats:
        return self._instruction("fadd", other)

    def __sub__(self, other: Floats | float) -> Floats:
        return self._instruction("fsub", other)

    def __rsub__(self, other: float) -> Floats:
        return self.like(other) - self

    def __mul__(self, other: Floats | float) -> Floats:
        return self._instruction("fmul", other)

    def __truediv__(self, other: Floats | float) -> Floats:
        return self._instruction("fdiv", other)

    def __rtruediv__(self, other: float) -> Floats:
        return self.like(other) / self

    def __neg__(self) -> Floats:
        return self._instruction("fneg")

    def __abs__(self) -> Floats:
        return self._intrinsic("fabs")

    def __lt__(self, other: Floats | float) -> Integers:
        return self._compare("<", other)

    def __gt__(self, other: Floats | float) -> Integers:
        return self._compare(">", other)

    def equals(self, other: Floats | float) -> Integers:
        return self._compare("==", other)

    def at_most(self, limit: Floats | float) -> Floats:
        """The smaller of the two, in one instruction. A NaN in this value stays."""
        return self.where(self > limit, limit)

    def at_least(self, limit: Floats | float) -> Floats:
        """The larger of the two, in one instruction. A NaN in this value stays."""
        return self.where(self < limit, limit)

    def sqrt(self) -> Floats:
        return self._intrinsic("sqrt")

    def trunc(self) -> Floats:
        return self._intrinsic("trunc")

    def copysign(self, source: Floats) -> Floats:
        return self._intrinsic("copysign", source)

    def flip_sign(self, sign: Integers) -> Floats:
        return (self.bits ^ sign).as_floats()

    def muladd(self, factor: Floats | float, addend: Floats | float) -> Floats:
        """`self * factor + addend`, fused where the CPU can do that."""
        return self._intrinsic("fmuladd", factor, addend)

    def fma(self, factor: Floats | float, addend: Floats | float) -> Floats:
        """`self * factor + addend`, rounded once. A CPU that cannot fuse calls the C library."""
        return self._intrinsic("fma", factor, addend)

    def polynomial(self, coefficients: Sequence[float]) -> Floats:
        """Evaluate by Horner's rule. The constant term comes first."""
        if len(coefficients) > 9:
            # The CPU works on two chains at once. The leading terms stay in one, for accuracy.
            square, first, rest = self.squared(), coefficients[:3], coefficients[3:]
            result = self.muladd(square.polynomial(rest[1::2]), square.polynomial(rest[::2]))
        else:
            result, first = self.like(coefficients[-1]), coefficients[:-1]
        for coefficient in reversed(first):
            result = result.muladd(self, coefficient)
        return result

    def odd_polynomial(self, square: Floats, coefficients: Sequence[float]) -> Floats:
        """x + coefficients[0] x**3 + coefficients[1] x**5 + ..., given the square of x."""
        return self.muladd(square * square.polynomial(coefficients), self)

    def squared(self) -> Floats:
        """The square, for a series. It never underflows, which would be several times slower."""
        return self.muladd(self, float(self.info.eps) ** 2)

    def round_product(self, factor: float, offset: int = 0) -> tuple[Floats, Integers]:
        """The integer n nearest to `self * factor`, and integers whose low bits hold n + offset.

        Adding a number whose last place is worth 1 rounds the fraction away and leaves n at the
        end of the mantissa. This needs |n| < 2 ** (mantissa bits - 1).
        """
        shifter = 1.5 * 2.0**self.info.nmant + offset
        shifted = self.muladd(factor, shifter)
        return shifted - shifter, shifted.bits

    def _compare(self, relation: str, other: Floats | float) -> Integers:
        mask = self.builder.fcmp_ordered(relation, self.value, self.like(other).value)
        return Integers(self.builder, mask)

    def _intrinsic(self, name: str, *others: Floats | float) -> Floats:
        operands = [self.value, *(self.like(other).value for other in others)]
        kind, module = self.value.type, self.builder.module
        lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
        symbol = f"llvm.{name}.{lanes}f{self.width}"
        if symbol not in module.globals:
            ir.Function(module, ir.FunctionType(kind, [kind] * len(operands)), symbol)
        return Floats(self.builder, self.builder.call(module.globals[symbol], operands))
