"""Padding that reaches the kernel's span, which oneDNN refuses or gets wrong."""

from typing import Any

import attrs
import numpy as np

from opswitch.kernels.onednn.kernel import adapted, require_size
from opswitch.operators.define.windows import Window, extent
from opswitch.registry.records import Function, Prepared
from opswitch.runtime.pool import recycled_bytes
from opswitch.storage import Array, Shape, Spec
from opswitch.storage.layout import allocator, channels_last
from opswitch.storage.spec import spec_in_order


def has_wide_padding(window: Window) -> bool:
    spans = map(extent, window.kernel, window.dilate)
    margins = zip(window.pad, window.pad_after, spans, strict=True)
    return any(max(before, after) >= span for before, after, span in margins)


class ExplicitPadding:
    """Makes the padding part of a larger image, over which `window` slides with none."""

    def __init__(self, window: Window) -> None:
        sides = list(zip(window.pad, window.image, window.pad_after, strict=True))
        image = tuple(before + length + max(after, 0) for before, length, after in sides)
        self.window = attrs.evolve(window, image=image, pad=(0,) * len(image))
        self._inside: Any = (..., *(slice(before, before + length) for before, length, _ in sides))

    def spec(self, image: Spec) -> Spec:
        shape = (*image.shape[:2], *self.window.image)
        require_size(shape, image.dtype.itemsize)
        return spec_in_order(Spec(shape, image.dtype), channels_last(image.ndim))

    def _larger(self, image: Array) -> Array:
        shape: Shape = (*image.shape[:2], *self.window.image)
        return allocator(shape, image.dtype, channels_last(image.ndim), recycled_bytes)()

    def padded(self, image: Array) -> Array:
        larger = self._larger(image)
        larger[...] = 0
        larger[self._inside] = image
        return larger

    def cropped(self, run: Function) -> Function:
        """For a `run(*inputs, out)` that writes the larger image."""

        def cropping(*arrays: Array) -> None:
            larger = self._larger(arrays[-1])
            run(*arrays[:-1], larger)
            np.copyto(arrays[-1], larger[self._inside])

        return cropping

    def cropping(self, prepared: Prepared) -> Prepared:
        """For a kernel that was prepared to write the larger image."""
        return adapted(prepared, lambda p: attrs.evolve(p, run=self.cropped(p.run), bind=None))

    def reading(self, prepared: Prepared, at: int) -> Prepared:
        """For a kernel that was prepared to read the larger image as its input `at`."""

        def adapt(inner: Prepared) -> Prepared:
            def run(*arrays: Any) -> None:
                inner.run(*arrays[:at], self.padded(arrays[at]), *arrays[at + 1 :])

            return attrs.evolve(inner, run=run, bind=None)

        return adapted(prepared, adapt)
