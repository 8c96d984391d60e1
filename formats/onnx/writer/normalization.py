"""Softmax and the normalising layers as ONNX nodes."""

from typing import Any

from opswitch.formats.onnx.writer.builder import (
    Builder,
    Wire,
    writes,
)
from opswitch.operators.nn import softmax
from opswitch.operators.nn.batch_norm import batch_norm
from opswitch.operators.nn.normalization import layer_norm, lrn
from opswitch.storage import Spec


@writes(batch_norm)
def _batch_norm(w: Builder, result: Spec, *inputs: Wire, axis: int, **attrs: Any) -> Any:
    x, gamma, *others = (w.cast(each, result.dtype) for each in inputs)
    if attrs["fix_gamma"]:
        gamma = w("Expand", w.cast(1, result.dtype), w("Shape", gamma))
    if result.ndim == 1:
        name = w("BatchNormalization", w.reshape(x, [1, -1]), gamma, *others, epsilon=attrs["eps"])
        return w.reshape(name, [-1])
    order = list(range(result.ndim))
    order[1], order[axis] = order[axis], order[1]
    name = w("BatchNormalization", w.transpose(x, order), gamma, *others, epsilon=attrs["eps"])
    return w.transpose(name, order)


@writes(layer_norm)
def _layer_norm(w: Builder, result: Spec, *inputs: Wire, axis: int, eps: float) -> Any:
    (x, *vectors), order = (w.cast(each, result.dtype) for each in inputs), list(range(result.ndim))
    order[-1], order[axis] = order[axis], order[-1]
    return w.transpose(w("LayerNormalization", w.transpose(x, order), *vectors, epsilon=eps), order)


@writes(lrn)
def _lrn(w: Builder, result: Spec, data: Wire, *, nsize: int, knorm: float, **attrs: float) -> str:
    return w("LRN", w.cast(data, result.dtype), size=nsize, bias=knorm, **attrs)


def _softmax(op: Any, op_type: str) -> None:
    @writes(op)
    def rule(w: Builder, result: Spec, data: Wire, *, axis: int, temperature: Any) -> str:
        x = w.cast(data, result.dtype)
        return w(
            op_type, w("Div", x, w.cast(temperature, x.dtype)) if temperature else x, axis=axis
        )


_softmax(softmax.softmax, "Softmax")
_softmax(softmax.log_softmax, "LogSoftmax")
