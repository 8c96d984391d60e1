"""What a loaded model shows of its file: `model.inputs`, `model.outputs` and `model.metadata`."""

from contextlib import suppress
from typing import NamedTuple

from onnx import ModelProto

from opswitch.formats.onnx.reader.declared import Declared
from opswitch.operators.define.checks import DType
from opswitch.runtime.errors import InvalidType


class Port(NamedTuple):
    """An input or an output. What the file leaves open is None, and so is a dtype that NumPy lacks.

    dtype: that of its elements, or of a dict's values. Strings are objects.
    shape: a string in it names a free length.
    kind: "array", "dict", "list of arrays" or "list of dicts".
    """

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None
    kind: str = "array"
    is_optional: bool = False

    def __repr__(self) -> str:
        lengths = ", ".join(str(each or "any") for each in self.shape or ())
        element = "unknown" if self.dtype is None else "str" if self.dtype.hasobject else self.dtype
        array = f"{element}{'' if self.shape is None else f'[{lengths}]'}"
        whole = array if self.kind == "array" else f"{self.kind} of {array}"
        return f"<{self.name!r}: {'optional ' * self.is_optional}{whole}>"


class Metadata(NamedTuple):
    """`properties` are the file's `metadata_props`. The standard's opset has the domain ""."""

    producer: str
    producer_version: str
    graph_name: str
    description: str
    domain: str
    version: int
    opsets: dict[str, int]
    properties: dict[str, str]


class Interface(NamedTuple):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    metadata: Metadata


def port_of(declared: Declared) -> Port:
    dtype, item = None, "dict" if declared.is_map else "array"
    with suppress(InvalidType):
        dtype = declared.dtype
    shape = None if declared.shape is None else tuple(each or None for each in declared.shape)
    kind = f"list of {item}s" if declared.is_sequence else item
    return Port(declared.name, dtype, shape, kind, declared.is_optional)


def metadata_of(model: ModelProto) -> Metadata:
    return Metadata(
        model.producer_name,
        model.producer_version,
        model.graph.name,
        model.doc_string or model.graph.doc_string,
        model.domain,
        model.model_version,
        {each.domain: each.version for each in model.opset_import},
        {each.key: each.value for each in model.metadata_props},
    )
