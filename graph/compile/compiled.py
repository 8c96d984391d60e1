"""`compile`: a function that runs as graphs wherever that is safe and pays."""

import functools
import inspect
import logging
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, overload

import numpy as np
from typing_extensions import ParamSpec, TypeVar

from opswitch.dispatch import hooks
from opswitch.dispatch.settings import current_flags
from opswitch.graph.compile import pickling
from opswitch.graph.compile.pipeline import Pipeline, Quantizer
from opswitch.graph.compile.programs import Built
from opswitch.graph.compile.runner import Declined, Runner
from opswitch.graph.compile.splitting import Splitter
from opswitch.graph.execution.report import GraphPlan, joined, report
from opswitch.graph.execution.schedule import schedule
from opswitch.graph.gradients.tape import Taped
from opswitch.graph.tracing import trees
from opswitch.graph.tracing.arguments import Mode
from opswitch.graph.tracing.errors import in_engine
from opswitch.graph.tracing.function import TracedFunction
from opswitch.graph.tracing.recording import Call
from opswitch.graph.tracing.replay import replay
from opswitch.graph.tracing.sandbox.following import call_traced, graphs_sandbox
from opswitch.graph.tracing.scalars import concrete
from opswitch.graph.tracing.stand_ins import operand
from opswitch.graph.tuning.tuner import Tune, Tuner
from opswitch.runtime.dynamo import is_in_dynamo, outside_dynamo
from opswitch.runtime.errors import InvalidOption

# After this many like calls in a row that ran as written, only one in `_LOOKS_AGAIN` looks for a
# graph, in case the state outside has grown.
_IDLE_CALLS, _LOOKS_AGAIN = 8, 32

P = ParamSpec("P", default=...)
R_co = TypeVar("R_co", covariant=True, default=Any)

logger = logging.getLogger("opswitch.compile")


class Unfinished(NamedTuple):
    """What a model returns where no trace can go on, as shapes or branches depend on values.

    Its graph ends with the arrays in `values`, and the model's `resume` then gets them computed.
    """

    why: str
    place: Any
    values: Any


