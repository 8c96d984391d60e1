"""Telling the user's code from the engine's and from that of libraries."""

import site
import sys
import sysconfig
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from types import FrameType, FunctionType
from typing import Any

#: Set while a traced function's own code runs, and cleared while the engine serves it. Stand-ins
#: then pass for what they stand for, and whatever is learnt of a free length leaves a guard.
in_users_code: ContextVar[bool] = ContextVar("opswitch.in_users_code", default=False)

_CALL = (lambda function, /, *args, **kwargs: function(*args, **kwargs)).__code__


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


@cache
def _library_folders() -> tuple[str, ...]:
    return (
        "<frozen",
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )


def is_installed(path: str) -> bool:
    """Whether this file belongs to Python or to a package that was installed."""
    return path.startswith(_library_folders())


def is_users(frame: FrameType) -> bool:
    """NumPy, SciPy, PyTorch and Python's own modules only hand calls on to the engine."""
    package = package_of(frame.f_globals.get("__name__"))
    is_pythons = package in sys.stdlib_module_names and is_installed(frame.f_code.co_filename)
    return not (is_pythons or package in ("opswitch", "numpy", "scipy", "torch"))


def _users_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(2)
    while frame and not is_users(frame):
        frame = frame.f_back
    return frame


def users_line() -> str:
    frame = _users_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown place"


def from_users_line(function: Callable[..., Any]) -> Callable[..., Any]:
    """A call of it seems to come from the user's line, as a warning or a log record should."""
    if (frame := _users_frame()) is None:
        return function
    place = frame.f_code
    code = _CALL.replace(
        co_filename=place.co_filename, co_name=place.co_name, co_firstlineno=frame.f_lineno
    )
    # A sandbox's globals stand for the real ones, where a warning is noted as given.
    namespace = getattr(frame.f_globals, "stands_for", frame.f_globals)
    return partial(FunctionType(code, namespace), function)
