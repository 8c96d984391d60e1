"""Loading and storing vectors at any stride, without touching what lies past an array's end."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from llvmlite import ir

from opswitch.kernels.llvm.ir.builder import (
    BIT,
    BYTE,
    INT32,
    INT64,
    POINTER,
    VOID,
    Builder,
    Type,
    Value,
    constant,
    integers,
    like,
    size_of,
    stored_type,
)
from opswitch.kernels.llvm.ir.tasks import Worker
from opswitch.kernels.llvm.jit.library import llvm
from opswitch.kernels.llvm.jit.variant import Access
from opswitch.runtime.pool import CACHE_LINE

# NumPy's arrays need not be aligned.
_ALIGNMENT = INT32(1)

Combine = Callable[[Value, Value], Value]


class Stream(NamedTuple):
    """An array along the vector axis: the address of its first element, and its stride in bytes."""

    access: Access
    start: Value
    stride: Value


def load_one(b: Builder, stream: Stream, lanes: int) -> Value:
    """Its first element, in every lane."""
    element = b.load(stream.start, typ=stored_type(stream.access.dtype), align=1)
    return _from_memory(b, stream, b.splat(element, lanes))


def store_one(b: Builder, stream: Stream, vector: Value) -> None:
    b.store(b.lane(_to_memory(b, vector)), stream.start, align=1)


def _from_memory(b: Builder, stream: Stream, vector: Value) -> Value:
    is_bool = stream.access.dtype.kind == "b"
    return b.icmp_unsigned("!=", vector, constant(vector.type, 0)) if is_bool else vector


def _to_memory(b: Builder, vector: Value) -> Value:
    return b.zext(vector, like(vector, BYTE)) if vector.type.element == BIT else vector


class Window:
    """The `lanes` elements from `index` on. The last window of a tile may be only partly filled.

    Loads and stores branch on that, so that the arithmetic between them is compiled only once.
    Without a `count` of elements, it is full.
    """

    def __init__(self, builder: Builder, lanes: int, index: Value, count: Value | None) -> None:
        self.b, self.lanes, self.index, self._count = builder, lanes, index, count
        self._left = builder.sub(count, index) if count else INT64(lanes)
        self._is_full = builder.icmp_signed(">=", self._left, INT64(lanes))

    def load(self, streams: Sequence[Stream]) -> list[Value]:
        def emit(is_full: bool) -> list[Value]:
            return [self._load(stream, is_full) for stream in streams]

        vectors = self._either(emit)
        return list(map(partial(_from_memory, self.b), streams, vectors))

    def store(self, streams: Sequence[Stream], vectors: Sequence[Value]) -> None:
        b, stored = self.b, [_to_memory(self.b, vector) for vector in vectors]

        def apart(is_full: bool) -> list[Value]:
            for stream, vector in zip(streams, stored, strict=True):
                self._store(stream, vector, is_full)
            return []

        def together() -> list[Value]:
            order = [at // 2 + at % 2 * self.lanes for at in range(2 * self.lanes)]
            pairs = b.shuffle_vector(*stored, ir.VectorType(INT32, len(order))(order))
            b.store(pairs, self._block(streams[0], 2)[0], align=1)
            return []

        def emit(is_full: bool) -> list[Value]:
            kinds = [(stream.access.step, stream.access.dtype) for stream in streams]
            if not (is_full and kinds and kinds == [(2, kinds[0][1])] * 2):
                return apart(is_full)
            # Masked stores are slow on AMD's CPUs, and two that fill each other's gaps need none.
            following = b.offset(streams[0].start, INT64(1), stored[0].type.element)
            interleave = b.icmp_unsigned("==", following, streams[1].start)
            return b.either(interleave, together, partial(apart, True))

        self._either(emit)

    def padded(self, vectors: Sequence[Value], fills: Sequence[Value]) -> list[Value]:
        """The vectors, with their fills in the lanes past the end."""

        def partly() -> list[Value]:
            mask = self._mask(range(self.lanes), False)
            return list(map(partial(self.b.select, mask), vectors, fills))

        return self.b.either(self._is_full, lambda: vectors, partly)

    def lookup(self, stream: Stream, offsets: Value) -> Value:
        """A load in which each lane lies a further count of bytes from its place."""
        (vector,) = self._either(lambda is_full: [self._gather(stream, is_full, offsets)])
        return _from_memory(self.b, stream, vector)

    def update(self, stream: Stream, offsets: Value, vector: Value, combine: Combine) -> None:
        """The store to those places, lane by lane, as two lanes may have the same place."""
        b, vector = self.b, _to_memory(self.b, vector)
        addresses, one = self._addresses(stream, offsets), ir.VectorType(vector.type.element, 1)
        b.store(addresses, places := b.slot(addresses.type))
        b.store(vector, values := b.slot(vector.type))
        with b.counting(INT64(0), b.smaller(self._left, INT64(self.lanes))) as lane:
            place = b.load(b.offset(places, lane, POINTER), typ=POINTER)
            both = place, b.offset(values, lane, one.element)
            old, new = (_from_memory(b, stream, b.load(x, typ=one, align=1)) for x in both)
            b.store(_to_memory(b, combine(old, new)), place, align=1)

    def _either(self, emit: Callable[[bool], list[Value]]) -> list[Value]:
        if self._count is None:
            return emit(True)
        return self.b.either(self._is_full, partial(emit, True), partial(emit, False))

    def _mask(self, owners: Sequence[int], is_full: bool) -> Value:
        """For each place that belongs to a lane, whether that lane is filled."""
        if is_full:
            return integers([int(owner < self.lanes) for owner in owners], BIT)
        left = self.b.splat(self.b.trunc(self._left, INT32), len(owners))
        return self.b.icmp_signed("<", integers(owners), left)

    def _block(self, stream: Stream, step: int) -> tuple[Value, list[int], list[int]]:
        """The block that holds the window: its address, each lane's place, each place's lane."""
        lanes, element = self.lanes, stored_type(stream.access.dtype)
        lowest = 0 if step > 0 else (lanes - 1) * step
        places = [lane * step - lowest for lane in range(lanes)]
        owners = [places.index(at) if at in places else lanes for at in range(lanes * abs(step))]
        index = self.index
        if step != 1:
            index = self.b.add(self.b.mul(index, INT64(step)), INT64(lowest))
        return self.b.offset(stream.start, index, element), places, owners

    def _addresses(self, stream: Stream, offsets: Value = None) -> Value:
        b, lanes = self.b, self.lanes
        first = b.offset(stream.start, b.mul(self.index, stream.stride))
        if stream.access.step != 0 or offsets is None:
            apart = b.mul(integers(range(lanes), INT64), b.splat(stream.stride, lanes))
            offsets = apart if offsets is None else b.add(offsets, apart)
        addresses = b.gep(first, [offsets], source_etype=BYTE)
        addresses.type = ir.VectorType(POINTER, lanes)
        return addresses

    def _gather(self, stream: Stream, is_full: bool, offsets: Value = None) -> Value:
        kind = ir.VectorType(stored_type(stream.access.dtype), self.lanes)
        addresses, mask = self._addresses(stream, offsets), self._mask(range(self.lanes), is_full)
        operands = addresses, _ALIGNMENT, mask, constant(kind, 1)
        overloads = kind, addresses.type
        return self.b.intrinsic("masked.gather", *operands, result=kind, overloads=overloads)

    def _load(self, stream: Stream, is_full: bool) -> Value:
        b, step = self.b, stream.access.step
        if not step:
            return self._gather(stream, is_full)
        address, places, owners = self._block(stream, step)
        kind = ir.VectorType(stored_type(stream.access.dtype), len(owners))
        if is_full and abs(step) == 1:
            block = b.load(address, typ=kind, align=1)
        elif step == 1 and not _has_masks(stream):
            slot = b.slot(kind)
            b.store(constant(kind, 1), slot)
            self._copy_rest(stream, address, slot)
            block = b.load(slot, typ=kind)
        else:
            # Lanes past the end hold 1, which sends no function down its slow path.
            operands = address, _ALIGNMENT, self._mask(owners, is_full), constant(kind, 1)
            block = b.intrinsic("masked.load", *operands, result=kind, overloads=(kind, POINTER))
        return block if step == 1 else b.pick(block, places)

    def _store(self, stream: Stream, vector: Value, is_full: bool) -> None:
        b, step = self.b, stream.access.step
        if step:
            address, _, owners = self._block(stream, step)
            vector = vector if step == 1 else b.pick(vector, owners)
        else:
            address, owners = self._addresses(stream), list(range(self.lanes))
        if is_full and step in (1, -1):
            b.store(vector, address, align=1)
        elif step == 1 and not _has_masks(stream):
            b.store(vector, slot := b.slot(vector.type))
            self._copy_rest(stream, slot, address)
        else:
            operands = vector, address, _ALIGNMENT, self._mask(owners, is_full)
            name = "masked.store" if step else "masked.scatter"
            b.intrinsic(name, *operands, result=VOID, overloads=(vector.type, address.type))

    def _copy_rest(self, stream: Stream, source: Value, target: Value) -> None:
        self.b.copy(source, target, self.b.mul(self._left, INT64(stream.access.dtype.itemsize)))


def _has_masks(stream: Stream) -> bool:
    """Where the CPU has no masked loads and stores, LLVM would emit a branch for each lane."""
    width = llvm().register_bytes
    return width == 64 or (width == 32 and stream.access.dtype.itemsize >= 4)


class Buffer:
    """A vector for each window of `length` elements, in the scratch.

    Without a length it is just one, which LLVM keeps in registers.
    """

    def __init__(self, worker: Worker, kind: Type, length: int | None) -> None:
        self._worker, self.b, self._kind = worker, worker.b, kind
        self._slot = None if length else self.b.slot(kind)
        self._offset = worker.reserve((length or 0) // kind.count * size_of(kind))
        self._alignment = min(size_of(kind), CACHE_LINE)

    def _address(self, window: Window | None) -> Value:
        if self._slot:
            return self._slot
        assert window is not None
        count = self.b.udiv(window.index, INT64(window.lanes), flags=["exact"])
        return self.b.offset(self._worker.reserved(self._offset), count, self._kind)

    def load(self, window: Window | None) -> Value:
        return self.b.load(self._address(window), typ=self._kind, align=self._alignment)

    def store(self, window: Window | None, vector: Value) -> None:
        self.b.store(vector, self._address(window), align=self._alignment)
