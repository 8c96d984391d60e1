"""Running a body's operations, on traced values or on real arrays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import numpy as np

from opswitch.dispatch import hooks
from opswitch.formats.onnx.nodes.control import Subgraph
from opswitch.formats.onnx.nodes.values import (
    Blocked,
    Lengths,
    follows_from_lengths,
    is_opaque,
    is_static,
    known,
    with_recipe,
)
from opswitch.formats.onnx.reader import halves, shape_arithmetic, strings
from opswitch.formats.onnx.reader.body import Body, Operation, Values
from opswitch.formats.onnx.tensors import frozen
from opswitch.graph.compile.compiled import as_model
from opswitch.graph.tracing.lowering.table import leaves_of, mapped
from opswitch.graph.tracing.tracer import labelled
from opswitch.runtime.errors import InvalidValue, LimitError, OpswitchError, citing
from opswitch.storage import Spec

# Runs a body on its inputs, given the values that it captures.
Runner = Callable[..., tuple[Any, ...]]


class Interpreter:
    """`constants` are the weights, and what operations have computed from them alone."""

    def __init__(self, source: str) -> None:
        self.constants: Values = {}
        self._source = source

    def value(self, number: int | None, values: Values) -> Any:
        if number is None:
            return None
        return values[number] if number in values else self.constants[number]

    def inlined(self, body: Body, captured: Values, *inputs: Any) -> tuple[Any, ...]:
        values = with_inputs(body, captured, inputs)
        for operation in body.operations:
            self.execute(operation, values)
        return tuple(self.value(number, values) for number in body.outputs)

    def execute(self, operation: Operation, values: Values, compiled: Runner | None = None) -> None:
        """Add its results to `values`. With `compiled`, the model is running, not traced."""
        made = [number for number in operation.outputs if number is not None]
        is_constant = operation.rule.folds and not any(
            number in values for number in operation.reads
        )
        if is_constant and all(number in self.constants for number in made):
            return
        inputs = [self.value(number, values) for number in operation.inputs]
        if not (compiled or is_constant) and any(
            is_opaque(self.value(number, values)) for number in operation.reads
        ):
            raise Blocked
        attrs = {
            name: self._subgraph(each, values, compiled) if type(each) is Body else each
            for name, each in operation.attrs.items()
        }
        if "run_body" in operation.rule.signature.parameters:
            attrs["run_body"] = compiled or self.inlined
        with (
            _cited(operation),
            labelled(**operation.labels, source=self._source),
            np.errstate(all="ignore"),
        ):
            results = _results(operation, inputs, attrs, is_running=compiled is not None)
            if any(number is not None for number in operation.outputs[len(results) :]):
                raise InvalidValue(
                    f"it lists {len(operation.outputs)} outputs, and has {len(results)}"
                )
            for number, result in zip(operation.outputs, results, strict=False):
                if number is not None and is_constant and type(result) is np.ndarray:
                    self.constants.setdefault(number, frozen(result))
                elif number is not None:
                    values[number] = result

    def _subgraph(self, body: Body, values: Values, compiled: Runner | None) -> Subgraph:
        captured = {number: values[number] for number in body.captured if number in values}
        run = partial(compiled or self.inlined, body, captured)
        results = partial(self._result_specs, body, captured)
        return Subgraph(run, compiled is None, len(body.operations), len(body.outputs), results)

    def _result_specs(self, body: Body, captured: Values, *inputs: Any) -> Sequence[Spec | None]:
        """By a trace that is never run or, where they depend on values, as the file declares."""
        found = list(body.results)
        values = with_inputs(body, captured, inputs)
        values = {number: mapped(_without_contents, each) for number, each in values.items()}
        unknown = [x for x, each in values.items() if Spec in map(type, leaves_of([each]))]

        def traced(*arrays: Any) -> tuple[()]:
            given = values | dict(zip(unknown, arrays, strict=True))
            results = self.inlined(body, given, *(given[number] for number in body.inputs))
            found[:] = [Spec(x.shape, x.dtype) if hasattr(x, "shape") else None for x in results]
            return ()

        # A body may well be wrong for inputs on which it never runs.
        with hooks.unwatched(), suppress(Blocked, OpswitchError):
            as_model(traced).plan(*(values[number] for number in unknown))
        return found


def _without_contents(value: Any) -> Any:
    """A Spec, unless the value is small and known, as those are from which shapes follow."""
    if not hasattr(value, "shape"):
        return value
    spec = Spec([*map(int, value.shape)], value.dtype)
    is_kept = type(value) is not Spec and follows_from_lengths(value)
    return known(value) if is_kept and spec.size <= shape_arithmetic.MOST_ITEMS else spec


def with_inputs(body: Body, captured: Values, inputs: Sequence[Any]) -> Values:
    if len(inputs) != len(body.inputs):
        raise InvalidValue(f"its graph takes {len(body.inputs)} inputs, and gets {len(inputs)}")
    return {**captured, **dict(zip(body.inputs, inputs, strict=True))}


def _results(
    operation: Operation, inputs: Sequence[Any], attrs: Mapping[str, Any], is_running: bool
) -> tuple[Any, ...]:
    has_lengths = any(type(each) is Lengths for each in inputs)
    if has_lengths and operation.is_standard:
        with hooks.unwatched():
            if found := shape_arithmetic.folded(operation, inputs):
                return found
    runs_now = operation.rule.folds and not has_lengths and all(map(is_static, inputs))
    with hooks.unwatched() if runs_now and not is_running else nullcontext():
        run = partial(
            strings.as_numbers, operation, run=lambda x: _as_arrays(operation.rule(x, attrs))
        )
        results = halves.in_float32(operation, inputs, run)
    if operation.rule.folds and not runs_now and all(map(follows_from_lengths, inputs)):
        again = cache(lambda: _results(operation, known(list(inputs)), attrs, False))
        for at, result in enumerate(results):
            with_recipe(result, partial(lambda at: again()[at], at))
    return results


def _as_arrays(results: Any) -> tuple[Any, ...]:
    """NumPy gives a scalar where ONNX has an array without axes."""
    found = results if type(results) is tuple else (results,)
    for each in found:
        if isinstance(each, hooks.Traced) and each.kind is np.generic:
            each.kind = None
    return tuple(np.asarray(each) if isinstance(each, np.generic) else each for each in found)


@contextmanager
def _cited(operation: Operation) -> Iterator[None]:
    """NumPy's errors in a standard node mean that the model, or its input, is wrong."""
    with citing(str(operation)):
        try:
            yield
        except (OpswitchError, Blocked):
            raise
        except MemoryError as error:
            raise LimitError(f"it needs too much memory: {error}") from None
        except Exception as error:
            if not operation.is_standard:
                error.add_note(f"in {operation}")
                raise
            what = "an attribute cannot be " * isinstance(error, KeyError)
            raise InvalidValue(f"{what}{error}") from error
