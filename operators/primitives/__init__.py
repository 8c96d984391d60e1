"""The few operators, with NumPy's semantics, in which traced NumPy code is recorded."""
