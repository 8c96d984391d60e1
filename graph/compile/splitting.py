"""Running a function that has breaks: graphs for the runs of statements between them."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any

from opswitch.dispatch.settings import current_flags
from opswitch.graph.compile.programs import Built
from opswitch.graph.compile.runner import NO_ARRAYS, Declined, Runner
from opswitch.graph.compile.statements import HOLDER, HOOKS, Rewritten
from opswitch.graph.syntax.source import cells_of, source_of
from opswitch.graph.tracing.arguments import Mode
from opswitch.graph.tracing.errors import Break, require_no_refusal
from opswitch.graph.tracing.function import Failure, TracedFunction
from opswitch.graph.tracing.recording import Body, Call
from opswitch.graph.tracing.sandbox.following import package_of_function
from opswitch.graph.tracing.sandbox.guarded import GuardedSandbox, Unknown
from opswitch.graph.tracing.sandbox.library import is_users_module, unbound
from opswitch.graph.tracing.sandbox.script import Place
from opswitch.runtime.caches import Bounded
from opswitch.runtime.callers import in_users_code
from opswitch.runtime.scoping import Assigned

_MOST_FUNCTIONS = 256


class _Run(Body):
    """Some statements in a row. `position` is the one at which the latest trace stopped."""

    def __init__(self, rewritten: Rewritten, numbers: range) -> None:
        self.numbers, self._unread = numbers, rewritten.unread_after(numbers)
        self._rewritten = rewritten
        self.position: int | None = None

    def run(self, sandbox: GuardedSandbox, call: Call) -> None:
        holder = sandbox.guards.root(call.fn, "fn", ("locals",))
        for number in self.numbers:
            self.position, code = number, self._rewritten.statements[number].code
            assert code is not None
            statement = sandbox.with_code(holder, code)
            sandbox.mark(statement, partial(self._rewritten.marked, number))
            with Assigned(in_users_code, True):
                statement()
            require_no_refusal()
        self.position = None

    def is_kept(self, place: Place) -> bool:
        return not (place.is_local and place.path[1] in self._unread)


class Parts:
    """What is known of one function's statements. Its driver calls `run` and `callee`."""

    def __init__(self, splitter: "Splitter", rewritten: Rewritten) -> None:
        self._splitter, self.rewritten, self.tally = splitter, rewritten, splitter.tally
        statements = rewritten.statements
        #: Whether a run begins at each statement.
        self.starts = [
            each.end > at and (not at or statements[at - 1].end != each.end)
            for at, each in enumerate(statements)
        ]
        for each in statements:
            for block in filter(None, each.blocks):
                self.starts[block.start] = statements[block.start].end > block.start
        self.breaks: dict[int, Break] = {}
        self.runners: dict[int, Runner] = {}
        self._stops: dict[int, int] = {}

    def callee(self, number: int, function: Any) -> Any:
        is_in_python = number in self.breaks or self.rewritten.statements[number].end == number
        return self._splitter.in_parts(function) if is_in_python else function

    def run(self, start: int, holder: FunctionType) -> int:
        """The count of statements that a graph has done."""
        while runner := self._runner(start):
            outcome = runner.run(Call(holder, (), {}))
            if type(outcome) is not Declined:
                self.tally[0] += 1
                return len(_numbers(runner))
            if outcome is NO_ARRAYS and not current_flags().prefer:
                self.starts[start] = False
            if outcome.failure is None:
                break
            self._shorten(_numbers(runner), outcome.failure)
        return 0

    def _runner(self, start: int) -> Runner | None:
        if start not in self.runners:
            stop = self._stops.get(start, self.rewritten.statements[start].end)
            stop = min([stop, *(at for at in self.breaks if start <= at < stop)])
            if stop == start:
                return None
            # The holder itself would keep the variables of one call alive.
            function = TracedFunction(
                self.run, Mode.PARTIAL, _Run(self.rewritten, range(start, stop))
            )
            self.runners[start] = self._splitter.runner_for(function)
        return self.runners.get(start)

    def _shorten(self, numbers: range, failure: Failure) -> None:
        """If no statement is to blame, the run may have ended on a value that it cannot give."""
        at = numbers.start if len(numbers) == 1 else failure.position
        stop = following = numbers.stop - 1 if at is None else at
        if at is not None:
            self.breaks[at], self.starts[at], following = failure.reason, False, at + 1
        if following < numbers.stop:
            self.starts[following], self._stops[following] = True, numbers.stop
        self._stops[numbers.start] = stop
        if retired := self.runners.pop(numbers.start, None):
            self._splitter.retired_traces += retired.function.trace_count

    def planned(
        self, function: FunctionType, variables: dict[str, Any]
    ) -> Iterator[tuple[int, Runner]]:
        """Each run that can be traced without running anything. Its `latest` is its program."""
        assert self.rewritten.driver is not None
        code = next(
            x for x in self.rewritten.driver.co_consts if getattr(x, "co_name", "") == HOLDER
        )
        for name, cell in cells_of(function).items():
            variables |= {name: cell.cell_contents} if cell != CellType() else {}
        cells = {
            x: CellType(variables[x]) if x in variables else CellType() for x in code.co_freevars
        }
        holder = FunctionType(code, function.__globals__, closure=tuple(cells.values()))
        return self._planned(self.rewritten.top, holder, cells)

    def _planned(
        self, block: range, holder: FunctionType, cells: dict[str, CellType]
    ) -> Iterator[tuple[int, Runner]]:
        at = block.start
        while at < block.stop:
            if runner := self._runner(at):
                built, match, *_ = runner.programs.find(Call(holder, (), {}, dry=True))
                if isinstance(built, Failure):
                    self._shorten(_numbers(runner), built)
                    continue
                runner.latest, outputs = built, built.recording.graph.outputs
                built.recording.result([slot.spec for slot in outputs], match, stores=False)
                yield at, runner
                at = _numbers(runner).stop
                continue
            statement = self.rewritten.statements[at]
            inner = [self.rewritten.statements[x].binds for each in statement.blocks for x in each]
            for name in statement.binds.difference(*inner) & cells.keys():
                cells[name].cell_contents = Unknown()
            for each in statement.blocks:
                yield from self._planned(each, holder, cells)
            at += 1


