"""Writing a `Graph`'s nodes in order. ONNX has no views and no writes, so this follows both."""

import copy
import operator
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from onnx import FunctionProto

from opswitch.formats.onnx import annotations
from opswitch.formats.onnx.writer import arrays
from opswitch.formats.onnx.writer.builder import (
    Builder,
    NoForm,
    Rewritten,
    Wire,
    element_type,
)
from opswitch.formats.onnx.writer.calls import CallWriter
from opswitch.formats.onnx.writer.elementwise import applied
from opswitch.formats.onnx.writer.regions import RegionWriter
from opswitch.formats.onnx.writer.uses import Use, uses_in
from opswitch.graph.ir import Argument, Graph, Node, Slot, value_of
from opswitch.graph.passes.loops.forms import masked_term
from opswitch.graph.regions import Region, region_of
from opswitch.graph.tracing.errors import at_line
from opswitch.graph.tracing.scalars import real_power
from opswitch.operators.primitives.calls import numpy_write_call
from opswitch.operators.primitives.control import CONTROL, bind_length, require
from opswitch.operators.primitives.indexing import ARRAY, WHOLE, numpy_write, selected_shape
from opswitch.registry.records import Call
from opswitch.runtime.errors import TracingError, Unsupported
from opswitch.storage import DENSE, Spec
from opswitch.storage.casts import to_dense
from opswitch.storage.lengths import Length, example

_UFUNCS: dict[Any, np.ufunc] = {
    **{operator.add: np.add, operator.sub: np.subtract, operator.mul: np.multiply},
    **{operator.truediv: np.divide, operator.floordiv: np.floor_divide, operator.mod: np.remainder},
    **{operator.neg: np.negative, operator.abs: np.absolute, real_power: np.power},
}


