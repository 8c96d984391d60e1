"""The gradients of Convolution and Deconvolution, each from the primitives of a convolution."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opswitch.kernels.onednn.convolution import filters, geometry
from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.gradients import Output, bias_gradient, separately
from opswitch.kernels.onednn.kernel import launch, onednn_kernel
from opswitch.kernels.onednn.memory import MemoryDesc, any_layout, strided
from opswitch.kernels.onednn.operands import laid_out, packed, read, reorder, written
from opswitch.kernels.onednn.padding import ExplicitPadding, has_wide_padding
from opswitch.kernels.onednn.primitive import Descriptor, Primitive
from opswitch.operators.define import checks
from opswitch.operators.define.backward import layer_output_count
from opswitch.operators.define.windows import Window
from opswitch.operators.nn.convolution import (
    backward_convolution,
    backward_deconvolution,
    convolution_window,
    deconvolution_window,
)
from opswitch.registry.records import Function, Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.runtime.pool import recycled_bytes
from opswitch.storage import Array, Shape, Spec
from opswitch.storage.layout import channels_last
from opswitch.storage.magnitude import is_moderate

_OUT_GRAD, _DATA, _WEIGHT = range(3)
_OUTGROWS_THE_CACHE = 1 << 20
_MOST_TERMS = 1 << 14


def _needs_blocked_layout(implementation: str, image: Spec, window: Window) -> bool:
    """Whether this code for the weights' gradient should get copies in oneDNN's own layout."""
    if implementation.startswith("jit_1x1"):
        # With channels last, it can gather the strided pixels past the end of its scratchpad.
        return max(window.stride) > 1
    # This implementation gains more than its copies of the data cost.
    return implementation == "jit:avx2" and image.size >= _OUTGROWS_THE_CACHE


def _first_images(spec: Spec, count: int) -> Spec:
    return Spec((count, *spec.shape[1:]), spec.dtype, strides=spec.strides)


class _Convolution:
    """A convolution of `image` that gives `values`, which are positions among `specs`.

    A deconvolution is one read backwards: its `out_grad` is the image, and its data the values.
    """

    def __init__(
        self, specs: tuple[Spec, ...], image: int, values: int, window: Window, groups: int
    ) -> None:
        self.padding = ExplicitPadding(window) if has_wide_padding(window) else None
        if self.padding:
            specs = (*specs[:image], self.padding.spec(specs[image]), *specs[image + 1 :])
            window = self.padding.window
        self.specs, self.image, self.values = specs, image, values
        self.order = channels_last(specs[image].ndim)
        self.filters = filters(specs[_WEIGHT], groups)
        source, result = (strided(specs[at].shape, self.order) for at in (image, values))
        weights, steps, direct = (
            any_layout(self.filters.dims),
            geometry(window),
            C.convolution_direct,
        )
        with_bias = source, weights, None, result, *steps
        self.forward = Descriptor("convolution_forward", C.forward_training, direct, *with_bias)
        # A weight's gradient has a term for each position in each image, and oneDNN adds them one
        # by one in float32. So it gets a few images at a time.
        batch, room = specs[image].shape[0], _MOST_TERMS // math.prod(window.positions)
        self.chunk = next(n for n in range(max(min(room, batch), 1), 0, -1) if batch % n == 0)
        self.chunks = [_first_images(specs[at], self.chunk) for at in (image, values)]

        def to_weights(layout: Callable[[Shape], MemoryDesc]) -> Descriptor:
            source, result = (layout(each.shape) for each in self.chunks)
            arguments = direct, source, weights, None, result, *steps
            hint = Descriptor("convolution_forward", C.forward_training, *arguments)
            return Descriptor("convolution_backward_weights", *arguments, hint)

        self.to_weights = to_weights(lambda shape: strided(shape, self.order))
        if _needs_blocked_layout(self.to_weights.implementation, specs[image], window):
            self.to_weights = to_weights(any_layout)
        self.to_data = self.forward
        if image == _DATA:
            self.to_data = Descriptor(
                "convolution_backward_data", direct, source, weights, result, *steps, self.forward
            )

    def data_gradient(self) -> Function:
        source, target = (Arg.DIFF_DST, Arg.DIFF_SRC) if self.image == _DATA else (Arg.SRC, Arg.DST)
        plain, order = self.filters.plain, self.filters.order
        wanted = self.to_data.memory(Arg.WEIGHTS)
        operands = {
            source: read(_OUT_GRAD, self.specs[_OUT_GRAD], self.order),
            Arg.WEIGHTS: packed(_WEIGHT, self.specs[_WEIGHT], plain, order, wanted),
            target: written(self.order),
        }
        convolve = launch(self.to_data, operands, self.order).run
        if self.padding and self.image == _DATA:
            convolve = self.padding.cropped(convolve)

        def run(*arrays: Array) -> None:
            _require_moderate(arrays[_WEIGHT], "'weight'")
            convolve(*arrays)

        return run

    def weight_gradient(self) -> Function:
        image, values = (
            laid_out(0, spec, self.order, self.to_weights.memory(role)).convert
            for spec, role in zip(self.chunks, (Arg.SRC, Arg.DIFF_DST), strict=True)
        )
        chosen = self.to_weights.memory(Arg.DIFF_WEIGHTS)
        correlate = Primitive(
            self.to_weights, dict.fromkeys([Arg.SRC, Arg.DIFF_DST, Arg.DIFF_WEIGHTS])
        )
        unpack, order = reorder(chosen, self.filters.plain), self.filters.order

        def from_chunk(arrays: Sequence[Array], start: int) -> Array:
            blocked, part = recycled_bytes(chosen.nbytes), slice(start, start + self.chunk)
            correlate(image(arrays[self.image][part]), values(arrays[self.values][part]), blocked)
            return blocked.view(np.float32)

        @checks.quiet
        def run(*arrays: Array) -> None:
            out, starts = arrays[-1], range(0, len(arrays[self.image]), self.chunk)
            blocked = from_chunk(arrays, 0)
            if len(starts) > 1:
                blocked[:] = sum(
                    (from_chunk(arrays, at) for at in starts[1:]), blocked.astype(float)
                )
            # The result is far smaller than the inputs, and shows any special value in them.
            _require_moderate(blocked, "the weight's gradient")
            unpack(blocked, out.transpose(order))

        return run

    def prepared(self, count: int) -> Prepared:
        outputs = [
            Output(self.data_gradient, self.order, self.to_data.implementation),
            Output(self.weight_gradient, self.filters.order, self.to_weights.implementation),
            # Zeros around a deconvolution's `out_grad` add nothing to these sums.
            bias_gradient(axis=1),
        ]
        prepared = separately(outputs[:count])
        return self.padding.reading(prepared, self.image) if self.padding else prepared


def _require_moderate(array: Array, name: str) -> None:
    # Some implementations multiply by the padding's zeros, and 0 * inf is NaN.
    if not is_moderate(array):
        raise Unsupported(f"{name} holds NaN, infinite or huge values")


@onednn_kernel(backward_convolution)
def _convolution(dy: Spec, data: Spec, weight: Spec, bias: Spec | None, **attrs: Any) -> Prepared:
    window = convolution_window(data.shape, weight.shape, **attrs)
    layer = _Convolution((dy, data, weight), _DATA, _OUT_GRAD, window, attrs["num_group"])
    return layer.prepared(layer_output_count(attrs, 3 + bool(bias)))


@onednn_kernel(backward_deconvolution)
def _deconvolution(dy: Spec, data: Spec, weight: Spec, bias: Spec | None, **attrs: Any) -> Prepared:
    window = deconvolution_window(data.shape, weight.shape, **attrs)
    layer = _Convolution((dy, data, weight), _OUT_GRAD, _DATA, window, attrs["num_group"])
    return layer.prepared(layer_output_count(attrs, 3 + bool(bias)))
