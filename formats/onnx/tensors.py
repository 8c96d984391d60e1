"""Reading an ONNX file, and the tensors in it and beside it."""

import math
import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, helper, numpy_helper

from opswitch.formats.files import FilePath, opened
from opswitch.formats.onnx import annotations
from opswitch.runtime.errors import InvalidValue, OpswitchError, citing
from opswitch.storage import Array, Spec
from opswitch.storage.casts import constant
from opswitch.storage.constants import array_of, handle_of
from opswitch.storage.spec import checked_shape, require_memory

#: Protocol buffers hold no more.
MAX_FILE_BYTES = 2**31 - 1
_POSITION = "opswitch.position"
_CONTENTS = ("raw", "float", "double", "int32", "int64", "uint64", "external")


class Stored(NamedTuple):
    """A model whose weights are kept apart, so that each is in memory once.

    In the `skeleton`, which is a serialized model, each weight only has its position in `arrays`.
    """

    skeleton: bytes
    arrays: list[Array]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.skeleton, [*map(handle_of, self.arrays)])

    def model(self) -> ModelProto:
        return ModelProto.FromString(self.skeleton)

    def position_of(self, tensor: TensorProto) -> int | None:
        entries = tensor.external_data
        return int(entries[0].value) if entries and entries[0].key == _POSITION else None

    def array(self, tensor: TensorProto) -> Array:
        at = self.position_of(tensor)
        return frozen(_decoded(tensor)) if at is None else self.arrays[at]

    def densified(self, sparse: onnx.SparseTensorProto) -> Array:
        values, places = self.array(sparse.values), self.array(sparse.indices)
        require_memory(Spec(tuple(sparse.dims), values.dtype))
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        try:
            (dense.flat if places.ndim == 1 else dense)[tuple(np.atleast_2d(places.T))] = values
        except (IndexError, ValueError) as error:
            raise InvalidValue(f"the sparse tensor {sparse.values.name!r}: {error}") from None
        return frozen(dense)


def _restored(skeleton: bytes, handles: list[Any]) -> Stored:
    return Stored(skeleton, [*map(array_of, handles)])


def placeholder(tensor: TensorProto, position: int) -> None:
    """Leave only the position of the tensor's contents in it."""
    for kind in _CONTENTS:
        tensor.ClearField(f"{kind}_data")
    tensor.ClearField("data_location")
    tensor.external_data.add(key=_POSITION, value=str(position))


def read(path: FilePath) -> Stored:
    with opened(path, "ONNX", MAX_FILE_BYTES) as (file, _):
        return split(parsed(file.read()), Path(os.fsdecode(path)))


def parsed(contents: bytes) -> ModelProto:
    try:
        return ModelProto.FromString(contents)
    except DecodeError:
        is_pointer = contents.startswith(b"version https://git-lfs.")
        cause = "a Git LFS pointer; fetch the model itself" if is_pointer else None
        raise InvalidValue(f"it is {cause or 'truncated, or is no ONNX model'}") from None


def split(model: ModelProto, path: Path | None) -> Stored:
    """Take the weights out of `model`."""
    if not model.HasField("graph") or not model.graph.output:
        raise InvalidValue("it has no graph with outputs, so it is empty or is no ONNX model")
    if not model.opset_import:
        raise InvalidValue("it names no opset, so it is truncated or is no ONNX model")
    annotations.check_version(model)
    annotations.forget_if_edited(model)
    arrays = []
    for tensor, is_weight in tensors_of(model):
        with citing(f"tensor {tensor.name!r:.200}"):
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.data_location = TensorProto.DEFAULT
                contents: bytes | None = _external_bytes(tensor, path)
            else:
                contents = None
            del tensor.external_data[:]
            if is_weight and tensor.data_type != TensorProto.STRING:
                arrays.append(frozen(_decoded(tensor, contents)))
                placeholder(tensor, len(arrays) - 1)
            elif contents is not None:
                tensor.raw_data = contents
    return Stored(model.SerializeToString(), arrays)


