"""Reverse-mode gradients."""

from typing import Any


def vjp(*arguments: Any) -> Any:
    raise NotImplementedError


def value_and_grad(*arguments: Any) -> Any:
    raise NotImplementedError
