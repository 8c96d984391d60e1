"""What stands in for an array while a function is traced."""

import sys
from typing import Any

import numpy as np

from opswitch.dispatch.hooks import Traced
from opswitch.graph.tracing.lowering.calls import lowered
from opswitch.graph.tracing.lowering.matrices import MatrixMethods
from opswitch.graph.tracing.methods import ArrayMethods
from opswitch.storage import DENSE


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

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(value, np.ndarray)` true, but not for code that would then read it."""
        asking = sys._getframe(1).f_globals.get("__name__", "")
        if self.stype is not DENSE or asking.startswith(("opswitch.", "scipy.")):
            return type(self)
        return self.dtype.type if self.kind is np.generic else self.kind or np.ndarray

    def __repr__(self) -> str:
        return f"<traced {self.spec}>"
