"""Native functions bound to arrays that stay in place, and called with no Python between them.

After a kernel the interpreter's own data is out of cache, and a step's few lines of Python take
10 to 25 µs. That is as long as a small layer takes.
"""

import operator
import weakref
from collections.abc import Callable, Sequence
from enum import IntEnum
from itertools import starmap
from typing import Any, NamedTuple

from opswitch.runtime import locks
from opswitch.runtime.pool import Bytes, scratchpad

_STATUS = operator.itemgetter(1)


class Order(IntEnum):
    """What the driver of a graph's launches does. Each has `ORDER_LENGTH` int64s, with this first.

    ADD: set the first word to the sum of the second and the third.
    LOCATE: replace the ndarray in a word by the address of its data.
    CALL: a kernel's address, the words at which its table and its arrays start, and the number to
        return if it fails. With `CALL_TEAM`, threads share its work.
    """

    STOP, ADD, LOCATE, CALL, CALL_TEAM = range(5)


ORDER_LENGTH = 5


class Launched(NamedTuple):
    """One call of a generated kernel. An array that is not there yet is a `Located`."""

    launch: Any
    arrays: Sequence[Any]
    is_threaded: bool


class NativeCall(NamedTuple):
    """`make(scratch)` gives calls, each a function and its arguments, or raises `Unsupported`.

    They hold while `threads()` and the working memory stay the same. `fail` raises the error for
    a status other than 0.
    """

    make: Callable[[Bytes], list[tuple[Any, ...]]]
    threads: Callable[[], int]
    fail: Callable[[int], None]
    scratch_bytes: int = 0


class NativeCalls:
    """What `Prepared.bind` of a built-in kernel may return, for a graph to join with the next.

    It serves one thread at a time. If it raises `Unsupported`, it has done nothing.
    """

    def __init__(self, calls: Sequence[NativeCall]) -> None:
        self.calls = calls
        self._made: list[tuple[Any, ...]] = []
        self._owners: list[NativeCall] = []
        self._counts: list[int] | None = None
        self._scratch: Callable[[], Bytes | None] = lambda: None

    @locks.lazy
    def _needs(self) -> tuple[list[Callable[[], int]], int]:
        counters = dict.fromkeys(each.threads for each in self.calls)
        return [*counters], max((each.scratch_bytes for each in self.calls), default=0)

    def __call__(self) -> None:
        counters, size = self._needs
        counts, scratch = [*map(operator.call, counters)], scratchpad.array(size)
        if counts != self._counts or (size and scratch is not self._scratch()):
            self._counts = None
            made = [(each, call) for each in self.calls for call in each.make(scratch)]
            self._owners, self._made = [each for each, _ in made], [call for _, call in made]
            self._counts, self._scratch = counts, weakref.ref(scratch)
        with locks.native():
            failed = next(filter(_STATUS, enumerate(starmap(operator.call, self._made))), None)
        if failed:
            self._owners[failed[0]].fail(failed[1])
