"""Calling a generated kernel on arrays."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from opswitch.kernels.llvm.jit.library import llvm
from opswitch.kernels.llvm.jit.machine import compiled
from opswitch.kernels.llvm.jit.variant import Failure, Field, Nest
from opswitch.operators.fused.loop import gather, interpret
from opswitch.operators.fused.loop_functions import finite
from opswitch.runtime.errors import LimitError
from opswitch.runtime.locks import lazy
from opswitch.runtime.native import NativeCall
from opswitch.storage import Array
from opswitch.storage.layout import address_of


class PerStep(NamedTuple):
    """An array with a part for each step along its first axis."""

    array: Array


class Launch:
    """One kernel, compiled on its first call. It takes a list's arrays at `positions`, or all."""

    def __init__(self, nest: Nest, positions: Sequence[int] = ()) -> None:
        self.variant, self._table = nest.variant, nest.arguments
        self.items = self._table[Field.ITEMS]
        self._used = itemgetter(*positions or range(self.variant.arrays))
        self._pack = struct.Struct(f"{self.variant.arrays}P").pack
        self._threads = llvm().threads if nest.threaded else _one

    @lazy
    def _code(self) -> tuple[Any, bytes, list[Any]]:
        """The function, its table of arguments, and the machines that must outlive it."""
        variant, table = self.variant, list(self._table)
        machines = [compiled(each) for each in (variant, variant.tile) if each]
        for tile in machines[1:]:
            table[Field.STRIDES + len(variant.sources) + len(variant.sinks)] = tile.address
        return machines[0].function, struct.pack(f"{len(table)}q", *table), machines

    def __call__(self, arrays: Sequence[Array]) -> None:
        function, table, _ = self._code
        if status := function(table, self._pack(*map(id, self._used(arrays))), self._threads()):
            self._fail(arrays, status)

    def bound(self, arrays: Sequence[Array]) -> NativeCall:
        return NativeCall(
            lambda _: [self._call(arrays)], self._threads, partial(self._fail, arrays)
        )

    def stepping(self, arrays: Sequence[Any], count: int) -> tuple[list[Any], Array]:
        """The native calls for `count` steps, and a table that must outlive them.

        A kernel reads nothing of an array but the address in it, so a cell stands for each.
        """
        used = [x.array if type(x) is PerStep else x[None] for x in self._used(arrays)]
        moves = [x.strides[0] * (len(x) > 1) for x in used]
        cells = np.array([*map(address_of, used)]) + np.outer(np.arange(count), moves)
        objects = address_of(cells) - object.__basicsize__ + 8 * np.arange(cells.size)
        (function, table, _), threads = self._code, self._threads()
        return [(function, table, x.tobytes(), threads) for x in objects.reshape(count, -1)], cells

    def _call(self, arrays: Sequence[Array]) -> tuple[Any, ...]:
        return *self._code[:2], self._pack(*map(id, self._used(arrays))), self._threads()

    def _fail(self, arrays: Sequence[Array], status: int) -> None:
        if status == Failure.NO_MEMORY:
            out_of_memory()
        if status == Failure.NOT_FINITE:
            finite(np.array(np.nan))
        # NumPy's error names the index.
        program, used = self.variant.program, self._used(arrays)
        known = {each.value: x for each, x in zip(self.variant.sources, used, strict=False)}
        lookups = [number for number, each in program.numbered() if each.function is gather]
        with suppress(KeyError, ValueError):
            interpret(program, (), known, lookups)
        raise IndexError("an index is out of bounds for its axis")


def out_of_memory(*_: int) -> None:
    raise LimitError("there is no memory left for a kernel to work in")


def _one() -> int:
    return 1
