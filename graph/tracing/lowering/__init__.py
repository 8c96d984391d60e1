"""From NumPy's calls on traced values to calls of operators."""
