"""Nodes that files of format version 1 may hold, for backward operators that are now rules.

Each stood in a file where its body had no standard form.
"""

from typing import Any

from opswitch.dispatch.operator import Operator, definition_of
from opswitch.formats.onnx.nodes.table import rule_of
from opswitch.operators.arrays import reductions, unary
from opswitch.operators.define.registration import call_of
from opswitch.operators.nn.normalization import layer_norm
from opswitch.operators.nn.softmax_output import softmax_output
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Tensor

_REDUCTIONS: dict[str, tuple[Operator[..., Any], dict[str, int]]] = {
    "extreme": (reductions.max, {}),
    "prod": (reductions.prod, {}),
    "l1": (reductions.norm, {"ord": 1}),
    "l2": (reductions.norm, {"ord": 2}),
}


def _gradients(op: Operator[..., Any], dtype: Any, *given: Tensor, **attrs: Any) -> Any:
    """`given` are dy, y and the inputs."""
    rule: Any = definition_of(op).gradient
    found = rule(*given, **call_of(op, **attrs).attrs)
    return tuple(each.astype(dtype, copy=False) for each in found if each is not None)


def _unary(out_grad: Tensor, data: Tensor, output: Tensor, *, function: str) -> Any:
    if function not in unary.TABLE:
        raise InvalidValue(f"there is no unary operator {function!r:.60}")
    return _gradients(unary.TABLE[function].op, output.dtype, out_grad, output, data)


def _reduce(
    out_grad: Tensor, data: Tensor, output: Tensor, *, function: str, axes: Any, **attrs: Any
) -> Any:
    if function not in _REDUCTIONS:
        raise InvalidValue(f"there is no reduction {function!r:.60}")
    op, own = _REDUCTIONS[function]
    attrs |= {**own, "axis": axes, "keepdims": output.ndim == data.ndim}
    return _gradients(op, data.dtype, out_grad, output, data, **attrs)


def _layer_norm(out_grad: Tensor, data: Tensor, gamma: Tensor, **attrs: Any) -> Any:
    return _gradients(layer_norm, data.dtype, out_grad, None, data, gamma, None, **attrs)


def _softmax_output(output: Tensor, label: Tensor, **attrs: Any) -> Any:
    return _gradients(softmax_output, output.dtype, None, output, None, label, **attrs)


#: By the node's type, in our own domain.
RULES = {
    "_backward_unary": rule_of(_unary),
    "_backward_reduce": rule_of(_reduce),
    "_backward_LayerNorm": rule_of(_layer_norm),
    "_backward_SoftmaxOutput": rule_of(_softmax_output),
}
