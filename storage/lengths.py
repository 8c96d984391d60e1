"""Free lengths: integers that let one trace stand for many shapes.

A `Length` is a polynomial in the free lengths, and acts as its value in the call that is traced.
Whatever code learns of that value becomes a *guard*, which other calls must pass to share the
trace. A comparison learns little. Any use as a plain integer, such as `range(n)`, learns all.
The guards are kept in `symbolic.py`.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from opswitch.runtime.callers import in_users_code
from opswitch.runtime.errors import TracingError
from opswitch.runtime.scoping import Assigned

if TYPE_CHECKING:
    from opswitch.storage.symbolic import SymbolicShapes

# Pairs of a product of atoms, by their numbers, and its coefficient.
Terms = tuple[tuple[tuple[int, ...], int], ...]
#: Gives a value with numbers in the place of its free lengths.
Fix = Callable[[Any], Any]
Reason = Literal["result", "path", "emptiness", "guess"]

current_shapes: ContextVar["SymbolicShapes | None"] = ContextVar(
    "opswitch.symbolic_shapes", default=None
)
#: Makes a `Length` a number of the graph that is being traced, for arithmetic with floats.
as_number: ContextVar[Callable[["Length"], Any]] = ContextVar("opswitch.as_number", default=int)


class Length:
    """See the module. Type checkers, like `isinstance`, are told that it is an `int`."""

    __slots__ = ("shapes", "terms", "value")

    def __init__(self, shapes: "SymbolicShapes", terms: Terms) -> None:
        self.shapes, self.terms, self.value = shapes, terms, value_of_terms(terms, shapes.values)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def evaluated(self, ragged: Mapping[int, int]) -> int:
        """With these values for its ragged atoms."""
        return value_of_terms(self.terms, ragged) if is_ragged(self) else self.value

    def __index__(self) -> int:
        return self.shapes.fix(self)

    def __bool__(self) -> bool:
        if not is_free(self):
            return bool(int(self))
        reason: Reason = "result" if in_users_code.get() else "emptiness"
        return not _compared(self, operator.eq, reason)

    def __hash__(self) -> int:
        return hash(int(self) if in_users_code.get() else (self.shapes, self.terms))

    def __repr__(self) -> str:
        return repr(int(self) if in_users_code.get() else self.value)

    def __format__(self, spec: str) -> str:
        return format(int(self) if in_users_code.get() else self.value, spec)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(0, name):
            raise AttributeError(name)
        return getattr(int(self), name)

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return np.asarray(int(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return getattr(ufunc, method)(*replaced(lifted, inputs), **replaced(int, keywords))

    def __deepcopy__(self, memo: object = None) -> "Length":
        return self

    __copy__ = __pos__ = __floor__ = __ceil__ = __trunc__ = __deepcopy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (int, (int(self),)) if in_users_code.get() else (Length, (self.shapes, self.terms))


def is_free(value: object) -> bool:
    return type(value) is Length and value.shapes is current_shapes.get()


def is_ragged(value: Any) -> bool:
    return type(value) is Length and any(
        value.shapes.atoms[at].is_ragged for atoms, _ in value.terms for at in atoms
    )


def require_no_ragged(*values: Any) -> None:
    if any(map(is_ragged, values)):
        raise TracingError("it needs the length of an array whose length changes in a loop")


def symbolic_shapes() -> "SymbolicShapes | None":
    return current_shapes.get()


def as_length(value: Any) -> int:
    """`operator.index`, but a free length stays free."""
    return value if is_free(value) else operator.index(value)


def lifted(value: Any) -> Any:
    """A free length as an operand of arithmetic on arrays or floats."""
    if type(value) is not Length:
        return value
    with Assigned(in_users_code, False):
        return as_number.get()(value) if is_free(value) else int(value)


def example(value: Any) -> Any:
    """With the lengths of the traced call, for a use on which no result depends."""
    return replaced(operator.attrgetter("value"), value)


def replaced(convert: Callable[[Length], Any], value: Any) -> Any:
    """`value` with each length in it converted. An object joins in by having `with_lengths`."""
    kind = type(value)
    if kind is Length:
        return convert(value)
    if kind is tuple or kind is list:
        return kind([replaced(convert, each) for each in value])
    if kind is dict:
        return {name: replaced(convert, each) for name, each in value.items()}
    return value.with_lengths(convert) if hasattr(kind, "with_lengths") else value


def lengths_in(value: Any) -> list[Length]:
    found: list[Length] = []

    def note(length: Length) -> Length:
        found.append(length)
        return length

    replaced(note, value)
    return found


def equal(a: Any, b: Any) -> bool:
    """`a == b` for the engine's own code, where a result depends on their being unequal."""
    difference = a - b
    return _compared(difference, operator.eq, "result") if is_free(difference) else bool(a == b)


