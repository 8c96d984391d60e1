"""Numbers among a function's arguments. Arithmetic with them needs no new trace."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from opswitch.dispatch.keys import value_key
from opswitch.graph.ir import Argument
from opswitch.graph.tracing import trees
from opswitch.graph.tracing.errors import refused
from opswitch.graph.tracing.stand_ins import COMPARISONS, StandIn, is_stand_in
from opswitch.operators.primitives.indexing import numpy_view
from opswitch.runtime.callers import in_users_code
from opswitch.runtime.errors import InvalidValue
from opswitch.storage.lengths import Length, is_free, is_ragged, lifted


def is_number(leaf: object) -> bool:
    """True and False are left out: they are for choosing a branch."""
    if type(leaf) is int:
        return leaf.bit_length() < 64
    return type(leaf) is float or issubclass(type(leaf), np.integer | np.floating)


class Arithmetic:
    """What one trace does with its numbers.

    baked_in: the positions of the arguments on whose values the trace has come to depend.
    steps: what a graph has to compute from the arguments, as `Graph.numbers`.
    changing: by position, the names of those that have had too many values to be baked in.
    guard: if set, it is told the outcome of a comparison, whose operands then stay free. It says
        whether it could make a guard of that.
    """

    def __init__(self) -> None:
        self.changing: dict[int, str] = {}
        self.guard: Callable[[Callable[..., Any], tuple[Any, ...], bool], bool] | None = None
        self.baked_in: set[int] = set()
        self.steps: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []
        self.is_open = True
        self._positions: dict[Hashable, int] = {}
        self._lengths: dict[Length, Number] = {}

    def reference(self, number: Any) -> Any:
        """An `Argument` for a number that changes from call to call, and else its value."""
        if is_ragged(number):
            return number
        number = lifted(number)
        if type(number) is not Number or number.arithmetic is not self or number.run_time:
            return concrete(number)
        pending = [number]
        while pending:
            last = pending[-1]
            if waiting := [x for x in last.operands if type(x) is Number and x.position is None]:
                pending += waiting
            elif pending.pop().position is None:
                operands = tuple([x if is_free(x) else self.reference(x) for x in last.operands])
                # Each path through a region repeats its arithmetic, and must get the same values.
                key, new = (last.function, value_key(operands)), -1 - len(self.steps)
                last.position = self._positions.setdefault(key, new)
                if last.position == new:
                    self.steps.append((last.function, operands))
        assert number.position is not None
        return Argument(number.position)

    def number_for(self, length: Length) -> "Number":
        if length not in self._lengths:
            made = self._lengths[length] = Number(length.value, self)
            made.function, made.operands, made.sources = (
                operator.pos,
                (length,),
                frozenset([length]),
            )
        return self._lengths[length]


class Number:
    """Acts as the number that it stands for. Any use but arithmetic bakes its value in."""

    function: Callable[..., Any]
    operands: tuple[Any, ...] = ()
    #: The `Scalar` of one that only a run of the graph knows. Its `value` then shows just a type.
    run_time: Any = None

    def __init__(self, value: Any, arithmetic: Arithmetic, position: int | None = None) -> None:
        self.value, self.arithmetic, self.position = value, arithmetic, position
        #: The positions of the arguments that it comes from, and the free lengths.
        self.sources: frozenset[Any] = frozenset([] if position is None else [position])

    def bake_in(self) -> Any:
        if self.run_time:
            raise self.run_time.refusal()
        for source in self.sources:
            if type(source) is int and (name := self.arithmetic.changing.get(source)):
                raise refused(f"it needs the value of {name}, which keeps changing")
            (int if type(source) is Length else self.arithmetic.baked_in.add)(source)
        return self.value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(argument, float)` true."""
        return type(self.value)

    def known_class(self) -> type:
        if self.run_time and len(self.run_time.kinds) > 1 and in_users_code.get():
            raise self.run_time.refusal()
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        follows_from_type = name in ("dtype", "shape", "ndim") or not hasattr(
            self.known_class(), name
        )
        return getattr(self.value if follows_from_type else self.bake_in(), name)

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return np.asarray(self.bake_in(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if any(map(is_stand_in, (*inputs, *keywords.get("out", ())))):
            return NotImplemented
        if method == "__call__" and not keywords and ufunc.nout == 1 and not ufunc.signature:
            return computed(ufunc, *inputs)
        return getattr(ufunc, method)(*concrete(inputs), **concrete(keywords))

    def __deepcopy__(self, memo: object = None) -> "Number":
        return self

    __copy__ = __deepcopy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.pos, (self.bake_in(),)


class Lowered(StandIn):
    """The base of the stand-ins for arrays, which take over arithmetic with a `Number`."""


def as_attribute(value: Any) -> Any:
    """`concrete`, but for the free lengths, which an attribute may hold."""
    kind: Any = type(value)
    if kind is tuple or kind is list:
        return kind(map(as_attribute, value))
    return value if is_free(value) else concrete(value)


def concrete(value: Any) -> Any:
    """`value` with each `Number` and free length in it baked in."""
    kind: Any = type(value)
    if kind is Number or kind is Length:
        return value.bake_in() if kind is Number else int(value)
    if kind is tuple or kind is list:
        return kind(map(concrete, value))
    if kind is slice:
        return slice(*concrete((value.start, value.stop, value.step)))
    if isinstance(value, dict | tuple) or trees.is_record(value):
        leaves, structure = trees.flatten(value)
        if any(type(leaf) in (Number, Length) for leaf in leaves):
            return trees.unflatten(structure, map(concrete, leaves))
    return value


def plain(value: Any) -> Any:
    """The value of a `Number` in this call, for a use on which the trace does not depend."""
    return value.value if type(value) is Number or type(value) is Length else value


def is_unbounded(number: Any) -> bool:
    """An integer argument fits 64 bits. One that is computed from it may not, in a later call."""
    if type(number) is not Number or type(number.value) is not int:
        return False
    is_computed = hasattr(number, "function")
    return is_computed and any(type(source) is int for source in number.sources)


def _run_time_among(operands: Sequence[Any]) -> Any:
    """The `Scalar` of one of them, if they are all numbers."""
    found = next((x.run_time for x in operands if type(x) is Number and x.run_time), None)
    values = [*map(plain, operands)] if found else []
    return all(is_number(x) or type(x) in (bool, np.bool_) for x in values) and found


def computed(function: Callable[..., Any], *operands: Any) -> Any:
    operands = tuple(map(lifted, operands))
    if scalar := _run_time_among(operands):
        return scalar.calculated(function, operands)
    numbers = [each for each in operands if type(each) is Number]
    arithmetic = numbers[0].arithmetic
    if not arithmetic.is_open or any(each.arithmetic is not arithmetic for each in numbers):
        return function(*concrete(operands))
    if not all(is_number(plain(each)) for each in operands):
        return _with_an_array(function, operands)
    try:
        result = function(*map(plain, operands))
    except Exception:
        concrete(operands)  # The function may handle the error, which other values would not raise.
        raise
    # Of one integer alone, NumPy takes the dtype from its size.
    is_sized = len(operands) == 1 and is_unbounded(operands[0]) and type(function) is np.ufunc
    if not is_number(result) or (is_sized and isinstance(result, np.integer)):
        return function(*concrete(operands))
    made = Number(result, arithmetic)
    made.function, made.operands = function, operands
    made.sources = frozenset().union(*(each.sources for each in numbers))
    return made


def _with_an_array(function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    """Floats make a traced array of an ordinary one. Integers may be meant for an index."""
    arrays = [each for each in operands if type(each) is np.ndarray]
    has_floats = any(isinstance(each, float | np.floating) for each in operands)
    has_floats |= any(type(each) is Number and bool(each.run_time) for each in operands)
    if not arrays or not (has_floats or any(each.dtype.kind == "f" for each in arrays)):
        return function(*concrete(operands))
    return function(*(numpy_view(x, key=(...,)) if type(x) is np.ndarray else x for x in operands))


def real_power(base: Any, exponent: Any) -> Any:
    result = base**exponent
    if type(result) is complex:
        raise InvalidValue(
            f"{base} ** {exponent} is complex, and the function was traced for a real"
        )
    return result


def _raised(base: Any, exponent: Any) -> Any:
    if not (is_number(plain(base)) and is_number(plain(exponent))):
        return computed(operator.pow, base, exponent)
    # Between Python's integers, the sign of the exponent decides the type.
    if type(plain(base)) is type(plain(exponent)) is int:
        exponent = concrete(exponent)
    if type(plain(base) ** plain(exponent)) is complex or Number not in (
        type(base),
        type(exponent),
    ):
        return concrete(base) ** concrete(exponent)
    return computed(real_power, base, exponent)


_AT_RUN_TIME: dict[str, Callable[..., Any]] = {
    **{"pow": real_power, "abs": operator.abs, "divmod": divmod, "bool": bool, "round": round},
    **{"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc},
}


def _define(name: str, function: Callable[..., Any], reflected: bool = False) -> None:
    at_run_time = _AT_RUN_TIME.get(name) or getattr(operator, f"__{name}__", None)

    def method(*operands: Any) -> Any:
        if any(map(is_stand_in, operands)):
            return NotImplemented
        operands = operands[::-1] if reflected else operands
        if at_run_time and name != "index" and (scalar := _run_time_among(operands)):
            return scalar.calculated(at_run_time, operands)
        return function(*operands)

    setattr(Number, f"__{'r' * reflected}{name}__", method)


def _baking(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*concrete(operands))


def _comparing(function: Callable[..., Any]) -> Callable[..., Any]:
    def compared(*operands: Any) -> Any:
        arithmetic = operands[0].arithmetic
        if arithmetic.guard and arithmetic.is_open and all(is_number(plain(x)) for x in operands):
            outcome = function(*map(plain, operands))
            if arithmetic.guard(function, operands, bool(outcome)):
                return outcome
        return function(*concrete(operands))

    return compared


def _computing(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: computed(function, *operands)


for _reflected in (False, True):
    for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod"):
        _define(_name, _computing(getattr(operator, _name)), _reflected)
    for _name in ("and", "or", "xor", "lshift", "rshift"):
        _define(_name, _baking(getattr(operator, f"__{_name}__")), _reflected)
    _define(
        "pow", lambda *both: _raised(*both) if len(both) == 2 else pow(*concrete(both)), _reflected
    )
    _define("divmod", _baking(divmod), _reflected)
for _name in ("neg", "pos", "abs"):
    _define(_name, _computing(getattr(operator, _name)))
for _name in COMPARISONS:
    _define(_name, _comparing(getattr(operator, _name)))
_define("bool", _comparing(bool))
for _name in ("invert", "index"):
    _define(_name, _baking(getattr(operator, _name)))
_CONVERSIONS: tuple[Callable[..., Any], ...] = (
    *(int, float, complex, str, repr, format, hash, round),
    *(math.floor, math.ceil, math.trunc),
)
for _conversion in _CONVERSIONS:
    _define(_conversion.__name__, _baking(_conversion))
