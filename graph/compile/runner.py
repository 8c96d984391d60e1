"""Running a call as a graph, or saying why Python is to run it."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opswitch.dispatch.settings import current_flags
from opswitch.graph.compile.payoff import BESIDE_BLAS, Allowance, elements_in
from opswitch.graph.compile.pipeline import Pipeline
from opswitch.graph.compile.programs import Built, Found, Programs
from opswitch.graph.execution.frames import UnexpectedShape
from opswitch.graph.execution.schedule import Schedule
from opswitch.graph.ir import Graph
from opswitch.graph.passes.regions.scripts import why_not_native
from opswitch.graph.regions import region_of
from opswitch.graph.tracing.arguments import Mode
from opswitch.graph.tracing.function import Failure, TracedFunction, in_float32
from opswitch.graph.tracing.hazards import fails_midway, is_lasting
from opswitch.graph.tracing.recording import Body, Call
from opswitch.graph.tracing.work import counts
from opswitch.operators.fused.loop_functions import NotFinite
from opswitch.operators.primitives.control import Abandoned
from opswitch.runtime.errors import OpswitchError
from opswitch.runtime.scoping import Assigned

Scheduler = Callable[[Graph, Sequence[Any]], Schedule]


class Declined(NamedTuple):
    """Nothing has happened yet. Parts of the function may still be compiled if it `splits`."""

    why: str
    splits: bool = False
    failure: Failure | None = None


TOO_SMALL = Declined("compiling would not pay at this size")
NO_ARRAYS = Declined("it computes with no array")
_TOO_MANY = Declined("its calls keep needing new programs", splits=True)
_RAISED = Declined("its graph raised an error")
_ERRSTATE = Declined("np.errstate asks for floating-point errors")
_MOST_ABANDONED = 3
_QUIET = frozenset(["ignore", "warn"])

logger = logging.getLogger("opswitch.compile")


class Runner:
    def __init__(
        self, function: TracedFunction, pipeline: Pipeline, scheduler: Scheduler, is_tuned: bool,
        beside_blas: list[bool],
    ) -> None:  # fmt: skip
        """The parts of one function share `beside_blas`: whether Python runs a product in any."""
        self._beside_blas, self.is_part = beside_blas, type(function.body) is not Body
        self.function, function.is_tuned = function, is_tuned
        function.why_not_native = why_not_native
        self._make_programs = partial(
            Programs, function, scheduler, partial(pipeline.for_running, is_tuned=is_tuned)
        )
        self.programs, self._allowance = self._make_programs(), Allowance()
        self._runs = self._abandoned = 0
        #: The program that was chosen last, whether it ran or not.
        self.latest: Built | None = None

    def run(self, call: Call) -> Any:
        """The function's result, or a `Declined`."""
        if self.function.mode is not Mode.PARTIAL:
            return self._run_whole(call)
        if isinstance(found := self._chosen(call), Declined):
            return found
        built, match = found.built, found.match
        if isinstance(built, Failure):
            return Declined(built.reason.cause, True, built)
        self.latest, payoff = built, built.payoff
        assert payoff is not None
        declined = self.why_not(built)
        self._allowance.ran(payoff.plain, not declined)
        if declined:
            return declined
        try:
            self._runs += 1
            outputs = found.run()
        except Exception as error:
            logger.debug("the graph of %s raised an error", self.function, exc_info=True)
            if type(error) is UnexpectedShape or (
                type(error) is Abandoned and self._gives_up_often()
            ):
                self.function.history.unsure_lines.update(_lines_to_avoid(error, built))
                self.function.forget()
                self.programs = self._make_programs()
            if not payoff.can_rerun and built.program.takes(match.given):
                raise
            return _RAISED
        return built.recording.result(outputs, match)

    def _gives_up_often(self) -> bool:
        """An error now and then is no reason to stop compiling a loop."""
        self._abandoned += 1
        return self._abandoned >= _MOST_ABANDONED and 2 * self._abandoned > self._runs

    def why_not(self, built: Built) -> Declined | None:
        if (payoff := built.payoff) is None:
            return None
        pays = payoff.gain > BESIDE_BLAS * (self._beside_blas[0] or payoff.blas[1])
        if not (pays or self.function.is_tuned or current_flags().prefer):
            self._beside_blas[0] |= payoff.blas[0] and self.is_part
            return TOO_SMALL if payoff.has_arrays else NO_ARRAYS
        return None if _QUIET.issuperset(np.geterr().values()) else _ERRSTATE

    def _chosen(self, call: Call) -> Found | Declined:
        try:
            if found := self.programs.known(call):
                return found
            function = self.function
            given = next((each.given for each in function.matches(call)), call.args)
            if not self._allowance.allows(elements_in(given)):
                return _TOO_MANY
            traces, found = function.trace_count, self.programs.find(call)
        except OpswitchError:
            return _RAISED  # An array is not valid, which the function itself may not mind.
        time, calls = 0.0, 0
        if isinstance(built := found.built, Built) and built.payoff:
            time, calls = built.payoff.plain, len(built.recording.graph.nodes)
        self._allowance.built(
            time, calls, function.trace_count > traces, elements_in(found.match.given)
        )
        return found

    def _run_whole(self, call: Call) -> Any:
        built = (found := self.programs.find(call)).built
        assert isinstance(built, Built)
        try:
            return built.recording.result(found.run(), found.match)
        except Abandoned:
            nodes = built.recording.graph.nodes
            if self.function.mode is Mode.OWNING or any(map(is_lasting, nodes)):
                raise
        except IndexError:
            # `bincount` makes its result longer, where its generated loop refuses an index.
            graph = built.recording.graph
            can_rerun = self.function.mode is not Mode.OWNING and not fails_midway(graph)
            if not (can_rerun and any(map(counts, graph.nodes))):
                raise
        except NotFinite:
            # Running again would repeat the writes that were already made.
            if in_float32.get() or any(node.has_effects for node in built.recording.graph.nodes):
                raise
            with Assigned(in_float32, True):
                return self._run_whole(call)
        # Outside the handler, so that its error is not taken for the cause of the function's own.
        return call.fn(*call.args, **call.kwargs)


def _lines_to_avoid(error: UnexpectedShape | Abandoned, built: Built) -> set[str]:
    """It is not known which region has led to a failed check after it."""
    bodies = filter(None, map(region_of, built.recording.graph.nodes))
    sites = [each.site for each in bodies if each.site and type(error) is Abandoned]
    return {error.source, *(site.source for site in sites)}
