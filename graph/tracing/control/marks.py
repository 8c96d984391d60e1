"""What a marked function calls. Outside the trace of a graph, each mark does as Python would."""

import builtins
import itertools
import operator
from collections.abc import Iterable
from functools import partial
from types import FunctionType
from typing import Any

from opswitch.dispatch import hooks
from opswitch.graph.syntax.marking import Site
from opswitch.graph.tracing.control import counting
from opswitch.graph.tracing.control.candidates import Control, Run
from opswitch.graph.tracing.errors import in_engine
from opswitch.graph.tracing.lowering import numbers
from opswitch.graph.tracing.lowering.numbers import is_run_time, kinds_of
from opswitch.graph.tracing.scalars import Lowered
from opswitch.runtime.callers import in_users_code


def _control() -> Control | None:
    """A function that has left the trace, or that NumPy calls on real arrays, runs as written."""
    return getattr(hooks.trace_for(()), "control", None) if in_users_code.get() else None


def _is_unknown(value: Any) -> bool:
    return kinds_of(value) is not None and (isinstance(value, Lowered) or is_run_time(value))


def _converted(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    control = _control()
    is_traced = len(args) == 1 and not kwargs and _is_unknown(args[0])
    if control and is_traced and (control.tracer.explorations or is_run_time(args[0])):
        return numbers.calculated(function, *args)
    return function(*args, **kwargs)


def _extreme(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) < 2 or not (all(map(kinds_of, args)) and any(map(_is_unknown, args))):
        return function(*args, **kwargs)
    best, *others = args
    for each in others:
        is_better = (operator.gt if function is max else operator.lt)(each, best)
        if _is_unknown(is_better):
            best = in_engine(numbers.chosen, is_better, each, best)
        elif is_better:
            best = each
    return best


class Hooks:
    """What the marks in a function call."""

    @staticmethod
    def enter(site: Site, holder: FunctionType, iterable: Any) -> Iterable[Run]:
        if control := _control():
            return control.runs(site, holder, iterable)
        return [Run(None, site, itertools.repeat(None) if site.kind == "while" else iterable)]

    @staticmethod
    def counting(function: Any) -> Any:
        return partial(counting.counting, function) if _control() else function

    @staticmethod
    def built_in(function: Any) -> Any:
        if function is float or function is int:
            return partial(_converted, function)
        is_extreme = function is builtins.min or function is builtins.max
        return partial(_extreme, function) if is_extreme and _control() else function

    @staticmethod
    def raising() -> None:
        if control := _control():
            control.raising()
