"""Convolution and Deconvolution. Images are channels-last, so a result feeds the next as it is."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from attrs import evolve

from opswitch.kernels.onednn.costs import convolution_cost
from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.kernel import (
    adapted,
    launch,
    onednn_kernel,
    other_implementations,
    require_size,
)
from opswitch.kernels.onednn.memory import MemoryDesc, any_layout, strided
from opswitch.kernels.onednn.operands import Operand, packed, read, written
from opswitch.kernels.onednn.padding import ExplicitPadding, has_wide_padding
from opswitch.kernels.onednn.primitive import Descriptor, PostOp
from opswitch.operators.define.windows import Window
from opswitch.operators.nn.convolution import (
    convolution,
    convolution_window,
    deconvolution,
    deconvolution_window,
)
from opswitch.operators.nn.fully_connected import linear_bound
from opswitch.registry.facts import Bound
from opswitch.registry.records import Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Order, Shape, Spec
from opswitch.storage.layout import channels_last

# Larger steps overflow the 32-bit offsets of oneDNN's generated code.
_MAX_STEP = 1 << 12
# Well short of float32's largest.
_SAFE_SUM = 1e34


class Filters(NamedTuple):
    """Weights as oneDNN numbers their axes: ([groups,] outputs, inputs, *kernel)."""

    dims: Shape
    plain: MemoryDesc
    order: Order


def filters(weight: Spec, groups: int, transposed: bool = False) -> Filters:
    """`transposed` is for a deconvolution, whose weights have the inputs first."""
    first, second, *kernel = weight.shape
    dims = [groups, first // groups, second, *kernel]
    order = weight.order if groups == 1 else tuple(range(weight.ndim))
    grouped = [0, *(axis + 1 for axis in order)]
    if transposed:
        dims[1], dims[2] = dims[2], dims[1]
        grouped = [{1: 2, 2: 1}.get(axis, axis) for axis in grouped]
    if groups == 1:
        dims, grouped = dims[1:], [axis - 1 for axis in grouped[1:]]
    return Filters(tuple(dims), strided(tuple(dims), tuple(grouped), weight.dtype), order)


def geometry(window: Window) -> tuple[Shape, Shape, Shape, Shape]:
    """oneDNN's strides, dilations (counted from 0) and padding before and after."""
    if max(*window.stride, *window.dilate) > _MAX_STEP:
        raise Unsupported(f"takes strides and dilations up to {_MAX_STEP}")
    if has_wide_padding(window):
        raise Unsupported("a window lies wholly in the padding")
    after = tuple(max(reach, 0) for reach in window.pad_after)
    return window.stride, tuple(gap - 1 for gap in window.dilate), window.pad, after


def prepare_convolution(
    data: Spec,
    weight: Spec,
    bias: Spec | None,
    window: Window,
    groups: int,
    transposed: bool = False,
    post_ops: Sequence[PostOp] = (),
    extra: Mapping[int, Operand] | None = None,
) -> Prepared:
    order, weights = channels_last(data.ndim), filters(weight, groups, transposed)
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    if has_wide_padding(window):
        padding = ExplicitPadding(window)
        source = data if transposed else padding.spec(data)
        inner = prepare_convolution(
            source, weight, bias, padding.window, groups, transposed, post_ops, extra
        )
        wrapped = padding.cropping(inner) if transposed else padding.reading(inner, 0)
        return adapted(wrapped, partial(evolve, needs_moderate=(1,)))
    result = (data.shape[0], channels, *(window.image if transposed else window.positions))
    require_size(result)
    describe = partial(
        Descriptor,
        "deconvolution_forward" if transposed else "convolution_forward",
        C.forward_inference,
        C.deconvolution_direct if transposed else C.convolution_direct,
        strided(data.shape, order),
        any_layout(weights.dims),
        bias and strided(bias.shape),
        strided(result, order),
        *geometry(window),
        post_ops=post_ops,
    )

    def prepare(descriptor: Descriptor) -> Prepared:
        if descriptor.implementation == "jit_dw:sse41" and "sum" in dict(post_ops):
            raise Unsupported("its SSE4.1 code for a depthwise sum crashes on unaligned pixels")
        layout = descriptor.memory(Arg.WEIGHTS)
        operands = {
            Arg.SRC: read(0, data, order),
            Arg.WEIGHTS: packed(1, weight, weights.plain, weights.order, layout),
            Arg.DST: written(order),
            **(extra or {}),
        }
        if bias:
            operands[Arg.BIAS] = read(2, bias)
        # Some implementations multiply the padding's zeros by the weights, and 0 * inf is NaN.
        return launch(descriptor, operands, order, (1,) if any(window.pad) or transposed else ())

    # gemm is slower, and lets threads fall asleep, which the next step would pay for.
    candidates = partial(other_implementations, describe, prepare, hopeless=["gemm"])
    return evolve(prepare(describe()), candidates=candidates)


def cannot_overflow(data: Bound, weight: Bound, *terms: Bound, **attrs: Any) -> bool:
    """A linear layer wants moderate inputs only so that its sums stay finite. GELU wants more."""
    return attrs.get("act") != "gelu" and linear_bound(data, weight, *terms) < _SAFE_SUM


@onednn_kernel(convolution, tolerates=cannot_overflow, cost=convolution_cost)
def _convolution(data: Spec, weight: Spec, bias: Spec | None, **attrs: Any) -> Prepared:
    window = convolution_window(data.shape, weight.shape, **attrs)
    return prepare_convolution(data, weight, bias, window, attrs["num_group"])


@onednn_kernel(deconvolution, cost=convolution_cost)
def _deconvolution(data: Spec, weight: Spec, bias: Spec | None, **attrs: Any) -> Prepared:
    window = deconvolution_window(data.shape, weight.shape, **attrs)
    return prepare_convolution(data, weight, bias, window, attrs["num_group"], transposed=True)
