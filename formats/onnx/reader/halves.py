"""Computing float16 nodes in float32, which has native kernels.

A result keeps its dtype and remembers the float32 that it was rounded from. The next node reads
that, so a trace rounds only where the model casts, and at its outputs. ONNX Runtime does the same.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, defs

from opswitch.dispatch.hooks import Traced
from opswitch.formats.onnx.nodes.table import same_dtype
from opswitch.formats.onnx.reader.body import Operation, Types
from opswitch.storage.casts import constant
from opswitch.storage.constants import derived, is_constant

# They convert, or only hand on a value or its shape.
_AS_GIVEN = {"BitCast", "CastLike", "DequantizeLinear", "Identity", "Shape", "Size"}
_HALF = "tensor(float16)"
_WIDER = TensorProto.FLOAT, TensorProto.DOUBLE
# ONNX Runtime's nodes have no schema here. Their floats share one dtype, except for statistics.
_FLOATS = "floats"
_WITH_STATISTICS = {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}


def types_of(node: NodeProto, schema: defs.OpSchema | None) -> Types | None:
    """Of a node that is too new for its opset, the newest schema tells."""
    if schema is None and (node.domain not in ("", "ai.onnx") or not defs.has(node.op_type)):
        return _contributed_types(node)
    schema = schema or defs.get_schema(node.op_type)
    return _types(
        schema.name, schema.since_version, schema.domain, len(node.input), len(node.output)
    )


def _contributed_types(node: NodeProto) -> Types:
    if node.op_type == "SimplifiedLayerNormalization":
        return Types(["T", "V"], ["V", "U"], frozenset())
    outputs = [_FLOATS] * len(node.output)
    if node.op_type in _WITH_STATISTICS:
        outputs[1:3] = "U", "U"
    return Types([_FLOATS] * len(node.input), outputs, frozenset())


@cache
def _types(name: str, version: int, domain: str, inputs: int, outputs: int) -> Types | None:
    schema = defs.get_schema(name, version, domain)
    if any("seq(" in allowed for each in schema.outputs for allowed in each.types):
        return None

    def variables(formal: Sequence[Any], count: int) -> list[str]:
        return [formal[min(at, len(formal) - 1)].type_str for at in range(count) if formal]

    can_be_half = frozenset(each.type_str for each in schema.outputs if _HALF in each.types)
    return Types(variables(schema.inputs, inputs), variables(schema.outputs, outputs), can_be_half)


def _is_half(value: Any) -> bool:
    return bool(getattr(value, "dtype", None) == np.float16)


def _widened(value: Any) -> Any:
    if not _is_half(value):
        return value
    if isinstance(value, Traced):
        return vars(value)["wide"] if "wide" in vars(value) else value.astype(np.float32)  # type: ignore[attr-defined]
    if is_constant(value):
        return derived(value, "float32", lambda array: constant(array.astype(np.float32)))
    return value.astype(np.float32)


def in_float32(
    operation: Operation, inputs: Sequence[Any], run: Callable[[Sequence[Any]], tuple[Any, ...]]
) -> tuple[Any, ...]:
    """`run(inputs)`. A result is float16 if it shares its type variable with a float16 input."""
    types = operation.types
    if types is None or not operation.rule.folds or not any(map(_is_half, inputs)):
        return run(inputs)
    given = [
        (variable, value)
        for variable, value in zip(types.inputs, inputs, strict=False)
        if value is not None and (variable != _FLOATS or value.dtype.kind == "f")
    ]
    halves = {variable for variable, value in given if _is_half(value)}
    for variable in halves:
        same_dtype(*(value for other, value in given if other == variable))
    is_cast_up = operation.op_type == "Cast" and operation.attrs.get("to") in _WIDER
    chooses_dtype = not types.open.intersection(types.outputs) <= dict(given).keys()
    if operation.op_type in _AS_GIVEN or (chooses_dtype and not is_cast_up):
        return run(inputs)
    results = run([*map(_widened, inputs)])
    pairs = zip(types.outputs, results, strict=False)
    return tuple(_narrowed(value) if variable in halves else value for variable, value in pairs)


def _narrowed(value: Any) -> Any:
    if getattr(value, "dtype", None) != np.float32:
        return value
    half = value.astype(np.float16)
    if isinstance(half, Traced):
        vars(half)["wide"] = value
    return half
