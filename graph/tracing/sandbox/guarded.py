"""The sandbox of a graph's trace. Each read becomes an input or a guard, and no store is made."""

import itertools
from collections.abc import Callable, Sequence, Set
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from opswitch.dispatch import hooks
from opswitch.dispatch.keys import value_key
from opswitch.graph.ir import Node, Slot
from opswitch.graph.syntax import marking
from opswitch.graph.syntax.source import codes_in
from opswitch.graph.tracing.arguments import Mode, array_class, is_array, validated
from opswitch.graph.tracing.captures import digest
from opswitch.graph.tracing.control.candidates import Control
from opswitch.graph.tracing.control.marks import Hooks
from opswitch.graph.tracing.errors import at_line, line_of, refused
from opswitch.graph.tracing.known import KnownArray, traced_among
from opswitch.graph.tracing.lowering.matrices import kind_of
from opswitch.graph.tracing.lowering.table import as_kind
from opswitch.graph.tracing.sandbox import library
from opswitch.graph.tracing.sandbox.classes import is_copy
from opswitch.graph.tracing.sandbox.entering import Sandbox
from opswitch.graph.tracing.sandbox.guards import Guards
from opswitch.graph.tracing.sandbox.history import MOST_LENGTHS, MOST_VALUES, Attempt, History
from opswitch.graph.tracing.sandbox.leaving import Exporter
from opswitch.graph.tracing.sandbox.proxies import Foreign, Proxy, is_copied_function
from opswitch.graph.tracing.sandbox.script import Equal, Place
from opswitch.graph.tracing.sandbox.state import base_of
from opswitch.graph.tracing.scalars import Number, concrete
from opswitch.graph.tracing.stand_ins import is_stand_in, operand
from opswitch.graph.tracing.tracer import GraphValue, Tracer, without_layout
from opswitch.registry.records import Definition
from opswitch.runtime.callers import in_users_code, is_installed, package_of, users_line
from opswitch.runtime.errors import TracingError
from opswitch.runtime.scoping import Assigned
from opswitch.storage import Spec, Tensor
from opswitch.storage.casts import constant, map_buffers
from opswitch.storage.constants import is_constant
from opswitch.storage.lengths import Length
from opswitch.storage.tensors import as_tensor, buffers

# Guarding a longer container would cost each call more than compiling is likely to gain.
_MOST_ITEMS = 1000
# Of the arithmetic that a guard repeats.
_MOST_NESTING = 8


class Unknown:
    """In a dry run, what Python would have computed at a break."""

    CAUSE = "it needs a value that only a real call has"


