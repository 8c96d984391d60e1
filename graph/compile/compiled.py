"""`compile`: a function that is traced once, and then runs as a graph."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from opswitch.dispatch import hooks
from opswitch.graph.compile.pipeline import Pipeline, Quantizer
from opswitch.graph.compile.programs import Programs
from opswitch.graph.execution.report import GraphPlan, report
from opswitch.graph.execution.schedule import schedule
from opswitch.graph.gradients.backward import usable
from opswitch.graph.gradients.tape import Taped
from opswitch.graph.tracing.arguments import flattened, is_array, validated
from opswitch.graph.tracing.function import (
    TracedFunction,
    in_float32,
    under_name_of,
)
from opswitch.graph.tracing.replay import replay
from opswitch.graph.tracing.scalars import plain
from opswitch.graph.tuning.tuner import Tune, Tuner
from opswitch.operators.fused.loop_functions import NotFinite
from opswitch.runtime.scoping import Assigned


class Unfinished(NamedTuple):
    """What a model returns where no trace can go on, as shapes or branches depend on values.

    Its graph ends with the arrays in `values`, and the model's `resume` then gets them computed.
    """

    why: str
    place: Any
    values: Any


class Compiled:
    """A function that runs as a graph. Call it like the original; `plan` shows what would run."""

    def __init__(self, fn: Callable[..., Any], tune: Tune = False) -> None:
        self._assemble(TracedFunction(fn), tune, None)

    def _assemble(self, function: TracedFunction, tune: Tune, int8: Quantizer | None) -> None:
        functools.update_wrapper(self, function.fn, updated=())
        self._function, self._tune, self._pipeline = function, tune, Pipeline(int8)
        scheduled = schedule if tune is False else Tuner(tune).schedule
        passes = functools.partial(self._pipeline.for_running, is_tuned=tune is not False)
        self._programs = Programs(function, scheduled, passes)
        #: The names of the positional parameters, which may also be passed by keyword.
        self.input_names: tuple[str, ...] = function.parameters.names
        #: The names of the results, for a model from an ONNX file.
        self.output_names: tuple[str, ...] = getattr(function.fn, "output_names", ())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._run(*self._function.parameters.normalized(args, kwargs))
        if type(result) is Unfinished and hasattr(self._function.fn, "resume"):
            return self._function.fn.resume(result)
        return result

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given, form = flattened(args, kwargs)
        if hooks.trace_for(given) is not None:
            return self._inside_a_trace(args, kwargs, given, form)
        leaves = validated(given)
        recording, program, _ = self._programs.find(leaves, form)
        parts = recording.parts((args, kwargs))
        try:
            return recording.result(program.run(given, leaves), given, parts)
        except NotFinite:
            # Running again would repeat the writes that were already made.
            if in_float32.get() or any(node.has_effects for node in recording.graph.nodes):
                raise
        with Assigned(in_float32, True):
            return self._run(args, kwargs)

    def _inside_a_trace(self, args: Any, kwargs: Any, given: Sequence[Any], form: Any) -> Any:
        """The outer trace gets this model's graph, with its copies of arrays and its int8 form."""
        function, recording = self._function, None
        if function.holds_arrays:
            # A call that cannot be traced alone, such as one with a bytearray, may work in place.
            with suppress(TypeError):
                leaves = [usable(leaf) if is_array(leaf) else plain(leaf) for leaf in given]
                recording = function.trace(leaves, form)
        if recording is None:
            return function.fn(*args, **kwargs)
        given = function.as_traced(given, form)
        is_float32 = self._pipeline.quantizer is None or any(type(x) is Taped for x in given)
        with function.lock():
            graph = recording.graph if is_float32 else self._pipeline(recording.graph)
        return recording.result(replay(graph, given), given, recording.parts((args, kwargs)))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """A compiled method is bound. Any other function that a class holds is not."""
        defined_in = getattr(self, "__qualname__", "").rpartition(".")[0]
        is_method = self.input_names[:1] in (("self",), ("cls",)) or (
            inspect.isfunction(self._function.fn)
            and any(each.__qualname__ == defined_in for each in type(instance).__mro__)
        )
        return _Method(self, instance) if is_method and instance is not None else self

    def plan(self, /, *args: Any, **kwargs: Any) -> GraphPlan:
        """The steps that this call would run. Arrays may be given as Specs."""
        parameters = self._function.parameters
        given, form = parameters.flatten(args, kwargs)
        recording, program, _ = self._programs.find(validated(given, dry_run=True), form)
        rest = returned.why if type(returned := recording.described()) is Unfinished else None
        return report(program, [parameters.name(at, form) for at in range(len(given))], rest)

    def __reduce__(self) -> str | tuple[Any, ...]:
        is_importable = self.__module__ != "__main__" and under_name_of(self) is self
        # By name, the receiver compiles it once however often it is sent.
        if is_importable and not self._function.holds_arrays:
            return str(vars(self)["__qualname__"])
        return assembled, (self._function, self._tune, self._pipeline.quantizer)

    def __repr__(self) -> str:
        return f"<{'quantized' if self._pipeline.quantizer else 'compiled'} {self._function}>"


class _Method(functools.partial[Any]):
    def plan(self, /, *args: Any, **kwargs: Any) -> GraphPlan:
        compiled: Compiled = self.func  # type: ignore[assignment]
        return compiled.plan(*self.args, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "input_names"):
            raise AttributeError(name)
        return getattr(self.func, name)


def assembled(function: TracedFunction, tune: Tune, quantizer: Quantizer | None) -> Compiled:
    """A model that shares `function`, and so its traces and its copies of arrays."""
    model = Compiled.__new__(Compiled)
    model._assemble(function, tune, quantizer)
    return model


def parts_of(model: Callable[..., Any]) -> tuple[TracedFunction, Tune]:
    if isinstance(model, Compiled):
        return model._function, model._tune
    return TracedFunction(model), False


def pipeline_of(model: Compiled) -> Pipeline:
    return model._pipeline


def compile(fn: Callable[..., Any], *, tune: Tune = False) -> Compiled:
    """Run `fn`, a function of NumPy and operator calls, as a graph with its layers fused.

    Calls whose arrays differ only in some lengths share a trace. Arrays that it closes over are
    copied once, so pass arrays that change as arguments.

    With `tune=True`, the first call at each size times every step's candidates and keeps the
    fastest that is accurate. With a path, the choices are also read from that file and saved there.
    """
    return Compiled(fn, tune)
