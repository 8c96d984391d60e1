"""What stands in for an array while a function is traced."""

from typing import Any

import numpy as np

from opswitch.dispatch import hooks
from opswitch.dispatch.hooks import Traced
from opswitch.graph.tracing.errors import in_engine, refused
from opswitch.graph.tracing.known import applied
from opswitch.graph.tracing.lowering.calls import lowering
from opswitch.graph.tracing.lowering.matrices import MatrixMethods
from opswitch.graph.tracing.lowering.numbers import calculated, ragged_number
from opswitch.graph.tracing.lowering.ragged import in_region
from opswitch.graph.tracing.methods import ArrayMethods
from opswitch.graph.tracing.stand_ins import lazy_arguments
from opswitch.runtime import sparse
from opswitch.runtime.callers import in_users_code
from opswitch.storage import CSR, DENSE, ROW_SPARSE, Shape
from opswitch.storage.lengths import example, is_ragged
from opswitch.storage.row_sparse import RowSparse

_OWN = ("recorder", "spec", "slot", "primal", "node")


def _refuse_assignment(*_: Any) -> None:
    raise refused(
        "the shape and dtype of a traced value cannot be set; bind the result of .reshape() or "
        ".view() instead"
    )


def _for_the_user(lengths: Shape) -> Shape:
    """A ragged length is a number that only a run of the graph has."""
    if not (in_users_code.get() and any(map(is_ragged, lengths))):
        return lengths
    return tuple([ragged_number(each) if is_ragged(each) else each for each in list[Any](lengths)])


class Value(Traced, MatrixMethods, ArrayMethods):
    """A traced array. NumPy code works on it, and each of its calls becomes calls of operators."""

    #: For a view that indexing made: what was indexed, and with which key.
    indexed: tuple[Any, ...] | None = None

    @property
    def owner(self) -> object:
        """What stands for this value's memory: the same object for all views of one array."""
        return self

    def lifted(self, value: Any) -> Any:
        """`value` as an array into which this one can be written."""
        return value

    def lower(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return applied(function, lowering(self, function), args, kwargs)

    def truth(self) -> bool | None:
        control = getattr(hooks.trace_for(()), "control", None)
        is_asked = in_users_code.get() and self.stype is DENSE and not lazy_arguments.get()
        is_single = not any(map(is_ragged, self.spec.shape)) and example(self.spec.size) == 1
        return in_engine(control.truth, self) if control and is_asked and is_single else None

    def item(self, *index: Any) -> Any:
        if not in_region() or index or self.ndim or self.dtype.kind not in "if":
            return super().item(*index)
        return calculated(float if self.dtype.kind == "f" else int, self[()])

    shape = property(lambda self: _for_the_user(self.spec.shape), _refuse_assignment)
    dtype = property(lambda self: self.spec.dtype, _refuse_assignment)

    @property
    def size(self) -> int:
        if self.stype is CSR and in_users_code.get():
            raise refused("a sparse array's size counts its stored values; use .shape")
        return _for_the_user((self.spec.size,))[0]

    def __setattr__(self, name: str, value: Any) -> None:
        if in_users_code.get() and name not in _OWN and not hasattr(type(self), name):
            raise refused(f"it sets the {name} of a traced value")
        object.__setattr__(self, name, value)

    def plain_class(self) -> type:
        if self.kind:
            return self.dtype.type if self.kind is np.generic else self.kind
        classes: dict[Any, type] = {DENSE: np.ndarray, ROW_SPARSE: RowSparse}
        return classes.get(self.stype) or sparse.csr_array

    def description(self) -> str:
        return f"<traced {self.spec}>"
