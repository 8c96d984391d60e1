"""Free lengths: integers that let one trace stand for many shapes.

A `Length` is a polynomial in the free lengths, and acts as its value in the call that is traced.
Whatever code learns of that value becomes a *guard*, which other calls must pass to share the
trace. A comparison learns little. Any use as a plain integer, such as `range(n)`, learns all.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from opswitch.runtime.callers import in_users_code, users_line
from opswitch.runtime.errors import TracingError
from opswitch.runtime.scoping import Assigned

# Pairs of a product of atoms, by their numbers, and its coefficient.
Terms = tuple[tuple[tuple[int, ...], int], ...]
#: Gives a value with numbers in the place of its free lengths.
Fix = Callable[[Any], Any]
Reason = Literal["result", "path", "emptiness", "guess"]

_in_use: ContextVar["SymbolicShapes | None"] = ContextVar("opswitch.symbolic_shapes", default=None)
#: Makes a `Length` a number of the graph that is being traced, for arithmetic with floats.
as_number: ContextVar[Callable[["Length"], Any]] = ContextVar("opswitch.as_number", default=int)


class Atom(NamedTuple):
    """A free or a ragged length, or else `function` of two earlier ones. None is under `least`."""

    function: Callable[[int, int], int] | None
    operands: tuple[Any, ...]
    least: float
    is_ragged: bool = False


class Guard(NamedTuple):
    """`holds` tests other lengths. `source` is the user's line that needs it.

    reason: a "result" depends on it, or only the "path" that the engine takes. Or the engine has
        found no "emptiness", or has made a "guess", which is tested by running a NumPy function.
    edges: values of a free length at which the answer is likely to change.
    test: the same in Python, on the values of the atoms, unless it is a guess.
    """

    holds: Callable[[Fix], bool]
    source: str
    reason: Reason
    edges: Sequence[int]
    test: str | None


class SymbolicShapes:
    """The free lengths of one trace, which are its first atoms, and its guards."""

    _may_fix = True

    def __init__(self, values: Sequence[int]) -> None:
        self.values, self.atoms = list(values), [Atom(None, (), 1)] * len(values)
        self.lengths = [Length(self, (((at,), 1),)) for at in range(len(values))]
        self.guards: dict[object, Guard] = {}
        self._made: dict[object, Length] = {}

    def in_use(self) -> Assigned["SymbolicShapes | None"]:
        """Outside this block its lengths are plain integers."""
        return Assigned(_in_use, self)

    def at(self, lengths: Sequence[Any], functions: Mapping[Any, Any] | None = None) -> Fix:
        """`lengths` may be free ones of other shapes, or a library's with its own `functions`."""
        values, functions = list(lengths), functions or _WITHOUT_GUARDS
        fix = self.with_atoms(values)
        for function, operands, *_ in self.atoms[len(values) :]:
            values.append(functions.get(function, function)(*fix(operands)) if function else 0)
        return fix

    def with_atoms(self, values: Sequence[int]) -> Fix:
        def value(length: Length) -> int:
            return _evaluated(length.terms, values) if length.shapes is self else length.value

        return partial(replaced, value)

    def evaluator(self, wanted: Sequence[Any] = ()) -> Callable[[Sequence[int]], Any]:
        """From free lengths to the values of all atoms and then of `wanted`, if the guards hold."""
        count, names = len(self.lengths), [f"a{at}" for at in range(len(self.atoms))]
        lines = [f"{', '.join(names[:count])}, = lengths"]
        for name, (function, operands, *_) in zip(names[count:], self.atoms[count:], strict=True):
            text = _SPELLED[function].format(*map(_spelled, operands)) if function else "0"
            lines.append(f"{name} = {text}")
        tests = [each.test for each in self.guards.values() if each.test]
        lines.append(f"if not ({' and '.join(['min(lengths) > 0', *tests])}): return None")
        lines.append(f"return {', '.join([*names, *map(_spelled, wanted)])},")
        source = (
            "\n  ".join(["def run(lengths):\n try:", *lines]) + "\n except ZeroDivisionError: pass"
        )
        exec(compile(source, "<opswitch lengths>", "exec"), namespace := dict[str, Any]())
        run, guesses = namespace.pop("run"), [x for x in self.guards.values() if not x.test]

        def checked(lengths: Sequence[int]) -> Any:
            found = run(lengths)
            return (
                found if found and all(x.holds(self.with_atoms(found)) for x in guesses) else None
            )

        return checked if guesses else run

    def guard(
        self, key: object, holds: Callable[[Fix], bool], reason: Reason, edges: Sequence[int] = (),
        test: str | None = None,
    ) -> None:  # fmt: skip
        if key not in self.guards:
            self.guards[key] = Guard(holds, users_line(), reason, edges, test)

    @contextmanager
    def fixing_none(self) -> Iterator[None]:
        """Code in the block that needs a length as a number fails, and leaves no guard."""
        guards, self._may_fix = dict(self.guards), False
        try:
            yield
        except Exception:
            self.guards = guards
            raise
        finally:
            self._may_fix = True

    def fix(self, length: "Length") -> int:
        _require_no_ragged(length)
        if not self._may_fix:
            raise TracingError("it needs a free length as a number")
        value = length.value
        self.guard(
            length.terms,
            lambda fix: fix(length) == value,
            "result",
            test=f"{_spelled(length)} == {value}",
        )
        return value

    def atom(self, function: Callable[[int, int], int], a: Any, b: Any, least: float) -> "Length":
        _require_no_ragged(a, b)
        value = function(example(a), example(b))
        return self._new((function, _terms(a), _terms(b)), Atom(function, (a, b), least), value)

    def ragged(self, key: object, usual: int) -> "Length":
        """A length inside a loop or a branch, of which no guard can learn anything."""
        return self._new(key, Atom(None, (), 0, is_ragged=True), usual)

    def _new(self, key: object, atom: Atom, value: int) -> "Length":
        if key not in self._made:
            self.values.append(value)
            self.atoms.append(atom)
            self._made[key] = Length(self, (((len(self.atoms) - 1,), 1),))
        return self._made[key]

    def __getstate__(self) -> dict[str, Any]:
        """A region's ragged lengths travel with it, and need only their atoms."""
        return {"values": self.values, "atoms": [x._replace(operands=()) for x in self.atoms]}