class GraphWriter:
    """`functions` collects those of the whole model. Only the outermost writer `annotates`."""

    def __init__(
        self, w: Builder, graph: Graph, functions: list[FunctionProto], annotates: bool = False
    ) -> None:
        self._w, self._graph, self._functions, self._annotates = w, graph, functions, annotates
        self._owners, self._arguments = graph.owners(), list[Any]()
        self._uses = uses_in(graph)
        self._calls = CallWriter(w, functions, partial(GraphWriter, functions=functions))
        self._wires: dict[Slot, Wire] = {}
        # For each view: the node that takes it, its other inputs, and its place among the outputs.
        self._views: dict[Slot, tuple[Node, list[Wire | None], int]] = {}
        # Whether one of the checks so far has failed.
        self._failed: str | None = None

    def write(self, arguments: Sequence[Any]) -> list[Wire]:
        """Each array among the arguments is a `Wire`."""
        self._wires.update({slot: arguments[at] for at, slot in self._graph.inputs.items()})
        self._arguments = list(arguments)
        self._compute_numbers()
        for node in self._graph.nodes:
            try:
                if self._graph.exact_layouts and node.written:
                    raise NoForm("what it changes depends on whether a reshape gave a view")
                self.add(node)
            except NoForm as why:
                if not self._annotates:
                    raise
                raise TracingError(
                    f"{node.name} cannot be saved: {why}{at_line(node.source)}"
                ) from None
        return self.after_checks([*map(self.read, self._graph.outputs)])

    def forked(self) -> "GraphWriter":
        """For one arm of a fork, whose condition has been through the checks."""
        arm = copy.copy(self)
        arm._wires, arm._views, arm._failed = dict(self._wires), dict(self._views), None
        return arm

    def after_checks(self, wires: list[Wire]) -> list[Wire]:
        """ONNX has no assertion, so after a failed check these are gathered out of range."""
        if self._failed is None:
            return wires
        w = self._w
        index = w("Cast", self._failed, to=element_type(np.int64))
        rows = [w("Unsqueeze", each, w.lengths([0])) for each in wires]
        return [
            x._replace(name=w("Gather", row, index)) for x, row in zip(wires, rows, strict=True)
        ]

    def as_wire(self, number: Any) -> Wire:
        """A number that the function returns."""
        if isinstance(value := self._number(number), Wire):
            return value
        dtype = np.asarray(example(value)).dtype
        return self._calls.wire(self._w.cast(value, dtype), Spec((), dtype))

    def read(self, slot: Slot) -> Wire:
        if slot in self._graph.constants and slot not in self._wires:
            self._wires[slot] = Wire(
                self._w.weight(to_dense(self._graph.constants[slot])), slot.spec
            )
        if slot not in self._wires:
            node, others, at = self._views[slot]
            assert node.inputs[0] is not None
            self._wires[slot] = self._call(node, [self.read(node.inputs[0]), *others])[at]
        return self._wires[slot]

    def add(self, node: Node) -> None:
        inputs = [self.read(slot) if slot else None for slot in node.inputs]
        if node.op.operator in CONTROL:
            return self._control(node, inputs)
        if node.op.operator is numpy_write:
            return self._assign(node.written[0], *inputs[1:], **node.attrs)  # type: ignore[arg-type]
        if node.op.operator is numpy_write_call:
            new = self._calls.wire(
                Rewritten(partial(_through_a_mask, node), inputs), node.written[0].spec
            )
            return self._assign(node.written[0], new, key=(...,), function=None)
        if node.op.mutated_positions(node.attrs) or not node.outputs:
            raise NoForm("it changes an array in place, or has no result")
        results = self._call(node, inputs)
        for at, (slot, result) in enumerate(zip(node.outputs, results, strict=True)):
            self._wires[slot] = result
            if slot in self._owners:
                self._views[slot] = node, inputs[1:], at
        for (target, req), result in zip(node.into, results, strict=True):
            if target is not None and req != "null":
                self._assign(target, result, key=(...,), function=np.add if req == "add" else None)
        return None

    def _control(self, node: Node, inputs: Any) -> None:
        w, op = self._w, node.op.operator
        if body := region_of(node):
            return self._region(node, body, inputs)
        if op is bind_length:
            w.bind(node.attrs["length"], inputs[0])
            failed = w("Less", w.cast(inputs[0], np.int64), np.int64(0))
        elif op is require:
            failed = w("Not", w.cast(inputs[0], bool))
        else:
            raise NoForm("ONNX has no stack, which the gradient of a loop needs")
        self._failed = w("Or", self._failed, failed) if self._failed else failed
        return None

    def _region(self, node: Node, body: Region, inputs: Sequence[Wire]) -> None:
        def writer_for(graph: Graph, wires: dict[Slot, Wire]) -> GraphWriter:
            writer = GraphWriter(self._w, graph, self._functions)
            writer._wires = wires
            return writer

        slots = node.reads()
        owners = [self._owners.get(slot, slot) for slot in slots[body.carried :]]
        if any(owners.count(owners[at - body.carried]) > 1 for at in body.written):
            raise NoForm("it changes an array that it also reads through a view from before it")
        wires = iter(RegionWriter(self._w, body, writer_for).write(inputs))
        for at in body.written:
            self._assign(slots[at], next(wires), key=(...,), function=None)
        self._wires.update(zip(node.outputs, wires, strict=True))

    def _call(self, node: Node, inputs: Sequence[Wire | None]) -> list[Wire]:
        w, start = self._w, len(self._w.nodes)
        runtime = {name: self._number(x) for name, x in node.runtime.items()}
        attrs = {**node.attrs, **runtime}
        if not node.op.primitive and Wire in map(type, attrs.values()):
            raise NoForm("an attribute follows from a free length")
        if any(slot.spec.dtype.kind == "c" for slot in (*node.reads(), *node.outputs)):
            raise NoForm("ONNX computes nothing with complex numbers")
        w.use = self._uses[node.outputs[0]]
        results = self._calls.write(node, inputs, attrs)
        slots = *node.reads(), *node.outputs
        if self._annotates and all(slot.spec.stype is DENSE for slot in slots):
            # Each result needs a name that only this call makes.
            new = {name for x in w.nodes[start:] if x.op_type != "Constant" for name in x.output}
            results = [x if x.name in new else x._replace(name=w("Identity", x)) for x in results]
            names = [[x.name if x else "" for x in side] for side in (inputs, results)]
            op, written = node.original
            annotations.annotate(w.nodes[-1], node, Call(op, {**written, **runtime}), names)
        return results

    def _number(self, given: Any) -> Any:
        """A number's value or, if it follows from a free length, its `Wire`."""
        return self._arguments[given.position] if type(given) is Argument else given

    def _compute_numbers(self) -> None:
        self._arguments += [None] * len(self._graph.numbers)
        examples = list(self._arguments)
        for step, (function, operands) in enumerate(self._graph.numbers, 1):
            examples[-step] = function(*(value_of(example(x), examples) for x in operands))
            given, spec = (
                [*map(self._number, operands)],
                Spec((), np.asarray(examples[-step]).dtype),
            )
            if not any(type(each) in (Wire, Length) for each in given):
                self._arguments[-step] = examples[-step]
            elif type(function) is np.ufunc or function in _UFUNCS:
                found = applied(self._w, spec, _UFUNCS.get(function, function), given)
                self._arguments[-step] = self._calls.wire(found, spec)
            else:
                self._arguments[-step] = self._w.cast(given[0], spec.dtype)

    def _assign(self, target: Slot, value: Wire, *indices: Wire, key: Any, function: Any) -> None:
        w, owner, old = self._w, self._owners.get(target, target), self.read(target)
        w.use = Use()
        if owner in self._graph.inputs.values():
            raise NoForm(
                "it changes an argument, which an ONNX model cannot. Change a copy, and return it"
            )
        if any(each.dtype == bool for each in indices):
            trailing = old.ndim - indices[0].ndim
            if key != (ARRAY,) or function or value.ndim > trailing:
                raise NoForm("how much it writes depends on values. Use np.where")
            mask = w.reshape(indices[0], [*indices[0].shape, *[1] * trailing])
            operands = Wire(mask, Spec(old.shape, bool)), w.cast(value, old.dtype), old
            value, indices, key = (
                self._calls.wire(applied(w, old.spec, np.where, operands), old.spec),
                (),
                (...,),
            )
        if (
            owner is target
            and all(entry in (..., WHOLE) for entry in key)
            and value.ndim <= old.ndim
        ):
            new = w.cast(value, old.dtype)
            if function:
                new = self._calls.wire(applied(w, old.spec, function, [old, value]), old.spec)
            new = new if new.shape == old.shape else Wire(w.expand(new, old.shape), old.spec)
        else:
            spec = Spec(selected_shape(old.shape, key, indices), np.int64)
            places = arrays.indexed(w, spec, self._places(target), *indices, key=key)
            new = arrays.scattered(
                w, self.read(owner), self._calls.wire(places, spec), value, function
            )
        self._wires = {
            x: wire for x, wire in self._wires.items() if self._owners.get(x) is not owner
        }
        self._wires[owner] = new

    def _places(self, slot: Slot) -> Wire:
        """Where each element lies in the array whose memory it shares."""
        spec = Spec(slot.spec.shape, np.int64)
        if slot not in self._owners:
            return Wire(arrays.positions(self._w, spec), spec)
        node, others, at = self._views[slot]
        if not node.op.built_in or "calls" in node.attrs:
            raise NoForm(f"it writes through the view that {node.name} gave")
        assert node.inputs[0] is not None
        inputs = [self._places(node.inputs[0]), *others]
        return self._calls.wire(self._calls.built_in(node, inputs, node.attrs)[at], spec)


def _through_a_mask(node: Node, *inputs: Any) -> Any:
    """The new contents of `x` after `x[mask] = f(y[mask])`, found as for a fused loop."""

    def call(function: Any, operands: Any, dtype: Any = None) -> Any:
        result = function(*operands)
        return result if dtype is None else result.astype(dtype)

    try:
        return masked_term(SimpleNamespace(call=call), node, inputs)  # type: ignore[arg-type]
    except Unsupported:
        raise NoForm(
            "ONNX has no node for this write. Assign to a slice, or use np.where"
        ) from None
