"""The gradient of a region, which is a region too.

It runs the region again, and puts on a stack what the reverse of each pass will need. Then it takes
the passes back, last first. A long loop is first cut into stretches, each a region of its own. Only
the state at the start of each stretch is then kept, and the stretch is computed again from it.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.gradients.backward import Entry, Gradients
from opswitch.graph.gradients.tape import Tape, Taped, is_differentiable
from opswitch.graph.ir import Node, Slot
from opswitch.graph.regions import Block, Region, all_nodes
from opswitch.graph.tracing.errors import cause_of
from opswitch.graph.tracing.lowering.numbers import as_node
from opswitch.graph.tracing.paths import Exploration, Piece, recorded_region
from opswitch.graph.tracing.replay import replay_nodes
from opswitch.graph.tracing.tracer import Tracer
from opswitch.operators.fused.loop_functions import is_transcendental
from opswitch.operators.primitives.control import bind_length, pop, push, region
from opswitch.operators.primitives.elementwise import (
    numpy_astype,
    numpy_elementwise,
    numpy_full_like,
    numpy_number,
)
from opswitch.operators.primitives.indexing import numpy_gather, numpy_write
from opswitch.runtime.errors import GradientError
from opswitch.runtime.scoping import Assigned
from opswitch.storage import Spec, Tensor
from opswitch.storage.lengths import example, symbolic_shapes

#: A stretch of a loop has as many passes as could put this much on the stack, or the least count.
MOST_SAVED_BYTES, _LEAST_PASSES = 1 << 25, 8

_COUNT, _FLAG = Spec((), np.int64), Spec((), bool)


def reverse_region(gradients: Gradients, entry: Entry) -> None:
    """`entry.nodes` has the results, and then the arrays that the region has written."""
    tracer, body = hooks.trace_for(()), entry.attrs["body"]
    assert isinstance(tracer, Tracer)
    try:
        if symbolic_shapes() not in (None, body.shapes):
            raise GradientError("a loop was traced for other lengths than its gradient")
        with body.shapes.in_use(), Assigned(hooks.tape_level, -1):
            _reverse(tracer, gradients, entry, body)
    except Exception as error:
        if tracer.control:
            tracer.control.close(body.site, cause_of(error))
        raise


def _reverse(tracer: Tracer, gradients: Gradients, entry: Entry, body: Region) -> None:
    inputs, sources = entry.inputs, entry.sources
    seeds = [gradients.found.pop(node, None) for node in entry.nodes[: len(body.results)]]
    after = dict(zip(body.written, entry.nodes[len(body.results) :], strict=True))
    totals = {
        at: gradients.writable(node, inputs[at], ())
        for at in range(body.carried, len(inputs))
        if (node := after.get(at, sources[at])) is not None and is_differentiable(inputs[at])
    }
    if any(type(each) is Taped for each in (*inputs, *seeds, *totals.values())):
        raise GradientError("it takes a second derivative through a loop or a branch")
    whole = Exploration(tracer)
    with whole.extending(whole.root):
        own = [numpy_astype(x) if at in body.written else x for at, x in enumerate(inputs)]
        found = _Reversal(tracer, _in_stretches(tracer, body), own, totals).run(seeds)
        whole.root.outputs = [*map(tracer.slot_of, found.values())]
    results = recorded_region(tracer, whole.block(), (), (), 1, body.site)
    for at, gradient in zip(found, results, strict=True):
        if (source := sources[at]) is not None:
            gradients.add(source, gradient)
    for at in after.keys() & totals.keys():
        gradients.hand_on(after[at], sources[at])


def _zeros(spec: Spec) -> Tensor:
    """It reads no constant, for which a region that is already made would have no parameter."""
    return numpy_full_like(as_node(spec.dtype.type(0)), shape=spec.shape, dtype=spec.dtype)


def _floats(specs: Sequence[Spec]) -> list[int]:
    return [at for at, spec in enumerate(specs) if spec.dtype.kind == "f"]


class _Reversal:
    """`totals` has, by position, the gradients of the inputs that are not carried."""

    def __init__(
        self, tracer: Tracer, body: Region, inputs: Sequence[Tensor], totals: dict[int, Tensor]
    ) -> None:
        self._tracer, self._body, self._inputs, self._totals = tracer, body, inputs, totals
        self._specs = [slot.spec for slot in body.parameters[: body.carried]]
        self._floats = _floats(self._specs)
        self._carried = [*map(Slot, self._specs)]
        self._gradients = [Slot(self._specs[at]) for at in self._floats]
        self._changing = {self._owner(tracer.slot_of(inputs[at])) for at in body.written}

    def _owner(self, slot: Slot) -> Slot:
        return self._tracer.owners.get(slot, slot)

    def run(self, seeds: Sequence[Tensor | None]) -> dict[int, Tensor]:
        """The gradient of each carried float's first value."""
        tracer, body = self._tracer, self._body
        forward, passes = Exploration(tracer, self._carried), list[Piece]()
        while forward.start_path():
            passes.append(self._one_path(forward, seeds, len(passes) + 1))
            forward.end_path()
        push(as_node(np.int64(0)))
        first = self._inputs[: body.carried]
        recorded_region(tracer, forward.block(), self._carried, first, body.trips, body.site)
        backward = Exploration(tracer, self._gradients)
        with backward.extending(piece := backward.root):
            number = pop(shape=(), dtype=_COUNT.dtype)
        for at, own in enumerate(passes, 1):
            with backward.extending(piece):
                piece.outputs = [(number == at).slot]
            piece.arms = {True: own, False: Piece()}
            piece = piece.arms[False]
        piece.outputs = self._gradients
        zeros = [_zeros(slot.spec) for slot in self._gradients]
        found = recorded_region(
            tracer, backward.block(), self._gradients, zeros, body.trips, body.site
        )
        return dict(zip(self._floats, found, strict=True))

    def _one_path(self, forward: Exploration, seeds: Sequence[Tensor | None], number: int) -> Piece:
        """Record the path with what it saves, and give its reverse."""
        tracer, body, tape = self._tracer, self._body, Tape(outlives=False)
        given = [*map(tracer.value_of, self._carried), *self._inputs[body.carried :]]
        followed = {at: tape.follow(given[at]) for at in (*self._floats, *self._totals)}
        starts = {at: value.node for at, value in followed.items()}
        values: dict[Any, Any] = {
            slot: followed.get(at, given[at]) for at, slot in enumerate(body.parameters)
        }
        block, pieces, written = body.root, [forward.piece], body.flat.written()
        while True:
            replay_nodes(block.nodes, values, (), written, [*followed.values()])
            if not block.arms:
                break
            block = block.arms[not forward.fork(tracer.slot_under(values[block.outputs[0]]))]
            pieces.append(forward.piece)
        tape.saved.is_recording = False
        outputs = [values[slot] for slot in block.outputs]
        forward.piece.repeats = block.repeats
        forward.piece.outputs = [*map(tracer.slot_under, outputs)] if block.repeats else []
        nodes = [node for each in pieces for node in each.nodes]

        arrived = dict(zip(self._floats, map(tracer.value_of, self._gradients), strict=True))
        ends = arrived.items() if block.repeats else enumerate(seeds)
        reverse = Exploration(tracer)
        with reverse.extending(reverse.root):
            gradients = Gradients()
            for at, total in self._totals.items():
                gradients.adopt(followed[at].node, total)
            for at, seed in ends:
                if seed is not None and tape.owns(outputs[at]):
                    gradients.add(tape.node_of(outputs[at]), seed)
            found = tape.pull(gradients, consume=True)
            earlier = [found.get(starts[at]) for at in self._floats]
            earlier = [
                _zeros(self._specs[at]) if x is None else x
                for at, x in zip(self._floats, earlier, strict=True)
            ]
            for at, total in self._totals.items():
                if found[starts[at]] is not total:
                    numpy_write(total, found[starts[at]], key=(...,))
            reverse.root.outputs = [*map(tracer.slot_of, earlier)]
        reverse.root.repeats = True
        saved, reverse.root.nodes[:0] = self._saved(nodes, reverse.block())
        for slot in reversed(saved):
            push(tracer.value_of(slot))
        push(as_node(np.int64(number)))
        return reverse.root

    def _saved(self, nodes: Sequence[Node], reverse: Block) -> tuple[list[Slot], list[Node]]:
        """What the path must save for its reverse, and the nodes that get all that back."""
        makers = {slot: node for node in nodes for slot in node.outputs}
        changing = {*self._changing, *(self._owner(x) for node in nodes for x in node.written)}
        saved, restoring, have = list[Slot](), Piece(), set[Slot]()

        def is_steady(node: Node) -> bool:
            return changing.isdisjoint(map(self._owner, (*node.reads(), *node.outputs)))

        def restore(slot: Slot) -> None:
            node, is_inside = makers.get(slot), slot in makers or slot in self._carried
            if slot in have or not (is_inside or self._owner(slot) in changing):
                return
            have.add(slot)
            if node and is_steady(node) and _is_cheap(node):
                for each in node.reads():
                    restore(each)
                restoring.nodes.append(node)
                return
            saved.append(slot)
            with Exploration(self._tracer).extending(restoring):
                popped = pop(shape=slot.spec.shape, dtype=slot.spec.dtype)
            restoring.nodes[-1] = restoring.nodes[-1].renamed({popped.slot: slot})

        # In their order, so that each ragged length is bound before an array that has it.
        for node in nodes:
            if node.op.operator is bind_length:
                restore(*node.reads())
                restoring.nodes.append(node)
        for slot in reverse.free_slots():
            restore(slot)
        return saved, restoring.nodes


