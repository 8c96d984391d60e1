"""MXNet's array operators. Most are rows over the primitives, as `rows.py` explains."""
