"""Calling a user's function from the engine, in whichever sandbox suits the trace."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from opswitch.dispatch import hooks
from opswitch.graph.tracing.known import traced_among
from opswitch.graph.tracing.sandbox import library
from opswitch.graph.tracing.sandbox.guarded import GuardedSandbox, as_users_code
from opswitch.graph.tracing.sandbox.live import LiveSandbox
from opswitch.graph.tracing.sandbox.script import Place
from opswitch.runtime.callers import in_users_code, package_of
from opswitch.runtime.scoping import Assigned


def package_of_function(function: Any) -> str:
    """A transform's result counts as the function that the transform was given."""
    function, args, _ = library.unbound(function)
    if args and type(function) is FunctionType and library.takes_stand_ins(function):
        return package_of_function(args[0])
    return package_of(getattr(function, "__module__", None))


def graphs_sandbox() -> GuardedSandbox | None:
    return getattr(hooks.trace_for(()), "sandbox", None)


def followed(function: Callable[..., Any]) -> Callable[..., Any]:
    """An operator's body or rule, for a call whose arrays may be traced."""
    if library.is_engines(function):
        return function
    if sandbox := graphs_sandbox():
        return sandbox.followed(function)
    return lambda *args, **kwargs: (
        partial(call_live, function) if traced_among(args, {}) else function
    )(*args, **kwargs)


def call_traced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A function that the user has handed to a transform, with the arguments that it passes on."""
    if library.is_part_of_the_engine(function):
        return function(*args, **kwargs)
    if (sandbox := graphs_sandbox()) is None:
        return call_live(function, *args, **kwargs)
    return as_users_code(sandbox.inside(function), *args, **kwargs)


def call_live(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    sandbox = LiveSandbox(package_of_function(function))
    try:
        with Assigned(in_users_code, False):
            inside, given = sandbox.enter(Place(function)), [sandbox.enter(Place(x)) for x in args]
            named = {name: sandbox.enter(Place(each)) for name, each in kwargs.items()}
            try:
                return sandbox.exported(as_users_code(inside, *given, **named))
            finally:
                sandbox.store()
    finally:
        sandbox.close()
