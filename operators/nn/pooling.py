"""Pooling, in one to three spatial dimensions."""

import functools
import math
from typing import Any, Literal

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators.define import backward, checks
from opswitch.operators.define.checks import Positive
from opswitch.operators.define.windows import Margins, Steps, Window, per_axis, slide
from opswitch.registry.facts import Bound
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidOption, InvalidValue
from opswitch.storage import Array, Shape, Spec, Tensor

PoolType = Literal["max", "avg", "sum", "lp"]
Convention = Literal["valid", "full", "same"]


@operator(name="Pooling")
@checks.quiet
def pooling(
    data: Tensor,
    *,
    kernel: Margins = (),
    pool_type: PoolType = "max",
    global_pool: bool = False,
    pooling_convention: Convention = "valid",
    stride: Steps = (),
    pad: Margins = (),
    p_value: Positive | None = None,
    count_include_pad: bool | None = True,
) -> Tensor:
    """Reduce each window of `data` (batch, channels, *spatial) to one value.

    "valid" keeps the windows that fit, "full" adds one that hangs over the end, and "same" gives
    ceil(length / stride) of them. `global_pool` takes the whole image as the window. "lp" is the
    `p_value`-th root of the sum of `p_value`-th powers.
    """
    window = pooling_window(
        data.shape, kernel=kernel, stride=stride, pad=pad, global_pool=global_pool,
        pooling_convention=pooling_convention,
    )  # fmt: skip
    if pool_type == "max":
        return window_maxima(data, window)
    if pool_type == "sum":
        result = window_sums(checks.widened(data), window)
    elif pool_type == "avg":
        counts = window_sizes(window, count_include_pad is not False)
        result = window_sums(checks.as_float(data), window) / np.maximum(counts, 1)
    else:
        assert p_value is not None
        result = window_norms(checks.as_float(data), window, p_value)
    return result.astype(_result_dtype(data.dtype, pool_type), copy=False)


def is_global(window: Window) -> bool:
    return window.kernel == window.image and not any(window.pad) and max(window.positions) == 1


def window_sums(data: Array, window: Window) -> Array:
    if is_global(window):
        precise = np.float64 if data.dtype == np.float32 else data.dtype
        total: Array = data.sum(tuple(range(2, data.ndim)), precise, keepdims=True)
        return total
    result = np.zeros((*data.shape[:2], *window.positions), window.accumulator(data))
    for _, in_image, at_positions in window.taps():
        result[at_positions] += data[in_image]
    return result


def window_norms(data: Array, window: Window, power: int) -> Array:
    sums = window_sums(data**power, window)
    norms: Array = np.sign(sums) * np.abs(sums) ** (1 / power)
    return norms


def window_maxima(data: Array, window: Window) -> Array:
    if is_global(window):
        largest: Array = data.max(tuple(range(2, data.ndim)), keepdims=True)
        return largest
    is_float = data.dtype.kind == "f"
    lowest = np.finfo(data.dtype).min if is_float else np.iinfo(data.dtype).min
    result = np.empty_like(data, shape=(*data.shape[:2], *window.positions))
    # A window that lies wholly in the padding gives the lowest finite number, as in MXNet.
    result[...] = np.where(window_sizes(window, False) > 0, -np.inf, lowest) if is_float else lowest
    for _, in_image, at_positions in window.taps():
        np.maximum(result[at_positions], data[in_image], out=result[at_positions])
    return result


def window_sizes(window: Window, with_padding: bool) -> Array:
    """How many elements each window averages. What hangs over the padding never counts."""
    lengths = []
    for image, positions, kernel, stride, _, pad in window.axes():
        margin = pad if with_padding else 0
        start = np.arange(positions) * stride - pad
        covered = np.minimum(start + kernel, image + margin) - np.maximum(start, -margin)
        lengths.append(np.maximum(covered, 0).astype(np.float32))
    sizes: Array = functools.reduce(np.multiply.outer, lengths)
    return sizes


