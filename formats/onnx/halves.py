"""Computing float16 nodes in float32, which has native kernels.

A result keeps its dtype and remembers the float32 that it was rounded from. The next node reads
that, so a trace rounds only where the model casts, and at its outputs. ONNX Runtime does the same.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opswitch.dispatch.hooks import Traced
from opswitch.formats.onnx.steps import Step
from opswitch.storage.casts import constant
from opswitch.storage.constants import derived, is_constant

# The dtypes of their results do not follow from that of their first float.
_TYPED = {"BitCast", "Cast", "CastLike", "DequantizeLinear", "EyeLike", "Identity", "Shape", "Size"}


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


def widened(step: Step, inputs: Sequence[Any]) -> Sequence[Any]:
    is_cast_up = step.op_type == "Cast" and step.attrs.get("to") in (1, 11)
    applies = step.is_standard and step.rule.folds and (is_cast_up or step.op_type not in _TYPED)
    return [*map(_widened, inputs)] if applies else inputs


def narrowed(step: Step, inputs: Sequence[Any], results: tuple[Any, ...]) -> tuple[Any, ...]:
    """`inputs` are as they were before they were widened."""
    floats = (x for x in inputs if hasattr(x, "dtype") and x.dtype.kind == "f")
    if not (step.is_standard and _is_half(next(floats, None))) or step.op_type in _TYPED:
        return results
    # LayerNormalization's statistics have a type of their own.
    count = 1 if step.op_type == "LayerNormalization" else len(results) * step.rule.folds
    return *map(_narrowed, results[:count]), *results[count:]


def _narrowed(value: Any) -> Any:
    if type(value) is list:
        return [*map(_narrowed, value)]
    if getattr(value, "dtype", None) != np.float32:
        return value
    half = value.astype(np.float16)
    if isinstance(half, Traced):
        vars(half)["wide"] = value
    return half
