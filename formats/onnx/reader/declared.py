"""What a file declares of an input or an output, and holding a call's arguments to it."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, ValueInfoProto

from opswitch.dispatch.hooks import Traced
from opswitch.formats.onnx.nodes.table import dtype_of
from opswitch.operators.arrays.casting import cast
from opswitch.operators.define.checks import DType
from opswitch.runtime.errors import InvalidType, InvalidValue, OpswitchError, citing
from opswitch.storage import Spec, Tensor
from opswitch.storage.tensors import as_tensor

# The kinds of array that mean the same as one of each kind. Integers are seldom meant as floats:
# they are pixels that have not been scaled, or another input's ids.
_TAKEN_FOR = {"f": "f", "i": "iub", "u": "iub", "b": "b", "c": "cf", "O": "O"}


class Declared(NamedTuple):
    """In `shape`, a string names a free length and may be empty. None allows any shape."""

    name: str
    element_type: int
    shape: tuple[int | str, ...] | None
    is_sequence: bool
    is_optional: bool
    #: The type of the keys, for a dict. `element_type` is then that of its values.
    key_type: int = 0

    @property
    def is_map(self) -> bool:
        return bool(self.key_type)

    @property
    def is_opaque(self) -> bool:
        return self.is_map or self.element_type == TensorProto.STRING

    @property
    def dtype(self) -> DType:
        is_text = self.element_type == TensorProto.STRING
        return np.dtype(object) if is_text else dtype_of(self.element_type)

    def __str__(self) -> str:
        lengths = ", ".join(str(length if length != "" else "any") for length in self.shape or ())
        element = "str" if self.dtype.hasobject else self.dtype
        array = f"{element}{'' if self.shape is None else f'[{lengths}]'}"
        array = f"a dict of {array}" if self.is_map else array
        return f"a list of {array}" if self.is_sequence else array

    def spec(self, lengths: Mapping[Any, int]) -> Spec | None:
        """If all of it is known, given these values of the free lengths."""
        if self.shape is not None and not (self.is_sequence or self.is_optional or self.is_opaque):
            with suppress(OpswitchError, KeyError):
                return Spec([lengths[x] if type(x) is str else x for x in self.shape], self.dtype)
        return None

    def spec_if_empty(self) -> Spec | None:
        return self._replace(shape=self.shape or ()).spec(dict.fromkeys(self.shape or (), 0))

    def example(self) -> Spec | None:
        if self.is_opaque:
            return None
        if self.shape is None:
            raise InvalidType(
                f"the file gives input {self.name!r} no shape, so it needs an example"
            )
        return Spec([x or f"{self.name}_{at}" for at, x in enumerate(self.shape)], self.dtype)

    def argument(self, given: Any) -> Any:
        """Python's numbers and lists as arrays. It does what needs values, and leaves the rest."""
        if given is None and self.is_optional:
            return None
        if self.is_sequence:
            if not isinstance(given, list | tuple):
                raise InvalidType(f"input {self.name!r} must be {self}, got {type(given).__name__}")
            return [self._replace(is_sequence=False).argument(each) for each in given]
        if self.is_opaque:
            return self._as_dict(given) if self.is_map else self._as_strings(given)
        if (type(given) is np.ndarray and given.dtype == self.dtype) or isinstance(
            given, Spec | Traced
        ):
            return given
        with citing(f"input {self.name!r} must be {self}"):
            is_typed = isinstance(given, int | float | list | tuple)
            array = np.asarray(given) if is_typed and _is_regular(given) else as_tensor(given)
            array = as_tensor(array)
        kind, wanted = array.dtype.kind, self.dtype
        is_narrowed = kind in "iu" and wanted.kind in "iub" and not np.can_cast(array.dtype, wanted)
        if is_narrowed or (is_typed and (wanted.kind == "f" or not array.size)):
            converted = array.astype(wanted)
            if is_narrowed and not np.array_equal(converted, array):
                raise InvalidValue(
                    f"input {self.name!r} must be {self}, which cannot hold its values, from "
                    f"{array.min()} to {array.max()}"
                )
            return converted
        return array

    def _as_strings(self, given: Any) -> Tensor:
        array = np.array(given, object)
        if not {*map(type, items := array.ravel().tolist())} <= {str}:
            if wrong := [each for each in items if not isinstance(each, str)]:
                raise InvalidType(f"input {self.name!r} must be {self}, and holds {wrong[0]!r:.60}")
            array.flat[:] = [*map(str, items)]
        return array

    def _as_dict(self, given: Any) -> dict[Any, Any]:
        """As a `defaultdict`, so that even an empty one tells the type of its values."""
        if not isinstance(given, Mapping):
            raise InvalidType(f"input {self.name!r} must be {self}, got {type(given).__name__}")
        keys, values = (
            Declared(f"{self.name}.{part}()", element, None, False, False)
            for part, element in (("keys", self.key_type), ("values", self.element_type))
        )
        found = values.checked(values.argument([*given.values()]))
        pairs = zip(keys.checked(keys.argument([*given])).tolist(), found, strict=True)
        return defaultdict(str if values.is_opaque else found.dtype.type, pairs)

    def checked(self, value: Any) -> Any:
        """An argument in the declared dtype."""
        if isinstance(value, dict):
            return value
        if value is None or type(value) is list:
            return value and [*map(self.checked, value)]
        shape, wanted = self.shape, self.dtype
        if value.dtype.kind not in _TAKEN_FOR[wanted.kind] or (
            value.dtype.kind in "iu" and not np.can_cast(value.dtype, wanted)
        ):
            raise InvalidType(self._wrong(value))
        if shape is not None and (
            len(shape) != value.ndim
            or any(type(x) is int and x != y for x, y in zip(shape, value.shape, strict=True))
        ):
            raise InvalidValue(self._wrong(value))
        if isinstance(value, Traced | Spec) and value.dtype != wanted:
            return cast(value, dtype=wanted) if isinstance(value, Traced) else None
        return value if value.dtype == wanted else value.astype(wanted)

    def _wrong(self, value: Tensor) -> str:
        return f"input {self.name!r} must be {self}, got {value.dtype}{list(value.shape)}"


def _is_regular(given: Any) -> bool:
    with suppress(ValueError, TypeError):
        return np.asarray(given).dtype.kind in "biuf"
    return False


def declared(info: ValueInfoProto) -> Declared:
    kind = info.type
    if is_optional := kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if is_sequence := kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
    if key_type := kind.map_type.key_type:
        kind = kind.map_type.value_type
    tensor = kind.tensor_type
    # Paddle writes -1 for a free length, and some converters 0.
    shape = tuple(x.dim_value if x.dim_value > 0 else str(x.dim_param) for x in tensor.shape.dim)
    given = shape if tensor.HasField("shape") and not (is_sequence or key_type) else None
    return Declared(info.name, tensor.elem_type, given, is_sequence, is_optional, key_type)
