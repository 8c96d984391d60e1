"""`to_torch`: operators and compiled functions as PyTorch's own. Only its call imports PyTorch."""

from collections.abc import Callable
from typing import Any

from opswitch import ops  # noqa: F401 - registers the built-in operators


def to_torch(fn: Callable[..., Any] | str) -> Callable[..., Any]:
    """An operator or a compiled function as a PyTorch operator: tensors in and out, with autograd.

    It has second derivatives where `fn` has, and is one node under `torch.compile`.
    """
    from opswitch.pytorch.operators import operator_for

    return operator_for(fn)
