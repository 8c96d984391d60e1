"""NumPy's and SciPy's functions beyond the primitives: their decompositions and their slopes."""

from opswitch.operators.numpy import (  # noqa: F401
    algebra,
    moving,
    scans,
    scatters,
    statistics,
    ufuncs,
)
