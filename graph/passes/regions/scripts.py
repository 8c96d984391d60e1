"""The pass that gives each region a `Script`, if all its steps can be generated."""

import math
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch import hooks
from opswitch.dispatch.keys import value_key
from opswitch.graph.ir import Graph, Node, Slot
from opswitch.graph.passes.loops.fusion import all_in_loops
from opswitch.graph.passes.regions.expansion import expanded
from opswitch.graph.passes.regions.strips import strips_of
from opswitch.graph.passes.regions.trimming import trim_regions
from opswitch.graph.regions import Block, Region, checks_an_index, region_of
from opswitch.operators.fused import script
from opswitch.operators.fused.loop import Loop, can_generate, cast, extent_of, loop, uninitialised
from opswitch.operators.fused.script import TINY, Code, Declared, Lines, Repeat, Script, Size
from opswitch.operators.primitives.control import bind_length, pop, push, require
from opswitch.operators.primitives.elementwise import numpy_arange, numpy_number
from opswitch.operators.primitives.indexing import (
    entries_by_axis,
    numpy_broadcast,
    numpy_reshape,
    numpy_view,
    numpy_write,
    slice_start,
)
from opswitch.operators.primitives.transposing import transpose
from opswitch.runtime.errors import OpswitchError, Unsupported
from opswitch.storage import DENSE, Array, Device, Spec
from opswitch.storage.lengths import Length, example, is_ragged

# From these lengths on, a vector fills two registers and then four.
_WIDER_FROM = (48, 256)
# Elements times arrays and instructions. Below this even a longer call will hardly want threads.
_MAY_BE_LARGE = 1 << 14
_MOST_STATEMENTS = 4000
_ASSIGNMENT = Loop(2, (), writes=[(0, 1)])
_VIEWS = (script.Subscript, script.Permute, script.Broadcast, script.Reshape)
_PLAIN: dict[Any, Any] = {
    **{require: script.Require, push: script.Push, pop: script.Pop},
    **{numpy_arange: script.Arange, uninitialised: script.Allocate},
    **{numpy_broadcast: script.Broadcast, numpy_reshape: script.Reshape},
}


def with_scripts(graph: Graph) -> Graph:
    def scripted(node: Node) -> Node:
        if region_of(node):
            with suppress(Unsupported):
                return attrs.evolve(node, attrs={**node.attrs, "script": script_of(graph, node)})
        return node

    return attrs.evolve(graph, nodes=tuple(map(scripted, graph.nodes)))


def why_not_native(graph: Graph) -> dict[Any, str]:
    """By the site of each region that can have no script, the reason."""
    found, graph = {}, trim_regions(graph)
    for node in graph.nodes:
        try:
            if region_of(node):
                script_of(graph, node)
        except Unsupported as why:
            found[node.attrs["body"].site] = str(why)
    return found


def is_native(body: Region) -> bool:
    builder = _Builder()
    with suppress(OpswitchError), hooks.unwatched():
        inputs = [builder.declared(slot.spec) for slot in body.parameters]
        builder.repeat(body, inputs, [*map(builder.declared, body.results)])
        return True
    return False


def script_of(graph: Graph, node: Node) -> Script:
    """Of one of the graph's regions. `Unsupported` says why it can have none."""
    body, builder = node.attrs["body"], _Builder()
    inputs = [builder.declared(slot.spec) for slot in node.reads()]
    # Any other array may share its memory with one that the region writes.
    unwritten = {*graph.constants, *graph.private()} - graph.written()
    numbers = [at for at, x in enumerate(node.reads()) if x in unwritten and not x.spec.ndim]
    try:
        with hooks.unwatched():
            root = builder.repeat(body, inputs, [builder.declared(x) for x in body.results])
    except OpswitchError as error:
        raise Unsupported(str(error)) from error
    given = (*inputs, *builder.constants)
    code = Code(tuple(builder.arrays), given, tuple(numbers), root)
    code = attrs.evolve(code, strips=strips_of(code, builder.integers, body.written))
    return Script(code, builder.integers, [*builder.constants.values()])


