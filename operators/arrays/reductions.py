"""Reductions over axes.

`axis` is None for all axes, one axis or several, and `exclude` reduces the others instead. As in
NumPy, reducing all axes gives a 0-d array and `axis=()` reduces nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators.arrays import rows
from opswitch.operators.define import checks
from opswitch.operators.define.axes import (
    Axes,
    Axis,
    reduced_axes,
    reduced_count,
    reduced_shape,
    with_reduced_axes,
)
from opswitch.operators.define.checks import DType
from opswitch.operators.define.registration import built_in, call_of
from opswitch.operators.define.summation import euclidean_norm, total
from opswitch.operators.primitives.elementwise import densified
from opswitch.operators.primitives.reduction import numpy_reduce, repeated_along
from opswitch.registry.facts import Reads, reading
from opswitch.registry.modes import FCOMPUTE, FCOMPUTE_EX, DispatchMode, StorageQuery
from opswitch.registry.records import Call
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.runtime.errors import InvalidOption, InvalidValue
from opswitch.storage import Array, Spec, Tensor

Initial = int | float | None


def _reduce(
    function: Any, data: Array, axes: Axes, keep: bool, dtype: DType | None, initial: Initial
) -> Array:
    if initial is None:
        return np.asarray(function.reduce(data, axes, dtype, None, keep))
    return np.asarray(function.reduce(data, axes, dtype, None, keep, initial))


def _as_reduce(function: np.ufunc, data: Spec, *, axis: Axis, exclude: bool, **attrs: Any) -> Call:
    axes = reduced_axes(data.ndim, axis, exclude)
    return call_of(numpy_reduce, function=function, axes=axes, **attrs)


@built_in(as_primitive=partial(_as_reduce, np.add))
def sum(
    data: Tensor,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    exclude: bool = False,
    dtype: np.dtype[Any] | None = None,
    initial: Initial = None,
) -> Tensor:
    """The sum over `axis`, in `dtype` and starting from `initial`."""
    axes = reduced_axes(data.ndim, axis, exclude)
    if (data.dtype if dtype is None else dtype).char not in "ef":
        return _reduce(np.add, data, axes, keepdims, dtype, initial)
    result = total(data if dtype is None else data.astype(dtype, copy=False), axes, keepdims)
    return np.asarray(result if initial is None else result + initial)


@operator
def mean(
    data: Tensor,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    exclude: bool = False,
    dtype: np.dtype[Any] | None = None,
) -> Tensor:
    """The mean over `axis`, in `dtype`. The mean of nothing is NaN."""
    axes = reduced_axes(data.ndim, axis, exclude)
    wanted = checks.floating(data.dtype) if dtype is None else dtype
    if wanted.char in "ef":
        sums = total(data.astype(np.float32, copy=False), axes, keepdims)
    else:
        sums = _reduce(np.add, data, axes, keepdims, wanted, None)
    return np.asarray(sums / reduced_count(data.shape, axes), wanted)


@built_in(as_primitive=partial(_as_reduce, np.multiply))
def prod(
    data: Tensor,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    exclude: bool = False,
    dtype: np.dtype[Any] | None = None,
    initial: Initial = None,
) -> Tensor:
    """The product over `axis`, in `dtype` and starting from `initial`."""
    axes = reduced_axes(data.ndim, axis, exclude)
    return _reduce(np.multiply, data, axes, keepdims, dtype, initial)


@built_in(as_primitive=partial(_as_reduce, np.maximum))
def max(
    data: Tensor,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    exclude: bool = False,
    initial: Initial = None,
) -> Tensor:
    """The largest of `initial` and the values along `axis`, or NaN if any is NaN."""
    return _reduce(
        np.maximum, data, reduced_axes(data.ndim, axis, exclude), keepdims, None, initial
    )


@built_in(as_primitive=partial(_as_reduce, np.minimum))
def min(
    data: Tensor,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    exclude: bool = False,
    initial: Initial = None,
) -> Tensor:
    """The smallest of `initial` and the values along `axis`, or NaN if any is NaN."""
    return _reduce(
        np.minimum, data, reduced_axes(data.ndim, axis, exclude), keepdims, None, initial
    )


@operator
def norm(
    data: Tensor,
    *,
    ord: Literal[1, 2] = 2,
    axis: Axis = None,
    keepdims: bool = False,
    exclude: bool = False,
) -> Tensor:
    """The L1 or L2 norm of the values along `axis`, taken as one vector."""
    axes, values = reduced_axes(data.ndim, axis, exclude), checks.as_float(data)
    result = total(np.abs(values), axes) if ord == 1 else euclidean_norm(values, axes)
    shape = reduced_shape(data.shape, axes, keepdims)
    return np.asarray(result, checks.floating(data.dtype)).reshape(shape)


def _shape_rule(
    function: np.ufunc | None,
    data: Spec,
    *,
    axis: Axis,
    keepdims: bool,
    exclude: bool,
    dtype: DType | None = None,
    initial: Initial = None,
    ord: int = 2,
) -> Spec:
    """`function` is the ufunc that reduces, or None if the result is a float in any case."""
    checks.real(data=data)
    axes = reduced_axes(data.ndim, axis, exclude)
    shape = reduced_shape(data.shape, axes, keepdims)
    if function is None:
        return Spec(shape, checks.floating(data.dtype) if dtype is None else dtype)
    if function.identity is None and initial is None and not reduced_count(data.shape, axes):
        raise InvalidValue(
            f"'data' must have an element along the axes {axes}, unless 'initial' is given, "
            f"got shape {data.shape}"
        )
    one = np.ones(1, data.dtype)
    try:
        with np.errstate(all="ignore"):
            return Spec(shape, _reduce(function, one, (0,), False, dtype, initial).dtype)
    except (OverflowError, ValueError):
        result = _reduce(function, one, (0,), False, dtype, None).dtype
        raise InvalidOption(f"attribute 'initial' must fit in {result}, got {initial}") from None


def _linear_gradient(averages: bool) -> Callable[..., tuple[Tensor]]:
    @reading(Reads(inputs=False, result=False))
    def gradient(dy: Tensor, y: Tensor, data: Tensor, **attrs: Any) -> tuple[Tensor]:
        dy, axes = densified(dy), reduced_axes(data.ndim, attrs["axis"], attrs["exclude"])
        share = checks.as_float(dy) / (reduced_count(data.shape, axes) or 1) if averages else dy
        return (repeated_along(share, data.shape, axes),)

    return gradient


def _lined_up(dy: Tensor, y: Tensor, data: Tensor, attrs: Any) -> tuple[Tensor, Tensor, Tensor]:
    axes = reduced_axes(data.ndim, attrs["axis"], attrs["exclude"])
    dy, y = (with_reduced_axes(densified(each), data.shape, axes) for each in (dy, y))
    return dy, y, densified(data)


def _extreme_gradient(dy: Tensor, y: Tensor, data: Tensor, **attrs: Any) -> tuple[Tensor]:
    """Every element that ties gets the whole gradient, as in MXNet."""
    dy, y, data = _lined_up(dy, y, data, attrs)
    return (np.where(data == y, dy, 0),)


@checks.quiet
def _norm_gradient(dy: Tensor, y: Tensor, data: Tensor, **attrs: Any) -> tuple[Tensor]:
    """A norm of zero has the gradient zero."""
    dy, y, data = _lined_up(dy, y, data, attrs)
    x = checks.as_float(data)
    return (dy * (np.sign(x) if attrs["ord"] == 1 else x / np.where(y == 0, 1, y)),)


def _norm_rule(query: StorageQuery) -> DispatchMode:
    # oneDNN has only a slow reference implementation of norms.
    return FCOMPUTE if query.all_dense else FCOMPUTE_EX


_stays_sparse = onednn_rule(sparse=lambda query: FCOMPUTE_EX)

sum.gradient(_linear_gradient(averages=False))
mean.gradient(_linear_gradient(averages=True))
rows.with_primitives_gradient(prod)
max.gradient(_extreme_gradient)
min.gradient(_extreme_gradient)
norm.gradient(_norm_gradient)

for _op, _function, _rule in (
    (sum, np.add, _stays_sparse),
    (mean, None, _stays_sparse),
    (prod, np.multiply, onednn_rule()),
    (max, np.maximum, onednn_rule()),
    (min, np.minimum, onednn_rule()),
    (norm, None, _norm_rule),
):
    _op.infer_shape(partial(_shape_rule, _function))
    _op.infer_storage(_rule)
    _op.add_samples(
        Sample((3, 4)),
        Sample((2, 3, 5), axis=-1),
        Sample((2, 3, 4), axis=(2, 0), keepdims=True),
        Sample((2, 3, 4), axis=0, exclude=True),
    )

for _op in (sum, mean, norm):
    for _stype in ("csr", "row_sparse"):
        _op.add_samples(*(Sample(Uniform((5, 6), stype=_stype), axis=at) for at in (None, 0, 1)))
for _op in (sum, prod, max, min):
    _op.add_samples(Sample((3, 4), axis=1, initial=0.5))
norm.add_samples(Sample((3, 4), ord=1, axis=1))


def summed_for(operand: Tensor, gradient: Tensor) -> Tensor:
    """The gradient summed over the axes along which `operand` was broadcast."""
    if added := gradient.ndim - operand.ndim:
        gradient = sum(gradient, axis=tuple(range(added)))
    stretched = tuple(at for at, length in enumerate(operand.shape) if length != gradient.shape[at])
    return sum(gradient, axis=stretched, keepdims=True) if stretched else gradient


@operator
def argmax(data: Tensor, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The int64 position of the first largest value along `axis`, or in the flattened array."""
    return np.asarray(data.argmax(axis, keepdims=keepdims), np.int64)


@argmax.infer_shape
def _argmax_shape(data: Spec, *, axis: int | None, keepdims: bool) -> Spec:
    checks.real(data=data)
    axes = reduced_axes(data.ndim, axis, False)
    if not reduced_count(data.shape, axes):
        raise InvalidValue(f"'data' must have a value along axis={axis}, got shape {data.shape}")
    return Spec(reduced_shape(data.shape, axes, keepdims), np.int64)


argmax.add_samples(Sample((3, 4)), Sample((2, 3, 4), axis=1, keepdims=True))
