"""Operators with NumPy's semantics, in which traced NumPy code is recorded."""
