"""The trace behind `vjp`: it lets each call run, and notes it for the backward pass."""

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch import hooks
from opswitch.dispatch.hooks import described
from opswitch.dispatch.keys import snapshot
from opswitch.dispatch.operator import definition_of
from opswitch.dispatch.outputs import Destination, per_output
from opswitch.graph.gradients.backward import Entry, Gradients, ValueId, View, usable
from opswitch.graph.gradients.saved import Copies, SavedValues, overlap
from opswitch.graph.tracing.captures import Captures
from opswitch.graph.tracing.errors import UNFOLLOWED_STORE, in_engine
from opswitch.graph.tracing.lowering.matrices import is_matrix
from opswitch.graph.tracing.lowering.subscripts import without_masks
from opswitch.graph.tracing.lowering.table import mapped
from opswitch.graph.tracing.lowering.unlowered import changed_copy
from opswitch.graph.tracing.sandbox.following import followed
from opswitch.graph.tracing.scalars import as_attribute
from opswitch.graph.tracing.stand_ins import innermost
from opswitch.graph.tracing.tracer import GraphValue, reads_earlier_values, without_layout
from opswitch.graph.tracing.values import Value
from opswitch.operators.arrays.serving import row_for
from opswitch.operators.primitives.calls import (
    Calls,
    NumPyCall,
    Operand,
    evaluated,
    numpy_call,
    numpy_write_call,
)
from opswitch.operators.primitives.combining import COMBINING, combined
from opswitch.operators.primitives.control import region
from opswitch.operators.primitives.indexing import ARRAY, numpy_write
from opswitch.runtime.callers import users_line
from opswitch.runtime.errors import GradientError, TracingError
from opswitch.runtime.scoping import Assigned
from opswitch.storage import Tensor


class Taped(Value):
    """A value that depends on what is differentiated. `primal` is what it stands for.

    A view has the value that it was taken of, and the number that this had when `node` was set.
    """

    is_constant = False
    base_value: "Taped | None" = None
    made_by: View
    base_node: ValueId

    def __init__(self, tape: "Tape", primal: Tensor, node: ValueId) -> None:
        super().__init__(tape, described(primal))
        self.primal, self.node = primal, node

    @property
    def owner(self) -> object:
        return self.primal.owner if isinstance(self.primal, Value) else self

    def lifted(self, value: Tensor) -> Tensor:
        tape, inner = self.recorder, self.primal
        assert isinstance(tape, Tape)
        if tape.is_suspended:
            return value
        if type(value) is Taped and value.recorder.level > tape.level:
            value.primal = self.lifted(value.primal)
            return value
        primal = tape.primal_of(value)
        primal = inner.lifted(primal) if type(inner) is Taped else primal
        value = value if tape.owns(value) else tape.follow(primal)
        value.primal = primal
        return value

    def contents(self, converted_to: type) -> Any:
        array = innermost(self)
        is_free = converted_to in (bool, int, str) or not carries_gradient(self)
        return array if is_free and type(array) is np.ndarray else None


