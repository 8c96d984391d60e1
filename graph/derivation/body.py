"""An operator's body, and its gradient, as graphs."""

from collections.abc import Hashable, Sequence
from typing import Any

from opswitch.dispatch.hooks import described, trace_for
from opswitch.dispatch.keys import fingerprint, snapshot, value_key
from opswitch.graph.compile.compiled import Compiled
from opswitch.graph.derivation.stored import OnStored, fixed_spec, is_differentiated
from opswitch.graph.gradients.taping import gradients_of
from opswitch.graph.passes.regions.scripts import why_not_native
from opswitch.graph.tracing.arguments import Mode
from opswitch.graph.tracing.errors import at_line
from opswitch.graph.tracing.function import MAX_SIGNATURES, TracedFunction
from opswitch.graph.tracing.hazards import may_give_up
from opswitch.graph.tracing.recording import Call, Recording, graph_of
from opswitch.graph.tracing.replay import replay
from opswitch.graph.tracing.sandbox.following import followed, graphs_sandbox
from opswitch.graph.tracing.sandbox.guards import Reader
from opswitch.graph.tracing.scalars import concrete, is_number, plain
from opswitch.operators.primitives.elementwise import numpy_astype
from opswitch.registry.records import Attrs, Definition
from opswitch.runtime.errors import TracingError, Unsupported
from opswitch.runtime.locks import lazy
from opswitch.storage import DENSE, Spec, Tensor
from opswitch.storage.tensors import stype


class _Static:
    """An attribute that is no number. The trace neither opens it nor takes it for an input."""

    def __init__(self, value: Any) -> None:
        self.value, self._key = snapshot(value), fingerprint(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key[0])

    def as_key(self) -> Hashable:
        return self