class Compiled(Generic[P, R_co]):
    """A function that runs as graphs. Call it like the original; `plan` shows what would run."""

    def __init__(
        self,
        function: TracedFunction,
        tune: Tune = False,
        quantizer: Quantizer | None = None,
        passes: type[Pipeline] = Pipeline,
    ) -> None:
        fn, self._parameters = function.fn, function.parameters
        functools.update_wrapper(self, fn, updated=())
        self._function, self._tune, self._carrier = function, tune, pickling.carrier_for(fn)
        self._pipeline = passes(quantizer, owns=function.mode is Mode.OWNING)
        scheduler = schedule if tune is False else Tuner(tune).schedule
        runner_for = functools.partial(
            Runner,
            pipeline=self._pipeline,
            scheduler=scheduler,
            is_tuned=tune is not False,
            beside_blas=[False],
        )
        self._runner, self._splitter = runner_for(function), Splitter(fn, runner_for)
        self._idle_key: Hashable = None
        self._idle_calls, self._has_spoken = 0, False
        #: The names of the positional parameters, which may also be passed by keyword.
        self.input_names: tuple[str, ...] = self._parameters.names
        #: The names of the results, for a model from an ONNX file.
        self.output_names: tuple[str, ...] = getattr(fn, "output_names", ())
        interface = getattr(fn, "interface", None) if hasattr(fn, "resume") else None
        #: What an ONNX file declares of each input and output: its `name`, `dtype` and `shape`.
        self.inputs: tuple[Any, ...] = interface.inputs if interface else ()
        self.outputs: tuple[Any, ...] = interface.outputs if interface else ()
        #: An ONNX file's producer, description, opsets and properties.
        self.metadata: Any = interface and interface.metadata

    @property
    def trace_count(self) -> int:
        """How often the function, or a part of it between breaks, has been traced."""
        return self._function.trace_count + self._splitter.trace_count

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_in_dynamo():
            return outside_dynamo(self, args, kwargs)
        function = self._function
        if hooks.trace_for(args) or (hooks.tape_level.get() >= 0 and _has_traced((args, kwargs))):
            return in_engine(self._inside_a_trace, args, kwargs)
        if function.mode is Mode.OWNING:
            return self._finished(self._runner.run(self._call(args, kwargs)), args, kwargs)
        if function.mode is Mode.WHOLE:
            return self._runner.run(Call(function.fn, args, kwargs))
        if self._idle_calls >= _IDLE_CALLS and self._idle_key == _likeness(args, kwargs):
            self._idle_calls += 1
            if self._idle_calls % _LOOKS_AGAIN:
                return function.fn(*args, **kwargs)
        declined = self._runner.run(Call(function.fn, args, kwargs))
        if type(declined) is not Declined:
            self._idle_calls, self._has_spoken = 0, True
            return declined
        tally = self._splitter.tally[0]
        result = (self._splitter.in_parts(function.fn) if declined.splits else function.fn)(
            *args, **kwargs
        )
        if self._splitter.tally[0] == tally:
            self._ran_as_written(declined, _likeness(args, kwargs))
        else:
            self._idle_calls, self._has_spoken = 0, True
        return result

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    else:
        __call__ = _run

    def _ran_as_written(self, declined: Declined, key: Hashable) -> None:
        self._idle_calls, self._idle_key = self._idle_calls * (key == self._idle_key) + 1, key
        if not self._has_spoken:
            self._has_spoken = True
            place = f" ({declined.failure.reason.source})" if declined.failure else ""
            logger.info("%s runs as written: %s%s", self._function, declined.why, place)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], dry: bool = False) -> Call:
        if self._function.mode is Mode.OWNING:
            args, kwargs = self._parameters.normalized(args, kwargs)
        return Call(self._function.fn, args, kwargs, dry)

    def _finished(self, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fn: Any = self._function.fn
        resumes = type(result) is Unfinished and hasattr(fn, "resume")
        return fn.resume(result, args, kwargs) if resumes else result

    def _inside_a_trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A model gives the outer trace its graph, with its own weights and its int8 form."""
        function = self._function
        if function.mode is not Mode.OWNING:
            return call_traced(function.fn, *args, **kwargs)
        leaves, structure = trees.flatten((args, kwargs))
        args, kwargs = trees.unflatten(structure, [concrete(operand(each)) for each in leaves])
        call = self._call(args, kwargs, dry=True)
        if self._pipeline.quantizer is None:
            return self._finished(function.fn(*call.args, **call.kwargs), args, kwargs)
        recording, match = function.trace(call)
        if sandbox := graphs_sandbox():
            sandbox.require("{}({}) is not None", match.form.read_outside, function.fn)
        is_float32 = any(type(each) is Taped for each in match.given)
        with function.lock():
            graph = recording.graph if is_float32 else self._pipeline(recording.graph)
        return self._finished(recording.result(replay(graph, match.given), match), args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """A compiled method is bound. Any other function that a class holds is not."""
        defined_in = getattr(self, "__qualname__", "").rpartition(".")[0]
        is_method = self.input_names[:1] in (("self",), ("cls",)) or (
            inspect.isfunction(self._function.fn)
            and any(each.__qualname__ == defined_in for each in type(instance).__mro__)
        )
        return _Method(self, instance) if is_method and instance is not None else self

    def plan(self, /, *args: Any, **kwargs: Any) -> GraphPlan:
        """The steps and the breaks of this call, which is not made. Arrays may be Specs."""
        built = self._runner.programs.find(call := self._call(args, kwargs, dry=True)).built
        if isinstance(built, Built):
            return self._plan_of(self._runner, built)
        programs, breaks = self._splitter.planned(call)
        plans = [self._plan_of(*each) for each in programs]
        return joined(plans, breaks or [built.reason])

    def _plan_of(self, runner: Runner, built: Built) -> GraphPlan:
        recording, declined = built.recording, runner.why_not(built)
        names = [self._parameters.name(path) if path else "" for path in recording.form.paths]
        is_model = hasattr(self._function.fn, "resume")
        returned = recording.described() if is_model else None
        return report(
            built.program,
            names,
            rest=returned.why if type(returned) is Unfinished else None,
            checked_bytes=recording.form.checked_bytes,
            as_written=declined and declined.why,
        )

    def __reduce__(self) -> str | tuple[Any, ...]:
        return pickling.reduced(self, self._function, (self._tune, self._pipeline.quantizer))

    def __repr__(self) -> str:
        return f"<{'quantized' if self._pipeline.quantizer else 'compiled'} {self._function}>"


def _has_traced(tree: Any) -> bool:
    return any(isinstance(each, hooks.Traced) for each in trees.flatten(tree)[0])


def _likeness(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """The same for calls whose arguments are about as large, under the same settings."""
    given = (*args, *kwargs.values())
    sizes = [x.size if type(x) is np.ndarray else x if type(x) is int else 0 for x in given]
    return current_flags(), *map(int.bit_length, sizes)


class _Method(functools.partial[Any]):
    def plan(self, /, *args: Any, **kwargs: Any) -> GraphPlan:
        compiled: Compiled = self.func  # type: ignore[assignment]
        return compiled.plan(*self.args, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "input_names", "trace_count"):
            raise AttributeError(name)
        return getattr(self.func, name)


def is_compiled(fn: object) -> bool:
    return isinstance(fn, Compiled | _Method)


def as_model(fn: Callable[..., Any], tune: Tune = False) -> Compiled:
    """For a function of the engine's, such as a file's network."""
    return Compiled(TracedFunction(fn, Mode.OWNING), tune)


def owning(model: Callable[..., Any]) -> tuple[TracedFunction, Tune]:
    """The function behind `model`, to be traced as one graph that has its own weights."""
    if type(model) is _Method:
        function, tune = owning(model.func)
        # The arrays of a compiled method's object are its weights.
        return TracedFunction(functools.partial(function.fn, *model.args), Mode.OWNING), tune
    if not isinstance(model, Compiled):
        return TracedFunction(model, Mode.OWNING), False
    function = model._function
    is_owning = function.mode is Mode.OWNING
    return function if is_owning else TracedFunction(function.fn, Mode.OWNING), model._tune


def pipeline_of(model: Callable[..., Any]) -> Pipeline:
    is_model = isinstance(model, Compiled) and model._function.mode is Mode.OWNING
    return model._pipeline if is_model else Pipeline(owns=True)  # type: ignore[attr-defined]


@overload
def compile(
    fn: Callable[P, R_co], *, fullgraph: bool = ..., tune: Tune = ...
) -> Compiled[P, R_co]: ...
@overload
def compile(
    *, fullgraph: bool = ..., tune: Tune = ...
) -> Callable[[Callable[P, R_co]], Compiled[P, R_co]]: ...
def compile(fn: Any = ..., *, fullgraph: bool = False, tune: Tune = False) -> Any:
    """A function that does what `fn` does, with its NumPy and operator calls run as fused graphs.

    What cannot be compiled runs in Python, and so does what would gain nothing. With
    `fullgraph=True` all of it is compiled, at any size, and a break is an error.

    With `tune=True`, the first call at each size times every step's candidates and keeps the
    fastest that is accurate. With a path, the choices are also read from that file and saved there.
    """
    if type(fullgraph) is not bool:
        raise InvalidOption(f"fullgraph must be True or False, got {fullgraph!r}")
    if fn is ...:
        return functools.partial(compile, fullgraph=fullgraph, tune=tune)
    return Compiled(TracedFunction(fn, Mode.WHOLE if fullgraph else Mode.PARTIAL), tune)
