"""The backward twins of the operators that oneDNN serves."""

__all__: list[str] = []