def _is_cheap(node: Node) -> bool:
    """Whether computing it again costs less than saving it."""
    op = node.op
    if op.operator is numpy_elementwise:
        return (
            not is_transcendental(node.attrs["function"])
            and node.attrs["function"] is not np.divide
        )
    return op.operator in (numpy_number, numpy_astype, numpy_gather) or (
        op.returns_view and op.built_in and len(node.outputs) == 1
    )


def _in_stretches(tracer: Tracer, body: Region) -> Region:
    """The same loop as a loop over stretches, unless it is one, or its passes cannot be many."""
    made = [
        slot
        for node in all_nodes(body.flat.nodes)
        if not node.op.returns_view
        for slot in node.outputs
    ]
    size = sum(example(slot.spec.nbytes) for slot in (*made, *body.parameters[: body.carried]))
    passes = max(MOST_SAVED_BYTES // (size or 1), _LEAST_PASSES)
    if body.is_stretch or not body.is_loop or (body.most_trips or passes + 1) <= passes:
        return body
    carried, captured = body.parameters[: body.carried], body.parameters[body.carried :]
    count, scratch = Slot(_COUNT), Exploration(tracer)

    def recorded(make: Any, *slots: Slot) -> Block:
        with scratch.extending(piece := Piece()):
            outputs = [
                x if type(x) is Slot else as_node(x).slot
                for x in make(*map(tracer.value_of, slots))
            ]
        return Block(tuple(piece.nodes), tuple(outputs))

    def ended(block: Block) -> Block:
        if block.arms:
            return block
        if block.repeats:
            more = recorded(lambda at: [*block.outputs, at + 1], count)
        else:
            more = recorded(lambda: [np.False_, *(_zeros(x.spec) for x in carried), *block.outputs])
        return Block((*block.nodes, *more.nodes), more.outputs, (), block.repeats)

    pause = recorded(lambda: [np.True_, *carried, *map(_zeros, body.results)])
    root = attrs.evolve(
        recorded(lambda at: [at < passes], count), arms=(body.root.mapped(ended), pause)
    )
    results = (_FLAG, *(slot.spec for slot in carried), *body.results)
    stretch = attrs.evolve(
        body, parameters=(*carried, count, *captured), carried=body.carried + 1, root=root,
        results=results, trips=min(passes, body.trips), is_stretch=True,
    )  # fmt: skip
    parameters = tuple([Slot(slot.spec) for slot in body.parameters])

    def one_stretch(*given: Tensor) -> Any:
        start = as_node(np.int64(0))
        return region(*given[: body.carried], start, *given[body.carried :], body=stretch)

    first = recorded(one_stretch, *parameters)
    goes_on, *rest = first.outputs
    arms = Block((), tuple(rest[: body.carried]), (), True), Block((), tuple(rest[body.carried :]))
    root = Block(first.nodes, (goes_on,), arms)
    return attrs.evolve(body, parameters=parameters, root=root, trips=1 + body.trips // passes)