def pooling_window(
    data: Shape,
    *,
    kernel: Margins,
    stride: Steps,
    pad: Margins,
    global_pool: bool,
    pooling_convention: str,
    **_: Any,
) -> Window:
    image = data[2:]
    ones, zeros = (1,) * len(image), (0,) * len(image)
    if 0 in image:
        raise InvalidValue(f"'data' must have spatial axes of at least 1, got shape {data}")
    if global_pool:
        return Window(image, ones, image, ones, ones, zeros)
    lengths = per_axis("kernel", kernel, len(image), 0)
    if 0 in lengths:
        raise InvalidOption(
            f"attribute 'kernel' must have {len(image)} entries of 1 or more unless "
            f"global_pool=True, got {kernel}"
        )
    strides = per_axis("stride", stride, len(image), 1)
    if pooling_convention != "same":
        pads = per_axis("pad", pad, len(image), 0)
        return slide(image, lengths, strides, ones, pads, round_up=pooling_convention == "full")
    if np.any(pad):
        raise InvalidOption(f"attribute 'pad' must be 0 with pooling_convention='same', got {pad}")
    positions = tuple(-(-length // step) for length, step in zip(image, strides, strict=True))
    return Window(image, positions, lengths, strides, ones, zeros)


def _result_dtype(dtype: checks.DType, pool_type: str) -> checks.DType:
    return dtype if pool_type in ("max", "sum") else checks.floating(dtype)


@pooling.infer_shape
def pooling_shape(data: Spec, *, pool_type: str, p_value: int | None, **geometry: Any) -> Spec:
    checks.numbers(data=data)
    checks.rank("data", data, 3, 5, "batch, channels, and 1 to 3 spatial")
    if pool_type == "lp" and p_value is None:
        raise InvalidOption("attribute 'p_value' must be 1 or more for pool_type='lp', got None")
    window = pooling_window(data.shape, **geometry)
    return Spec((*data.shape[:2], *window.positions), _result_dtype(data.dtype, pool_type))


def covers_the_image(data: Shape, **attrs: Any) -> bool:
    """Whether every window holds an element. One that lies wholly in the padding gives -3e38."""
    return all(
        kernel > pad and (positions - 1) * stride - pad < image
        for image, positions, kernel, stride, _, pad in pooling_window(data, **attrs).axes()
    )


@pooling.infer_bound
def _pooling_bound(data: Bound, *, pool_type: str, **attrs: Any) -> float:
    assert data.spec is not None
    is_bounded = pool_type in ("max", "avg") and covers_the_image(data.spec.shape, **attrs)
    return data if is_bounded else math.inf


pooling_rule = onednn_rule(lambda given: given["pool_type"] in ("max", "avg"))
pooling.infer_storage(pooling_rule)
pooling.add_samples(
    Sample((2, 3, 5, 6), kernel=(3, 2), stride=2, pad=(1, 0)),
    Sample((1, 2, 9), kernel=7, stride=3, pad=3, pool_type="avg", pooling_convention="full"),
    Sample((1, 2, 4, 4), kernel=3, pad=1, pool_type="avg", count_include_pad=False),
    Sample((2, 3, 2, 3, 2), pool_type="avg", global_pool=True),
    Sample((2, 2, 3, 2), global_pool=True),
    Sample((1, 2, 4, 4), kernel=2, pool_type="sum"),
    Sample((1, 2, 6), kernel=3, stride=2, pool_type="lp", p_value=2),
)


@backward.operator_for(pooling)
def backward_pooling(out_grad: Tensor, data: Tensor, **attrs: Any) -> Tensor:
    """The gradient of Pooling's data. Of equal maxima, or of NaNs, a window's first gets it."""
    window = pooling_window(data.shape, **attrs)
    pool_type, p_value = attrs["pool_type"], attrs["p_value"]
    dy, x = checks.as_float(out_grad), checks.as_float(data)
    if pool_type == "max":
        result = _to_first_maxima(dy, x, window)
    elif pool_type == "avg":
        counts = window_sizes(window, attrs["count_include_pad"] is not False)
        result = _spread(dy / np.maximum(counts, 1), x, window)
    elif pool_type == "sum" or p_value == 1:
        result = _spread(dy, x, window)
    else:
        powers = window_norms(x, window, p_value) ** (p_value - 1)
        shares = np.divide(dy, powers, out=np.zeros_like(powers), where=powers != 0)
        result = _spread(shares, x, window) * x ** (p_value - 1)
    return backward.as_gradient(result, data)


def _spread(values: Array, image: Array, window: Window) -> Array:
    """For each element of the image, the sum of the values of the windows that cover it."""
    if is_global(window):
        return np.full_like(image, values)
    result = np.zeros_like(image, window.accumulator(image))
    for _, in_image, at_positions in window.taps():
        result[in_image] += values[at_positions]
    return result


def _to_first_maxima(values: Array, image: Array, window: Window) -> Array:
    if is_global(window):
        rows = image.reshape(*image.shape[:2], math.prod(window.image))
        chosen = np.arange(rows.shape[2]) == rows.argmax(2, keepdims=True)
        return np.where(chosen.reshape(image.shape), values, 0)
    result, maxima = np.zeros_like(image, window.accumulator(image)), window_maxima(image, window)
    unclaimed = np.ones_like(maxima, bool)
    for _, in_image, at_positions in window.taps():
        reads = image[in_image]
        chosen = unclaimed[at_positions] & ((reads == maxima[at_positions]) | np.isnan(reads))
        result[in_image] += np.where(chosen, values[at_positions], 0)
        unclaimed[at_positions] &= ~chosen
    return result


@backward_pooling.infer_shape
def _backward_shape(out_grad: Spec, data: Spec, **attrs: Any) -> Spec:
    backward.check_out_grad(out_grad, pooling_shape(data, **attrs))
    return backward.gradient_spec(data)


pooling.gradient(lambda dy, y, data, **attrs: (backward_pooling(dy, data, **attrs),))
backward_pooling.infer_storage(pooling_rule)
backward_pooling.add_samples(
    Sample((2, 3, 3, 3), (2, 3, 5, 6), kernel=(3, 2), stride=2, pad=(1, 0)),
    Sample(
        (1, 2, 4), (1, 2, 9), kernel=7, stride=3, pad=3, pool_type="avg", pooling_convention="full"
    ),
    Sample((2, 3, 1, 1, 1), (2, 3, 2, 3, 2), pool_type="avg", global_pool=True),
    Sample((1, 2, 2), (1, 2, 6), kernel=3, stride=2, pool_type="lp", p_value=2),
)