class Tape(hooks.Trace):
    def __init__(self, outlives: bool) -> None:
        super().__init__()
        self.arguments: list[Tensor] = []
        self.exported: list[Tensor] = []
        self._entries: list[Entry] = []
        self._nodes = itertools.count()
        self._captures = Captures()
        # A graph holds a copy of each ordinary array anyway.
        outer = hooks.trace_for(())
        self._explorations = getattr(outer, "explorations", ())
        #: How many regions were open when it began.
        self.depth = len(self._explorations)
        self.saved = SavedValues(
            outer.kept if outer else Copies().of if outlives else None, self._explorations
        )

    @property
    def is_suspended(self) -> bool:
        """It sees a region as one call, and none of the calls inside."""
        return len(self._explorations) > self.depth

    def finish(self) -> None:
        self.saved.hand_over(self.exported)
        self.exported = []

    def follow(self, primal: Tensor) -> Taped:
        return Taped(self, primal, next(self._nodes))

    def constant(self, array: Tensor) -> Taped:
        made = self.follow(usable(array) if is_matrix(array) else self.kept(array))
        made.is_constant = True
        return made

    def owns(self, value: object) -> bool:
        return type(value) is Taped and value.recorder is self

    def primal_of(self, value: Any) -> Any:
        return value.primal if self.owns(value) else value

    def kept(self, array: Tensor) -> Tensor:
        outer = hooks.trace_for(())
        return outer.kept(array) if outer else self._captures.copy_of(array)

    def node_of(self, value: Taped) -> ValueId:
        """A view whose memory has been written is noted again, as taken of the new contents."""
        if (
            value.base_value is not None
            and (base := self.node_of(value.base_value)) != value.base_node
        ):
            entry, position = value.made_by
            value.node, value.base_node = next(self._nodes), base
            nodes = [value.node if at == position else -1 for at in range(len(entry.nodes))]
            sources = [base, *[None] * len(entry.sources[1:])]
            self._entries.append(attrs.evolve(entry, sources=sources, nodes=nodes))
        return value.node

    def _source(self, value: Any) -> ValueId | None:
        is_followed = self.owns(value) and carries_gradient(value) and not value.is_constant
        return self.node_of(value) if is_followed else None

    def take_over(self, call: hooks.Invocation) -> Any:
        return in_engine(self._noted, call)

    def _noted(self, call: hooks.Invocation) -> Any:
        if self.is_suspended:
            return _passed_on(call)
        op, attributes = call.op, self._checked_attributes(call)
        if op.operator is region:
            return self._region(call.inputs, attributes["body"])
        if call.out is not None:
            return self._into(call)
        if op.operator is numpy_write:
            return self._write(*call.inputs, **attributes)
        if op.operator is numpy_write_call:
            return self._write_as_one_step(*call.inputs, **attributes)
        is_update = bool(op.mutated_positions(attributes)) and op.gradient is None
        # A gradient that was written for a derived operator wins over its body's.
        is_overridden = op.derived and op.gradient and "gradient" not in op.derived_rules
        if (call.expands and not is_overridden) or (is_update and op.derived and not op.built_in):
            return call.expanded(followed(op.body))
        if is_update:
            raise TracingError(
                "no gradient follows this update in place, so it cannot take values that are "
                "differentiated; use the result that an operator returns"
            )
        sources = [*map(self._source, call.inputs)]
        given = [self.primal_of(value) for value in call.inputs]
        result = _run(call, given, attributes)
        is_followed = any(source is not None for source in sources)
        if result is None or not (is_followed or op.primitive):
            return result
        outputs = list(result if op.returns_tuple else (result,))
        values = [None if output is None else self.follow(output) for output in outputs]
        if is_followed:
            nodes = [-1 if value is None else value.node for value in values]
            entry = Entry(
                op, [*map(usable, given)], sources, attributes, outputs, nodes, users_line()
            )
            self._note(entry, call.inputs, values)
        return tuple(values) if op.returns_tuple else values[0]

    def _region(self, inputs: Sequence[Any], body: Any) -> tuple[Tensor, ...]:
        sources, given = [*map(self._source, inputs)], [*map(self.primal_of, inputs)]
        targets = [inputs[at] for at in body.written if is_differentiable(inputs[at])]
        is_flat = not (targets or any(spec.dtype.kind in "fc" for spec in body.results))
        if is_flat or all(source is None for source in sources):
            return tuple(map(self.follow, region(*given, body=body)))
        if not self._explorations and hooks.trace_for(()) is None:
            raise GradientError("the gradient of a compiled loop needs a graph; compile the caller")
        owners = [getattr(each, "owner", None) for each in inputs[body.carried :]]
        if any(
            self._target(x).base_value is not None or owners.count(x.owner) > 1 for x in targets
        ):
            raise TracingError("a loop that is differentiated changes an array through a view")
        entry = Entry(
            definition_of(region),
            [*map(usable, given)],
            sources,
            {"body": body},
            [],
            [],
            users_line(),
        )
        self.saved.add_region(entry)
        values = [*map(self.follow, region(*given, body=body))]
        for target in targets:
            target.node, target.is_constant = next(self._nodes), False
        changed = (inputs[at].node if is_differentiable(inputs[at]) else -1 for at in body.written)
        entry.nodes = [*(value.node for value in values), *changed]
        self._entries.append(entry)
        return tuple(values)

    def _note(self, entry: Entry, inputs: Sequence[Any], values: Sequence[Taped | None]) -> None:
        first = inputs[0]
        if any(x is not None and x.dtype.kind == "c" for x in (*entry.inputs, *entry.outputs)):
            entry.op = attrs.evolve(entry.op, gradient=_refuse_complex)
        self._entries.append(entry)
        self.saved.add(entry, [self.owns(each) and not each.is_constant for each in inputs])
        if not entry.op.returns_view or (base := entry.sources[0]) is None:
            return
        for position, value in enumerate(values):
            if value is not None and _is_view(innermost(value), innermost(first)):
                value.base_value, value.base_node = first, base
                value.made_by = View(entry, position)

    def _checked_attributes(self, call: hooks.Invocation) -> dict[str, Any]:
        """Every attribute with its default filled in, if the call is one that can be taped."""
        schema = call.op.schema
        if not self.saved.is_recording:
            raise TracingError(
                "a traced value was used after the function given to vjp had returned; "
                "return it from that function instead of storing it"
            )
        if taped := [name for name, value in call.attrs.items() if self.owns(value)]:
            raise TracingError(f"attribute {taped[0]!r} must not be a value that is differentiated")
        static = {k: as_attribute(v) for k, v in call.attrs.items() if k not in schema.runtime}
        attributes = {k: snapshot(v) for k, v in schema.static_attributes(static).items()}
        for name in schema.runtime:
            attributes[name] = snapshot(call.attrs.get(name, schema.attributes[name].default))
        return attributes

    def _into(self, call: hooks.Invocation) -> Any:
        """`out=` is the call and then a write."""
        op = call.op
        result = op.operator(*call.inputs, **call.attrs)
        results = result if op.returns_tuple else (result,)
        delivered = []
        for (out, req), each in zip(
            per_output(op, call.out, call.req, len(results)), results, strict=True
        ):
            if out is not None and req != "null":
                Destination(out, out, req).check(described(each))
                numpy_write(self._target(out), out + each if req == "add" else each, key=(...,))
            delivered.append(each if out is None and req != "null" else out)
        return tuple(delivered) if op.returns_tuple else delivered[0]

    def _target(self, target: Any) -> Taped:
        if not self.owns(target):
            raise TracingError(UNFOLLOWED_STORE.rpartition(", or")[0])
        found: Taped = target
        return found

    def _write(self, target: Any, value: Any, *indices: Any, key: Any, function: Any) -> None:
        if not self.owns(target) and self._source(value) is None:
            numpy_write(target, *map(self.primal_of, (value, *indices)), key=key, function=function)
            return
        target = self._target(target)
        known = (
            without_masks(target.shape, key, list(indices))
            if carries_gradient(target)
            else (key, indices)
        )
        if known is None:
            _write_through_mask(target, value, indices, key, function)
            return
        key, indices = known[0], tuple(map(self.primal_of, known[1]))
        if function in COMBINING and carries_gradient(target):
            target[...] = combined(target, value, *indices, key=key, function=function)
            return
        source, root, views = self._source(value), target, list[View]()
        while root.base_value is not None:
            root, views = root.base_value, [root.made_by, *views]
        self._require_unshared(root)
        given = [target.primal, self.primal_of(value), *indices]
        numpy_write(*given, key=key, function=function)
        if carries_gradient(target):
            sources, root.node = [root.node, source], next(self._nodes)
            op, attributes = definition_of(numpy_write), {"key": key, "function": function}
            entry = Entry(
                op, [*map(usable, given)], sources, attributes, [], [root.node], users_line(), views
            )
            self._entries.append(entry)
            self.saved.add(entry, [True, True, *map(self.owns, known[1])])

    def _require_unshared(self, root: Taped) -> None:
        if any(each is root.primal for each in self.arguments):
            memory = innermost(root)
            if sum(overlap(memory, innermost(each)) for each in self.arguments) > 1:
                raise GradientError(
                    "an argument that shares memory with another is changed in place, so their "
                    "gradients cannot be told apart; pass a copy"
                )

    def _write_as_one_step(self, target: Any, *inputs: Any, calls: Any) -> None:
        if self._target(target).contents(bool) is not None:
            evaluated(calls, (target, *inputs))
        else:
            _write_by_copy(target, inputs, calls)

    def pull(self, gradients: Gradients, consume: bool) -> dict[ValueId, Tensor]:
        """The gradients that reach the followed arguments. `consume` frees entries as it goes."""
        entries = self._entries.copy()
        if consume:
            self._entries = []
            self.saved.clear()
        with Assigned(reads_earlier_values, True):
            while entries:
                gradients.step_back(entries.pop())
            gradients.form([*gradients.found])
        return gradients.found


