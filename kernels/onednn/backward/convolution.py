"""The gradients of Convolution and Deconvolution, each from the primitives of a convolution."""

from typing import Any

from opswitch.kernels.onednn.backward.outputs import Output, bias_gradient, separately
from opswitch.kernels.onednn.convolution import filters, geometry
from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.kernel import launch, onednn_kernel
from opswitch.kernels.onednn.memory import any_layout, strided
from opswitch.kernels.onednn.operands import laid_out, packed, read, reorder, written
from opswitch.kernels.onednn.primitive import Descriptor, Primitive
from opswitch.operators.backward import backward_convolution, backward_deconvolution
from opswitch.operators.backward.parts import layer_output_count
from opswitch.operators.convolution import convolution_window, deconvolution_window
from opswitch.operators.windows import Window
from opswitch.registry.records import Function, Prepared
from opswitch.storage.errors import Unsupported
from opswitch.storage.layout import Array, aligned_bytes, channels_last
from opswitch.storage.magnitude import is_moderate
from opswitch.storage.spec import Spec

_OUT_GRAD, _DATA, _WEIGHT = range(3)
_OUTGROWS_THE_CACHE = 1 << 20


def _needs_blocked_layout(implementation: str, image: Spec, window: Window) -> bool:
    """Whether this code for the weights' gradient should get copies in oneDNN's own layout."""
    if implementation.startswith("jit_1x1"):
        # With channels last, it can gather the strided pixels past the end of its scratchpad.
        return max(window.stride) > 1
    # This one gains more than the copies cost.
    return implementation == "jit:avx2" and image.size >= _OUTGROWS_THE_CACHE


class _Convolution:
    """A convolution of `image` that gives `values`, which are positions among `specs`.

    A deconvolution is one read backwards: its `out_grad` is the image, and its data the values.
    """

    def __init__(
        self, specs: tuple[Spec, ...], image: int, values: int, window: Window, groups: int
    ) -> None:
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
        self.to_weights = Descriptor(
            "convolution_backward_weights", direct, *with_bias, self.forward
        )
        if _needs_blocked_layout(self.to_weights.implementation, specs[image], window):
            free = any_layout(specs[image].shape), weights, None, any_layout(specs[values].shape)
            hint = Descriptor("convolution_forward", C.forward_training, direct, *free, *steps)
            self.to_weights = Descriptor(
                "convolution_backward_weights", direct, *free, *steps, hint
            )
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

        def run(*arrays: Array) -> None:
            _require_moderate(arrays[_WEIGHT], "'weight'")
            convolve(*arrays)

        return run

    def weight_gradient(self) -> Function:
        image, values = (
            laid_out(at, self.specs[at], self.order, self.to_weights.memory(role))
            for at, role in ((self.image, Arg.SRC), (self.values, Arg.DIFF_DST))
        )
        chosen = self.to_weights.memory(Arg.DIFF_WEIGHTS)
        correlate = Primitive(
            self.to_weights, dict.fromkeys([Arg.SRC, Arg.DIFF_DST, Arg.DIFF_WEIGHTS])
        )
        unpack, order = reorder(chosen, self.filters.plain), self.filters.order

        def run(*arrays: Array) -> None:
            blocked, out = aligned_bytes(chosen.nbytes), arrays[-1]
            correlate(
                image.convert(arrays[image.source]), values.convert(arrays[values.source]), blocked
            )
            # The result is far smaller than the inputs, and shows any special value in them.
            _require_moderate(blocked.view(out.dtype), "the weight's gradient")
            unpack(blocked, out.transpose(order))

        return run

    def prepared(self, count: int) -> Prepared:
        outputs = [
            Output(self.data_gradient, self.order, self.to_data.implementation),
            Output(self.weight_gradient, self.filters.order, self.to_weights.implementation),
            bias_gradient(axis=1),
        ]
        return separately(outputs[:count])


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
