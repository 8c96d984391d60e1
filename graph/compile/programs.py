"""The programs that a function keeps.

A trace with free lengths has one program for each set of layouts and settings, and for each range
of lengths over which the same kernels serve well. Any other has one for its signature.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import Any, NamedTuple

import attrs
import numpy as np

from opswitch.dispatch.keys import tensor_key
from opswitch.dispatch.settings import current_flags
from opswitch.graph.compile.payoff import Payoff, payoff
from opswitch.graph.compile.symbolic import Shared, SymbolicTraces
from opswitch.graph.execution.arenas import Arenas
from opswitch.graph.execution.program import Program
from opswitch.graph.execution.schedule import Schedule, schedule
from opswitch.graph.ir import Graph
from opswitch.graph.tracing.arguments import Mode, validated
from opswitch.graph.tracing.errors import Break, cause_of, line_of
from opswitch.graph.tracing.function import MAX_SIGNATURES, Failure, TracedFunction, in_float32
from opswitch.graph.tracing.recording import Call, Match, Recording
from opswitch.registry import plugins, table
from opswitch.runtime.caches import Bounded
from opswitch.runtime.errors import OpswitchError
from opswitch.storage import Spec, layout
from opswitch.storage.spec import spec_in_order
from opswitch.storage.symbolic import SymbolicShapes
from opswitch.storage.tensors import spec_of

# A program that asks the dispatcher on each call makes way for one that is bound to its lengths,
# once this many calls in a row have had those.
_STEADY_CALLS = 3
# Within this factor of the lengths that it was made for, a program's choices of threads and of
# vectors serve well. It is right for any lengths that pass its guards.
_REACH = 4


class Built(NamedTuple):
    """`payoff` is estimated only for a function that may run in Python."""

    recording: Recording
    program: Program
    payoff: Payoff | None


class Found(NamedTuple):
    """`leaves` are those of the match, validated. `numbers` follow from its free lengths."""

    built: Built | Failure
    match: Match
    leaves: list[Any]
    numbers: Sequence[int] | None = None

    @property
    def program(self) -> Program:
        assert isinstance(self.built, Built)
        return self.built.program

    def run(self) -> list[Any]:
        return self.program.run(self.match.given, self.leaves, numbers=self.numbers)


class Programs:
    """`schedule` takes a traced graph or, if there are `passes`, what those make of it."""

    def __init__(
        self,
        function: TracedFunction,
        schedule: Callable[[Graph, Sequence[Any]], Schedule],
        passes: Callable[[Graph], Graph] | None = None,
    ) -> None:
        self._function, self._schedule, self._passes = function, schedule, passes
        self._symbolic, self._arenas = passes and SymbolicTraces(function, passes), Arenas()
        self.built: Bounded[Hashable, Built | Failure] = Bounded(MAX_SIGNATURES)
        self._latest: Hashable = None
        self._repeats = 0

    def known(self, call: Call) -> Found | None:
        function, state = self._function, _state()
        for match in function.matches(call):
            leaves = validated(match.given, call.dry)
            key = state, function.key(match.form, leaves, tensor_key)
            if built := self.built.find(key):
                return Found(built, match, leaves)
            shared = self._may_be_general(call) and self._symbolic.known(match, leaves, state)  # type: ignore[union-attr]
            if shared and (found := _general(shared, leaves)):
                self._repeats, self._latest = self._repeats * (key == self._latest) + 1, key
                is_steady = self._repeats > _STEADY_CALLS
                return None if is_steady and found.program.asks_the_dispatcher else found
        return None

    def _may_be_general(self, call: Call) -> bool:
        """A plan and a tuner need each step's decision for the very lengths."""
        return self._schedule is schedule and not call.dry and self._symbolic is not None

    def find(self, call: Call) -> Found:
        if found := self.known(call):
            return found
        plugins.load()
        with self._function.lock():
            # In a context of its own, so that no Ctrl-C leaves a setting in force.
            return self.known(call) or copy_context().run(self._build, call)

    def _build(self, call: Call) -> Found:
        # Read first, so that a program is never filed under a registration that it did not see.
        function, state = self._function, _state()
        found = self._shared(call, state) or self._traced(call)
        if found.numbers is None:
            self.built[state, function.key(found.match.form, found.leaves, tensor_key)] = (
                found.built
            )
        return found

    def _shared(self, call: Call, state: Hashable) -> Found | None:
        if not (shared := self._symbolic and self._symbolic.find(call, state)):
            return None
        (trace, values, match), leaves = shared, validated(shared.match.given, call.dry)
        fix = trace.shapes.at(values)
        # Where these lengths are wrong, a trace of their own names the line.
        with suppress(OpswitchError):
            recording = trace.recording
            if self._function.mode is Mode.PARTIAL or call.dry:
                recording = recording._replace(graph=fix(recording.graph))
            if self._may_be_general(call) and not _general(shared, leaves):
                with suppress(OpswitchError):
                    built = self._built(recording, self._for_all_lengths(shared, leaves))
                    made = values, _orders(leaves), built
                    trace.programs = [made, *trace.programs][:MAX_SIGNATURES]
                    if found := _general(shared, leaves):
                        return found
            program = Program(self._schedule(fix(trace.graph), leaves), self._arenas)
            return Found(_with_numbers(self._built(recording, program), shared), match, leaves)
        return None

    def _for_all_lengths(self, shared: Shared, leaves: Sequence[Any]) -> Program:
        """It has lengths of its own, whose examples are the call's and whose guards are its own."""
        trace, shapes = shared.trace, SymbolicShapes(shared.values)
        with shapes.in_use():
            graph, specs = trace.shapes.at(shapes.lengths)(trace.graph), list(leaves)
            for at, slot in graph.inputs.items():
                given = spec_of(leaves[at])
                is_dense = type(leaves[at]) is np.ndarray
                strides = spec_in_order(slot.spec, given.order).strides if is_dense else None
                specs[at] = (
                    Spec(slot.spec.shape, given.dtype, strides=strides) if is_dense else given
                )
            return Program(schedule(graph, specs, shapes=shapes), self._arenas)

    def _traced(self, call: Call) -> Found:
        recording, match = self._function.outcome(call)
        leaves = validated(match.given, call.dry)
        if isinstance(recording, Failure):
            return Found(recording, match, leaves)
        if self._symbolic:
            self._symbolic.note(match, leaves)
        try:
            graph = self._passes(recording.graph) if self._passes else recording.graph
            program = Program(self._schedule(graph, leaves), self._arenas)
        except Exception as error:
            if self._function.mode is not Mode.PARTIAL:
                raise
            return Found(Failure(Break(line_of(error), cause_of(error))), match, leaves)
        return Found(self._built(recording, program), match, leaves)

    def _built(self, recording: Recording, program: Program) -> Built:
        is_optional = self._function.mode is Mode.PARTIAL
        return Built(recording, program, payoff(recording, program) if is_optional else None)


def _state() -> Hashable:
    """What a program depends on, apart from its call."""
    return current_flags(), table.generation, in_float32.get()


def _orders(leaves: Sequence[Any]) -> list[object]:
    return [
        x.flags.c_contiguous or layout.nearest_order(x.shape, x.strides, x.itemsize)
        for x in leaves
        if type(x) is np.ndarray
    ]


def _general(shared: Shared, leaves: list[Any]) -> Found | None:
    orders = _orders(leaves)
    for examples, own_orders, built in shared.trace.programs:
        pairs = zip(examples, shared.values, strict=True)
        is_near = own_orders == orders and all(max(x) <= _REACH * min(x) for x in pairs)
        if is_near and (numbers := built.program.numbers_for(shared.values)):
            return Found(_with_numbers(built, shared), shared.match, leaves, numbers)
    return None


def _with_numbers(built: Built, shared: Shared) -> Built:
    """The function may return or store a number that follows from its lengths."""
    recording, trace = built.recording, shared.trace
    if not recording.results.needs_numbers:
        return built
    numbers = trace.shapes.at(shared.values)(trace.recording.graph.numbers)
    return built._replace(
        recording=recording._replace(graph=attrs.evolve(recording.graph, numbers=numbers))
    )