class Length:
    """See the module. Type checkers, like `isinstance`, are told that it is an `int`."""

    __slots__ = ("shapes", "terms", "value")

    def __init__(self, shapes: SymbolicShapes, terms: Terms) -> None:
        self.shapes, self.terms, self.value = shapes, terms, _evaluated(terms, shapes.values)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def evaluated(self, ragged: Mapping[int, int]) -> int:
        """With these values for its ragged atoms."""
        return _evaluated(self.terms, ragged) if is_ragged(self) else self.value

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
    return type(value) is Length and value.shapes is _in_use.get()


def is_ragged(value: Any) -> bool:
    return type(value) is Length and any(
        value.shapes.atoms[at].is_ragged for atoms, _ in value.terms for at in atoms
    )


def _require_no_ragged(*values: Any) -> None:
    if any(map(is_ragged, values)):
        raise TracingError("it needs the length of an array whose length changes in a loop")


def symbolic_shapes() -> SymbolicShapes | None:
    return _in_use.get()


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


_WITHOUT_GUARDS: dict[Any, Any] = {min: smaller, max: larger}
_SPELLED: dict[Any, str] = {min: "min({}, {})", max: "max({}, {})", operator.floordiv: "{} // {}"}


def _evaluated(terms: Terms, values: Sequence[int] | Mapping[int, int]) -> int:
    total = 0
    for atoms, product in terms:
        for at in atoms:
            product = product * values[at]
        total = total + product
    return total


def _spelled(value: Any) -> str:
    products = (
        " * ".join([str(factor), *(f"a{at}" for at in atoms)]) for atoms, factor in _terms(value)
    )
    return f"({' + '.join(products)})"


def _terms(value: Any) -> Terms:
    return value.terms if type(value) is Length else (((), int(value)),)


def _sum(terms: Iterable[tuple[tuple[int, ...], int]]) -> Any:
    total: Counter[tuple[int, ...]] = Counter()
    for atoms, factor in terms:
        total[atoms] += factor
    kept, shapes = tuple(sorted(each for each in total.items() if each[1])), _in_use.get()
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
            _require_no_ragged(difference)
        return False
    if not is_certain and (reason != "path" or answer or relation is operator.ge):
        test = f"{_spelled(difference)} {'>=' if relation is operator.ge else '=='} 0"
        difference.shapes.guard(
            (difference.terms, relation, reason),
            lambda fix: bool(relation(fix(difference), 0)) == answer,
            reason,
            [abs(dict(difference.terms).get((), 0) // factor) for _, factor in difference.terms],
            test if answer else f"not {test}",
        )
    return answer


def _add(a: Any, b: Any) -> Any:
    return _sum(_terms(a) + _terms(b))


def _mul(a: Any, b: Any) -> Any:
    return _sum((tuple(sorted(x + y)), m * n) for x, m in _terms(a) for y, n in _terms(b))


def _neg(a: Any) -> Any:
    return _mul(a, -1)


def _sub(a: Any, b: Any) -> Any:
    return _add(a, _neg(b))


def _floordiv(a: Any, b: Any) -> Any:
    """Long division of the polynomials. The quotient of what remains is a new atom."""
    shapes, quotient, rest = _in_use.get(), 0, 0
    assert shapes is not None
    if not b:
        raise ZeroDivisionError("integer division or modulo by zero")
    by_atoms, by_factor = max(_terms(b), key=_rank)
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
