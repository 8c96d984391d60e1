"""Operators that read or change a shape, written so that a trace can leave its lengths free."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated

import numpy as np

from opswitch.formats.mxnet.nodes.arrays import DTypeName, as_dtype
from opswitch.formats.mxnet.nodes.table import replaceable
from opswitch.graph.tracing.lowering.subscripts import as_stored
from opswitch.operators.arrays.concat import slice_channel
from opswitch.operators.arrays.repeating import Length
from opswitch.operators.arrays.reshaping import squeeze
from opswitch.operators.define import checks
from opswitch.operators.define.checks import Finite, Positive
from opswitch.operators.numpy.operands import along, arange
from opswitch.registry.hints import Must
from opswitch.storage import Spec, Tensor
from opswitch.storage.spec import require_memory

_INT64 = np.dtype(np.int64)


@replaceable("_eye")
def _eye(*, N: Positive, M: Length = 0, k: int = 0, dtype: DTypeName = "float32") -> Tensor:
    require_memory(Spec((N, M or N), np.float64))
    return as_dtype(np.eye(N, M or N, k), dtype)


@replaceable("_linspace")
def _linspace(
    *,
    start: Finite,
    stop: Finite,
    num: Positive,
    endpoint: bool = True,
    dtype: DTypeName = "float32",
) -> Tensor:
    require_memory(Spec((num,), np.float64))
    return as_dtype(np.linspace(start, stop, num, endpoint), dtype)


@replaceable("shape_array")
def _shape_array(data: Tensor) -> Tensor:
    checks.rank("data", data, 1)
    return np.stack([as_stored(length, _INT64) for length in data.shape])


@replaceable("size_array")
def _size_array(data: Tensor) -> Tensor:
    return as_stored(data.size, _INT64)[None]


@replaceable("_contrib_arange_like")
def arange_like(
    data: Tensor,
    *,
    start: Finite = 0.0,
    step: Finite = 1.0,
    repeat: Positive = 1,
    axis: int | None = None,
) -> Tensor:
    shape = data.shape if axis is None else (data.shape[checks.axis("axis", axis, data.ndim)],)
    counts = arange(math.prod(shape)).reshape(shape)
    if data.dtype.kind != "f":
        start, step = math.trunc(start), math.trunc(step)
    return as_dtype((counts if repeat == 1 else counts // repeat) * step + start, data.dtype)


@replaceable("_split_v2", outputs=lambda attrs: attrs["sections"] or len(attrs["indices"]))
def _split(
    data: Tensor,
    *,
    indices: Sequence[int] = (),
    axis: int = 1,
    squeeze_axis: bool = False,
    sections: Annotated[int, Must("from 0 to 2**16", lambda n: 0 <= n <= 2**16)] = 0,
) -> Tensor:
    """`indices` are where the parts start, so the first is 0."""
    if sections:
        return slice_channel(data, num_outputs=sections, axis=axis, squeeze_axis=squeeze_axis)
    checks.axis("axis", axis, data.ndim)
    parts = [along(data, axis, slice(*ends)) for ends in pairwise((*indices, None))]
    return tuple(squeeze(each, axis=axis) if squeeze_axis else each for each in parts)
