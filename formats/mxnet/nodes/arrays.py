"""MXNet's array operators as operator calls, with MXNet's attributes and conventions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np

from opswitch.formats.mxnet.nodes.table import reads
from opswitch.operators.arrays import reductions, reshaping
from opswitch.operators.arrays.casting import with_dtype
from opswitch.operators.arrays.concat import PartCount
from opswitch.operators.define import checks
from opswitch.operators.define.checks import Finite, Positive
from opswitch.registry.hints import Must
from opswitch.storage import Spec, Tensor
from opswitch.storage.spec import require_memory

DTypeName = Literal[
    "float32", "float64", "float16", "bfloat16", "uint8", "int8", "int32", "int64", "bool"
]  # fmt: skip
_STORED_AS: dict[Any, str] = {"bfloat16": "float32"}
Axes = Sequence[int] | None
# 0 and -1 leave a length open. See unsized.py.
OpenLength = Annotated[int, Must("from -1 to 2**31 - 1", lambda n: -1 <= n < 2**31)]


def as_dtype(array: Tensor, dtype: checks.DType | str | None) -> Tensor:
    return array if dtype is None else with_dtype(array, np.dtype(_STORED_AS.get(dtype, dtype)))


def with_an_axis(array: Tensor) -> Tensor:
    """MXNet has no 0-d arrays, and gives shape (1,) in their place."""
    return array if array.ndim else reshaping.reshape(array, shape=1)


@reads("squeeze")
def squeeze(data: Tensor, *, axis: Axes = None) -> Tensor:
    return with_an_axis(reshaping.squeeze(data, axis=axis))


@reads(
    "_copy", "identity", "BlockGrad", "stop_gradient", "_CrossDeviceCopy", "MakeLoss", "make_loss"
)
def identity(data: Tensor) -> Tensor:
    return data


@reads("Cast", "cast")
def cast(data: Tensor, *, dtype: DTypeName) -> Tensor:
    return as_dtype(data, dtype)


@reads("amp_cast")
def amp_cast(data: Tensor, *, dtype: DTypeName) -> Tensor:
    return as_dtype(data, dtype) if data.dtype.kind == "f" else data


@reads("amp_multicast")
def amp_multicast(*data: Tensor, num_outputs: PartCount, cast_narrow: bool = False) -> Tensor:
    """Only float16 and float32 take part."""
    checks.implied("num_outputs", num_outputs, len(data))
    dtypes = sorted({each.dtype for each in data if each.dtype.char in "ef"}, reverse=cast_narrow)
    return tuple(as_dtype(each, dtypes[-1]) if each.dtype in dtypes else each for each in data)


@reads("Reshape", "reshape")
def reshape(
    data: Tensor,
    *,
    shape: Sequence[int] = (),
    reverse: bool = False,
    target_shape: Sequence[int] = (),
    keep_highest: bool = False,
) -> Tensor:
    if shape:
        return reshaping.reshape(data, shape=shape, reverse=reverse)
    # In the older spelling, 0 marks the length to infer.
    codes = [length or -1 for length in target_shape]
    return reshaping.reshape(data, shape=[0, *codes[1:]] if keep_highest else codes)


@reads("_full")
def full(*, shape: Sequence[OpenLength], value: float, dtype: DTypeName = "float32") -> Tensor:
    shape = [max(length, 1) for length in shape]
    require_memory(Spec(shape, np.float64))
    return as_dtype(np.full(shape or 1, value), dtype)


reads("_ones")(partial(full, value=1.0))
reads("_zeros")(partial(full, value=0.0))


@reads("_arange")
def arange(
    *,
    start: Finite,
    stop: Finite | None = None,
    step: Annotated[Finite, Must("not 0", bool)] = 1.0,
    repeat: Positive = 1,
    infer_range: bool = False,
    dtype: DTypeName = "float32",
) -> Tensor:
    if infer_range and stop is None:
        return as_dtype(np.array([start]), dtype)
    start, stop = (0.0, start) if stop is None else (start, stop)
    count = math.ceil(np.clip((stop - start) / step, 0, 2**62))
    require_memory(Spec((count, repeat), np.float64))
    if "int" in dtype:
        start, step = math.trunc(start), math.trunc(step)
    return as_dtype((float(start) + float(step) * np.arange(count)).repeat(repeat), dtype)


def reduce(
    op: Any, data: Tensor, *, axis: Axes = None, keepdims: bool = False, exclude: bool = False
) -> Tensor:
    """No axes mean all axes, with or without `exclude`, and the dtype never changes."""
    result = op(data, axis=axis or None, keepdims=keepdims, exclude=exclude)
    return with_an_axis(as_dtype(result, data.dtype))


for _name in ("max", "mean", "min", "prod", "sum"):
    reads(_name)(partial(reduce, getattr(reductions, _name)))


@reads("norm")
def norm(
    data: Tensor,
    *,
    ord: Literal[1, 2] = 2,
    axis: Axes = None,
    keepdims: bool = False,
    out_dtype: DTypeName | None = None,
) -> Tensor:
    result = reductions.norm(data, ord=ord, axis=axis or None, keepdims=keepdims)
    return with_an_axis(as_dtype(result, out_dtype))


@reads("argmax")
def argmax(data: Tensor, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    result = reductions.argmax(data, axis=axis, keepdims=keepdims)
    return with_an_axis(as_dtype(result, data.dtype))
