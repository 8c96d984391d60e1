"""The programs that a function keeps: one for each signature, set of layouts, and settings."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import Any, NamedTuple

from opswitch.dispatch.keys import tensor_key
from opswitch.dispatch.settings import current_flags
from opswitch.graph.compile.symbolic import SymbolicTraces
from opswitch.graph.execution.arenas import Arenas
from opswitch.graph.execution.program import Program
from opswitch.graph.execution.schedule import Schedule
from opswitch.graph.ir import Graph
from opswitch.graph.tracing.function import MAX_SIGNATURES, TracedFunction, in_float32
from opswitch.graph.tracing.recording import Recording
from opswitch.registry import plugins, table
from opswitch.runtime.caches import Bounded
from opswitch.runtime.errors import InvalidType, OpswitchError

# The oldest program leaves while all together weigh more. One with a trace of its own, and so
# perhaps with constants of its own, takes an equal share among `MAX_SIGNATURES`.
MAX_BYTES, MAX_PROGRAMS = 128 << 20, 256


class Built(NamedTuple):
    recording: Recording
    program: Program
    weight: int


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
        self.built: Bounded[Hashable, Built] = Bounded(MAX_BYTES, lambda built: built.weight)

    def find(self, leaves: Sequence[Any], form: Any) -> Built:
        # Read once, so that a program is never filed under a registration that it did not see.
        function, generation = self._function, table.generation

        def key() -> tuple[Hashable, Hashable]:
            state = current_flags(), generation, in_float32.get()
            return state, function.key(leaves, form, tensor_key)

        try:
            built = self.built.find(key())
        except TypeError as error:
            raise InvalidType(
                f"an argument of a compiled function must be an array or hashable: {error}"
            ) from None
        if built is None:
            plugins.load()
            generation = table.generation
            with function.lock():
                if (built := self.built.find(key())) is None:
                    # In a context of its own, so that no Ctrl-C leaves a setting in force.
                    built = copy_context().run(self._build, leaves, form, key()[0])
                    self.built[key()] = built
        return built

    def _build(self, leaves: Sequence[Any], form: Any, state: Hashable) -> Built:
        share = MAX_BYTES // MAX_SIGNATURES
        if shared := self._symbolic and self._symbolic.find(leaves, form, state):
            # Where these lengths are wrong, a trace of their own names the line.
            with suppress(OpswitchError):
                program = Program(self._schedule(shared.graph, leaves), self._arenas)
                return Built(
                    shared, program, max(min(program.nbytes, share), MAX_BYTES // MAX_PROGRAMS)
                )
        recording = self._function.trace(leaves, form)
        graph = self._passes(recording.graph) if self._passes else recording.graph
        return Built(recording, Program(self._schedule(graph, leaves), self._arenas), share)
