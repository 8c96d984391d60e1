"""Finding the place in the user's code from which the engine was called."""

import sys
from types import FrameType


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_users(frame: FrameType) -> bool:
    """NumPy and SciPy hand a traced value's calls on to the engine, so they are not the user."""
    return package_of(frame) not in ("opswitch", "numpy", "scipy", "contextlib", "copy")


def users_line() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown place"
