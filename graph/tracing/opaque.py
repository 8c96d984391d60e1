"""Refusing the objects that `trees` cannot open, where that would give a wrong answer."""

import gc
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from opswitch.dispatch.hooks import Trace
from opswitch.graph.tracing import trees
from opswitch.graph.tracing.errors import at_line
from opswitch.graph.tracing.scalars import Lowered, Number
from opswitch.registry.table import place_of
from opswitch.runtime.errors import TracingError

# Enough for a closure, a generator or a view of a dict, and short of walking the whole heap.
_DEPTH = 4
_CURE = "a tuple, list, dict, dataclass or other plain object"


def _reachable(value: object) -> Iterator[Any]:
    level = [value]
    for _ in range(_DEPTH):
        below: list[Any] = []
        for each in level:
            if type(each) is FunctionType:
                below += [*(each.__closure__ or ()), each.__defaults__]
            elif not issubclass(type(each), type | ModuleType | Lowered | Number):
                below += gc.get_referents(each)
        yield from below
        level = list({id(each): each for each in below}.values())


def require_no_stand_ins(
    results: Iterable[Any], fn: Callable[..., Any], recorder: Trace | None = None
) -> None:
    """With a `recorder`, only its values count. A number that is found is baked in."""
    for result in results:
        for each in _reachable(result):
            if type(each) is Number:
                each.bake_in()
            elif issubclass(type(each), Lowered) and recorder in (None, vars(each).get("recorder")):
                raise TracingError(
                    f"the function gives a {type(result).__name__} that holds a traced value, "
                    f"which cannot be filled in. Give its arrays in {_CURE}{at_line(place_of(fn))}"
                )


def require_readable(arguments: Iterable[Any], fn: Callable[..., Any]) -> None:
    """A copy of an object would run its finalizer, so a trace could not see its arrays change."""
    for each in arguments:
        has_finalizer = type(getattr(type(each), "__del__", None)) is FunctionType
        if has_finalizer and any(type(x) is np.ndarray for x in trees.contents(each)[0].values()):
            raise TracingError(
                f"the arrays of a {type(each).__name__} cannot be followed, as its class has "
                f"__del__. Pass them alone or in {_CURE}{at_line(place_of(fn))}"
            )
