"""A Python function with its traces, and the attempts that lead to one."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, NamedTuple

import attrs

from opswitch.dispatch import hooks
from opswitch.dispatch.keys import value_key
from opswitch.graph.ir import Graph
from opswitch.graph.regions import region_of
from opswitch.graph.syntax.marking import Site
from opswitch.graph.tracing import hazards
from opswitch.graph.tracing.arguments import Mode, Parameters, validated
from opswitch.graph.tracing.control.candidates import Choices
from opswitch.graph.tracing.errors import Break, cause_of, line_of
from opswitch.graph.tracing.recording import Body, Call, Match, Outcome, Recording, attempted
from opswitch.graph.tracing.sandbox.guards import Reader
from opswitch.graph.tracing.sandbox.history import Attempt, History
from opswitch.graph.tracing.sandbox.library import is_part_of_the_engine
from opswitch.graph.tracing.sandbox.script import Path, Place
from opswitch.graph.tracing.tracer import without_layout
from opswitch.graph.tracing.work import weights_to_pack
from opswitch.registry import plugins, table
from opswitch.runtime import locks
from opswitch.runtime.caches import Bounded
from opswitch.runtime.errors import LimitError, TracingError
from opswitch.storage import Spec

MAX_SIGNATURES = 32
# Where Python could read an array at a break, checking more than this on each call is no gain.
_MOST_READ_BYTES = 1 << 16

#: Set while a call that int8 could not answer runs again. Quantized models then stay float32.
in_float32: ContextVar[bool] = ContextVar("opswitch.in_float32", default=False)


class Failure(NamedTuple):
    """A trace that met a break. `position` is what the body said of its progress."""

    reason: Break
    position: int | None = None


class TracedFunction:
    """Traces once per signature, and again after an operator or a rule has been replaced."""

    def __init__(
        self,
        fn: Callable[..., Any],
        mode: Mode,
        body: Body | None = None,
        has_regions: bool = False,
    ) -> None:
        """One that owns its weights unrolls its loops, unless it `has_regions`."""
        self._has_regions = has_regions or mode is not Mode.OWNING
        self.fn, self.mode, self.body = fn, mode, body or Body()
        self.lock, self.history, self.trace_count = locks.PerProcess(), History(), 0
        #: A tuned function packs all its weights, as the choices in its file are for those.
        self.is_tuned = False
        #: Says which of a graph's regions cannot run as generated code, and why.
        self.why_not_native: Callable[[Graph], dict[Site, str]] = lambda graph: {}
        #: The latest first.
        self.forms: list[Reader] = []
        self.recordings: Bounded[Hashable, Recording | Failure] = Bounded(MAX_SIGNATURES)

    @locks.lazy
    def parameters(self) -> Parameters:
        return Parameters(self.fn)

    def matches(self, call: Call) -> Iterator[Match]:
        for form in self.forms:
            if found := form.read(*call):
                yield Match(form, *found)

    def key(
        self, form: Reader, leaves: Sequence[Any], describe: Callable[[Any], object]
    ) -> Hashable:
        baked_in = [value_key(leaves[at]) for at in form.baked_in]
        return form, *[describe(leaves[at]) for at in form.arrays], *baked_in

    def _filed_under(self, form: Reader, leaves: Sequence[Any]) -> Hashable:
        key = self.key(form, leaves, lambda each: without_layout(hooks.described(each)))
        return table.revision, key, in_float32.get()

    def known(self, match: Match, dry: bool) -> Recording | Failure | None:
        return self.recordings.find(self._filed_under(match.form, validated(match.given, dry)))

    def outcome(self, call: Call) -> tuple[Recording | Failure, Match]:
        """Only a function that may run in Python gives a `Failure`. Any other raises the error."""
        with self.lock():
            plugins.load()
            for match in self.matches(call):
                if (found := self.known(match, call.dry)) is not None:
                    return found, match
            revision, made = table.revision, self._settled(call, lambda _: None)
            if made.error and self.mode is not Mode.PARTIAL:
                raise made.error
            match = self._adopted(made)
            if made.error:
                reason = Break(line_of(made.error), cause_of(made.error))
                found = Failure(reason, getattr(self.body, "position", None))
                made.error.__traceback__ = None
            else:
                found = _recording(made, match)
            if revision == table.revision:
                self.recordings[self._filed_under(match.form, made.leaves)] = found
            return found, match

    def trace(self, call: Call) -> tuple[Recording, Match]:
        found, match = self.outcome(call)
        assert isinstance(found, Recording)
        return found, match

    def traced_anew(
        self, call: Call, spec_for: Callable[[Place], Spec | None]
    ) -> tuple[Recording, Match]:
        """A trace with other Specs than the call's own, which is not kept."""
        with self.lock():
            plugins.load()
            if (made := self._settled(call, spec_for)).error:
                raise made.error
            match = self._adopted(made)
            return _recording(made, match), match

    def keep(self, recording: Recording, match: Match, dry: bool) -> None:
        self.recordings[self._filed_under(match.form, validated(match.given, dry))] = recording

    def forget(self) -> None:
        self.forms, self.recordings = [], Bounded(MAX_SIGNATURES)

    def _adopted(self, made: Outcome) -> Match:
        new = made.match.form
        form = next((each for each in self.forms if each.key == new.key), new)
        form.baked_in |= made.baked_in
        self.forms = [form, *(each for each in self.forms if each is not form)][:MAX_SIGNATURES]
        return made.match._replace(form=form)

    def _settled(self, call: Call, spec_for: Callable[[Place], Spec | None]) -> Outcome:
        """Tracing has no effects, so each attempt can use what the one before has found."""
        self.trace_count += 1
        # The engine runs its own functions' graphs without their guards, or inside other traces.
        is_guarded = self.mode is not Mode.OWNING and not is_part_of_the_engine(call.fn)
        choices = Choices()
        attempt = Attempt(call.dry, spec_for, guards_comparisons=is_guarded)
        attempt.choices = choices if self._has_regions else None
        is_picky, slower = self.mode is Mode.PARTIAL, None

        def notes() -> object:
            past = self.history
            return len(past.growing), len(past.overwritten), len(past.unsure_lines), choices.version

        while True:
            known = notes()
            attempt.inspect = attempt.inspect or (hazards.LongLoops() if is_picky else None)
            # In a context of its own, so that no Ctrl-C leaves a tracer or a setting in force.
            made = copy_context().run(attempted, self.body, call, self.mode, self.history, attempt)
            following = None
            if notes() == known and made.error:
                following = self._after_error(made, attempt)
            elif notes() == known and (causes := self._unwanted_regions(made.graph)):
                choices.closed |= causes
                slower = slower or (None if is_picky else made)
            elif notes() == known:
                following = self._after_success(made, attempt)
            if notes() != known:
                following = attrs.evolve(attempt, inspect=None)
            if following is None:
                # A region that runs on NumPy is still better than no graph.
                return slower if made.error and slower else made
            attempt = following

    def _unwanted_regions(self, graph: Graph) -> dict[Site, str]:
        """Those whose statements are better unrolled or left to Python, each with the reason."""
        regions = [(node, body) for node in graph.nodes if (body := region_of(node))]
        found = {body.site: why for x, body in regions if (why := hazards.why_needless(graph, x))}
        found = found or (self.why_not_native(graph) if regions else {})
        return {site: cause for site, cause in found.items() if site is not None}

    def _after_error(self, made: Outcome, attempt: Attempt) -> Attempt | None:
        """Python may need contents that follow from the numbers and the arrays outside."""
        if isinstance(made.error, LimitError) or type(attempt.inspect) is partial:
            return None
        known = [each for each in made.wanted if all(self._can_freeze(made, at) for at in each)]
        paths: set[Any] = {made.match.form.paths[at] for each in known for at in each}
        if not paths <= attempt.frozen:
            return attrs.evolve(attempt, frozen=attempt.frozen | paths, inspect=None)
        has_numbers = any(
            x is not None and at not in made.baked_in and at not in made.graph.inputs
            for at, x in enumerate(made.leaves)
        )
        # Code that is not in Python may take only real numbers.
        may_help = bool(known) or not isinstance(made.error, TracingError)
        if (control := made.control) and control.suggestion:
            control.suggestion()
        elif has_numbers and may_help and not attempt.bakes_numbers:
            return attrs.evolve(attempt, bakes_numbers=True, inspect=None)
        elif control and made.error and self.mode is not Mode.PARTIAL:
            # Unrolled, the loops may leave known what later code needs.
            long_loops = control.rolled - control.choices.opened
            control.choices.closed |= dict.fromkeys(long_loops, cause_of(made.error))
        return None

    def _can_freeze(self, made: Outcome, position: int) -> bool:
        path: Any = made.match.form.paths[position]
        if Place(None, "", path).is_argument or made.graph.inputs[position] in made.graph.written():
            return False
        is_large = made.leaves[position].nbytes > _MOST_READ_BYTES
        return self.mode is not Mode.PARTIAL or not (
            is_large or self.history.has_changed_often(path)
        )

    def _after_success(self, made: Outcome, attempt: Attempt) -> Attempt | None:
        history, paths = self.history, made.match.form.paths
        outside: Mapping[int, Path] = {
            at: path
            for at, path in enumerate(paths)
            if path and not (Place(None, "", path).is_argument or history.has_changed_often(path))
        }
        weights = weights_to_pack(made.graph, outside.keys(), self.is_tuned)
        if not (packed := {outside[at] for at in weights}) <= history.frozen:
            history.frozen |= packed
            return attrs.evolve(attempt, inspect=None)
        assert made.results is not None
        if self.mode is Mode.PARTIAL:
            is_observed = made.has_handlers or made.results.has_stores
            if found := hazards.first_unsafe(made.graph, is_observed, history.unsure_lines):
                stop = partial(hazards.stop_at, made.nodes.index(found[0]), found[1])
                return attrs.evolve(attempt, inspect=stop)
        return None

    def __str__(self) -> str:
        return getattr(self.fn, "__name__", type(self.fn).__name__)


def _recording(made: Outcome, match: Match) -> Recording:
    assert made.results is not None
    return Recording(made.graph, made.leaves, match.form, made.results)
