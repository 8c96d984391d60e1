"""An operator's body, and its gradient, as graphs."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

from opswitch.dispatch.hooks import described, trace_for
from opswitch.dispatch.keys import fingerprint, snapshot
from opswitch.graph.compile.compiled import assembled
from opswitch.graph.gradients.transforms import gradients_of
from opswitch.graph.tracing.captures import Captures
from opswitch.graph.tracing.closures import Closure
from opswitch.graph.tracing.errors import at_line
from opswitch.graph.tracing.function import TracedFunction
from opswitch.graph.tracing.randomness import without_draws
from opswitch.graph.tracing.recording import Recording, record
from opswitch.graph.tracing.replay import replay
from opswitch.graph.tracing.scalars import asks_for_types, concrete, is_number, plain
from opswitch.operators.primitives.elementwise import numpy_astype
from opswitch.registry.records import Attrs, Definition
from opswitch.runtime.errors import TracingError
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

    def __deepcopy__(self, memo: object) -> "_Static":
        return self


class Body:
    """Numbers among the attributes are arguments of its graphs, so a new one needs no new trace."""

    def __init__(self, op: Definition) -> None:
        self._op, self._names = op, list(op.schema.attributes)
        self.closure, self._takes_stand_ins = Closure(op.body), not asks_for_types(op.body)
        self._forward, self._backward = TracedFunction(self._call), TracedFunction(self._pull)
        self._compiled_backward = assembled(self._backward, False, None)

    def attributes(self, given: Attrs) -> list[Any]:
        """As the last arguments of a graph. Rules are not told the `Runtime` ones."""
        values = [
            found.example
            if found.required and name not in given
            else given.get(name, found.default)
            for name, found in self._op.schema.attributes.items()
        ]
        stays = self._takes_stand_ins
        return [x if stays and is_number(plain(x)) else _Static(concrete(x)) for x in values]

    def traced(self, inputs: Sequence[Any], attributes: Attrs) -> Recording:
        """For dense inputs with the shapes and dtypes of these."""
        leaves = [*map(_dense, inputs), *map(plain, self.attributes(attributes))]
        if self._op.built_in and self._op.inlined:
            # Only its shapes are wanted, and its graph may hold large constants.
            return record(self._call, leaves, len(leaves), Captures(), set(range(len(leaves))))[0]
        recording = self._forward.trace(leaves, len(leaves))
        self._check_writes(recording, attributes)
        return recording

    def depends_on_runtime_values(self, inputs: Sequence[Any], attributes: Attrs) -> bool:
        leaves = self.traced(inputs, attributes).leaves
        baked_in = self._forward.baked_in.get(len(leaves), frozenset())
        return any(
            at in baked_in or not is_number(leaves[at])
            for at, name in enumerate(self._names, len(inputs))
            if name in self._op.schema.runtime
        )

    def _call(self, *leaves: Any) -> Any:
        count = len(leaves) - len(self._names)
        values = [x.value if isinstance(x, _Static) else x for x in leaves[count:]]
        with without_draws(self._op.body, values) if self._op.pure else nullcontext():
            return self._op.body(*leaves[:count], **dict(zip(self._names, values, strict=True)))

    def _check_writes(self, recording: Recording, attributes: Attrs) -> None:
        graph, allowed = recording.graph, self._op.mutated_positions(attributes)
        positions, owners = {slot: at for at, slot in graph.inputs.items()}, graph.owners()
        for node in graph.nodes:
            for slot in node.written:
                if (at := positions.get(owners.get(slot, slot))) not in (None, *allowed):
                    raise TracingError(
                        f"the body changes its input {self._op.schema.input_name(at or 0)!r}. "
                        f"Change a copy, or declare the input in mutates={at_line(node.source)}"
                    )

    def gradient(
        self, dy: Any, inputs: Sequence[Tensor], attributes: Attrs, wanted: Sequence[bool]
    ) -> list[Tensor]:
        """It computes again what it needs of the forward pass, which so keeps only the inputs."""
        seeds = list(dy) if self._op.returns_tuple else [dy]
        rest = self.attributes(attributes)
        given = [_Static((len(seeds), tuple(wanted))), *seeds, *inputs, *rest]
        leaves = [given[0], *seeds, *map(_dense, inputs), *map(plain, rest)]
        if trace_for(given) is None and all(stype(x) is DENSE for x in (*seeds, *inputs)):
            found = iter(self._compiled_backward(*given))
            return [next(found) if is_wanted else None for is_wanted in wanted]
        recording = self._backward.trace(leaves, len(leaves))
        graph, given = recording.graph, self._backward.as_traced(given, len(given))
        read = graph.readers()
        for at in range(1 + len(seeds), 1 + len(seeds) + len(inputs)):
            if graph.inputs.get(at) in read:
                given[at] = _densified(given[at])
        found = iter(recording.result(replay(graph, given), given, ()))
        return [next(found) if is_wanted else None for is_wanted in wanted]

    def _pull(self, counts: _Static, *leaves: Any) -> list[Tensor]:
        count, wanted = counts.value
        dy, arguments = leaves[:count], dict(enumerate(leaves[count:]))
        chosen = [at for at, is_wanted in enumerate(wanted) if is_wanted]

        def of_chosen(*followed: Tensor) -> Any:
            result = self._call(*(arguments | dict(zip(chosen, followed, strict=True))).values())
            return list(result) if self._op.returns_tuple else [result]

        return gradients_of(of_chosen, [arguments[at] for at in chosen], list(dy))


def _densified(value: Any) -> Any:
    return value if stype(value) is DENSE else numpy_astype(value)


def _dense(value: Any) -> Spec | None:
    spec = None if value is None else described(value)
    return spec and Spec(spec.shape, spec.dtype)


@lru_cache(maxsize=1024)
def _latest(op: Definition) -> list[Body]:
    return [Body(op)]


def body_of(op: Definition) -> Body:
    """Its graphs hold the values that it closes over, so they are dropped when one changes."""
    latest = _latest(op)
    if not op.built_in and latest[0].closure.has_changed():
        latest[0] = Body(op)
    return latest[0]
