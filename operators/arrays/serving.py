"""The row that serves a call of a primitive: it gives the call its name, and has the kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opswitch.dispatch.operator import Operator
from opswitch.operators.arrays import binary, reductions, scalar
from opswitch.operators.arrays.concat import concat
from opswitch.operators.arrays.reshaping import reshape
from opswitch.operators.arrays.unary import TABLE
from opswitch.operators.define.registration import call_of
from opswitch.operators.primitives.elementwise import Function, Numbers, numpy_elementwise
from opswitch.operators.primitives.indexing import numpy_reshape
from opswitch.operators.primitives.joining import numpy_concatenate
from opswitch.operators.primitives.reduction import numpy_reduce
from opswitch.registry.records import Attrs, Call, Definition
from opswitch.runtime import special
from opswitch.storage import Spec

_UNARY = {row.key: row.op for row in TABLE.values()}
# For two arrays of one shape, and for two that broadcast.
_BINARY: dict[Function, tuple[Operator[..., Any], ...]] = {
    np.add: (binary.elemwise_add, binary.broadcast_add),
    np.subtract: (binary.elemwise_sub, binary.broadcast_sub),
    np.multiply: (binary.elemwise_mul, binary.broadcast_mul),
    np.divide: (binary.elemwise_div, binary.broadcast_div),
}
# For a number on the left, and for one on the right.
_WITH_NUMBER: dict[Function, tuple[Operator[..., Any], ...]] = {
    np.add: (scalar.plus_scalar, scalar.plus_scalar),
    np.subtract: (scalar.rminus_scalar, scalar.minus_scalar),
    np.multiply: (scalar.mul_scalar, scalar.mul_scalar),
    np.divide: (scalar.rdiv_scalar, scalar.div_scalar),
    np.maximum: (scalar.maximum_scalar, scalar.maximum_scalar),
    np.minimum: (scalar.minimum_scalar, scalar.minimum_scalar),
}


def row_for(op: Definition, inputs: Sequence[Spec], attributes: Attrs) -> Call | None:
    """One that gives the same values from the same inputs, if there is one."""
    if op.operator is numpy_elementwise:
        return _elementwise(inputs, attributes["function"], attributes["numbers"])
    if op.operator is numpy_concatenate:
        return call_of(concat, dim=attributes["axis"])
    if op.operator is numpy_reshape and not attributes["contiguous"] and inputs[0].size:
        return call_of(reshape, shape=attributes["shape"])
    if op.operator is numpy_reduce and attributes["function"] is np.add:
        is_plain = attributes["dtype"] is attributes["initial"] is None
        if is_plain and inputs[0].dtype.char in "fd":
            return call_of(reductions.sum, axis=attributes["axes"], keepdims=attributes["keepdims"])
    return None


def _elementwise(inputs: Sequence[Spec], function: Function, numbers: Numbers) -> Call | None:
    if not inputs or any(each.dtype.kind == "c" for each in inputs):
        return None
    dtype, given = inputs[0].dtype, [_plain(number, inputs[0].dtype) for _, number in numbers]
    if not numbers and function in _BINARY:
        return call_of(_BINARY[function][inputs[0].shape != inputs[1].shape])
    if special.key(function) in _UNARY and dtype != np.float16:
        return call_of(_UNARY[special.key(function)])
    if not given or None in given:
        return None
    if function in _WITH_NUMBER:
        return call_of(_WITH_NUMBER[function][numbers[0][0]], scalar=given[0])
    is_range = [at for at, _ in numbers] == [1, 2] and dtype.kind == "f"
    if function is np.clip and is_range and given[0] <= given[1]:
        return call_of(scalar.clip, a_min=given[0], a_max=given[1])
    return None


def _plain(number: Any, dtype: np.dtype[Any]) -> Any:
    """As a Python number, if that promotes an array of `dtype` in the same way."""
    if isinstance(number, np.generic) and number.dtype == dtype:
        number = number.item()
    return number if type(number) in (int, float) else None
