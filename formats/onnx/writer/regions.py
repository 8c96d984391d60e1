"""A region as a `Loop`, whose body is a tree of `If` nodes. A branch needs only the tree."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from opswitch.formats.onnx.writer.builder import Builder, NoForm, Wire
from opswitch.graph.ir import Slot
from opswitch.graph.regions import Block, Region
from opswitch.storage import Spec

if TYPE_CHECKING:
    from opswitch.formats.onnx.writer.graphs import GraphWriter

_FLAG = Spec((), bool)


class RegionWriter:
    """`writer_for` gives a writer of a graph, whose first slots have these wires."""

    def __init__(
        self, w: Builder, body: Region, writer_for: Callable[[Any, dict[Slot, Wire]], "GraphWriter"]
    ) -> None:
        self._w, self._body = w, body
        # Without inputs, as a region may write to its parameters.
        self._writer_for = partial(writer_for, attrs.evolve(body.flat, inputs={}))
        self._carried = body.parameters[: body.carried]
        self._written = [body.parameters[at] for at in body.written]

    def write(self, inputs: Sequence[Wire]) -> list[Wire]:
        """The new contents of the inputs that it writes, and then its results."""
        w, body = self._w, self._body
        wires = dict(zip(body.parameters, inputs, strict=True))
        with body.shapes.in_use():
            if not body.is_loop:
                return self._block(body.root, self._writer_for(wires), self._branch_ends)
            # A loop hands on its results too, which only its last pass sets.
            unset = [Wire(w.expand(np.zeros((), x.dtype), x.shape), x) for x in body.results]
            state = [*self._carried, *self._written]
            first = [*map(wires.__getitem__, state), *unset]
            formal = [w.formal(x) for x in (Spec((), np.int64), _FLAG, *(x.spec for x in first))]
            wires.update(zip(state, formal[2:], strict=False))
            ends = partial(self._loop_ends, formal[2:])
            graph, _ = w.subgraph(
                formal, partial(self._block, body.root, self._writer_for(wires), ends)
            )
            names = w.nodes_for("Loop", len(first), [None, np.array(True), *first], body=graph)
        return [Wire(name, x.spec) for name, x in zip(names, first, strict=True)][body.carried :]

    def _branch_ends(self, block: Block, writer: "GraphWriter") -> list[Wire]:
        return [*map(writer.read, (*self._written, *block.outputs))]

    def _loop_ends(self, given: list[Wire], block: Block, writer: "GraphWriter") -> list[Wire]:
        goes_on = Wire(self._w("Identity", np.array(block.repeats)), _FLAG)
        if not block.repeats:
            return [goes_on, *given[: len(self._carried)], *self._branch_ends(block, writer)]
        state = [*map(writer.read, (*block.outputs, *self._written))]
        return [goes_on, *state, *given[len(state) :]]

    def _block(
        self, block: Block, writer: "GraphWriter", ends: Callable[[Block, Any], list[Wire]]
    ) -> list[Wire]:
        w = self._w
        for node in block.nodes:
            writer.add(node)
        if not block.arms:
            if not (wires := ends(block, writer)):
                raise NoForm("one of its branches only checks something, and has no result")
            return writer.after_checks(wires)
        (condition,) = writer.after_checks([writer.read(block.outputs[0])])
        (taken, wires), (other, _) = (
            w.subgraph([], partial(self._block, arm, writer.forked(), ends)) for arm in block.arms
        )
        names = w.nodes_for("If", len(wires), [condition], then_branch=taken, else_branch=other)
        return [Wire(name, each.spec) for name, each in zip(names, wires, strict=True)]
