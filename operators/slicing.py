"""Operators that select or permute axes."""

__all__: list[str] = []
