"""Pooling as ONNX nodes."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from opswitch.formats.onnx.writer.builder import (
    Builder,
    Rewritten,
    Wire,
    element_type,
    fixed_ints,
    writes,
)
from opswitch.formats.onnx.writer.reductions import reduced
from opswitch.operators.define.windows import Window
from opswitch.operators.nn.pooling import pooling, pooling_window
from opswitch.storage import Spec
from opswitch.storage.lengths import larger


@writes(pooling)
def _float_pooling(w: Builder, result: Spec, data: Wire, **attrs: Any) -> Any:
    """Engines' max pooling skips NaN, and starts above -inf. A network keeps it, for speed."""
    is_max = attrs["pool_type"] == "max"
    window = {name: x for name, x in attrs.items() if name not in ("pool_type", "p_value")}
    if is_max and attrs["global_pool"] and not np.can_cast(data.dtype, np.float32):
        return reduced(w, result, data, np.maximum, range(2, data.ndim))
    if is_max and data.dtype.itemsize == 8 and data.dtype.kind != "f":
        # Engines pool only floats, which cannot hold every such integer.
        return Rewritten(partial(_largest, pooling_window(data.shape, **window), result), [data])
    found = pooling_nodes(w, result, data, **attrs)
    if not is_max or data.dtype.kind != "f" or w.use.is_summed:
        return found
    x, single = w.cast(data, found.dtype), element_type(np.float32)
    low, nan = w.cast(-np.inf, x.dtype), w.cast(np.nan, x.dtype)
    # The kinds of value, in rising order: 0 for -inf, 1 for a number, 2 for NaN.
    ranks = w("Where", w("IsNaN", x), np.float32(2), w("Cast", w("Greater", x, low), to=single))
    floats = Wire(ranks, Spec(data.shape, np.float32))
    highest = pooling_nodes(w, Spec(result.shape, np.float32), floats, **attrs)
    name = w("Where", w("Equal", highest, np.float32(0)), low, found)
    return Wire(w("Where", w("Equal", highest, np.float32(2)), nan, name), found.spec)


def _largest(window: Window, result: Spec, x: Any) -> Any:
    widths = [
        (0, 0),
        (0, 0),
        *zip(window.pad, [larger(n, 0) for n in window.pad_after], strict=True),
    ]
    x = np.pad(x, widths, constant_values=np.iinfo(x.dtype).min)
    for axis, (kernel, step) in enumerate(zip(window.kernel, window.stride, strict=True), 2):
        parts = [slice(at, at + (result.shape[axis] - 1) * step + 1, step) for at in range(kernel)]
        x = reduce(np.maximum, [x[(*[slice(None)] * axis, part)] for part in parts])
    return x


def pooling_nodes(
    w: Builder, result: Spec, data: Wire, *, pool_type: str, p_value: Any, **attrs: Any
) -> Any:
    dtype = np.promote_types(result.dtype, np.float32)
    window, x = pooling_window(data.shape, **attrs), w.cast(data, dtype)
    is_max, with_padding = pool_type == "max", attrs["count_include_pad"] is not False
    convention = attrs["pooling_convention"]
    if attrs["global_pool"] and pool_type in ("max", "avg"):
        return Wire(
            w("GlobalMaxPool" if is_max else "GlobalAveragePool", x), Spec(result.shape, dtype)
        )
    if pool_type == "lp":
        powers = Wire(w("Pow", x, w.cast(p_value, dtype)), x.spec)
        sums = pooling_nodes(
            w, Spec(result.shape, dtype), powers, pool_type="sum", p_value=None, **attrs
        )
        return Rewritten(lambda s: np.sign(s) * np.abs(s) ** (1 / p_value), [sums])
    if attrs["global_pool"]:
        return Wire(w("ReduceSum", x, w.lengths(range(2, data.ndim))), Spec(result.shape, dtype))
    steps = {"kernel_shape": fixed_ints(window.kernel), "strides": fixed_ints(window.stride)}
    # ONNX leaves out a last window that starts past the image, and takes no padding that wide.
    slack = [k - p - (s if convention == "full" else 1) for _, _, k, s, _, p in window.axes()]
    if pool_type == "sum" or convention == "same" or min(slack) < 0:
        name = _pooled_with_own_padding(w, x, window, pool_type, with_padding, steps)
    else:
        options = {"pads": fixed_ints(window.pad * 2), "ceil_mode": int(convention == "full")}
        options |= {} if is_max else {"count_include_pad": int(with_padding)}
        name = w("MaxPool" if is_max else "AveragePool", x, **steps, **options)
    return Wire(name, Spec(result.shape, dtype))


def _pooled_with_own_padding(
    w: Builder, x: Wire, window: Window, pool_type: str, with_padding: bool, steps: Any
) -> str:
    def pooled(op_type: str, value: Any, before: Any, after: Any, fill: Any = 0) -> str:
        widths = w.lengths([0, 0, *before, 0, 0, *after])
        return w(op_type, w("Pad", value, widths, w.cast(fill, x.dtype)), **steps)

    after, size = [larger(reach, 0) for reach in window.pad_after], math.prod(window.kernel)
    if pool_type == "max":
        return pooled("MaxPool", x, window.pad, after, np.finfo(x.dtype).min)
    means = pooled("AveragePool", x, window.pad, after)
    if pool_type == "sum":
        return w("Mul", means, w.cast(size, x.dtype))
    counted = [pad * with_padding for pad in window.pad]
    image = [length + 2 * pad for length, pad in zip(window.image, counted, strict=True)]
    rest = [[a - b for a, b in zip(each, counted, strict=True)] for each in (window.pad, after)]
    shares = pooled("AveragePool", w.expand(w.cast(1, x.dtype), [1, 1, *image]), *rest)
    return w("Div", means, w("Max", shares, w.cast(1 / size, x.dtype)))
