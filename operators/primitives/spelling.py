"""The released operators that do what a call of a primitive does, and have kernels of their own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opswitch.dispatch.operator import Operator
from opswitch.operators import binary, scalar
from opswitch.operators.concat import concat
from opswitch.operators.primitives.elementwise import Function, Numbers, numpy_elementwise
from opswitch.operators.primitives.indexing import numpy_reshape
from opswitch.operators.primitives.joining import numpy_concatenate
from opswitch.operators.reshaping import reshape
from opswitch.operators.unary import TABLE
from opswitch.registry.records import Attrs, Definition
from opswitch.storage import Spec

_UNARY = {row.ufunc: row.op for row in TABLE.values()}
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


class Spelling(NamedTuple):
    op: Operator[..., Any]
    attrs: dict[str, Any]


def spelling(op: Definition, inputs: Sequence[Spec], attributes: Attrs) -> Spelling | None:
    """Another operator that gives the same values from the same inputs, if there is one."""
    if op.operator is numpy_elementwise:
        return _elementwise(inputs, attributes["function"], attributes["numbers"])
    if op.operator is numpy_concatenate:
        return Spelling(concat, {"dim": attributes["axis"], "num_args": None})
    if op.operator is numpy_reshape and not attributes["contiguous"] and inputs[0].size:
        return Spelling(reshape, {"shape": attributes["shape"], "reverse": False})
    return None


def _elementwise(inputs: Sequence[Spec], function: Function, numbers: Numbers) -> Spelling | None:
    if not inputs or any(each.dtype.kind == "c" for each in inputs):
        return None
    dtype, given = inputs[0].dtype, [_plain(number, inputs[0].dtype) for _, number in numbers]
    if not numbers and function in _BINARY:
        return Spelling(_BINARY[function][inputs[0].shape != inputs[1].shape], {})
    if function in _UNARY and dtype != np.float16:
        return Spelling(_UNARY[function], {})
    if not given or None in given:
        return None
    if function in _WITH_NUMBER:
        return Spelling(_WITH_NUMBER[function][numbers[0][0]], {"scalar": given[0]})
    is_range = [at for at, _ in numbers] == [1, 2] and dtype.kind == "f"
    if function is np.clip and is_range and given[0] <= given[1]:
        return Spelling(scalar.clip, {"a_min": given[0], "a_max": given[1]})
    return None


def _plain(number: Any, dtype: np.dtype[Any]) -> Any:
    """As a Python number, if that promotes an array of `dtype` in the same way."""
    if isinstance(number, np.generic) and number.dtype == dtype:
        number = number.item()
    return number if type(number) in (int, float) else None
