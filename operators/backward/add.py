"""The backward twin of elemwise_add, and the cast that undoes a promotion of dtypes."""

from typing import Literal

from opswitch.dispatch.operator import definition_of, operator
from opswitch.operators import checks
from opswitch.operators.binary import elemwise_add
from opswitch.registry.modes import FCOMPUTE_EX
from opswitch.registry.records import BUILT_IN_PRIORITY
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor


@operator(name="_backward_add", num_outputs=2, returns_view=True)
def backward_add(out_grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of both terms of a sum. Each is `out_grad` itself, not a copy."""
    return out_grad, out_grad


backward_add.infer_shape(lambda out_grad: (out_grad, out_grad))
backward_add.infer_storage(onednn_rule(sparse=lambda query: (FCOMPUTE_EX, query.stypes[0])))
backward_add.add_samples(
    *(Sample(Uniform((5, 3), stype=s)) for s in ("default", "csr", "row_sparse"))
)
# There is no work for oneDNN to do, so the body also serves the mode that the shared rule gives.
backward_add.fcompute_ex(
    definition_of(backward_add).body,
    backend="numpy",
    stypes=["default"],
    priority=BUILT_IN_PRIORITY,
)
elemwise_add.gradient(lambda dy, y, lhs, rhs: backward_add(dy))


@operator(name="_backward_cast")
def backward_cast(
    out_grad: Tensor, *, dtype: Literal["float16", "float32", "float64", "float128"]
) -> Tensor:
    """A gradient in the dtype of an input that an operator promoted to another."""
    return out_grad.astype(dtype)


@backward_cast.infer_shape
def _cast_shape(out_grad: Spec, *, dtype: str) -> Spec:
    checks.real(out_grad=out_grad)
    return Spec(out_grad.shape, dtype)


backward_cast.add_samples(Sample((2, 3), dtype="float64"))
