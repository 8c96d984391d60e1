"""Making the errors of a trace name the user's line."""

import linecache
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from opswitch.runtime.callers import is_users, users_line
from opswitch.runtime.errors import OpswitchError, TracingError
from opswitch.runtime.scoping import Assigned

ORDINARY_ARRAY = (
    "Make the array that receives it from a traced one, with np.zeros_like(x, shape=..., "
    "dtype=...) or x.copy(), or pass that array as an argument"
)

_AT = "\n  at "

_refusals: ContextVar[list[TracingError] | None] = ContextVar("opswitch.refusals", default=None)


def binding(refusal: TracingError) -> TracingError:
    """Make the trace fail even if this error is caught, as the plain call would not raise it."""
    if (refusals := _refusals.get()) is not None:
        add_line(refusal, users_line())
        refusals.append(refusal)
    return refusal


@contextmanager
def located() -> Iterator[None]:
    refusals: list[TracingError] = []
    try:
        with Assigned(_refusals, refusals):
            yield
    except OpswitchError as error:
        _locate(error)
        raise
    except Exception as error:
        # NumPy puts an error of its own in front of ours when it cannot store a value.
        cause = refusals[-1] if refusals else error.__cause__
        if not isinstance(cause, TracingError):
            raise
        raise _locate(cause.with_traceback(error.__traceback__)) from None
    if refusals:
        raise refusals[0]


def _locate(error: OpswitchError) -> OpswitchError:
    places = [each for each in traceback.walk_tb(error.__traceback__) if is_users(each[0])]
    if places:
        frame, number = places[-1]
        add_line(error, f"{frame.f_code.co_filename}:{number}")
    return error


def add_line(error: OpswitchError, source: str) -> None:
    """Unless the error names a line already, which is then the nearer one."""
    if _AT not in str(error):
        error.args = (f"{error}{at_line(source)}",)


def at_line(source: str) -> str:
    """The end of a message, with the place `source` and the code that stands there."""
    path, _, number = source.rpartition(":")
    code = linecache.getline(path, int(number)).strip() if number.isdigit() else ""
    return f"{_AT}{source}: {code}".removesuffix(": ")