def smaller(a: Any, b: Any) -> int:
    """`min(a, b)`, with no guard on which it is."""
    if _least(b - a) >= 0 or _least(a - b) >= 0:
        return a if _least(b - a) >= 0 else b  # type: ignore[no-any-return]
    return (a - b).shapes.atom(min, a, b, min(_least(a), _least(b)))  # type: ignore[no-any-return]


def larger(a: Any, b: Any) -> int:
    if _least(b - a) >= 0 or _least(a - b) >= 0:
        return b if _least(b - a) >= 0 else a  # type: ignore[no-any-return]
    return (a - b).shapes.atom(max, a, b, max(_least(a), _least(b)))  # type: ignore[no-any-return]


def value_of_terms(terms: Terms, values: Sequence[int] | Mapping[int, int]) -> int:
    total = 0
    for atoms, product in terms:
        for at in atoms:
            product = product * values[at]
        total = total + product
    return total


def terms_of(value: Any) -> Terms:
    return value.terms if type(value) is Length else (((), int(value)),)


def _sum(terms: Iterable[tuple[tuple[int, ...], int]]) -> Any:
    total: Counter[tuple[int, ...]] = Counter()
    for atoms, factor in terms:
        total[atoms] += factor
    kept, shapes = tuple(sorted(each for each in total.items() if each[1])), current_shapes.get()
    return Length(shapes, kept) if shapes and any(atoms for atoms, _ in kept) else total[()]


def _least(value: Any) -> float:
    """A bound that holds at all lengths from 1 up."""
    if type(value) is not Length:
        return int(value)
    total = 0.0
    for atoms, factor in value.terms:
        bounds = [value.shapes.atoms[at].least for at in atoms]
        if atoms and (factor < 0 or (len(atoms) > 1 and min(bounds) < 0)):
            return -math.inf
        total += factor * math.prod(bounds)
    return total


def _compared(difference: Length, relation: Callable[[int, int], bool], reason: Reason) -> bool:
    """`relation(difference, 0)`, for `==` and `>=`. It leaves a guard if other lengths differ.

    The engine takes its general path where two lengths are unequal, so that needs no guard. One
    would need a new trace wherever a length happens to meet another.
    """
    answer, low, high = relation(difference.value, 0), _least(difference), -_least(_neg(difference))
    is_certain = low > 0 or high < 0 or (relation is operator.ge and low >= 0)
    if not is_certain and is_ragged(difference):
        if relation is operator.ge or reason == "result":
            require_no_ragged(difference)
        return False
    if not is_certain and (reason != "path" or answer or relation is operator.ge):
        difference.shapes.guard_comparison(difference, relation, answer, reason)
    return answer


def _add(a: Any, b: Any) -> Any:
    return _sum(terms_of(a) + terms_of(b))


def _mul(a: Any, b: Any) -> Any:
    return _sum((tuple(sorted(x + y)), m * n) for x, m in terms_of(a) for y, n in terms_of(b))


def _neg(a: Any) -> Any:
    return _mul(a, -1)


def _sub(a: Any, b: Any) -> Any:
    return _add(a, _neg(b))


