"""Running a scheduled graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opswitch.dispatch import hooks
from opswitch.dispatch.outputs import writable
from opswitch.graph.execution.arenas import Arenas
from opswitch.graph.execution.bounds import plan_scans
from opswitch.graph.execution.direct import numpy_segments
from opswitch.graph.execution.frames import Frame, Visitor
from opswitch.graph.execution.launches import Launches
from opswitch.graph.execution.memory import in_layout, plan_memory
from opswitch.graph.execution.schedule import Schedule
from opswitch.graph.ir import Slot
from opswitch.graph.tracing.hazards import may_give_up
from opswitch.runtime.errors import InvalidValue
from opswitch.runtime.locks import lazy
from opswitch.runtime.pool import recycled_bytes
from opswitch.storage import Array, Spec, Tensor, layout
from opswitch.storage.casts import map_buffers
from opswitch.storage.lengths import Fix
from opswitch.storage.tensors import buffers, mark_written, may_overlap


class Program:
    """One graph for one set of layouts and settings. Threads each run it in a `Frame`.

    If the schedule has free lengths, so has the program. It is then made while those are in use.
    If it `lends_constants`, an output may be a view of one.
    """

    def __init__(
        self, schedule: Schedule, arenas: Arenas | None = None, lends_constants: bool = False
    ) -> None:
        self.schedule, self._arenas = schedule, arenas or Arenas()
        self.memory = plan_memory(schedule)
        self.scans = plan_scans(schedule)
        graph = schedule.graph
        self.wanted = {*graph.outputs, *graph.readers()}
        written, owners = graph.written(), schedule.owners
        self._written_inputs = [at for at, slot in graph.inputs.items() if slot in written]
        self._may_give_up = may_give_up(graph)
        kept = {*(() if lends_constants else graph.constants), *self.memory.blocks}
        self._copied = [at for at, x in enumerate(graph.outputs) if owners.get(x, x) in kept]
        self._dropped: dict[tuple[int, int], list[Slot]] = {}
        self._orders: dict[Slot, layout.Order] = {}
        if shapes := schedule.shapes:
            wanted = self.launches.numbers if self.launches else []
            for slot in (x for run in getattr(self.launches, "runs", ()) for x in run.moving):
                if (spec := schedule.specs[slot]).is_contiguous(spec.order):
                    self._orders[slot] = spec.order
            #: From a call's lengths to its numbers, or to None if it needs another program.
            self.numbers_for = shapes.evaluator([self.memory.arena_bytes, *wanted])
            self.first_number, self.fix_at = len(shapes.atoms) + 1, shapes.with_atoms

    @lazy
    def launches(self) -> Any:
        return self.memory.launched and Launches(self.schedule, self.memory, self.scans)

    @lazy
    def numpy_segments(self) -> dict[int, tuple[int, Callable[[Any], None]]]:
        """By its first position: where each segment of NumPy steps stops, and what runs it."""
        return {at.start: (at.stop, run) for at, run in numpy_segments(self.schedule, self.memory)}

    @lazy
    def asks_the_dispatcher(self) -> bool:
        """Whether some step does so on each call, as its kernel is made for one set of lengths."""
        direct = {
            at for start, (stop, _) in self.numpy_segments.items() for at in range(start, stop)
        }
        return len({*direct, *self.memory.launched, *self.memory.skipped}) < len(
            self.schedule.steps
        )

    def dropped_by(self, start: int, stop: int) -> list[Slot]:
        if (found := self._dropped.get((start, stop))) is None:
            dropped = self.memory.dropped
            found = self._dropped[start, stop] = [
                x for at in range(start, stop) for x in dropped.get(at, ())
            ]
        return found

    def allocator(self, slot: Slot) -> Callable[[Fix | None], Array]:
        spec = self.schedule.specs[slot]
        if not self.schedule.shapes:
            new = layout.allocator(spec.shape, spec.dtype, spec.order, recycled_bytes)
            return lambda _: new()
        return partial(_new_array, spec.shape, spec.dtype, self._orders[slot])

    def in_layout(self, slot: Slot) -> Callable[[Array, Fix | None], Array]:
        """It gives the array, or else a copy that lies as the kernels expect."""
        spec, order = self.schedule.specs[slot], self._orders.get(slot)
        if self.schedule.shapes:
            return partial(_in_order, order) if order is not None else partial(_in_spec, spec)
        strides = spec.strides
        return lambda x, _: (
            x if type(x) is np.ndarray and x.strides == strides else in_layout(spec, np.asarray(x))
        )

    def run(
        self,
        given: Sequence[Any],
        arguments: Sequence[Any],
        visit: Visitor | None = None,
        into: Sequence[Array] = (),
        numbers: Sequence[int] | None = None,
    ) -> list[Tensor]:
        """`arguments` are the caller's, `given`, with the arrays among them validated.

        `into` offers an array for each output. The caller checks whether the result is that array.
        """
        for position in self._written_inputs:
            _require_in_place(given[position], arguments[position], position)
            hooks.announce_writes([arguments[position]], "a compiled function")
            mark_written(given[position])
        graph, size = self.schedule.graph, self.memory.arena_bytes
        if numbers is not None:
            size = numbers[self.first_number - 1]
        if graph.numbers:
            arguments = graph.with_numbers(arguments, numbers and self.fix_at(numbers))
        # After an error or an interrupt the arena is dropped, with whatever it still holds.
        arena = self._arenas.take(size)
        if (frame := arena.frames.get(self)) is None:
            frame = arena.frames[self] = Frame(self, arena.memory)
        for slot, array in zip(graph.outputs, into, strict=False):
            if slot not in self.memory.views and array.strides == self.schedule.specs[slot].strides:
                frame.values.setdefault(slot, array)
        changed = [arguments[at] for at in self._written_inputs if self._may_give_up]
        before = [map_buffers(each, np.copy) for each in changed]
        try:
            results = frame.run(self, arguments, visit, numbers)
        except Exception:
            for array, copy in zip(changed, before, strict=True):
                buffers(array)[0][...] = buffers(copy)[0]
            raise
        for at in self._copied:
            results[at] = map_buffers(results[at], np.copy)
        self._arenas.give_back(arena)
        return results

    def takes(self, given: Sequence[Any]) -> bool:
        """Whether each array that it changes can be changed. If not, `run` has done nothing."""
        changed = (given[at] for at in self._written_inputs)
        return all(each.flags.writeable for each in changed if type(each) is np.ndarray)


def _new_array(shape: Any, dtype: Any, order: layout.Order, fix: Any) -> Array:
    return layout.allocator(fix(shape), dtype, order, recycled_bytes)()


def _in_spec(spec: Spec, array: Any, fix: Any) -> Array:
    return in_layout(fix(spec), np.asarray(array))


def _in_order(order: layout.Order, array: Any, _: object) -> Array:
    array = np.asarray(array)
    return (
        array if array.transpose(order).flags.c_contiguous else layout.copy_in_order(array, order)
    )


def _require_in_place(given: Any, validated: Tensor, position: int) -> None:
    if given is validated and type(given) is np.ndarray and given.flags.carray:
        return
    name = f"argument {position}, which the function changes in place,"
    view = writable(given, name)
    if view is not validated and not (type(view) is np.ndarray and may_overlap(view, validated)):
        raise InvalidValue(
            f"{name} would have to be copied first; pass an ndarray in the machine's byte order, "
            "or a RowSparse with sorted, distinct indices"
        )