class Body:
    """Numbers among the attributes are arguments of its graphs, so a new one needs no new trace."""

    def __init__(self, op: Definition) -> None:
        self._op = op
        self._forward = TracedFunction(self._call, Mode.WHOLE)
        self._backward = TracedFunction(self._pull, Mode.WHOLE)
        self._forward.why_not_native = why_not_native
        #: Set once a storage rule has depended on the values of the numbers that it reads.
        self.needs_values = False
        self._version, self._watched = 0, dict[Hashable, tuple[Reader, object]]()

    def __getstate__(self) -> Definition:
        return self._op

    __setstate__ = __init__

    @lazy
    def _names(self) -> list[str]:
        return list(self._op.schema.attributes)

    @lazy
    def _compiled_backward(self) -> Compiled:
        return Compiled(self._backward)

    def version(self) -> int:
        """It goes up when a trace that some plan or graph may rest on no longer holds."""
        for form, state in self._watched.values():
            if self._state(form) != state:
                self._version, self._watched = self._version + 1, {}
                break
        return self._version

    def _state(self, form: Reader) -> object:
        """What its plans depend on, of all that the body reads from outside."""
        if not (leaves := form.read_outside(None)):
            return leaves
        return [
            (each.shape, each.dtype, getattr(each, "strides", None))
            if at in form.arrays
            else (self.needs_values or at in form.baked_in) and value_key(each)
            for at, each in zip(form.outside, leaves, strict=True)
        ]

    def _watch(self, form: Reader) -> None:
        if (
            key := (form.outside_key, form.baked_in.intersection(form.outside))
        ) not in self._watched:
            is_full = len(self._watched) >= MAX_SIGNATURES
            self._version += is_full
            self._watched = {**({} if is_full else self._watched), key: (form, self._state(form))}

    def attributes(self, given: Attrs) -> list[Any]:
        """As the last arguments of a graph. Rules are not told the `Runtime` ones."""
        values = [
            found.example
            if found.required and name not in given
            else given.get(name, found.default)
            for name, found in self._op.schema.attributes.items()
        ]
        return [x if is_number(plain(x)) else _Static(concrete(x)) for x in values]

    def outside(self, recording: Recording) -> list[Any]:
        """The graph's very last arguments: the arrays and numbers that the body reads now."""
        found = recording.form.read_outside(None) if recording.form.outside else []
        if found is None:
            raise Unsupported("a value that the body reads has just changed")
        return found

    def traced(self, inputs: Sequence[Any], attributes: Attrs) -> Recording:
        """For dense inputs with the shapes and dtypes of these."""
        leaves = (*map(_dense, inputs), *map(plain, self.attributes(attributes)))
        if self._op.built_in and self._op.inlined:
            # Only its shapes are wanted, and its graph may hold large constants.
            return graph_of(self._call, leaves)
        recording = self._forward.trace(Call(self._call, leaves, {}, dry=True))[0]
        self._watch(recording.form)
        self._check_writes(recording, attributes)
        return recording

    def depends_on_runtime_values(self, inputs: Sequence[Any], attributes: Attrs) -> bool:
        recording = self.traced(inputs, attributes)
        return any(
            at in recording.form.baked_in or not is_number(recording.leaves[at])
            for at, name in enumerate(self._names, len(inputs))
            if name in self._op.schema.runtime
        )

    def _call(self, *leaves: Any) -> Any:
        count = len(leaves) - len(self._names)
        values = [x.value if type(x) is _Static else x for x in leaves[count:]]
        return followed(self._op.body)(
            *leaves[:count], **dict(zip(self._names, values, strict=True))
        )

    def _check_writes(self, recording: Recording, attributes: Attrs) -> None:
        graph, allowed = recording.graph, self._op.mutated_positions(attributes)
        positions, owners = {slot: at for at, slot in graph.inputs.items()}, graph.owners()
        for node in graph.nodes:
            for slot in node.written:
                if (at := positions.get(owners.get(slot, slot))) in recording.form.outside:
                    raise TracingError(
                        "the body changes an array from outside. Change a copy, or make it an "
                        f"input and declare that in mutates={at_line(node.source)}"
                    )
                if at not in (None, *allowed):
                    raise TracingError(
                        f"the body changes its input {self._op.schema.input_name(at or 0)!r}. "
                        f"Change a copy, or declare the input in mutates={at_line(node.source)}"
                    )

    def gradient(
        self, dy: Any, inputs: Sequence[Tensor], attributes: Attrs, wanted: Sequence[bool]
    ) -> list[Tensor]:
        """It computes again what it needs of the forward pass, which so keeps only the inputs."""
        seeds = list(dy) if self._op.returns_tuple else [dy]
        given = [_Static((len(seeds), tuple(wanted))), *seeds, *inputs]
        given += self.attributes(attributes)
        if trace_for(given) is None and all(stype(x) is DENSE for x in (*seeds, *inputs)):
            found = self._compiled_backward(*given)
        else:
            arrays = range(1, 1 + len(seeds) + len(inputs))
            found = self._on_stored(given, arrays) or self._replayed(given, arrays[len(seeds) :])
        rest = iter(found)
        return [next(rest) if is_wanted else None for is_wanted in wanted]

    def _on_stored(self, given: list[Any], arrays: range) -> list[Tensor] | None:
        """None unless the gradient needs only the stored values of the sparse arrays."""
        if all(stype(given[at]) is DENSE for at in arrays) or is_differentiated(given):
            return None
        leaves = [fixed_spec(x) if at in arrays else concrete(x) for at, x in enumerate(given)]
        recording, match = self._backward.trace(Call(self._pull, tuple(leaves), {}, dry=True))
        if recording.form.outside and graphs_sandbox():
            return None
        self._watch(recording.form)
        given = [*given, *match.given[len(given) :]]
        try:
            outputs = OnStored.of(recording.graph, given).called(given)
        except Unsupported:
            return None
        results: list[Tensor] = recording.result(outputs, match._replace(given=given), False)
        return results

    def _replayed(self, given: list[Any], inputs: range) -> list[Tensor]:
        leaves = tuple(_dense(x) if at in inputs else _seed(x) for at, x in enumerate(given))
        recording, match = self._backward.trace(Call(self._pull, leaves, {}, dry=True))
        graph, form = recording.graph, recording.form
        self._watch(form)
        read = graph.readers()
        for at in inputs:
            given[at] = _densified(given[at]) if graph.inputs.get(at) in read else given[at]
        if (form.outside and graphs_sandbox()) or may_give_up(graph):
            # The outer graph must read for itself what the body reads, and make its own regions.
            return self._pull(*given)
        given = [concrete(x) if at in form.baked_in else x for at, x in enumerate(given)]
        given += match.given[len(given) :]
        results: list[Tensor] = recording.result(
            replay(graph, given), match._replace(given=given), False
        )
        return results

    def _pull(self, counts: _Static, *leaves: Any) -> list[Tensor]:
        count, wanted = counts.value

        def outputs(*arguments: Any) -> list[Tensor]:
            result = self._call(*arguments)
            return list(result) if self._op.returns_tuple else [result]

        return gradients_of(outputs, leaves[count:], wanted, list(leaves[:count]))


def _densified(value: Any) -> Any:
    return value if stype(value) is DENSE else numpy_astype(value)


def _seed(value: Any) -> Any:
    is_array = value is not None and hasattr(value, "shape") and not is_number(plain(value))
    return described(value) if is_array else plain(value)


def _dense(value: Any) -> Spec | None:
    spec = None if value is None else described(value)
    return spec and Spec(spec.shape, spec.dtype)


def body_of(op: Definition) -> Body:
    if op.traced_body is None:
        op.traced_body = Body(op)
    found: Body = op.traced_body
    return found
