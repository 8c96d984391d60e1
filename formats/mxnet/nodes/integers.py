"""Integers in checkpoints. MXNet's arithmetic keeps their dtype, where NumPy's gives floats."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opswitch.formats.mxnet.nodes import arrays
from opswitch.formats.mxnet.nodes.table import reads
from opswitch.operators.arrays import binary, power, scalar, unary
from opswitch.registry.records import Function
from opswitch.storage import Tensor


def _truncated(result: Tensor, *inputs: Tensor) -> Tensor:
    dtypes = {each.dtype for each in inputs}
    is_whole = len(dtypes) == 1 and inputs[0].dtype.kind in "iu"
    return arrays.as_dtype(result, inputs[0].dtype) if is_whole else result


def _unary(op: Function, data: Tensor) -> Tensor:
    # NumPy would compute a function of small integers in float16.
    is_small = data.dtype.kind in "iu" and data.dtype.itemsize < 4
    return _truncated(op(arrays.as_dtype(data, "int32") if is_small else data), data)


def _binary(op: Function, lhs: Tensor, rhs: Tensor) -> Tensor:
    return _truncated(op(lhs, rhs), lhs, rhs)


@reads("clip")
def _clip(data: Tensor, *, a_min: int | float, a_max: int | float) -> Tensor:
    return _truncated(scalar.clip(data, a_min=a_min, a_max=a_max), data)


def _with_scalar(op: Function, data: Tensor, *, scalar: int | float, is_int: bool = True) -> Tensor:
    if data.dtype.kind not in "iu":
        return op(data, scalar=scalar)
    if not is_int or not abs(scalar) < 2**63:
        return op(arrays.as_dtype(data, "float64"), scalar=scalar)
    return _truncated(op(data, scalar=np.array(int(scalar)).astype(data.dtype).item()), data)


def _adapted(adapt: Callable[..., Tensor], *ops: Any) -> None:
    for op in ops:
        reads(op.name)(partial(adapt, op))


_adapted(_unary, *(row.op for row in unary.TABLE.values()))
_adapted(_binary, binary.elemwise_div, binary.broadcast_div, power.broadcast_power)
_adapted(_with_scalar, *scalar.SHIFTS, scalar.mul_scalar, scalar.div_scalar, scalar.rdiv_scalar)
_adapted(_with_scalar, scalar.maximum_scalar, scalar.minimum_scalar)
_adapted(_with_scalar, power.power_scalar, power.rpower_scalar)
