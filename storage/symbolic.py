"""The free lengths of one trace, and the guards that say which other calls may share it."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from opswitch.runtime.callers import users_line
from opswitch.runtime.errors import TracingError
from opswitch.runtime.scoping import Assigned
from opswitch.storage.lengths import (
    Fix,
    Length,
    Reason,
    current_shapes,
    example,
    larger,
    replaced,
    require_no_ragged,
    smaller,
    terms_of,
    value_of_terms,
)

_WITHOUT_GUARDS: dict[Any, Any] = {min: smaller, max: larger}
_SPELLED: dict[Any, str] = {min: "min({}, {})", max: "max({}, {})", operator.floordiv: "{} // {}"}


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
        return Assigned(current_shapes, self)

    def at(self, lengths: Sequence[Any], functions: Mapping[Any, Any] | None = None) -> Fix:
        """`lengths` may be free ones of other shapes, or a library's with its own `functions`."""
        values, functions = list(lengths), functions or _WITHOUT_GUARDS
        fix = self.with_atoms(values)
        for function, operands, *_ in self.atoms[len(values) :]:
            values.append(functions.get(function, function)(*fix(operands)) if function else 0)
        return fix

    def with_atoms(self, values: Sequence[int]) -> Fix:
        def value(length: Length) -> int:
            return value_of_terms(length.terms, values) if length.shapes is self else length.value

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

    def guard_comparison(
        self, difference: Length, relation: Callable[[int, int], bool], answer: bool, reason: Reason
    ) -> None:
        """`relation(difference, 0)`, which is `==` or `>=`, must keep this answer."""
        test = f"{_spelled(difference)} {'>=' if relation is operator.ge else '=='} 0"
        self.guard(
            (difference.terms, relation, reason),
            lambda fix: bool(relation(fix(difference), 0)) == answer,
            reason,
            [abs(dict(difference.terms).get((), 0) // factor) for _, factor in difference.terms],
            test if answer else f"not {test}",
        )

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

    def fix(self, length: Length) -> int:
        require_no_ragged(length)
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

    def atom(self, function: Callable[[int, int], int], a: Any, b: Any, least: float) -> Length:
        require_no_ragged(a, b)
        value = function(example(a), example(b))
        return self._new((function, terms_of(a), terms_of(b)), Atom(function, (a, b), least), value)

    def ragged(self, key: object, usual: int) -> Length:
        """A length inside a loop or a branch, of which no guard can learn anything."""
        return self._new(key, Atom(None, (), 0, is_ragged=True), usual)

    def _new(self, key: object, atom: Atom, value: int) -> Length:
        if key not in self._made:
            self.values.append(value)
            self.atoms.append(atom)
            self._made[key] = Length(self, (((len(self.atoms) - 1,), 1),))
        return self._made[key]

    def __getstate__(self) -> dict[str, Any]:
        """A region's ragged lengths travel with it, and need only their atoms."""
        return {"values": self.values, "atoms": [x._replace(operands=()) for x in self.atoms]}


def _spelled(value: Any) -> str:
    products = (
        " * ".join([str(factor), *(f"a{at}" for at in atoms)]) for atoms, factor in terms_of(value)
    )
    return f"({' + '.join(products)})"
