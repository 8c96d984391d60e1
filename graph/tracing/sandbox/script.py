"""Straight-line Python that repeats, on each call, the reads and stores of one trace."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from opswitch.dispatch.keys import value_key

#: The keys that lead to a value from "args", "kwargs", "locals", "function" or "fixed".
Path = tuple[Any, ...]


class Place(NamedTuple):
    """A value outside the sandbox, and the variable that holds it in a script."""

    value: Any
    name: str = ""
    path: Path = ("fixed",)

    @property
    def is_argument(self) -> bool:
        return self.path[0] in ("args", "kwargs", "locals")

    @property
    def is_local(self) -> bool:
        """Whether it is a variable of a function that runs in parts."""
        return self.path[0] == "locals" and len(self.path) == 2

    @property
    def label(self) -> str:
        """Its name for a message."""
        names = [each for each in self.path[1:] if type(each) is str and each[:1] != "_"]
        return repr(names[-1]) if names else "an argument"


class Equal(NamedTuple):
    """A constant for which any equal one would do."""

    value: Any


class Script:
    def __init__(self) -> None:
        self._constants: dict[Hashable, tuple[str, Any]] = {}

    def text(self, template: str, operands: Iterable[Any]) -> str:
        return template.format(*map(self._operand, operands))

    def _operand(self, value: Any) -> str:
        kind = type(value)
        if kind is Place:
            return str(value.name)
        is_short = kind in (bool, str) or (kind is int and value.bit_length() < 64)
        if value is None or is_short or (kind is float and math.isfinite(value)):
            return repr(value)
        key, constant = (
            ((value_key(value.value),), value.value) if kind is Equal else (id(value), value)
        )
        return self._constants.setdefault(key, (f"c{len(self._constants)}", constant))[0]

    @property
    def key(self) -> tuple[Hashable, ...]:
        return tuple(self._constants)

    def function(
        self, parameters: str, lines: Iterable[str], names: Mapping[str, Any] = {}
    ) -> Callable[..., Any]:
        namespace = {"__name__": __name__, **names, **dict(self._constants.values())}
        source = "\n    ".join([f"def run({parameters}):", *lines])
        exec(compile(source, "<opswitch reads and stores>", "exec"), namespace)
        # The function refers to its globals, so it must not be among them.
        run: Callable[..., Any] = namespace.pop("run")
        return run
