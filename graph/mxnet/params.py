"""`.params` files."""

from typing import Any


def load_params(*arguments: Any) -> Any:
    raise NotImplementedError
