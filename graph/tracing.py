"""Recording the operator calls of a function as nodes."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opswitch.dispatch import hooks, settings
from opswitch.dispatch.call import checked_inputs
from opswitch.dispatch.outputs import Destination, per_output
from opswitch.dispatch.request import Request
from opswitch.graph.captures import Captures, identity, same_contents
from opswitch.graph.ir import Argument, Node, Slot
from opswitch.graph.names import current_name
from opswitch.graph.scalars import FloatArgument, concrete
from opswitch.graph.values import TracingError, Value
from opswitch.registry.records import Definition
from opswitch.storage.casts import constant
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor, as_tensor, spec_of


class GraphValue(Value):
    def __init__(self, trace: "Tracer", slot: Slot) -> None:
        super().__init__(trace, slot.spec)
        self.slot = slot

    @property
    def owner(self) -> Slot:
        assert isinstance(self.trace, Tracer)
        return self.trace._owners.get(self.slot, self.slot)


def new_slot(spec: Spec) -> Slot:
    return Slot(Spec(spec.shape, spec.dtype, spec.stype, spec.device))


class Tracer(hooks.Trace):
    """Inside `recording()`, every operator call becomes a node and gives a `GraphValue`."""

    def __init__(self, captures: Captures) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.constants: dict[Slot, Tensor] = {}
        self._captures = captures
        self._seen: dict[Hashable, tuple[object, Slot, bool]] = {}
        self._owners: dict[Slot, Slot] = {}
        self._calls: Counter[str] = Counter()
        self._outer_settings = settings.scope.get().overrides
        self._open = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._open = True
        try:
            with hooks.tracing(self):
                yield
        finally:
            self._open = False
            self._seen.clear()

    def slot_of(self, value: Any) -> Slot:
        """The slot of a traced value, or of a copy of an array that the function closes over."""
        if isinstance(value, GraphValue) and value.trace is self:
            return value.slot
        if isinstance(value, hooks.Traced):
            raise TracingError("a traced value was kept from another trace; return it instead")
        owner, key = identity(value)
        if key in self._seen:
            _, slot, copied_here = self._seen[key]
            if not copied_here or same_contents(self.constants[slot], as_tensor(value)):
                return slot
            # The function itself has refilled this array since it last passed it.
            copy = constant(value)
        else:
            copied_here = value not in self._captures
            copy = self._captures.copy_of(value)
        slot = new_slot(spec_of(copy))
        self.constants[slot] = copy
        self._seen[key] = owner, slot, copied_here and copy is not value
        return slot

    def take_over(self, call: hooks.Call) -> Any:
        if not self._open:
            raise TracingError("a traced value was kept after its trace ended; return it instead")
        op, given = call.op, concrete(call.inputs)
        checked_inputs(op, [None if isinstance(each, hooks.Traced) else each for each in given])
        inputs = tuple(None if each is None else self.slot_of(each) for each in given)
        static = {k: concrete(v) for k, v in call.attrs.items() if k not in op.schema.runtime}
        specs = tuple(slot.spec if slot else None for slot in inputs)
        request = Request(op, specs, op.schema.static_attributes(static), settings.current_flags())
        outputs = tuple(map(Slot, request.outputs))
        into = per_output(op, call.out, call.req, len(outputs))
        name = current_name.get() or f"{op.operator.__name__}{self._calls[op.name]}"
        node = Node(
            name=name,
            op=op,
            inputs=inputs,
            outputs=outputs,
            attrs=request.attrs,
            runtime=_runtime_attributes(op, call.attrs),
            into=tuple((None if out is None else self.slot_of(out), req) for out, req in into),
            settings=self._inner_settings(),
            members=(op.name,),
        )
        self._check_writes(node, [given[at] for at in request.mutated], into)
        self._calls[op.name] += 1
        self.nodes.append(node)
        if op.returns_view and inputs[0]:
            self._owners |= dict.fromkeys(outputs, self._owners.get(inputs[0], inputs[0]))
        results = [
            GraphValue(self, slot) if out is None and req != "null" else out
            for slot, (out, req) in zip(outputs, into, strict=True)
        ]
        return tuple(results) if op.returns_tuple else next(iter(results), None)

    def _inner_settings(self) -> dict[str, Any]:
        now = settings.scope.get().overrides
        return {name: now[name] for name in now if now[name] is not self._outer_settings.get(name)}

    def _check_writes(self, node: Node, mutated: list[Any], into: list[tuple[Any, str]]) -> None:
        if any(self._owners.get(slot, slot) in self.constants for slot in node.written):
            raise TracingError(
                "it would change an array that the compiled function closes over, and so only "
                "the function's own copy; pass that array as an argument"
            )
        for (out, req), slot in zip(into, node.outputs, strict=True):
            Destination(out, out, req).check(slot.spec)
        written = [out for out, req in into if out is not None and req != "null"]
        hooks.announce_writes([*mutated, *written], node.op.name)


def _runtime_attributes(op: Definition, given: Mapping[str, Any]) -> dict[str, Any]:
    fed = {k: v for k, v in given.items() if k in op.schema.runtime and type(v) is FloatArgument}
    values = {k: fed[k].value if k in fed else concrete(v) for k, v in given.items()}
    checked = op.schema.runtime_attributes(values)
    return checked | {name: Argument(argument.position) for name, argument in fed.items()}