def _floordiv(a: Any, b: Any) -> Any:
    """Long division of the polynomials. The quotient of what remains is a new atom."""
    shapes, quotient, rest = current_shapes.get(), 0, 0
    assert shapes is not None
    if not b:
        raise ZeroDivisionError("integer division or modulo by zero")
    by_atoms, by_factor = max(terms_of(b), key=_rank)
    while type(a) is Length:
        atoms, factor = max(a.terms, key=_rank)
        left = Counter(atoms)
        left.subtract(by_atoms)
        if factor % by_factor or min(left.values()) < 0:
            term = _sum([(atoms, factor)])
            rest, a = _add(rest, term), _sub(a, term)
        else:
            term = _sum([(tuple(sorted(left.elements())), factor // by_factor)])
            quotient, a = _add(quotient, term), _sub(a, _mul(term, b))
    rest = _add(rest, a)
    if type(rest) is not Length and (type(b) is not Length or not rest):
        return _add(quotient, rest // example(b))
    least = -math.inf
    if math.isfinite(_least(rest)) and _least(b) > 0:
        least = min(_least(rest), 0) if type(b) is Length else _least(rest) // b
    return _add(quotient, shapes.atom(operator.floordiv, rest, b, least))


def _rank(term: tuple[tuple[int, ...], int]) -> tuple[int, tuple[int, ...]]:
    return len(term[0]), term[0][::-1]


def _mod(a: Any, b: Any) -> Any:
    return _sub(a, _mul(_floordiv(a, b), b))


def _power(a: Any, b: Any) -> Any:
    is_small = type(b) is int and 0 <= b <= 4
    return math.prod([a] * b) if is_small else lifted(a) ** lifted(b)


def _is_whole(value: Any) -> bool:
    return type(value) in (int, bool) or is_free(value)


def _define_arithmetic(name: str, on_lengths: Callable[[Any, Any], Any] | None) -> None:
    function = divmod if name == "divmod" else getattr(operator, f"__{name}__")

    def method(a: Any, b: Any) -> Any:
        if on_lengths and _is_whole(a) and _is_whole(b):
            with Assigned(in_users_code, False):
                return on_lengths(a, b)
        return function(lifted(a), lifted(b))

    setattr(Length, f"__{name}__", method)
    setattr(Length, f"__r{name}__", lambda self, other: method(other, self))


def _define_comparison(name: str, sign: int, relation: Any, negated: bool) -> None:
    def method(self: Length, other: Any) -> Any:
        other = int(other) if issubclass(type(other), np.integer) else other
        if not (is_free(self) and _is_whole(other)):
            is_real = type(other) in (int, bool, float, Length)
            return getattr(operator, name)(int(self), other) if is_real else NotImplemented
        difference = _mul(_sub(self, other), sign)
        if type(difference) is not Length:
            return relation(difference, 0) != negated
        reason: Reason = "result" if in_users_code.get() else "path"
        return _compared(difference, relation, reason) != negated

    setattr(Length, f"__{name}__", method)


for _name, _function in {
    **{"add": _add, "sub": _sub, "mul": _mul, "floordiv": _floordiv, "mod": _mod, "pow": _power},
    **dict.fromkeys(("truediv", "and", "or", "xor", "lshift", "rshift")),
    "divmod": lambda a, b: (_floordiv(a, b), _mod(a, b)),
}.items():
    _define_arithmetic(_name, _function)
for _row in (
    *(("eq", 1, operator.eq, False), ("ne", 1, operator.eq, True)),
    *(("ge", 1, operator.ge, False), ("lt", 1, operator.ge, True)),
    *(("le", -1, operator.ge, False), ("gt", -1, operator.ge, True)),
):
    _define_comparison(*_row)
_unary: Any
for _name, _unary in {
    "neg": lambda n: n * -1,
    "abs": lambda n: larger(n, -n) if is_free(n) else abs(int(n)),
    "invert": lambda n: -1 - n,
    "int": lambda n: operator.index(n),
    "float": lambda n: float(int(n)),
    "round": lambda n, *digits: round(int(n), *digits),
}.items():
    setattr(Length, f"__{_name}__", _unary)
