"""Recording operator calls as nodes."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np

from opswitch.dispatch import hooks, settings
from opswitch.dispatch.call import checked_inputs
from opswitch.dispatch.environment import Setting
from opswitch.dispatch.keys import snapshot, value_key
from opswitch.dispatch.outputs import Destination, per_output
from opswitch.dispatch.request import Request
from opswitch.graph.ir import Argument, Graph, Node, Row, Slot
from opswitch.graph.tracing.captures import Captures
from opswitch.graph.tracing.control.sharing import Sharing
from opswitch.graph.tracing.errors import at_line, in_engine, refused
from opswitch.graph.tracing.lowering.numbers import ragged_number
from opswitch.graph.tracing.paths import Exploration
from opswitch.graph.tracing.reshapes import Reshapes
from opswitch.graph.tracing.scalars import Arithmetic, as_attribute, concrete, plain
from opswitch.graph.tracing.values import Value
from opswitch.operators.arrays.serving import row_for
from opswitch.operators.primitives.calls import NumPyCall, Operand, numpy_call
from opswitch.operators.primitives.elementwise import numpy_number
from opswitch.registry.records import Attrs, Call, Definition
from opswitch.runtime.callers import users_line
from opswitch.runtime.errors import GradientError, LimitError, TracingError
from opswitch.runtime.scoping import Assigned
from opswitch.storage import Array, Spec, Tensor
from opswitch.storage.lengths import Length, as_number, is_ragged, symbolic_shapes
from opswitch.storage.symbolic import SymbolicShapes
from opswitch.storage.tensors import spec_of

MAX_NODES = 100_000

_UNSET: Any = "call"
_METHODS = {"write": ".at"} | {name: f".{name}" for name in ("reduce", "accumulate", "reduceat")}
_ON_NUMPY = {"prefer": Setting("numpy", "a numpy.errstate block that raises")}

#: A gradient wants an array as it was, so it may read one of which a loop has changed a copy.
reads_earlier_values: ContextVar[bool] = ContextVar("opswitch.reads_earlier_values", default=False)
_labels: ContextVar[Mapping[str, Any] | None] = ContextVar("opswitch.labels", default=None)


def labelled(**fields: Any) -> Assigned[Mapping[str, Any] | None]:
    """Set these fields, such as the `name` that plans show, on the nodes made in the block."""
    return Assigned(_labels, {**(_labels.get() or {}), **fields})


class GraphValue(Value):
    recorder: "Tracer"

    def __init__(self, tracer: "Tracer", slot: Slot) -> None:
        super().__init__(tracer, slot.spec)
        self.slot = slot

    @property
    def owner(self) -> Slot:
        return self.recorder.owners.get(self.slot, self.slot)

    def contents(self, converted_to: type) -> None:
        self.recorder.wanted.add(self.slot)


def without_layout(spec: Spec) -> Spec:
    return Spec(spec.shape, spec.dtype, spec.stype, spec.device)


class Outside(Protocol):
    """What the trace of a user's function knows of the world around it."""

    def followed(self, function: Callable[..., Any]) -> Callable[..., Any]: ...

    def before_node(self, node: Node) -> None: ...


class _Checked(NamedTuple):
    """What equal calls share. A plan lists the step as `title`, and numbers it after `stem`."""

    request: Request
    call: Call
    row: Row | None
    stem: str
    title: str


