"""Reading a model's inputs from NumPy's files, and saving its outputs in them without pickles."""

import os
import shutil
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np

from opswitch.formats.files import UnwritableFile
from opswitch.runtime.errors import InvalidOption, InvalidValue
from opswitch.storage import Array
from opswitch.storage.casts import to_dense

_BAD_ARRAY = (ValueError, OverflowError, SyntaxError, TokenError)
# `zipfile` raises RuntimeError for a password or an unknown compression.
_BAD_ARCHIVE = (*_BAD_ARRAY, BadZipFile, zlib.error, EOFError, RuntimeError, MemoryError)


def load_array(file: str) -> Array:
    try:
        # Mapped, so that a header that lies about the size allocates nothing.
        return np.array(np.lib.format.open_memmap(Path(file).expanduser(), mode="r"))
    except _BAD_ARRAY as error:
        raise InvalidValue(
            f"{file} must be one whole array without objects, as numpy.save writes it: {error}"
        ) from None


def load_archive(file: str) -> dict[str, Array]:
    try:
        with ZipFile(Path(file).expanduser()) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
    except _BAD_ARCHIVE as error:
        raise InvalidValue(
            f"{file} must hold whole arrays without objects, as numpy.savez writes them: {error}"
        ) from None


def as_arrays(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """By the names under which they are saved."""
    pairs = [pair for name, output in outputs.items() for pair in _parts(name, output)]
    if len(arrays := dict(pairs)) < len(pairs):
        raise InvalidValue(f"two outputs would have one name, among {[x for x, _ in pairs]}")
    return arrays


def _parts(name: str, output: Any) -> list[tuple[str, Array]]:
    if output is None:
        return []
    if type(output) is not list:
        is_text = output.dtype.hasobject
        return [(name, output.astype(str) if is_text else to_dense(output))]
    if output and not isinstance(output[0], dict):
        return [pair for at, each in enumerate(output) for pair in _parts(f"{name}.{at}", each)]
    values = np.array([[*row.values()] for row in output], np.float32)
    return [(name, values), (f"{name}.labels", np.array([*output[0]] if output else []))]


def save(path: Path, arrays: Mapping[str, Array]) -> None:
    """The file is replaced in one step, so a save that fails leaves the old one whole."""
    as_archive, target = path.suffix.lower() == ".npz", Path(os.path.realpath(path.expanduser()))
    if len(arrays) != 1 and not as_archive:
        raise InvalidOption(f"the model has {len(arrays)} outputs, so --output must end in .npz")
    try:
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
            draft = Path(folder, "draft.npy")
            if as_archive:
                _write_archive(draft, arrays)
            else:
                np.save(draft, next(iter(arrays.values())))
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
    except OSError as error:
        raise UnwritableFile(f"'{path}' cannot be written: {error.strerror or error}") from None


def _write_archive(path: Path, arrays: Mapping[str, Array]) -> None:
    """`numpy.savez` would take an output named `file` for its own parameter."""
    with ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
