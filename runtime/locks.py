"""Sharing between threads in ways that survive a fork."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

#: A system that cannot fork, such as Windows, has nothing to prepare for.
register_at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **_: None)


def held_across_forks() -> threading.RLock:
    """A lock that a fork waits for, so that no child inherits work half done.

    A fork takes these from the newest to the oldest, and whoever nests them must do the same.
    """
    lock = threading.RLock()
    register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


_own = threading.local()
_of_all_threads: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
_taken_by_a_fork: list[Any] = []


def native() -> threading.RLock:
    """`with native():` around a call into oneDNN or MKL. Only a fork waits for it.

    Both libraries have locks of their own, which a child forked during the call would find taken.
    """
    with _gate:
        if not hasattr(_own, "lock"):
            _of_all_threads.add(lock := threading.RLock())
            _own.lock = lock
        own: threading.RLock = _own.lock
        return own


def _wait_for_native_calls() -> None:
    for lock in list(_of_all_threads):
        lock.acquire()
        _taken_by_a_fork.append(lock)


def _allow_native_calls() -> None:
    while _taken_by_a_fork:
        _taken_by_a_fork.pop().release()


register_at_fork(
    before=_wait_for_native_calls,
    after_in_parent=_allow_native_calls,
    after_in_child=_allow_native_calls,
)
# Keeps new native calls from starting while a fork waits for the running ones.
_gate = held_across_forks()

# Held around changes to the shared tables, and never while a kernel runs.
tables = held_across_forks()


class Once(Generic[T]):
    """Calls `load` on first use, on one thread, and remembers what it returned."""

    def __init__(self, load: Callable[[], T]) -> None:
        self._load = load
        self._loaded: list[T] = []

    def __call__(self) -> T:
        if not self._loaded:
            with tables:
                if not self._loaded:
                    self._loaded.append(self._load())
        return self._loaded[0]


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
