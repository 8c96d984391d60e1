"""Calling a generated kernel on arrays."""

import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from opswitch.kernels.llvm.jit.library import llvm
from opswitch.kernels.llvm.jit.machine import Machine, as_argument, compiled
from opswitch.kernels.llvm.jit.variant import Calls, Failure, Field, Nest
from opswitch.operators.fused.loop import interpret
from opswitch.operators.fused.loop_functions import finite
from opswitch.runtime.errors import LimitError
from opswitch.runtime.locks import lazy
from opswitch.runtime.native import Launched
from opswitch.storage import Array
from opswitch.storage.layout import address_of


class PerStep(NamedTuple):
    """An array with a part for each step along its first axis."""

    array: Array


class Launch:
    """One kernel, compiled on its first call. It takes a list's arrays at `positions`, or all."""

    def __init__(self, nest: Nest, positions: Sequence[int] = ()) -> None:
        self.variant, self._table = nest.variant, nest.arguments
        self.items, self._positions = self._table[Field.ITEMS], positions
        self._used = itemgetter(*positions or range(self.variant.arrays))
        self._pack = struct.Struct(f"{self.variant.arrays}P").pack
        self.threads = llvm().threads if nest.threaded else _one

    def in_tasks(self, count: int) -> "Launch":
        """The same, with its work items in at most this many tasks."""
        table = [*self._table]
        table[Field.ITEMS_PER_TASK] = -(-self.items // count)
        return Launch(Nest(self.variant, table, count > 1), self._positions)

    @lazy
    def _machines(self) -> list[Machine]:
        """They must outlive each use of their addresses."""
        return [compiled(each) for each in (self.variant, self.variant.tile) if each]

    def linked(self) -> tuple[int, list[int]]:
        """The address of its function, and its table of arguments."""
        (own, *tiles), variant, table = self._machines, self.variant, list(self._table)
        for tile in tiles:
            table[Field.STRIDES + len(variant.sources) + len(variant.sinks)] = tile.address
        return own.address, table

    @lazy
    def _code(self) -> tuple[Any, bytes]:
        return self._machines[0].function, struct.pack(f"{len(self._table)}q", *self.linked()[1])

    def __call__(self, arrays: Sequence[Array]) -> None:
        function, table = self._code
        if status := function(table, self._pack(*map(id, self._used(arrays))), self.threads()):
            self._fail(arrays, status)

    def on(self, arrays: Sequence[Any]) -> Launched:
        return Launched(self, self._used(arrays), self.threads is not _one)

    @staticmethod
    def driver(words: Array) -> tuple[Any, Callable[[], int], Any]:
        """The function that makes a graph's calls, the count of its threads, and its words."""
        return _calls().function, llvm().threads, as_argument(words)

    def stepping(self, arrays: Sequence[Any], count: int) -> tuple[list[Any], Array]:
        """The native calls for `count` steps, and a table that must outlive them.

        A kernel reads nothing of an array but the address in it, so a cell stands for each.
        """
        used = [x.array if type(x) is PerStep else x[None] for x in self._used(arrays)]
        moves = [x.strides[0] * (len(x) > 1) for x in used]
        cells = np.array([*map(address_of, used)]) + np.outer(np.arange(count), moves)
        objects = address_of(cells) - object.__basicsize__ + 8 * np.arange(cells.size)
        (function, table), threads = self._code, self.threads()
        return [(function, table, x.tobytes(), threads) for x in objects.reshape(count, -1)], cells

    def _fail(self, arrays: Sequence[Array], status: int) -> None:
        if status == Failure.NO_MEMORY:
            out_of_memory()
        if status == Failure.NOT_FINITE:
            finite(np.array(np.nan))
        # NumPy's error names the index.
        program, used = self.variant.program, self._used(arrays)
        known = {each.value: x for each, x in zip(self.variant.sources, used, strict=False)}
        lookups = [number for number, each in program.numbered() if each.indices]
        with suppress(KeyError, ValueError, MemoryError):
            interpret(program, (), known, lookups)
        raise IndexError("an index is out of bounds for its axis")


def out_of_memory(*_: int) -> None:
    raise LimitError("there is no memory left for a kernel to work in")


@cache
def _calls() -> Machine:
    return compiled(Calls())


def _one() -> int:
    return 1
