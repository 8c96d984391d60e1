"""The reads of one trace, as a function that repeats them and says whether the trace holds."""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opswitch.graph.tracing.arguments import PLAIN_DTYPES
from opswitch.graph.tracing.captures import digest
from opswitch.graph.tracing.sandbox.script import Equal, Path, Place, Script
from opswitch.runtime.locks import lazy
from opswitch.storage.tensors import as_tensor, may_overlap

_NAMES = {"ndarray": np.ndarray, "PLAIN": PLAIN_DTYPES}


class _Line(NamedTuple):
    text: str
    reads_arguments: bool


class Guards:
    """`values` are those of the script's variables in the traced call."""

    def __init__(self) -> None:
        self.script, self.values = Script(), list[Any]()
        self.checked_bytes = 0
        self._lines: dict[str, _Line] = {}
        self._places: dict[str, Place] = {}
        self._given: set[str] = set()
        self._apart: list[Place] = []
        self._checked: list[tuple[Place, Hashable]] = []

    def root(self, value: Any, name: str, path: Path) -> Place:
        """One of the script's parameters."""
        if path[0] != "function":
            self._given.add(name)
        return Place(value, name, path)

    def read(self, value: Any, key: Any, template: str, operands: Sequence[Any]) -> Place:
        text, places = self.script.text(template, operands), _places_in(operands)
        if text not in self._places:
            path = places[0].path if places else ("fixed", len(self.values))
            place = Place(value, f"v{len(self.values)}", path if key is None else (*path, key))
            self._places[text] = place
            self.values.append(value)
            if self._add(f"{place.name} = {text}", places):
                self._given.add(place.name)
        return self._places[text]

    def require(self, template: str, operands: Sequence[Any]) -> None:
        places = _places_in(operands)
        if not (template == "{} is {}" and operands[0] is operands[1]):
            self._add(f"if not ({self.script.text(template, operands)}): return None", places)

    def _add(self, text: str, places: Sequence[Place]) -> bool:
        reads_arguments = any(each.name in self._given for each in places)
        self._lines.setdefault(text, _Line(text, reads_arguments))
        return reads_arguments

    def keep_apart(self, place: Place) -> None:
        """The trace has taken it for another object than all the others that are kept apart."""
        self._apart.append(place)

    def check_contents(self, place: Place, contents: Hashable, nbytes: int) -> None:
        self._checked.append((place, contents))
        self.checked_bytes += nbytes

    def overlapping(self, changed: Sequence[Any]) -> set[Path]:
        """The arrays whose contents are checked, and that share memory with any of these."""
        checked = (place for place, _ in self._checked)
        return {x.path for x in checked if any(may_overlap(x.value, each) for each in changed)}

    def reader(
        self, leaves: Sequence[Place | None], arrays: Sequence[int], written: Sequence[int]
    ) -> "Reader":
        """`arrays` are positions among the leaves, and the graph changes those in `written`."""
        apart = self._apart
        for group in (apart, [x for x in apart if x.name not in self._given]):
            if len(group) > 1:
                ids = ", ".join(f"id({each.name})" for each in group)
                self._add(f"if not dry and len({{{ids}}}) != {len(group)}: return None", group)
        # These come last, as they take longest.
        for place, contents in self._checked:
            for at in written:
                self.require("not {}({}, {})", (may_overlap, place, leaves[at]))
            self.require("{}({}({})) == {}", (digest, as_tensor, place, Equal(contents)))
        given = [each is None or each.name in self._given for each in leaves]
        return Reader(self, [*self._lines.values()], leaves, arrays, given)


def _places_in(operands: Sequence[Any]) -> list[Place]:
    return [each for each in operands if type(each) is Place]


class Reader:
    """The guards of some traces, which then differ only in the shapes and numbers that they got.

    paths: those of its leaves.
    arrays: the positions of the arrays among them.
    baked_in: those of the numbers on whose values some trace has depended.
    outside: those of the leaves that do not come from the arguments.
    """

    def __init__(
        self,
        guards: Guards,
        lines: Sequence[_Line],
        leaves: Sequence[Place | None],
        arrays: Sequence[int],
        given: Sequence[bool],
    ) -> None:
        self._script, self._lines, self._count = guards.script, lines, len(guards.values)
        self._names = [each.name if each else "None" for each in leaves]
        self.paths = [each and each.path for each in leaves]
        self.arrays, self.baked_in = frozenset(arrays), frozenset[int]()
        self.outside = [at for at, is_given in enumerate(given) if not is_given]
        self.checked_bytes, self.length = guards.checked_bytes, len(lines)
        self._outside_lines = [each for each in lines if not each.reads_arguments]
        self.key = tuple(lines), tuple(self._names), self._script.key

    @lazy
    def read(self) -> Callable[..., tuple[list[Any], tuple[Any, ...]] | None]:
        """From a call to its leaves and to all that was read, or to None if a guard fails."""
        variables = "".join(f"v{at}, " for at in range(self._count))
        return self._function(
            "fn, args, kwargs, dry", self._lines, f"[{', '.join(self._names)}], ({variables})"
        )

    @lazy
    def read_outside(self) -> Callable[[Any], list[Any] | None]:
        """From the function to the `outside` leaves, by the guards that need no arguments."""
        leaves = ", ".join(self._names[at] for at in self.outside)
        return self._function("fn, dry=False", self._outside_lines, f"[{leaves}]")

    @lazy
    def outside_key(self) -> Hashable:
        """Equal for two whose `read_outside` does the same."""
        text = "\n".join(each.text for each in self._outside_lines)
        used, keys = re.findall(r"\bc(\d+)\b", text), self._script.key
        return text, *(keys[int(at)] for at in used if int(at) < len(keys))

    def _function(self, parameters: str, lines: Sequence[_Line], result: str) -> Callable[..., Any]:
        body = [*(f"    {each.text}" for each in lines), f"    return {result}"]
        # A name or a key that has gone is one more way for a guard to fail.
        return self._script.function(
            parameters, ["try:", *body, "except Exception:", "    return None"], _NAMES
        )
