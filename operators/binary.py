"""Element-wise functions of two inputs, with equal shapes or broadcast, and of several."""

import numpy as np

from opswitch.dispatch.operator import Operator, operator
from opswitch.operators import checks
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.storage.errors import InvalidType, InvalidValue
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor

__all__ = [
    "add_n",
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


@operator
def add_n(*args: Tensor, num_args: int | None = None) -> Tensor:
    """The sum of any number of arrays of one shape."""
    total = args[0].astype(np.result_type(*args))
    for term in args[1:]:
        total += term
    return total


@add_n.infer_shape
def _add_n_shape(*args: Spec, num_args: int | None) -> Spec:
    if not args:
        raise InvalidType("input 'args' must be at least one array, got none")
    checks.implied("num_args", num_args, len(args))
    for position, spec in enumerate(args):
        checks.real(**{f"args[{position}]": spec})
        checks.shape(f"args[{position}]", spec, args[0].shape, "like the first")
    return Spec(args[0].shape, np.result_type(*{spec.dtype for spec in args}))


add_n.gradient(lambda dy, y, *args, num_args: (dy,) * len(args))
add_n.add_samples(Sample((2, 3, 4)), Sample((3, 4), (3, 4), (3, 4)))
