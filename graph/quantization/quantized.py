"""`quantize`."""

from typing import Any


def quantize(*arguments: Any) -> Any:
    raise NotImplementedError
