"""What a function reads from outside its arguments."""

import dis
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from opswitch.graph.tracing.captures import same_contents
from opswitch.storage.constants import is_constant


class Variable(NamedTuple):
    """A global, a cell or an attribute, with the value that it had when it was found."""

    read: Callable[[], Any]
    value: Any


@lru_cache(maxsize=1024)
def _names(code: CodeType, *instructions: str) -> frozenset[str]:
    """Those to which these instructions refer, in the code and the functions defined in it."""
    inner = [_names(each, *instructions) for each in code.co_consts if type(each) is CodeType]
    own = (each.argval for each in dis.get_instructions(code) if each.opname in instructions)
    return frozenset(own).union(*inner)


def _contents(cell: CellType) -> Any:
    with suppress(ValueError):  # The name is not bound yet.
        return cell.cell_contents


def _variables(fn: FunctionType) -> Iterator[Variable]:
    used = _names(fn.__code__, "LOAD_GLOBAL")
    assigned = _names(fn.__code__, "STORE_GLOBAL", "STORE_DEREF")
    readers = {name: partial(fn.__globals__.get, name) for name in used & fn.__globals__.keys()}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        readers[name] = partial(_contents, cell)
    for name, read in readers.items():
        # What the function itself assigns to, such as a count of its calls, is its own effect.
        yield _fixed(read()) if name in assigned else Variable(read, read())
    if "random" in _names(fn.__code__, "LOAD_ATTR", "LOAD_METHOD"):
        yield _fixed(np.random)


def _fixed(value: Any) -> Variable:
    return Variable(lambda: value, value)


def reached_by(fn: Callable[..., Any], arguments: Sequence[Any] = ()) -> Iterator[Variable]:
    """The arguments, and what the function and its module's helpers name."""
    pending, seen = [*map(_fixed, (fn, *arguments))], set[int]()
    module = getattr(fn, "__module__", None)
    while pending:
        yield (variable := pending.pop())
        if id(each := variable.value) in seen:
            continue
        seen.add(id(each))
        if type(each) is FunctionType and each.__module__ == module:
            pending += _variables(each)
        elif type(each) is MethodType:
            pending += map(
                _fixed, [each.__func__, *getattr(each.__self__, "__dict__", {}).values()]
            )
        elif type(each) is partial:
            pending += map(_fixed, [each.func, *each.args, *each.keywords.values()])


class Closure:
    """The variables that a function reads, and the contents of the arrays among them, as of now."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._variables = list(reached_by(fn))
        self._arrays = [
            (value, value.copy(order="K"))
            for _, value in self._variables
            if type(value) is np.ndarray and not (is_constant(value) or value.dtype.hasobject)
        ]

    def has_changed(self) -> bool:
        for read, value in self._variables:
            if read() is not value:
                return True
        return not all(same_contents(*pair) for pair in self._arrays)
