"""NumPy's and SciPy's functions beyond the primitives: their decompositions and their slopes."""

from opswitch.operators.numpy import algebra, moving, scans, statistics, ufuncs  # noqa: F401
