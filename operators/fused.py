"""Operators that fusion makes."""

__all__: list[str] = []
