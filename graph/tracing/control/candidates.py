"""The choice of the statements that become regions.

Tracing has no effects, so a choice is made by trying: an attempt that finds that it should have
chosen otherwise notes that, and is refused. The next one starts from the notes.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Set
from functools import partial
from types import FunctionType, TracebackType
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from opswitch.graph.syntax.marking import Site
from opswitch.graph.tracing.control import counting
from opswitch.graph.tracing.control.counting import Counted, as_index
from opswitch.graph.tracing.control.rolling import MOST_PATHS, TOO_MANY_PATHS, Outcome, Roller
from opswitch.graph.tracing.control.snapshot import Unrollable
from opswitch.graph.tracing.errors import cause_of, first_refusal, in_engine, refused
from opswitch.graph.tracing.lowering.numbers import is_run_time
from opswitch.graph.tracing.scalars import Number, plain
from opswitch.operators.primitives.control import require
from opswitch.storage import Tensor
from opswitch.storage.lengths import is_free

if TYPE_CHECKING:
    from opswitch.graph.tracing.sandbox.guarded import GuardedSandbox

# A shorter loop is unrolled, which lets its passes be fused with each other.
_LEAST_TRIPS = 12
# How often a loop is taken to run if its count may grow, is that of an inner one, or is unknown.
_GROWING_TRIPS, _INNER_TRIPS, _WHILE_TRIPS = 1000, 32, 100
_MOST_PEELED = 2
# Paths multiply in nested regions. This many calls take a few seconds to trace.
_MOST_CALLS = 30_000


@attrs.define
class Choices:
    """What the attempts at one trace have found.

    marks_all: every function is marked, and not only those with loops.
    opened: the statements that are to be regions, whatever their count of trips.
    closed: those that cannot be, each with the reason.
    peeled: for a loop, how many of its first passes run before the region.
    calls: how many have been recorded inside regions.
    """

    marks_all: bool = False
    opened: set[Site] = attrs.Factory(set)
    closed: dict[Site, str] = attrs.Factory(dict)
    peeled: Counter[Site] = attrs.Factory(Counter)
    calls: int = 0

    @property
    def version(self) -> object:
        return self.marks_all, len(self.opened), len(self.closed), self.peeled.total()


class _Raising(BaseException):
    """Ends a path at a `raise`, whose message may need values."""


class Run:
    """One run of a marked statement, as written."""

    def __init__(
        self, control: "Control | None", site: Site, items: Any, can_open: bool = False
    ) -> None:
        self.control, self.site, self._items, self.can_open = control, site, items, can_open
        self.is_loop = self.is_open = False
        self.answers: Iterator[bool] | None = None

    def __iter__(self) -> Iterator[Any]:
        items = self._items
        return iter(items.anew() if type(items) is Counted else items)

    def __enter__(self) -> None:
        if self.control:
            self.control.stack.append(self)

    def __exit__(self, kind: Any, error: BaseException | None, _: TracebackType | None) -> Any:
        if self.control and self in self.control.stack:
            del self.control.stack[self.control.stack.index(self) :]


class _PathRun(Run):
    """One path of a region. A loop's body runs at most once."""

    def __init__(
        self, control: "Control", site: Site, items: Any, position: Any, count: Any
    ) -> None:
        super().__init__(control, site, items)
        self.is_open, self.outcome = True, Outcome()
        self._position, self._count = position, count

    def __iter__(self) -> Iterator[Any]:
        if self._position is not None and not self._position < as_index(self._count):
            self.outcome = Outcome(exhausted=True)
        elif self._position is None and self.site.kind == "for":
            yield from super().__iter__()
        else:
            yield None if self._position is None else self._items.item(self._position)
            self.outcome = self.outcome._replace(repeats=not self.outcome.failed)

    def __exit__(self, kind: Any, error: BaseException | None, _: TracebackType | None) -> bool:
        assert self.control is not None
        if refusal := first_refusal():
            self.control.close_all(refusal)
        super().__exit__(kind, error, None)
        if refusal and error is None:
            raise refusal
        if refusal or isinstance(error, KeyboardInterrupt):
            return False
        self.outcome = Outcome(failed=True) if error else self.outcome
        return True