def _passed_on(call: hooks.Invocation) -> Any:
    tracer: Any = hooks.trace_for(())

    def inside(value: Any) -> Any:
        is_outer = type(value) is Taped and value.recorder.is_suspended  # type: ignore[attr-defined]
        return tracer.value_of(tracer.slot_under(value)) if is_outer else value

    result = call.op.operator(
        *map(inside, call.inputs), **call.attrs, out=mapped(inside, call.out), req=call.req
    )
    return result if call.out is None else call.out


def _run(call: hooks.Invocation, given: list[Any], attributes: dict[str, Any]) -> Any:
    """On real arrays, a primitive runs as its row, which has the native kernels."""
    if call.op.primitive and hooks.trace_for(given) is None:
        specs = [described(usable(each)) for each in given if each is not None]
        if found := row_for(call.op, specs, attributes):
            return found.op.operator(*given, **found.attrs)
    return call.op.operator(*given, **call.attrs, req=call.req)


def _write_through_mask(target: Taped, value: Any, indices: Any, key: Any, function: Any) -> None:
    mask = indices[0]
    if all(type(innermost(each)) is np.ndarray for each in indices):
        # Known masks have become lists of positions, except for a mask without axes.
        if key != (ARRAY,):
            raise GradientError("no gradient follows a write through True or False; use np.where")
        numpy_write(target[None], value, mask[None], key=key, function=function)
    elif key == (ARRAY,) and function is None and value.ndim <= target.ndim - mask.ndim:
        target[...] = np.where(mask[(..., *[None] * (target.ndim - mask.ndim))], value, target)
    else:
        operands = [Operand(at) for at in range(len(indices) + 2)]
        write = NumPyCall(_write, tuple(operands), {"key": key, "function": function})
        _write_by_copy(target, (value, *indices), [write])


def _write(*operands: Tensor, key: Any, function: Any) -> None:
    numpy_write(*operands, key=key, function=function)


def _write_by_copy(target: Taped, inputs: Sequence[Any], calls: Sequence[NumPyCall]) -> None:
    """A step that gives a new array has a gradient, which is found when its masks are known."""
    operands = [Operand(at) for at in range(len(inputs) + 1)]
    copy = NumPyCall(changed_copy, (Calls(tuple(calls)), *operands), {})
    (target[...],) = numpy_call(
        target, *inputs, calls=[copy], results=[without_layout(target.spec)]
    )


def _refuse_complex(*_: Any, **__: Any) -> None:
    raise GradientError("no gradient passes through complex numbers; write the step in real ones")


def is_differentiable(value: Tensor) -> bool:
    return described(value).dtype.kind == "f"


def carries_gradient(value: Taped) -> bool:
    """A complex value counts, so that a gradient that reaches it is refused and not lost."""
    return value.dtype.kind in "fc"


def _is_view(result: Tensor, source: Tensor) -> bool:
    if isinstance(result, GraphValue):
        return result.recorder.reshapes.seems_a_view(result.slot)
    return type(result) is type(source) is np.ndarray and np.may_share_memory(result, source)
