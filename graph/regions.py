"""`Region`: the body of a loop or a branch, as a tree of the paths through it.

A path ends by leaving the region or by starting it again. So an `if` is a region that never
repeats, and `break`, `continue` and the test of a `while` are all just forks in the tree.

A length that depends on values, as that of `a[i, :j]` does, is *ragged*. A `_bind` node gives it
its value, and no array with such a length leaves the path that made it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch import call
from opswitch.dispatch.settings import overriding
from opswitch.graph.ir import Graph, Node, Slot
from opswitch.operators.primitives.control import Abandoned, bind_length, pop, push, region
from opswitch.operators.primitives.indexing import numpy_gather, numpy_view
from opswitch.operators.primitives.reduction import numpy_reduce
from opswitch.runtime.errors import TracingError
from opswitch.runtime.locks import lazy
from opswitch.storage import DENSE, Array, Spec, Tensor
from opswitch.storage.lengths import Fix, Length, is_ragged, lengths_in, replaced
from opswitch.storage.symbolic import SymbolicShapes


@attrs.frozen(eq=False)
class Block:
    """Nodes that may read the slots of the blocks above, and then a fork or an end.

    With `arms`, the one output is the condition, and the first arm runs if it is true. Otherwise
    the outputs are the next carried values if the block `repeats`, and else the region's results.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[Slot, ...]
    arms: tuple["Block", ...] = ()
    repeats: bool = False

    def walk(self) -> Iterator["Block"]:
        yield self
        for arm in self.arms:
            yield from arm.walk()

    def mapped(self, convert: Callable[["Block"], "Block"]) -> "Block":
        """Each block converted, in the order of `walk`."""
        made = convert(self)
        return attrs.evolve(made, arms=tuple([arm.mapped(convert) for arm in self.arms]))

    def free_slots(self) -> list[Slot]:
        """Those that it and its arms read, and do not make."""
        blocks = [*self.walk()]
        made = {slot for each in blocks for node in each.nodes for slot in node.outputs}
        read = [slot for each in blocks for node in each.nodes for slot in node.reads()]
        read += [slot for each in blocks for slot in each.outputs]
        return [slot for slot in dict.fromkeys(read) if slot not in made]


@attrs.frozen(eq=False, slots=False)
class Region:
    """`parameters` stand for its node's inputs. The first `carried` start as copies of theirs.

    shapes: where its ragged lengths come from.
    trips: a guess at how often it runs through its tree.
    most_trips: a bound on that, if one is known.
    is_stretch: it is as much of a long loop as a gradient saves at once.
    site: what the trace knows its statement by.
    """

    parameters: tuple[Slot, ...]
    carried: int
    root: Block
    results: tuple[Spec, ...]
    shapes: SymbolicShapes
    trips: int
    site: Any
    most_trips: int | None = None
    is_stretch: bool = False

    @lazy
    def flat(self) -> Graph:
        """The nodes and outputs of all blocks, for questions that do not depend on the path."""
        blocks = [*self.root.walk()]
        nodes = tuple([node for each in blocks for node in each.nodes])
        outputs = tuple([slot for each in blocks for slot in each.outputs])
        return Graph(dict(enumerate(self.parameters)), {}, nodes, outputs)

    @lazy
    def written(self) -> list[int]:
        changed = self.flat.written()
        return [at for at, x in enumerate(self.parameters) if x in changed and at >= self.carried]

    @property
    def is_loop(self) -> bool:
        return any(each.repeats for each in self.root.walk())

    def with_lengths(self, convert: Callable[[Length], Any]) -> "Region":
        fixed = self.flat.with_lengths(partial(_unless_ragged, convert))
        nodes, outputs = iter(fixed.nodes), iter(fixed.outputs)

        def refilled(block: Block) -> Block:
            own = tuple([next(nodes) for _ in block.nodes])
            return attrs.evolve(
                block, nodes=own, outputs=tuple([next(outputs) for _ in block.outputs])
            )

        return attrs.evolve(
            self,
            parameters=tuple(fixed.inputs.values()),
            root=self.root.mapped(refilled),
            results=replaced(convert, self.results),
        )

    def at(self, fix: Fix) -> "_AtLengths":
        """`fix(self)`, but the work is put off until NumPy has to run it."""
        return _AtLengths(self, fix, fix(self.results), self.written)

    def run(self, inputs: Sequence[Tensor]) -> list[Array]:
        return _Interpreter().run(self, inputs)

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False) | {"site": None}


@attrs.frozen(eq=False)
class _AtLengths:
    body: Region
    fix: Fix
    results: Sequence[Spec]
    written: Sequence[int]

    def run(self, inputs: Sequence[Tensor]) -> list[Array]:
        return self.fix(self.body).run(inputs)  # type: ignore[no-any-return]


