"""Finding the nodes that can run as one loop.

A node joins the open groups that make its inputs. A group stays open, and so runs late, until a
node that cannot join needs one of its results, or changes what it reads.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch.operator import Operator, definition_of
from opswitch.graph.ir import Graph, Node, Slot
from opswitch.graph.passes.costs import Costs, is_plain
from opswitch.graph.passes.loops import forms
from opswitch.operators.define.axes import reduced_count, reduced_shape
from opswitch.operators.define.decompositions import DECOMPOSITIONS
from opswitch.operators.fused.loop import uninitialised
from opswitch.operators.fused.loop_functions import Accumulate, Position, Scatter
from opswitch.operators.fused.terms import Term, Terms, axes_of
from opswitch.operators.primitives.calls import numpy_write_call
from opswitch.operators.primitives.indexing import (
    WHOLE,
    indexes_first_axes,
    numpy_gather,
    numpy_view,
    numpy_write,
    selected_shape,
)
from opswitch.operators.primitives.joining import numpy_concatenate
from opswitch.operators.primitives.scans import numpy_accumulate, numpy_position
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Shape, Spec
from opswitch.storage.lengths import example
from opswitch.storage.spec import broadcast_shapes

# Compile time grows with a loop's length. An unrolled Python loop is cut into equal pieces.
_MOST_NODES = 64


@attrs.define(eq=False)
class Group:
    """Each result has the loop's `shape`, or that shape reduced over `axes`, kept or dropped.

    followers: reductions over other axes, which run on its results as soon as it has.
    """

    shape: Shape
    axes: Shape | None = None
    nodes: list[Node] = attrs.Factory(list)
    terms: dict[Slot, Term] = attrs.Factory(dict)
    writes: list[tuple[Slot, Term]] = attrs.Factory(list)
    followers: list[Node] = attrs.Factory(list)

    def reduced(self, keepdims: bool) -> Shape:
        return reduced_shape(self.shape, self.axes or (), keepdims)

    def lines_up(self, shape: Shape) -> bool:
        """Whether broadcasting puts a result of this shape where the loop has it."""
        padded = (1,) * (len(self.shape) - len(shape)) + shape
        return padded in (self.shape, self.reduced(True))


class Grouper:
    """`parts` are the graph's nodes and closed groups, in an order in which they can run."""

    def __init__(self, graph: Graph, costs: Costs) -> None:
        self.parts: list[Node | Group] = []
        self.terms = Terms()
        self._graph, self._costs = graph, costs
        self._owners, self._private, self._written = (
            graph.owners(),
            graph.private(),
            graph.written(),
        )
        self._viewed = set(self._owners.values())
        self._open: dict[Group, None] = {}
        self._group_of: dict[Slot | Term | None, Group] = {}
        self._stacked = {} if costs.interruption else forms.stacked_parts(graph)
        for node in graph.nodes:
            if not self._stacked.keys().isdisjoint(node.outputs):
                continue
            try:
                if not is_plain(node):
                    raise Unsupported
                self._absorb(node)
            except Unsupported:
                self._keep(node)
        self._close(*self._open)

    def _keep(self, node: Node) -> None:
        for slot in (each for each in node.reads() if each in self._stacked):
            self._keep(self._stacked[slot])
        self._close(*self._makers(node.reads()))
        self._close_readers(node.written)
        self.parts.append(node)

    def _makers(self, slots: Iterable[Slot | Term | None]) -> list[Group]:
        found = dict.fromkeys(map(self._group_of.get, slots))
        return [group for group in found if group and group in self._open]

    def _close(self, *groups: Group) -> None:
        for group in groups:
            if self._open.pop(group, False) is None:
                self.parts += [group, *group.followers]

    def _close_readers(self, written: Iterable[Slot], but: Sequence[Group] = ()) -> None:
        """Arguments may overlap each other, so a write to one may change any."""
        for owner in (self._owners.get(slot, slot) for slot in written):
            for group in [each for each in self._open if each not in but]:
                read = (self._owners.get(x, x) for node in group.nodes for x in node.reads())
                if owner not in self._private or owner in read:
                    self._close(group)

    def _absorb(self, node: Node) -> None:
        op = node.op.operator
        if op is numpy_write and len(node.inputs) == 2 and node.attrs["function"] is None:
            self._write([node])
        elif forms.is_scatter(node) and not self._costs.is_inline:
            self._scatter(node)
        elif op in (numpy_write, numpy_write_call):
            self._masked_write(node)
        elif node.has_effects and not (
            node.op.primitive and node.op.pure and node.into and node.into[0][1] == "write"
        ):
            raise Unsupported
        elif reduction := forms.reduction_of(node):
            self._reduce(node, reduction)
        elif op in (numpy_accumulate, numpy_position) and not self._costs.is_inline:
            self._along(node)
        elif forms.keeps_order(node):
            self._regroup(node)
        elif op is numpy_gather:
            self._gather(node)
        elif op is numpy_concatenate and not self._costs.interruption:
            self._concatenate(node)
        elif forms.may_be_elementwise(node):
            self._elementwise(node)
        elif op in DECOMPOSITIONS:
            self._decomposed(node)
        else:
            raise Unsupported

    def _joined(self, slots: Sequence[Slot | None], shape: Shape) -> Group | None:
        """One group of those that make the slots and can give this shape. The rest are closed."""
        home = None
        for group in self._makers(slots):
            own = [slot for slot in slots if slot and self._group_of.get(slot) is group]
            fits = shape in (group.shape, group.reduced(True), group.reduced(False)) and all(
                slot in group.terms
                and (slot.spec.shape == shape or group.lines_up(slot.spec.shape))
                for slot in own
            )
            if not group.lines_up(shape):
                fits &= all(x.spec.shape == shape or x.spec.size == 1 for x in slots if x)
            if not (fits and len(group.nodes) < _MOST_NODES and self._merged(home, group)):
                self._close(group)
            else:
                home = home or group
        return home

    def _merged(self, home: Group | None, other: Group) -> bool:
        if home is None or home is other:
            return True
        is_alike = home.shape == other.shape and len({home.axes, other.axes} - {None}) < 2
        if not is_alike or len(home.nodes) + len(other.nodes) > _MOST_NODES:
            return False
        del self._open[other]
        home.axes, home.terms = home.axes or other.axes, home.terms | other.terms
        home.nodes += other.nodes
        home.writes += other.writes
        home.followers += other.followers
        followed = [slot for node in other.followers for slot in node.outputs]
        self._group_of |= dict.fromkeys((*other.terms, *other.terms.values(), *followed), home)
        return True

    def _term(self, slot: Slot, shape: Shape | None = None) -> Term:
        """`shape` is how to read the slot, if no open group makes it."""
        for group in self._makers([slot]):
            return group.terms[slot]
        array = self._graph.constants.get(slot)
        if array is not None and _is_uniform(array):
            return self.terms.number(array.flat[0], array.dtype)
        return self.terms.leaf(slot, shape)

    def _add(self, node: Node, slot: Slot, term: Term, home: Group | None, shape: Shape) -> Group:
        # A gradient computes the forward pass again, and one loop then does so once.
        for equal in () if home or term.function is None else self._makers([term]):
            home = equal if equal.shape == shape and len(equal.nodes) < _MOST_NODES else None
        if home is None:
            if self._costs.size(shape) < self._costs.smallest_loop:
                raise Unsupported
            self._open[home := Group(shape)] = None
        home.nodes.append(node)
        home.terms[slot], self._group_of[slot], self._group_of[term] = term, home, home
        return home

    def _elementwise(self, node: Node) -> None:
        slots, shape = forms.values_read(node), node.outputs[0].spec.shape
        target = node.into[0][0]
        # Only the layout of the array that it imitates is needed, but that must then exist.
        like = [slot for slot in node.inputs if slot not in slots]
        self._close(*self._makers([target]))
        home = self._joined([*slots, *(x for x in like if x and x.spec.shape == shape)], shape)
        self._close(*(group for group in self._makers(like) if group is not home))
        if home and target and shape != home.shape:
            self._close(home)
            home = None
        read_as = home.reduced(True) if home and not home.lines_up(shape) else None
        inputs = [
            self._term(x, None if x.spec.size == 1 else read_as) if x else None for x in slots
        ]
        term = forms.elementwise_term(self.terms, node, inputs)
        home = self._add(node, node.outputs[0], term, home, shape)
        if target:
            self._finish([(home, target, term)])

    def _reduce(self, node: Node, reduction: forms.Reduction) -> None:
        (data,), (result,), (ufunc, axes, averages) = node.reads(), node.outputs, reduction
        shape, dtype = data.spec.shape, result.spec.dtype
        if example(count := reduced_count(shape, axes)) < 2:
            raise Unsupported
        for group in self._makers([data]):
            is_apart = group.shape != shape or group.axes not in (None, axes)
            # A follower runs in Python, which would hold up the native steps that wait for a range.
            is_awaited = ufunc in (np.minimum, np.maximum) and self._costs.interruption
            if data not in group.terms or (is_apart and is_awaited):
                self._close(group)
            elif is_apart:
                group.followers.append(node)
                self._group_of[result] = group
                return
        term = self.terms.reduced(ufunc, self._term(data), shape, axes, dtype)
        term = self.terms.call(np.divide, [term, count], dtype) if averages else term
        home = next(iter(self._makers([data])), None)
        for equal in () if home else self._makers([term]):
            home = equal if equal.axes == axes else None
        self._add(node, result, term, home, shape).axes = axes

    def _along(self, node: Node) -> None:
        (data,), (result,), ufunc = node.reads(), node.outputs, node.attrs["function"]
        shape, axis = data.spec.shape, node.attrs["axis"] % data.spec.ndim
        if node.has_effects or example(shape[axis]) < 2:
            raise Unsupported
        for group in self._makers([data]):
            if not (data in group.terms and group.shape == shape and group.axes in (None, (axis,))):
                self._close(group)
        extreme = {np.argmax: np.maximum, np.argmin: np.minimum}.get(ufunc)
        function = Position(extreme) if extreme else Accumulate(ufunc)
        term = self.terms.along(function, self._term(data), shape, axis, result.spec.dtype)
        home = next(iter(self._makers([data, term])), None)
        self._add(node, result, term, home, shape).axes = (axis,)

    def _decomposed(self, node: Node) -> None:
        """Its first input has the shape of its result, and it may reduce that on the way."""
        (data, *others), (result,) = node.reads(), node.outputs
        if data.spec != result.spec:
            raise Unsupported
        shape = result.spec.shape
        made_of = partial(self.terms.of, DECOMPOSITIONS[node.op.operator], **node.attrs)
        axes = axes_of(made_of(*map(self.terms.leaf, node.reads()))) or None
        self._close(*self._makers(others))
        for group in self._makers([data]):
            is_alike = group.shape == shape and len({group.axes, axes} - {None}) < 2
            if not (is_alike and data in group.terms):
                self._close(group)
        (term,) = made_of(self.terms.spread(self._term(data), shape), *map(self._term, others))
        self._close(*(group for group in self._makers([term]) if group.axes != axes))
        home = self._add(node, result, term, next(iter(self._makers([data])), None), shape)
        home.axes = home.axes or axes

    def _regroup(self, node: Node) -> None:
        """It drops the reduced axes of a result, or adds them again with a length of 1."""
        (source,), (result,) = node.reads(), node.outputs
        shape = result.spec.shape
        home = next((x for x in self._makers([source]) if source in x.terms), None)
        shapes = {home.reduced(True), home.reduced(False)} if home and home.axes else set()
        is_seen = self._owners[result] in self._written or result in self._graph.outputs
        if is_seen or not {shape, source.spec.shape} <= shapes:
            raise Unsupported
        self._add(node, result, self._term(source), home, shape)

    def _gather(self, node: Node) -> None:
        (table, *indices), (result,) = node.reads(), node.outputs
        shape, trailing = result.spec.shape, table.spec.ndim - len(indices)
        if not (indexes_first_axes(node.attrs["key"], len(indices)) and table.spec.size):
            raise Unsupported
        self._close(*self._makers(node.inputs if trailing else [table]))
        home = self._joined(indices, shape)
        if home and shape != home.shape:
            self._close(home)
            home = None
        terms = [self._term(each, each.spec.shape + (1,) * trailing) for each in indices]
        leaf = self.terms.leaf(table, role=len(indices))
        own = broadcast_shapes(table.spec.shape[len(indices) :], *(x.shape for x in terms))
        self._add(node, result, self.terms.gathered(leaf, terms, own), home, shape)

    def _scatter(self, node: Node) -> None:
        target, value, *indices = node.reads()
        ufunc, trailing = node.attrs["function"], target.spec.ndim - len(indices)
        shape = selected_shape(target.spec.shape, node.attrs["key"], [x.spec for x in indices])
        owner = self._owners.get(target, target)
        # Along several axes, a loop might meet the values for one place in another order.
        is_ordered = ufunc or all(each.spec.ndim < 2 for each in indices)
        if not is_ordered or value.spec.ndim > len(shape):
            raise Unsupported
        self._close(*self._makers([target, *(indices if trailing else ())]))
        for group in self._makers([value, *indices]):
            read = (self._owners.get(x, x) for each in group.nodes for x in each.reads())
            if group.shape != shape or group.followers or owner in read:
                self._close(group)
        home = self._joined([value, *indices], shape)
        terms = [self._term(each, each.spec.shape + (1,) * trailing) for each in indices]
        table, scatter = (
            self.terms.leaf(target, role=Scatter),
            Scatter(ufunc, owner in self._private),
        )
        own = broadcast_shapes(target.spec.shape[len(indices) :], *(x.shape for x in terms))
        given = self._term(value) if own == shape else self.terms.spread(self._term(value), shape)
        term = self.terms.scattered(scatter, table, [*terms, given])
        self._finish([(self._add(node, Slot(target.spec), term, home, shape), target, term)])

    def _masked_write(self, node: Node) -> None:
        target, *others = slots = node.reads()
        shape = target.spec.shape
        home = self._joined(slots, shape)
        if home and (shape != home.shape or home.followers):
            self._close(home)
            home = None
        # If the open group has yet to make the target, it makes the changed array in its place.
        is_pending = home and target in home.terms and target not in self._viewed
        if home and target in home.terms and not is_pending:
            self._close(home)
            home = None
        term = forms.masked_term(self.terms, node, [self._term(x) for x in (target, *others)])
        home = self._add(node, target if is_pending else Slot(target.spec), term, home, shape)
        if not is_pending:
            self._finish([(home, target, term)])

    def _write(self, nodes: Sequence[Node]) -> None:
        """Assignments to parts of one array that do not overlap."""
        target = nodes[0].reads()[0]
        self._close(*self._makers([target]))
        pending: list[tuple[Group, Slot, Term]] = []
        for node in nodes:
            value, key = node.reads()[1], node.attrs["key"]
            shape = selected_shape(target.spec.shape, key, ())
            home = next((x for x in self._makers([value]) if value in x.terms), None)
            if home is None or shape != home.shape or shape != value.spec.shape:
                self._keep(node)
                continue
            is_whole = all(entry in (..., WHOLE) for entry in key)
            part = target if is_whole else Slot(Spec(shape, target.spec.dtype))
            pending.append((home, part, self.terms.cast(home.terms[value], part.spec.dtype)))
            if not is_whole:
                key = key if ... in key else (*key, ...)
                self.parts.append(helper(node, numpy_view, [target], part, key=key))
                self._owners[part] = self._owners.get(target, target)
            home.nodes.append(node)
        self._finish(pending)

    def _finish(self, writes: Sequence[tuple[Group, Slot, Term]]) -> None:
        """A group ends with its writes, after every other that reads what they change."""
        for home, target, term in writes:
            home.writes.append((target, term))
        homes = list(dict.fromkeys(home for home, _, _ in writes))
        homes[1:] = [each for each in homes[1:] if not self._merged(homes[0], each)]
        self._close_readers([target for _, target, _ in writes], but=homes)
        self._close(*homes)

    def _concatenate(self, node: Node) -> None:
        """Each part is computed straight into its place, by writes that Python has to start."""
        (result,), stacked = node.outputs, self._stacked
        spec, axis = result.spec, node.attrs["axis"] % result.spec.ndim
        parts = [stacked[x].reads()[0] if x in stacked else x for x in node.reads()]
        is_computed = [
            any(x in g.terms and g.shape == x.spec.shape for g in self._makers([x])) for x in parts
        ]
        # Images are joined along their channels, and layers want those in their own memory order.
        may_be_image = spec.ndim > 3 and axis < spec.ndim - 1
        if may_be_image or not any(is_computed) or any(x.spec.dtype != spec.dtype for x in parts):
            raise Unsupported
        self._close(
            *self._makers(x for x, is_so in zip(parts, is_computed, strict=True) if not is_so)
        )
        self.parts.append(
            helper(node, uninitialised, [], result, shape=spec.shape, dtype=spec.dtype)
        )
        start, writes = 0, []
        for part, given in zip(parts, node.reads(), strict=True):
            span = start, (start := start + given.spec.shape[axis]), None
            key = *[WHOLE] * axis, span if part is given else span[0]
            writes.append(helper(node, numpy_write, [result, part], None, key=key, function=None))
        self._write(writes)


def nodes_of(parts: Sequence[Node | Group]) -> list[Node]:
    return [node for part in parts for node in (part.nodes if isinstance(part, Group) else [part])]


def helper(
    node: Node, op: Operator[..., Any], inputs: Sequence[Slot], result: Slot | None, **given: Any
) -> Node:
    """A call that does a part of the node's work, and goes by its name."""
    outputs = (result,) if result else ()
    return attrs.evolve(
        node,
        op=definition_of(op),
        inputs=tuple(inputs),
        outputs=outputs,
        attrs=given,
        row=None,
        runtime={},
        into=((None, "write"),) * len(outputs),
        members=("view",) if op is numpy_view else node.members,
    )


def _is_uniform(array: Any) -> bool:
    """As a folded gradient of a sum is. A number in its place saves reading it."""
    bits = array.view(f"V{array.itemsize}") if array.ndim else None
    return bits is None or bool(
        array.size and bits.flat[0] == bits.flat[-1] and (bits == bits.flat[0]).all()
    )
