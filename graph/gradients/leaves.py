"""Telling apart the leaves among the arguments and the results of a differentiated function."""

from typing import Any

import attrs
import numpy as np

from opswitch.dispatch.hooks import described
from opswitch.graph.gradients.backward import ValueId, usable
from opswitch.graph.gradients.tape import is_differentiable
from opswitch.graph.tracing.known import KnownArray
from opswitch.graph.tracing.sandbox.classes import plain_class
from opswitch.graph.tracing.stand_ins import is_stand_in, operand
from opswitch.graph.tracing.values import Value
from opswitch.runtime import sparse
from opswitch.storage import Spec
from opswitch.storage.row_sparse import RowSparse
from opswitch.storage.tensors import is_dense_array


@attrs.frozen
class Followed:
    """What a pullback keeps of a taped value."""

    node: ValueId
    spec: Spec


def settled(leaf: Any) -> Any:
    """A stand-in for an array as a traced or a real one."""
    is_array = is_stand_in(leaf) and (
        type(leaf) is KnownArray or hasattr(plain_class(leaf), "__dlpack__")
    )
    return operand(leaf) if is_array else leaf


def is_array(value: object) -> bool:
    value = settled(value)
    return isinstance(value, Value | RowSparse) or sparse.issparse(value) or is_dense_array(value)


def is_float_array(leaf: Any) -> bool:
    return is_array(leaf) and is_differentiable(usable(leaf))


def is_float(leaf: Any) -> bool:
    return isinstance(leaf, float | np.floating)


def spec_of_leaf(value: Any) -> Spec:
    return value.spec if type(value) is Followed else described(usable(value))


def description(value: Any) -> str:
    if type(value) is Followed or is_array(value):
        return str(spec_of_leaf(value))
    if isinstance(value, dict):
        return f"a dict with the keys {list(value)}"
    length = f" of {len(value)}" if isinstance(value, tuple | list) else ""
    return f"a {type(value).__name__}{length}"
