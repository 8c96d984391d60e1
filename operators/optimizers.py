"""Updates of weights in place."""

__all__: list[str] = []
