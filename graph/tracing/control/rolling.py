"""Running one statement until a region can stand for it.

Each *round* runs the statement once for every path. What a pass of a loop changes is *carried*: in
the next round it is an array of the graph from the start. When a round finds nothing new, its paths
are the region.
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.ir import Slot
from opswitch.graph.regions import Block
from opswitch.graph.syntax.exits import RESULT
from opswitch.graph.syntax.marking import Site
from opswitch.graph.syntax.source import cells_of
from opswitch.graph.tracing.control.forms import Form, OfNumber, OnceAssigned, Same, form_of
from opswitch.graph.tracing.control.sharing import NEW, TWICE, VIEW, Link, Origin
from opswitch.graph.tracing.control.snapshot import MISSING, Binding, Snapshot, Unrollable
from opswitch.graph.tracing.known import KnownArray
from opswitch.graph.tracing.lowering import numbers
from opswitch.graph.tracing.paths import Exploration, Piece, region_for
from opswitch.graph.tracing.scalars import Lowered
from opswitch.graph.tracing.stand_ins import operand
from opswitch.operators.primitives.control import region, require
from opswitch.runtime.scoping import Assigned
from opswitch.storage import Tensor

if TYPE_CHECKING:
    from opswitch.graph.tracing.control.candidates import Control

_MOST_ROUNDS, MOST_PATHS, _FEW_PATHS = 8, 64, 12
TOO_MANY_PATHS = "it has too many paths"
_POSITION = Binding(0, "position")


class Outcome(NamedTuple):
    """How one run of the statement ended. A loop is `exhausted` if it had no item left."""

    repeats: bool = False
    failed: bool = False
    exhausted: bool = False


class _End(NamedTuple):
    piece: Piece
    outcome: Outcome
    values: dict[Binding, Any]
    answers: list[bool]


#: Gives the position of the loop's item, if it is counted, and is sent how the run ended.
Runs = Generator[Any, Outcome, list[bool] | None]


class Roller:
    """`first` is the position at which a counted loop starts."""

    def __init__(
        self, control: "Control", site: Site, holder: FunctionType, first: int | None,
        trips: int, most_trips: int | None, runs_once: bool,
    ) -> None:  # fmt: skip
        self._control, self._tracer, self.site = control, control.tracer, site
        self._first, self._trips, self._runs_once = first, trips, runs_once
        self._most_trips = most_trips
        self._cells = cells_of(holder)
        self._names = {Binding(id(cell), 0): name for name, cell in self._cells.items()}
        for name in self._cells.keys() & (site.at_head | site.after):
            if mirror := control.sandbox.mirrors.get(id(self._cells[name])):
                mirror.load_if_unread()
        self._forms: dict[Binding, Form] = {}
        self._moves = False
        self.flags: dict[int, Tensor] = {}

    def runs(self) -> Runs:
        """It returns the answers to its tests if they leave one path, which needs no region."""
        if self._first is not None:
            self._forms[_POSITION] = OfNumber(frozenset([int]), numbers.INDEX_BITS)
        for _ in range(_MOST_ROUNDS):
            self._start_round()
            with self._tracer.shapes.in_use(), Assigned(hooks.tape_level, -1):
                ends, changed = yield from self._round()
                if is_settled := not changed and self._has_settled(ends):
                    if len(ends) == 1 and not ends[0].outcome.repeats and not self._forms:
                        self._expire()
                        return ends[0].answers
                    results, root = self._closed(ends)
            if is_settled:
                self._record(results, root)
                return None
            self._expire()
            for known in changed:
                known.make_traced()
        raise Unrollable("the types of its variables keep changing")

    def _before(self, binding: Binding) -> Any:
        return self._first if binding is _POSITION else self._snapshot.before(binding)

    def _start_round(self) -> None:
        self._links: list[Link] = []
        self._tags: dict[Slot, tuple[Any, Tensor]] = {}
        self._made: set[Slot] = set()
        self._is_first, self._is_final = True, False
        self._snapshot = Snapshot(self._control.sandbox, self._cells.values())
        self._initial = self._flattened(self._forms, self._before)
        # Taking an array as a first value makes it traced.
        self._snapshot = Snapshot(self._control.sandbox, self._cells.values())
        self._carried = [Slot(spec) for form in self._forms.values() for spec in form.specs()]
        self._exploration = Exploration(self._tracer, self._carried)
        self._made, self._is_first = self._exploration.made, False

    def _round(self) -> Generator[Any, Outcome, tuple[list[_End], list[KnownArray]]]:
        ends, changed, exploration = list[_End](), list[KnownArray](), self._exploration
        with exploration.extending(prelude := Piece()):
            parts = map(self._tracer.value_of, self._carried)
            self._at_head = {x: form.rebuilt(parts, self) for x, form in self._forms.items()}
        containers = Snapshot(self._control.sandbox, ())
        containers.add(self._at_head.values())
        position = self._at_head.get(_POSITION)
        while exploration.start_path():
            self._limit_paths()
            for binding in self._at_head.keys() - {_POSITION}:
                self._snapshot.assign(binding, self._at_head[binding])
            outcome = yield position
            values, arrays = self._snapshot.undo()
            if containers.undo()[0]:
                raise Unrollable("it changes a container that it also replaces")
            if position is not None and outcome.repeats:
                values[_POSITION] = position + 1
            piece = exploration.end_path()
            piece.repeats, piece.failed, changed = outcome.repeats, outcome.failed, changed + arrays
            if not outcome.failed:
                ends.append(_End(piece, outcome, values, exploration.answers))
        exploration.root.nodes[:0] = prelude.nodes
        if not ends:
            raise Unrollable("it raises an error on every path")
        return ends, changed + self._earlier_known(ends)

    def _limit_paths(self) -> None:
        if self._exploration.paths > _FEW_PATHS:
            self._control.open_inner_choices()
        if self._exploration.paths > MOST_PATHS or self._control.has_tried_enough:
            raise Unrollable(TOO_MANY_PATHS)

    def _earlier_known(self, ends: Sequence[_End]) -> list[KnownArray]:
        """Those that a variable may come to share, so that their writes must be followed."""
        reached = Snapshot(self._control.sandbox, ())
        earlier = dict(reached.held)
        reached.add(x for end in ends for key, x in end.values.items() if self._is_live(key, end))
        found = [
            x.root for n, x in reached.held.items() if type(x) is KnownArray and n not in earlier
        ]
        return [
            x for x in found if self.is_earlier(x) and x.is_own and not isinstance(x.array, Lowered)
        ]

    def _is_live(self, binding: Binding, end: _End) -> bool:
        name, site = self._names.get(binding), self.site
        return name is None or name in (site.at_head if end.outcome.repeats else site.after)

    def _name(self, binding: Binding) -> str:
        name = self._names.get(binding, binding.key)
        if name == RESULT:
            return "what it returns"
        is_users = type(name) is str and not name.startswith("_opswitch_")
        return repr(name) if is_users else "a value"

    def _value(self, end: _End, binding: Binding) -> Any:
        return end.values[binding] if binding in end.values else self._before(binding)

    def _has_settled(self, ends: Sequence[_End]) -> bool:
        again = [end for end in ends if end.outcome.repeats]
        found = dict(self._forms)
        for binding in dict.fromkeys(
            x for end in again for x in end.values if self._is_live(x, end)
        ):
            if binding is not _POSITION:
                found[binding] = self._carried_form(
                    binding, [self._value(x, binding) for x in again]
                )
        nodes = _nodes_of(self._exploration.root)
        changed = {self._tracer.owners.get(x, x) for node in nodes for x in node.written}
        self._written = changed | self._exploration.spent
        moves = self._moves or not self._written.isdisjoint(self._carried)
        is_settled = (found, moves) == (self._forms, self._moves)
        self._forms, self._moves = found, moves
        return is_settled

    def _carried_form(self, binding: Binding, values: list[Any]) -> Form:
        name, before = self._name(binding), self._before(binding)
        values += [self._at_head[binding]] if binding in self._at_head else []
        try:
            if type(self._forms.get(binding)) is not OnceAssigned:
                # After no trips, a list that the caller may hold would have to be given on.
                is_replaced = self._runs_once or self._control.choices.peeled[self.site]
                return form_of([*values[:1] * (not is_replaced), before, *values], self, name)
        except Unrollable:
            if binding not in self._names or self._names[binding] in self.site.read_first:
                raise
        assigned = [x for x in values if x is not before and x is not MISSING]
        if not assigned or (any(x is MISSING for x in values) and before is not MISSING):
            raise Unrollable(f"it deletes {name}")
        form = form_of(assigned, self, name, varies=True)
        if type(form) is Same:
            raise Unrollable(f"it binds {name} on some paths only", may_settle=True)
        return OnceAssigned(form, before)

    def _closed(self, ends: Sequence[_End]) -> tuple[dict[Binding, Form], Block]:
        """The forms of the results, and the paths with their outputs."""
        last = [end for end in ends if not end.outcome.repeats]
        bindings = dict.fromkeys(x for end in last for x in end.values if self._is_live(x, end))
        results = {binding: self._result_form(binding, ends) for binding in bindings}
        self._is_new = self._runs_once or self.site.kind == "once"
        for end in ends:
            with self._exploration.extending(end.piece):
                self._is_final = not end.outcome.exhausted
                chosen = self._forms if end.outcome.repeats else results
                outputs = self._flattened(chosen, lambda x, end=end: self._value(end, x))  # type: ignore[misc]
                end.piece.outputs = [*map(self._tracer.slot_under, outputs)]
                for slot in end.piece.outputs:
                    self._tracer.read(slot)
        if self._moves and self._links:
            raise Unrollable("it changes an array in place that it also binds anew", True)
        if any(link.owner in self._written for link in self._links):
            raise Unrollable("it changes an array that one of its variables may share", True)
        return results, self._exploration.block()

    def _result_form(self, binding: Binding, ends: Sequence[_End]) -> Form:
        # A loop that is sure to run has the values of a pass when it is exhausted.
        skips = self._runs_once and binding in self._forms
        chosen = [x for x in ends if (not x.outcome.exhausted if skips else not x.outcome.repeats)]
        values, before = [self._value(end, binding) for end in chosen], self._before(binding)
        if type(self._forms.get(binding)) is OnceAssigned or self._names.get(binding) == RESULT:
            assigned = [x for x in values if x is not MISSING and x is not before]
            return OnceAssigned(form_of(assigned or values, self, self._name(binding)), before)
        return form_of([values[-1], *values], self, self._name(binding))

    def _flattened(
        self, chosen: dict[Binding, Form], value_of: Callable[[Binding], Any]
    ) -> list[Any]:
        parts: list[Any] = []
        for binding, form in chosen.items():
            parts += form.flattened(value_of(binding), self)
        tags = [at for at, each in enumerate(parts) if type(each) is _Tag]
        counts = Counter(parts[at].memory for at in tags)
        for at in tags:
            memory, tag = parts[at]
            if counts[memory] > 1:
                if self._moves:
                    raise Unrollable("it changes an array that two of its variables share", True)
                tag = np.where(tag == NEW, np.int32(TWICE), tag)[()]
            if self._is_final and (isinstance(tag, Lowered) or tag != NEW):
                self._is_new = False
            parts[at] = tag
        return [*map(numbers.as_node, parts)]

    def is_earlier(self, value: Any) -> bool:
        return id(value) in self._snapshot.held

    def tagged(self, value: Any) -> tuple[Tensor, Any]:
        tracer, is_first = self._tracer, self._is_first
        if (
            is_first
            and type(value) is KnownArray
            and value.root.is_own
            and value.root.can_be_traced
        ):
            value.make_traced()
        array = operand(value)
        if not isinstance(array, Lowered):
            is_own = value.root.is_own and not self.is_earlier(value.root)
            copy = tracer.constant(array)
            if not value.root.is_own:
                self._links.append(Link(value, copy.slot, is_outside=True))
            return copy, _Tag(id(value.root), np.int32(NEW if is_own else VIEW))
        slot = tracer.slot_under(array)
        owner = tracer.owners.get(slot, slot)
        if is_first and self._moves:
            return array, _Tag(owner, np.int32(NEW))
        if owner in self._tags:
            whole, tag = self._tags[owner]
            return array, _Tag(owner, tag if value is whole else _as_view(tag))
        if owner in self._made:
            if (inner := tracer.sharing.origins.get(owner)) is None:
                return array, _Tag(owner, np.int32(NEW))
            self._links += [x for x in inner.links if x.owner not in self._made]
            return array, _Tag(owner, _as_view(inner.tag))
        self._links.append(Link(value, owner))
        return array, _Tag(owner, np.int32(len(self._links) if self.is_earlier(value) else VIEW))

    def array(self, contents: Tensor, tag: Tensor) -> Any:
        slot = self._tracer.slot_under(contents)
        if slot in self._made:
            self._tags[slot] = contents, tag
            return contents
        if not self._is_new:
            tag = self._tracer.value_of(self._tracer.slot_under(tag))
            self._tracer.sharing.add(slot, Origin(tag, self._links))
        # A tape can follow a later store into it only if it can be replaced.
        return (
            KnownArray(contents) if contents.recorder.level < hooks.tape_level.get() else contents
        )

    def _record(self, results: dict[Binding, Form], root: Block) -> None:
        tracer = self._tracer
        body = region_for(tracer, root, self._carried, self._trips, self.site)
        taped = {alias: value for value, alias in self._exploration.taped.values()}
        if not (body.is_loop or self._carried or tracer.explorations or taped):
            tracer.nodes += root.nodes
            root = attrs.evolve(root, nodes=())
            body = region_for(tracer, root, self._carried, self._trips, self.site)
        body = attrs.evolve(body, most_trips=self._most_trips)
        captured = body.parameters[body.carried :]
        inputs = [
            *self._initial,
            *(taped[x] if x in taped else tracer.value_of(x) for x in captured),
        ]
        for at in body.written:
            inputs[at] = self._writable(body.parameters[at], inputs[at], inputs)
        moved = self._moved(captured) if self._moves else []
        outputs = iter(region(*inputs, body=body))
        # A later pass reads what an earlier one has written.
        for slot in captured:
            tracer.read(slot)
        self._expire()
        tracer.spend(moved, self.site)
        tracer.sharing.linked.update(link.owner for link in self._links)
        for binding, form in results.items():
            self._snapshot.assign(binding, value := form.rebuilt(outputs, self))
            if type(form) is OnceAssigned and self._names[binding] != RESULT:
                require(self.flags[id(value)])
        self._control.rolled.add(self.site)

    def _writable(self, slot: Slot, value: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """Under a tape, what the region writes must be followed from now on."""
        for known in self._snapshot.held.values():
            if type(known) is KnownArray and getattr(known.array, "slot", None) is slot:
                known.make_traced(inputs)
                return known.as_operand()
        return value

    def _moved(self, captured: Iterable[Slot]) -> list[Slot]:
        """The first values of the arrays. The loop changes copies, so these are spent."""
        tracer = self._tracer
        pairs = zip(self._carried, self._initial, strict=True)
        moved = [tracer.slot_under(x) for slot, x in pairs if slot in self._tags]
        read = {tracer.owners.get(slot, slot) for slot in captured}
        outer = tracer.explorations[-1].made if tracer.explorations else None
        for slot in moved:
            is_own = (
                slot.name is None and slot not in tracer.constants and slot not in tracer.owners
            )
            if not is_own or slot in read or (outer is not None and slot not in outer):
                raise Unrollable("it changes an array in place that it also binds anew", True)
            tracer.sharing.before_write(slot)
        return moved

    def _expire(self) -> None:
        self._tracer.spent.update(dict.fromkeys(self._made, self.site))


class _Tag(NamedTuple):
    """A tag, and what stands for the memory of its array."""

    memory: object
    tag: Tensor


def _as_view(tag: Tensor) -> Tensor:
    return np.where(tag == NEW, tag, np.int32(VIEW))


def _nodes_of(piece: Piece) -> Iterator[Any]:
    yield from piece.nodes
    for arm in piece.arms.values():
        yield from _nodes_of(arm)
