"""The arrays of a driver: where each lies, and how one is a view of another.

Every view is checked against its source as it is taken, so no later step can leave an array.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from opswitch.kernels.llvm.driver.codegen import views
from opswitch.kernels.llvm.driver.codegen.buffers import Buffers
from opswitch.kernels.llvm.driver.codegen.views import Integer, View, is_number, value
from opswitch.kernels.llvm.ir.builder import DOUBLE, INT64, Builder, Value, stored_type
from opswitch.operators.fused import script
from opswitch.operators.fused.script import TINY, Declared, Size

INDEX = np.dtype(np.int64)
_MOST_BYTES = 1 << 46


class Arrays:
    """`integers` has the value of each name in a `Size`. `held` has the arrays in buffers.

    strip: for the length of the axis that is cut into strips, that of the current one.
    """

    def __init__(
        self,
        b: Builder,
        declared: Sequence[Declared],
        buffers: Buffers,
        fail_if: Callable[[Value], None],
    ) -> None:
        self._b, self._declared, self._buffers, self._fail_if = b, declared, buffers, fail_if
        self.integers: dict[int, Integer] = {}
        self.strip: dict[Size, Integer] = {}
        self.views: dict[int, View] = {}
        self.held: dict[int, Value] = {}

    def size(self, size: Any) -> Integer:
        if type(size) is int:
            return size
        b, total = self._b, 0
        for coefficient, names in size:
            total = views.add(
                b, total, views.product(b, [coefficient, *map(self.integers.get, names)])
            )
        return total

    def lengths(self, sizes: Sequence[Size]) -> list[Integer]:
        return [self.strip[each] if each in self.strip else self.size(each) for each in sizes]

    def _shape(self, array: int) -> list[Integer]:
        return self.lengths(self._declared[array].shape)

    def within_strip(self, array: int, whole: View, start: Value) -> View:
        sizes = self._declared[array].shape
        axis = next((at for at, each in enumerate(sizes) if each in self.strip), None)
        if axis is None:
            return whole
        view = views.moved(self._b, whole, views.multiply(self._b, start, whole.strides[axis]))
        is_contiguous = whole.is_contiguous and axis == 0
        return view._replace(shape=self._shape(array), is_contiguous=is_contiguous)

    def packed(self, array: int, pointer: Value, owner: int) -> View:
        dtype, shape = self._declared[array].dtype, self._shape(array)
        return View(
            pointer, dtype, shape, views.packed_strides(self._b, shape, dtype.itemsize), owner, True
        )

    def nbytes(self, array: int) -> Value:
        b, (dtype, sizes), shape = self._b, self._declared[array], self._shape(array)
        if sum(map(_is_ragged, sizes)) and len(sizes) > 1:
            # The product of the integers could wrap round.
            estimate = DOUBLE(dtype.itemsize)
            for length in shape:
                estimate = b.fmul(estimate, b.sitofp(value(length), DOUBLE))
            self._fail_if(b.fcmp_ordered(">", estimate, DOUBLE(_MOST_BYTES)))
        return value(views.product(b, [dtype.itemsize, *shape]))

    def is_tiny(self, array: int) -> bool:
        sizes: Any = self._declared[array].shape
        return all(type(each) is int for each in sizes) and math.prod(sizes) <= TINY

    def on_the_stack(self, array: int) -> View:
        declared: Any = self._declared[array]
        kind = ir.ArrayType(stored_type(declared.dtype), math.prod(declared.shape))
        return self.packed(array, self._b.slot(kind), array)

    def in_buffer(self, array: int, buffer: Value) -> View:
        return self.packed(array, self._buffers.address(buffer, self.nbytes(array)), array)

    def allocate(self, array: int) -> View:
        if not self.is_tiny(array):
            self.held[array] = self._buffers.take()
        is_held = array in self.held
        self.views[array] = (
            self.in_buffer(array, self.held[array]) if is_held else self.on_the_stack(array)
        )
        return self.views[array]

    def reload(self, arrays: Sequence[int]) -> None:
        """Their buffers may have got other blocks."""
        for array in (each for each in arrays if each in self.held):
            self.views[array] = self.packed(array, self._buffers.address(self.held[array]), array)

    def release(self, array: int) -> None:
        if buffer := self.held.pop(array, None):
            self._buffers.free.append(buffer)

    def bind(self, name: int, array: int) -> None:
        count = self.integers[name] = self.views[array].load(self._b, INDEX)
        self._fail_if(self._b.icmp_unsigned(">", count, INT64(_MOST_BYTES)))

    def subscript(self, statement: script.Subscript) -> None:
        b, source, shape = self._b, self.views[statement.source], self._shape(statement.array)
        axes, strides, offset = zip(source.shape, source.strides, strict=True), list[Integer](), 0
        for entry in statement.entries:
            if entry is None:
                strides.append(0)
                continue
            length, stride = next(axes)
            if isinstance(entry, script.Take):
                start = self._checked_index(entry, length)
            else:
                start = self.size(entry.start)
                self._check_slice(start, entry.step, shape[len(strides)], length)
                strides.append(views.multiply(b, stride, entry.step))
            offset = views.add(b, offset, views.multiply(b, start, stride))
        is_contiguous = source.is_contiguous and self._takes_one_piece(statement)
        view = source._replace(shape=shape, strides=strides, is_contiguous=is_contiguous)
        self.views[statement.array] = views.moved(b, view, offset)

    def _takes_one_piece(self, statement: script.Subscript) -> bool:
        """Whether it indexes the first axes, cuts the next, and leaves the others whole."""
        entries = [entry for entry in statement.entries if entry is not None]
        rest = [*itertools.dropwhile(lambda entry: type(entry) is script.Take, entries)]
        kept = (entry for entry in statement.entries if type(entry) is not script.Take)
        sizes = [n for n, x in zip(self._declared[statement.array].shape, kept, strict=True) if x]
        given = self._declared[statement.source].shape[len(entries) - len(rest) :]
        are_plain = all(type(entry) is script.Slice and entry.step == 1 for entry in rest)
        return are_plain and [*given[1:]] == sizes[1:]

    def _checked_index(self, entry: script.Take, length: Integer) -> Integer:
        b, given = self._b, None if entry.array is None else self.views[entry.array]
        index = given.load(b, INDEX) if given else self.size(entry.position)
        if type(index) is type(length) is int and -length <= index < length:
            return index % length
        index, length = value(index), value(length)
        if given and given.dtype == np.uint64:
            self._fail_if(b.icmp_signed("<", index, INT64(0)))

        def wrapped() -> list[Value]:
            from_end = b.add(index, length)
            self._fail_if(b.icmp_unsigned(">=", from_end, length))
            return [from_end]

        return b.either(b.icmp_unsigned("<", index, length), lambda: [index], wrapped)[0]

    def _check_slice(self, start: Integer, step: int, count: Integer, length: Integer) -> None:
        b = self._b
        if is_number(start, 0) and step == 1 and count is length:
            return
        last = views.add(b, start, views.multiply(b, views.add(b, count, -1), step))
        is_inside = views.all_of(
            b, [b.icmp_unsigned("<", value(x), value(length)) for x in (start, last)]
        )
        is_inside = b.and_(is_inside, b.icmp_signed(">", value(count), INT64(0)))
        self._fail_if(b.not_(b.or_(is_inside, b.icmp_signed("==", value(count), INT64(0)))))

    def permute(self, statement: script.Permute) -> None:
        source, axes = self.views[statement.source], statement.axes
        self.views[statement.array] = source._replace(
            shape=[source.shape[axis] for axis in axes],
            strides=[source.strides[axis] for axis in axes],
            is_contiguous=source.is_contiguous and [*axes] == sorted(axes),
        )

    def broadcast(self, statement: script.Broadcast) -> None:
        source, shape = self.views[statement.source], self._shape(statement.array)
        strides = source.strides_in(len(shape))
        self.views[statement.array] = source._replace(
            shape=shape, strides=strides, is_contiguous=False
        )

    def has_reshaped(self, statement: script.Reshape) -> bool:
        """Whether a view could do it."""
        source, array = self.views[statement.source], statement.array
        old, new = (self._declared[each].shape for each in (statement.source, array))
        if source.is_contiguous:
            self.views[array] = self.packed(array, source.pointer, source.owner)
        elif [n for n in old if n != 1] == [n for n in new if n != 1]:
            steps = iter([x for x, n in zip(source.strides, old, strict=True) if n != 1])
            strides = [0 if n == 1 else next(steps) for n in new]
            self.views[array] = source._replace(shape=self._shape(array), strides=strides)
        return array in self.views


def _is_ragged(size: Size) -> bool:
    return isinstance(size, tuple) and any(name < 0 for _, names in size for name in names)
