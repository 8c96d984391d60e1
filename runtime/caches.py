"""Bounded caches that threads can share."""

from typing import Any, TypeVar

from cachetools import FIFOCache

from opswitch.runtime import locks

K = TypeVar("K")
V = TypeVar("V")


class Bounded(FIFOCache[K, V]):
    """The oldest entry leaves first. `find` takes no lock."""

    def find(self, key: K) -> V | None:
        try:
            return self[key]
        except KeyError:
            return None

    def __setitem__(self, key: K, value: V, *_: Any) -> None:
        with locks.tables:
            try:
                super().__setitem__(key, value)
            except BaseException:
                # Ctrl-C can come between the changes to the entries, their order and their size.
                self.clear()
                raise

    def snapshot(self) -> dict[K, V]:
        with locks.tables:
            return dict(self)
