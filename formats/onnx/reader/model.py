"""An ONNX model as a function that `compile` can trace."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from opswitch.formats.onnx.nodes.values import Blocked, Withheld, is_opaque
from opswitch.formats.onnx.reader.declared import declared
from opswitch.formats.onnx.reader.interface import Interface, metadata_of, port_of
from opswitch.formats.onnx.reader.interpreter import Interpreter
from opswitch.formats.onnx.reader.parser import Parser, refuse_unknown
from opswitch.formats.onnx.reader.stages import Stages
from opswitch.formats.onnx.reader.standard import nodes_on_reference
from opswitch.formats.onnx.reader.switches import Switches
from opswitch.formats.onnx.tensors import Stored
from opswitch.graph.compile.compiled import Unfinished
from opswitch.graph.ir import Slot
from opswitch.graph.tracing.lowering.table import leaves_of, mapped
from opswitch.graph.tracing.tracer import GraphValue
from opswitch.graph.tuning.tuner import Tune
from opswitch.operators.primitives.calls import NumPyCall, Operand, numpy_call
from opswitch.operators.primitives.indexing import numpy_broadcast
from opswitch.runtime.errors import InvalidType, TracingError, citing, nearest
from opswitch.storage import Spec


class Model:
    """`source` is the place that plans give for its steps. `outputs` replace the graph's own."""

    def __init__(self, stored: Stored, source: str, outputs: Sequence[str], tune: Tune) -> None:
        self._recipe = stored, source, outputs, tune
        self.stored, model, interpreter = stored, stored.model(), Interpreter(source)
        parser = Parser(stored, model, interpreter)
        self.body = parser.graph(model.graph, parser.scope, outputs)
        refuse_unknown(self.body)
        self._stages = Stages(interpreter, tune)
        numbers, read = parser.scope.names, {*self.body.outputs}
        read.update(number for operation in self.body.operations for number in operation.reads)
        #: Each input with the number of its value. One that has an initializer may be left out.
        self.inputs: dict[str, Any] = {
            each.name: (declared(each), numbers[each.name])
            for each in model.graph.input
            if not outputs or numbers[each.name] in read
        }
        self.input_names = tuple(k for k, (_, at) in self.inputs.items() if at in self.body.inputs)
        self.output_names = tuple(outputs or [each.name for each in model.graph.output])
        self.is_whole = not outputs
        self._results = [] if outputs else [*map(declared, model.graph.output)]
        for name in self.input_names:
            with citing(f"input {name!r:.200}"):
                str(self.inputs[name][0])
        taken = [self.inputs[name] for name in self.input_names]
        self._switches = Switches(self.body, taken, interpreter)
        self._opaque = [name for name, (each, _) in self.inputs.items() if each.is_opaque]
        graph = model.graph
        listed = {x.name: x for x in (*graph.value_info, *graph.input, *graph.output)}
        made = [declared(listed.get(x, ValueInfoProto(name=x))) for x in self.output_names]
        self.interface = Interface(
            tuple(port_of(each) for each, _ in taken), tuple(map(port_of, made)), metadata_of(model)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, self._recipe

    def fallbacks(self) -> list[tuple[str, str]]:
        return [*nodes_on_reference(self.body)]

    def examples(self) -> tuple[Any, ...]:
        """For `save_onnx`: the inputs as the file declares them."""
        return tuple(self.inputs[name][0].example() for name in self.input_names)

    def arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The inputs by position, and by name those that take the place of an initializer.

        An empty tuple stands for strings and dicts, which `resume` gets from the call itself.
        """
        names, given = self.input_names, dict(zip(self.input_names, args, strict=False))
        problem = f"got {len(args)} by position" if len(args) > len(names) else None
        for name in kwargs:
            if name in given or name not in self.inputs:
                unknown = f"has none named {name!r}.{nearest(name, names)}"
                problem = f"got {name!r} twice" if name in given else unknown
        given |= kwargs
        missing = [x for x in names if x not in given and not self.inputs[x][0].is_optional]
        if problem or missing:
            listed = ", ".join(f"{name!r} ({self.inputs[name][0]})" for name in names) or "none"
            problem = problem or f"did not get {', '.join(map(repr, missing))}"
            raise InvalidType(f"the model takes the inputs {listed}, and {problem}")
        arrays = {
            name: () if name in self._opaque else self.inputs[name][0].argument(value)
            for name, value in given.items()
        }
        inputs = tuple([arrays.pop(name, None) for name in names])
        return (inputs if arrays else inputs + self._switches.setting(inputs)), arrays

    def __call__(self, /, *inputs: Any, **replacements: Any) -> Any:
        values, lengths, conditions = {}, dict[Any, int](), {}
        if len(inputs) > len(self.input_names):
            inputs, conditions = inputs[:-1], self._switches.conditions(inputs[-1])
        for name, value in (*zip(self.input_names, inputs, strict=True), *replacements.items()):
            found, number = self.inputs[name]
            values[number] = Withheld() if found.is_opaque else found.checked(value)
            lengths.update(zip(found.shape or (), getattr(value, "shape", ()), strict=False))
        operations = enumerate(self.body.operations)
        pending = frozenset(
            at for at, operation in operations if conditions.keys().isdisjoint(operation.outputs)
        )
        result = self._stages.traced(self.body, pending, values | conditions)
        if type(result) is not Unfinished:
            return _packed(_in_own_memory(result))
        lengths.pop("", None)
        specs = [each.spec(lengths) for each in self._results]
        shapes = [(x.shape, x.dtype.name) for x in specs if x] if all(specs) else []
        return result._replace(place=(result.place, shapes))

    def resume(self, unfinished: Unfinished, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        (place, shapes), values, opaque = unfinished.place, unfinished.values, {}
        named = {**dict(zip(self.input_names, args, strict=False)), **kwargs}
        for name in self._opaque:
            found, number = self.inputs[name]
            if name in named or name in self.input_names:
                opaque[number] = found.checked(found.argument(named.get(name)))
        given = [*leaves_of(values.values())]
        try:
            results = self._stages.finished(self.body, Unfinished("", place, values), opaque)
        except Blocked:
            return self._as_one_operation(unfinished, shapes)
        unshared = partial(_unshared, given)
        return _packed([x.copy() if is_opaque(x) else mapped(unshared, x) for x in results])

    def _as_one_operation(self, unfinished: Unfinished, shapes: Sequence[Any]) -> Any:
        """Inside another trace, which has to take the shapes that the file declares on trust."""
        numbers, arrays = list(unfinished.values), list(unfinished.values.values())
        if not shapes or not all(hasattr(each, "shape") for each in arrays):
            raise TracingError(
                "the shapes of this model's results depend on values, or they are strings or "
                "dicts, so it cannot be part of another compiled function; call it outside"
            )
        operands = tuple(map(Operand, range(len(arrays))))
        call = NumPyCall(_resumed, (self, unfinished.place, numbers, *operands), {})
        # A step of two calls computes its gradient at run time, when the shapes are known.
        calls = [call, NumPyCall(tuple, ([Operand(len(arrays))],), {})]
        return _packed(numpy_call(*arrays, calls=calls, results=[Spec(*each) for each in shapes]))


def _resumed(model: Model, place: Any, numbers: Sequence[int], *arrays: Any) -> Any:
    return model.resume(Unfinished("", place, dict(zip(numbers, arrays, strict=True))), (), {})


def _packed(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _in_own_memory(results: Sequence[Any]) -> list[Any]:
    """With a copy of each traced result that is a view of an input or of another, or repeats."""
    traced = [each for each in leaves_of(results) if type(each) is GraphValue]
    nodes = traced[0].recorder.nodes if traced else []
    repeating, taken = set[Slot](), set[Slot]()
    for node in nodes:
        is_view = node.op.returns_view and node.inputs[0] in repeating
        repeating.update(node.outputs if is_view or node.op.operator is numpy_broadcast else ())

    def own(value: Any) -> Any:
        if type(value) is not GraphValue:
            return value
        if value.owner.name is not None or value.owner in taken or value.slot in repeating:
            return value.copy()
        taken.add(value.owner)
        return value

    return [mapped(own, each) for each in results]


def _unshared(taken: list[Any], value: Any) -> Any:
    """The same for a real array."""
    if type(value) is np.ndarray:
        others = [each for each in taken if type(each) is np.ndarray]
        if not value.flags.writeable or any(np.may_share_memory(value, x) for x in others):
            return value.copy()
        taken.append(value)
    return value