class Tracer(hooks.Trace):
    """Inside `recording()`, every operator call becomes a node and gives a `GraphValue`."""

    def __init__(self, captures: Captures | None = None, sandbox: Outside | None = None) -> None:
        super().__init__()
        self.arithmetic, self.sandbox = Arithmetic(), sandbox
        #: The values whose contents some code has asked for.
        self.wanted: set[Slot] = set()
        #: The parts of sparse arguments, of which the graph may hold tidied copies.
        self.read_only: set[Slot] = set()
        self.exact_layouts = False
        self.nodes: list[Node] = []
        self.constants: dict[Slot, Tensor] = {}
        self.owners: dict[Slot, Slot] = {}
        self._captures = captures or Captures()
        self._slots: dict[int, Slot] = {}
        self._requests: dict[Hashable, _Checked] = {}
        self.reshapes = Reshapes(self.owners)
        self._numbers: dict[Hashable, Node] = {}
        self._calls: Counter[str] = Counter()
        self._outer_settings = settings.scope.get().overrides
        self._open = False
        #: The paths of the regions that are being traced, from the outermost in.
        self.explorations: list[Exploration] = []
        self.shapes = symbolic_shapes() or SymbolicShapes([])
        self.sharing = Sharing()
        #: The slots that a region has made or used up, each with its statement.
        self.spent: dict[Slot, Any] = {}
        #: What makes regions of the statements of a user's function.
        self.control: Any = None
        #: Of the calls, with those of paths that were run again.
        self.count = 0

    @contextmanager
    def recording(self, keeps_numbers: bool = False) -> Iterator[None]:
        self._open = True
        try:
            # A mode that nobody sets shows which ones the function's own blocks do set.
            unset = np.errstate(all=_UNSET, call=lambda *_: None)
            # Only a function's own trace keeps its arithmetic, and a pass drops it.
            fixed = self.arithmetic.number_for if keeps_numbers else int

            def lift(length: Length) -> Any:
                return ragged_number(length) if is_ragged(length) else fixed(length)

            with hooks.tracing(self), Assigned(_labels, None), Assigned(as_number, lift), unset:
                yield
        finally:
            self._open = self.arithmetic.is_open = False

    def in_place_of(self, graph: Graph, nodes: Sequence[Node] | None = None) -> Graph:
        """The graph with the recorded nodes, or with these, and the constants that they need."""
        constants, made = {**graph.constants, **self.constants}, nodes or self.nodes
        return attrs.evolve(graph, nodes=tuple(made), constants=constants)

    def kept(self, array: Tensor) -> Tensor:
        return self._captures.copy_of(array)

    def constant(self, array: Tensor) -> GraphValue:
        return GraphValue(self, self.slot_of(array))

    def value_of(self, slot: Slot) -> GraphValue:
        return GraphValue(self, slot)

    def slot_under(self, value: Any) -> Slot:
        """The slot of a value that tapes may follow.

        A tape sees a region that began after it as one call. Inside, its value has a slot of its
        own, as the same array may be read without a gradient too.
        """
        if "primal" not in getattr(value, "__dict__", ()):
            return self.slot_of(value)
        slot, depth = self.slot_under(value.primal), value.recorder.depth
        if depth >= len(self.explorations):
            return slot
        taped = self.explorations[depth].taped
        alias: Slot = taped.setdefault(id(value), (value, Slot(slot.spec)))[1]
        self.owners[alias] = self.owners.get(slot, slot)
        return alias

    def spend(self, slots: Sequence[Slot], site: Any) -> None:
        self.spent.update(dict.fromkeys(slots, site))
        for exploration in self.explorations[-1:]:
            exploration.spent.update(slots)

    def slot_of(self, value: Any) -> Slot:
        """The slot of a traced value, or of a copy of an array that the function closes over."""
        if isinstance(value, GraphValue) and value.recorder is self:
            return value.slot
        if isinstance(value, hooks.Traced):
            raise TracingError("a traced value was kept from another trace; return it instead")
        copy = self._captures.copy_of(value)
        if id(copy) not in self._slots:
            slot = self._slots[id(copy)] = Slot(without_layout(spec_of(copy)))
            self.constants[slot] = copy
        return self._slots[id(copy)]

    def take_over(self, call: hooks.Invocation) -> Any:
        return in_engine(self._recorded, call)

    def _recorded(self, call: hooks.Invocation) -> Any:
        if not self._open:
            raise TracingError("a traced value was kept after its trace ended; return it instead")
        self.count += 1
        if self.count > MAX_NODES:
            raise LimitError(
                f"a trace takes at most {MAX_NODES:,} calls, and this loop has to be unrolled. "
                "Compile the loop's body, and call that in the loop"
            )
        op, given = call.op, concrete(call.inputs)
        if not all(type(each) is GraphValue for each in given):
            checked_inputs(op, [None if isinstance(x, hooks.Traced) else x for x in given])
        # A kernel that someone has added to a composite operator must get its turn.
        if call.expands and not op.has_own_kernel:
            return call.expanded(self.sandbox.followed(op.body) if self.sandbox else op.body)
        inputs = tuple([None if each is None else self.slot_of(each) for each in given])
        specs = tuple([slot and slot.spec for slot in inputs])
        request, recorded, row, stem, title = self._checked(op, specs, call.attrs)
        outputs = tuple(map(Slot, request.outputs))
        into = per_output(op, call.out, call.req, len(outputs))
        errstate = {kind: mode for kind, mode in np.geterr().items() if mode != _UNSET}
        labels: dict[str, Any] = {"name": f"{stem}{self._calls[stem]}", "members": (title,)}
        node = Node(
            op=recorded.op,
            row=row,
            inputs=inputs,
            outputs=outputs,
            attrs=recorded.attrs,
            runtime=self._runtime_attributes(op, call.attrs) if op.schema.runtime else {},
            into=tuple([(None if out is None else self.slot_of(out), req) for out, req in into]),
            settings=self._inner_settings() | (_ON_NUMPY if "raise" in errstate.values() else {}),
            errstate=errstate or None,
            **{**labels, "source": users_line(), **(_labels.get() or {})},
        )
        # Only the graph itself has the function's arguments.
        is_inside = bool(self.explorations) and not (
            op.operator is numpy_number and node.takes_arguments
        )
        if is_inside and node.takes_arguments:
            raise refused(f"it gives {op.name} an attribute that changes from call to call")
        if op.operator is numpy_number and not is_inside:
            # A loop uses its numbers again and again.
            known = self._numbers.setdefault(
                (request, *map(value_key, node.runtime.values())), node
            )
            if known is not node:
                return GraphValue(self, known.outputs[0])
        if self.sandbox:
            self.sandbox.before_node(node)
        self._calls[stem] += 1
        for slot in node.reads():
            self.read(slot)
        if node.written:
            self._check_writes(node, [given[at] for at in request.mutated], into)
        if is_inside:
            outputs = (node := self.explorations[-1].add(node)).outputs
        else:
            self.nodes.append(node)
        if op.primitive and any(each.reads_layout for each in node.attrs.get("calls", ())):
            self._keep_layouts(node)
        if op.returns_view and inputs[0]:
            self.owners |= dict.fromkeys(outputs, self.owners.get(inputs[0], inputs[0]))
        self.reshapes.note(node)
        results = [
            GraphValue(self, slot) if out is None and req != "null" else out
            for slot, (out, req) in zip(outputs, into, strict=True)
        ]
        return tuple(results) if op.returns_tuple else next(iter(results), None)

    def _keep_layouts(self, node: Node) -> None:
        """An argument has its layout from the caller, and a vector has no axes to reorder."""
        self.exact_layouts |= any(
            slot.spec.ndim > 1 and self.owners.get(slot, slot).name is None for slot in node.reads()
        )

    def read(self, slot: Slot) -> None:
        """Make each reshape on which the slot's contents depend do what NumPy's does."""
        used = self.spent and [x for x in (slot, self.owners.get(slot)) if x in self.spent]
        if used and not reads_earlier_values.get():
            cause = "it reads an array again that a loop has changed under another name"
            self.control.close(self.spent[used.pop()], cause)
            raise refused(cause)
        for node in self.reshapes.that_matter(slot):
            source, result = node.inputs[0], node.outputs[0]
            assert source is not None
            # The views of an argument have their layouts from the caller anyway.
            self.exact_layouts |= node.original.op.primitive and self.owners[result].name is None
            if (guess := self.reshapes.guesses.get(result)) is not None and result.spec.size:
                check = NumPyCall(_check_guess, (Operand(0), Operand(1), guess, node.source), {})
                pair = GraphValue(self, result), GraphValue(self, source)
                numpy_call(*pair, calls=[check], results=[Spec((), bool)])

    def _checked(self, op: Definition, specs: tuple[Any, ...], given: Attrs) -> _Checked:
        """Loops repeat their calls, so each distinct one is checked once."""
        static = {k: as_attribute(v) for k, v in given.items() if k not in op.schema.runtime}
        flags = settings.current_flags()
        key: Hashable = op, specs, flags, *static, *map(value_key, static.values())
        try:
            return self._requests[key]
        except TypeError:
            key = None
        except KeyError:
            pass
        op.was_traced = True
        checked = {k: snapshot(v) for k, v in op.schema.static_attributes(static).items()}
        request = Request(op, specs, checked, flags)
        call, row = _as_recorded(request)
        self._requests[key] = _Checked(request, call, row, *_names(row.call if row else call))
        return self._requests[key]

    def _runtime_attributes(self, op: Definition, given: Attrs) -> dict[str, Any]:
        runtime = {k: v for k, v in given.items() if k in op.schema.runtime}
        fed = {k: self.arithmetic.reference(v) for k, v in runtime.items()}
        values = {k: plain(v) if type(fed[k]) is Argument else fed[k] for k, v in runtime.items()}
        checked = {k: snapshot(v) for k, v in op.schema.runtime_attributes(values).items()}
        return checked | {name: each for name, each in fed.items() if type(each) is Argument}

    def _inner_settings(self) -> dict[str, Any]:
        now = settings.scope.get().overrides
        return {name: now[name] for name in now if now[name] is not self._outer_settings.get(name)}

    def _check_writes(self, node: Node, mutated: list[Any], into: list[tuple[Any, str]]) -> None:
        if any(self.owners.get(slot, slot) in self.constants for slot in node.written):
            raise TracingError(
                "it would change an array of which the model keeps its own copy; pass that array "
                "as an argument"
            )
        for slot in node.written:
            if self.owners.get(slot, slot) in self.read_only:
                raise refused("it changes a sparse array from outside the function in place")
            self.sharing.before_write(self.owners.get(slot, slot))
        for (out, req), slot in zip(into, node.outputs, strict=True):
            Destination(out, out, req).check(slot.spec)
        written = [out for out, req in into if out is not None and req != "null"]
        hooks.announce_writes([*mutated, *written], node.op.name)


def _as_recorded(request: Request) -> tuple[Call, Row | None]:
    """A row and its primitive give the same node, whichever of them was called."""
    op, call = request.op, Call(request.op, request.attrs)
    if op.as_primitive and (primitive := op.as_primitive(*request.specs, **request.attrs)):
        return primitive, Row(call, was_called=True)
    serving = row_for(op, request.present, request.attrs) if op.primitive else None
    return call, serving and Row(serving, was_called=False)


def _names(call: Call) -> tuple[str, str]:
    """A primitive that no row serves goes by its NumPy function."""
    op, attributes = call
    if not op.primitive:
        return op.operator.__name__, op.name
    name = op.name.lstrip("_")
    if "calls" in attributes:
        name = attributes["calls"][-1].name
    elif function := attributes.get("function"):
        name = function.__name__.lstrip("_") + _METHODS.get(name, "")
    return name, name


def _check_guess(result: Array, source: Array, is_view: bool, line: str) -> bool:
    if np.may_share_memory(result, source) != is_view:
        raise GradientError(
            "the gradient of a later write depends on whether this reshape is a view, and it was "
            f"traced for C order. Call .copy() on the array before it is reshaped{at_line(line)}"
        )
    return True
