"""Element-wise functions of two inputs, with equal shapes or broadcast, and of several."""

import numpy as np

from opswitch.dispatch.operator import Operator, operator
from opswitch.operators import checks
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.storage.errors import InvalidValue
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor

__all__ = [
    "broadcast_add",
    "broadcast_div",
    "broadcast_mul",
    "broadcast_sub",
    "elemwise_add",
    "elemwise_div",
    "elemwise_mul",
    "elemwise_sub",
]

Binary = Operator[[Tensor, Tensor], Tensor]


def _binary(name: str, function: np.ufunc, broadcasts: bool) -> Binary:
    def body(lhs: Tensor, rhs: Tensor) -> Tensor:
        return function(lhs, rhs)

    shapes = "broadcast against each other" if broadcasts else "of one shape"
    body.__name__, body.__doc__ = name, f"`numpy.{function.__name__}` of two arrays {shapes}."
    op = operator(body)

    @op.infer_shape
    def shape_rule(lhs: Spec, rhs: Spec) -> Spec:
        dtype = checks.result_dtype(function, lhs=lhs, rhs=rhs)
        if not broadcasts:
            checks.shape("rhs", rhs, lhs.shape, "like 'lhs' (the broadcast operators allow more)")
            return Spec(lhs.shape, dtype)
        return Spec(_broadcast_shape(lhs, rhs), dtype)

    op.add_samples(Sample((2, 3, 4), Uniform((3, 1) if broadcasts else (2, 3, 4), 0.5, 2)))
    return op


def _broadcast_shape(lhs: Spec, rhs: Spec) -> tuple[int, ...]:
    ndim = max(lhs.ndim, rhs.ndim)
    pairs = list(zip(*((1,) * (ndim - each.ndim) + each.shape for each in (lhs, rhs)), strict=True))
    if any(left != right and 1 not in (left, right) for left, right in pairs):
        raise InvalidValue(
            f"'rhs' must have a shape that broadcasts with {lhs.shape} of 'lhs', got {rhs.shape}"
        )
    return tuple(right if left == 1 else left for left, right in pairs)


elemwise_add = _binary("elemwise_add", np.add, broadcasts=False)
elemwise_sub = _binary("elemwise_sub", np.subtract, broadcasts=False)
elemwise_mul = _binary("elemwise_mul", np.multiply, broadcasts=False)
elemwise_div = _binary("elemwise_div", np.divide, broadcasts=False)
broadcast_add = _binary("broadcast_add", np.add, broadcasts=True)
broadcast_sub = _binary("broadcast_sub", np.subtract, broadcasts=True)
broadcast_mul = _binary("broadcast_mul", np.multiply, broadcasts=True)
broadcast_div = _binary("broadcast_div", np.divide, broadcasts=True)

elemwise_add.infer_storage(onednn_rule())