def _numbers(runner: Runner) -> range:
    return runner.function.body.numbers  # type: ignore[attr-defined, no-any-return]


class Splitter:
    """The parts of a compiled function and of its helpers. `tally` counts the graphs that ran."""

    def __init__(
        self, fn: Callable[..., Any], runner_for: Callable[[TracedFunction], Runner]
    ) -> None:
        self._package, self.runner_for = package_of_function(fn), runner_for
        self.tally, self.retired_traces = [0], 0
        self._parts: Bounded[tuple[CodeType, str], Parts | None] = Bounded(_MOST_FUNCTIONS)

    def all_parts(self) -> list[Parts]:
        return [each for each in self._parts.snapshot().values() if each]

    @property
    def trace_count(self) -> int:
        runners = [runner for each in self.all_parts() for runner in [*each.runners.values()]]
        return self.retired_traces + sum(each.function.trace_count for each in runners)

    def parts_of(self, function: FunctionType) -> Parts | None:
        code = function.__code__
        if (key := (code, code.co_filename)) not in self._parts:
            namespace = function.__globals__
            is_users = is_users_module(namespace.get("__name__"), code.co_filename, self._package)
            source = source_of(code, namespace) if is_users else None
            rewritten = source and Rewritten(code, source)
            self._parts[key] = Parts(self, rewritten) if rewritten and rewritten.driver else None
        return self._parts.find(key)

    def in_parts(self, function: Any) -> Any:
        """The same function with its driver's code, if it has one."""
        inner, args, kwargs = _as_function(function)
        parts = self.parts_of(inner) if type(inner) is FunctionType else None
        if parts is None or (code := parts.rewritten.driver) is None:
            return function
        cells = cells_of(inner)
        closure = tuple([CellType(parts) if x == HOOKS else cells[x] for x in code.co_freevars])
        made = FunctionType(code, inner.__globals__, None, inner.__defaults__, closure)
        made.__kwdefaults__ = inner.__kwdefaults__
        return partial(made, *args, **kwargs) if args or kwargs else made

    def planned(self, call: Call) -> tuple[list[tuple[Runner, Built]], list[Break]]:
        """The programs and the breaks that a dry run finds, and those of the calls so far."""
        runners, breaks = dict[tuple[int, int], Runner](), list[Break]()
        function, args, kwargs = _as_function(call.fn, call.args, call.kwargs)
        if type(function) is FunctionType and (parts := self.parts_of(function)):
            bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
            bound.apply_defaults()
            # What is unknown in a dry run must not become a break of the real calls.
            dry = Parts(Splitter(call.fn, self.runner_for), parts.rewritten)
            found = dict(dry.planned(function, dict(bound.arguments)))
            runners |= {(id(parts), at): each for at, each in found.items()}
            breaks += [each for each in dry.breaks.values() if each.cause != Unknown.CAUSE]
        for parts in self.all_parts():
            breaks += parts.breaks.values()
            for at, runner in [*parts.runners.items()]:
                known = runners.get((id(parts), at))
                if known is None or len(_numbers(known)) < len(_numbers(runner)):
                    covered = {(id(parts), x) for x in _numbers(runner)}
                    runners = {k: v for k, v in runners.items() if k not in covered}
                    runners[id(parts), at] = runner
        order = {id(each): at for at, each in enumerate(self.all_parts())}

        def place(key: tuple[int, int]) -> tuple[int, int, int]:
            statements = self.all_parts()[order[key[0]]].rewritten.statements
            return order[key[0]], statements[key[1]].node.lineno, key[1]

        chosen = [runners[key] for key in sorted(runners, key=place)]
        return [(x, x.latest) for x in chosen if x.latest], list(dict.fromkeys(breaks))


def _as_function(function: Any, *given: Any) -> tuple[Any, Any, Any]:
    """`unbound`, and then the `__call__` of an object that has one in Python."""
    function, args, kwargs = unbound(function, *given)
    if type(function) is not FunctionType:
        call = inspect.getattr_static(type(function), "__call__", None)
        if type(call) is FunctionType:
            return call, (function, *args), kwargs
    return function, args, kwargs
