"""Keeping the engine out of `torch.compile`, whose tracer would rewrite its NumPy calls."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def is_in_dynamo() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def quickest_test() -> Callable[[], bool]:
    """`is_in_dynamo`, or PyTorch's own test if that is there, which saves a call."""
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return compiler.is_dynamo_compiling if compiler else is_in_dynamo


def outside_dynamo(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """A graph break: the call runs as it would without `torch.compile`."""
    return sys.modules["torch"].compiler.disable(function)(*args, **kwargs)
