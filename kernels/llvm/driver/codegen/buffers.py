"""A driver's memory: buffers that grow as they are needed, and the stack of a gradient."""

from collections.abc import Callable

from llvmlite import ir

from opswitch.kernels.llvm.ir.builder import BIT, INT64, POINTER, VOID, Builder, Value
from opswitch.runtime.pool import CACHE_LINE

_DESCRIPTOR = ir.ArrayType(INT64, 2)


class Buffers:
    """A buffer is the place of a block's address and size. Two may exchange their blocks.

    free: those that hold nothing at the point up to which code has been emitted.
    """

    def __init__(self, b: Builder, out_of_memory_if: Callable[[Value], None]) -> None:
        self._b, self._fail_if, self._all = b, out_of_memory_if, list[Value]()
        self.free: list[Value] = []
        self._release = ir.Function(b.module, ir.FunctionType(VOID, [POINTER]), "free")
        # LLVM's own loader aborts on code that calls the C library and has no table of addresses.
        self._release.attributes.add("nonlazybind")
        self._grow = self._growing(b.module)
        self._stack, self._top = self._new(), b.variable(INT64(0))

    def _new(self) -> Value:
        self._all.append(self._b.zeroed_slot(_DESCRIPTOR))
        return self._all[-1]

    def take(self) -> Value:
        return self.free.pop() if self.free else self._new()

    def address(self, buffer: Value, size: Value | None = None, keeps: bool = False) -> Value:
        """With a `size`, the buffer is first made to hold that many bytes."""
        b = self._b
        if size is not None:
            held = b.load(b.offset(buffer, 1, INT64), typ=INT64)
            with b.if_then(b.icmp_unsigned(">", size, held), likely=False):
                self._fail_if(b.not_(b.call(self._grow, [buffer, size, BIT(keeps)])))
        return b.load(buffer, typ=POINTER)

    def permute(self, moves: list[tuple[Value, Value]]) -> None:
        """Each target gets its source's block, and the sources get those that are left over."""
        sources, targets = ([pair[at] for pair in moves] for at in (0, 1))
        spare, empty = (
            [x for x in targets if x not in sources],
            [x for x in sources if x not in targets],
        )
        moves = [
            pair for pair in (*moves, *zip(spare, empty, strict=True)) if pair[0] is not pair[1]
        ]
        b, kinds = self._b, (POINTER, INT64)
        blocks = [
            [b.load(b.offset(x, at, INT64), typ=kinds[at]) for at in (0, 1)] for x, _ in moves
        ]
        for block, (_, target) in zip(blocks, moves, strict=True):
            for at, each in enumerate(block):
                b.store(each, b.offset(target, at, INT64))

    def pushed(self, size: Value) -> Value:
        """The address of this many new bytes on the stack."""
        start = self._top.get()
        self._top.add(size)
        return self._b.offset(self.address(self._stack, self._top.get(), keeps=True), start)

    def popped(self, size: Value) -> Value:
        self._top.add(self._b.neg(size))
        return self._b.offset(self.address(self._stack), self._top.get())

    def release_all(self) -> None:
        for buffer in self._all:
            self._b.call(self._release, [self._b.load(buffer, typ=POINTER)])

    def _growing(self, module: Value) -> Value:
        """`grow(buffer, size, keeps its contents)` says whether there was the memory."""
        function = ir.Function(module, ir.FunctionType(BIT, [POINTER, INT64, BIT]), "grow")
        function.linkage = "internal"
        function.attributes.add("noinline")
        aligned = ir.Function(module, ir.FunctionType(POINTER, [INT64, INT64]), "aligned_alloc")
        again = ir.Function(module, ir.FunctionType(POINTER, [POINTER, INT64]), "realloc")
        b, (buffer, wanted, keeps) = Builder(function), function.args
        old, held = b.load(buffer, typ=POINTER), b.offset(buffer, 1, INT64)
        size = b.intrinsic("umax", wanted, b.shl(b.load(held, typ=INT64), INT64(1)))
        size = b.and_(b.add(size, INT64(CACHE_LINE)), INT64(-CACHE_LINE))
        (new,) = b.either(
            keeps,
            lambda: [b.call(again, [old, size])],
            lambda: [b.call(aligned, [INT64(CACHE_LINE), size])],
        )
        has_grown = b.icmp_unsigned("!=", b.ptrtoint(new, INT64), INT64(0))
        with b.if_then(has_grown):
            with b.if_then(b.not_(keeps)):
                b.call(self._release, [old])
            b.store(new, buffer)
            b.store(size, held)
        b.ret(has_grown)
        return function
