"""`Located`: where an array's elements will lie, known before there is any memory or any length."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from opswitch.operators.primitives.indexing import entries_by_axis, slice_length, slice_start
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Shape, Spec


@attrs.frozen(eq=False)
class Located:
    """It starts `offset` bytes after the first element of `origin`.

    Its views are taken as an ndarray's are. What would need a copy raises `Unsupported`.
    """

    spec: Spec
    origin: Any = None
    offset: int = 0

    shape = property(lambda self: self.spec.shape)
    ndim = property(lambda self: self.spec.ndim)
    size = property(lambda self: self.spec.size)
    dtype = property(lambda self: self.spec.dtype)

    def _view(self, shape: Sequence[int], strides: Sequence[int], moved: int = 0) -> "Located":
        return Located(Spec(shape, self.dtype, strides=strides), self.origin, self.offset + moved)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, index: Any) -> "Located":
        given = index if type(index) is tuple else (index,)
        key = [(x.start, x.stop, x.step) if type(x) is slice else x for x in given]
        shape, strides, moved, own = list[int](), list[int](), 0, self.spec.strides
        for axis, entry in entries_by_axis(self.ndim, key, ()):
            if entry is None or type(entry) is tuple:
                shape.append(slice_length(self.shape[axis], *entry) if entry else 1)
                strides.append(own[axis] * (entry[2] or 1) if entry else 0)
                moved += own[axis] * slice_start(self.shape[axis], *entry) if entry else 0
            elif entry is not ...:
                moved += own[axis] * (entry + self.shape[axis] if entry < 0 else entry)
        return self._view(shape, strides, moved)

    def transpose(self, axes: Sequence[int] | None = None) -> "Located":
        axes, strides = axes or range(self.ndim)[::-1], self.spec.strides
        return self._view([self.shape[at] for at in axes], [strides[at] for at in axes])

    def ravel(self) -> "Located":
        if not self.spec.is_contiguous():
            raise Unsupported("it takes a copy")
        return self.reshape((self.size,))

    def reshape(self, shape: Shape) -> "Located":
        if self.spec.is_contiguous():
            return Located(Spec(shape, self.dtype), self.origin, self.offset)
        old = [pair for pair in zip(self.shape, self.spec.strides, strict=True) if pair[0] != 1]
        strides, left, stride = list[int](), 1, 0
        for length in reversed(shape):
            if left == 1 and length != 1:
                left, stride = old.pop()
            # An old axis runs on into the next, for as long as the new one does not divide them.
            while left % length != 0:
                if not old or old[-1][1] != left * stride:
                    raise Unsupported("it takes a copy")
                left *= old.pop()[0]
            strides.append(stride)
            left, stride = left // length, stride * length
        return self._view(shape, strides[::-1])

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if function is np.moveaxis:
            return inspect.unwrap(function)(*args, **kwargs)
        if function is not np.broadcast_to or not math.prod(shape := args[1]):
            raise Unsupported(f"it calls {function.__name__}")
        own = [0 if n == 1 else x for n, x in zip(self.shape, self.spec.strides, strict=True)]
        return self._view(shape, [0] * (len(shape) - self.ndim) + own)
