"""Finding every path through a statement, by running it for each way that its tests can go."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from opswitch.graph.ir import Node, Slot
from opswitch.graph.regions import Block, Region
from opswitch.graph.tracing.errors import refused
from opswitch.operators.primitives.control import region, require
from opswitch.operators.primitives.elementwise import numpy_number
from opswitch.storage import Spec, Tensor
from opswitch.storage.lengths import example, symbolic_shapes

if TYPE_CHECKING:
    from opswitch.graph.tracing.tracer import Tracer


@attrs.define(eq=False)
class Piece:
    """A `Block` in the making. One with neither arms nor an end has `failed`."""

    nodes: list[Node] = attrs.Factory(list)
    outputs: Sequence[Slot] = ()
    arms: dict[bool, "Piece"] = attrs.Factory(dict)
    repeats: bool = False
    failed: bool = False

    def has_failed(self) -> bool:
        return self.failed or (bool(self.arms) and all(x.has_failed() for x in self.arms.values()))


class Exploration:
    """Each run follows an earlier one up to a fork, and shares its nodes so far.

    made: the slots that exist only inside.
    spent: those that some path has moved into a loop of its own.
    taped: by id, each value of a tape from outside that it reads, with the slot that stands for it.
    """

    def __init__(self, tracer: "Tracer", parameters: Sequence[Slot] = ()) -> None:
        self.tracer, self.root = tracer, Piece()
        self.piece, self.made, self.spent = self.root, set(parameters), set[Slot]()
        self.taped: dict[int, tuple[Any, Slot]] = {}
        self.answers: list[bool] = []
        self.paths = 0
        self._pending: list[list[bool]] = [[]]
        self._planned: list[bool] = []
        self._decided: dict[Slot, bool] = {}
        self._cursor, self._watched = 0, tracer.sharing.watched

    def start_path(self) -> bool:
        """False if there is none left. Otherwise the tracer records into it until `end_path`."""
        if not self._pending:
            return False
        self._planned, self.answers, self._decided = self._pending.pop(), [], {}
        self.piece, self._cursor, self.paths = self.root, 0, self.paths + 1
        self.tracer.explorations.append(self)
        return True

    def end_path(self) -> Piece:
        explorations = self.tracer.explorations
        del explorations[explorations.index(self) :]
        self.tracer.sharing.watched = self._watched
        for slot in self.spent:
            self.tracer.spent.pop(slot, None)
        return self.piece

    @contextmanager
    def extending(self, piece: Piece) -> Iterator[None]:
        """Record more at the end of a path."""
        self.piece, self._planned, self.answers = piece, [], []
        self.tracer.explorations.append(self)
        try:
            yield
        finally:
            self.end_path()

    def add(self, node: Node) -> Node:
        """The node that stands for this call, which an earlier run may have made."""
        if len(self.answers) >= len(self._planned):
            self.piece.nodes.append(node)
            self.made.update(node.outputs)
            return node
        earlier = self.piece.nodes[self._cursor : self._cursor + 1]
        if not earlier or (earlier[0].op, earlier[0].inputs) != (node.op, node.inputs):
            raise refused("it makes other calls when it runs again on the same values")
        self._cursor += 1
        return earlier[0]

    def fork(self, condition: Slot) -> bool:
        if condition in self._decided:
            return self._decided[condition]
        if len(self.answers) < len(self._planned):
            answer = self._planned[len(self.answers)]
        else:
            answer, self.piece.outputs = True, [condition]
            self._pending.append([*self.answers, False])
        self.answers.append(answer)
        self.piece, self._cursor = self.piece.arms.setdefault(answer, Piece()), 0
        self._decided[condition] = answer
        return answer

    def block(self, piece: Piece | None = None) -> Block:
        """A fork with an arm that has failed becomes the demand that the other is taken."""
        piece = piece or self.root
        if not piece.arms:
            return Block(tuple(piece.nodes), tuple(piece.outputs), (), piece.repeats)
        alive = [answer for answer in (True, False) if not piece.arms[answer].has_failed()]
        if len(alive) == 2:
            arms = tuple([self.block(piece.arms[answer]) for answer in alive])
            return Block(tuple(piece.nodes), tuple(piece.outputs), arms)
        with self.extending(checks := Piece()):
            condition: Tensor = self.tracer.value_of(piece.outputs[0])
            require(condition if alive[0] else ~condition)
        rest = self.block(piece.arms[alive[0]])
        return attrs.evolve(rest, nodes=(*piece.nodes, *checks.nodes, *rest.nodes))


def region_for(
    tracer: "Tracer", root: Block, carried: Sequence[Slot], trips: int, site: Any
) -> Region:
    """Its other parameters are the very slots that it reads from outside."""
    captured = [slot for slot in root.free_slots() if slot not in carried]
    last = next((x for x in root.walk() if not (x.arms or x.repeats)), None)
    if last is None:
        raise refused("it has a loop that never ends, or ends only in an error")
    results = tuple([slot.spec for slot in last.outputs])
    return Region(
        (*carried, *captured),
        len(carried),
        root,
        results,
        symbolic_shapes() or tracer.shapes,
        trips,
        site,
    )


def recorded_region(
    tracer: "Tracer",
    root: Block,
    carried: Sequence[Slot],
    first: Sequence[Tensor],
    trips: int,
    site: Any,
) -> tuple[Tensor, ...]:
    """The results of a region of the engine's own, whose carried slots start as `first`."""
    body = region_for(tracer, root, carried, trips, site)
    captured = map(tracer.value_of, body.parameters[body.carried :])
    return region(*first, *captured, body=body)  # type: ignore[no-any-return]


def repeat(tracer: "Tracer", count: int, step: Callable[[Tensor], None]) -> None:
    """Record `step` of each position up to `count`, as a loop that carries nothing else."""
    position = Slot(Spec((), np.int64))
    first, stop = (numpy_number(value=each, dtype=position.spec.dtype) for each in (0, count))
    exploration = Exploration(tracer, [position])
    while exploration.start_path():
        at: Tensor = tracer.value_of(position)
        if exploration.fork((at < stop).slot):
            step(at)
            exploration.piece.outputs, exploration.piece.repeats = [(at + 1).slot], True
        exploration.end_path()
    recorded_region(tracer, exploration.block(), [position], [first], example(count), None)
