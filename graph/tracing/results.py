"""What a traced function returned and stored, as a script that does so again with real values."""

from collections.abc import Callable, Sequence
from typing import Any

from opswitch.graph.ir import Argument, Slot
from opswitch.graph.tracing.arguments import Mode
from opswitch.graph.tracing.errors import refused
from opswitch.graph.tracing.known import KnownArray
from opswitch.graph.tracing.lowering.matrices import is_matrix, kind_of
from opswitch.graph.tracing.lowering.numbers import KINDS, as_node, as_numpy_scalar, is_run_time
from opswitch.graph.tracing.lowering.table import as_kind
from opswitch.graph.tracing.lowering.unlowered import Deferred
from opswitch.graph.tracing.sandbox.classes import plain_class
from opswitch.graph.tracing.sandbox.guarded import GuardedSandbox, Unknown
from opswitch.graph.tracing.sandbox.leaving import Exporter
from opswitch.graph.tracing.sandbox.script import Place, Script
from opswitch.graph.tracing.scalars import Lowered
from opswitch.runtime.locks import lazy
from opswitch.storage import Spec
from opswitch.storage.constants import is_constant


class Results:
    """`give(outputs, numbers, places)` makes the stores and returns the result.

    It takes the graph's outputs, its arguments with its numbers, and all that the guards read.
    With `stores=False` it changes only the variables of a function that runs in parts.
    """

    def __init__(self, script: Script, lines: Sequence[str], has_stores: bool) -> None:
        self._script, self._lines, self.has_stores = script, lines, has_stores
        self.needs_numbers = any("n[-" in line for line in lines)

    @lazy
    def give(self) -> Callable[..., Any]:
        return self._script.function("o, n, p, stores=True", self._lines)


class ResultWriter(Exporter):
    sandbox: GuardedSandbox

    def __init__(self, sandbox: GuardedSandbox) -> None:
        super().__init__(sandbox)
        self.outputs: list[Slot] = []
        self._script, self._lines, self._stores = Script(), list[str](), list[str]()
        self._replaced: dict[Slot, set[int]] = {}
        self._condition, self._arrays = "", dict[int, tuple[Any, Place]]()

    def results(self, returned: Any, is_kept: Callable[[Place], bool]) -> Results:
        """`is_kept` says whether anything could read a store."""
        sandbox = self.sandbox
        result = self._script.text("{}", [self(returned)])
        if sandbox.has_rebuilt_an_object():
            raise refused("it replaces the class or the __dict__ of an object from outside")
        for each in sandbox.state():
            if each.has_changed and is_kept(each.place):
                self._condition = "" if each.place.is_local else "if stores: "
                each.store(self)
        if sandbox.attempt.guards_comparisons:
            owners = sandbox.tracer.owners
            given = [owners.get(slot, slot) for slot in self.outputs]
            # A view stays one of the region's copy, even where a link replaces the copy itself.
            viewed = {x for x, slot in zip(given, self.outputs, strict=True) if x is not slot}
            replaced = {x: tags for x, tags in self._replaced.items() if x not in viewed}
            sandbox.tracer.sharing.check_results(given, replaced)
        lines = [*self._lines, *self._stores, f"return {result}"]
        return Results(self._script, lines, bool(self._stores))

    def _call(self, function: Any, operands: Sequence[Any]) -> str:
        return self._script.text("{}(" + "{}, " * len(operands) + ")", (function, *operands))

    def make(self, function: Callable[..., Any], *operands: Any) -> Place:
        self._lines.append(f"t{len(self._lines)} = {self._call(function, operands)}")
        return Place(None, f"t{len(self._lines) - 1}")

    def store(self, function: Callable[..., Any], *operands: Any) -> None:
        self._stores.append(self._condition + self._call(function, operands))

    def original(self, place: Place) -> Place:
        return Place(None, f"p[{place.name[1:]}]")

    def _output(self, array: Any) -> Place:
        self.outputs.append(self.sandbox.tracer.slot_of(array))
        self.sandbox.tracer.read(self.outputs[-1])
        return Place(None, f"o[{len(self.outputs) - 1}]")

    def number(self, value: Any) -> Any:
        if is_run_time(value) and not self.sandbox.attempt.guards_comparisons:
            return self.array(as_numpy_scalar(value))
        if is_run_time(value):
            scalar = value.run_time
            tag = self._output(as_node(scalar.tag)) if len(scalar.kinds) > 1 else scalar.kind_tag()
            return self.make(_as_number, self._output(scalar.value), tag)
        found = self.sandbox.tracer.arithmetic.reference(value)
        return Place(None, f"n[{found.position}]") if type(found) is Argument else found

    def array(self, value: Any) -> Any:
        """Each mention is an output, so that the outputs are a body's results in their order."""
        sandbox, place = self.sandbox, self.outside(value)
        if place and sandbox.is_picky:
            return self.original(place)
        array = self._as_output(value) if type(value) is KnownArray else value
        if type(array) is Deferred:
            raise array.refusal()
        if not isinstance(array, Lowered) and array.dtype.kind not in "biufc":
            return self.unknown(array) if array.dtype.hasobject else self.make(array.copy, "K")
        output = self._output(array)
        if sandbox.mode is Mode.OWNING or id(array) not in self._arrays:
            made = self.make(_as_kind, output, kind) if (kind := kind_of(array)) else output
            if place and sandbox.mode is not Mode.OWNING:
                made = self.make(_passed_on, self.original(place), output)
            self._arrays[id(array)] = array, self._unless_linked(array, made)
        return self._arrays[id(array)][1]

    def _unless_linked(self, array: Any, made: Place) -> Place:
        """A region's result is the caller's own array again, if no pass has replaced that."""
        slot = getattr(array, "slot", None)
        origin = self.sandbox.tracer.sharing.origins.get(slot)  # type: ignore[arg-type]
        if origin and slot and self.sandbox.attempt.guards_comparisons:
            for number, link in enumerate(origin.links, 1):
                if place := self.outside(link.value):
                    tag = self._output(origin.tag)
                    made = self.make(_either, tag, number, self.original(place), made)
                    self._replaced.setdefault(slot, set()).add(number)
        return made

    def _as_output(self, known: KnownArray) -> Any:
        """As a value of the graph, it shares its memory with the results that it should."""
        root = known.root
        if self.outside(root) and self.sandbox.is_picky and not is_constant(root.array):
            raise refused("it gives a view of an array whose contents it has read")
        array = root.array
        is_plain = not (isinstance(array, Lowered) or is_matrix(array))
        if is_plain and root.is_own and array.dtype.kind in "biufc" and array.flags.writeable:
            known.make_traced()
        return known.as_operand()

    def unknown(self, value: Any) -> Any:
        name = plain_class(value).__name__
        raise refused(f"it gives a {name}, which cannot be made again for each call")


def _as_number(value: Any, tag: Any) -> Any:
    return Unknown() if type(value) is Spec else KINDS[int(tag)](value[()])


def _either(tag: Any, number: int, original: Any, made: Any) -> Any:
    return original if type(tag) is not Spec and tag == number else made


def _passed_on(original: Any, output: Any) -> Any:
    return output if original is None else original


def _as_kind(output: Any, kind: type) -> Any:
    return output if type(output) is Spec else as_kind(output, kind)
