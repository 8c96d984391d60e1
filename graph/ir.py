"""`Graph`: a function of operator calls as an immutable value."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import suppress
from hashlib import blake2b
from types import MappingProxyType
from typing import Any

import attrs

from opswitch.dispatch.environment import Setting
from opswitch.dispatch.keys import fingerprint, value_key
from opswitch.dispatch.operator import Operator, definition_of
from opswitch.registry.records import Attrs, Call, Definition
from opswitch.runtime.locks import lazy
from opswitch.storage import DENSE, Spec, Tensor
from opswitch.storage.constants import array_of, handle_of
from opswitch.storage.lengths import Length, lengths_in, replaced

_NEW_RESULT = ((None, "write"),)


@attrs.frozen(eq=False)
class Slot:
    """One array of a graph. An input has a `name`: its path among the function's arguments.

    The spec has no strides: those follow from the kernels.
    """

    spec: Spec
    name: str | None = None


@attrs.frozen
class Argument:
    """A number among the function's arguments or, counting down from -1, of `Graph.numbers`."""

    position: int


def value_of(operand: Any, arguments: Sequence[Any]) -> Any:
    return arguments[operand.position] if type(operand) is Argument else operand


@attrs.frozen(eq=False)
class Row:
    """The MXNet operator that gives a call of a primitive its name, its mode and its kernels.

    was_called: the user's code called it, and not NumPy. A gradient then takes its rule at ties.
    """

    call: Call
    was_called: bool

    def with_attributes(self, attributes: Attrs) -> "Row":
        return Row(Call(self.call.op, attributes), self.was_called)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored_row, (self.call.op.operator, self.call.attrs, self.was_called)


def _restored_row(op: Operator[..., Any], attributes: Attrs, was_called: bool) -> Row:
    return Row(Call(definition_of(op), attributes), was_called)


