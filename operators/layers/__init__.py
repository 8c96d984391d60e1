"""Further layers that published MXNet models use."""

__all__: list[str] = []
