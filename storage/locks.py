"""Sharing between threads in ways that survive a fork."""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

# Held around changes to the shared tables, and never while a kernel runs.
tables = threading.RLock()

# A child forked while another thread held the lock could never take it.
os.register_at_fork(
    before=tables.acquire, after_in_parent=tables.release, after_in_child=tables.release
)

T = TypeVar("T")


class lazy(Generic[T]):
    """`functools.cached_property` without the lock that it takes, class-wide, in Python 3.11."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
