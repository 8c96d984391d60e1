"""Native functions bound to arrays that stay in place, and called with no Python between them.

After a kernel the interpreter's own data is out of cache, and a step's few lines of Python take
10 to 25 µs. That is as long as a small layer takes.
"""

import operator
import weakref
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any, NamedTuple

from opswitch.runtime import locks
from opswitch.runtime.pool import Bytes, scratchpad

_STATUS = operator.itemgetter(1)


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
