"""Putting a model on disk, so that a save that fails leaves the old one whole."""

import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import TensorProto, numpy_helper

from opswitch.formats.files import FilePath, UnwritableFile
from opswitch.formats.onnx import tensors
from opswitch.formats.onnx.tensors import Stored
from opswitch.runtime.errors import InvalidType
from opswitch.storage import Array

# Engines read shapes and other small tensors before they open any other file.
_LEAST_EXTERNAL_BYTES = 1024
# Each tensor in the data file starts on a page, so that it can be mapped.
_ALIGNMENT = 4096


def checked_target(path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InvalidType(f"save_onnx takes the model and then a path, got {path!r:.60}")
    target = Path(os.path.realpath(os.path.expanduser(os.fsdecode(path))))
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise UnwritableFile(f"'{os.fsdecode(path)}' must name a file in a folder that exists")
    return target


def store(stored: Stored, target: Path) -> None:
    """Past 2 GiB the weights go into a second file, with a new name: the old one is in use."""
    model, data_name = stored.model(), f"{target.name}.{secrets.token_hex(4)}.data"
    size = len(stored.skeleton) + sum(each.nbytes + 16 for each in stored.arrays)
    is_split = size > tensors.MAX_FILE_BYTES
    try:
        ours = re.compile(rf"{re.escape(target.name)}\.[0-9a-f]{{8}}\.data")
        stale = [each for each in target.parent.iterdir() if ours.fullmatch(each.name)]
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
            draft, data = Path(folder, target.name), Path(folder, data_name)
            with _durable(data) as file:
                for tensor, _ in tensors.tensors_of(model):
                    if (at := stored.position_of(tensor)) is not None:
                        _fill(tensor, _contents(stored.arrays[at]), file if is_split else None)
            with _durable(draft) as file:
                file.write(model.SerializeToString())
            if target.exists():
                shutil.copymode(target, draft)
            try:
                if is_split:
                    os.replace(data, target.with_name(data_name))
                os.replace(draft, target)
            finally:
                if draft.exists():
                    target.with_name(data_name).unlink(missing_ok=True)
        for each in stale:
            each.unlink(missing_ok=True)
    except OSError as error:
        raise UnwritableFile(f"'{target}' cannot be written: {error.strerror or error}") from error


@contextmanager
def _durable(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _contents(array: Array) -> Any:
    if array.dtype.type.__module__ != "numpy":
        return memoryview(numpy_helper.from_array(array).raw_data)
    return (
        np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data
    )


def _fill(tensor: TensorProto, contents: memoryview, file: BinaryIO | None) -> None:
    del tensor.external_data[:]
    if file is None or len(contents) < _LEAST_EXTERNAL_BYTES:
        tensor.raw_data = bytes(contents)
        return
    offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
    tensor.data_location = TensorProto.EXTERNAL
    place = {
        "location": os.path.basename(file.name),
        "offset": offset,
        "length": file.write(contents),
    }
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
