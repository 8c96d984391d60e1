"""Sharing between threads in ways that survive a fork."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def held_across_forks() -> threading.RLock:
    """A lock that a fork waits for, so that no child inherits work half done.

    A fork takes these from the newest to the oldest, and whoever nests them must do the same.
    """
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


# Held while a native library is inside locks of its own, and never while a kernel runs.
native = held_across_forks()
# Held around changes to the shared tables, and never while a kernel runs.
tables = held_across_forks()


class PerProcess:
    """`with lock():`, for work that a fork need not wait for. The child gets a lock of its own."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        return self._by_process.setdefault(os.getpid(), threading.RLock())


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
