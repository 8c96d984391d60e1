"""llvmlite's builder, with loops, choices, vectors and NumPy's dtypes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

from opswitch.operators.define.checks import DType

Value: TypeAlias = Any
Type: TypeAlias = Any

BIT, BYTE, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
FLOAT, DOUBLE, POINTER, VOID = ir.FloatType(), ir.DoubleType(), ir.PointerType(), ir.VoidType()


def stored_type(dtype: DType) -> Type:
    """That of an element in memory."""
    if dtype.kind == "f":
        return FLOAT if dtype.itemsize == 4 else DOUBLE
    return ir.IntType(8 * dtype.itemsize)


def vector_type(dtype: DType, lanes: int) -> Type:
    """That of a value in registers, where a bool is one bit."""
    return ir.VectorType(BIT if dtype.kind == "b" else stored_type(dtype), lanes)


def size_of(vector: Type) -> int:
    """The bytes from one vector of this type to the next."""
    bits = {FLOAT: 32, DOUBLE: 64}.get(vector.element) or vector.element.width
    return -(-int(vector.count * bits) // 8)


def like(value: Value, element: Type) -> Type:
    return ir.VectorType(element, value.type.count)


def _written(kind: Type, text: str) -> Value:
    """llvmlite would make an object for each lane, which takes most of its time."""
    value = ir.FormattedConstant(INT32, text)
    value.type = kind
    return value


def constant(kind: Type, number: float) -> Value:
    """`number` in every lane of a vector type."""
    return _written(kind, f"splat ({ir.Constant(kind.element, number)})")


def integers(numbers: Sequence[int], element: Type = INT32) -> Value:
    text = ", ".join(f"{element} {number}" for number in numbers)
    return _written(ir.VectorType(element, len(numbers)), f"<{text}>")


def _suffix(kind: Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_suffix(kind.element)}"
    return "p0" if kind is POINTER else str(kind.intrinsic_name)


class Variable:
    """A value that a loop changes. LLVM keeps it in a register."""

    def __init__(self, builder: "Builder", initial: Value) -> None:
        self._b, self._kind, self._slot = builder, initial.type, builder.slot(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._b.load(self._slot, typ=self._kind)

    def set(self, value: Value) -> None:
        self._b.store(value, self._slot)

    def add(self, integer: Value) -> None:
        self.set(self._b.add(self.get(), integer))


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """It starts a function. The first block is kept for stack slots, which LLVM needs there."""

    def __init__(self, function: Value) -> None:
        self._slots = ir.IRBuilder(function.append_basic_block())
        super().__init__(function.append_basic_block())
        self._slots.position_before(self._slots.branch(self.block))

    def slot(self, kind: Type) -> Value:
        """Room on the stack for one value. An array belongs in `Worker.scratch`."""
        slot = self._slots.alloca(kind)
        slot.type, slot.align = POINTER, 64
        return slot

    def zeroed_slot(self, kind: Type) -> Value:
        """One that holds zeros from the start of the function."""
        self._slots.store(kind(None), slot := self.slot(kind))
        return slot

    def offset(self, pointer: Value, count: Value | int, kind: Type = BYTE) -> Value:
        index = INT64(int(count)) if isinstance(count, int) else count
        return self.gep(pointer, [index], source_etype=kind)

    def variable(self, initial: Value) -> Variable:
        return Variable(self, initial)

    def at(self, address: Value, count: Value | int = 0, kind: Type = BYTE) -> Value:
        """`offset` from an address that is held as an integer."""
        return self.offset(self.inttoptr(address, POINTER), count, kind)

    def smaller(self, first: Value, second: Value) -> Value:
        return self.intrinsic("smin", first, second)

    def intrinsic(
        self, name: str, *operands: Value, result: Type = None,
        overloads: Sequence[Type] | None = None,
    ) -> Value:  # fmt: skip
        """By default the result and the overload have the type of the first operand."""
        kinds = [operands[0].type] if overloads is None else overloads
        full = ".".join(["llvm", name, *map(_suffix, kinds)])
        kind = ir.FunctionType(result or operands[0].type, [each.type for each in operands])
        function = self.module.globals.get(full) or ir.Function(self.module, kind, full)
        return self.call(function, operands)

    def copy(self, source: Value, target: Value, count: Value) -> None:
        overloads = POINTER, POINTER, INT64
        self.intrinsic("memcpy", target, source, count, BIT(0), result=VOID, overloads=overloads)

    def pick(self, vector: Value, lanes: Sequence[int]) -> Value:
        choice = ir.VectorType(INT32, len(lanes))(list(lanes))
        return self.shuffle_vector(vector, _written(vector.type, "undef"), choice)

    def splat(self, scalar: Value, lanes: int) -> Value:
        empty = _written(ir.VectorType(scalar.type, lanes), "undef")
        return self.pick(self.insert_element(empty, scalar, INT32(0)), [0] * lanes)

    def lane(self, vector: Value, at: int = 0) -> Value:
        return self.extract_element(vector, INT32(at % vector.type.count))

    def any(self, bits: Value) -> Value:
        return self.intrinsic("vector.reduce.or", bits, result=BIT)

    @contextmanager
    def chunks(self, total: Value, most: Value) -> Iterator[tuple[Value, Value]]:
        """Around code for each chunk of `range(total)`, which gets its start and its length."""
        with self.counting(INT64(0), total, most) as start:
            yield start, self.smaller(self.sub(total, start), most)

    @contextmanager
    def counting(self, start: Value, stop: Value, step: Value | int = 1) -> Iterator[Value]:
        """`for index in range(start, stop, step)` around what the block emits."""
        before, body, after = self.block, self.append_basic_block(), self.append_basic_block()
        self.cbranch(self.icmp_signed("<", start, stop), body, after)
        self.position_at_end(body)
        index = self.phi(INT64)
        index.add_incoming(start, before)
        yield index
        following = self.add(index, INT64(step) if isinstance(step, int) else step, flags=["nsw"])
        index.add_incoming(following, self.block)
        self.cbranch(self.icmp_signed("<", following, stop), body, after)
        self.position_at_end(after)

    @contextmanager
    def repeating(self, condition: Callable[[], Value]) -> Iterator[None]:
        """`while condition()` around what the block emits."""
        test = self.append_basic_block()
        self.branch(test)
        self.position_at_end(test)
        with self.if_then(condition()):
            yield
            self.branch(test)

    def either(
        self,
        condition: Value,
        usual: Callable[[], Sequence[Value]],
        otherwise: Callable[[], Sequence[Value]],
    ) -> list[Value]:
        """The values of `usual()` if `condition` holds. Only one of the two runs."""
        ends = []
        with self.if_else(condition, likely=True) as branches:
            for branch, emit in zip(branches, (usual, otherwise), strict=True):
                with branch:
                    ends.append((emit(), self.block))
        merged = [self.phi(value.type) for value in ends[0][0]]
        for values, block in ends:
            for phi, value in zip(merged, values, strict=True):
                phi.add_incoming(value, block)
        return merged
