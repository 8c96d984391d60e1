"""The operators in which the gradients of the reductions are written."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators import checks
from opswitch.operators.summation import Axes
from opswitch.registry.hints import Must
from opswitch.registry.samples import Sample, Uniform
from opswitch.runtime.errors import InvalidOption, InvalidValue
from opswitch.storage import Array, Shape, Spec, Tensor


def _with_kept_axes(reduced: Array, shape: Sequence[int], axes: Sequence[int]) -> Array:
    return reduced.reshape([1 if axis in axes else length for axis, length in enumerate(shape)])


def _check_reduced(shape: Shape, axes: Axes, **reduced: Spec) -> None:
    if list(axes) != [axis for axis in range(len(shape)) if axis in axes]:
        raise InvalidOption(f"attribute 'axes' must be rising axes of shape {shape}, got {axes}")
    checks.real(**reduced)
    size = math.prod(length for axis, length in enumerate(shape) if axis not in axes)
    for name, spec in reduced.items():
        if spec.size != size:
            raise InvalidValue(f"{name!r} must have {size} elements, got shape {spec.shape}")


@operator(name="_backward_sum")
def backward_sum(
    out_grad: Tensor,
    *,
    shape: Sequence[int],
    axes: Sequence[int],
    dtype: np.dtype[Any],
    divisor: Annotated[int, Must("from 1 to 2**63 - 1", lambda n: 0 < n < 2**63)] = 1,
) -> Tensor:
    """The gradient of a sum or a mean: `out_grad / divisor`, repeated along `axes` of `shape`."""
    share = _with_kept_axes(checks.as_float(out_grad), shape, axes) / divisor
    return np.full(shape, share, dtype)


@backward_sum.infer_shape
def _sum_shape(out_grad: Spec, *, shape: Shape, axes: Axes, dtype: checks.DType, **_: int) -> Spec:
    _check_reduced(shape, axes, out_grad=out_grad)
    return Spec(shape, dtype)


@backward_sum.gradient
def _sum_gradient(
    dy: Tensor, y: Tensor, out_grad: Tensor, *, axes: Axes, divisor: int, **_: Any
) -> Any:
    return ((dy.sum(axes) / divisor).reshape(out_grad.shape),)


backward_sum.add_samples(Sample((3,), shape=(3, 4), axes=(1,), dtype="float64", divisor=4))


def _products_of_the_others(data: Array, axes: Sequence[int]) -> Array:
    """Dividing the whole product by each element would fail at zeros, and where it underflows."""
    last = range(-len(axes), 0)
    moved = np.moveaxis(data, axes, last)
    rows = moved.reshape(-1, math.prod(data.shape[axis] for axis in axes))
    others = np.ones_like(rows)
    np.cumprod(rows[:, :-1], axis=1, out=others[:, 1:])
    others[:, :-1] *= np.cumprod(rows[:, :0:-1], axis=1)[:, ::-1]
    return np.moveaxis(others.reshape(moved.shape), last, axes)


@operator(name="_backward_reduce")
@checks.quiet
def backward_reduce(
    out_grad: Tensor,
    data: Tensor,
    output: Tensor,
    *,
    function: Literal["extreme", "prod", "l1", "l2"],
    axes: Sequence[int],
    initial: float | None = None,
) -> Tensor:
    """The gradient of the reduction that made `output` from `data`.

    Every element that ties for a maximum or minimum gets the whole gradient, as in MXNet. A norm of
    zero has the gradient zero.
    """
    x, dtype = checks.as_float(data), checks.floating(data.dtype)
    dy, y = (_with_kept_axes(each, data.shape, axes) for each in (out_grad, output))
    if not data.size:
        return np.zeros(data.shape, dtype)
    if function == "extreme":
        return np.where(data == y, dy, 0).astype(dtype, copy=False)
    if function == "prod":
        slope = _products_of_the_others(x, axes) * (1 if initial is None else initial)
    else:
        slope = np.sign(x) if function == "l1" else x / np.where(y == 0, 1, y)
    return (dy * slope).astype(dtype, copy=False)


@backward_reduce.infer_shape
def _reduce_shape(out_grad: Spec, data: Spec, output: Spec, *, axes: Axes, **_: Any) -> Spec:
    checks.real(data=data)
    _check_reduced(data.shape, axes, out_grad=out_grad, output=output)
    return Spec(data.shape, checks.floating(data.dtype))


backward_reduce.add_samples(Sample((3,), (3, 4), Uniform((3,), 1, 2), function="l2", axes=(1,)))
