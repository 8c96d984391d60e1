"""One trace of a function: its graph, the guards under which it holds, and its results."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opswitch.graph.ir import Argument, Graph, Node
from opswitch.graph.tracing.arguments import Mode
from opswitch.graph.tracing.errors import add_line, located, refused
from opswitch.graph.tracing.results import Results, ResultWriter
from opswitch.graph.tracing.sandbox import library
from opswitch.graph.tracing.sandbox.following import package_of_function
from opswitch.graph.tracing.sandbox.guarded import GuardedSandbox
from opswitch.graph.tracing.sandbox.guards import Reader
from opswitch.graph.tracing.sandbox.history import Attempt, History
from opswitch.graph.tracing.sandbox.script import Equal, Place
from opswitch.registry.table import place_of
from opswitch.runtime.callers import in_users_code
from opswitch.runtime.errors import TracingError
from opswitch.runtime.scoping import Assigned
from opswitch.storage import Spec, Tensor


class Call(NamedTuple):
    """In a `dry` one, Specs and traced values may stand for the arrays."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dry: bool = False


class Match(NamedTuple):
    """What the guards of `form` have read in a call: the graph's arguments, and all of it."""

    form: Reader
    given: list[Any]
    places: Sequence[Any]


class Recording(NamedTuple):
    """`leaves` are the graph's arguments in the traced call, with a `Spec` for each array."""

    graph: Graph
    leaves: list[Any]
    form: Reader
    results: Results

    def described(self, specs: Sequence[Spec] | None = None) -> Any:
        """What the function returns, with a `Spec` for each output of the graph."""
        specs = specs or [slot.spec for slot in self.graph.outputs]
        return self.results.give(specs, _Arguments(), defaultdict(type(None)), False)

    def result(self, arrays: Sequence[Tensor], match: Match, stores: bool = True) -> Any:
        """Make the function's stores, and return what it returns."""
        results, given = self.results, match.given
        numbers = self.graph.with_numbers(given) if results.needs_numbers else given
        return results.give(arrays, numbers, match.places, stores)


class _Arguments:
    __getitem__ = staticmethod(Argument)


class Body:
    """How a call is run in a sandbox."""

    def run(self, sandbox: GuardedSandbox, call: Call) -> Any:
        guards, fn = sandbox.guards, call.fn
        args, kwargs = (guards.root(getattr(call, x), x, (x,)) for x in ("args", "kwargs"))
        sandbox.require("len({}) == {}", args, len(call.args))
        sandbox.require(
            *(
                ("tuple({}) == {}", kwargs, Equal(tuple(call.kwargs)))
                if call.kwargs
                else ("not {}", kwargs)
            )
        )
        given = [
            sandbox.enter(sandbox.read(x, at, "{}[{}]", args, at)) for at, x in enumerate(call.args)
        ]
        named = {
            name: sandbox.enter(sandbox.read(each, name, "{}[{}]", kwargs, name))
            for name, each in call.kwargs.items()
        }
        if library.is_part_of_the_engine(fn):
            return fn(*given, **named)
        inside = sandbox.enter(sandbox.read(fn, None, "{}", guards.root(fn, "fn", ("function",))))
        with Assigned(in_users_code, True):
            return inside(*given, **named)

    def is_kept(self, place: Place) -> bool:
        """Whether anything could read a store there."""
        return True


class Outcome(NamedTuple):
    """An attempt. With an `error`, the graph is what was traced before it, and has no results.

    nodes: all that were recorded, whether the graph needs them or not.
    wanted: for each value whose contents some code asked for, the leaves that it comes from.
    control: what it has made of loops and branches, if it could make anything of them.
    """

    graph: Graph
    leaves: list[Any]
    match: Match
    results: Results | None
    error: BaseException | None
    nodes: Sequence[Node]
    baked_in: frozenset[int]
    wanted: Sequence[Sequence[int]]
    has_handlers: bool
    control: Any


def attempted(body: Body, call: Call, mode: Mode, history: History, attempt: Attempt) -> Outcome:
    sandbox = GuardedSandbox(package_of_function(call.fn), mode, history, attempt, len(call.args))
    tracer, writer, results, error = sandbox.tracer, ResultWriter(sandbox), None, None
    try:
        with tracer.recording(keeps_numbers=True):
            with located():
                returned = body.run(sandbox, call)
            try:
                results = _results(writer, body, returned)
            except TracingError as refusal:
                add_line(refusal, place_of(call.fn))
                raise
    except KeyboardInterrupt:
        raise
    except BaseException as raised:
        error = raised
    sandbox.guard_operators()
    history.unsure_lines |= sandbox.doubtful_lines
    outputs = tuple(writer.outputs)
    steps = tuple(tracer.arithmetic.steps)
    whole = Graph(
        sandbox.inputs, tracer.constants, tuple(tracer.nodes), outputs, steps, tracer.exact_layouts
    )
    written = whole.written()
    changed = [at for at, slot in whole.inputs.items() if slot in written]
    form = sandbox.guards.reader(sandbox.leaves, [*whole.inputs], changed)
    given = [each and each.value for each in sandbox.leaves]
    history.overwritten |= sandbox.guards.overlapping([given[at] for at in changed])
    leaves = [whole.inputs[at].spec if at in whole.inputs else x for at, x in enumerate(given)]
    wanted = [*map(whole.inputs_behind, tracer.wanted)] if error else []
    match = Match(form, given, sandbox.guards.values)
    control = tracer.control
    sandbox.close()
    try:
        return Outcome(
            whole.pruned(), leaves, match, results, error,
            whole.nodes, frozenset(tracer.arithmetic.baked_in), wanted, sandbox.has_handlers,
            control,
        )  # fmt: skip
    finally:
        del error  # Its traceback holds this frame.


def _results(writer: ResultWriter, body: Body, returned: Any) -> Results:
    if grown := {each.place.path for each in writer.sandbox.state() if each.has_grown}:
        writer.sandbox.history.growing |= grown
        raise refused("it changes the length of a list from outside the function")
    results, tracer = writer.results(returned, body.is_kept), writer.sandbox.tracer
    if tracer.control and tracer.control.rolled:
        if tracer.exact_layouts:
            tracer.control.close_rolled(cause := "a write depends on whether a reshape is a view")
            raise refused(cause)
        written = {tracer.owners.get(x, x) for node in tracer.nodes for x in node.written}
        writer.sandbox.keep_apart(tracer.sharing.linked, written)
    return results


def graph_of(function: Callable[..., Any], leaves: Sequence[Any]) -> Recording:
    """A trace for the engine's own use, on Specs and numbers, which holds for this moment only."""
    call, attempt = (
        Call(function, tuple(leaves), {}, dry=True),
        Attempt(dry=True, bakes_numbers=True),
    )
    found = attempted(Body(), call, Mode.OWNING, History(), attempt)
    if found.error or found.results is None:
        raise found.error or AssertionError
    return Recording(found.graph, found.leaves, found.match.form, found.results)
