"""What the readers share: opening a model's files, and taking names from the caller."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO, TypeAlias

from opswitch.runtime.errors import InvalidOption, InvalidType, LimitError, OpswitchError, citing
from opswitch.runtime.memory import format_bytes

FilePath: TypeAlias = str | os.PathLike[str]
Names: TypeAlias = str | Sequence[str] | None


class UnreadableFile(OpswitchError, OSError):
    """The system cannot read the path as a file."""


class MissingFile(UnreadableFile, FileNotFoundError):
    """There is nothing at the path."""


class UnwritableFile(OpswitchError, OSError):
    """The system cannot write a file at the path."""


@contextmanager
def opened(path: FilePath, kind: str, limit: int) -> Iterator[tuple[BinaryIO, int]]:
    """A regular file of at most `limit` bytes, and its size. Errors in the block cite the path."""
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InvalidType(f"the {kind} file must be given as a path, got {path!r:.60}")
    with citing(f"{kind} file '{os.fsdecode(path):.1000}'"):
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise UnreadableFile("it must be a regular file, not a folder, pipe or device")
            if status.st_size > limit:
                raise LimitError(
                    f"it has {format_bytes(status.st_size)}; the limit is {format_bytes(limit)}"
                )
            with open(path, "rb") as file:
                yield file, status.st_size
        except OpswitchError:
            raise
        except FileNotFoundError:
            raise MissingFile("there is no such file") from None
        except OSError as error:
            raise UnreadableFile(f"it cannot be read: {error.strerror}") from None


def listed_names(argument: str, given: Names) -> Sequence[str] | None:
    if given is None:
        return None
    names = (given,) if isinstance(given, str) else given
    if not (isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names)):
        raise InvalidOption(f"{argument!r} must be a name or a list of names, got {given!r:.60}")
    return names