class _Builder:
    def __init__(self) -> None:
        self.arrays: list[Declared] = []
        self.integers: list[Any] = []
        self.constants: dict[int, Array] = {}
        self._names: dict[Hashable, int] = {}
        self._ragged: dict[Hashable, int] = {}
        self._sources: dict[int, int] = {}

    def size(self, length: Any) -> Size:
        if not is_ragged(length):
            if type(length) is not Length and abs(length) <= TINY:
                return int(length)
            length = length if type(length) is Length else int(length)
            if (key := value_key(length)) not in self._names:
                self._names[key] = len(self.integers)
                self.integers.append(length)
            return ((1, (self._names[key],)),)
        terms, shapes = [], length.shapes
        for atoms, factor in length.terms:
            ragged = [self._ragged_name(shapes, at) for at in atoms if shapes.atoms[at].is_ragged]
            free = tuple([at for at in atoms if not shapes.atoms[at].is_ragged])
            rest: Any = self.size(Length(shapes, ((free, factor),)) if free else factor)
            terms.append(
                (rest, tuple(ragged)) if type(rest) is int else (1, (*rest[0][1], *ragged))
            )
        return tuple(terms)

    def _ragged_name(self, shapes: object, atom: int) -> int:
        return self._ragged.setdefault((shapes, atom), -1 - len(self._ragged))

    def declared(self, spec: Spec) -> int:
        is_dense = spec.stype is DENSE and spec.device is Device.CPU
        if not (is_dense and can_generate(cast, [spec.dtype], spec.dtype)):
            raise Unsupported(f"it works on a {spec}")
        if len(self.arrays) > _MOST_STATEMENTS:
            raise Unsupported(f"it has over {_MOST_STATEMENTS:,} steps")
        self.arrays.append(Declared(spec.dtype, tuple(map(self.size, spec.shape))))
        return len(self.arrays) - 1

    def repeat(self, body: Region, inputs: Sequence[int], results: Sequence[int]) -> Repeat:
        carried = [self.declared(slot.spec) for slot in body.parameters[: body.carried]]
        known = dict(zip(body.parameters, [*carried, *inputs[body.carried :]], strict=True))
        with body.shapes.in_use():
            root = self._lines(body.root, known)
        return Repeat(root, tuple(carried), tuple(inputs[: body.carried]), tuple(results))

    def _lines(self, block: Block, known: dict[Slot, int]) -> Lines:
        later = [*block.outputs, *(slot for arm in block.arms for slot in arm.free_slots())]
        given = dict(enumerate(Block(block.nodes, tuple(later)).free_slots()))
        read = {slot for node in block.nodes for slot in node.reads()}
        checked = [
            x.outputs[0] for x in block.nodes if checks_an_index(x) and x.outputs[0] not in read
        ]
        graph = all_in_loops(expanded(Graph(given, {}, block.nodes, (*later, *checked))))
        first, statements = len(self.arrays), list[Any]()
        for slot, array in graph.constants.items():
            known[slot] = number = self.declared(slot.spec)
            if slot.spec.ndim:
                self.constants[number] = array
            else:
                statements.append(self._number(number, array[()]))
        for node in graph.nodes:
            known |= {slot: self.declared(slot.spec) for slot in node.outputs}
            inputs, outputs = ([known[x] for x in each] for each in (node.reads(), node.outputs))
            statements.append(made := self._statement(node, inputs, outputs))
            if isinstance(made, _VIEWS):
                self._sources[made.array] = made.source
            statements.append(_Uses([*inputs, *outputs]))
        kept = self._with_sources(known[slot] for slot in later)
        own = {*range(first, len(self.arrays))} - self.constants.keys() - kept
        arms = tuple([self._lines(arm, known) for arm in block.arms])
        outputs = [known[slot] for slot in block.outputs]
        return Lines(self._with_releases(statements, own), tuple(outputs), arms, block.repeats)

    def _with_sources(self, arrays: Iterable[int]) -> set[int]:
        found = set(arrays)
        sources = {self._sources[each] for each in found if each in self._sources}
        return found | self._with_sources(sources) if sources else found

    def _with_releases(self, statements: Sequence[Any], own: set[int]) -> tuple[Any, ...]:
        made: list[Any] = []
        for each in reversed(statements):
            if type(each) is not _Uses:
                made.append(each)
                continue
            last = own & self._with_sources(each)
            made += [script.Release(x) for x in sorted(last) if self.arrays[x].shape]
            own -= last
        return tuple(reversed(made))

    def _number(self, array: int, value: Any) -> Any:
        dtype = self.arrays[array].dtype
        if type(value) is Length:
            return script.Count(array, self.size(value))
        try:
            number = np.asarray(value, dtype)
        except (OverflowError, ValueError) as error:
            raise Unsupported(str(error)) from None
        # It is likely a length, or follows from one.
        if dtype == np.int64 and TINY < abs(int(number)) < 1 << 40:
            return script.Count(array, self.size(int(number)))
        return script.Literal(array, int(number.view(f"i{dtype.itemsize}")))

    def _statement(self, node: Node, inputs: list[int], outputs: list[int]) -> Any:
        op, attributes = node.op.operator, node.attrs
        if body := region_of(node):
            return self.repeat(body, inputs, outputs)
        if op is loop:
            return self._compute(attributes["program"], node, inputs, outputs)
        if op is numpy_write and attributes["key"] == (...,) and not attributes["function"]:
            return self._compute(_ASSIGNMENT, node, inputs, outputs)
        if any(slot for slot, _ in node.into):
            raise Unsupported(f"it calls {node.members[0]} with out=, which cannot be generated")
        if op in _PLAIN:
            return _PLAIN[op](*outputs, *inputs)
        if op is numpy_number:
            return self._number(outputs[0], node.runtime["value"])
        if op is bind_length:
            length = attributes["length"]
            return script.Bind(self._ragged_name(length.shapes, length.terms[0][0][0]), *inputs)
        if op is transpose:
            rank = node.outputs[0].spec.ndim
            axes = [axis % rank for axis in attributes["axes"] or reversed(range(rank))]
            return script.Permute(outputs[0], inputs[0], tuple(axes))
        if op is numpy_view:
            return script.Subscript(outputs[0], inputs[0], self._entries(node, iter(inputs[1:])))
        raise Unsupported(f"it calls {node.members[0]}, for which no code can be generated")

    def _entries(self, node: Node, indices: Any) -> tuple[Any, ...]:
        source, *positions = [slot.spec for slot in node.reads()]
        made: list[Any] = []
        for axis, entry in entries_by_axis(source.ndim, node.attrs["key"], positions):
            if type(entry) is Spec:
                made.append(script.Take(next(indices)))
            elif type(entry) is tuple:
                start = slice_start(source.shape[axis], *entry)
                made.append(script.Slice(self.size(start), int(entry[2] or 1)))
            elif entry is not ...:
                made.append(entry if entry is None else script.Take(None, self.size(entry)))
        return tuple(made)

    def _compute(
        self, program: Loop, node: Node, inputs: list[int], outputs: list[int]
    ) -> script.Compute:
        shape = extent_of(program, [slot.spec for slot in node.reads()]).shape
        lengths = example(shape)
        width = 1 << sum(max(lengths, default=0) >= each for each in _WIDER_FROM)
        work = math.prod(lengths) * (program.inputs + len(program.instructions))
        sizes = tuple(map(self.size, shape))
        return script.Compute(
            program, tuple(inputs), tuple(outputs), sizes, width, work >= _MAY_BE_LARGE
        )


class _Uses(list[int]):
    """Follows a statement, with the arrays that it names."""
