"""Updates of weights in place."""

from typing import Any

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators import checks
from opswitch.registry.hints import Runtime
from opswitch.registry.modes import FCOMPUTE_EX, DispatchMode, StorageQuery
from opswitch.registry.records import BUILT_IN_PRIORITY
from opswitch.registry.rules import dense_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.runtime.errors import InvalidType, InvalidValue
from opswitch.storage import CSR, DENSE, ROW_SPARSE, Array, Spec, Tensor
from opswitch.storage.row_sparse import RowSparse, find_rows, take_rows


@operator(mutates=("weight",), num_outputs=0, derive=True)
def sgd_update(
    weight: Tensor,
    grad: Tensor,
    *,
    lr: Runtime[float],
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    lazy_update: bool = True,
) -> None:
    """`weight -= lr * (rescale_grad * grad + wd * weight)`, in place.

    The rescaled gradient is first clipped to `clip_gradient`, unless that is negative. A row-sparse
    gradient touches only its rows; with `lazy_update=False` the others decay by `wd` too.
    """
    step = _step(grad, lr, rescale_grad, clip_gradient)
    if wd:
        weight *= 1 - lr * wd
    weight -= step


def _step(grad: Array, lr: float, rescale_grad: float, clip_gradient: float) -> Array:
    if clip_gradient >= 0:
        # The clip undoes an overflow.
        with np.errstate(over="ignore"):
            rescaled = rescale_grad * grad
        return lr * np.clip(rescaled, -clip_gradient, clip_gradient)
    return (lr * rescale_grad) * grad


# Not in kernels/, because it is no mere speed-up: a densified gradient would decay every row.
@sgd_update.fcompute_ex(
    name="sparse_sgd_update",
    backend="sparse",
    stypes=[(DENSE, ROW_SPARSE), ROW_SPARSE],
    priority=BUILT_IN_PRIORITY,
)
def _update_rows(
    weight: Tensor,
    grad: RowSparse,
    *,
    lr: float,
    wd: float,
    rescale_grad: float,
    clip_gradient: float,
    lazy_update: bool,
) -> None:
    rows = grad.indices
    if isinstance(weight, RowSparse):
        rows, stored = find_rows(weight, rows)
        if not stored.all():
            raise InvalidValue(
                "a row_sparse 'weight' is changed in place, so it must store every row of 'grad', "
                f"and it lacks row {grad.indices[~stored][0]}; store that row, or use a dense one"
            )
        weight = weight.values
    step = _step(grad.values, lr, rescale_grad, clip_gradient)
    if wd and not lazy_update:
        weight *= 1 - lr * wd
    touched = take_rows(weight, rows)
    if wd and lazy_update:
        touched *= 1 - lr * wd
    touched -= step
    weight[rows] = touched


@sgd_update.infer_storage
def _sgd_rule(query: StorageQuery) -> DispatchMode:
    weight, grad = query.stypes
    return FCOMPUTE_EX if grad is ROW_SPARSE and weight is not CSR else dense_rule(query)


@sgd_update.infer_shape
def _sgd_shape(weight: Spec, grad: Spec, **_: Any) -> tuple[()]:
    if weight.dtype.kind != "f":
        raise InvalidType(f"'weight' must have a float dtype, got {weight.dtype}")
    checks.numbers(grad=grad)
    checks.shape("grad", grad, weight.shape, "like 'weight'")
    return ()


sgd_update.add_samples(
    Sample((4, 3), (4, 3), lr=0.1, wd=0.2, rescale_grad=0.5, clip_gradient=0.4),
    Sample((6, 3), Uniform((6, 3), stype="row_sparse"), lr=0.1),
    Sample((6, 3), Uniform((6, 3), stype="row_sparse"), lr=0.1, wd=0.2, lazy_update=False),
)
