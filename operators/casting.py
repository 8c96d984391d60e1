"""Operators that change how an array is stored."""

__all__: list[str] = []
