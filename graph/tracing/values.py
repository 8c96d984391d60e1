"""What stands in for an array while a function is traced."""

import sys
from typing import Any

import numpy as np

from opswitch.dispatch.hooks import Traced
from opswitch.graph.tracing.lowering.calls import lowered
from opswitch.graph.tracing.lowering.matrices import MatrixMethods
from opswitch.graph.tracing.methods import ArrayMethods
from opswitch.runtime import sparse
from opswitch.runtime.callers import is_users
from opswitch.runtime.errors import TracingError
from opswitch.storage import CSR, DENSE, ROW_SPARSE
from opswitch.storage.row_sparse import RowSparse

# They ask for a value's class on behalf of their caller.
_TYPE_TESTS = ("__instancecheck__", "isscalar", "issparse", "isspmatrix", "isspmatrix_csr")


def _refuse_assignment(*_: Any) -> None:
    raise TracingError(
        "the shape and dtype of a traced value cannot be set; bind the result of .reshape() or "
        ".view() instead"
    )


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
        return lowered(self, function, args, kwargs)

    shape = property(lambda self: self.spec.shape, _refuse_assignment)
    dtype = property(lambda self: self.spec.dtype, _refuse_assignment)

    @property
    def size(self) -> int:
        if self.stype is CSR and is_users(sys._getframe(1)):
            raise TracingError("a sparse array's size counts its stored values; use .shape")
        return self.spec.size

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(value, np.ndarray)` true, but not for code that would then read it."""
        asking = sys._getframe(1)
        while asking.f_code.co_name in _TYPE_TESTS and asking.f_back:
            asking = asking.f_back
        if asking.f_globals.get("__name__", "").startswith(("opswitch.", "scipy.")):
            return type(self)
        if self.kind:
            return self.dtype.type if self.kind is np.generic else self.kind
        classes: dict[Any, type] = {DENSE: np.ndarray, ROW_SPARSE: RowSparse}
        return classes.get(self.stype) or sparse.csr_array

    def __repr__(self) -> str:
        return f"<traced {self.spec}>"