@attrs.frozen(eq=False)
class Node:
    """One call of a primitive, of a coarse operator such as a layer, or of a user's operator.

    attrs: checked and complete. One may be a `Graph`, as the body of a branch or a loop.
    runtime: the `Runtime` attributes, as values or `Argument`s.
    into: for each output, the slot given as `out=` (or None) and its `req`.
    settings: those of `config` blocks inside the traced function.
    members: the operators that the node stands for; several after fusion.
    source: the file and line of the user's code that made the call.
    note: why its chain stopped short, or why it stayed float32.
    errstate: that of `numpy.errstate` blocks inside the traced function.
    """

    name: str
    op: Definition
    inputs: tuple[Slot | None, ...]
    outputs: tuple[Slot, ...]
    attrs: Attrs
    runtime: Mapping[str, Any]
    into: tuple[tuple[Slot | None, str], ...]
    settings: Mapping[str, Setting]
    members: tuple[str, ...]
    source: str
    note: str | None = None
    errstate: Mapping[str, Any] | None = None
    row: Row | None = None

    @property
    def call(self) -> Call:
        """What is dispatched. With `out=`, a line of NumPy runs as NumPy has it."""
        if (row := self.row) and (row.was_called or self.into == _NEW_RESULT):
            return row.call
        return Call(self.op, self.attrs)

    @property
    def original(self) -> Call:
        """What the user's code called."""
        return self.row.call if self.row and self.row.was_called else Call(self.op, self.attrs)

    @property
    def written(self) -> list[Slot]:
        """The slots that it changes in place."""
        written = [slot for slot, _ in self.into if slot]
        if self.op.mutates:
            written += filter(
                None, (self.inputs[at] for at in self.op.mutated_positions(self.attrs))
            )
        return written

    @property
    def has_effects(self) -> bool:
        if not (self.outputs and self.op.pure):
            return True
        return bool(self.op.mutates or self.into != _NEW_RESULT) and bool(self.written)

    @property
    def is_guess(self) -> bool:
        """Whether its shapes were found by a trial. It must then run, so that wrong ones show."""
        return self.op.guesses_shapes or not (self.op.shape_rule or self.op.built_in)

    @property
    def raises_float_errors(self) -> bool:
        """Whether a `numpy.errstate` block inside the traced function asks for that."""
        return "raise" in (self.errstate or {}).values()

    @property
    def takes_arguments(self) -> bool:
        """Whether a `Runtime` attribute changes from call to call."""
        return any(isinstance(value, Argument) for value in self.runtime.values())

    def reads(self) -> list[Slot]:
        if self.into == _NEW_RESULT:
            return [*filter(None, self.inputs)]
        return [*filter(None, self.inputs), *[slot for slot, _ in self.into if slot]]

    def renamed(
        self,
        slots: Mapping[Any, Any],
        attributes: Attrs | None = None,
        runtime: Attrs | None = None,
        row: Row | None = None,
    ) -> "Node":
        """With other slots in the place of these."""

        def all_of(own: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(map(slots.get, own, own))

        return Node(
            self.name, self.op, all_of(self.inputs), all_of(self.outputs),
            self.attrs if attributes is None else attributes, runtime or self.runtime,
            tuple([(slots.get(slot, slot), req) for slot, req in self.into]),
            self.settings, self.members, self.source, self.note, self.errstate, row or self.row,
        )  # fmt: skip

    def runtime_values(self, arguments: Sequence[Any]) -> dict[str, Any]:
        return {name: value_of(value, arguments) for name, value in self.runtime.items()}

    def out_and_req(self, values: Mapping[Slot | None, Tensor]) -> tuple[Any, Any]:
        """As the call takes them, with these arrays in the slots."""
        outs, reqs = [values[slot] for slot, _ in self.into], [req for _, req in self.into]
        if not self.op.returns_tuple:
            return next(iter(outs), None), next(iter(reqs), "write")
        is_plain = set(reqs) <= {"write"}
        return outs if any(slot for slot, _ in self.into) else None, "write" if is_plain else reqs

    def key(self, keys: Mapping[Slot, bytes]) -> bytes:
        """A digest of what it computes, from those of the slots that it reads.

        Shapes, names and source lines have no part in it. A function counts by its identity, so a
        key means something only while its graph lives.
        """
        contents, noted = fingerprint((tuple(self.original), dict(self.runtime), self.errstate))
        reads = [slot and keys[slot] for slot in (*self.inputs, *(slot for slot, _ in self.into))]
        described = contents, [*map(id, noted)], reads, [req for _, req in self.into]
        return blake2b(repr(described).encode()).digest()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored_node, (self.op.operator, attrs.asdict(self, recurse=False) | {"op": None})


def _restored_node(op: Operator[..., Any], fields: dict[str, Any]) -> Node:
    fields["op"] = definition_of(op)
    return Node(**fields)


def _read_only(mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
    return MappingProxyType(dict(mapping))


@attrs.frozen(eq=False, slots=False)
class Graph:
    """Nodes in the order of their calls, which is also the order of their writes.

    `inputs` maps the position of each array among the function's arguments to its slot.
    `numbers` is the arithmetic on the numbers among them, as functions with their operands.
    With `exact_layouts`, whether a write is seen depends on whether some reshape is a view, so
    every array must be laid out as NumPy would lay it out.
    """

    inputs: Mapping[int, Slot] = attrs.field(converter=_read_only)
    constants: Mapping[Slot, Tensor] = attrs.field(converter=_read_only)
    nodes: tuple[Node, ...]
    outputs: tuple[Slot, ...]
    numbers: tuple[tuple[Callable[..., Any], tuple[Any, ...]], ...] = ()
    exact_layouts: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        handles = {slot: handle_of(array) for slot, array in self.constants.items()}
        others = self.nodes, self.outputs, self.numbers, self.exact_layouts
        return _restored_graph, (dict(self.inputs), handles, *others)

    def with_lengths(self, convert: Callable[[Length], Any]) -> "Graph":
        """The slots and nodes that have no free length are shared with this graph."""
        specs, nodes = self._free_parts
        slots: dict[Any, Any] = {}
        for spec, owners in specs:
            sized = spec.with_lengths(convert)
            slots |= {slot: Slot(sized, slot.name) for slot in owners}

        made: dict[int, Any] = {}

        def fixed(attributes: Attrs) -> Any:
            if id(attributes) not in made:
                made[id(attributes)] = replaced(convert, dict(attributes))
            return made[id(attributes)]

        def fixed_node(node: Node) -> Node:
            if not nodes[node]:
                return node.renamed(slots)
            row = node.row and node.row.with_attributes(fixed(node.row.call.attrs))
            return node.renamed(
                slots, fixed(node.attrs), replaced(convert, dict(node.runtime)), row
            )

        return Graph(
            {position: slots.get(slot, slot) for position, slot in self.inputs.items()},
            self.constants,
            tuple([fixed_node(node) if node in nodes else node for node in self.nodes]),
            tuple([slots.get(slot, slot) for slot in self.outputs]),
            replaced(convert, self.numbers),
            self.exact_layouts,
        )

    @lazy
    def _free_parts(self) -> tuple[list[tuple[Spec, list[Slot]]], dict[Node, bool]]:
        """The slots by their specs, and for each node whether its attributes have a length too."""
        by_spec: dict[Hashable, list[Slot]] = defaultdict(list)
        for slot in (*self.inputs.values(), *(x for node in self.nodes for x in node.outputs)):
            if lengths_in(spec := slot.spec):
                by_spec[value_key(spec.shape), spec.dtype, spec.stype].append(slot)
        free, nodes = {slot for slots in by_spec.values() for slot in slots}, {}
        for node in self.nodes:
            attributes = node.attrs, node.runtime, node.row.call.attrs if node.row else {}
            has_lengths = bool(lengths_in([*map(dict, attributes)]))
            if has_lengths or not free.isdisjoint((*node.reads(), *node.outputs)):
                nodes[node] = has_lengths
        return [(slots[0].spec, slots) for slots in by_spec.values()], nodes

    def with_numbers(self, arguments: Sequence[Any], fix: Any = None) -> Sequence[Any]:
        """The arguments, and then the numbers that follow from them and its lengths, in reverse."""
        extended = [*arguments, *[None] * len(self.numbers)]
        for at, (function, operands) in enumerate(fix(self.numbers) if fix else self.numbers):
            extended[-1 - at] = function(*[value_of(each, extended) for each in operands])
        return extended

    def readers(self) -> dict[Slot, list[Node]]:
        """For each slot, the nodes that read it, once per use."""
        found = defaultdict(list)
        for node in self.nodes:
            for slot in node.reads():
                found[slot].append(node)
        return found

    def owners(self, copies: Container[Node] = ()) -> dict[Slot, Slot]:
        """For each slot that may be a view, the slot whose memory it would share."""
        found: dict[Slot, Slot] = {}
        for node in self.nodes:
            if node.op.returns_view and (source := node.inputs[0]) and node not in copies:
                found |= dict.fromkeys(node.outputs, found.get(source, source))
        return found

    def written(self) -> set[Slot]:
        """The slots that own memory which some node changes in place."""
        owners = self.owners()
        return {owners.get(slot, slot) for node in self.nodes for slot in node.written}

    def private(self) -> set[Slot]:
        """The results whose memory nothing shares but their declared views.

        A user's operator may return its input, or keep it, without saying so.
        """
        owners, found = self.owners(), set[Slot]()
        for node in self.nodes:
            if not (node.op.built_in or node.op.derived):
                found -= {owners.get(slot, slot) for slot in node.reads()}
            elif not node.op.returns_view:
                found.update(node.outputs)
        return found

    def with_shared_attributes(self) -> "Graph":
        """Equal attributes and settings as one object, by which a schedule knows equal calls."""
        known: dict[Hashable, Any] = {}

        def shared(given: Mapping[str, Any]) -> Any:
            with suppress(TypeError):
                return known.setdefault((*given, *map(value_key, given.values())), given)
            return given

        def sharing(node: Node) -> Node:
            row = node.row and node.row.with_attributes(shared(node.row.call.attrs))
            fields = {"attrs": shared(node.attrs), "settings": shared(node.settings)}
            return attrs.evolve(node, row=row, **fields)

        return attrs.evolve(self, nodes=tuple(map(sharing, self.nodes)))

    def slot_keys(self, includes: Callable[[Node], bool] = lambda node: True) -> dict[Slot, bytes]:
        """A structural key for each slot that the included nodes make from inputs and constants.

        Equal keys mean equal values, in this graph or another, unless something writes to them.
        """
        keys = {slot: b"input %d" % position for position, slot in self.inputs.items()}
        for slot, array in self.constants.items():
            is_number = slot.spec.ndim == 0 and slot.spec.stype is DENSE
            identity = value_key(array) if is_number else id(handle_of(array))
            keys[slot] = repr(identity).encode()
        for node in self.nodes:
            if node.outputs and all(slot in keys for slot in node.reads()) and includes(node):
                key = node.key(keys)
                keys |= {slot: b"%d " % at + key for at, slot in enumerate(node.outputs)}
        return keys

    def key(self) -> Hashable:
        """Equal for two graphs that make the same calls in the same order, on any shapes."""
        keys = self.slot_keys()
        nodes = [node.key(keys) for node in self.nodes]
        return *nodes, *(keys[slot] for slot in self.outputs), fingerprint(self.numbers)

    def inputs_behind(self, slot: Slot) -> list[int]:
        """The positions of those on which its contents depend, if nothing is written."""
        needed = {slot}
        for node in reversed(self.nodes):
            if not (node.has_effects or needed.isdisjoint(node.outputs)):
                needed.update(node.reads())
        return [at for at, each in self.inputs.items() if each in needed]

    def pruned(self) -> "Graph":
        """Without the nodes and constants that neither an output nor an effect depends on."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.has_effects or node.is_guess or not needed.isdisjoint(node.outputs):
                needed.update(node.reads())
                kept.append(node)
        constants = {slot: array for slot, array in self.constants.items() if slot in needed}
        return attrs.evolve(self, constants=constants, nodes=tuple(reversed(kept)))


def _restored_graph(inputs: dict[int, Slot], handles: dict[Slot, Any], *others: Any) -> Graph:
    return Graph(inputs, {slot: array_of(each) for slot, each in handles.items()}, *others)
