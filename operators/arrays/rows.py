"""What MXNet's array operators share. Each is a *row* over a primitive.

A graph holds the primitive. The row keeps its name in decisions and plans, its storage rule, its
kernels and, where MXNet's differs from NumPy's, its gradient.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opswitch.dispatch.hooks import described
from opswitch.dispatch.operator import Operator, definition_of
from opswitch.operators.define import checks
from opswitch.operators.define.registration import call_of
from opswitch.operators.primitives.elementwise import (
    Function,
    Numbers,
    densified,
    numpy_elementwise,
)
from opswitch.registry.records import Call, Definition
from opswitch.storage import Tensor


def elementwise(function: Function, numbers: Numbers = ()) -> Call:
    return call_of(numpy_elementwise, function=function, numbers=numbers)


def with_primitives_gradient(*rows: Operator[..., Any]) -> None:
    """For rows of one input."""
    for row in rows:
        row.gradient(partial(_primitives_gradient, definition_of(row)))


def _primitives_gradient(
    row: Definition, dy: Tensor, y: Tensor, data: Tensor, /, **attrs: Any
) -> Sequence[Any]:
    call = row.as_primitive and row.as_primitive(described(data), **attrs)
    assert call and call.op.gradient
    found: Sequence[Any] = call.op.gradient(*map(densified, (dy, y, data)), **call.attrs)
    return found


def zero_becomes(row: Operator[..., Any], dtype: checks.DType, **attrs: Any) -> Any:
    """An element-wise row can run on a sparse array's stored values if this is zero."""
    with np.errstate(all="ignore"):
        return definition_of(row).body(np.zeros(1, dtype), **attrs)[0]
