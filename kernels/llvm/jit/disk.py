"""The folder in which compiled kernels outlive their process.

An entry is a digest of its key and its code, and then that code. It appears by a rename, so
processes need no lock. Whatever goes wrong here, the kernel is compiled as if there were no folder.
"""

import hashlib
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

VARIABLE = "OPSWITCH_CACHE_DIR"
MAX_BYTES = 64 << 20

# The folder may hold the user's own files too, so only entries and their drafts are ever removed.
_OURS = re.compile(r"[0-9a-f]{64}\.kernel(\.[0-9a-f]{16})?")
_DIGEST_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096
# A process measures the folder at its first write, and again when it has written this share.
_UNMEASURED_SHARE = 1 / 16
# An entry's time says when it was last used, to within this many seconds.
_RECENT = 3600

_room_left: dict[Path, float] = {}


class Usage(NamedTuple):
    """`reason` says why the folder is not used, if it is not."""

    folder: str
    kernels: int
    bytes: int
    reason: str | None


class _Entry(NamedTuple):
    used: float
    size: int
    name: str


def folder() -> Path:
    if given := os.environ.get(VARIABLE, "").strip():
        return Path(os.path.expanduser(given)).absolute()
    import platformdirs

    with suppress(RuntimeError):
        # Without a home, the path would start with a folder named "~" in the working directory.
        if (usual := Path(platformdirs.user_cache_dir("opswitch", appauthor=False))).is_absolute():
            return usual
    raise OSError(f"this user has no home folder; set {VARIABLE}")


def read(key: str) -> bytes | None:
    """The code that `write` was given for this key, or None."""
    with (
        suppress(OSError),
        _opened(folder()) as directory,
        open(f"{key}.kernel", "rb", opener=partial(_open_in, directory)) as file,
    ):
        status = os.fstat(file.fileno())
        _require_private(status)
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
            return None
        digest, code = file.read(_DIGEST_BYTES), file.read()
        if digest != _digest(key, code):
            return None
        if time.time() - status.st_mtime > _RECENT:
            with suppress(OSError):
                os.utime(file.fileno())
        return code
    return None


def write(key: str, code: bytes) -> None:
    name = f"{key}.kernel"
    draft = f"{name}.{os.urandom(8).hex()}"
    with suppress(OSError):
        path = folder()
        path.mkdir(0o700, parents=True, exist_ok=True)
        with _opened(path) as directory:
            _make_room(path, directory, _on_disk(_DIGEST_BYTES + len(code)))
            try:
                with open(draft, "xb", opener=partial(_open_in, directory)) as file:
                    file.write(_digest(key, code) + code)
                os.replace(draft, name, src_dir_fd=directory, dst_dir_fd=directory)
            except BaseException:
                with suppress(OSError):
                    os.unlink(draft, dir_fd=directory)
                raise


def usage() -> Usage:
    path, entries, reason = "", [], None
    try:
        path = str(folder())
        with suppress(FileNotFoundError), _opened(Path(path)) as directory:
            entries = _entries(directory)
    except OSError as error:
        reason = error.strerror or str(error)
    return Usage(path, len(entries), sum(each.size for each in entries), reason)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    """All goes through this descriptor, so the folder that was checked is the one that is used."""
    if not hasattr(os, "geteuid"):
        raise OSError("this system does not say who can write to it")
    directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _require_private(os.fstat(directory))
        yield directory
    finally:
        os.close(directory)


def _require_private(status: os.stat_result) -> None:
    if status.st_uid != os.geteuid():
        raise PermissionError("it belongs to another user")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError("others can write to it")


def _open_in(directory: int, name: str, flags: int) -> int:
    """It follows no link, and does not wait on a pipe."""
    return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=directory)


def _on_disk(size: int) -> int:
    return size + -size % _BLOCK_BYTES


def _entries(directory: int) -> list[_Entry]:
    found = []
    for name in filter(_OURS.fullmatch, os.listdir(directory)):
        # Another process may have removed it meanwhile.
        with suppress(FileNotFoundError):
            status = os.lstat(name, dir_fd=directory)
            found.append(_Entry(status.st_mtime, _on_disk(status.st_size), name))
    return found


def _make_room(path: Path, directory: int, size: int) -> None:
    """Remove the entries that were used longest ago, until this one and the next few fit."""
    if _room_left.get(path, 0) < size:
        room, entries = max(MAX_BYTES * _UNMEASURED_SHARE, size), sorted(_entries(directory))
        excess = sum(each.size for each in entries) + room - MAX_BYTES
        for each in entries:
            if excess <= 0:
                break
            with suppress(OSError):
                os.unlink(each.name, dir_fd=directory)
            excess -= each.size
        _room_left[path] = room
    _room_left[path] -= size
