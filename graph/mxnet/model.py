"""A checkpoint as a compiled function."""

from typing import Any


def load_mxnet(*arguments: Any) -> Any:
    raise NotImplementedError
