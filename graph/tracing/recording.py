"""One trace of a function: its graph, and how to give back what the function did."""

from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, NamedTuple

import attrs

from opswitch.graph.ir import Argument, Graph, Slot, value_of
from opswitch.graph.tracing import trees
from opswitch.graph.tracing.arguments import as_form, is_array
from opswitch.graph.tracing.captures import Captures
from opswitch.graph.tracing.errors import located
from opswitch.graph.tracing.lowering.matrices import kind_of
from opswitch.graph.tracing.lowering.table import as_kind
from opswitch.graph.tracing.lowering.unlowered import Deferred
from opswitch.graph.tracing.opaque import require_no_stand_ins, require_readable
from opswitch.graph.tracing.randomness import without_draws
from opswitch.graph.tracing.scalars import Number, is_number
from opswitch.graph.tracing.tracer import GraphValue, Tracer
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Tensor


@attrs.frozen
class _Output:
    """Marks the place of the graph's next output."""

    kind: type | None


@attrs.frozen
class _Part:
    """Marks one of the caller's own containers, by its place in `trees.mutable_parts`."""

    number: int


class Recording(NamedTuple):
    """`leaves` are the call's, with a `Spec` for each array.

    `results` are the leaves of what the function returned and, if it `touches` the containers among
    its arguments, of their new contents.
    """

    graph: Graph
    leaves: list[Any]
    form: Any
    results: list[Any]
    result_structure: trees.Structure
    touches: frozenset[int]
    in_float32: bool = False

    @property
    def call(self) -> tuple[list[Any], Any, bool]:
        return self.leaves, self.form, self.in_float32

    def described(self) -> Any:
        """What the function returns, with a `Spec` for each array."""
        specs = iter([slot.spec for slot in self.graph.outputs])
        leaves = [next(specs) if type(leaf) is _Output else leaf for leaf in self.results]
        return trees.unflatten(self.result_structure, leaves)[0]

    def parts(self, arguments: Any) -> list[Any]:
        """The caller's containers that `result` needs."""
        parts = trees.mutable_parts(arguments) if self.touches else []
        if any(sum(each is parts[at] for each in parts) > 1 for at in self.touches if at >= 0):
            raise InvalidValue(
                "the function changes a container that its arguments hold twice; pass it once"
            )
        return parts

    def result(self, arrays: Iterable[Tensor], given: Sequence[Any], parts: Sequence[Any]) -> Any:
        """Change the caller's containers as the function does, and return what it returns."""
        remaining, leaves = iter(arrays), []
        for leaf in self.results:
            if type(leaf) is Argument and leaf.position >= len(given):
                given = self.graph.with_numbers(given)
            if type(leaf) is _Output:
                leaves.append(as_kind(next(remaining), leaf.kind))
            else:
                leaves.append(parts[leaf.number] if type(leaf) is _Part else value_of(leaf, given))
        returned, changes = trees.unflatten(self.result_structure, leaves)
        for number, new in changes.items():
            trees.refill(parts[number], new)
        return returned


def record(
    fn: Callable[..., Any], leaves: list[Any], form: Any, captures: Captures, baked_in: Set[int]
) -> tuple[Recording, set[int]]:
    """A trace, and the positions of the further numbers whose values it has baked in."""
    tracer, (structure, kinds) = Tracer(captures, len(leaves)), as_form(form)
    paths, kind_at = trees.paths(structure), dict(kinds)
    inputs = {at: Slot(leaf, paths[at]) for at, leaf in enumerate(leaves) if is_array(leaf)}
    stand_ins = [
        as_kind(GraphValue(tracer, inputs[at]), kind_at.get(at))
        if at in inputs
        else Number(leaf, tracer.arithmetic, at)
        if is_number(leaf) and at not in baked_in
        else leaf
        for at, leaf in enumerate(leaves)
    ]
    args, kwargs = arguments = trees.unflatten(structure, stand_ins)
    changes = trees.Changes(trees.mutable_parts(arguments))
    with located(), tracer.recording(keeps_numbers=True):
        require_readable(leaves, fn)
        try:
            with without_draws(fn, leaves):
                returned, changed = fn(*args, **kwargs), changes.found()
        finally:
            # A token is the caller's own object, so no traced value may stay in it.
            changes.undo()
        markers: dict[int, Any] = {id(x): _Part(at) for at, x in enumerate(changes.parts)}
        found, result_structure = trees.flatten((returned, changed), lambda x: id(x) in markers)
        # An argument that stays in a container must stay the caller's own object.
        passed_on = {id(stand_ins[at]): Argument(at) for at in inputs if changed or kinds}
        outputs: list[Slot] = []
        results = [
            markers.get(id(x)) or passed_on.get(id(x)) or _marker(tracer, x, outputs) for x in found
        ]
        require_no_stand_ins(results, fn)
    graph = Graph(
        inputs,
        tracer.constants,
        tuple(tracer.nodes),
        (*outputs, *tracer.guessed),
        tuple(tracer.arithmetic.steps),
        tracer.exact_layouts,
    )
    # -1 stands for containers that are only handed back.
    touches = frozenset([*changed, *(-1 for each in results if type(each) is _Part)])
    recording = Recording(graph.pruned(), leaves, form, results, result_structure, touches)
    return recording, tracer.arithmetic.baked_in


def _marker(tracer: Tracer, leaf: Any, outputs: list[Slot]) -> Any:
    if type(leaf) is Deferred:
        raise leaf.returned()
    if not is_array(leaf) or trees.must_be_held(leaf):
        return tracer.arithmetic.reference(leaf)
    outputs.append(tracer.slot_of(leaf))
    tracer.read(outputs[-1])
    return _Output(kind_of(leaf))
