"""`load_onnx` and `save_onnx`. They import `onnx` on first use, as that takes longer than we do."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opswitch.formats.files import FilePath, listed_names
from opswitch.graph.compile.compiled import Compiled, as_model
from opswitch.graph.tuning.tuner import Tune
from opswitch.runtime.errors import InvalidType, citing

if TYPE_CHECKING:
    from onnx import ModelProto


def load_onnx(
    model: "FilePath | bytes | bytearray | memoryview | ModelProto",
    *,
    outputs: str | Sequence[str] | None = None,
    tune: Tune = False,
) -> Compiled:
    """Load an ONNX model as a compiled function. It takes its inputs by name or by position.

    model: the path of an `.onnx` file, its contents, or a `ModelProto`.
    outputs: the names of the values to return in place of the model's own outputs.
    tune: as for `compile`.

    A node in a domain other than the standard's runs the registered operator of its name.
    """
    from onnx import ModelProto

    from opswitch.formats.onnx import tensors
    from opswitch.formats.onnx.reader.model import Model

    names = listed_names("outputs", outputs) or ()
    source, place = "an ONNX model", "the ONNX model"
    if isinstance(model, ModelProto):
        (copy := ModelProto()).CopyFrom(model)
        with citing(place):
            stored = tensors.split(copy, None)
    elif isinstance(model, bytes | bytearray | memoryview):
        with citing(place):
            stored = tensors.split(tensors.parsed(bytes(model)), None)
    elif isinstance(model, str | os.PathLike):
        source = os.path.expanduser(os.fsdecode(model))
        stored, place = tensors.read(source), f"ONNX file '{source}'"
    else:
        raise InvalidType(
            f"load_onnx takes a path, bytes or a ModelProto, got {type(model).__name__}"
        )
    with citing(place):
        return as_model(Model(stored, source, names, tune), tune)


def save_onnx(model: Compiled, path: FilePath, /, *examples: Any, **named: Any) -> None:
    """Write a compiled function, a loaded model or a quantized one to an ONNX file.

    Give an example for each argument, as in a call: an array, or a `Spec` in whose shape a string
    names a free length. Any other argument, such as a number, is fixed at its value.
    """
    from opswitch.formats.onnx.writer.saving import save

    save(model, path, examples, named)
