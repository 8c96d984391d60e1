"""A name for a kernel's code, which is the same in every process that would generate that code."""

import hashlib
import os
import platform
import sys
import time
from collections.abc import Iterator
from functools import cache
from numbers import Integral
from typing import Any

import attrs
import numpy as np

import opswitch.operators
from opswitch.kernels import llvm as generator
from opswitch.kernels.llvm.jit.library import llvm

_IMPORTED_AT = time.time()


def key_of(kernel: object, cpu: str) -> str | None:
    """None if the generator's source cannot be read, as in a frozen program."""
    if not (source := _source_digest()):
        return None
    import llvmlite

    # An llvmlite comes with one LLVM. NumPy chooses dtypes, and Python lays out an ndarray's head.
    versions = llvmlite.__version__, np.__version__, object.__basicsize__
    target = sys.platform, platform.machine(), cpu, llvm().model, llvm().register_bytes
    return hashlib.sha256(_spelled((source, versions, target, kernel)).encode()).hexdigest()


def is_source_as_imported() -> bool:
    """After an upgrade under a running process, the files no longer say what that generates."""
    try:
        return not any(_IMPORTED_AT < os.stat(path).st_mtime <= time.time() for path in _sources())
    except OSError:
        return False


def _spelled(part: Any) -> str:
    """Unlike `repr` and `pickle`, it gives every field, and depends on no object's identity."""
    if part is None or isinstance(part, str):
        return repr(part)
    if isinstance(part, int | Integral | np.bool_):
        return str(int(part))
    if isinstance(part, tuple):
        return f"{type(part).__name__}({','.join(map(_spelled, part))})"
    if isinstance(part, np.dtype):
        return part.str
    if attrs.has(kind := type(part)):
        return kind.__name__ + _spelled(attrs.astuple(part, recurse=False))
    # No two of the functions that a kernel can be generated for share a name.
    return str(part.__name__)


def _sources() -> Iterator[str]:
    """The generator's files, and the operators', which say what a `Loop` means."""
    for root in (*generator.__path__, *opswitch.operators.__path__):
        for parent, folders, names in os.walk(root):
            folders[:] = sorted(set(folders) - {"__pycache__"})
            yield from (os.path.join(parent, x) for x in sorted(names) if x.endswith(".py"))


@cache
def _source_digest() -> str | None:
    digest, paths = hashlib.sha256(), [*_sources()]
    try:
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                digest.update(file.read() + b"\0")
    except OSError:
        return None
    return digest.hexdigest() if paths else None
