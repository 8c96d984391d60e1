"""Refusing a function that draws random numbers, which a trace would draw once and for all."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from opswitch.dispatch import hooks
from opswitch.dispatch.keys import fingerprint
from opswitch.graph.tracing.errors import at_line
from opswitch.registry.table import place_of
from opswitch.runtime.errors import TracingError

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def _names_in(code: CodeType) -> list[str]:
    inner = [each for each in code.co_consts if type(each) is CodeType]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _named_by(fn: FunctionType) -> Iterator[Any]:
    names = _names_in(fn.__code__)
    yield from map(fn.__globals__.get, names)
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # The name is not bound yet.
            yield cell.cell_contents
    if "random" in names:
        yield np.random


def _generators(fn: Callable[..., Any], leaves: Sequence[Any]) -> list[Any]:
    """Those among the arguments, and those that the function and its module's helpers name."""
    found, pending, seen = [], [fn, *leaves], set[int]()
    module = getattr(fn, "__module__", None)
    while pending:
        if id(each := pending.pop()) in seen:
            continue
        seen.add(id(each))
        kind: Any = type(each)
        if kind in _GENERATORS or each is random or each is np.random:
            found.append(each)
        elif kind is FunctionType and each.__module__ == module:
            pending += _named_by(each)
        elif kind is MethodType:
            pending += [each.__func__, *getattr(each.__self__, "__dict__", {}).values()]
        elif kind is partial:
            pending += [each.func, *each.args, *each.keywords.values()]
    return found


def _state(generator: Any) -> object:
    if type(generator) is np.random.Generator:
        return fingerprint(generator.bit_generator.state)
    is_pythons = hasattr(generator, "getstate")
    return generator.getstate() if is_pythons else fingerprint(generator.get_state(False))


def _may_have_drawn(trace: hooks.Trace | None) -> bool:
    """An operator with pure=False may draw while its body is run to find its shapes."""
    ops = (node.op for node in getattr(trace, "nodes", ()))
    return any(not op.pure and (op.derived or op.shape_rule is None) for op in ops)


@contextmanager
def without_draws(fn: Callable[..., Any], leaves: Sequence[Any]) -> Iterator[None]:
    generators = _generators(fn, leaves)
    before = [*map(_state, generators)]
    yield
    if [*map(_state, generators)] != before and not _may_have_drawn(hooks.trace_for(())):
        raise TracingError(
            "the function draws random numbers, and every call would get the same ones. Pass them "
            f"as an argument, or draw them in an operator with pure=False{at_line(place_of(fn))}"
        )
