"""Refusing a function that draws random numbers, which a trace would draw once and for all."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from opswitch.dispatch import hooks
from opswitch.dispatch.keys import fingerprint
from opswitch.graph.tracing.closures import reached_by
from opswitch.graph.tracing.errors import at_line
from opswitch.registry.table import place_of
from opswitch.runtime.errors import TracingError

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def _is_generator(value: Any) -> bool:
    return type(value) in _GENERATORS or value is random or value is np.random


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
    generators = [value for _, value in reached_by(fn, leaves) if _is_generator(value)]
    before = [*map(_state, generators)]
    yield
    if [*map(_state, generators)] != before and not _may_have_drawn(hooks.trace_for(())):
        raise TracingError(
            "the function draws random numbers, and every call would get the same ones. Pass them "
            f"as an argument, or draw them in an operator with pure=False{at_line(place_of(fn))}"
        )
