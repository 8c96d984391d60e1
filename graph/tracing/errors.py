"""The errors of a trace: they name the user's line, and stand even if they are caught."""

import linecache
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from opswitch.dispatch import hooks
from opswitch.graph.tracing.stand_ins import lazy_arguments
from opswitch.runtime.callers import in_users_code, is_users, users_line
from opswitch.runtime.errors import OpswitchError, TracingError
from opswitch.runtime.scoping import Assigned

E = TypeVar("E", bound=Exception)
T = TypeVar("T")

UNFOLLOWED_STORE = (
    "a traced value is stored in an ordinary array that the function did not make. Store it in a "
    "copy, or pass that array as an argument"
)

_AT = "\n  at "

_refusals: ContextVar[list[Exception] | None] = ContextVar("opswitch.refusals", default=None)


class Break(NamedTuple):
    """Why something runs in Python. `source` is the file and line."""

    source: str
    cause: str


def binding(refusal: E) -> E:
    """Make the trace fail even if this error is caught, as the plain call might not raise it."""
    if (refusals := _refusals.get()) is not None:
        if isinstance(refusal, OpswitchError):
            add_line(refusal, users_line())
        refusals.append(refusal)
    return refusal


def refused(cause: str) -> TracingError:
    error = TracingError(cause)
    error.operator = ""  # No operator is to blame.
    return binding(error)


def leave_to_python(cause: str, is_doubtful: bool = False) -> None:
    """A break, where one is allowed, for what a graph could hold but would not do as well.

    A doubtful one comes in the next attempt, unless its line has left `doubtful_lines` by then.
    """
    trace: Any = hooks.trace_for(())
    is_picky = getattr(getattr(trace, "sandbox", None), "is_picky", False)
    # Under a gradient or in a library's call, a break would leave the whole of it to Python.
    if is_picky and hooks.tape_level.get() < trace.level and not lazy_arguments.get():
        if not is_doubtful or users_line() in trace.sandbox.history.unsure_lines:
            raise refused(cause)
        doubtful_lines().add(users_line())


def doubtful_lines() -> set[str]:
    return getattr(getattr(hooks.trace_for(()), "sandbox", None), "doubtful_lines", set())


def first_refusal() -> Exception | None:
    return next(iter(_refusals.get() or ()), None)


def tentative() -> Assigned[list[Exception] | None]:
    """No refusal in this block binds, as the engine has another way if it fails."""
    return Assigned(_refusals, None)


def require_no_refusal() -> None:
    if refusals := _refusals.get():
        raise refusals[0]


def in_engine(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """A call on behalf of the user's code.

    In a graph's trace, an error may be of another class than NumPy's, so no handler may act on it.
    """
    if not in_users_code.get():
        return function(*args, **kwargs)
    try:
        with Assigned(in_users_code, False):
            return function(*args, **kwargs)
    except Exception as error:
        if isinstance(error, TracingError) or hooks.trace_for(()):
            binding(error)
        raise


@contextmanager
def located() -> Iterator[None]:
    refusals: list[Exception] = []
    try:
        with Assigned(_refusals, refusals):
            yield
    except Exception as error:
        # NumPy puts an error of its own in front of ours when it cannot store a value.
        cause = refusals[0] if refusals else error.__cause__
        if not (isinstance(cause, TracingError) and error not in refusals):
            _locate(error)
            raise
        raise _locate(cause.with_traceback(error.__traceback__)) from None
    if refusals:
        raise refusals[0]


def _locate(error: E) -> E:
    if isinstance(error, OpswitchError) and (source := line_of(error)):
        add_line(error, source)
    return error


def line_of(error: BaseException) -> str:
    """The place that its message names, or else the innermost of the user's in its traceback."""
    if isinstance(error, OpswitchError) and _AT in str(error):
        return str(error).partition(_AT)[2].partition(": ")[0]
    places = [each for each in traceback.walk_tb(error.__traceback__) if is_users(each[0])]
    return f"{places[-1][0].f_code.co_filename}:{places[-1][1]}" if places else ""


def cause_of(error: BaseException) -> str:
    """Its message, without the place."""
    text = str(error).partition(_AT)[0]
    return text if isinstance(error, OpswitchError) else f"it raises {type(error).__name__}: {text}"


def add_line(error: OpswitchError, source: str) -> None:
    """Unless the error names a line already, which is then the nearer one."""
    if _AT not in str(error):
        error.args = (f"{error}{at_line(source)}",)


def at_line(source: str) -> str:
    """The end of a message, with the place `source` and the code that stands there."""
    path, _, number = source.rpartition(":")
    code = linecache.getline(path, int(number)).strip() if number.isdigit() else ""
    return f"{_AT}{source}: {code}".removesuffix(": ")
