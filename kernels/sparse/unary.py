"""Element-wise functions of one sparse input: they run on its stored values."""

from functools import partial
from typing import Any

import numpy as np

from opswitch.dispatch.operator import Operator, definition_of
from opswitch.kernels.sparse.kernel import SPARSE, sparse_kernel
from opswitch.operators.arrays import rows
from opswitch.operators.arrays import scalar as scalars
from opswitch.operators.arrays.unary import TABLE
from opswitch.storage import Spec, Tensor
from opswitch.storage.casts import add_into
from opswitch.storage.stored import map_stored


def moves_zero(op: Operator[..., Any], data: Spec, **attrs: Any) -> str | None:
    at_zero = rows.zero_becomes(op, data.dtype, **attrs)
    return f"it does not keep zero at zero: it gives {at_zero} there" if at_zero else None


def _with_numbers(op: Operator[..., Any], data: Tensor, **attrs: Any) -> Tensor:
    return map_stored(partial(definition_of(op).body, **attrs), data)


def _shifted(op: Operator[..., Any], data: Tensor, *, scalar: float) -> Tensor:
    if scalar == 0:
        return _with_numbers(op, data, scalar=scalar)
    result = np.full(data.shape, rows.zero_becomes(op, data.dtype, scalar=scalar))
    add_into(result, data, np.subtract if op is scalars.rminus_scalar else np.add)
    return result


for _row in TABLE.values():
    if _row.keeps_zero:
        # The operator and not its body, so that the values reach MKL.
        sparse_kernel(_row.op, SPARSE)(partial(map_stored, _row.op))
for _op in scalars.MAY_KEEP_ZERO:
    sparse_kernel(_op, SPARSE, unless=partial(moves_zero, _op))(partial(_with_numbers, _op))
for _op in scalars.SHIFTS:
    sparse_kernel(_op, SPARSE)(partial(_shifted, _op))
