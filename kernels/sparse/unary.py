"""Element-wise functions of one sparse input: they run on its stored values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opswitch.dispatch.operator import definition_of
from opswitch.kernels.sparse.kernel import SPARSE, sparse_kernel
from opswitch.kernels.sparse.structure import values_of, with_values
from opswitch.operators import scalar as scalars
from opswitch.operators.unary import TABLE
from opswitch.storage import Array, Tensor
from opswitch.storage.casts import add_into


def _on_values(function: Callable[..., Array], data: Tensor, **attributes: Any) -> Tensor:
    return with_values(data, function(values_of(data), **attributes))


def _shifted(
    function: Callable[..., Array], combine: np.ufunc, data: Tensor, *, scalar: float
) -> Tensor:
    if scalar == 0:
        return _on_values(function, data, scalar=scalar)
    result = np.full(data.shape, function(np.zeros((), data.dtype), scalar=scalar))
    add_into(result, data, combine)
    return result


for _row in TABLE.values():
    if _row.keeps_zero:
        # The operator and not its body, so that the values reach MKL.
        sparse_kernel(_row.op, SPARSE)(partial(_on_values, _row.op))

for _op, _combine in (
    (scalars.plus_scalar, np.add),
    (scalars.minus_scalar, np.add),
    (scalars.rminus_scalar, np.subtract),
):
    sparse_kernel(_op, SPARSE)(partial(_shifted, definition_of(_op).body, _combine))
