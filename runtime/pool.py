"""Aligned memory, and the reuse of large results that their owners have dropped.

The allocator returns such blocks to the system, and faulting them in again can take a training
step as long as its arithmetic. A size that has not been asked for lately empties the pool, so
only a loop that repeats its shapes holds any memory here.
"""

import threading
import weakref

import numpy as np
from numpy.typing import NDArray

from opswitch.runtime.memory import available_memory

Bytes = NDArray[np.uint8]

CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
MAX_IDLE_BYTES = 1 << 30
_FROM_BYTES = 1 << 20
_REMEMBERED_SIZES = 64
# A thread keeps its scratchpad between calls up to this size.
_KEPT_SCRATCH_BYTES = 64 << 20

# No lock: a block comes back wherever its last view dies, and each step here is atomic.
_idle: dict[int, list[Bytes]] = {}


def aligned_bytes(count: int, alignment: int = CACHE_LINE) -> Bytes:
    block = np.empty(count + alignment, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + count]


def large_block(count: int) -> Bytes:
    """Bytes that will be read many times. NumPy asks for huge pages for blocks of 4 MiB or more."""
    return aligned_bytes(count, _HUGE_PAGE if count >= _HUGE_PAGE else CACHE_LINE)


def recycled_bytes(count: int) -> Bytes:
    """Like `aligned_bytes`, for memory that is soon dropped and then needed again."""
    global _idle
    if count < _FROM_BYTES:
        return aligned_bytes(count)
    blocks = _idle.get(count)
    if blocks is None:
        _idle = {size: [] for size in [*_idle, count][-_REMEMBERED_SIZES:]}
        return aligned_bytes(count)
    try:
        block = blocks.pop()
    except IndexError:
        block = aligned_bytes(count)
    # NumPy makes this, and not `block`, the base of every view, so it dies with the last of them.
    lease = np.frombuffer(block.data, np.uint8)
    weakref.finalize(lease, _give_back, block).atexit = False
    return lease


def idle_bytes() -> int:
    return sum(size * len(blocks) for size, blocks in _idle.items())


def _give_back(block: Bytes) -> None:
    if idle_bytes() + len(block) <= min(MAX_IDLE_BYTES, available_memory() // 8):
        _idle.get(len(block), []).append(block)


class Scratch(threading.local):
    """Working memory for the length of one call, of which each thread has its own."""

    def __init__(self) -> None:
        self._kept = aligned_bytes(0)

    def array(self, size: int) -> Bytes:
        """At least `size` bytes."""
        if size <= len(self._kept):
            return self._kept
        memory = large_block(size)
        if size <= _KEPT_SCRATCH_BYTES:
            self._kept = memory
        return memory


scratchpad = Scratch()
