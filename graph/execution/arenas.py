"""The arenas of one function. Its programs take turns in them, so many lengths need one."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from opswitch.runtime.pool import large_block
from opswitch.storage import Spec
from opswitch.storage.spec import require_memory

# A larger one is not kept for a program that needs half of it or less.
MAX_ARENA_BYTES = 1 << 30
# Threads beyond this count allocate an arena for each call.
_MOST_IDLE = 8


class Arena:
    """Memory for one call at a time, and by program the steps that are bound to it."""

    def __init__(self, size: int) -> None:
        require_memory(Spec((size,), np.uint8))
        self.memory = large_block(size)
        self.frames: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Arenas:
    def __init__(self) -> None:
        self.idle: list[Arena] = []

    def take(self, size: int) -> Arena:
        try:
            arena = self.idle.pop()
        except IndexError:
            return Arena(size)
        held = len(arena.memory)
        if size <= held < max(2 * size, MAX_ARENA_BYTES):
            return arena
        del arena
        # Pages that are never touched cost nothing, and lengths that keep growing then seldom bind
        # all steps anew.
        return Arena(max(size, min(2 * held, MAX_ARENA_BYTES) if held < size else 0))

    def give_back(self, arena: Arena) -> None:
        if len(self.idle) < _MOST_IDLE:
            self.idle.append(arena)
