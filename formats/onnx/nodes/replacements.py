"""Nodes whose function bodies in the standard fail, or lose digits, on inputs that models have."""

import math
from typing import Any

import numpy as np

from opswitch.formats.onnx.nodes.shapes import padded
from opswitch.formats.onnx.nodes.table import Ints, in_dtype, replaces
from opswitch.operators.define import checks
from opswitch.operators.numpy.operands import along, grid_of
from opswitch.storage import Spec, Tensor
from opswitch.storage.lengths import larger
from opswitch.storage.spec import require_memory


@replaces("AffineGrid")
def _affine_grid(theta: Tensor, size: Ints, *, align_corners: int = 0) -> Tensor:
    """The body squeezes away a batch of one."""
    image, count = size[2:], len(size) - 2
    if count not in (2, 3) or theta.shape != (size[0], count, count + 1):
        raise ValueError(f"a theta of shape {theta.shape} does not fit the size {size}")
    require_memory(Spec((size[0], *image, count), theta.dtype))
    columns = theta.reshape(size[0], *[1] * count, count, count + 1)
    grid = columns[..., count]
    for axis, (pixels, length) in enumerate(zip(grid_of(image), image, strict=True)):
        # Of a single pixel between aligned corners, ONNX Runtime takes the last corner.
        from_last = 2 * (length - 1 - pixels).astype(theta.dtype)
        gap = from_last / larger(length - 1, 1) if align_corners else (from_last + 1) / length
        grid = grid + (1 - gap[..., None]) * columns[..., count - 1 - axis]
    return grid


@replaces("CenterCropPad")
def _center_crop_pad(x: Tensor, shape: Ints, *, axes: Any = None) -> Tensor:
    """The body takes no int32 shape."""
    margins = [(0, 0)] * x.ndim
    for axis, new in zip(range(x.ndim) if axes is None else axes, shape, strict=True):
        cut, added = larger(x.shape[axis] - new, 0), larger(new - x.shape[axis], 0)
        x = along(x, axis, slice(cut // 2, cut // 2 + new - added))
        margins[axis] = added // 2, added - added // 2
    return padded(x, margins)


def _centred_and_variance(x: Tensor, axes: Any) -> tuple[Tensor, Tensor]:
    """The bodies take the mean's square from the mean square, which can leave less than zero."""
    centred = x - x.mean(axes, keepdims=True)
    return centred, np.square(centred).mean(axes, keepdims=True)


def _group_norm(since: int) -> None:
    @replaces("GroupNormalization", since=since)
    def rule(
        x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5,
        stash_type: int = 1,
    ) -> Tensor:  # fmt: skip
        checks.rank("X", x, 2)
        if num_groups < 1 or x.shape[1] % num_groups:
            raise ValueError(f"{x.shape[1]} channels cannot be cut into {num_groups} groups")
        for name, vector in (("scale", scale), ("bias", bias)):
            count, unit = (x.shape[1], "channel") if since >= 21 else (num_groups, "group")
            checks.shape(name, vector, (count,), f"one value per {unit}")
        shape = x.shape[0], num_groups, x.shape[1] // num_groups, math.prod(x.shape[2:])
        groups = in_dtype(x, np.float64) if stash_type == 11 else x
        centred, variance = _centred_and_variance(groups.reshape(shape), (2, 3))
        scale, bias = (each.reshape(num_groups, -1, 1) for each in (scale, bias))
        result = centred * (scale / np.sqrt(variance + epsilon)) + bias
        return in_dtype(result, x.dtype).reshape(x.shape)


_group_norm(18)
_group_norm(21)


@replaces("MeanVarianceNormalization")
def _mean_variance_norm(x: Tensor, *, axes: Any = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    centred, variance = _centred_and_variance(x, axes or None)
    return centred / (np.sqrt(variance) + epsilon)


@replaces("Celu")
def _celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """The first body gives a number an axis."""
    return np.where(x < 0, alpha * np.expm1(x / alpha), x)


@replaces("Shrink")
def _shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    """The body rounds the attributes to the input's dtype, and negates them even if unsigned."""
    return in_dtype(np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)), x.dtype)
