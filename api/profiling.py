"""Time spent per operator."""

from typing import Any


def profile(*arguments: Any) -> Any:
    raise NotImplementedError
