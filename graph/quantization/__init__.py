"""Turning a compiled function's linear layers into int8."""
