"""Pickling a compiled function with the data that it would read now.

Pickle sends a function by name, so the receiver's would read the receiver's globals. The values
that it and its helpers name therefore go along, and the receiver runs copies that see those.
"""

import dis
import sys
from collections.abc import Callable
from functools import lru_cache
from types import FunctionType
from typing import Any

from opswitch.dispatch.keys import value_key
from opswitch.graph.compile.environment import data_of, with_data
from opswitch.graph.syntax.source import codes_in
from opswitch.graph.tracing.arguments import Mode
from opswitch.graph.tracing.function import TracedFunction
from opswitch.graph.tracing.sandbox.script import Path
from opswitch.storage.constants import array_of, handle_of


def reduced(
    compiled: Any, function: TracedFunction, options: tuple[Any, ...]
) -> str | tuple[Any, ...]:
    data = data_of(function.fn)
    name = vars(compiled).get("__qualname__", "")
    is_named = (
        _under_name(compiled.__module__, name) is compiled and compiled.__module__ != "__main__"
    )
    owned = {path: handle_of(array) for path, array in function.history.owned.items()}
    # By name, the receiver compiles it once however often it is sent.
    if is_named and not (data or owned):
        return str(name)
    fn = vars(compiled).get("_sent_as", function.fn)
    # As a decorator, `compile` has taken the name by which pickle would look up the function.
    owner = _under_name(getattr(fn, "__module__", ""), getattr(fn, "__qualname__", ""))
    if getattr(getattr(owner, "_function", None), "fn", None) is fn:
        fn = _Carried(owner._carrier)
    return _received, (type(compiled), fn, data, function.mode, owned, options)


def _under_name(module: str, name: str) -> Any:
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


class _Carried:
    def __init__(self, carrier: Callable[[], Any]) -> None:
        self.carrier = carrier


def carrier_for(fn: Any) -> Callable[[], Any]:
    """Pickle sends its name, and cloudpickle the function that it holds."""

    def carrier() -> Any:
        return fn

    carrier.__module__ = getattr(fn, "__module__", __name__)
    carrier.__qualname__ = f"{getattr(fn, '__qualname__', '')}._carrier"
    return carrier


def _received(
    kind: Any, fn: Any, data: dict[Path, Any], mode: Mode, owned: dict[Path, Any], options: Any
) -> Any:
    fn = fn.carrier() if type(fn) is _Carried else fn
    is_fixed = all(type(x) in (int, float, bool, str, type(None)) for x in data.values())
    if is_fixed and type(fn) is FunctionType and not (owned or any(options) or _stores(fn)):
        fixed: Any = tuple((at, value_key(x), x) for at, x in data.items())
        return _shared(kind, fn, fixed, mode)
    return _rebuilt(kind, fn, data, mode, owned, options)


def _stores(fn: FunctionType) -> bool:
    steps = (each for code in codes_in(fn.__code__) for each in dis.get_instructions(code))
    return any(each.opname in ("STORE_GLOBAL", "STORE_DEREF") for each in steps)


@lru_cache(maxsize=32)
def _shared(kind: Any, fn: FunctionType, data: tuple[Any, ...], mode: Mode) -> Any:
    """A pool sends the function with each task, and its traces should serve them all."""
    return _rebuilt(kind, fn, {at: each for at, _, each in data}, mode, {}, ())


def _rebuilt(
    kind: Any, fn: Any, data: dict[Path, Any], mode: Mode, owned: dict[Path, Any], options: Any
) -> Any:
    function = TracedFunction(with_data(fn, data), mode)
    function.history.owned = {path: array_of(each) for path, each in owned.items()}
    made = kind(function, *options)
    made._sent_as = fn
    return made