def _unless_ragged(convert: Callable[[Length], Any], length: Length) -> Any:
    if not is_ragged(length):
        return convert(length)
    if not all(length.shapes.atoms[at].is_ragged for atoms, _ in length.terms for at in atoms):
        raise TracingError("a length in a loop follows from a ragged one and a free one")
    return length


def region_of(node: Node) -> Region | None:
    return node.attrs["body"] if node.op.operator is region else None


def attributes_at(node: Node, fix: Fix) -> dict[str, Any]:
    """Those of its call, with numbers for their free lengths."""
    attributes, body = node.call[1], region_of(node)
    if body:
        return {**fix({**attributes, "body": None}), "body": body.at(fix)}
    return {**fix(dict(attributes))}


def checks_an_index(node: Node) -> bool:
    """Such a step stays in a region even if nothing reads its result."""
    if node.op.operator is numpy_reduce and node.attrs["function"].identity is None:
        return any(map(is_ragged, node.reads()[0].spec.shape))
    return node.op.operator in (numpy_gather, numpy_view) and len(node.inputs) > 1


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """With those inside regions, each of which follows its own."""
    for node in nodes:
        yield node
        if body := region_of(node):
            yield from all_nodes(body.flat.nodes)


class _Interpreter:
    """One run of a region on NumPy, with all the regions in it."""

    def __init__(self) -> None:
        self._stack: list[Array] = []
        self._lengths: dict[int, int] = {}
        self._is_ragged: dict[Node, bool] = {}

    def run(self, body: Region, inputs: Sequence[Tensor]) -> list[Array]:
        values: dict[Any, Any] = dict(zip(body.parameters, inputs, strict=True)) | {None: None}
        carried = body.parameters[: body.carried]
        following = [np.array(values[slot]) for slot in carried]
        while True:
            values.update(zip(carried, following, strict=True))
            block = body.root
            self._run_nodes(block, values)
            while block.arms:
                block = block.arms[not values[block.outputs[0]]]
                self._run_nodes(block, values)
            following = [np.array(values[slot]) for slot in block.outputs]
            if not block.repeats:
                return following

    def _run_nodes(self, block: Block, values: dict[Any, Any]) -> None:
        for node in block.nodes:
            with (
                overriding(node.settings) if node.settings else nullcontext(),
                np.errstate(**node.errstate) if node.errstate else nullcontext(),
            ):
                results = self._results(node, values)
            values.update(zip(node.outputs, results, strict=True))
            if node.is_guess and any(_differs(values[slot], slot.spec) for slot in node.outputs):
                raise Abandoned(f"the shape that {node.members[0]} gives depends on values")

    def _results(self, node: Node, values: dict[Any, Any]) -> Sequence[Any]:
        inputs, operator = [values[slot] for slot in node.inputs], node.op.operator
        if operator is region:
            return self.run(node.attrs["body"], inputs)
        if operator is pop:
            return [self._stack.pop()]
        if operator is push:
            self._stack.append(np.array(inputs[0]))
        elif operator is bind_length:
            self._lengths[node.attrs["length"].terms[0][0][0]] = int(inputs[0])
        is_dense = all(slot.spec.stype is DENSE for slot in node.reads())
        if node.op.primitive and is_dense and not any(slot for slot, _ in node.into):
            result = node.op.body(*inputs, **self._fixed(node, {**node.attrs, **node.runtime}))
        else:
            op, attributes = node.call
            keywords = self._fixed(node, {**attributes, **node.runtime})
            result = call.call(op, inputs, keywords, *node.out_and_req(values))
        results = result if node.op.returns_tuple else [result] * len(node.outputs)
        return [np.asarray(x) if isinstance(x, np.generic) else x for x in results]

    def _fixed(self, node: Node, attributes: dict[str, Any]) -> dict[str, Any]:
        if node not in self._is_ragged:
            self._is_ragged[node] = any(map(is_ragged, lengths_in(attributes)))
        if not self._is_ragged[node]:
            return attributes
        fixed = replaced(lambda length: length.evaluated(self._lengths), attributes)
        if "key" in fixed:
            fixed["key"] = tuple(map(_without_wrapping, attributes["key"], fixed["key"]))
        return fixed  # type: ignore[no-any-return]


def _without_wrapping(entry: Any, fixed: Any) -> Any:
    """A ragged slice that runs backwards may stop before the first element."""
    is_before = type(entry) is tuple and is_ragged(entry[1]) and fixed[1] < 0
    return (fixed[0], None, fixed[2]) if is_before else fixed


def _differs(array: Tensor, spec: Spec) -> bool:
    return (array.shape, array.dtype) != (spec.shape, spec.dtype)