class GuardedSandbox(Sandbox):
    """`leaves` are the graph's arguments. Those given by position keep their positions."""

    is_live = False

    def __init__(
        self, package: str, mode: Mode, history: History, attempt: Attempt, count: int
    ) -> None:
        super().__init__(package)
        self.mode, self.history, self.attempt = mode, history, attempt
        self.tracer, self.guards = Tracer(history.captures, self), Guards()
        self.leaves: list[Place | None] = [None] * count
        self.inputs: dict[int, Slot] = {}
        self.doubtful_lines: set[str] = set()
        self.has_handlers, self.keeps_math = False, mode is not Mode.OWNING
        if attempt.guards_comparisons:
            self.tracer.arithmetic.guard = self._guard_comparison
        if attempt.choices:
            self.tracer.control = Control(self, attempt.choices, history.unsure_lines)
        self._by_name: dict[str, Any] = {}
        self._operators: dict[Definition, None] = {}

    def close(self) -> None:
        super().close()
        self._by_name.clear()
        self.tracer.sandbox = self.tracer.arithmetic.guard = self.tracer.control = None
        del self.tracer.sharing
        del self.tracer, self.history, self.attempt, self.guards, self.leaves

    @property
    def is_picky(self) -> bool:
        return self.mode is Mode.PARTIAL

    def read(self, value: Any, key: Any, template: str, *operands: Any) -> Place:
        return self.guards.read(value, key, template, operands)

    def require(self, template: str, *operands: Any) -> None:
        self.guards.require(template, operands)

    def enter(self, place: Place) -> Any:
        if place.name not in self._by_name:
            with Assigned(in_users_code, False):
                self._by_name[place.name] = self._entered(place)
        return self._by_name[place.name]

    def _entered(self, place: Place) -> Any:
        if type(place.value) is Unknown:
            self.require("type({}) is {}", place, Unknown)
            return self.note(self.foreign(place, Unknown.CAUSE), place)
        is_spec = place.is_argument and self._is_spec(place.value)
        return self._array(place) if is_spec else super().enter(place)

    def note(self, inside: Any, place: Place) -> Any:
        value = place.value
        if not (issubclass(type(inside), Proxy | type) and not issubclass(type(inside), Foreign)):
            self.guards.keep_apart(place)
        if type(value) is FunctionType:
            self.has_handlers |= _has_handlers(value.__code__)
        return super().note(inside, place)

    def with_code(self, place: Place, code: CodeType, is_loaded: bool = True) -> FunctionType:
        self.has_handlers |= _has_handlers(code)
        return super().with_code(place, code, is_loaded)

    def _mark_copy(self, inside: FunctionType, real: FunctionType) -> None:
        if not self.is_library(real.__code__.co_filename, real.__globals__.get("__name__")):
            self.mark(inside, partial(marking.marked, real.__code__, real.__globals__, Hooks))

    def mark(self, function: FunctionType, marked: Callable[[], CodeType]) -> None:
        """Give a copy the code in which loops and branches can become regions, if they may."""
        control, code = self.tracer.control, function.__code__
        is_wanted = control and (control.choices.marks_all or marking.has_loop(code))
        if is_wanted and marked().co_freevars == code.co_freevars:
            function.__code__ = marked()

    def _leaf(self, place: Place) -> int:
        if place.path[0] == "args" and len(place.path) == 2 and self.leaves[place.path[1]] is None:
            self.leaves[place.path[1]] = place
            return int(place.path[1])
        self.leaves.append(place)
        return len(self.leaves) - 1

    def _number(self, place: Place) -> Any:
        """One from outside is a constant until it changes. An argument is expected to change."""
        value, is_given = place.value, place.path[0] in ("args", "kwargs")
        count = self.history.count(place.path, value_key(value))
        is_changing = self.is_picky and count > MOST_VALUES
        is_constant = not is_given and (count == 1 or self.mode is Mode.OWNING)
        if is_constant:
            return self.constant(place)
        in_range = " and -(1 << 63) < {0} < 1 << 63" * (type(value) is int)
        self.require("type({0}) is {1}" + in_range, place, type(value))
        number = Number(value, self.tracer.arithmetic, position := self._leaf(place))
        if type(length := self.attempt.spec_for(place)) is Length:
            number.arithmetic.baked_in.add(position)
            return length
        if is_changing:
            number.arithmetic.changing[position] = place.label
        return number.bake_in() if self.attempt.bakes_numbers and not is_changing else number

    def _guard_comparison(self, function: Any, operands: Sequence[Any], outcome: bool) -> bool:
        if (place := self._repeated(function, operands, _MOST_NESTING)) is not None:
            self.require("{}" if outcome else "not {}", place)
        return place is not None

    def _repeated(self, function: Any, operands: Sequence[Any], nesting: int) -> Place | None:
        """This arithmetic as a read of the guards, if it needs no free length."""
        given: list[Any] = []
        for each in operands:
            if type(each) is Length or not nesting:
                return None
            if type(each) is not Number:
                given.append(Equal(each))
            elif each.operands:
                given.append(self._repeated(each.function, each.operands, nesting - 1))
            else:
                given.append(self.leaves[each.position or 0])
            if given[-1] is None:
                return None
        return self.read(None, None, "{}(" + "{}, " * len(given) + ")", function, *given)

    def constant(self, place: Place) -> Any:
        value = place.value
        may_change = self.is_picky and value is not None and type(value) not in (bool, np.bool_)
        if may_change and self.history.count(place.path, value_key(value)) > MOST_VALUES:
            self.require("type({}) is {}", place, type(value))
            return self.foreign(place, f"it needs the value of {place.label}, which keeps changing")
        return super().constant(place)

    def _may_be_array(self, value: Any) -> bool:
        return not is_copy(value) and is_array(value)

    def _is_spec(self, value: Any) -> bool:
        return self.attempt.dry and (type(value) is Spec or isinstance(value, hooks.Traced))

    def _array(self, place: Place) -> Any:
        value, mode = place.value, self.mode
        kind = array_class(value, mode, self.attempt.dry and place.is_argument)
        usual = "type({0}) is ndarray and {0}.dtype in PLAIN and not {0}.dtype.metadata or " * (
            kind is np.ndarray
        )
        self.require(usual + "{1}({0}, {2}, dry) is {3}", place, array_class, mode, kind)
        if kind is None:
            if mode is Mode.OWNING and place.is_argument and len(place.path) == 2:
                validated([value])
            return None
        if not place.is_argument and (known := self._known(place)) is not None:
            return self.note(KnownArray(known, is_own=False), place)
        inside = as_kind(self._input(place), kind_of(value))
        # A model's inputs stay apart, even if its examples are one array.
        if self._is_spec(value) or (mode is Mode.OWNING and place.is_argument):
            self.places[id(inside)] = place
            return inside
        return self.note(inside, place)

    def _input(self, place: Place) -> GraphValue:
        value = place.value
        spec = self.attempt.spec_for(place) or hooks.described(
            value if isinstance(value, hooks.Traced) else validated([value], self.attempt.dry)[0]
        )
        slot = self.inputs[self._leaf(place)] = Slot(without_layout(spec), repr(place.path))
        return GraphValue(self.tracer, slot)

    def _known(self, place: Place) -> Tensor | None:
        """The array itself, or a copy, if its contents are to be part of the graph."""
        value, path = place.value, place.path
        if is_constant(value):
            self.require("{} is {}", place, value)
            return value
        if self.mode is Mode.OWNING and path[0] == "function":
            if path not in self.history.owned:
                self.history.owned[path] = constant(value)
            return as_kind(self.history.owned[path], kind_of(value))
        is_frozen = path in self.history.frozen or path in self.attempt.frozen
        if self.mode is not Mode.OWNING and (not is_frozen or path in self.history.overwritten):
            return None
        contents = digest(tensor := as_tensor(value))
        self.history.count(path, contents)
        if self.history.has_changed_often(path) and path not in self.attempt.frozen:
            self.history.frozen.discard(path)
            if self.mode is not Mode.OWNING:
                return None
        self.guards.check_contents(place, contents, sum(x.nbytes for x in buffers(tensor)))
        return as_kind(map_buffers(tensor, _read_only), kind_of(value))

    def part_of(self, array: GraphValue, name: str) -> Any:
        """An attribute of a sparse array from outside, which the graph may read and not change."""
        place = self.places.get(id(array))
        if place is None or getattr(place.value, "format", None) != "csr":
            return None
        if type(part := self._part(place, name)) is GraphValue:
            self.tracer.read_only.add(part.slot)
        return part

    def thaw(self, known: KnownArray) -> bool:
        """The next attempt takes it as an input, if it is an array from outside."""
        if place := self.places.get(id(known)):
            self.history.overwritten.add(place.path)
        return place is not None

    def _why_not_copied(self, place: Place) -> str | None:
        if not (base := base_of(place.value)):
            return None
        if place.path in self.history.growing:
            return f"it changes the length of {place.label}, a list from outside the function"
        length = base.__len__(place.value)
        # A dict may well gain its keys in the first calls, and then keep them.
        most = MOST_VALUES if issubclass(base, dict) else MOST_LENGTHS
        if self.is_picky and self.history.count(place.path, length) > most:
            return f"it uses {place.label}, whose length keeps changing"
        if self.is_picky and length > _MOST_ITEMS:
            self.require("len({}) > {}", place, _MOST_ITEMS)
            return f"it uses {place.label}, which has over {_MOST_ITEMS:,} items"
        return None

    def run_outside(self, cause: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise refused(cause)

    def foreign_operand(self, value: Foreign) -> Any:
        raise refused(value.break_cause)

    def attribute(self, value: Any) -> Any:
        if (
            issubclass(type(value), Foreign)
            and is_array(value.stands_for)
            and (place := self.places.get(id(value)))
        ):
            # An operator reads another library's array as a plain one, and so may its node.
            if (key := f"{place.name} as an input") not in self._by_name:
                self._by_name[key] = self._input(place)
            return self._by_name[key]
        with Assigned(in_users_code, False):
            return value if type(value) in (Number, Length) else _Attribute(self)(value)

    def array_attribute(self, value: Any) -> Any:
        return np.asarray(value)

    def callback(self, value: Any) -> Any:
        if is_stand_in(value):
            return operand(value)
        if self.is_picky and callable(value) and not library.is_transparent(value):
            raise refused("it hands a function to NumPy, which calls it on real arrays")
        return self.attribute(value)

    def call_library(self, place: Place, /, *args: Any, **kwargs: Any) -> Any:
        """Whatever stops the trace inside a library, its user is told of the one call."""
        real, line = place.value, users_line()
        if type(real) is not FunctionType:
            return self.foreign(place)(*args, **kwargs)
        try:
            return self.function(place)(*args, **kwargs)
        except TracingError as error:
            if line_of(error) in ("", line) or is_installed(line_of(error)):
                error.args = (f"it calls {real.__name__}, which cannot be traced{at_line(line)}",)
            raise

    def call_cached(self, place: Place, args: Any, kwargs: dict[str, Any]) -> Any:
        """Asking a cache is a read, which each call repeats."""
        if traced_among(args, kwargs):
            raise refused(self.foreign(place).break_cause)
        given, named = concrete(self.attribute((args, kwargs)))
        with Assigned(in_users_code, False), hooks.unwatched():
            result = place.value(*given, **named)
        operands = place, Equal(given), Equal(tuple(named.items()))
        return self.enter(self.read(result, repr((given, named)), "{}(*{}, **dict({}))", *operands))

    def call_users_operator(self, op: Definition, call: Callable[[], Any]) -> Any:
        """Its body runs with the graph, between the function's reads and its stores."""
        if self.is_picky and not op.pure:
            raise refused(f"it calls {op.name}, which has effects")
        if self.is_picky and any(x.has_changed and not x.place.is_local for x in self.state()):
            raise refused(f"it calls {op.name} after a store that the operator may read")
        return call()

    def before_node(self, node: Node) -> None:
        self._operators[node.op] = None
        if self.tracer.explorations and self.attempt.choices:
            self.attempt.choices.calls += 1
        elif self.attempt.inspect and not self.tracer.explorations:
            self.attempt.inspect(node, len(self.tracer.nodes))

    def keep_apart(self, linked: Set[Slot], written: Set[Slot]) -> None:
        """A region has taken copies of some arguments, which no write to another may reach."""
        places = {slot: self.leaves[at] for at, slot in self.inputs.items()}
        for pair in itertools.product(linked & places.keys(), written & places.keys()):
            first, second = (places[slot] for slot in pair)
            if first and second and first is not second:
                if _may_overlap(first.value, second.value):
                    self.tracer.control.close_rolled("its arguments share their memory")
                    raise refused("its arguments share their memory")
                self.require("not {}({}, {})", _may_overlap, first, second)

    def guard_operators(self) -> None:
        for op in self._operators:
            if op.version:
                self.require("{}() == {}", op.version, op.version())

    def followed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A body or a rule, as the engine calls it: on arrays, with real attributes."""
        if library.is_engines(function):
            return function

        def call(*arrays: Any, **attributes: Any) -> Any:
            given = {name: self._given(each) for name, each in attributes.items()}
            return as_users_code(self.inside(function), *arrays, **given)

        return call

    def _given(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._given, value))
        is_inside = is_stand_in(value) or type(value) in (Number, Length)
        return value if is_inside or library.is_value(value) else self.fixed(value)

    def inside(self, function: Any) -> Any:
        """It may be one that the traced function has made, or one that the engine holds."""
        found = library.unbound(function)[0]
        is_inside = is_copied_function(found) or is_stand_in(found) or is_copy(found)
        return function if is_inside else self.fixed(function)


def as_users_code(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A call from the engine, which takes no known array among the results."""
    with Assigned(in_users_code, True):
        result = function(*args, **kwargs)
    if type(result) in (tuple, list) and KnownArray in map(type, result):
        return type(result)(operand(x) if type(x) is KnownArray else x for x in result)
    return result.as_operand() if type(result) is KnownArray else result


def _may_overlap(first: Any, second: Any) -> bool:
    return type(first) is type(second) is np.ndarray and np.may_share_memory(first, second)


def _read_only(array: Any) -> Any:
    view = array.view()
    view.flags.writeable = False
    return view


def _has_handlers(code: CodeType) -> bool:
    """A generator or a comprehension may count too, which is on the safe side."""
    return any(each.co_exceptiontable for each in codes_in(code))


class _Attribute(Exporter):
    """An operator reads its attributes as it runs. One that counts by identity is the real one."""

    sandbox: GuardedSandbox

    def outside(self, value: Any) -> Place | None:
        place = super().outside(value)
        if place is None or issubclass(type(value), Proxy | type):
            return place
        kind: Any = type(place.value)
        return place if kind.__eq__ is object.__eq__ or kind is MethodType else None

    def original(self, place: Place) -> Any:
        kind: Any = type(place.value)
        is_engines = package_of(kind.__module__) == "opswitch"
        if not (kind.__eq__ is object.__eq__ or callable(place.value) or is_engines):
            raise refused(self.sandbox.foreign(place).break_cause)
        self.sandbox.require("{0} is {1} or {0} == {1}", place, place.value)
        return place.value

    def number(self, value: Any) -> Any:
        return concrete(value)

    def array(self, value: Any) -> Any:
        return operand(value)

    def unknown(self, value: Any) -> Any:
        return operand(value)
