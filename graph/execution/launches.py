"""Runs of generated kernels, each of which is one native call for any lengths and any addresses.

A run is a list of *orders*, which work on a frame's *words*. Those hold the kernels' tables, and a
cell for the address of each array. The first of them are filled in for each call: the numbers that
follow from its lengths, and the arrays that are not in the arena.
"""

import struct
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opswitch.graph.execution.memory import MemoryPlan
from opswitch.graph.execution.schedule import Schedule
from opswitch.graph.ir import Slot
from opswitch.operators.primitives.located import Located
from opswitch.runtime.native import Launched, Order
from opswitch.storage import Array
from opswitch.storage.layout import address_of
from opswitch.storage.lengths import Length, example

# Ctrl-C and a fork wait for a whole run, and steps that write this much gain nothing by joining.
MOST_WRITTEN_BYTES = 32 << 20

# The word that holds the address of the arena, and the origin of the arrays in it.
_ARENA = 0


class Run(NamedTuple):
    """The steps from `start` up to `stop`.

    moving: the arrays that it reads or writes outside the arena. Their words start at `first`.
    new: those of them that it fills.
    """

    start: int
    stop: int
    orders: bytes
    moving: Sequence[Slot]
    new: Sequence[Slot]
    first: int


class Launches:
    """`numbers` are the lengths whose values `set_numbers` takes."""

    def __init__(
        self, schedule: Schedule, memory: MemoryPlan, scans: Sequence[Sequence[Slot]]
    ) -> None:
        self._schedule, self._memory = schedule, memory
        self._words, self._pointers = [0], list[int]()
        self._known: dict[Hashable, int] = {}
        self._kept: list[object] = []
        self._numbers: dict[Hashable, tuple[Length, list[int]]] = {}
        self._located: dict[Any, Any] = {None: None, **schedule.graph.constants}
        self.runs = [self._run(each) for each in self._ranges(scans)]
        self.numbers = [length for length, _ in self._numbers.values()]
        places = [
            (at, word) for at, (_, words) in enumerate(self._numbers.values()) for word in words
        ]
        self._sources, self._places = np.array(places, np.intp).reshape(-1, 2).T.copy()
        self._template = np.array(self._words, np.int64)

    def _ranges(self, scans: Sequence[Sequence[Slot]]) -> Iterator[range]:
        start, written, memory = None, 0, self._memory
        for position, step in enumerate([*self._schedule.steps, None]):
            is_launch = position in memory.launched
            goes_on = is_launch and not scans[position] and written <= MOST_WRITTEN_BYTES
            if start is not None and not (goes_on or position in memory.skipped):
                yield range(start, position)
                start = None
            if step and is_launch:
                start, written = (position, 0) if start is None else (start, written)
                written += sum(example(slot.spec.nbytes) for slot in step.node.outputs)

    def _array(self, slot: Slot | None) -> Any:
        """A constant, or else where it lies in the arena or in an array that moves."""
        if slot not in self._located:
            assert slot is not None
            spec, block = self._schedule.specs[slot], self._memory.blocks.get(slot)
            made = Located(spec, _ARENA, block.offset) if block else Located(spec, slot)
            if (view := self._memory.views.get(slot)) is not None:
                step = self._schedule.steps[view]
                source = self._array(step.node.inputs[0])
                origin, start = (
                    (source.origin, source.offset) if type(source) is Located else (source, 0)
                )
                made = Located(spec, origin, start + step.offsets[step.node.outputs.index(slot)])
            self._located[slot] = made
        return self._located[slot]

    def _word(self, value: Any) -> int:
        """A new one, which holds this number or this length."""
        self._words.append(0 if type(value) is Length else value)
        if type(value) is Length:
            self._numbers.setdefault(value.terms, (value, []))[1].append(len(self._words) - 1)
        return len(self._words) - 1

    def _run(self, positions: range) -> Run:
        steps, calls = self._schedule.steps, list[tuple[int, Launched]]()
        for position in (each for each in positions if each in self._memory.launched):
            step = steps[position]
            assert step.launches is not None
            out = step.plan.package([*map(self._array, step.node.outputs)])
            calls += [
                (position, x) for x in step.launches(*map(self._array, step.node.inputs), out)
            ]
        origins = (getattr(x, "origin", None) for _, call in calls for x in call.arrays)
        moving = list(dict.fromkeys(each for each in origins if type(each) is Slot))
        first, cells = len(self._words), dict[Hashable, int]()
        bases: dict[Any, int] = {_ARENA: _ARENA} | {slot: self._word(0) for slot in moving}
        orders: list[tuple[int, ...]] = [(Order.LOCATE, bases[slot], 0, 0, 0) for slot in moving]
        for position, call in calls:
            own = [self._cell(array, bases, cells, orders) for array in call.arrays]
            objects = len(self._words)
            self._pointers += [self._word(8 * cell - object.__basicsize__) for cell in own]
            address, table = self._table(call)
            order = Order.CALL_TEAM if call.is_threaded else Order.CALL
            orders.append((order, address, table, objects, position + 1))
        made = {slot for position in positions for slot in steps[position].node.outputs}
        code = np.array([*orders, (Order.STOP, 0, 0, 0, 0)], np.int64).tobytes()
        return Run(
            positions.start, positions.stop, code, moving, [x for x in moving if x in made], first
        )

    def _cell(
        self, array: Any, bases: Mapping[Any, int], cells: dict[Hashable, int], orders: list[Any]
    ) -> int:
        """A kernel reads nothing of an array but the address in it, so a word stands for each."""
        origin, offset = (array.origin, array.offset) if type(array) is Located else (array, 0)
        key = id(origin), getattr(offset, "terms", offset)
        if key not in cells:
            base = self._word(address_of(origin)) if type(origin) is np.ndarray else bases[origin]
            self._kept.append(origin)
            cells[key] = base if key[1] == 0 else self._word(0)
            orders += [] if key[1] == 0 else [(Order.ADD, cells[key], base, self._word(offset), 0)]
        return cells[key]

    def _table(self, call: Launched) -> tuple[int, int]:
        address, table = call.launch.linked()
        if call.launch not in self._known:
            self._known[call.launch], *_ = [*map(self._word, table)]
            self.launch = call.launch
        return address, self._known[call.launch]

    def words_for(self, arena: Array) -> Array:
        words = self._template.copy()
        words[self._pointers] += address_of(words)
        words[_ARENA] = address_of(arena)
        return words

    def set_numbers(self, words: Array, values: Sequence[int]) -> None:
        words[self._places] = np.array(values, np.int64)[self._sources]

    @staticmethod
    def set_arrays(words: Array, run: Run, arrays: Sequence[Array]) -> None:
        struct.pack_into(f"{len(arrays)}P", words.data, 8 * run.first, *map(id, arrays))