def tensors_of(model: ModelProto) -> Iterator[tuple[TensorProto, bool]]:
    """Each tensor, and whether it is an initializer or the value of a Constant."""
    graphs = [model.graph]
    outermost = [*model.graph.node, *(node for each in model.functions for node in each.node)]
    for node in chain.from_iterable(map(annotations.with_inner_nodes, outermost)):
        graphs += [each.g for each in node.attribute if each.HasField("g")]
        yield from ((x.t, node.op_type == "Constant") for x in node.attribute if x.HasField("t"))
    for graph in graphs:
        yield from ((tensor, True) for tensor in graph.initializer)
        for sparse in graph.sparse_initializer:
            yield from ((sparse.values, True), (sparse.indices, True))


def frozen(array: Array) -> Array:
    """Strings and the narrow types stay as they are, for the few nodes that can read them."""
    is_number = array.dtype.type.__module__ == "numpy" and array.dtype.kind in "biufc"
    result: Array = constant(array) if is_number else array
    return result


def _decoded(tensor: TensorProto, contents: bytes | None = None) -> Array:
    shape = checked_shape(tuple(tensor.dims))
    try:
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        require_memory(Spec((math.prod(shape), dtype.itemsize), np.uint8))
        if contents is not None and dtype.type.__module__ == "numpy" and dtype.kind != "O":
            return np.frombuffer(contents, dtype.newbyteorder("<")).reshape(shape)
        if contents is not None:
            tensor.raw_data = contents
        return numpy_helper.to_array(tensor)
    except OpswitchError:
        raise
    except (KeyError, TypeError, ValueError, IndexError, OverflowError) as error:
        raise InvalidValue(
            f"its contents do not fit its element type, {tensor.data_type}, and its shape, "
            f"{shape}: {error}"
        ) from None


def _external_bytes(tensor: TensorProto, model: Path | None) -> bytes:
    if model is None:
        raise InvalidValue("its data is in another file; give load_onnx the model's path")
    entries = {entry.key: entry.value for entry in tensor.external_data}
    with opened(_inside(model, entries.get("location", "")), "external data", 2**63) as found:
        file, size = found
        numbers = entries.get("offset", "0"), entries.get("length", "0")
        if not all(type(x) is str and x.isascii() and x.isdigit() and len(x) < 20 for x in numbers):
            raise InvalidValue(f"the offset and length must be whole numbers, got {numbers}")
        offset, length = int(numbers[0]), int(numbers[1]) or _byte_count(tensor)
        if offset + length > size:
            raise InvalidValue(
                f"it is truncated: it has {size} bytes, of {offset + length} or more"
            )
        file.seek(offset)
        return file.read(length)


def _byte_count(tensor: TensorProto) -> int:
    """Elements of less than a byte are packed, and their types' names give their bits."""
    if tensor.data_type not in helper.get_all_tensor_dtypes():
        raise InvalidValue(f"its element type, {tensor.data_type}, is unknown")
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    named = re.search(r"\d+", dtype.name)
    bits = int(named[0]) if named else 8 * dtype.itemsize
    return (math.prod(checked_shape(tuple(tensor.dims))) * bits + 7) // 8


def _inside(model: Path, location: Any) -> Path:
    """The file that `location` names, if it lies in the model's folder.

    A hub's cache keeps both files as links into one folder of blobs. So a link may also lead to the
    folder in which the model's own file really lies.
    """
    if type(location) is not str or not location or "\0" in location:
        raise InvalidValue(f"its external data must have a location, got {location!r:.200}")
    # Exporters on Windows write backslashes.
    relative, real = Path(location.replace("\\", "/")), Path(os.path.realpath(model))
    folders = Path(os.path.realpath(model.parent)), real.parent
    paths = [folder / relative for folder in folders]
    path = next(filter(os.path.lexists, paths), paths[0])
    leaves = relative.is_absolute() or os.path.normpath(relative).split(os.sep)[0] == ".."
    if leaves or not any(map(Path(os.path.realpath(path)).is_relative_to, folders)):
        raise InvalidValue(f"its external data, {location!r:.200}, lies outside the model's folder")
    return path
