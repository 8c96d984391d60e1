"""Refusing a function that draws random numbers, which a trace would draw once and for all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from opswitch.dispatch.keys import fingerprint
from opswitch.graph.tracing.errors import at_line
from opswitch.registry.table import place_of
from opswitch.runtime.errors import TracingError


def _generators(fn: Callable[..., Any], leaves: Sequence[Any]) -> list[Any]:
    """Those among the arguments, and those that the function's own code names."""
    names = getattr(getattr(fn, "__code__", None), "co_names", ())
    near = [*leaves, *map(getattr(fn, "__globals__", {}).get, names)]
    for cell in getattr(fn, "__closure__", None) or ():
        with suppress(ValueError):  # The name is not bound yet.
            near.append(cell.cell_contents)
    found = [x for x in near if type(x) in (np.random.Generator, np.random.RandomState)]
    return [*found, np.random] if "random" in names else found


def _states(generators: list[Any]) -> object:
    return [
        fingerprint(x.bit_generator.state if type(x) is np.random.Generator else x.get_state(False))
        for x in generators
    ]


@contextmanager
def without_draws(fn: Callable[..., Any], leaves: Sequence[Any]) -> Iterator[None]:
    before = _states(generators := _generators(fn, leaves))
    yield
    if _states(generators) != before:
        raise TracingError(
            "the function draws random numbers, and every call would get the same ones. Pass them "
            f"as an argument, or draw them in an operator with pure=False{at_line(place_of(fn))}"
        )