class Control:
    """The regions of one attempt.

    rolled: the statements that have become regions.
    suggestion: one that could take in the branch at which the attempt has failed.
    """

    def __init__(self, sandbox: "GuardedSandbox", choices: Choices, unsure: Set[str]) -> None:
        self.sandbox, self.tracer, self.choices, self._unsure = (
            sandbox,
            sandbox.tracer,
            choices,
            unsure,
        )
        self.stack: list[Run] = []
        self.rolled: set[Site] = set()
        self.suggestion: Callable[[], None] | None = None
        self._version, self._forking = choices.version, set[Site]()

    @property
    def has_tried_enough(self) -> bool:
        return self.choices.calls > _MOST_CALLS

    def _again(self) -> Exception:
        return refused("it has to be traced again")

    def _can_open(self, site: Site) -> bool:
        return (
            site not in self.choices.closed
            and not self.has_tried_enough
            and site.source not in self._unsure
        )

    def _open(self, sites: Iterable[Site]) -> None:
        self.choices.marks_all = True
        self.choices.opened.update(sites)

    def close(self, site: Site, cause: str) -> None:
        """Only the first thing that goes wrong in an attempt says anything of a statement."""
        if self.choices.version == self._version and site is not None:
            self.choices.closed[site] = cause

    def close_all(self, refusal: Exception) -> None:
        if self.choices.version == self._version:
            self.choices.closed |= dict.fromkeys((x.site for x in self.stack), cause_of(refusal))

    def close_rolled(self, cause: str) -> None:
        self.choices.closed |= dict.fromkeys(self.rolled, cause)

    def blame_loops(self, sites: Set[Site]) -> None:
        for run in reversed(self.stack):
            if run.is_open and run.site in sites:
                self.close(run.site, "it needs the value of a number that the loop changes")

    def open_inner_choices(self) -> None:
        """Their paths then join again, and do not multiply."""
        if sites := {x for x in self._forking - self.choices.opened if self._can_open(x)}:
            self._open(sites)
            raise self._again()

    def truth(self, value: Tensor) -> bool | None:
        """The answer that the current path gives, or None if no region takes the test in."""
        above = [*itertools.takewhile(lambda x: not (x.is_open or x.answers), reversed(self.stack))]
        home = self.stack[-1 - len(above)] if len(above) < len(self.stack) else None
        waiting = [run for run in above if run.can_open and self._can_open(run.site)]
        if home is None:
            if waiting or not self.choices.marks_all:
                self.suggestion = partial(self._open, [run.site for run in waiting[:1]])
            elif causes := [
                self.choices.closed[x.site] for x in above if x.site in self.choices.closed
            ]:
                raise refused(f"it branches on a traced value, and {causes[0]}")
            return None
        if loops := [run.site for run in waiting if run.is_loop]:
            self._open(loops[:1])
            raise self._again()
        self._forking.update(run.site for run in waiting[:1])
        is_flag = value.kind is np.generic and value.dtype == bool
        condition = value if is_flag else value[(0,) * value.ndim] != 0
        if home.answers is None:
            return self._fork(home.site, condition)
        answer = next(home.answers)
        require(condition if answer else ~condition)
        return answer

    def _fork(self, site: Site, condition: Tensor) -> bool:
        exploration = self.tracer.explorations[-1]
        # Each test adds a path, and the first one through an unrolled `while` would never end.
        if len(exploration.answers) > MOST_PATHS:
            self.open_inner_choices()
            self.close(site, TOO_MANY_PATHS)
            raise refused(TOO_MANY_PATHS)
        return exploration.fork(self.tracer.slot_under(condition))

    def raising(self) -> None:
        run = next((x for x in reversed(self.stack) if type(x) is _PathRun), None)
        if run and self.tracer.explorations[-1].answers:
            run.outcome = Outcome(failed=True)
            raise _Raising

    def runs(self, site: Site, holder: FunctionType, iterable: Any) -> Iterator[Run]:
        items = counting.counted(iterable) if site.kind == "for" else None
        count: Any = items.count if items else None
        is_loop = site.kind == "while" or count is not None
        can_open = site.kind != "for" or items is not None
        is_wanted = can_open and self._can_open(site)
        if not (is_wanted and (site in self.choices.opened or self._is_long(count))):
            run = Run(
                self, site, self._passes(site) if site.kind == "while" else iterable, can_open
            )
            run.is_loop = is_loop
            yield run
            return
        if not self.choices.marks_all:
            self._open(())
            raise self._again()
        peeled = self.choices.peeled[site]
        for position in range(peeled):
            if count is not None and not position < count:
                return
            has_ended: list[bool] = []
            item = items.item(position) if items else None
            yield Run(
                self, site, itertools.chain([item], iter(partial(has_ended.append, True), None))
            )
            if not has_ended:
                return
        is_known = count is not None and not (is_run_time(count) or is_free(count))
        if is_known and not count > peeled:
            return
        roller = Roller(
            self,
            site,
            holder,
            None if count is None else peeled,
            _trips(count),
            count if type(count) is int else None,
            is_known,
        )
        yield from self._paths(roller, items, count)

    def _paths(self, roller: Roller, items: Counted | None, count: Any) -> Iterator[Run]:
        runs, outcome, site = roller.runs(), None, roller.site
        while True:
            try:
                position = in_engine(self._next, runs, outcome, site)
            except _Finished as finished:
                answers = finished.args[0]
                break
            run = _PathRun(self, site, items, position, count)
            yield run
            outcome = run.outcome
        if answers is not None:
            run = Run(self, site, [None] if site.kind == "while" else items)  # type: ignore[assignment]
            run.answers = iter(answers)
            yield run

    def _next(self, runs: Any, outcome: Outcome | None, site: Site) -> Any:
        try:
            return runs.send(outcome)
        except StopIteration as stop:
            raise _Finished(stop.value) from None
        except Unrollable as why:
            is_loop = site.kind != "once" and self.choices.peeled[site] < _MOST_PEELED
            if why.may_settle and is_loop and self.choices.version == self._version:
                self.choices.peeled[site] += 1
            self.close(site, str(why))
            raise refused(str(why)) from None
        except Exception as error:
            self.close(site, cause_of(error))
            raise

    def _is_long(self, count: Any) -> bool:
        if count is None or is_run_time(count) or is_free(count):
            return count is not None
        changing = self.tracer.arithmetic.changing
        keeps_changing = type(count) is Number and not changing.keys().isdisjoint(count.sources)
        return keeps_changing or bool(count >= _LEAST_TRIPS)

    def _passes(self, site: Site) -> Iterator[None]:
        """Those of a `while`, which becomes a region once it has shown to be long."""
        recorded = self.tracer.count
        for number in itertools.count():
            if number == _LEAST_TRIPS and self.tracer.count > recorded and self._can_open(site):
                self._open([site])
                raise self._again()
            yield


class _Finished(BaseException):
    pass


def _trips(count: Any) -> int:
    if count is None or is_run_time(count):
        return _WHILE_TRIPS if count is None else _INNER_TRIPS
    return count if type(count) is int else max(int(plain(count)), _GROWING_TRIPS)
